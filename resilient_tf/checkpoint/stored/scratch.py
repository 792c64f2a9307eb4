"""This process's private folder for downloads. It goes at exit, or when a later process finds it orphaned."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import glob
import hashlib
import os
import shutil
import tempfile
import threading
import uuid

_PREFIX = "resilient_tf-scratch-"
_ALIVE = "alive"

_lock = threading.Lock()
_folders: dict[tuple[int, str], Scratch] = {}


def scratch_in(parent: str | None) -> Scratch:
    """Writes nothing. The default parent is the temporary directory."""
    key = (os.getpid(), os.path.abspath(parent or tempfile.gettempdir()))
    return _folders.setdefault(key, Scratch(key[1]))


class Scratch:
    def __init__(self, parent: str) -> None:
        self._parent = parent
        self._root = os.path.join(parent, _PREFIX + uuid.uuid4().hex[:16])

    def path(self, purpose: str, key: object) -> str:
        return os.path.join(self._root, f"{purpose}-{hashlib.sha256(ascii(key).encode()).hexdigest()[:16]}")

    def prepare(self) -> None:
        alive = os.path.join(self._root, _ALIVE)
        with _lock:
            if os.path.exists(alive):
                return
            self._remove_orphans()
            os.makedirs(self._root, mode=0o700, exist_ok=True)
            # The lock lasts as long as the process, and is taken before the file gets its name.
            descriptor, unnamed = tempfile.mkstemp(dir=self._root)
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.rename(unnamed, alive)
            atexit.register(self._remove, os.getpid())

    def _remove(self, owner_pid: int) -> None:
        if os.getpid() == owner_pid:
            shutil.rmtree(self._root, ignore_errors=True)

    def _remove_orphans(self) -> None:
        for alive in glob.glob(os.path.join(glob.escape(self._parent), _PREFIX + "*", _ALIVE)):
            with contextlib.suppress(OSError):
                if os.lstat(alive).st_uid == os.getuid():
                    with open(alive, "rb+") as file:
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(os.path.dirname(alive))
