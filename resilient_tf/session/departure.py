"""Makes a task's last work safe against a rollback, and has the chief wait for the others' input."""

from __future__ import annotations

import functools
import time
from concurrent import futures
from typing import Callable

from ..calls import Call
from ..cluster.peers import Peers
from ..inputs.position import Count, Stage
from ..inputs.tables import PositionTables
from ..log import Reminder, logger
from ..recovery.state import SharedState
from ..runtime.connection import Connection
from .caller import Caller
from .dispatcher import Dispatcher
from .input_tracker import InputTracker
from .job import Job
from .progress import Progress
from .snapshotter import Snapshotter

_POLL_SECS = 0.05
_ABSENT_CHIEF_SECS = 30.0
# Estimator holds its workers back for up to a minute.
_UNSEEN_WORKER_SECS = 120.0
_SAVE_SECS = 600.0
_MOST_WRITES = 100


class Departure:
    def __init__(
        self,
        job: Job,
        state: SharedState,
        dispatcher: Dispatcher,
        tables: PositionTables,
        tracker: InputTracker,
        snapshotter: Snapshotter,
        progress: Progress,
        peers: Peers,
        confirm: Callable[[Connection], None],
    ) -> None:
        self._job, self._state, self._dispatcher, self._tables = job, state, dispatcher, tables
        self._tracker, self._snapshotter, self._progress = tracker, snapshotter, progress
        self._peers, self._confirm = peers, confirm
        self.writes_key = Count.WRITES.key(job.name)
        self._writes: list[Callable[[Caller], object]] = []
        """Those since the last step. One of them may tell the others that this task is done."""
        self._writes_made = 0
        self._secured_writes = 0
        self._ran_out_after: int | None = None
        self._closing: list[Call] = []
        self._is_independent = not (job.in_process or job.coupling.coupled)

    @property
    def has_run_out(self) -> bool:
        return self._ran_out_after == self._progress.steps_made

    def note_step(self) -> None:
        self._writes.clear()

    def note_write(self, redo: Callable[[Caller], object]) -> None:
        """For a run that has added 1 to the count at `writes_key`."""
        self._writes = [*self._writes[1 - _MOST_WRITES :], redo]
        self._writes_made += 1

    def redo_writes(self, caller: Caller, has_loaded: bool) -> None:
        """In each new session."""
        assert caller.connection is not None
        (held,) = self._tables.read(caller.connection, self.writes_key)
        missing = min(self._writes_made - held, len(self._writes)) if has_loaded else 0
        if missing > 0:
            self._tables.write(caller.connection, {self.writes_key: self._writes_made - missing})
            for redo in self._writes[-missing:]:
                redo(caller)
        else:
            self._writes_made = held

    def ran_out(self, connection: Connection, may_start_again: bool) -> None:
        """Before the script hears of it. After a rollback meanwhile, the step runs again and finds input."""
        is_first = self._ran_out_after is None
        if not may_start_again and self._tracker.stage is not Stage.CLOSING:
            self._tracker.set_stage(connection, Stage.RAN_OUT)
        # A script that goes through epoch after epoch should not wait each time.
        if self._is_independent and (is_first or not may_start_again):
            self._secure(connection)
        self._ran_out_after = self._progress.steps_made

    def begin_closing(self) -> None:
        """Before the hooks' `end`, in which a worker may wait for the chief."""
        if self._tracker.stage is not Stage.CLOSING and self._is_independent:
            self._tracker.stage = Stage.CLOSING
            write = functools.partial(self._tracker.set_stage, stage=Stage.CLOSING)
            self._closing = [Call(lambda: self._dispatcher.call(write)).start()]

    def confirm_closing(self) -> None:
        """Returns once the servers have heard. Until then the chief takes this task to be training."""
        futures.wait(self._closing)

    def leave(self) -> None:
        self._tracker.note_end()
        if self._job.plan.is_chief or not self._is_independent or self._state.now.is_over:
            return
        patience, leaving = self._patience(), Call(lambda: self._dispatcher.call(self._secure)).start()
        # The servers may have gone with the chief, and no recovery would ever end.
        while not futures.wait([leaving], 0.5).done and patience():
            pass

    def wait_for_workers(self, save: Callable[[], None]) -> bool:
        """If this is a chief whose input has run out. Returns whether others have trained too."""
        job = self._job
        if job.owns_run and self._is_independent and self.has_run_out and self._tracker.elastic.has_run_out:
            self._ran_out_after = -1  # It has waited in its last step.
            return True
        others = [task for task in job.topology.workers if task != job.task]
        if not (job.owns_run and self._is_independent and self.has_run_out and others):
            return False
        reminder, last_seen, since, saved = Reminder(1.0), None, time.monotonic(), time.monotonic()
        while True:
            counts = self._dispatcher.call(self._tables.all_counts)
            stages = {task: counts.get(Count.STAGE.key(task), Stage.UNSEEN) for task in others}
            limit = job.options.retry.give_up_after_secs
            awaited = {
                Stage.TRAINING,
                *([Stage.UNSEEN] if reminder.waited < min(limit, _UNSEEN_WORKER_SECS) else []),
            }
            # One that has made more passes than the chief may be waiting for the chief's end.
            passes = {task: counts.get(Count.PASSES.key(task), 0) for task in (job.name, *others)}
            behind = [task for task in others if passes[task] <= max(passes[job.name], 1)]
            training = ", ".join(task for task in behind if stages[task] in awaited)
            seen = counts, self._progress.step
            if seen != last_seen:
                last_seen, since = seen, time.monotonic()
            if training and time.monotonic() - since > limit:
                logger.warning(
                    "%s has made no step for %.0f s, so the last checkpoint lacks the rest of its input.",
                    training,
                    limit,
                )
            elif training:
                reminder.remind(f"{training} to finish its input, before the last checkpoint")
                if time.monotonic() - saved > _SAVE_SECS:
                    save()
                    saved = time.monotonic()
                time.sleep(min(_POLL_SECS + reminder.waited / 20, 1.0))
                continue
            self._ran_out_after = -1
            return any(stage != Stage.UNSEEN for stage in stages.values())

    def _secure(self, connection: Connection) -> None:
        """Returns once a snapshot holds all that this task has written, or none ever will."""
        job, writes, request = self._job, self._progress.writes, time.time_ns()
        if writes == self._secured_writes:
            return
        if not job.plan.is_chief:
            patience, keys = self._patience(), (Count.SECURES.key(), Count.SECURED.key(job.name))
            self._tables.write(connection, {Count.REQUESTED.key(job.name): request})
            while True:
                secures, secured = self._tables.read(connection, *keys)
                if not secures or secured == request or not patience():
                    break
                connection.pause(_POLL_SECS * job.profile.crowding)
        elif len(job.topology.workers) > 1:
            self._snapshotter.take(connection)
        self._confirm(connection)
        self._secured_writes = writes

    def _patience(self) -> Callable[[], bool]:
        """The function says whether to go on waiting for the chief's snapshot."""
        reminder, limit, seen_at = Reminder(), self._job.options.retry.give_up_after_secs, 0.0

        def goes_on() -> bool:
            nonlocal seen_at
            marker = self._state.now.marker
            if marker is not None and reminder.waited > seen_at + 1:
                probe = self._peers.probe([marker.chief]).get(marker.chief)
                seen_at = reminder.waited if probe is None or probe.present else seen_at
            reminder.remind(f"a snapshot of the last work of {self._job.task}")
            if reminder.waited < min(limit, seen_at + _ABSENT_CHIEF_SECS):
                return True
            logger.warning(
                "No snapshot holds the last work of %s, so a lost parameter server would undo it.",
                self._job.task,
            )
            return False

        return goes_on
