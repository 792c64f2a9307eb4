"""The checkpoint directory of a run: the record, and the chief's working copy of it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import posixpath
import threading
import weakref
from typing import Any, Callable, ContextManager, Iterator, Mapping

from ..errors import CheckpointDirUnreachableError
from ..log import logger, one_line
from ..options import Options
from ..storage.deadline import Deadline
from ..storage.patient import OutageError, PatientStore
from ..storage.redaction import redact
from ..storage.resolver import PathLike, is_url, normalise, resolve_checkpoint_dir
from .stored.catalog import Catalog
from .stored.claim import Claim, SupersededError
from .stored.fetch import Checkpoint, drop_download, good_checkpoints, vouch_for
from .stored.mirror import Mirror
from .stored.names import INDEX, check_plain, owner_of
from .stored.notes import FINISHED
from .stored.place import Place, absolute
from .stored.publisher import Commit, Publisher, Source, copies_of
from .stored.retention import Retention
from .stored.state import Stamp, State
from .stored.working_copy import files_at

__all__ = [
    "Checkpoint",
    "Record",
    "Retention",
    "RunDirectory",
    "Stamp",
    "SupersededError",
    "newest_of_writer",
]

_PROBE_SECS = 15.0
_LAST_SYNC_SECS = 60.0

_writers: weakref.WeakValueDictionary[tuple[int, str, str], RunDirectory] = weakref.WeakValueDictionary()
_locks: dict[tuple[int, str], threading.RLock] = {}


@dataclasses.dataclass(frozen=True)
class Record:
    """What the `checkpoint` file says."""

    stamp: Stamp | None
    newest: str | None
    edited: bool
    """Whether someone changed which checkpoint the file names since our commit."""
    has_checkpoints: bool


class RunDirectory:
    """Everything that reads works without `open_for_writing`, and without the right to write."""

    def __init__(self, path: PathLike, options: Options, latest_filename: str | None = None) -> None:
        self._place = place = Place(path, options, latest_filename)
        self.url = place.url
        """The record: a URL or an absolute path."""
        self.shown_url = redact(place.url)
        """The same without any password, for messages."""
        self.local_path = place.local_path
        """The working copy. For a plain directory it is the record itself."""
        self._claim = Claim(place.state_file, place.origin)
        self._mirror = Mirror(place.local_path, place.record, place.scratch) if place.has_copy else None
        self._lock = _locks.setdefault((os.getpid(), self.url), threading.RLock())
        self._cancelled = threading.Event()
        self._damaged: set[str] = set()
        self._commits = 0
        self._newest_prefix: str | None = None
        self.is_claimed = self._is_writer = self._is_finished = False

    def holds(self, directory_path: PathLike) -> bool:
        """Whether this is the path as typed, the working copy or the URL."""
        try:
            other = normalise(directory_path or ".")
        except ValueError:
            return False
        if other == self._place.typed or absolute(other) in (self.url, self.local_path):
            return True
        with contextlib.suppress(OSError):
            return not is_url(other) and os.path.samefile(other, self.local_path)
        return False

    def prepare(self, take_over: bool = False) -> None:
        """Sets up the working copy. Unless told, it leaves the directory with whichever chief has it."""
        place, probe = self._place, self._hasty_store(_PROBE_SECS)
        resolve_checkpoint_dir(place.typed, place.options.root or "")  # For its warning.
        if take_over or not self._is_writer:
            with self._lock, self._explaining_local_errors():
                is_owned = self._claim.prepare(probe)
                with self._binding_working_copy(place.store(self._cancelled)):
                    if take_over or not is_owned:
                        self._claim.take(probe)
                self._is_writer = True

    def open_for_writing(self) -> None:
        """Shows that the directory can be written, and takes it over from any older chief."""
        place = self._place
        with self._lock, self._explaining_local_errors():
            self.prepare(take_over=True)
            FINISHED.remove(self._hasty_store(_PROBE_SECS), place.state_file)
            self._publisher(place.store(self._cancelled)).clear_debris()
            self.is_claimed, self._is_finished = True, False
        _writers[os.getpid(), self.url, place.state_file] = self
        if self._mirror is not None:
            self._mirror.stop()
            self._mirror.start()

    def record(self) -> Record:
        catalog = self._catalog()
        state = catalog.state or State()
        return Record(state.stamp, state.newest or None, state.edited, bool(catalog.candidates))

    def checkpoints(self, readable_elsewhere: Callable[[str], bool] | None = None) -> Iterator[Checkpoint]:
        """Yields the good checkpoints, newest first, downloading and verifying each when it is asked for.

        Args:
            readable_elsewhere: Says whether the PS tasks can read a prefix whose files are missing here.

        Raises:
            CheckpointCorruptError: There are checkpoints, and none is good.
        """
        commits = self._commits
        catalog = self._catalog()
        found = good_checkpoints(
            catalog,
            self._place.scratch,
            remember=False,
            readable_elsewhere=readable_elsewhere,
            on_damage=self._damaged.add,
        )
        for best in itertools.islice(found, 1):
            if self._is_writer and self._place.has_copy and not best.on_ps_only:
                best = self._moved_to_working_copy(best, catalog, commits)
            yield best
        yield from found

    def start_afresh(self) -> None:
        """Sets the old checkpoints aside, so that the directory reads as empty."""
        with self._writing() as store:
            if self._place.has_copy:
                self._place.working_copy().clear()
            folder = self._publisher(store).set_all_aside()
            self._damaged.clear()
            self._newest_prefix = None
        if folder is not None:
            logger.warning("Starting afresh. The old checkpoints are now in %s.", redact(folder))

    def commit(
        self, source_prefix: str, name: str, stamp: Stamp, retention: Retention, **details: Any
    ) -> str:
        """Publishes the local bundle at `source_prefix` as `name`, and returns its local prefix.

        The source stays, and must never be changed in place, since it may be hard-linked. `details` are
        `finite`, `meta_graph`, `meta_suffix` and `write_state`.

        Raises:
            SupersededError: A newer chief has the directory.
            CheckpointDirUnreachableError: It cannot be written. The last good checkpoint stays.
        """
        commit = Commit(check_plain(name, "The checkpoint's name"), stamp, retention, **details)
        files = {suffix: path for suffix, path in files_at(source_prefix).items() if suffix != ".meta"}
        if INDEX not in files:
            raise FileNotFoundError(f"There is no checkpoint at {source_prefix} to commit.")
        sizes = {suffix: os.path.getsize(path) for suffix, path in files.items()}
        meta = {} if commit.meta_graph is None else {"." + commit.meta_suffix: commit.meta_graph}
        with self._writing() as store:
            source = Source(sizes, lambda suffix, filename: store.upload(files[suffix], filename))
            state = self._publish(store, source, commit)
            prefix = self._keep_locally(name, {**files, **meta}, state, is_newest=commit.write_state)
            if prefix is not None:
                with contextlib.suppress(CheckpointDirUnreachableError):
                    vouch_for(Catalog(self._hasty_store(), self._place.state_file), name, prefix)
            return prefix or store.locate(name)

    def commit_in_place(
        self, write: Callable[[str], None], name: str, stamp: Stamp, retention: Retention, **details: Any
    ) -> str:
        """`commit` for a bundle that `write(prefix)` puts in the record itself. Returns its prefix there."""
        commit = Commit(check_plain(name, "The checkpoint's name"), stamp, retention, **details)
        with self._writing() as store:
            publisher = self._publisher(store)
            publisher.clear_debris()
            folder = publisher.staging_folder
            staged = posixpath.join(folder, "model")
            try:
                store.write(posixpath.join(folder, "in-use"), b"")  # A plain Saver needs the folder to exist.
                write(store.locate(staged))
                found = [entry for entry in store.list(folder) if owner_of(entry.name) == "model"]
                sizes = {entry.name[len("model") :]: entry.size for entry in found}
                if INDEX not in sizes:
                    raise CheckpointDirUnreachableError(
                        f"The PS tasks saved to {redact(store.locate(staged))}, but the chief sees nothing "
                        "there. Give all tasks one shared directory, or a larger spool."
                    )
                self._publish(store, copies_of(store, staged, sizes), commit)
            finally:
                with contextlib.suppress(Exception):
                    store.direct.remove_folder(folder)
            if self._place.has_copy and commit.write_state:
                self._newest_prefix = None
                self._place.working_copy().clear()
            return store.locate(name)

    def mark_finished(self) -> None:
        """Tells `checkpoints_iterator` that no more checkpoints will come. A failure only warns."""
        try:
            with self._writing(patient=False) as store:
                self._claim.check(store)
                FINISHED.write(store, self._place.state_file)
                self._is_finished = True
        except CheckpointDirUnreachableError as error:
            logger.warning("Evaluators will not learn that the run has finished. %s", error)

    def sync(self) -> None:
        """Sends the working copy's other files now. A failure only warns."""
        if self._mirror is not None and self.is_claimed:
            self._mirror.sync()

    def close(self) -> None:
        """Ends the retrying in other threads, and the mirroring after one more pass. `commit` still works."""
        cancelled, self._cancelled = self._cancelled, threading.Event()
        cancelled.set()
        self._claim.release()
        key = (os.getpid(), self.url, self._place.state_file)
        if _writers.get(key) is self:
            del _writers[key]
        if self._mirror is not None:
            self._mirror.stop()
            try:
                Deadline(_LAST_SYNC_SECS).run(self.sync)
            except TimeoutError:
                logger.warning("Some files in %s have not reached %s.", self.local_path, self.shown_url)

    def _binding_working_copy(self, store: PatientStore) -> ContextManager[None]:
        place = self._place
        if not place.has_copy:
            return contextlib.nullcontext()
        record = Catalog(store, place.state_file)
        return place.working_copy().binding(
            record, self._claim.directory_id, place.options.run, place.is_private
        )

    def _catalog(self) -> Catalog:
        if self._is_writer:
            return Catalog(self._place.store(self._cancelled), self._place.state_file)
        return self._place.catalog_for_reader(self._cancelled)

    def _publisher(self, store: PatientStore) -> Publisher:
        return Publisher(store, self._place.state_file, lambda: self._claim.check(store))

    def _publish(self, store: PatientStore, source: Source, commit: Commit) -> State:
        state_file = self._place.state_file
        if self._is_finished:  # A save after the end, which evaluators should wait for.
            self._claim.check(store)
            FINISHED.remove(store, state_file)
        try:
            state = self._publisher(store).publish(source, commit, self._damaged)
        except SupersededError:
            if self._mirror is not None:
                self._mirror.stop()
                self._mirror = None
            raise
        except CheckpointDirUnreachableError as error:
            if not isinstance(error, OutageError):
                with contextlib.suppress(CheckpointDirUnreachableError):
                    self._publisher(self._hasty_store()).sweep()
            raise
        self._commits += 1
        self._damaged.discard(commit.name)
        if self._is_finished:
            self.mark_finished()
        return state

    def _moved_to_working_copy(self, checkpoint: Checkpoint, catalog: Catalog, commits: int) -> Checkpoint:
        """Leaves it where it is if a commit is under way, or has put a newer one there since `commits`."""
        prefix = None
        if self._lock.acquire(blocking=False):
            try:
                if commits == self._commits:
                    files = files_at(checkpoint.prefix)
                    prefix = self._keep_locally(checkpoint.name, files, catalog.state or State())
            finally:
                self._lock.release()
        if prefix is None:
            return checkpoint
        drop_download(self.url, checkpoint.prefix)
        return dataclasses.replace(checkpoint, prefix=prefix)

    def _keep_locally(
        self, name: str, files: Mapping[str, str | bytes], state: State, is_newest: bool = True
    ) -> str | None:
        """Puts a committed checkpoint in the working copy, if there is one. Returns its prefix there."""
        if not self._place.has_copy:
            return None
        prefix = None
        try:
            prefix = self._place.working_copy().install(name, files, state, is_newest)
        except (CheckpointDirUnreachableError, OSError) as error:
            logger.warning("%s is safe in %s, but not in the working copy (%s).", name, self.shown_url, error)
        if is_newest:
            self._newest_prefix = prefix
        return prefix

    def _hasty_store(self, secs: float = 2.0) -> PatientStore:
        retry = self._place.options.retry
        brief = dataclasses.replace(retry, give_up_after_secs=min(retry.give_up_after_secs, secs))
        return self._place.store(self._cancelled, brief)

    @contextlib.contextmanager
    def _writing(self, patient: bool = True) -> Iterator[PatientStore]:
        # Chosen before the wait for the lock, so that `close` cancels a commit that is queued too.
        store = self._place.store(self._cancelled) if patient else self._hasty_store()
        if not self._lock.acquire(timeout=-1 if patient else _PROBE_SECS):
            raise CheckpointDirUnreachableError(f"A commit to {self.shown_url} is still under way.")
        try:
            if not self.is_claimed:
                self.open_for_writing()
            yield store
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def _explaining_local_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointDirUnreachableError(
                f"Cannot use {self.local_path} as the working copy of {self.shown_url} "
                f"({one_line(error)}). Give a directory that this task can write."
            ) from error


def newest_of_writer(place: Place) -> str | None:
    """The newest checkpoint in the working copy, if this process is the chief and so knows it already."""
    writer = _writers.get((os.getpid(), place.url, place.state_file))
    prefix = writer._newest_prefix if writer else None
    return prefix if prefix and os.path.exists(prefix + INDEX) else None
