"""Captures what a save asks for, and hands it to the manager of its directory."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import tempfile
import threading
import time
from concurrent import futures
from typing import Any, Callable, Iterator

from .. import events
from ..calls import Call, ConnectionLost
from ..checkpoint.bundle import BundleWriter
from ..checkpoint.capture import Capture
from ..checkpoint.contents import Contents
from ..checkpoint.directory import Commit, RunDirectory, Stamp, SupersededError
from ..checkpoint.manager import CheckpointManager, Request, SkippedError, Urgency
from ..checkpoint.managers import Managers
from ..checkpoint.saver_retention import SaverRetention
from ..checkpoint.stored.names import INDEX, PRIVATE_PREFIX
from ..checkpoint.stored.retention import Retention
from ..checkpoint.stored.working_copy import files_at
from ..clock import Clock
from ..errors import CheckpointDirUnreachableError
from ..log import logger, one_line
from ..recovery.event_queue import EventQueue
from ..recovery.state import SharedState
from ..runtime import compat
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..snapshots.manifest import SPOOL, Snapshot
from ..snapshots.store import DamagedSnapshotError, SnapshotStore
from ..storage.resolver import is_url
from .caller import BACKGROUND, SCRIPT, Caller
from .dispatcher import Dispatcher
from .job import Job
from .position_keeper import PositionKeeper
from .progress import Progress
from .reporter import Reporter
from .routes import Routes
from .snapshotter import Snapshotter

_SURVIVABLE = (
    CheckpointDirUnreachableError,
    DamagedSnapshotError,
    OSError,
    tf.errors.ResourceExhaustedError,
    tf.errors.CancelledError,
)


@dataclasses.dataclass(frozen=True)
class Save:
    """One checkpoint that is wanted. Saves by one Saver under one prefix are equal."""

    saver: Any
    directory: RunDirectory
    base: str
    folder: str = dataclasses.field(compare=False)
    """The directory, as the script spells it."""
    step: int | None = dataclasses.field(compare=False)
    """The number in its name."""
    meta_graph: Callable[[], bytes] | None = dataclasses.field(compare=False)
    meta_suffix: str = dataclasses.field(default="meta", compare=False)
    write_state: bool = True
    is_extra: bool = False
    """Whether it is outside the Saver's own history, so that it must push out none of that."""

    @property
    def name(self) -> str:
        return compat.checkpoint_name(self.saver, self.base, self.step)

    @property
    def retention(self) -> Retention:
        return Retention() if self.is_extra else SaverRetention(self.saver, self.folder, self._is_its_folder)

    def _is_its_folder(self, folder: str) -> bool:
        # The script may have changed its current directory by the time of the commit.
        return folder == self.folder or self.directory.holds(folder)


def _despite_damage(save: Callable[[], str]) -> str:
    """The store knows of the damage by then, so a second capture builds on none of it."""
    with contextlib.suppress(DamagedSnapshotError):
        return save()
    return save()


