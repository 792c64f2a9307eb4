"""Turns what happens to a session into events and log lines."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import time
from typing import Any, Iterable

from .. import events
from ..events import Event, EventStream
from ..log import logger
from ..runtime.compat import tf
from ..runtime.link import Severed
from ..storage.resolver import is_url
from ..telemetry import open_sinks
from ..telemetry.scalars import EventFile
from .plan import Job

_PROGRESS_SECS = 2.0
_DONE = {
    "rejoin": "rejoined the live state",
    "regroup": "regrouped with the other workers",
    "restore": "went back to",
    "initialise": "initialised again",
    "adopt": "adopted the live state",
    "retry": "ran it again",
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a task came to hold a usable state."""

    action: str
    step: int | None = None
    source: str = ""
    continues: bool = False
    """Whether the state holds training that a script's start-up would know nothing of."""
    lost_servers: str = ""
    previous_step: int | None = None
    """The step that a restore went back from, if the server that counts steps survived."""


class Journal:
    def __init__(self, job: Job) -> None:
        self.run_id = ""
        self.outbox: list[str] = []
        """A worker's events, on their way to the chief, which alone has the directory."""
        self._job = job
        self._is_chief = job.plan.is_chief
        directory = job.plan.directory
        keeps_log = self._is_chief and directory is not None and not job.only_restores
        log_folder = directory.local_path if directory and keeps_log else None
        self._event_file: EventFile | None = None
        self._stream = EventStream(
            open_sinks(log_folder, job.options, self._add_summary if keeps_log else None)
        )
        self._last_progress = time.monotonic()

    def emit(self, kind: str, **fields: Any) -> None:
        event = Event(kind, self._job.task, run_id=self.run_id, **fields)
        self._stream.emit(event)
        if not self._is_chief and kind in (events.START, events.RECOVERY):
            self.outbox.append(json.dumps(dataclasses.asdict(event)))

    def receive(self, letters: Iterable[bytes]) -> None:
        for letter in letters:
            with contextlib.suppress(ValueError, TypeError):
                self._stream.emit(Event(**json.loads(letter)))

    def recovered(self, fault: Severed, outcome: Outcome, step_before: int | None) -> None:
        seconds = time.monotonic() - fault.since
        fault.where = outcome.lost_servers or fault.where
        lost, step_before = 0, outcome.previous_step or step_before
        if (
            outcome.action in ("restore", "initialise")
            and step_before is not None
            and outcome.step is not None
        ):
            lost = max(0, step_before - outcome.step)
        logger.warning(
            "%s recovered in %.1f s from a fault%s (%s): %s%s, %d steps lost.",
            self._job.task,
            seconds,
            f" at {fault.where}" if fault.where else "",
            fault.cause,
            f"{_DONE[outcome.action]} {outcome.source}".strip(),
            "" if outcome.step is None else f" at step {outcome.step}",
            lost,
        )
        self.emit(
            events.RECOVERY,
            step=outcome.step,
            action=outcome.action,
            cause=fault.cause,
            where=fault.where,
            seconds=seconds,
            steps_lost=lost,
        )

    def progress(self, step: int | None, snapshot_age_secs: float | None) -> None:
        if time.monotonic() - self._last_progress >= _PROGRESS_SECS:
            self._last_progress = time.monotonic()
            self.emit(events.PROGRESS, step=step, snapshot_age_secs=snapshot_age_secs)

    def mark_rollback(self, step: int | None) -> None:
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
