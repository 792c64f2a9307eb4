"""Counts the steps that take from one lessee's pipeline, on however many threads."""

from __future__ import annotations

import threading
import time

from .leases import Lessee

_STEP_SECS = 2.0


class Pass:
    def __init__(self, lessee: Lessee) -> None:
        self.lessee = lessee
        self._finished = 0
        self._in_flight: dict[int, int] = {}
        """By thread: what had been finished when its step began. Its batch lies behind that."""
        self._fetched: dict[int, int] = {}
        """By thread: what it has taken into Python, which it has trained on by the time that it is back."""
        self._ended_at = time.monotonic()
        self._changed = threading.Condition()

    @property
    def idle_secs(self) -> float:
        return 0.0 if self._in_flight else time.monotonic() - self._ended_at

    def confirm_fetched(self) -> None:
        with self._changed:
            self._finish(self._fetched.pop(threading.get_ident(), 0))

    def begin(self) -> None:
        with self._changed:
            self._in_flight[threading.get_ident()] = self._finished

    def end(self, elements: int, is_step: bool) -> None:
        with self._changed:
            self._in_flight.pop(threading.get_ident(), None)
            self._ended_at = time.monotonic()
            if not is_step:
                self._fetched[threading.get_ident()], elements = elements, 0
            self._finish(elements)
            self._changed.notify_all()

    def wait_for_steps(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._in_flight, seconds)

    def hand_back(self, has_failed: bool = False) -> None:
        self.lessee.is_broken = True
        self.wait_for_steps(_STEP_SECS)
        self.lessee.leave(has_failed)

    def _finish(self, elements: int) -> None:
        self._finished += elements
        self.lessee.elements_trained = min(self._in_flight.values(), default=self._finished)
