"""Holds training between two steps, so that a capture sees one instant."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Callable, Iterator

STEP_PATIENCE_SECS = 5.0
"""How long a save waits for the step in flight."""
# A step in flight may need the one that is being held, so the wait for it has to end.
_STANDOFF_SECS = 1.0


class StepLock:
    """Steps share it, and a pause has it alone, unless the pause runs out of patience."""

    def __init__(self) -> None:
        self.ended = 0
        """How many steps have ended."""
        self.in_flight = 0
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._pauses = 0
        self._held_since: float | None = None

    def enter(self) -> None:
        with self._lock:
            while self._pauses:
                self._held_since = self._held_since or time.monotonic()
                self._changed.wait()
            self._held_since = None
            self.in_flight += 1

    def leave(self) -> None:
        with self._lock:
            self.in_flight -= 1
            self.ended += 1
            if self._pauses:
                self._changed.notify_all()

    def shut(self, grace_secs: float, patience_secs: float, cancelled: Callable[[], bool]) -> None:
        """Pauses for good before the save that ends a process, since a later step would be lost."""
        with self.paused(min(grace_secs / 4, patience_secs), cancelled), self._lock:
            self._pauses += 1

    @contextlib.contextmanager
    def paused(self, patience_secs: float, cancelled: Callable[[], bool]) -> Iterator[None]:
        """Lets no step begin, and waits up to `patience_secs` for those in flight."""
        deadline = time.monotonic() + patience_secs
        with self._lock:
            self._pauses += 1
        try:
            with self._lock:
                while self.in_flight and not cancelled():
                    limit = min(deadline, (self._held_since or deadline) + _STANDOFF_SECS)
                    if time.monotonic() >= limit:
                        break
                    self._changed.wait(min(0.1, limit - time.monotonic()))
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                self._changed.notify_all()
