"""The files of one directory at one moment, grouped by checkpoint."""

from __future__ import annotations

import collections

from ...storage.base import Entry
from ...storage.patient import PatientStore
from ..magic import MAGIC
from .names import INDEX, META, PRIVATE_PREFIX, bundle_of, owner_of, shard_count, step_of


class Folder:
    """A store that cannot be read raises."""

    def __init__(self, store: PatientStore) -> None:
        self.store = store
        self._list()

    @property
    def bundles(self) -> list[str]:
        """Every name that has an index or data here, listed or not, highest step first."""
        found = {name for name in map(bundle_of, self.entries) if name}
        return sorted(found, key=self._recency, reverse=True)

    @property
    def numbered(self) -> list[str]:
        """Those that have a step and an index."""
        return [name for name in self.bundles if self.has_index(name) and step_of(name) is not None]

    def in_v1_format(self) -> list[str]:
        """Their names tell nothing, so this reads the end of every file that might be one."""
        return sorted(
            {
                owner_of(name)
                for name, entry in self.entries.items()
                if not (bundle_of(name) or name.endswith(META) or name.startswith(PRIVATE_PREFIX))
                and entry.size > len(MAGIC)
                and self._ends_like_a_table(name)
            }
        )

    def files(self, name: str) -> list[Entry]:
        """The checkpoint's files, its index last."""
        found = self._files.get(name, [])
        if any(bundle_of(entry.name) for entry in found):
            # A file that has just the name would be a V1 checkpoint, or anything at all.
            found = [entry for entry in found if bundle_of(entry.name) or entry.name == name + META]
        return sorted(found, key=lambda entry: entry.name == name + INDEX)

    def tensor_files(self, name: str) -> list[Entry]:
        return [entry for entry in self.files(name) if entry.name != name + META]

    def has_index(self, name: str) -> bool:
        return name + INDEX in self.entries

    def missing_files(self, name: str, in_part: bool = False) -> str | None:
        """What the listing alone shows to be missing, in words. With `in_part`, some data files may be."""
        files = self.tensor_files(name)
        shards = [count for count in (shard_count(entry.name) for entry in files) if count]
        if not files:
            return "its files are missing."
        if shards and not self.has_index(name):
            return "its index is missing."
        if self.has_index(name) and len(shards) < (1 if in_part else min(shards, default=1)):
            return "a data file is missing."
        return None

    def holds_the_same(self, name: str, other: Folder) -> bool:
        """Whether both have the same checkpoint of this name. An index has the checksum of every tensor."""
        here, there = self.tensor_files(name), other.tensor_files(name)
        if [(each.name, each.size) for each in here] != [(each.name, each.size) for each in there]:
            return False
        telling = here[-1:] if self.has_index(name) else here
        return all(self.store.checksum(each.name) == other.store.checksum(each.name) for each in telling)

    def _list(self) -> None:
        self.entries = {entry.name: entry for entry in self.store.list() if not entry.is_folder}
        self._files = collections.defaultdict(list)
        for entry in self.entries.values():
            self._files[owner_of(entry.name)].append(entry)

    def _ends_like_a_table(self, name: str) -> bool:
        try:
            return self.store.tail(name, len(MAGIC)) == MAGIC
        except FileNotFoundError:
            return False

    def _recency(self, name: str) -> tuple[int, float, str]:
        step, index = step_of(name), self.entries.get(name + INDEX)
        return -1 if step is None else step, (index.modified if index else None) or 0.0, name
