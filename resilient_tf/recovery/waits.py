"""Ends or explains a run that waits for other workers."""

from __future__ import annotations

import time

from ..cluster.board import View
from ..cluster.coupling import SharedQueue
from ..cluster.markers import FINISHED, Marker, members
from ..cluster.tokens import blocking_op
from ..errors import InitTimeoutError, RecoveryFailedError
from ..log import Reminder, logger
from ..runtime.link import Link
from . import protocol
from .roles import Parts

_BLOCKED_SECS = 0.3
_SUSPICIOUS_SECS = 1.0
_LONG_STEP_SECS = 60.0
_PROBES_PER_SEC = 20
# A loop that asks should_stop() needs one release, or two if the stop came just after it asked.
_MOST_RELEASES = 2


class Waits:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._job = parts, parts.job
        self._ended = False
        self._next_probe = 0.0
        self._released: set[float] = set()
        self._watched: tuple[float, Reminder] | None = None
        self._absent_since: float | None = None

    def check(self, link: Link, view: View, marker: Marker) -> list[str]:
        """Returns the tasks that are away while this one waits."""
        observer, coupling = self._parts.observer, self._job.coupling
        slots = members(view.slots, marker)
        left = [task for task, slot in slots.items() if slot.left]
        if marker.state == FINISHED:
            left.append(marker.chief)
        workers = {*self._job.topology.workers, *slots, marker.chief}

        def hopeless(queues: list[SharedQueue]) -> bool:
            needed = None if set(queues) & set(coupling.barriers) else coupling.gradients_needed
            return protocol.too_few_remain(left, marker.chief, len(workers), needed)

        if observer.steps_are_coupled and coupling.token_queues and hopeless(coupling.token_queues):
            self._end(left)
        waits = list(observer.waits.values())
        if not waits:
            return []
        queues, since = min(waits, key=lambda wait: wait[1])
        waited = time.monotonic() - since
        if hopeless(queues):
            if waited > _BLOCKED_SECS or self._ended:
                self._release(link, queues, since, left, len(workers))
            return []
        # Every worker probes all the others, so that must not happen in an ordinary step, nor often.
        usual = 0.0 if observer.setting_up else min(observer.usual_wait_secs, _LONG_STEP_SECS)
        if waited < max(_SUSPICIOUS_SECS, 2 * usual) or time.monotonic() < self._next_probe:
            return []
        self._next_probe = time.monotonic() + max(_SUSPICIOUS_SECS / 2, len(workers) / _PROBES_PER_SEC)
        others = sorted(workers - {self._job.task, *left})
        away = [task for task, each in self._job.peers.probe(others).items() if not each.present]
        behind = [
            task
            for task in others
            if task != marker.chief and (task not in slots or slots[task].joined < marker.generation)
        ]
        self._explain(queues, since, sorted({*away, *behind}))
        return away

    def _release(
        self, link: Link, queues: list[SharedQueue], since: float, left: list[str], count: int
    ) -> None:
        observer = self._parts.observer
        if observer.setting_up:
            logger.warning("%s has finished, so local_init_op goes on without it.", ", ".join(left))
        else:
            self._end(left)
            self._released.add(since)
            if len(self._released) >= _MOST_RELEASES:
                observer.refusal = f"{', '.join(left)} has finished, and this step cannot go on without it."
        self._job.tokens.release(link, queues, count, observer.step or 0)

    def _end(self, left: list[str]) -> None:
        if not self._ended:
            self._ended = True
            logger.warning(
                "%s has finished, which leaves too few workers for a step. Stopping.", ", ".join(left)
            )
            self._parts.end_loop()

    def _explain(self, queues: list[SharedQueue], since: float, absent: list[str]) -> None:
        job, setting_up = self._job, self._parts.observer.setting_up
        if self._watched is None or self._watched[0] != since:
            self._watched, self._absent_since = (since, Reminder(2.0)), None
        reminder = self._watched[1]
        place = f"{'local_init_op' if setting_up else 'a step'}, at {blocking_op(queues)}"
        if not absent and not setting_up:
            self._absent_since = None
            if reminder.waited > _LONG_STEP_SECS:
                reminder.remind(f"the other workers, which are all up, in {place}")
            return
        names = ", ".join(map(job.topology.describe, absent)) or "the other workers"
        reminder.remind(f"{names} in {place}")
        self._absent_since = self._absent_since or time.monotonic() - _SUSPICIOUS_SECS
        waited, limit = time.monotonic() - self._absent_since, job.options.retry.give_up_after_secs
        if waited >= (min(limit, job.plan.max_wait_secs) if setting_up else limit):
            raise (InitTimeoutError if setting_up else RecoveryFailedError)(
                f"{job.where} waited {waited:.0f} s for {names} in {place}. Start that task, or raise "
                "give_up_after_secs (RESILIENT_TF_GIVE_UP_AFTER_SECS)."
            )