class Checkpointer:
    def __init__(
        self,
        job: Job,
        state: SharedState,
        event_queue: EventQueue,
        dispatcher: Dispatcher,
        managers: Managers,
        store: SnapshotStore,
        snapshotter: Snapshotter,
        contents: Contents,
        progress: Progress,
        keeper: PositionKeeper,
        reporter: Reporter,
        clock: Clock,
    ) -> None:
        self._job, self._state, self._event_queue, self._dispatcher = job, state, event_queue, dispatcher
        self._managers, self._store, self._snapshotter, self._contents = (
            managers,
            store,
            snapshotter,
            contents,
        )
        self._progress, self._reporter, self._clock = progress, reporter, clock
        self._keeper = keeper
        self._routes = Routes(job, store, snapshotter, contents)
        self._meta_graphs: dict[Any, bytes] = {}
        # Held from a capture's start until it is queued, so that the queues are in the order of the captures.
        self._turn = threading.Lock()
        self._deferred: futures.Future[Any] | None = None

    def check_route(self, saver: Any, directory: RunDirectory) -> None:
        """Raises now what the first save would."""
        self._routes.is_through_servers(saver, directory)

    def save(self, save: Save, caller: Caller = SCRIPT) -> str:
        """Returns the checkpoint's prefix, after its commit."""

        def attempt() -> str:
            with self._in_turn(caller):
                commit = self._capture_and_queue(save, Urgency.AWAITED, caller)
            return commit.result()

        try:
            return _despite_damage(attempt)
        except OSError as error:
            raise CheckpointDirUnreachableError(
                f"{self._job.where} has nowhere to put {save.name} on its way to {save.directory.shown_url} "
                f"({one_line(error)}). Make room in {self._store.location} or "
                f"{save.directory.local_path}."
            ) from error

    def schedule(self, save: Save, caller: Caller) -> None:
        """Holds up training for the capture at most. A failure warns, until too much work is unsaved."""
        manager = self._managers.of(save.directory)

        def capture(caller: Caller) -> None:
            try:
                commit = self._capture_and_queue(save, Urgency.SCHEDULED, caller)
            except Exception as error:
                if not (caller is BACKGROUND or isinstance(error, _SURVIVABLE)):
                    raise
                self._note_failure(manager, save, error)
            else:
                commit.add_done_callback(lambda done: self._note_failure(manager, save, done.exception()))

        if self._snapshotter.streams and not self._routes.is_through_servers(save.saver, save.directory):
            self._turn.acquire()
            self._deferred = call = Call(lambda: capture(BACKGROUND))
            call.add_done_callback(lambda _: self._turn.release())
            manager.expect(call.start())
            return
        with self._in_turn(caller):
            capture(caller)
        if self._job.in_process and not is_url(save.directory.url):
            # Such scripts often read the files between two steps, with TensorFlow's own readers.
            manager.wait()

    def wait_for_deferred_capture(self) -> None:
        """Before the script changes the state other than by a step. Stock's save would not see that."""
        deferred = self._deferred
        if deferred is not None and not deferred.done():
            futures.wait([deferred])

    def prepare_last(self, save: Save, connection: Connection) -> Callable[[], Any]:
        """Captures on this very connection, with no recovery and no turn, and returns the commit."""
        if self._routes.is_through_servers(save.saver, save.directory):
            return lambda: self._save_on_servers(save, Urgency.LAST, SCRIPT).result()
        capture = functools.partial(
            self._snapshotter.capture, connection, save.saver, save.directory.local_path
        )
        ready = [capture()]
        return lambda: _despite_damage(
            lambda: self._queue_capture(save, ready.pop() if ready else capture(), Urgency.LAST).result()
        )

    def publish_newest_snapshot(self, describe: Callable[[int | None], Save]) -> str | None:
        """For when the servers are gone: commits the last snapshot, if no checkpoint is as new."""
        while True:
            with self._store.newest() as snapshot, contextlib.suppress(DamagedSnapshotError):
                is_newer = snapshot and snapshot.serial > self._store.committed_serial and snapshot.trained
                # Layers that the servers keep are gone with them.
                if snapshot and is_newer and snapshot.route == SPOOL:
                    with contextlib.suppress(SkippedError):
                        return self._queue_snapshot(describe(snapshot.step), snapshot, Urgency.LAST).result()
                return None

    def commit_own_save(self, save: Save, left_list: list[str]) -> None:
        """For a Saver that has just written the checkpoint by itself."""
        serial = self._clock.next_serial()

        def write(_: bool) -> str:
            began = time.monotonic()
            prefix = save.directory.commit_own_save(self._stamp(serial), left_list, is_url(save.folder))
            self._reporter.emit(events.CHECKPOINT, where=save.name, seconds=time.monotonic() - began)
            return prefix

        request = Request(save.name, serial, save, Urgency.AWAITED, self._is_whole(save), write)
        self._managers.of(save.directory).save(request).result()

    def retry_failed_saves(self, read_step: Callable[[], int | None]) -> None:
        for manager in self._managers:
            for save in manager.failed_series:
                self.save(save if save.step is None else dataclasses.replace(save, step=read_step()))

    def export(self, saver: Any, folder: str, base: str, step: int | None, caller: Caller) -> str:
        """Writes a bare bundle in a local folder, as a SavedModel needs. Returns its name."""
        os.makedirs(folder or ".", exist_ok=True)

        def write(connection: Connection) -> int | None:
            with BundleWriter(draft) as writer:
                capture = Capture(connection, self._contents.transfers, self._job.model.step)
                capture.save(self._contents.layout(saver), writer, scratch)
                capture.finish()
                writer.finish()
            return capture.step

        # What has that name now stays whole until its successor is.
        with tempfile.TemporaryDirectory(prefix=PRIVATE_PREFIX, dir=folder or ".") as scratch:
            draft = os.path.join(scratch, "draft")
            name = compat.checkpoint_name(
                saver, base, self._true_step(step, self._dispatcher.call(write, caller))
            )
            for suffix, path in sorted(files_at(draft).items(), key=lambda each: each[0] == INDEX):
                os.replace(path, os.path.join(folder, name + suffix))
        return name

    def _true_step(self, named: int | None, held: int | None) -> int | None:
        if self._progress.names_truly(named, held):
            return named
        logger.warning("A fault has taken the run back, so the save for step %d is named %d.", named, held)
        return held

    def is_committed_already(self, save: Save) -> bool:
        """Whether the save would only repeat the last commit, given that the state is the same."""
        return save.directory.is_unchanged_by(Commit(save.name, self._stamp(0), save.retention))

    def meta_graph(self, saver: Any, strip_default_attrs: bool = False) -> Callable[[], bytes]:
        """A finished graph is serialised once, behind training."""
        graph = self._job.plan.graph

        def serialise() -> bytes:
            key = saver, graph.version, strip_default_attrs
            known = self._meta_graphs.get(key) if graph.finalized else None
            if known is None:
                with graph.as_default():
                    known = saver.export_meta_graph(
                        strip_default_attrs=strip_default_attrs
                    ).SerializeToString()
                self._meta_graphs = {key: known}
            return known

        return serialise

    @contextlib.contextmanager
    def _in_turn(self, caller: Caller) -> Iterator[None]:
        # Whoever has the turn may be waiting for the very recovery in which a hook is saving.
        with contextlib.nullcontext() if caller.connection else self._turn:
            yield

    def _capture_and_queue(self, save: Save, urgency: Urgency, caller: Caller) -> futures.Future[str]:
        if self._routes.is_through_servers(save.saver, save.directory):
            return self._save_on_servers(save, urgency, caller)

        def capture(connection: Connection) -> Snapshot:
            snapshot = self._snapshotter.capture(connection, save.saver, save.directory.local_path)
            try:
                self._snapshot_for(save, connection)
            except BaseException:
                self._store.release(snapshot)
                raise
            return snapshot

        return self._queue_capture(save, self._dispatcher.call(capture, caller), urgency)

    def _snapshot_for(self, save: Save, connection: Connection) -> None:
        """Once the save has its serial, since its commit outdates the snapshots before that."""
        if self._outdates_snapshots(save):
            self._snapshotter.secure_beside_save(connection)

    def _queue_capture(self, save: Save, snapshot: Snapshot, urgency: Urgency) -> futures.Future[str]:
        commit = self._queue_snapshot(save, snapshot, urgency)
        commit.add_done_callback(lambda _: self._store.release(snapshot))
        return commit

    def _queue_snapshot(self, save: Save, snapshot: Snapshot, urgency: Urgency) -> futures.Future[str]:
        save = dataclasses.replace(save, step=self._true_step(save.step, snapshot.step))

        def write(commit: Commit) -> str:
            positions = snapshot.read_positions() if self._takes_positions(save) else None
            with self._store.as_checkpoint(snapshot, save.directory.local_path) as prefix:
                return save.directory.commit(prefix, dataclasses.replace(commit, positions=positions))

        return self._queue(save, urgency, snapshot.serial, snapshot.step, snapshot.finite, write)

    def _save_on_servers(self, save: Save, urgency: Urgency, caller: Caller) -> futures.Future[str]:
        """The future is done, since the state is read during the commit."""
        definition, step = save.saver.saver_def, self._job.model.step_tensor
        tries: list[futures.Future[str]] = []

        def attempt(connection: Connection) -> None:
            # The directory's writer must not wait for a recovery, in which a hook may save.
            def save_on(prefix: str) -> bytes | None:
                def fetch() -> None:
                    connection.run(definition.save_tensor_name, {definition.filename_tensor_name: prefix})

                records = self._keeper.read_records(connection)
                positions = self._keeper.capture(connection, records, fetch, self._snapshotter.streams)
                return positions if self._takes_positions(save) else None

            held = None if step is None else int(connection.run_on(step.graph, step))
            named = dataclasses.replace(save, step=self._true_step(save.step, held))
            write = functools.partial(save.directory.commit_in_place, save_on)
            serial = self._clock.next_serial()
            if urgency is not Urgency.LAST:
                self._snapshot_for(save, connection)
            tries.append(self._queue(named, urgency, serial, held, True, write))
            if isinstance(tries[-1].exception(), (ConnectionLost, tf.errors.OpError)):
                tries[-1].result()

        self._dispatcher.call(attempt, caller)
        return tries[-1]

    def _queue(
        self,
        save: Save,
        urgency: Urgency,
        serial: int,
        step: int | None,
        finite: bool,
        commit: Callable[[Commit], str],
    ) -> futures.Future[str]:
        is_whole = self._is_whole(save)

        def write(is_newest: bool) -> str:
            began, lists = time.monotonic(), save.write_state and is_newest
            meta_graph = save.meta_graph() if save.meta_graph else None
            stamp, suffix = self._stamp(serial), save.meta_suffix
            prefix = commit(
                Commit(save.name, stamp, save.retention, finite, is_whole, meta_graph, suffix, lists)
            )
            if lists and self._outdates_snapshots(save):
                self._snapshotter.note_commit(serial)
            self._reporter.emit(
                events.CHECKPOINT, step=step, where=save.name, seconds=time.monotonic() - began
            )
            return prefix

        return self._managers.of(save.directory).save(
            Request(save.name, serial, save, urgency, is_whole, write)
        )

    def _takes_positions(self, save: Save) -> bool:
        return save.directory is self._job.plan.directory and not self._keeper.is_finished

    def _is_whole(self, save: Save) -> bool:
        return save.write_state and self._contents.is_like_ours(save.saver)

    def _outdates_snapshots(self, save: Save) -> bool:
        return self._is_whole(save) and save.directory is self._job.plan.directory

    def _stamp(self, serial: int) -> Stamp:
        return Stamp(self._state.now.run.id, self._state.now.run.name, serial)

    def _note_failure(self, manager: CheckpointManager, save: Save, error: BaseException | None) -> None:
        if not isinstance(error, Exception) or isinstance(error, SkippedError):
            return
        if isinstance(error, SupersededError) or not isinstance(error, _SURVIVABLE):
            self._event_queue.end(error)
            return
        manager.note_failure(save, self._clock.next_serial())
        self._reporter.emit(events.SAVE_FAILED, where=save.name, cause=one_line(error))
        if manager.unsaved_secs <= self._job.options.max_unsaved_secs:
            logger.warning(
                "%s was not saved. The last good checkpoint stays, and training goes on. %s", save.name, error
            )
            return
        fatal = CheckpointDirUnreachableError(
            f"{self._job.where} has committed nothing to {save.directory.shown_url} for "
            f"{manager.unsaved_secs:.0f} s, which is more than max_unsaved_secs. Mend the store and start "
            f"again. The last error: {error}"
        )
        fatal.__cause__ = error
        self._event_queue.end(fatal)
