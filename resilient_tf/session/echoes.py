"""Faults that only repeat the one before, with no run in between.

A few are usual: the servers dial one another again in their own time, and a session that a fault struck while
it prepared a run repeats that error until it is replaced. If they go on, training stands still although every
task answers.
"""

from __future__ import annotations

import threading
import time
from typing import Callable

from ..calls import ConnectionLost
from ..inputs.position import Discrepancy
from ..log import Reminder, logger
from ..recovery.state import Outcome
from .outages import Outages
from .progress import Progress

_ECHO_SECS = 1.0
_USUAL_SECS = 5.0
_USUAL_TRIES = 1


class Echoes:
    def __init__(
        self, progress: Progress, outages: Outages, lost_position: Callable[[str, None], None]
    ) -> None:
        self._progress, self._outages, self._lost_position = progress, outages, lost_position
        self._lock = threading.Lock()
        self._last: tuple[int, Discrepancy | None] = (-1, None)
        self._recovered_at = self._set_up_failed_at = 0.0
        self._reminder: Reminder | None = None
        self._tries, self._has_lost_position = 0, False

    @property
    def repeat_a_run(self) -> bool:
        """Whether one has been tried more often than usual."""
        return self._tries > _USUAL_TRIES

    def absorb(self, fault: ConnectionLost, outcome: Outcome, batches: Discrepancy | None) -> bool:
        """After each recovery: whether it is an echo, which needs no report of its own."""
        with self._lock:
            last, self._last = self._last, (self._progress.runs_made, batches)
            is_echo = last == self._last and fault.since < self._recovered_at + _ECHO_SECS
            self._recovered_at = time.monotonic()
            if not (is_echo and outcome.action == "rejoin" and batches is not None and batches.skipped == 0):
                self._reminder, self._tries, self._has_lost_position = None, 0, False
                return False
            logger.debug("The same fault again, with no run in between (%s).", fault.cause)
            self._tries += 1
            if self._tell_if_unusual("a run", fault) and not self._has_lost_position:
                self._has_lost_position = True
                self._lost_position("a run fails again and again, and each try may apply in part", None)
            return True

    def note_failed_set_up(self, fault: ConnectionLost) -> bool:
        """Returns whether set-up has been failing for longer than usual."""
        with self._lock:
            last, self._set_up_failed_at = self._set_up_failed_at, time.monotonic()
            if self._set_up_failed_at > max(last, self._recovered_at) + _USUAL_SECS:
                self._reminder = None  # The time has gone on a wait that tells of itself.
            return self._tell_if_unusual("a new session", fault)

    def end_if_running(self) -> None:
        with self._lock:
            if self._progress.runs_made != self._last[0]:
                self._reminder = None
                self._outages.withdraw(self)

    def _tell_if_unusual(self, what: str, fault: ConnectionLost) -> bool:
        reminder = self._reminder = self._reminder or Reminder(_USUAL_SECS)
        if reminder.waited < _USUAL_SECS:
            return False
        reminder.remind(f"{what}, which fails again and again ({fault.cause})")
        self._outages.note(self, [fault.where] if fault.where else [], fault.cause, reminder.waited)
        return True
