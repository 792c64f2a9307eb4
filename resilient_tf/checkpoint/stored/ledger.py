"""How each of a working copy's other files looked on both sides when they last agreed."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any, Iterable, Iterator

from ...runtime.process import process
from ...storage.base import Entry
from ...storage.local import LocalStore
from ...storage.redaction import redact
from .locks import locked
from .notes import LEDGER

_FILES = "files"
_LOCK = ".resilient_tf.files.lock"
_BEING_FETCHED = "being fetched"


class BusyError(TimeoutError):
    """Another pass on this machine has the ledger."""


def version(entry: Entry | None) -> list[Any] | None:
    return None if entry is None else [entry.size, entry.modified, entry.tag]


class Ledger:
    """The tasks of a machine share it. Its content counts only inside `opened`."""

    def __init__(self, folder: LocalStore, record_url: str) -> None:
        self._folder, self._url = folder, redact(record_url)
        self._files: dict[str, list[Any]] = {}
        self._checked_at = 0.0

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    @contextlib.contextmanager
    def opened(self, wait_secs: float) -> Iterator[None]:
        os.makedirs(self._folder.url, exist_ok=True)
        with locked(os.open(self._folder.locate(_LOCK), os.O_RDWR | os.O_CREAT, 0o666), wait_secs) as is_ours:
            if not is_ours:
                raise BusyError("Another task on this machine is still sending these files")
            stored = LEDGER.read(self._folder, _FILES)
            stored = stored if stored.get("url") == self._url else {}
            before = stored.get("files", {}), stored.get("checked_at", 0.0)
            self._files, self._checked_at = dict(before[0]), before[1]
            try:
                yield
            finally:
                if (self._files, self._checked_at) != before:
                    self._write()

    @property
    def is_checked(self) -> bool:
        """Whether its files were all here during this process, so that a script deleted any that is not."""
        return self._checked_at >= process.started_at

    def note_checked(self) -> None:
        self._checked_at = max(time.time(), process.started_at)

    def is_same_here(self, name: str, here: Entry | None) -> bool:
        return bool(version(here) == self._files.get(name, (None, None))[0])

    def is_same_there(self, name: str, there: Entry | None) -> bool:
        return bool(version(there) == self._files.get(name, (None, None))[1])

    def note_agreement(self, name: str, here: Entry | None, there: Entry | None) -> None:
        self._files[name] = [version(here), version(there)]

    def note_fetch_in_place(self, name: str) -> None:
        """Stored at once, so that what a crash leaves of the file does not pass for the script's write."""
        self._files[name] = [_BEING_FETCHED, None]
        self._write()

    def was_being_fetched(self, name: str) -> bool:
        return self._files.get(name) == [_BEING_FETCHED, None]

    def forget(self, name: str) -> None:
        self._files.pop(name, None)

    def keep_only(self, names: Iterable[str]) -> None:
        self._files = {name: self._files[name] for name in names if name in self._files}

    def _write(self) -> None:
        LEDGER.write(self._folder, _FILES, url=self._url, files=self._files, checked_at=self._checked_at)
