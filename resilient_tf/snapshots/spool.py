"""The chief's private store of snapshots."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
import threading
from typing import Iterable, Iterator

from ..checkpoint.stored.locks import locked, release
from . import manifest
from .manifest import Snapshot

_KEPT = 2
_LAYERS = "layers"
# The share of the model that the earlier snapshots of a chain may add to it.
_EARLIER_SHARE = 0.1
_LOCK_WAIT_SECS = 30.0


def default_spool_dir() -> str:
    return tempfile.gettempdir()


class Spool:
    """One folder for one user and one run directory. Nothing is synced: a torn snapshot fails its CRC.

    Other sessions on this machine may use it too, so a folder in use is pinned with a file lock.
    """

    def __init__(self, parent: str | None, key: str, max_bytes: int | None) -> None:
        name = f"resilient_tf-spool-{os.getuid()}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}"
        self.path = os.path.join(os.path.abspath(parent or default_spool_dir()), name)
        self.layers_path = os.path.join(self.path, _LAYERS)
        self._max_bytes = max_bytes
        self._pins: dict[str, list[int]] = {}
        self._lock = threading.Lock()

    def capacity(self) -> int:
        if self._max_bytes is not None:
            return self._max_bytes
        held = sum(_size(path) for path in (*self._folders(), self.layers_path))
        return (free_bytes(self.path) + held) // 2

    def snapshots(self) -> list[Snapshot]:
        """The sealed ones, newest first."""
        found = [snapshot for snapshot in map(manifest.read, self._folders()) if snapshot is not None]
        return sorted(found, key=lambda snapshot: snapshot.serial, reverse=True)

    def new_folder(self) -> str:
        """An empty folder, pinned. Raises `OSError` if the spool cannot be used."""
        os.makedirs(self.path, mode=0o700, exist_ok=True)
        if not self._is_ours():
            raise PermissionError(f"{self.path} belongs to another user, or others may write to it")
        with self._locked():
            folder = tempfile.mkdtemp(prefix="snapshot-", dir=self.path)
            self._pin(folder)
        return folder

    def pin(self, folder: str) -> None:
        """Once more, for one that is pinned."""
        with self._lock:
            self._pin(folder)

    def unpin(self, folder: str) -> None:
        with self._lock:
            descriptors = self._pins.pop(folder, [])
            if descriptors[1:]:
                self._pins[folder] = descriptors[1:]
            if descriptors:
                release(descriptors[0])

    @contextlib.contextmanager
    def frozen(self) -> Iterator[list[Snapshot]]:
        """The snapshots, none of which is removed meanwhile."""
        snapshots = []
        with self._locked():
            for snapshot in self.snapshots():
                with contextlib.suppress(FileNotFoundError):
                    self._pin(snapshot.directory)
                    snapshots.append(snapshot)
        try:
            yield snapshots
        finally:
            for snapshot in snapshots:
                self.unpin(snapshot.directory)

    def trim(self, snapshot_bytes: int, chained_bytes: int = 0) -> None:
        """Keeps the newest snapshots, as far as they leave room for one more, and clears debris.

        `snapshot_bytes` is what each needs for itself, and `chained_bytes` the rest of the model.
        """
        count = min(_KEPT, (self.capacity() - _size(self.layers_path)) // max(1, snapshot_bytes) - 1)
        with self._locked():
            snapshots = self.snapshots()
            # A disk that has filled up must not cost the last good one.
            kept = snapshots[: max(count, 1 if self._max_bytes is None else 0)]
            if count > 1 and not any(snapshot.weights_finite for snapshot in kept):
                kept[1:] = [snapshot for snapshot in snapshots if snapshot.weights_finite][:1] or kept[1:]
            if count > 1 and chained_bytes:
                # One of these is still whole if an increment is damaged.
                layers = kept[0].layer_names if kept else set()
                earlier = [each for each in snapshots[count:] if each.chains and each.layer_names <= layers]
                room = int(_EARLIER_SHARE * chained_bytes) // max(1, snapshot_bytes)
                kept += earlier[-1:] + earlier[:room]
            self._remove_unpinned(set(self._folders()) - {each.directory for each in kept})

    def remove(self, folders: Iterable[str]) -> None:
        with self._locked():
            self._remove_unpinned(set(folders))

    def close(self) -> None:
        """Leaves only sealed snapshots and what another session has pinned, or else not even the folder."""
        with self._locked(), contextlib.suppress(OSError):
            debris = set(self._folders()) - {each.directory for each in self.snapshots()}
            for folder in debris.intersection(self._pins):
                shutil.rmtree(folder, ignore_errors=True)
            self._remove_unpinned(debris)
            if self._is_ours():
                with contextlib.suppress(OSError):
                    os.rmdir(self.layers_path)
                os.rmdir(self.path)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock, contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                if self._is_ours():
                    stack.enter_context(locked(os.open(self.path, os.O_RDONLY), _LOCK_WAIT_SECS))
            yield

    def _pin(self, folder: str) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        self._pins.setdefault(folder, []).append(descriptor)
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _remove_unpinned(self, folders: set[str]) -> None:
        for folder in folders.difference(self._pins):
            with contextlib.suppress(OSError), locked(os.open(folder, os.O_RDONLY), 0) as is_free:
                if is_free:
                    shutil.rmtree(folder, ignore_errors=True)

    def _is_ours(self) -> bool:
        try:
            status = os.lstat(self.path)
        except OSError:
            return False
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022

    def _folders(self) -> list[str]:
        with contextlib.suppress(OSError):
            if self._is_ours():
                return [os.path.join(self.path, name) for name in os.listdir(self.path) if name != _LAYERS]
        return []


def free_bytes(path: str) -> int:
    """Of the file system that `path` is on, or would be on."""
    path = os.path.abspath(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return shutil.disk_usage(path).free


def _size(folder: str) -> int:
    with contextlib.suppress(OSError):
        return sum(os.path.getsize(os.path.join(folder, name)) for name in os.listdir(folder))
    return 0
