"""Turns what happens to a session into events and log lines."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import os
import time
from typing import Any

from .. import events
from ..calls import ConnectionLost
from ..checkpoint.directory import RunDirectory
from ..cluster.marker_store import MarkerStore
from ..cluster.markers import View
from ..events import Event, EventStream
from ..inputs.position import UNKNOWN, Discrepancy
from ..log import logger
from ..recovery.state import Outcome, Phase, SharedState
from ..runtime import graphs
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..storage.resolver import is_url
from ..telemetry import open_sinks
from ..telemetry.log_file import LogWriter
from ..telemetry.scalars import EventFile
from .job import Job
from .outages import Outages
from .progress import Progress

_PROGRESS_SECS = 2.0
_MOST_UNLOGGED = 10_000
_INPUTS = (
    r"OneShotIterator|Iterator(V2)?$|MultiDeviceIterator$|\w*(FIFO|Shuffle|Priority)Queue|\w+Reader(V2)?$"
)
_DONE = {
    "rejoin": "rejoined the live state",
    "regroup": "regrouped with the other workers",
    "restore": "went back to",
    "initialise": "initialised again",
    "adopt": "adopted the live state",
    "retry": "ran it again",
}


class Reporter:
    def __init__(self, job: Job, state: SharedState, markers: MarkerStore, progress: Progress) -> None:
        self._job, self._state, self._markers, self._progress = job, state, markers, progress
        self._outbox: collections.deque[str] = collections.deque()
        """A worker's events, on their way to the chief, which alone has the directory."""
        directory = job.plan.directory if job.owns_run else None
        self._event_file: EventFile | None = None
        self._stream = EventStream(
            open_sinks(
                directory.local_path if directory else None,
                job.options,
                self._add_summary if directory else None,
            )
        )
        self._unlogged: collections.deque[Event] = collections.deque(maxlen=_MOST_UNLOGGED)
        if job.owns_run and job.plan.script_loads:
            self._stream.subscribe(self._unlogged.append)
        self._last_progress = time.monotonic()
        self._snapshot_age_secs: float | None = None
        self.outages = Outages(state, self._emit_outage)

    def begin_log(self, directory: RunDirectory) -> None:
        """For a session that has learnt its directory only now."""
        self._stream.subscribe(LogWriter(directory.local_path), self._unlogged)

    def emit(self, kind: str, **fields: Any) -> None:
        event = Event(kind, self._job.task, run_id=self._state.now.run.id, **fields)
        self._stream.emit(event)
        if not self._job.plan.is_chief and kind in (events.START, events.RECOVERY, events.INPUT):
            self._outbox.append(json.dumps(dataclasses.asdict(event)))

    def flush(self) -> None:
        self._stream.flush()

    def exchange(self, connection: Connection, view: View | None = None) -> None:
        """A worker sends its events, and the chief takes those in the view, or else looks for some."""
        with contextlib.suppress(IndexError):
            while True:
                self._markers.post_event(connection, self._outbox.popleft())
        if view is None and self._job.owns_run:
            view = self._markers.look(connection, events=True)
        if view is not None and view.events:
            self._markers.discard_events(connection, list(view.events))
            for text in view.events.values():
                with contextlib.suppress(ValueError, TypeError):
                    self._stream.emit(Event(**json.loads(text)))

    def started(self, outcome: Outcome, seconds: float, batches: Discrepancy | None, is_own: bool) -> None:
        """`is_own` says that the state is what an earlier session of this process has left."""
        afresh = "To start afresh instead, set RESILIENT_TF_RUN to a new name."
        if outcome.action == "adopt" and not is_own:
            logger.warning("Adopted the live state of the parameter servers%s. %s", _at(outcome.step), afresh)
        elif outcome.action == "restore" and self._job.owns_run:
            logger.info("Resuming from %s%s. %s", self._state.now.load.describe(), _at(outcome.step), afresh)
        cause = "The worker was restarted" if outcome.is_restart else ""
        figures = _figures(batches or UNKNOWN)
        self.emit(
            events.START, step=outcome.step, action=outcome.action, cause=cause, seconds=seconds, **figures
        )

    def _emit_outage(self, **fields: Any) -> None:
        age = self._snapshot_age_secs
        self.emit(events.OUTAGE, step=self._progress.step, snapshot_age_secs=age, **fields)

    def absence(self, task: str, is_absent: bool, seconds: float) -> None:
        if self._state.now.phase is Phase.CLOSING:
            return
        if is_absent:
            logger.warning("%s has not answered for %.0f s.", self._job.topology.describe(task), seconds)
        action = "" if is_absent else events.ENDED
        self.emit(events.ABSENCE, where=task, action=action, seconds=seconds, step=self._progress.step)

    def lost_position(self, cause: str, repeated: int | None) -> None:
        batches = UNKNOWN if repeated is None else Discrepancy(repeated, 0)
        logger.warning("On %s, %s: %s.", self._job.task, cause, batches.describe())
        self.emit(events.INPUT, step=self._progress.step, cause=cause, **_figures(batches))

    def recovered(
        self,
        fault: ConnectionLost,
        outcome: Outcome,
        is_new_session: bool,
        repeats_step: bool,
        batches: Discrepancy | None,
    ) -> None:
        """`batches` is `None` if positions are not kept."""
        self.outages.end_by_recovery()
        seconds, where = time.monotonic() - fault.since, outcome.lost_servers or fault.where
        step, lost, done = self._progress.step, self._progress.take_steps_lost(), _DONE[outcome.action]
        if outcome.action == "restore":
            done = f"{done} {self._state.now.load.describe()}"
        cost = f"{lost} steps lost"
        if outcome.has_loaded and step is None:
            is_alone = (
                self._job.plan.is_chief
                and len(self._job.topology.workers) <= 1
                and not self._state.now.workers
            )
            lost = lost if self._job.plan.is_chief else 0
            cost = cost if is_alone and self._progress.steps_made else "an unknown number of steps lost"
        has_input = any(
            not graphs.attribute(op, "shared_name") for op in self._job.model.ops_matching(_INPUTS)
        )
        if has_input and (batches != Discrepancy() if batches else is_new_session):
            cost = cost if lost or "unknown" in cost else "no step undone"
        if batches is None:
            cost += ", but the input pipeline starts again" if has_input and is_new_session else ""
        elif has_input or (outcome.has_loaded and batches != Discrepancy()):
            cost += f", {batches.describe()}"
        logger.warning(
            "%s recovered in %.1f s from a fault%s (%s): %s%s, %s.%s",
            self._job.task,
            seconds,
            f" at {where}" if where else "",
            fault.cause,
            done,
            _at(step),
            cost,
            " The interrupted step runs again, so it may apply twice."
            if repeats_step and not outcome.has_loaded
            else "",
        )
        if outcome.has_loaded and self._job.owns_run:
            self._mark_rollback(step)
        self.emit(
            events.RECOVERY,
            step=step,
            action=outcome.action,
            cause=fault.cause,
            where=where,
            seconds=seconds,
            steps_lost=lost,
            **_figures(batches or UNKNOWN),
        )

    def progress(self, snapshot_age_secs: float | None) -> None:
        if time.monotonic() - self._last_progress >= _PROGRESS_SECS:
            self._last_progress = time.monotonic()
            self._snapshot_age_secs = self._snapshot_age_secs if self.outages.is_on else snapshot_age_secs
            self.emit(events.PROGRESS, step=self._progress.step, snapshot_age_secs=snapshot_age_secs)

    def _mark_rollback(self, step: int | None) -> None:
        """TensorBoard drops the points that follow a START, which are those of the lost steps."""
        writer = self._job.plan.summary_writer()
        if writer is not None and step is not None:
            start = tf.SessionLog(status=tf.SessionLog.START)
            writer.add_session_log(start, step)
            if self._event_file is not None:
                with contextlib.suppress(tf.errors.OpError):
                    self._event_file.add(session_log=start, step=step)

    def _add_summary(self, summary: bytes, step: int) -> None:
        """Only if the script writes summaries, and beside them unless they go straight to a store."""
        plan = self._job.plan
        writer = plan.summary_writer()
        if self._event_file is None and writer is not None and plan.directory is not None:
            logdir = os.fsdecode(writer.get_logdir())
            self._event_file = EventFile(plan.directory.local_path if is_url(logdir) else logdir)
        if self._event_file is not None:
            self._event_file.add(summary=tf.Summary.FromString(summary), step=step)


def _figures(batches: Discrepancy) -> dict[str, Any]:
    return {"batches_repeated": batches.repeated, "batches_skipped": batches.skipped}


def _at(step: int | None) -> str:
    return "" if step is None else f" at step {step}"
