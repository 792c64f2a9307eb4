"""One pass that brings a working copy's other files and the record's into line. It imports no TensorFlow."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import filecmp
import os
import posixpath
import re
import shutil
import time
import uuid
from typing import Callable, Collection, Iterator

from ...log import logger
from ...storage.base import Entry, Store, replacing
from ...storage.local import LocalStore
from ...storage.redaction import redact
from ...storage.resolver import is_shared_folder
from ...storage.verdicts import will_pass
from .ledger import BusyError, Ledger, version
from .names import DEFAULT_STATE_FILE, META, SET_ASIDE, bundle_of, new_set_aside_folder, owner_of
from .notes import COPY, OWNER, unchanged_copies
from .scratch import Scratch

SMALL_BYTES = 64 << 20

_LOCK_WAIT_SECS = 30.0
_TOUCH_SECS = 86400.0
_LOG = re.compile(r"events\.out\.tfevents\.|resilient_tf\.events\.")
_TENSORFLOW_OUTPUT = re.compile(r"events\.out\.tfevents\.|graph\.pbtxt$")
_NEVER_SHARED = re.compile(
    r"^\.resilient_tf[.-](?!summaries$)"
    r"|\.tmp[0-9a-f]{32}$|\.tempstate[0-9]+$|_temp(_[0-9a-f]{32})?$|^temp-[0-9]{10}$"
)


class Fetching(enum.IntEnum):
    NOTHING = 0
    """The files only go to the record, and deleting one has no effect there."""
    SMALL_FILES = 1
    """All but logs and large files, which a task that only trains has no use for."""
    EVERYTHING = 2


@dataclasses.dataclass(frozen=True)
class _File:
    name: str
    here: Entry | None
    there: Entry | None

    @property
    def is_log(self) -> bool:
        """Logs only grow, and are never deleted for the other side."""
        return bool(_LOG.match(posixpath.basename(self.name)))

    @property
    def is_runs_log(self) -> bool:
        return self.is_log and "/" not in self.name

    @property
    def is_checkpoint(self) -> bool:
        return "/" not in self.name and bool(bundle_of(self.name) or self.name.endswith(META))

    def is_wanted(self, fetching: Fetching) -> bool:
        """Whether the record's version is to be fetched."""
        assert self.there is not None
        if self.is_checkpoint:
            # It is fetched when it is asked for. One that is here already is kept current, and whole.
            return bool(fetching and self.here)
        is_small = not self.is_log and self.there.size <= SMALL_BYTES
        return fetching >= (Fetching.SMALL_FILES if is_small else Fetching.EVERYTHING)


def _has_other_files(entries: list[Entry]) -> bool:
    own = {SET_ASIDE, *OWNER.state_files(entries)}
    others = (_File(each.name, None, each) for each in entries if not _NEVER_SHARED.search(each.name))
    return any(each.name not in own and not each.is_checkpoint for each in others)


def _is_start_of(part: str, whole: str) -> bool:
    with open(part, "rb") as first, open(whole, "rb") as second:
        return all(block == second.read(len(block)) for block in iter(lambda: first.read(1 << 20), b""))


