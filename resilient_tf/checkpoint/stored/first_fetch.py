"""Fills this machine's working copies with the root's small files, before the script can look for them.

It runs as a program of its own, so that the script's process has not yet chosen credentials or started
threads when the script begins. It imports no TensorFlow.
"""

from __future__ import annotations

import collections
import os
import posixpath
import sys
import tempfile
from typing import Iterator, Sequence

from ...log import one_line
from ...options import Options
from ...storage.base import Store
from ...storage.local import LocalStore
from ...storage.redaction import fit_to_show, redact
from ...storage.resolver import TEMPORARY, is_shared_folder, normalise, resolve
from ...storage.stores import UnknownSchemeError, open_store
from .names import SET_ASIDE
from .notes import COPY, LEDGER, OWNER
from .scratch import scratch_in
from .sync import Sync

_MOST_LISTINGS = 16
_DEADLINE_SECS = 5.0


def fetch(options: Options, words: Sequence[str]) -> None:
    """`words` is the script's command line. The directories that it names are looked for first."""
    assert options.root is not None
    root = open_store(options.root, deadline_secs=_DEADLINE_SECS)
    for folder, owner in _run_directories(root, " ".join(words)):
        path = _local_path(owner, normalise(root.locate(folder)), root.url)
        record = root.at(root.locate(folder))
        if path and not is_shared_folder(path) and _stands_for(LocalStore(path), record, owner):
            Sync(path, record, scratch_in(options.spool_dir), lambda *_: ()).fill()


def _stands_for(local: Store, record: Store, owner: dict) -> bool:
    """Whether the folder is empty, or has been a working copy of this very directory."""
    entries = local.list()
    ids = {COPY.read(local, each).get("directory_id") for each in COPY.state_files(entries)}
    urls = {LEDGER.read(local, each).get("url") for each in LEDGER.state_files(entries)}
    return not entries or (urls == {redact(record.url)} and (not ids or owner.get("directory_id") in ids))


def _run_directories(root: Store, command: str) -> Iterator[tuple[str, dict]]:
    waiting = collections.deque([""])
    for _ in range(_MOST_LISTINGS):
        if not waiting:
            return
        folder = waiting.popleft()
        entries = root.list(folder)
        state_files = OWNER.state_files(entries)
        if state_files and folder:
            yield folder, OWNER.read(root, posixpath.join(folder, state_files[0]))
        for entry in entries:
            if entry.is_folder and entry.name != SET_ASIDE:
                name = posixpath.join(folder, entry.name)
                waiting.appendleft(name) if name in command else waiting.append(name)


def _local_path(owner: dict, url: str, root: str) -> str | None:
    """Where this machine has the directory that the chief typed. Only a path that resolves to it will do."""
    origin = owner.get("origin")
    for path in (owner.get("typed"), origin and origin.replace(TEMPORARY, tempfile.gettempdir(), 1)):
        if path and resolve(path, root) == url and path != url:
            return os.path.abspath(path)
    return None


if __name__ == "__main__":
    try:
        fetch(Options(), sys.argv[1:])
    except UnknownSchemeError:
        pass  # The script may register it. If not, its session says what to install.
    except Exception as error:
        sys.exit(one_line(fit_to_show(error)))
