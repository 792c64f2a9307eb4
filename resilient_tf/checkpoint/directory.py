"""The checkpoint directory of a run: the record, and the chief's working copy of it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import posixpath
import threading
import time
import weakref
from concurrent import futures
from typing import Callable, Collection, ContextManager, Iterator

from ..calls import Call
from ..errors import CheckpointDirUnreachableError
from ..log import logger, one_line
from ..options import Options
from ..storage.patient import OutageError, PatientStore
from ..storage.redaction import fit_to_show, redact
from ..storage.resolver import PathLike, is_url, normalise, resolve_checkpoint_dir
from . import sharing
from .stored import position_files
from .stored.catalog import Catalog
from .stored.claim import Claim, SupersededError
from .stored.fetch import Checkpoint, drop_download, good_checkpoints, vouch_for
from .stored.names import INDEX, META, is_elsewhere, owner_of, without_spare
from .stored.notes import FINISHED
from .stored.place import Place, absolute
from .stored.publisher import Commit, Publisher, Source, copies_of
from .stored.retention import ListedRetention
from .stored.state import Stamp, State
from .stored.sync import Fetching
from .stored.working_copy import Files, files_at

__all__ = ["Checkpoint", "Commit", "Record", "RunDirectory", "Stamp", "SupersededError", "newest_of_writer"]

_PROBE_SECS = 15.0
_FIRST_SYNC_SECS = 5.0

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
        self.script_path = os.fsdecode(path) if not is_url(path) else place.local_path
        """The working copy as the script would spell it, for stock code to use."""
        self.state_file, self.is_private = place.state_file, place.is_private
        self._claim = Claim(place.state_file, place.typed if place.origin else None)
        self._fetching: Fetching | None = None
        """What this task takes of the other files, once it shares them."""
        self._lock = _locks.setdefault((os.getpid(), self.url), threading.RLock())
        self._cancelled = threading.Event()
        self._damaged: set[str] = set()
        self._commits = 0
        self._newest_prefix: str | None = None
        self.is_claimed = self._is_writer = self._is_finished = False

    def holds(self, directory_path: PathLike) -> bool:
        """Whether this leads to the working copy or the URL, from the current directory as it is now."""
        try:
            other = normalise(directory_path or ".")
        except ValueError:
            return False
        if absolute(other) in (self.url, self.local_path):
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
            if place.has_copy:
                self._share(Fetching.NOTHING if place.is_private else Fetching.EVERYTHING)

    def join(self, is_chief: bool) -> None:
        """Shares the other files, for a task that writes no checkpoints. It need not reach the record."""

        def share() -> None:
            try:
                if sharing.admits(self._place, Catalog(self._hasty_store(_PROBE_SECS), self.state_file)):
                    self._share(Fetching.EVERYTHING if is_chief else Fetching.SMALL_FILES)
            except CheckpointDirUnreachableError as error:
                logger.warning("The files in %s stay on this machine. %s", self.local_path, error)

        if self._place.origin is not None:
            futures.wait([Call(share).start()], _FIRST_SYNC_SECS)

    def open_for_writing(self) -> None:
        """Shows that the directory can be written, and takes it over from any older chief."""
        place = self._place
        with self._lock, self._explaining_local_errors():
            self.prepare(take_over=True)
            FINISHED.remove(self._hasty_store(_PROBE_SECS), place.state_file)
            self._publisher(place.store(self._cancelled)).clear_debris()
            self.is_claimed, self._is_finished = True, False
        _writers[_writer_key(place)] = self

    def record(self) -> Record:
        catalog = self._catalog()
        state = catalog.state or State()
        return Record(state.stamp, state.newest or None, state.edited, bool(catalog.candidates))

    def listed(self) -> list[tuple[str, float]]:
        """The names and times that a Saver inherits by resuming here."""
        catalog = self._catalog()
        state = catalog.state or State()
        names = [name for name in state.listed if name not in state.extra and not catalog.missing_files(name)]
        # The first commit finishes what a crash has left under a spare name.
        real = {name: without_spare(name) if name in catalog.journal.writing else name for name in names}
        return [
            (real[name], state.times.get(real[name], catalog.files(name)[-1].modified or 0.0))
            for name in names
        ]

    def is_unchanged_by(self, commit: Commit) -> bool:
        """Whether the record says already all that the commit would make it say."""
        state = self._catalog().state or State()
        if (
            state.edited
            or state.stamp is None
            or state.stamp.run_id != (commit.stamp and commit.stamp.run_id)
        ):
            return False
        decision = commit.retention.decide(state, commit.name, time.time())
        is_newest = state.newest == commit.name and commit.name not in state.extra
        return is_newest and tuple(decision.listed) == state.listed and not decision.expired

    def checkpoints(
        self, readable_elsewhere: Callable[[str], bool] | None = None, keys: Collection[str] | None = None
    ) -> Iterator[Checkpoint]:
        """Yields the good checkpoints, newest first, downloading and verifying each when it is asked for.

        Args:
            readable_elsewhere: Says whether the PS tasks can read a prefix whose files are missing here.
            keys: The tensors that have to be sound. The default is all.

        Raises:
            CheckpointCorruptError: There are checkpoints, and none is good.
        """
        commits = self._commits
        catalog = self._catalog()
        found = good_checkpoints(
            catalog,
            self._place.scratch,
            remember=False,
            keys=keys,
            readable_elsewhere=readable_elsewhere,
            on_damage=self._damaged.add,
        )
        for best in itertools.islice(found, 1):
            if self._is_writer and self._place.has_copy and not (best.on_ps_only or is_elsewhere(best.name)):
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

    def commit(self, source_prefix: str, commit: Commit) -> str:
        """Publishes the local bundle at `source_prefix`, and returns its local prefix.

        The source stays, and must never be changed in place, since it may be hard-linked.

        Raises:
            SupersededError: A newer chief has the directory.
            CheckpointDirUnreachableError: It cannot be written. The last good checkpoint stays.
        """
        files = {suffix: path for suffix, path in files_at(source_prefix).items() if suffix != META}
        meta = {} if commit.meta_graph is None else {"." + commit.meta_suffix: commit.meta_graph}
        with self._writing() as store:
            self._publish(store, _uploads(store, files, source_prefix), commit)
            return self._keep_committed(store, commit, {**files, **meta}) or store.locate(commit.name)

    def expect_own_save(self) -> None:
        """Before a Saver saves by itself."""
        if self._place.has_copy and self._is_writer:
            self._place.working_copy().expect_save()

    def commit_own_save(self, stamp: Stamp | None, left_list: Collection[str], in_record: bool) -> str:
        """Commits what a Saver has written, listed and pruned by itself, and returns its local prefix.

        Args:
            stamp: The run.
            left_list: The names that the Saver has just dropped from its list.
            in_record: Whether it was given the record's URL, and not the working copy.
        """
        place = self._place
        is_local = place.has_copy and not in_record
        with self._writing() as store:
            saved = place.working_copy().catalog() if is_local else Catalog(store, self.state_file)
            if saved.state is None or is_elsewhere(saved.state.newest):
                return ""
            name, listed = saved.state.newest, [each for each in saved.state.listed if not is_elsewhere(each)]
            deleted = [each for each in left_list if is_local and not saved.tensor_files(each)]
            commit = Commit(name, stamp, ListedRetention(listed, deleted), is_whole=False)
            prefix = saved.store.locate(name)
            if is_local:
                # What the Saver keeps beside the checkpoint has to be there first.
                failure = place.mirror().sync(checkpoints=False)
                if failure is not None:
                    raise CheckpointDirUnreachableError(
                        f"{name} is in {self.local_path}, but the files beside it have not reached "
                        f"{self.shown_url} ({one_line(fit_to_show(failure))}). Check the store."
                    )
            self._publish(store, _uploads(store, files_at(prefix), prefix) if is_local else None, commit)
            if is_local:
                self._keep_committed(store, commit, {})
            return prefix

    def commit_in_place(self, write: Callable[[str], bytes | None], commit: Commit) -> str:
        """`commit` for a bundle that `write(prefix)` puts in the record itself. Returns its prefix there.

        `write` returns the positions that go with it.
        """
        with self._writing() as store:
            publisher = self._publisher(store)
            publisher.clear_debris()
            folder = publisher.staging_folder
            staged = posixpath.join(folder, "model")
            try:
                store.write(posixpath.join(folder, "in-use"), b"")  # A plain Saver needs the folder to exist.
                commit = dataclasses.replace(commit, positions=write(store.locate(staged)))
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
            return store.locate(commit.name)

    def positions_of(self, name: str) -> bytes | None:
        """Raises `ValueError`, with the reason, for a file that does not belong to that checkpoint."""
        return None if is_elsewhere(name) else position_files.read(self._catalog().store, name)

    def discard_positions(self) -> None:
        """Those of a finished run are not for the next one."""
        with self._writing() as store:
            self._claim.check(store)
            position_files.remove_all(store)

    def mark_finished(self) -> None:
        """Tells `checkpoints_iterator` that no more checkpoints will come. A failure only warns."""
        try:
            with self._writing(patient=False) as store:
                self._claim.check(store)
                FINISHED.write(store, self._place.state_file)
                self._is_finished = True
        except CheckpointDirUnreachableError as error:
            logger.warning("Evaluators will not learn that the run has finished. %s", error)

    def withdraw_finished(self) -> None:
        if self._is_finished:
            self._is_finished = False
            with contextlib.suppress(CheckpointDirUnreachableError):
                FINISHED.remove(self._hasty_store(), self.state_file)

    def sync(self) -> None:
        """Exchanges the working copy's other files with the record now. A failure only warns."""
        if self._fetching is not None:
            self._place.mirror().sync(self._fetching)

    def fetch_other_files(self) -> None:
        """For a Saver that keeps part of a checkpoint beside it."""
        if self._place.has_copy and self._is_writer:
            self._place.mirror().sync(Fetching.EVERYTHING)

    def interrupt(self) -> None:
        """Ends the uploads and the retrying in other threads. Later calls work."""
        cancelled, self._cancelled = self._cancelled, threading.Event()
        cancelled.set()

    def close(self) -> None:
        """Interrupts, and ends the sharing after one more pass. `commit` still works."""
        self.interrupt()
        key = _writer_key(self._place)
        if _writers.get(key) is self:
            del _writers[key]
        if self._fetching is not None:
            self._place.mirror().leave(self)
            self._commit_unseen_save()
        if self._fetching is not None:
            self._place.mirror().last_sync(self._fetching)

    def _share(self, fetching: Fetching) -> None:
        self._fetching = fetching
        if self._place.mirror().join(self, fetching) and fetching:
            self.sync()

    def _commit_unseen_save(self) -> None:
        """A script may save once more on a stock session, after it has averaged its weights for instance."""
        try:
            if self.is_claimed and self._place.working_copy().has_unpublished_save():
                self.commit_own_save(self.record().stamp, (), in_record=False)
        except (CheckpointDirUnreachableError, OSError) as error:
            logger.warning(
                "The newest checkpoint in %s has not reached the record. %s", self.local_path, error
            )

    def _binding_working_copy(self, store: PatientStore) -> ContextManager[None]:
        place = self._place
        if not place.has_copy:
            return contextlib.nullcontext()
        record = Catalog(store, place.state_file)
        return place.working_copy().binding(record, self._claim.directory_id, place.options.run)

    def _catalog(self) -> Catalog:
        if self._is_writer:
            return Catalog(self._place.store(self._cancelled), self._place.state_file)
        return self._place.catalog_for_reader(self._cancelled)

    def _publisher(self, store: PatientStore) -> Publisher:
        return Publisher(store, self._place.state_file, lambda: self._claim.check(store))

    def _publish(self, store: PatientStore, source: Source | None, commit: Commit) -> None:
        state_file = self._place.state_file
        if self._is_finished:  # A save after the end, which evaluators should wait for.
            self._claim.check(store)
            FINISHED.remove(store, state_file)
        try:
            self._publisher(store).publish(source, commit, self._damaged)
        except SupersededError:
            if self._fetching is not None:
                self._fetching = None
                self._place.mirror().leave(self)
            raise
        except CheckpointDirUnreachableError as error:
            if not isinstance(error, OutageError):
                with contextlib.suppress(CheckpointDirUnreachableError):
                    self._publisher(self._hasty_store()).sweep()
            raise
        if _writer_key(self._place) in _writers:
            _writers[_writer_key(self._place)] = self
        self._commits += 1
        self._damaged.discard(commit.name)
        if self._is_finished:
            self.mark_finished()

    def _keep_committed(self, store: PatientStore, commit: Commit, files: Files) -> str | None:
        if not self._place.has_copy:
            return None
        catalog = Catalog(store, self.state_file)
        prefix = self._keep_locally(commit.name, files, catalog, commit.write_state)
        if prefix is not None:
            vouch_for(catalog, commit.name, prefix)
        return prefix

    def _moved_to_working_copy(self, checkpoint: Checkpoint, catalog: Catalog, commits: int) -> Checkpoint:
        """Leaves it where it is if a commit is under way, or has put a newer one there since `commits`."""
        prefix = None
        if self._lock.acquire(blocking=False):
            try:
                if commits == self._commits:
                    files = files_at(checkpoint.prefix)
                    prefix = self._keep_locally(checkpoint.name, files, catalog)
            finally:
                self._lock.release()
        if prefix is None:
            return checkpoint
        drop_download(self.url, checkpoint.prefix)
        return dataclasses.replace(checkpoint, prefix=prefix)

    def _keep_locally(self, name: str, files: Files, record: Catalog, is_newest: bool = True) -> str | None:
        """Puts a committed checkpoint in the working copy, and returns its prefix there."""
        prefix = None
        try:
            # A Saver that has written here by itself also prunes here by itself.
            prefix = self._place.working_copy().install(name, files, record, is_newest, prunes=bool(files))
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


def _uploads(store: PatientStore, files: dict[str, str], prefix: str) -> Source:
    if INDEX not in files:
        raise FileNotFoundError(f"There is no checkpoint at {prefix} to commit.")
    sizes = {suffix: os.path.getsize(path) for suffix, path in files.items()}
    return Source(sizes, lambda suffix, filename: store.upload_unless_cancelled(files[suffix], filename))


def _writer_key(place: Place) -> tuple[int, str, str]:
    return os.getpid(), place.url, place.state_file


def newest_of_writer(place: Place) -> str | None:
    """The newest checkpoint in the working copy, if this process is the chief and so knows it already."""
    writer = _writers.get(_writer_key(place))
    prefix = writer._newest_prefix if writer else None
    return prefix if prefix and os.path.exists(prefix + INDEX) else None
