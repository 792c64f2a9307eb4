"""The local folder that stands in for a directory whose record is elsewhere."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import time
from typing import Any, Iterator, Mapping

from ...errors import CheckpointDirUnreachableError
from ...log import logger
from ...storage.base import Store
from ...storage.local import LocalStore
from ...storage.patient import PatientStore
from ...storage.redaction import redact
from .catalog import Catalog
from .names import INDEX, owner_of
from .notes import COPY
from .publisher import Publisher
from .state import State

_LOCK_WAIT_SECS = 30.0


class WorkingCopy:
    """Holds the newest checkpoint. Its note says which checkpoints are copies, and only those are deleted."""

    def __init__(self, store: PatientStore, state_file: str, url: str) -> None:
        self._store = store
        self._state_file = state_file
        self._url = redact(url)

    @contextlib.contextmanager
    def binding(
        self, record: Catalog, directory_id: str, run_name: str | None, disposable: bool
    ) -> Iterator[None]:
        """Ties the folder to the record, importing its checkpoints into an empty one.

        A mismatch raises before the block runs, and nothing changes until after it.
        """
        with self._locked():
            local, note = Catalog(self._store, self._state_file), self._note()
            stamp = local.state.stamp if local.state else None
            if not local.candidates or self._belongs_to(record, directory_id, local, note):
                yield
            elif disposable or (stamp and run_name is not None and stamp.run_name != run_name):
                yield
                Publisher(self._store, self._state_file).set_all_aside()
                note = {}
            elif self._can_import(record, local, note):
                yield
                note = self._import(record.store, local)
            else:
                raise self._mismatch(record, local, note)
            self._write_note(note, url=self._url, directory_id=directory_id)

    def install(self, name: str, files: Mapping[str, str | bytes], record: State, is_newest: bool) -> str:
        """Puts `name` here. `files` gives a local path or the content for each suffix."""
        with self._locked():
            return self._install(name, files, record, is_newest)

    def offer(
        self, name: str, files: Mapping[str, str | bytes], record: Catalog, directory_id: str | None
    ) -> None:
        """`install` for a reader, which may only fill an empty folder or update an older copy."""
        with self._locked():
            local, note = Catalog(self._store, self._state_file), self._note()
            if local.candidates or local.files(name):
                if not self._belongs_to(record, directory_id, local, note):
                    return
                if _committed_at(local.state) >= _committed_at(record.state, name):
                    return
            self._write_note(note, url=self._url, directory_id=directory_id)
            self._install(name, files, record.state or State(), True)

    def clear(self) -> None:
        with self._locked():
            self._store.remove(self._state_file)
            self._hold_only([], [])

    def _install(self, name: str, files: Mapping[str, str | bytes], record: State, is_newest: bool) -> str:
        note = self._note()
        self._write_note(note, copies=sorted({*note.get("copies", ()), name}))
        for suffix in sorted(files, key=lambda suffix: suffix == INDEX):
            content = files[suffix]
            if isinstance(content, bytes):
                self._store.write(name + suffix, content)
            else:
                self._store.upload(content, name + suffix)
        newest = name if is_newest else record.newest
        if is_newest:
            state = State(name, (name,), record.stamp, name, record.times)
            self._store.write(self._state_file, state.encode())
        # The user's own files stay for as long as they would have without us.
        self._hold_only(
            [name, newest] if newest else [name],
            [each for each in note.get("imported", ()) if each in record.names],
        )
        return self._store.locate(name)

    def _hold_only(self, copies: list[str], imported: list[str]) -> None:
        note = self._note()
        surplus = set(note.get("copies", ())).difference(copies, imported)
        for entry in self._store.list():
            if owner_of(entry.name) in surplus and not entry.is_folder:
                self._store.remove(entry.name)
        self._write_note(note, copies=sorted({*copies, *imported}), imported=imported)

    def _belongs_to(
        self, record: Catalog, directory_id: str | None, local: Catalog, note: Mapping[str, Any]
    ) -> bool:
        if not note or note.get("importing") or not record.candidates:
            return False
        ours, theirs = (catalog.state.stamp if catalog.state else None for catalog in (local, record))
        same_run = ours is not None and theirs is not None and ours.run_id == theirs.run_id
        # A reader may have filled this folder before any chief gave the directory an id.
        same_directory = note.get("directory_id") == directory_id or (
            note.get("directory_id") is None and note.get("url") == self._url
        )
        return (same_run or same_directory) and not _unpublished(record, local, note)

    def _can_import(self, record: Catalog, local: Catalog, note: Mapping[str, Any]) -> bool:
        if note.get("importing") and note.get("url") == self._url:
            return record.state is None or record.state.stamp is None
        return not record.candidates and not note.get("copies")

    def _import(self, target: Store, local: Catalog) -> dict[str, Any]:
        names = [name for name in reversed(local.candidates) if local.files(name)]
        logger.info("Importing %d checkpoints from %s into %s.", len(names), self._store.url, self._url)
        self._write_note({}, url=self._url, importing=True)
        for name in names:
            for entry in local.files(name):
                target.upload(self._store.locate(entry.name), entry.name)
        newest = local.candidates[0]
        target.write(self._state_file, (local.state or State(newest, (newest,))).encode())
        return {"copies": names, "imported": names}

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
        return COPY.read(self._store, self._state_file)

    def _write_note(self, note: Mapping[str, Any], **changes: Any) -> None:
        COPY.write(self._store, self._state_file, **{**note, **changes})

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps out the other tasks on this machine, where the file system has locks."""
        os.makedirs(self._store.url, exist_ok=True)
        descriptor = os.open(self._store.url, os.O_RDONLY)
        try:
            deadline = time.monotonic() + _LOCK_WAIT_SECS
            while _is_held_by_another(descriptor) and time.monotonic() < deadline:
                time.sleep(0.01)
            yield
        finally:
            # A child that was forked meanwhile shares the lock, so closing would not release it.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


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
    return [name for name in listed if name not in note.get("copies", ()) and not record.files(name)]


def _committed_at(state: State | None, name: str | None = None) -> float:
    return state.times.get(name or state.newest, 0.0) if state else 0.0


def _is_held_by_another(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
