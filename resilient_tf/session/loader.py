"""Fills the cluster from the newest good source: a snapshot, a checkpoint, or the initialisers."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, Callable, Sequence

from ..checkpoint.bundle import open_checkpoint
from ..checkpoint.contents import Contents
from ..checkpoint.directory import Record, RunDirectory
from ..checkpoint.layout import Assignment
from ..checkpoint.manager import wait_for_commits_to
from ..checkpoint.overtaken import unless_overtaken
from ..checkpoint.restore import is_in, keys_of, restore, run_initialiser
from ..clock import Clock
from ..cluster.tokens import Tokens
from ..errors import CheckpointDirUnreachableError, RecoveryFailedError
from ..log import Reminder, logger
from ..recovery.state import CHECKPOINT, INITIALISERS, SNAPSHOT, Load, SharedState
from ..runtime import compat
from ..runtime.aliases import Inspector
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import Variable
from ..snapshots.store import DamagedSnapshotError, SnapshotStore
from .caller import Callbacks, Caller, Kind
from .handover import Handover
from .job import Job
from .plan import Plan
from .position_keeper import PositionKeeper
from .progress import Progress
from .redo_log import RedoLog
from .snapshotter import Snapshotter

_EMPTY = Record(stamp=None, newest=None, edited=False, has_checkpoints=False)
_COMMIT_SECS = 5.0


class Loader:
    def __init__(
        self,
        job: Job,
        state: SharedState,
        session: Any,
        store: SnapshotStore,
        snapshotter: Snapshotter,
        contents: Contents,
        tokens: Tokens,
        progress: Progress,
        redo_log: RedoLog,
        keeper: PositionKeeper,
        callbacks: Callbacks,
        confirm: Callable[[Connection], None],
        clock: Clock,
        handover: Handover | None,
    ) -> None:
        self._job, self._state, self._session, self._handover = job, state, session, handover
        self._store, self._snapshotter, self._contents = store, snapshotter, contents
        self._progress, self._callbacks, self._confirm, self._clock = progress, callbacks, confirm, clock
        self._redo_log, self._keeper, self._inspector = redo_log, keeper, Inspector(job.model)
        self.drain_tokens, self.needs_redo = tokens.drain, redo_log.is_ahead_of

    @property
    def progress(self) -> tuple[int | None, int]:
        return self._progress.step, self._progress.steps_made

    @property
    def committed_serial(self) -> int:
        return self._store.committed_serial

    @property
    def stateful(self) -> frozenset[str]:
        """The servers that a load fills. A graph may grow onto more."""
        return self._job.placement.stateful

    def read_directory(self) -> Record:
        return self._plan.directory.record() if self._plan.directory else _EMPTY

    def start_afresh(self) -> None:
        if self._plan.directory is not None:
            self._plan.directory.start_afresh()

    def begin_run(self) -> None:
        stamp, run = self.read_directory().stamp, self._state.now.run
        self._clock.next_serial(above=stamp.serial if stamp else 0)
        self._store.begin_run(run.id, stamp.serial if stamp and stamp.run_id == run.id else 0)

    def from_snapshot(self, connection: Connection, finite_only: bool = False) -> Load | None:
        while True:
            with self._store.newest(finite_only) as snapshot, contextlib.suppress(DamagedSnapshotError):
                if snapshot is None:
                    return None
                self._clock.next_serial(above=snapshot.serial)
                self._run_saved_model_initialisers(connection)
                parts = self._store.restore(connection, snapshot, lambda _: True, self._fence(connection))
                self._load_positions(connection, snapshot.read_positions, SNAPSHOT, snapshot.step)
                break
        restored = frozenset(part.variable.name for part in parts if part.variable and part.variable.local)
        done = snapshot.trained or self._has_trained
        return Load(
            SNAPSHOT, snapshot.step, warm_start_done=done, serial=snapshot.serial, restored_locals=restored
        )

    def from_checkpoint(self, connection: Connection) -> Load | None:
        """One of this very run, for a load that must not fall back on the initialisers."""
        directory, state = self._plan.directory, self._state.now
        if directory is not None:
            wait_for_commits_to(
                directory.url, _COMMIT_SECS if state.start else self._job.profile.give_up_after_secs
            )
        stamp = None if self._plan.resumes else self.read_directory().stamp
        is_ours = self._plan.resumes or (stamp is not None and stamp.run_id == state.run.id)
        return self._from_checkpoint(connection) if is_ours else None

    def as_stock_does(self, connection: Connection) -> Load:
        plan = self._plan
        if self._handover is not None:
            return self._as_script_did(connection, self._handover)
        if plan.wait_for_checkpoint and plan.saver is not None:
            self._wait_for_checkpoint(connection)
        return (self._from_checkpoint(connection) if plan.resumes else None) or self._initialise(connection)

    def nothing_to_load(self, lost: Sequence[str]) -> Exception:
        return RecoveryFailedError(
            f"{', '.join(lost) or 'A parameter server'} lost its state, and {self._job.where} has no "
            f"snapshot in {self._store.location} and no checkpoint to restore. To train from the beginning, "
            "restart all parameter servers or set RESILIENT_TF_RUN to a new name."
        )

    def finish_load(self, connection: Connection) -> None:
        source = self._state.now.load.source
        if source != SNAPSHOT:
            self._store.discard()
        if source == INITIALISERS or (source != SNAPSHOT and self._plan.directory is None):
            self._snapshotter.secure(connection)

    def is_initialised(self, connection: Connection) -> bool:
        samples = {each.task: each for each in self._hosted_state()}
        return len(self._inspector.live(connection, samples.values())) == len(samples)

    def is_worth_adopting(self, connection: Connection) -> bool:
        hosted = self._hosted_state()
        live = self._inspector.live(connection, hosted)
        broken = self._inspector.with_nan(connection, [each for each in live if each.trainable])
        if broken:
            logger.warning("%s holds NaN on the servers, so their live state is overwritten.", broken[0].name)
        # The last chief may have failed because its set-up left variables out.
        declared = {each.op for each in self._plan.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)}
        is_whole = all(each in live for each in hosted if each.op in declared)
        return not broken and (is_whole or self._plan.script_loads)

    def revive(self, connection: Connection) -> None:
        """Brings back what died with this task's process, while the servers' state lives on."""
        job = self._job
        unhosted = [each for each in job.model.state if not job.placement.is_hosted(each.task)]
        dead = set(unhosted) - self._inspector.live(connection, unhosted)
        if dead and not job.plan.script_loads:
            self._load_some(connection, lambda part: part.variable in dead)
            self._initialise_some(connection, dead - self._inspector.live(connection, unhosted))

    def resume_inputs(self, connection: Connection) -> None:
        """Restores saved iterators and private tables, which a new session has lost."""
        has_saveables = self._plan.graph.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS)
        if has_saveables and any(part.private for part in self._contents.parts(self._plan.saver)):
            self._load_some(connection, lambda part: part.private)

    def read_step(self, connection: Connection) -> int | None:
        tensor = self._job.model.step_tensor
        # A graph may leave its global step to local_init_op.
        with contextlib.suppress(tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            return None if tensor is None else int(connection.run_on(tensor.graph, tensor))
        return None

    @property
    def _plan(self) -> Plan:
        return self._job.plan

    @property
    def _has_trained(self) -> bool:
        """If so, the redo log brings the warm start back after any load."""
        return self._state.now.start is not None and self._state.now.load.warm_start_done

    def _fence(self, connection: Connection) -> Callable[[], None]:
        return functools.partial(self._confirm, connection)

    def _hosted_state(self) -> list[Variable]:
        return [each for each in self._job.model.state if self._job.placement.is_hosted(each.task)]

    def _from_checkpoint(self, connection: Connection) -> Load | None:
        directory, saver, contents = self._plan.directory, self._plan.saver, self._contents
        if directory is None or saver is None:
            return None
        is_own, tables = (
            compat.overrides(saver, "restore") or not contents.parts(saver),
            contents.extra_tables,
        )
        keys = None if is_own else keys_of([*contents.parts(saver), *tables.assignments])
        record = directory.record()
        for checkpoint in directory.checkpoints(
            lambda prefix: self._restore_on_servers(connection, prefix), keys
        ):
            if not checkpoint.on_ps_only:
                if is_own:
                    directory.fetch_other_files()
                if not self._restored_whole(connection, directory, record, checkpoint.prefix):
                    return self._from_checkpoint(connection)
            step, done, start = self.read_step(connection), self._has_trained, self._state.now.start
            positions = functools.partial(directory.positions_of, checkpoint.name)
            self._load_positions(connection, positions, checkpoint.name, step)
            serial = max(
                record.stamp.serial if record.stamp and checkpoint.name == record.newest else 0,
                self._redo_log.first_step_serial if start and (step or 0) > (start.step or 0) else 0,
            )
            return Load(CHECKPOINT, step, warm_start_done=done, serial=serial, checkpoint=checkpoint.name)
        return None

    def _restored_whole(
        self, connection: Connection, directory: RunDirectory, record: Record, prefix: str
    ) -> bool:
        with unless_overtaken(prefix, lambda: directory.record() != record):
            self._run_saved_model_initialisers(connection)
            with self._callbacks.made_as(Caller(Kind.LOAD, connection, verified=prefix)):
                # By way of the Saver, whose class may have more to restore.
                self._plan.saver.restore(self._session, prefix)
            self._restore_from(connection, prefix, self._contents.extra_tables.assignments)
            return True
        return False

    def _as_script_did(self, connection: Connection, handover: Handover) -> Load:
        handover.load(connection)
        folder, name = os.path.split(handover.restored or "")

        def positions() -> bytes | None:
            with contextlib.suppress(CheckpointDirUnreachableError):
                return RunDirectory(folder or ".", self._job.options).positions_of(name) if name else None
            return None

        step = self.read_step(connection)
        self._keeper.load(connection, positions, name, is_start=True)
        return Load(CHECKPOINT, step, checkpoint=name) if name else Load(INITIALISERS, step)

    def _wait_for_checkpoint(self, connection: Connection) -> None:
        directory, reminder = self._plan.directory, Reminder()
        while (
            directory
            and not directory.record().has_checkpoints
            and reminder.waited < self._plan.max_wait_secs
        ):
            reminder.remind(f"a checkpoint in {directory.shown_url}")
            connection.pause(1.0)

    def _initialise(self, connection: Connection) -> Load:
        plan = self._plan
        if plan.init_op is None and not plan.init_fn and plan.local_init_op is None:
            raise RuntimeError(
                "There is no checkpoint, and no init_op, init_fn or local_init_op to start from."
            )
        if plan.init_op is not None:
            self._run_initialiser(connection, plan.init_op)
        if plan.init_fn:
            with self._callbacks.made_as(Caller(Kind.LOAD, connection)), plan.graph.as_default():
                plan.init_fn(self._session)
        self._keeper.load(connection, lambda: None, INITIALISERS, is_start=True)
        return Load(INITIALISERS, self.read_step(connection))

    def _load_positions(
        self, connection: Connection, read: Callable[[], bytes | None], what: str, step: int | None
    ) -> None:
        start = self._state.now.start
        self._keeper.load(connection, read, what, is_start=start is None or step == start.step)

    def _load_some(self, connection: Connection, wanted: Callable[[Assignment], bool]) -> None:
        with self._store.newest() as snapshot:
            if snapshot is not None:
                self._store.restore(connection, snapshot, wanted, lambda: None)
                return
        directory = self._plan.directory
        if directory is None or not self._plan.resumes:
            return
        record, checkpoint = directory.record(), next(directory.checkpoints(), None)
        if checkpoint is not None:
            parts = list(filter(wanted, self._contents.parts(self._plan.saver)))
            with unless_overtaken(checkpoint.prefix, lambda: directory.record() != record):
                return self._restore_from(connection, checkpoint.prefix, parts)
            self._load_some(connection, wanted)

    def _restore_from(self, connection: Connection, prefix: str, parts: list[Assignment]) -> None:
        """Those of the parts that the checkpoint has."""
        if parts:
            with open_checkpoint(prefix) as reader:
                restore(
                    connection,
                    self._contents.transfers,
                    [each for each in parts if is_in(each, reader)],
                    reader,
                )

    def _initialise_some(self, connection: Connection, variables: set[Variable]) -> None:
        ops = {variable.op for variable in variables}
        chosen = [
            each for each in self._plan.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES) if each.op in ops
        ]
        if chosen:
            logger.warning(
                "%s lived on this task and was never saved, so it is initialised again.",
                ", ".join(each.op.name for each in chosen[:5]),
            )
            self._run_initialiser(connection, [each.initializer for each in chosen])

    def _run_initialiser(self, connection: Connection, init_op: Any) -> None:
        def run(ops: Any, feeds: Any) -> None:
            with self._callbacks.made_as(Caller(Kind.LOAD, connection)):
                self._session.run(ops, {**(self._plan.init_feed_dict or {}), **feeds})

        run_initialiser(
            connection, self._contents.transfers, self._job.model, init_op, self._job.options, run
        )

    def _run_saved_model_initialisers(self, connection: Connection) -> None:
        connection.run(self._plan.graph.get_collection(compat.SAVED_MODEL_INITIALIZERS))

    def _restore_on_servers(self, connection: Connection, prefix: str) -> bool:
        """Stock may have left the shards on the servers' own disks."""
        definition = getattr(self._plan.saver, "saver_def", None)
        if self._job.in_process or definition is None:
            return False
        try:
            connection.run(definition.restore_op_name, {definition.filename_tensor_name: prefix})
        except (tf.errors.NotFoundError, tf.errors.DataLossError, tf.errors.OutOfRangeError):
            return False
        return True
