"""Captures the run's state between two steps, as often as the budget pays for."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any, Callable

from ..checkpoint.contents import Contents
from ..checkpoint.meter import Meter, SlowLinkError
from ..clock import Clock
from ..log import Warnings
from ..recovery.state import SharedState
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.step_lock import STEP_PATIENCE_SECS, StepLock
from ..snapshots.link_check import LinkCheck
from ..snapshots.manifest import SPOOL, Snapshot
from ..snapshots.schedule import LEAST_INTERVAL_SECS, Moment, Pace
from ..snapshots.store import Origin, SnapshotStore
from .job import Job
from .position_keeper import PositionKeeper
from .progress import Progress
from .redo_log import RedoLog

_RETRY_SECS = 5.0


class _HalfRestored(Exception):
    """The script's own restore has overlapped the capture."""


class Snapshotter:
    def __init__(
        self,
        job: Job,
        state: SharedState,
        store: SnapshotStore,
        contents: Contents,
        progress: Progress,
        step_lock: StepLock,
        redo_log: RedoLog,
        keeper: PositionKeeper,
        confirm: Callable[[Connection], None],
        clock: Clock,
    ) -> None:
        self.enabled = job.options.snapshot_budget > 0 and not job.in_process and job.owns_run
        self._job, self._state, self._store, self._contents = job, state, store, contents
        self._progress, self._step_lock, self._redo_log = progress, step_lock, redo_log
        self._keeper, self._confirm, self._clock = keeper, confirm, clock
        # A synchronous chief's update is always in flight, and may be waiting for the very thread that saves.
        self._patience_secs = 0.1 if job.coupling.aggregating else STEP_PATIENCE_SECS
        self._warnings = Warnings()
        self._lock = threading.Lock()
        self._turn = threading.Lock()
        """A capture builds on the one before, so they read the servers one at a time."""
        self._pace, self._link_check = Pace(job.options.snapshot_budget), LinkCheck()
        self._captures: set[object] = set()
        self._warm_connection: Connection | None = None
        self._taken_at: float | None = None
        self._not_before = 0.0
        self._dropped_secs = 0.0
        """How long the last try took, if it gave way."""
        self._seen = -1, 0
        """The writes and the workers that the last snapshot has seen."""

    @property
    def streams(self) -> bool:
        """Whether a capture goes on beside training, because no pause would give one instant."""
        return bool(self._state.now.workers) and not self._job.coupling.coupled

    def disable(self, reason: str) -> None:
        self.enabled = False
        self._warnings.once(reason, reason)

    def age_secs(self) -> float | None:
        return None if self._taken_at is None else time.monotonic() - self._taken_at

    def is_due(self) -> bool:
        workers, age = self._state.now.workers, self.age_secs()
        changed = workers or (self._progress.writes, workers) != self._seen
        if not (self.enabled and changed) or self._captures or time.monotonic() < self._not_before:
            return False
        with self._lock:
            return age is None or age >= self._pace.interval_secs(self.streams)

    def postpone(self, seconds: float = LEAST_INTERVAL_SECS) -> None:
        self._not_before = time.monotonic() + seconds

    def take(
        self, connection: Connection, patience_secs: float = float("inf"), may_yield: bool = False
    ) -> None:
        """Takes a snapshot. Trouble with the store or a slow link only warns."""
        if not self.enabled:
            return
        self.postpone(_RETRY_SECS)
        budget, began = self._job.options.snapshot_budget, time.monotonic()
        try:
            is_warm = may_yield and connection is self._warm_connection
            meter = self._link_check.meter(connection, (self.age_secs() or 0) * budget, is_warm)
            with contextlib.suppress(OSError, _HalfRestored):
                self._store.release(
                    self._capture(connection, self._contents.saver, patience_secs, meter, None)
                )
        except SlowLinkError as error:
            # The shorter of two tries, since paying for a silence would leave minutes with no snapshot.
            earlier, self._dropped_secs = self._dropped_secs, time.monotonic() - began
            self.postpone(max(min(earlier, self._dropped_secs) / budget, _RETRY_SECS))
            self._warnings.once("slow", f"The link is slow ({error}), so snapshots give way to training.")

    def secure(self, connection: Connection, patience_secs: float = float("inf")) -> None:
        """Takes a snapshot now, because a lost server would leave none to go back to."""
        # A variable may be left for local_init_op to initialise. The next snapshot will do, then.
        with contextlib.suppress(tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            self.take(connection, patience_secs)

    def secure_beside_save(self, connection: Connection) -> None:
        if self.enabled and not self._saves_are_snapshots():
            self.secure(connection, self._patience_secs)

    def answer_requests(self, connection: Connection) -> None:
        """Those of workers that are about to leave."""
        if not self._captures:
            self._keeper.answer_requests(connection, lambda: self.take(connection))

    def capture(self, connection: Connection, saver: Any, fallback: str) -> Snapshot:
        """Captures for a checkpoint: in the store, or else under `fallback`. Release it afterwards."""
        token = object()
        self._captures.add(token)
        try:
            return self._capture(connection, saver, self._patience_secs, Meter(), fallback)
        finally:
            self._captures.discard(token)

    def note_commit(self, serial: int) -> None:
        self._store.note_commit(serial)
        self._redo_log.forget_before(serial, with_locals=False)

    def stop_steps(self, connection: Connection, grace_secs: float) -> None:
        self._step_lock.shut(grace_secs, self._patience_secs, connection.abandoned.is_set)

    def _saves_are_snapshots(self) -> bool:
        return self._store.route() == SPOOL

    def _capture(
        self, connection: Connection, saver: Any, patience_secs: float, meter: Meter, fallback: str | None
    ) -> Snapshot:
        keep, streams = self.enabled and self._contents.is_like_ours(saver), self.streams
        keep = keep and (fallback is None or self._saves_are_snapshots())
        seen, began = (self._progress.writes, self._state.now.workers), [self._now()]

        def hold(fetch: Callable[[int], None]) -> Origin:
            records = self._keeper.read_records(connection)
            positions: list[bytes | None] = [None]

            def fetch_all(serial: int) -> None:
                positions[0] = self._keeper.capture(connection, records, lambda: fetch(serial), streams)

            turn.close()
            with contextlib.ExitStack() as pause:
                if not streams:
                    pause.enter_context(self._step_lock.paused(patience_secs, connection.abandoned.is_set))
                # Only now, since the step that a pause waits for may need a thread that is saving.
                turn.enter_context(self._turn)
                began[0] = self._now()
                origin = self._fetch(fetch_all, may_overlap_steps=streams, is_optional=fallback is None)
            self._confirm(connection)
            return origin._replace(positions=positions[0])

        with contextlib.ExitStack() as turn:
            snapshot = self._store.capture(connection, saver, hold, meter, keep, fallback)
        if keep:
            self._redo_log.forget_before(snapshot.serial, with_locals=True)
            # The first capture in a session also pays for TensorFlow's preparing it.
            most_secs = float("inf") if connection is self._warm_connection else self._store.copy_secs()
            with self._lock:
                self._pace.record(began[0], self._now(), streams, most_secs)
                self._link_check.learn(meter)
            self._warm_connection, self._taken_at, self._seen = connection, began[0].time, seen
            self._not_before = self._dropped_secs = 0.0
        return snapshot

    def _fetch(self, fetch: Callable[[int], None], may_overlap_steps: bool, is_optional: bool) -> Origin:
        lock, progress = self._step_lock, self._progress
        # During a pause, only a step that was already in flight can end.
        for _ in range(2):
            ended, restores, state = lock.ended, progress.restores, self._state.now
            origin = Origin(self._clock.next_serial(), state.load.id, state.load.warm_start_done)
            progress.note_capture(origin.serial)
            fetch(origin.serial)
            if is_optional and (progress.is_restoring or progress.restores != restores):
                raise _HalfRestored
            if may_overlap_steps or lock.ended == ended:
                break
        is_torn = lock.ended != ended or (lock.in_flight and not self._job.coupling.aggregating)
        if is_torn and not may_overlap_steps:
            self._warnings.once(
                "torn",
                "A step did not pause for a capture, so a snapshot or a checkpoint may hold part of that "
                "step, as one of stock's may.",
            )
        return origin

    def _now(self) -> Moment:
        return Moment(time.monotonic(), self._progress.steps_made)
