"""Finds the runs that a fault has left waiting. One that is only slow is left alone."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

from ..calls import ConnectionLost
from ..errors import RecoveryFailedError
from ..log import Reminder
from ..recovery.state import RunState
from ..runtime import graphs
from ..runtime.connection import Connection
from .job import Job
from .progress import Progress
from .runner import Flight, Runner

_LATE_SECS = 2.0
_USUAL_TIMES = 5
_LEAST_HUNG_SECS = 15.0
_UNTIMED_HUNG_SECS = 120.0


@dataclasses.dataclass
class _Watch:
    reminder: Reminder
    evidence: Any = None
    """What would change if the wait were moving."""
    blocked_since: float = 0.0


class BlockedRuns:
    """Used on the controller's thread."""

    def __init__(self, job: Job, runner: Runner, progress: Progress) -> None:
        self._job, self._runner, self._progress = job, runner, progress
        self._watches: dict[Flight, _Watch] = {}

    def check(self, connection: Connection, state: RunState) -> None:
        flights = [each for each in self._runner.flights.copy() if self._is_suspect(each, state)]
        self._watches = {each: self._watches.get(each) or _Watch(Reminder(_LATE_SECS)) for each in flights}
        for flight, watch in self._watches.items():
            usual = self._runner.completed.get(flight.effects, (0, None))[1]
            if time.monotonic() - flight.started > max(_LATE_SECS, _USUAL_TIMES * (usual or 0)):
                self._examine(connection, state, flight, watch, usual)

    def _is_suspect(self, flight: Flight, state: RunState) -> bool:
        """A wait that begins long after a fault, such as for the other workers' end, is the script's own."""
        effects, last = flight.effects, self._runner.completed.get(flight.effects)
        if not state.recoveries or flight.connection is not state.connection or effects.waits_on:
            return False
        is_first_since = last[0] < state.epoch if last else effects.steps or flight.epoch < state.epoch
        return bool(flight.starved or (is_first_since and (effects.may_block or not effects.puts)))

    def _examine(
        self, connection: Connection, state: RunState, flight: Flight, watch: _Watch, usual: float | None
    ) -> None:
        buffers, effects, job = self._runner.buffers, flight.effects, self._job
        filled = {buffers.of(op)[0] for op in effects.puts}
        # The level of a buffer that the script fills is known, so a run that found it full has its batch.
        takes = [op for op in effects.takes if op in flight.starved or buffers.of(op)[0].refill is None]
        sizes = {op: buffers.size(connection, op) for op in takes if buffers.of(op)[0] not in filled}
        empty = [
            op
            for op, size in sizes.items()
            if (op in flight.starved if size is None else size < buffers.of(op)[1])
        ]
        if not empty:
            watch.evidence = None
            place = f", perhaps at {_describe(effects.may_block[0])}" if effects.may_block else ""
            watch.reminder.remind(f"a run that has taken longer than usual since the recovery{place}")
            patience = _UNTIMED_HUNG_SECS if usual is None else max(_LEAST_HUNG_SECS, _USUAL_TIMES * usual)
            if flight.epoch < state.epoch and watch.reminder.waited > patience:
                raise ConnectionLost("A run has not come back since the fault", needs_new_session=True)
            return
        evidence = self._progress.step, [buffers.of(op)[0].puts_made for op in empty]
        if evidence != watch.evidence:
            watch.evidence, watch.blocked_since = evidence, time.monotonic()
        what = f"{_describe(empty[0])}, which has had no input since the recovery"
        watch.reminder.remind(what)
        waited = time.monotonic() - watch.blocked_since
        if waited >= job.options.retry.give_up_after_secs:
            raise RecoveryFailedError(
                f"{job.where} waited {waited:.0f} s for {what}. Start this task again, or fill it in "
                "Options.on_recover."
            )


def _describe(op: Any) -> str:
    return f"{op.name} ({op.type} on {graphs.task_of(op.device) or 'the master'})"
