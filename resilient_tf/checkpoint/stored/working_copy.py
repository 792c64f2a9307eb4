"""The checkpoints in the local folder that stands in for a directory whose record is elsewhere."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import socket
from typing import Any, ContextManager, Iterator, Mapping, Union

from ...errors import CheckpointDirUnreachableError
from ...log import logger
from ...storage.local import LocalStore
from ...storage.patient import PatientStore
from ...storage.redaction import redact
from .catalog import Catalog
from .locks import locked
from .names import INDEX, is_elsewhere, owner_of
from .notes import COPY, JOURNAL, unchanged_copies
from .publisher import Publisher
from .state import State, is_renamed

Files = Mapping[str, Union[str, bytes]]
"""A local path or the content, for each suffix of a checkpoint."""

_LOCK_WAIT_SECS = 30.0
# An evaluator may still be reading what the trainer has pruned.
_KEPT_FOR_READERS = 3


class WorkingCopy:
    """Its note says which checkpoints are copies, and only those are deleted.

    A copy stays while the record has that checkpoint, as far as there is room. A private working copy, which
    no script sees, keeps only the newest.
    """

    def __init__(self, store: PatientStore, state_file: str, url: str, is_private: bool) -> None:
        self._store = store
        self._state_file = state_file
        self._url = redact(url)
        self._is_private = is_private

    @contextlib.contextmanager
    def binding(self, record: Catalog, directory_id: str, run_name: str | None) -> Iterator[None]:
        """Ties the folder to the record, importing its checkpoints into an empty one.

        A mismatch raises before the block runs, and nothing changes until after it.
        """
        with self._locked():
            local, note = self.catalog(), self._note()
            if self._belongs_to(record, directory_id, local, note):
                yield
            elif self._is_private or is_renamed(local.stamp, run_name):
                yield
                Publisher(self._store, self._state_file).set_all_aside()
                note = {}
            elif self._can_import(record, local, note):
                yield
                note = self._import(record.store, local)
            else:
                raise self._mismatch(record, local, note)
            self._write_note(note, url=self._url, directory_id=directory_id)

    def catalog(self) -> Catalog:
        return Catalog(self._store, self._state_file)

    def belongs_to(self, record: Catalog, directory_id: str | None) -> bool:
        """Whether the folder holds no checkpoints but the record's."""
        return self._belongs_to(record, directory_id, self.catalog(), self._note())

    def is_copy(self, name: str) -> bool:
        return name in self._note().get("copies", ())

    def has_current(self, name: str, record: Catalog) -> bool:
        note = self._note()
        is_here = name in note.get("copies", ()) and not self.catalog().missing_files(name)
        return is_here and not _is_stale(name, note, record)

    def install(self, name: str, files: Files, record: Catalog, is_newest: bool, prunes: bool = True) -> str:
        """Puts `name` here, and returns its prefix. With no `files`, it is here already."""
        with self._locked():
            self._install(name, files, record, is_newest)
            if prunes:
                self._prune(record, name, always_kept=0)
        return self._store.locate(name)

    def offer(
        self, name: str, files: Files, record: Catalog, directory_id: str | None, is_newest: bool
    ) -> str | None:
        """`install` for a reader, which may only fill an empty folder or update an older copy."""
        with self._locked():
            local, note = self.catalog(), self._note()
            is_anothers = local.tensor_files(name) and name not in note.get("copies", ())
            if is_anothers or not self._belongs_to(record, directory_id, local, note):
                return None
            if _committed_at(local.state) > _committed_at(record.state):
                return None  # The chief on this machine has moved on since the reader looked.
            if note.get("url") != self._url or note.get("directory_id") != directory_id:
                self._write_note(note, url=self._url, directory_id=directory_id)
            is_here = self.has_current(name, record)
            if not is_here or (is_newest and (local.state or State()).newest != name):
                self._install(name, {} if is_here else files, record, is_newest)
                self._prune(record, name, _KEPT_FOR_READERS)
        return self._store.locate(name)

    def expect_save(self) -> None:
        """A Saver may be about to write here by itself. What a crash leaves of that is not another run's."""
        with self._locked():
            self._write_note(self._note(), saving=True)

    def has_unpublished_save(self) -> bool:
        """Whether a Saver has written the newest checkpoint here without us."""
        local = self.catalog()
        index = local.entries.get(local.state.newest + INDEX) if local.state else None
        if local.state is None or index is None:
            return False
        journal = local.entries.get(JOURNAL.filename(self._state_file))
        is_rewritten = journal is not None and (index.modified or 0) > (journal.modified or 0)
        return is_rewritten or not self.is_copy(local.state.newest)

    def clear(self) -> None:
        with self._locked():
            self._store.remove(self._state_file)
            JOURNAL.remove(self._store, self._state_file)
            self._hold_only(set())

    def _install(self, name: str, files: Files, record: Catalog, is_newest: bool) -> None:
        note, state, before = self._note(), record.state or State(), self.catalog()
        if is_newest and before.state and before.state.edited and files:
            logger.warning(
                "The edit of %s has no effect, since %s is the record. Edit the file there instead.",
                self._store.locate(self._state_file),
                self._url,
            )
        installed = {each: when for each, when in note.get("installed", {}).items() if each != name}
        note = {**note, "copies": sorted({*note.get("copies", ()), name}), "installed": installed}
        self._write_note(note)
        if files:
            self._store.remove(name + INDEX)
        for suffix in sorted(files, key=lambda suffix: suffix == INDEX):
            content = files[suffix]
            if isinstance(content, bytes):
                self._store.write(name + suffix, content)
            else:
                self._store.upload(content, name + suffix)
        times = {**note.get("times", {}), name: state.times.get(name)}
        index = self._store.entry(name + INDEX)
        self._write_note(
            note,
            times=times,
            installed={**installed, name: index and index.modified},
            saving=note.get("saving", False) and not is_newest,
        )
        if is_newest:
            self._name_as_newest(name, state)

    def _name_as_newest(self, name: str, state: State) -> None:
        local = self.catalog()
        listed = [each for each in state.history if each != name and not local.missing_files(each)]
        state = dataclasses.replace(state, newest=name, listed=(*listed, name), committed=name)
        Publisher(self._store, self._state_file).replace_state(state)

    def _prune(self, record: Catalog, installed: str, always_kept: int) -> None:
        note, local = self._note(), self.catalog()
        imported, times = note.get("imported", ()), note.get("times", {})
        needed = {installed, local.state.newest if local.state else installed}
        others = sorted(set(note.get("copies", ())) - needed, key=lambda name: times.get(name) or 0.0)
        sizes = {name: sum(entry.size for entry in local.files(name)) for name in others}
        # The copies take half of the free space at most.
        room = 0 if self._is_private else (shutil.disk_usage(self._store.url).free + sum(sizes.values())) // 2
        for age, name in enumerate(reversed(others), len(needed)):
            is_wanted = record.tensor_files(name) or age < always_kept
            if is_wanted and not _is_stale(name, note, record) and (sizes[name] <= room or name in imported):
                needed.add(name)
                room -= sizes[name]
        if local.state and not needed.issuperset(local.state.listed):
            listed = tuple(each for each in local.state.listed if each in needed or each not in others)
            Publisher(self._store, self._state_file).replace_state(
                dataclasses.replace(local.state, listed=listed)
            )
        self._hold_only(needed)

    def _hold_only(self, kept: set[str]) -> None:
        note = self._note()
        surplus = set(note.get("copies", ())) - kept
        for entry in sorted(self._store.list(), key=lambda entry: not entry.name.endswith(INDEX)):
            if owner_of(entry.name) in surplus and not entry.is_folder:
                self._store.remove(entry.name)
        self._write_note(
            note,
            copies=sorted(kept.intersection(note.get("copies", ()))),
            imported=sorted(kept.intersection(note.get("imported", ()))),
            times={name: when for name, when in note.get("times", {}).items() if name in kept},
            installed={name: when for name, when in note.get("installed", {}).items() if name in kept},
        )

    def _belongs_to(
        self, record: Catalog, directory_id: str | None, local: Catalog, note: Mapping[str, Any]
    ) -> bool:
        if not local.candidates:
            return True
        if not note or note.get("importing") or not record.candidates:
            return False
        ours, theirs = local.stamp, record.stamp
        same_run = ours is not None and theirs is not None and ours.run_id == theirs.run_id
        # A reader may have filled this folder before any chief gave the directory an id.
        same_directory = note.get("directory_id") == directory_id or (
            note.get("directory_id") is None and note.get("url") == self._url
        )
        return (same_run or same_directory) and (note.get("saving") or not _unpublished(record, local, note))

    def _can_import(self, record: Catalog, local: Catalog, note: Mapping[str, Any]) -> bool:
        if note.get("importing") and note.get("url") == self._url:
            return record.stamp is None or record.stamp == local.stamp
        return not record.candidates and not note.get("copies")

    def _import(self, target: PatientStore, local: Catalog) -> dict[str, Any]:
        names = [name for name in reversed(local.candidates) if local.files(name)]
        logger.info("Importing %d checkpoints from %s into %s.", len(names), self._store.url, self._url)
        self._write_note({}, url=self._url, importing=True)
        for name in names:
            for entry in local.files(name):
                target.upload(self._store.locate(entry.name), entry.name)
        state = local.state or State(local.candidates[0], (local.candidates[0],))
        if state.committed is None:
            JOURNAL.remove(target, self._state_file)
            target.write(self._state_file, state.encode())
        else:
            Publisher(target, self._state_file).replace_state(state)
        return {"copies": names, "imported": names, "times": {name: state.times.get(name) for name in names}}

    def _mismatch(self, record: Catalog, local: Catalog, note: Mapping[str, Any]) -> Exception:
        if not note.get("copies") or (note.get("url") == self._url and _unpublished(record, local, note)):
            trouble = f"were never published, and {self._url} has others"
        elif note.get("url") != self._url:
            trouble = f"belong to the run in {note.get('url')}, not to {self._url}"
        else:
            trouble = f"belong to a run that is no longer in {self._url}"
        return CheckpointDirUnreachableError(
            f"The checkpoints in {self._store.url} on {socket.gethostname()} {trouble}. Nothing was changed. "
            "Move that local directory away, or choose another directory or root."
        )

    def _note(self) -> dict[str, Any]:
        note = COPY.read(self._store, self._state_file)
        return {**note, "copies": unchanged_copies(self._store, note)} if "copies" in note else note

    def _write_note(self, note: Mapping[str, Any], **changes: Any) -> None:
        COPY.write(self._store, self._state_file, **{**note, **changes})

    def _locked(self) -> ContextManager[bool]:
        os.makedirs(self._store.url, exist_ok=True)
        return locked(os.open(self._store.url, os.O_RDONLY), _LOCK_WAIT_SECS)


def files_at(prefix: str) -> dict[str, str]:
    """The path of each file of a local checkpoint, by what follows the prefix."""
    folder, name = os.path.split(os.path.abspath(prefix))
    return {
        entry.name[len(name) :]: os.path.join(folder, entry.name)
        for entry in LocalStore(folder).list()
        if owner_of(entry.name) == name and not entry.is_folder
    }


def _unpublished(record: Catalog, local: Catalog, note: Mapping[str, Any]) -> list[str]:
    listed = local.state.names if local.state else ()
    return [
        name
        for name in listed
        if name not in note.get("copies", ()) and not is_elsewhere(name) and not record.files(name)
    ]


def _is_stale(name: str, note: Mapping[str, Any], record: Catalog) -> bool:
    """Whether the record has another checkpoint of that name by now."""
    committed_at = record.state.times.get(name) if record.state else None
    return committed_at not in (None, note.get("times", {}).get(name))


def _committed_at(state: State | None) -> float:
    return max(state.times.values(), default=0.0) if state else 0.0
