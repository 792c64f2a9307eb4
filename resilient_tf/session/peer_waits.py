"""Ends or explains a run that waits for other workers."""

from __future__ import annotations

import time

from ..cluster.coupling import SharedQueue
from ..cluster.markers import FINISHED, View, members
from ..cluster.peers import Peers
from ..cluster.tokens import Tokens, blocking_op
from ..errors import InitTimeoutError, RecoveryFailedError
from ..log import Reminder, logger
from ..recovery import protocol
from ..recovery.state import SharedState
from ..runtime.connection import Connection
from .job import Job
from .outages import Outages
from .runner import Flight, Runner

_BLOCKED_SECS = 0.3
_SUSPICIOUS_SECS = 1.0
_LONG_STEP_SECS = 60.0
_PROBES_PER_SEC = 20
# A loop that asks should_stop() needs one release, or two if the stop came just after it asked.
_MOST_RELEASES = 2


class PeerWaits:
    """Used on the controller's thread."""

    def __init__(
        self, job: Job, state: SharedState, runner: Runner, peers: Peers, tokens: Tokens, outages: Outages
    ) -> None:
        self._outages = outages
        self._job, self._state, self._runner, self._peers, self._tokens = job, state, runner, peers, tokens
        self._next_probe = 0.0
        self._released: set[float] = set()
        self._watched: tuple[Flight, Reminder] | None = None
        self._absent_since: float | None = None

    def check(self, connection: Connection, view: View) -> list[str]:
        """Returns the tasks that are away while this one waits."""
        if self._watched is not None and self._watched[0] not in self._runner.flights:
            self._outages.withdraw(self)
        job, coupling, marker = self._job, self._job.coupling, protocol.newest(view.markers.values())
        if marker is None or not coupling.coupled or (job.plan.is_chief and marker.state == FINISHED):
            return []
        slots = members(view.slots, marker)
        left = [task for task, slot in slots.items() if slot.left]
        if marker.state == FINISHED:
            left.append(marker.chief)
        if left and job.plan.script_loads:
            # Such a script may be between two sessions.
            left = [task for task, each in self._peers.probe(left).items() if not each.present]
        workers = {*job.topology.workers, *slots, marker.chief}

        def hopeless(queues: list[SharedQueue]) -> bool:
            needed = None if set(queues) & set(coupling.barriers) else coupling.gradients_needed
            return protocol.too_few_remain(left, marker.chief, len(workers), needed)

        waits = [
            each
            for each in self._runner.flights.copy()
            if each.effects.waits_on and each.connection is connection
        ]
        has_stepped = any(
            set(each.waits_on) & set(coupling.token_queues) for each in self._runner.completed.copy()
        )
        if (
            (has_stepped or any(map(_is_step, waits)))
            and coupling.token_queues
            and hopeless(coupling.token_queues)
        ):
            self._end(left)
        if not waits:
            return []
        flight = min(waits, key=lambda each: each.started)
        waited = time.monotonic() - flight.started
        if hopeless(flight.effects.waits_on):
            if waited > _BLOCKED_SECS or self._state.now.is_over:
                self._release(flight, left, len(workers), view.step or 0)
            return []
        # Every worker probes all the others, so that must not happen in an ordinary step, nor often.
        usual = self._runner.completed.get(flight.effects, (0, 0.0))[1] if _is_step(flight) else 0.0
        if (
            waited < max(_SUSPICIOUS_SECS, 2 * min(usual, _LONG_STEP_SECS))
            or time.monotonic() < self._next_probe
        ):
            return []
        self._next_probe = time.monotonic() + max(_SUSPICIOUS_SECS / 2, len(workers) / _PROBES_PER_SEC)
        others = sorted(workers - {job.task, *left})
        away = [task for task, each in self._peers.probe(others).items() if not each.present]
        behind = [
            task
            for task in others
            if task != marker.chief and (task not in slots or slots[task].joined < marker.generation)
        ]
        self._explain(flight, sorted({*away, *behind}))
        return away

    def _release(self, flight: Flight, left: list[str], count: int, step: int) -> None:
        barriers = self._job.coupling.barriers
        if _is_step(flight):
            self._end(left)
            self._released.add(flight.started)
            # Steps between barriers still train, so a loop that counts its own may come to its end.
            is_late = time.monotonic() > min(self._released) + self._job.options.retry.give_up_after_secs
            only_meets = set(flight.effects.waits_on) <= set(barriers)
            if len(self._released) >= _MOST_RELEASES and (is_late or not only_meets):
                self._state.end_loop(
                    f"{', '.join(left)} has finished, and this step cannot go on without it."
                )
        else:
            logger.warning("%s has finished, so local_init_op goes on without it.", ", ".join(left))
        self._tokens.release(flight.connection, flight.effects.waits_on, count, step)
        self._tokens.make_room(
            flight.connection, [each for each in barriers if each not in flight.effects.waits_on]
        )

    def _end(self, left: list[str]) -> None:
        if not self._state.now.is_over:
            logger.warning(
                "%s has finished, which leaves too few workers for a step. Stopping.", ", ".join(left)
            )
            self._state.end_loop()

    def _explain(self, flight: Flight, absent: list[str]) -> None:
        job, is_step = self._job, _is_step(flight)
        if self._watched is None or self._watched[0] is not flight:
            self._watched, self._absent_since = (flight, Reminder(2.0)), None
        reminder = self._watched[1]
        place = f"{'a step' if is_step else 'local_init_op'}, at {blocking_op(flight.effects.waits_on)}"
        if not absent and is_step:
            self._absent_since = None
            if reminder.waited > _LONG_STEP_SECS:
                reminder.remind(f"the other workers, which are all up, in {place}")
                self._outages.note(self, [], "a step waits for workers that all answer", reminder.waited)
            else:
                self._outages.withdraw(self)
            return
        names = ", ".join(map(job.topology.describe, absent)) or "the other workers"
        reminder.remind(f"{names} in {place}")
        self._absent_since = self._absent_since or time.monotonic() - _SUSPICIOUS_SECS
        waited, limit = time.monotonic() - self._absent_since, job.options.retry.give_up_after_secs
        self._outages.note(self, absent, f"the workers wait for {', '.join(absent) or 'one another'}", waited)
        if waited >= (limit if is_step else min(limit, job.plan.max_wait_secs)):
            raise (RecoveryFailedError if is_step else InitTimeoutError)(
                f"{job.where} waited {waited:.0f} s for {names} in {place}. Start that task, or raise "
                "give_up_after_secs (RESILIENT_TF_GIVE_UP_AFTER_SECS)."
            )


def _is_step(flight: Flight) -> bool:
    return flight.caller.connection is None
