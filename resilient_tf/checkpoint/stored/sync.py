"""One pass that brings a working copy's other files and the record's into line. It imports no TensorFlow.

A ledger in the working copy holds how each file looked on both sides when they last agreed. That tells
which side has changed it since.
"""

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
from typing import Any, Iterator

from ...log import logger
from ...storage.base import Entry, Store, replacing
from ...storage.local import LocalStore
from ...storage.patient import will_pass
from ...storage.redaction import redact
from ...storage.resolver import is_shared_folder
from .locks import locked
from .names import DEFAULT_STATE_FILE, META, SET_ASIDE, bundle_of, new_set_aside_folder, owner_of
from .notes import COPY, LEDGER, OWNER
from .scratch import Scratch

SMALL_BYTES = 64 << 20

_FILES = "files"
_LOCK = ".resilient_tf.files.lock"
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
    def is_checkpoint(self) -> bool:
        return "/" not in self.name and bool(bundle_of(self.name) or self.name.endswith(META))


def _version(entry: Entry | None) -> list[Any] | None:
    return None if entry is None else [entry.size, entry.modified, entry.tag]


class Sync:
    """Committed checkpoints and `checkpoint` files are left to the publisher and the working copy."""

    def __init__(self, folder: str, record: Store, scratch: Scratch) -> None:
        self._local, self._record, self._scratch = LocalStore(folder), record, scratch
        self._ledger: dict[str, list[Any]] = {}
        self._seen: set[str] = set()
        """What this process has had here. Only the loss of these is the script's doing."""
        self._conflicts: set[str] = set()
        self._conflict_folder = new_set_aside_folder()
        self._touched_at = time.monotonic()

    def run(self, fetching: Fetching, checkpoints: bool = True) -> None:
        """Raises the first passing fault, or the last other one after it has seen to every file.

        Args:
            fetching: What comes from the record.
            checkpoints: Whether those that nobody has committed are sent too.
        """
        is_shared = is_shared_folder(self._local.url)
        fetching = Fetching.NOTHING if is_shared else fetching
        os.makedirs(self._local.url, exist_ok=True)
        descriptor = os.open(self._local.locate(_LOCK), os.O_RDWR | os.O_CREAT, 0o666)
        with locked(descriptor, _LOCK_WAIT_SECS) as is_ours:
            if not is_ours:
                raise TimeoutError("Another task on this machine is still sending these files")
            stored = LEDGER.read(self._local, _FILES)
            before = stored["files"] if stored.get("url") == redact(self._record.url) else {}
            self._ledger = dict(before)
            try:
                self._reconcile_all(self._files(fetching, is_shared, checkpoints), fetching)
            finally:
                if self._ledger != before:
                    LEDGER.write(self._local, _FILES, url=redact(self._record.url), files=self._ledger)
        self._keep_from_cleaners()

    def _files(self, fetching: Fetching, is_shared: bool, checkpoints: bool) -> list[_File]:
        here, there = self._local.list(), self._record.list()
        own = {DEFAULT_STATE_FILE, *COPY.state_files(here), *OWNER.state_files(there)}
        copies = {name for each in own for name in COPY.read(self._local, each).get("copies", ())}

        def is_ours(name: str) -> bool:
            if is_shared:
                return bool(_TENSORFLOW_OUTPUT.match(name))
            return name not in (*own, SET_ASIDE) and not {owner_of(name), name.rpartition(".")[0]} & copies

        here, there = ([entry for entry in side if is_ours(entry.name)] for side in (here, there))
        files = list(self._walk("", here, there, fetching))
        if fetching:
            self._ledger = {each.name: self._ledger[each.name] for each in files if each.name in self._ledger}
        return [
            each
            for each in files
            if not each.is_checkpoint
            or (checkpoints and (each.name in self._ledger or (each.here and not each.there)))
        ]

    def _walk(
        self, folder: str, here: list[Entry], there: list[Entry], fetching: Fetching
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
            elif all(each.is_folder for each in (ours, theirs) if each) and self._may_enter(path):
                inside, beyond = self._local.list(name), self._record.list(name) if theirs else []
                # A checkpoint directory within this one has a working copy of its own.
                if not COPY.state_files(inside) and not OWNER.state_files(beyond):
                    yield from self._walk(name, inside, beyond, fetching)

    def _may_enter(self, path: str) -> bool:
        is_readable = os.access(path, os.R_OK) or not os.path.exists(path)
        return is_readable and not os.path.islink(path) and path != self._record.url

    def _reconcile_all(self, files: list[_File], fetching: Fetching) -> None:
        # When the run's own logs have gone too, the side was wiped, and is filled again from the other.
        logs = [each for each in files if each.is_log and "/" not in each.name and each.name in self._ledger]
        deletes = bool(fetching) and all(each.here and each.there for each in logs)
        deletes = deletes and any(each.there for each in files)
        failure: Exception | None = None
        for file in files:
            try:
                self._reconcile(file, fetching, deletes and not file.is_log)
            except FileNotFoundError as error:
                failure = error if file.here and os.path.exists(self._local.locate(file.name)) else failure
            except Exception as error:
                if will_pass(error):
                    raise
                failure = error
        if failure is not None:
            raise failure

    def _reconcile(self, file: _File, fetching: Fetching, deletes: bool) -> None:
        name, here, there = file.name, file.here, file.there
        was_here, was_there = self._ledger.get(name, (None, None))
        changed_here, changed_there = _version(here) != was_here, _version(there) != was_there
        if here is None:
            if deletes and name in self._seen and not changed_there:
                self._delete(self._record, name)
            else:
                self._fetch(file, fetching)
            return
        self._seen.add(name)
        if there is None:
            self._delete(self._local, name) if deletes and not changed_here else self._send(file)
        elif file.is_log and here.size != there.size:
            self._send(file) if here.size > there.size else self._fetch(file, fetching)
        elif file.is_log:
            self._ledger[name] = [_version(here), _version(there)]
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
        self._ledger[file.name] = [_version(file.here), _version(self._record.entry(file.name))]

    def _fetch(self, file: _File, fetching: Fetching) -> None:
        assert file.there is not None
        is_small = not file.is_log and file.there.size <= SMALL_BYTES
        if file.is_checkpoint or fetching < (Fetching.SMALL_FILES if is_small else Fetching.EVERYTHING):
            if file.here is None:
                self._ledger.pop(file.name, None)
            return
        with self._temporary() as download:
            self._record.download(file.name, download)
            self._install(file, download)

    def _install(self, file: _File, download: str) -> None:
        assert file.there is not None
        path = self._local.locate(file.name)
        if _version(self._local.entry(file.name)) != _version(file.here):
            return  # The script has just written it. The next pass sees a conflict.
        if file.here is None or file.is_log:
            with replacing(path) as partial:
                shutil.copyfile(download, partial)
        else:
            shutil.copyfile(download, path)  # In place, since the script may hold it open.
        if file.there.modified is not None:
            os.utime(path, (time.time(), file.there.modified))
        self._ledger[file.name] = [_version(self._local.entry(file.name)), _version(file.there)]
        self._seen.add(file.name)

    def _resolve(self, file: _File, fetching: Fetching) -> None:
        """Both sides have written it. The later write wins, as on one disk, and the other is kept."""
        assert file.here is not None and file.there is not None
        path = self._local.locate(file.name)
        with self._temporary() as download:
            self._record.download(file.name, download)
            if filecmp.cmp(path, download, shallow=False):
                self._ledger[file.name] = [_version(file.here), _version(file.there)]
            elif (file.there.modified or 0.0) <= (file.here.modified or 0.0):
                self._keep_aside(file.name, download)
                self._send(file)
            elif fetching:
                self._keep_aside(file.name, path)
                self._install(file, download)
            else:
                self._ledger[file.name] = [_version(file.here), _version(file.there)]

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
                "%s was written here and by another task. The later version stays, and the other is in %s.",
                self._local.locate(name),
                redact(self._record.locate(target)),
            )

    def _delete(self, store: Store, name: str) -> None:
        store.remove(name)
        del self._ledger[name]
        self._seen.discard(name)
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