class Sync:
    """Committed checkpoints and `checkpoint` files are left to the publisher and the working copy.

    `committed` gives the names that a `checkpoint` file of a record has had.
    """

    def __init__(
        self, folder: str, record: Store, scratch: Scratch, committed: Callable[[Store, str], Collection[str]]
    ) -> None:
        self._local, self._record, self._scratch = LocalStore(folder), record, scratch
        self._committed = committed
        self._ledger = Ledger(self._local, record.url)
        self._nested: dict[str, Sync] = {}
        self._conflicts: set[str] = set()
        self._conflict_folder = new_set_aside_folder()
        self._touched_at = time.monotonic()

    def run(self, fetching: Fetching, checkpoints: bool = True, wait_secs: float = _LOCK_WAIT_SECS) -> None:
        """Raises the first passing fault, or the last other one after it has seen to every file.

        Args:
            fetching: What comes from the record.
            checkpoints: Whether it covers those that nobody has committed, and the runs in subfolders.
            wait_secs: How long it waits for another pass on this machine.
        """
        is_shared = is_shared_folder(self._local.url)
        nested: set[str] = set()
        fetching = Fetching.NOTHING if is_shared else fetching
        with self._ledger.opened(wait_secs):
            self._reconcile_all(self._files(fetching, is_shared, checkpoints, nested), fetching)
        self._keep_from_cleaners()
        self._nested = {name: self._nested.get(name) or self._sync_within(name) for name in nested}
        for each in self._nested.values() if checkpoints else ():
            with contextlib.suppress(BusyError):
                each.run(fetching, wait_secs=0)

    def fill(self) -> None:
        """Fetches the small files, and sends nothing. What is missing here afterwards, the script deleted."""
        with self._ledger.opened(_LOCK_WAIT_SECS):
            files = self._files(Fetching.SMALL_FILES, False, True, set())
            self._ledger.keep_only(each.name for each in files if each.here)
            self._ledger.note_checked()
            for file in files:
                if file.there and self._ledger.is_same_here(file.name, file.here):
                    self._reconcile(file, Fetching.SMALL_FILES)

    def _sync_within(self, name: str) -> Sync:
        record = self._record.at(self._record.locate(name))
        return Sync(self._local.locate(name), record, self._scratch, self._committed)

    def _files(self, fetching: Fetching, is_shared: bool, checkpoints: bool, nested: set[str]) -> list[_File]:
        here, there = self._local.list(), self._record.list()
        own = {DEFAULT_STATE_FILE, *COPY.state_files(here), *OWNER.state_files(there)}
        copies = {
            name for each in own for name in unchanged_copies(self._local, COPY.read(self._local, each))
        }

        def is_ours(name: str) -> bool:
            if is_shared:
                return bool(_TENSORFLOW_OUTPUT.match(name))
            return name not in (*own, SET_ASIDE) and not {owner_of(name), name.rpartition(".")[0]} & copies

        here, there = ([entry for entry in side if is_ours(entry.name)] for side in (here, there))
        files = list(self._walk("", here, there, fetching, nested))
        if fetching:
            self._ledger.keep_only(each.name for each in files)
        unknown = [each for each in files if each.is_checkpoint and each.name not in self._ledger]
        committed: set[str] = set()
        if checkpoints and any(each.here and each.there for each in unknown):
            committed.update(*(self._committed(self._record, each) for each in own))
        left = {each.name for each in unknown if not each.here or owner_of(each.name) in committed}
        return [each for each in files if each.name not in left and (checkpoints or not each.is_checkpoint)]

    def _walk(
        self, folder: str, here: list[Entry], there: list[Entry], fetching: Fetching, nested: set[str]
    ) -> Iterator[_File]:
        sides = [{entry.name: entry for entry in side} for side in (here, there)]
        folders = {entry.name for entry in (*here, *there) if entry.is_folder}
        # What refers to other files follows them: an index, a `checkpoint` file, a SavedModel's graph.
        for filename in sorted(
            {*sides[0], *sides[1]}, key=lambda n: (n not in folders, n == DEFAULT_STATE_FILE, n)
        ):
            name, (ours, theirs) = posixpath.join(folder, filename), (side.get(filename) for side in sides)
            path = self._local.locate(name)
            if _NEVER_SHARED.search(filename) or not (ours or fetching):
                continue
            if filename not in folders:
                if not ours or os.path.isfile(path):
                    yield _File(name, ours, theirs)
                elif theirs and _LOG.match(filename) and not os.path.lexists(path):
                    yield _File(name, None, theirs)  # Gone since the listing, which tells of a wipe.
            elif all(each.is_folder for each in (ours, theirs) if each) and self._may_enter(path):
                inside, beyond = self._local.list(name), self._record.list(name) if theirs else []
                if not COPY.state_files(inside) and not OWNER.state_files(beyond):
                    yield from self._walk(name, inside, beyond, fetching, nested)
                elif ours or _has_other_files(beyond):
                    nested.add(name)  # A checkpoint directory within this one has a ledger of its own.

    def _may_enter(self, path: str) -> bool:
        is_readable = os.access(path, os.R_OK) or not os.path.exists(path)
        return is_readable and not os.path.islink(path) and path != self._record.url

    def _reconcile_all(self, files: list[_File], fetching: Fetching) -> None:
        deletions = self._deletions(files) if fetching else set()
        failure: Exception | None = None
        has_sent_all = True
        for file in (each for each in files if each not in deletions):
            try:
                self._reconcile(file, fetching)
            except Exception as error:
                if will_pass(error):
                    raise
                is_gone = isinstance(error, FileNotFoundError) and not (
                    file.here and os.path.exists(self._local.locate(file.name))
                )
                failure, has_sent_all = failure if is_gone else error, False
        if failure is not None:
            raise failure
        if fetching and not self._ledger.is_checked:
            self._ledger.note_checked()
        # Last, since a script deletes an export or a checkpoint only when it has written the next.
        if deletions and has_sent_all and not self._is_record_wiped(files):
            for file in sorted(deletions, key=lambda each: each.name):
                self._delete(self._local if file.here else self._record, file.name)

    def _deletions(self, files: list[_File]) -> set[_File]:
        """What one side has deleted, and the other has left as it was."""
        known = [each for each in files if each.name in self._ledger]
        # When the run's own logs have gone too, the side was wiped, and is filled again from the other.
        logs = [each for each in known if each.is_runs_log]
        if not (all(each.here and each.there for each in logs) and any(each.there for each in files)):
            return set()
        # A worker fetches no logs, so there the sign is that all has gone. A lone file may be a flag.
        visible = [each.name.partition("/")[0] for each in known if not each.name.startswith(".")]
        if len(visible) > 1 and not any(os.path.lexists(self._local.locate(name)) for name in set(visible)):
            return set()

        def is_deleted(file: _File) -> bool:
            if file.here is None:
                return self._ledger.is_checked and self._ledger.is_same_there(file.name, file.there)
            return file.there is None and self._ledger.is_same_here(file.name, file.here)

        return {each for each in known if not each.is_log and is_deleted(each)}

    def _is_record_wiped(self, files: list[_File]) -> bool:
        """A wipe in mid-pass leaves the logs in its first listing, and takes files out of the later ones."""
        logs = {each.name for each in files if each.is_runs_log and each.there}
        return not logs <= {each.name for each in self._record.list()}

    def _reconcile(self, file: _File, fetching: Fetching) -> None:
        name, here, there = file.name, file.here, file.there
        changed_here = not self._ledger.is_same_here(name, here)
        changed_there = not self._ledger.is_same_there(name, there)
        if here is None:
            self._fetch(file, fetching)
        elif there is None:
            self._send(file)
        elif file.is_log and here.size != there.size:
            self._send(file) if here.size > there.size else self._fetch(file, fetching)
        elif file.is_log:
            self._ledger.note_agreement(name, here, there)
        elif changed_here and changed_there:
            self._resolve(file, fetching)
        elif changed_here:
            self._send(file)
        elif changed_there:
            self._fetch(file, fetching)

    def _send(self, file: _File) -> None:
        # A copy holds still while it is sent and checksummed.
        with self._temporary() as still:
            shutil.copyfile(self._local.locate(file.name), still)
            if file.is_log and file.there and os.path.getsize(still) < file.there.size:
                return
            self._record.upload(still, file.name)
        self._ledger.note_agreement(file.name, file.here, self._record.entry(file.name))

    def _fetch(self, file: _File, fetching: Fetching) -> None:
        if not file.is_wanted(fetching):
            if file.here is None:
                self._ledger.forget(file.name)
            return
        with self._temporary() as download:
            self._record.download(file.name, download)
            self._install(file, download)

    def _install(self, file: _File, download: str) -> None:
        assert file.there is not None
        path = self._local.locate(file.name)
        if version(self._local.entry(file.name)) != version(file.here):
            return  # The script has just written it. The next pass sees a conflict.
        if file.here is None or file.is_log or file.is_checkpoint:
            with replacing(path) as partial:
                shutil.copyfile(download, partial)
        else:
            # In place, since the script may hold it open.
            self._ledger.note_fetch_in_place(file.name)
            shutil.copyfile(download, path)
        if file.there.modified is not None:
            os.utime(path, (time.time(), file.there.modified))
        self._ledger.note_agreement(file.name, self._local.entry(file.name), file.there)

    def _resolve(self, file: _File, fetching: Fetching) -> None:
        """Both sides have written it. The later wins, as on one disk, and the other is kept."""
        assert file.here is not None and file.there is not None
        path = self._local.locate(file.name)
        with self._temporary() as download:
            self._record.download(file.name, download)
            if filecmp.cmp(path, download, shallow=False):
                self._ledger.note_agreement(file.name, file.here, file.there)
            elif self._ledger.was_being_fetched(file.name) and _is_start_of(path, download):
                self._install(file, download)
            elif (file.there.modified or 0.0) <= (file.here.modified or 0.0):
                self._keep_aside(file.name, download)
                self._send(file)
            elif fetching:
                self._keep_aside(file.name, path)
                self._install(file, download)
            else:
                self._ledger.note_agreement(file.name, file.here, file.there)

    def _keep_aside(self, name: str, source: str) -> None:
        """Only the first and the latest, since two tasks may overwrite each other for a month."""
        is_first = name not in self._conflicts
        target = posixpath.join(self._conflict_folder, name if is_first else name + ".latest")
        with self._temporary() as still:
            shutil.copyfile(source, still)
            self._record.upload(still, target)
        self._conflicts.add(name)
        if is_first:
            logger.warning(
                "%s was written here and by another task. One version stays, and the other is in %s.",
                self._local.locate(name),
                redact(self._record.locate(target)),
            )

    def _delete(self, store: Store, name: str) -> None:
        store.remove(name)
        self._ledger.forget(name)
        other = self._record if store is self._local else self._local
        folder = posixpath.dirname(name)
        # An empty folder would still pass for an export.
        while folder and isinstance(store, LocalStore) and not os.path.isdir(other.locate(folder)):
            try:
                os.rmdir(store.locate(folder))
            except OSError:
                return
            folder = posixpath.dirname(folder)

    def _keep_from_cleaners(self) -> None:
        """Systems delete old files in temporary directories, which would pass for the script's doing."""
        if time.monotonic() - self._touched_at >= _TOUCH_SECS:
            self._touched_at = time.monotonic()
            for path in map(self._local.locate, self._ledger):
                with contextlib.suppress(OSError):
                    os.utime(path, ns=(time.time_ns(), os.stat(path).st_mtime_ns))

    @contextlib.contextmanager
    def _temporary(self) -> Iterator[str]:
        self._scratch.prepare()
        path = self._scratch.path("sync", uuid.uuid4())
        try:
            yield path
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)
