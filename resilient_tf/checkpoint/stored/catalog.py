"""What a directory holds at one moment."""

from __future__ import annotations

import collections
import dataclasses

from ...errors import CheckpointCorruptError
from ...storage.base import Entry
from ...storage.patient import PatientStore
from ...storage.redaction import redact
from . import state as state_format
from .names import DEFAULT_STATE_FILE, INDEX, bundle_of, owner_of, series_of, shard_count, step_of
from .notes import FINISHED, JOURNAL, OWNER
from .state import State


class Catalog:
    """Reads the listing and the `checkpoint` file. A store that cannot be read raises."""

    def __init__(self, store: PatientStore, state_file: str = DEFAULT_STATE_FILE) -> None:
        self.store = store
        self.state_file = state_file
        self._list()
        self.state = self._read_state(state_file)
        if self.is_junk or (self.state and not self.has_index(self.state.newest)):
            # A commit may have been under way.
            self.state = self._read_state(state_file)
            self._list()
        if self.state and self.state.committed is None:
            self.state = self._with_lost_comment(self.state)
        self.candidates = self._by_list(self.state) if self.state else self._by_scan()
        """The checkpoints to try, best first."""

    @property
    def is_junk(self) -> bool:
        return self.state is None and self.state_file in self.entries

    @property
    def is_finished(self) -> bool:
        return FINISHED.filename(self.state_file) in self.entries

    @property
    def bundles(self) -> list[str]:
        """Every name that has an index or data here, listed or not, highest step first."""
        found = {name for name in map(bundle_of, self.entries) if name}
        return sorted(found, key=self._recency, reverse=True)

    @property
    def numbered(self) -> list[str]:
        """Those that have a step and an index."""
        return [name for name in self.bundles if self.has_index(name) and step_of(name) is not None]

    def again(self) -> Catalog:
        """The same directory, as it is now."""
        return Catalog(self.store, self.state_file)

    def files(self, name: str) -> list[Entry]:
        """The checkpoint's files, its index last."""
        return sorted(self._files.get(name, ()), key=lambda entry: entry.name == name + INDEX)

    def tensor_files(self, name: str) -> list[Entry]:
        return [entry for entry in self.files(name) if entry.name != name + ".meta"]

    def has_index(self, name: str) -> bool:
        return name + INDEX in self.entries

    def missing_files(self, name: str) -> str | None:
        """What the listing alone shows to be missing, in words."""
        files = self.tensor_files(name)
        shards = [count for count in (shard_count(entry.name) for entry in files) if count]
        if not files:
            return "its files are missing."
        if shards and not self.has_index(name):
            return "its index is missing."
        if self.has_index(name) and len(shards) < min(shards, default=1):
            return "a data file is missing."
        return None

    def half_written(self) -> list[str]:
        """What the journal says was being written, and has no whole index."""
        planned = self.journal().get("writing", {})
        return [
            name
            for name, index_bytes in planned.items()
            if not self.has_index(name) or self.entries[name + INDEX].size < index_bytes
        ]

    def journal(self) -> dict:
        present = JOURNAL.filename(self.state_file) in self.entries
        return JOURNAL.read(self.store, self.state_file) if present else {}

    def listed_elsewhere(self) -> set[str]:
        """The names in the other `checkpoint` files of this directory."""
        others = {DEFAULT_STATE_FILE, *OWNER.state_files(self.entries.values())} - {self.state_file}
        return {name for other in others for name in (self._read_state(other) or State()).names}

    def _list(self) -> None:
        self.entries = {entry.name: entry for entry in self.store.list() if not entry.is_folder}
        self._files = collections.defaultdict(list)
        for entry in self.entries.values():
            self._files[owner_of(entry.name)].append(entry)

    def _read_state(self, state_file: str) -> State | None:
        if state_file not in self.entries:
            return None
        where, size = self.store.locate(state_file), self.entries[state_file].size
        if size > state_format.MAX_BYTES:
            raise CheckpointCorruptError(
                f"{redact(where)} holds {size:,} bytes, and a `checkpoint` file may hold 16 MiB. "
                "Move it away, and the checkpoints beside it will be found by their names."
            )
        try:
            return state_format.decode(self.store.read(state_file), where)
        except FileNotFoundError:
            del self.entries[state_file]
            return None

    def _with_lost_comment(self, state: State) -> State:
        """An edit may drop our comment. A file that names something we never listed is stock's."""
        last = state_format.decode(self.journal().get("state", "").encode(), self.store.url)
        if last is None or state.newest not in last.names:
            return state
        return dataclasses.replace(last, newest=state.newest, names=state.names)

    def _by_list(self, state: State) -> list[str]:
        """The listed ones, then older ones of the same series, and as a last resort newer ones."""
        series = series_of(state.newest)
        rest = [
            name
            for name in self.bundles
            if name not in state.history and series_of(name) == series and self.has_index(name)
        ]
        rest.sort(key=lambda name: (step_of(name) or 0) > (step_of(state.newest) or 0))
        return [*reversed(state.history), *rest]

    def _by_scan(self) -> list[str]:
        # With no `checkpoint` file, a name without a step is likelier to be pretrained weights.
        found = self.bundles if self.is_junk else self.numbered
        if not (self.is_junk or self.state_file == DEFAULT_STATE_FILE or self.journal().get("state")):
            return []
        excluded = {*self.half_written(), *self.listed_elsewhere()} if found else set()
        return [name for name in found if name not in excluded]

    def _recency(self, name: str) -> tuple[int, float, str]:
        step, index = step_of(name), self.entries.get(name + INDEX)
        return -1 if step is None else step, (index.modified if index else None) or 0.0, name
