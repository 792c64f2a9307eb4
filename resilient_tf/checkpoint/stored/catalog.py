"""What a directory's `checkpoint` file means at one moment."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import posixpath
import re

from ...errors import CheckpointCorruptError, CheckpointDirUnreachableError
from ...storage.patient import PatientStore
from ...storage.redaction import redact
from ...storage.resolver import is_url, path_from
from . import state as state_format
from .folder import Folder
from .journal import Journal
from .names import DEFAULT_STATE_FILE, INDEX, is_elsewhere, prefix_of, step_of
from .notes import FINISHED, JOURNAL, OWNER
from .state import Stamp, State


class Catalog(Folder):
    """Reads the listing, the `checkpoint` file and the journal."""

    def __init__(self, store: PatientStore, state_file: str = DEFAULT_STATE_FILE) -> None:
        super().__init__(store)
        self.state_file = state_file
        self.junk: str | None = None
        """What is wrong with the file, if it cannot be understood."""
        self.is_outdated = False
        """Whether the file holds an abandoned write, and `state` is what it should hold."""
        self._others: dict[str, Folder] = {}
        self._read()
        if self.junk or (self.state and (self.state.edited or not self.has_index(self.state.newest))):
            # A commit may have been under way.
            self._list()
            self._read()
            self._list()
        self.candidates = self._by_list(self.state) if self.state else self._by_scan()
        """The checkpoints to try, best first."""

    @property
    def stamp(self) -> Stamp | None:
        return self.state.stamp if self.state else None

    @property
    def is_finished(self) -> bool:
        return FINISHED.filename(self.state_file) in self.entries

    def again(self) -> Catalog:
        """The same directory, as it is now."""
        return Catalog(self.store, self.state_file)

    def holder(self, name: str) -> tuple[Folder, str]:
        """The folder that has a checkpoint which the file mentions, and its name there."""
        if not is_elsewhere(name):
            return self, name
        url, name = posixpath.split(name)
        if url not in self._others:
            self._others[url] = Folder(self.store.at(url))
        return self._others[url], name

    def half_written(self) -> list[str]:
        """What the journal says was being written, and has no whole index."""
        return [
            name
            for name, index_bytes in self.journal.writing.items()
            if not self.has_index(name) or self.entries[name + INDEX].size < index_bytes
        ]

    def listed_elsewhere(self) -> set[str]:
        """The names in the other `checkpoint` files of this directory."""
        others = {DEFAULT_STATE_FILE, *OWNER.state_files(self.entries.values())} - {self.state_file}
        names: set[str] = set()
        for other in others:
            with contextlib.suppress(ValueError):
                names.update(self._parse(self._text_of(other) or b"").names)
        return names

    def _read(self) -> None:
        self.state: State | None = None
        self.junk, text = None, self._text_of(self.state_file)
        has_journal = JOURNAL.filename(self.state_file) in self.entries
        self.journal = Journal.read(self.store, self.state_file) if has_journal else Journal()
        self.is_outdated = text is not None and self.journal.is_late(text)
        if self.is_outdated:
            self.state = self.journal.state
        elif text is not None:
            try:
                self.state = self._with_our_facts(self._parse(text))
            except ValueError as error:
                self.junk = str(error)

    def _text_of(self, state_file: str) -> bytes | None:
        if state_file not in self.entries:
            return None
        where, size = self.store.locate(state_file), self.entries[state_file].size
        if size > state_format.MAX_BYTES:
            raise CheckpointCorruptError(
                f"{redact(where)} holds {size:,} bytes, and a `checkpoint` file may hold 16 MiB. "
                "Move it away, and the checkpoints beside it will be found by their names."
            )
        try:
            return self.store.read(state_file)
        except FileNotFoundError:
            del self.entries[state_file]
            return None

    def _parse(self, text: bytes) -> State:
        state = state_format.decode(text, self.store.url)
        newest = self._name_for(state.newest)
        if not newest:
            raise ValueError(f"{state.newest!r} names no checkpoint")
        listed = tuple(dict.fromkeys(filter(None, map(self._name_for, state.listed))))
        return dataclasses.replace(state, newest=newest, listed=listed)

    def _name_for(self, path: str) -> str:
        """Follows a path, as stock does, unless the directory is a moved one or a copy."""
        if os.path.isabs(path) and path.endswith("/"):
            return path  # It has no name to go by here, and is only ever read.
        name = re.split(r"[/\\]", path)[-1]
        if name in ("", ".", "..") or re.search(r"[\x00-\x1f]", path):
            return ""
        url = path_from(self.store.url, posixpath.dirname(path))
        if url == self.store.url or _is_same_folder(url, self.store.url):
            return name
        target = posixpath.join(url, name)
        if not self.tensor_files(name):
            return target
        if is_url(path):  # Stock cannot follow a URL, and this machine may have no way to.
            return name
        with contextlib.suppress(CheckpointDirUnreachableError, FileNotFoundError):
            there = self.holder(target)[0]
            if not there.missing_files(name) and not self.holds_the_same(name, there):
                return target
        return name

    def _with_our_facts(self, state: State) -> State:
        if state.committed is not None:
            return state
        last = self.journal.state
        ours = self.journal.commit_of(state.newest)
        if ours is None and last is not None and not self._is_anothers_save(state, last):
            ours = last
        return state.with_facts_of(ours) if ours else state

    def _is_anothers_save(self, state: State, last: State) -> bool:
        """A Saver lists what it has just written last. Anything else is an edit."""
        index = self.entries.get(state.newest + INDEX)
        if index is None or state.newest in last.times or state.listed[-1:] != (state.newest,):
            return False
        return (index.modified or 0) >= (self.entries[JOURNAL.filename(self.state_file)].modified or 0)

    def _by_list(self, state: State) -> list[str]:
        """The listed ones, then older ones with the same prefix, and as a last resort newer ones."""
        rest = [name for name in self._like(state.newest) if name not in state.history]
        rest.sort(key=lambda name: (step_of(name) or 0) > (step_of(state.newest) or 0))
        return [*reversed(state.history), *rest]

    def _by_scan(self) -> list[str]:
        """As in stock, checkpoints that no `checkpoint` file has ever named are not a run to resume."""
        last = self.journal.state or self.journal.next
        if last is None and self.junk is None:
            return []
        found = self.bundles if last is None else self._like(last.newest)
        excluded = {*self.half_written(), *self.listed_elsewhere()} if found else set()
        return [name for name in found if name not in excluded]

    def _like(self, name: str) -> list[str]:
        prefix = prefix_of(name)
        return [each for each in self.bundles if prefix_of(each) == prefix and self.has_index(each)]


def _is_same_folder(first: str, second: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(first, second)
    return False
