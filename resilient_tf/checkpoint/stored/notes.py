"""The small JSON files that we keep beside a `checkpoint` file."""

from __future__ import annotations

import json
import posixpath
from typing import Any, Iterable, Mapping

from ...errors import CheckpointDirUnreachableError
from ...storage.base import Entry, Store
from ...storage.redaction import redact
from .names import INDEX, PRIVATE_PREFIX

FORMAT = 2


def check_format(fields: Mapping[str, Any], where: str) -> None:
    if fields["format"] > FORMAT:
        raise CheckpointDirUnreachableError(
            f"{redact(where)} has format version {fields['format']}, and this release knows {FORMAT}. "
            "Upgrade resilient-tf."
        )


class Note:
    """One kind of note. A directory has one of each for every `checkpoint` file in it."""

    def __init__(self, kind: str) -> None:
        self._suffix = "." + kind

    def filename(self, state_file: str) -> str:
        folder, name = posixpath.split(state_file)
        return posixpath.join(folder, PRIVATE_PREFIX + name + self._suffix)

    def state_files(self, entries: Iterable[Entry]) -> list[str]:
        """The `checkpoint` files that have this note."""
        return [
            entry.name[len(PRIVATE_PREFIX) : -len(self._suffix)]
            for entry in entries
            if entry.name.startswith(PRIVATE_PREFIX) and entry.name.endswith(self._suffix)
        ]

    def read(self, store: Store, state_file: str) -> dict[str, Any]:
        """Empty if the note is absent, or torn by a crash on a store that writes in place."""
        try:
            fields = json.loads(store.read(self.filename(state_file)))
            check_format(fields, store.locate(self.filename(state_file)))
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            return {}
        return dict(fields)

    def write(self, store: Store, state_file: str, **fields: Any) -> None:
        store.write(self.filename(state_file), json.dumps({**fields, "format": FORMAT}).encode() + b"\n")

    def remove(self, store: Store, state_file: str) -> None:
        store.remove(self.filename(state_file))


OWNER = Note("owner")
JOURNAL = Note("journal")
FINISHED = Note("finished")
COPY = Note("copy")
LEDGER = Note("ledger")


def unchanged_copies(folder: Store, note: Mapping[str, Any]) -> list[str]:
    """The copies in a `COPY` note. One that a script has written over since is the script's."""
    installed = note.get("installed", {})
    indexes = {name: folder.entry(name + INDEX) for name in installed}
    rewritten = {name for name, index in indexes.items() if index and index.modified != installed[name]}
    return [name for name in note.get("copies", ()) if name not in rewritten]
