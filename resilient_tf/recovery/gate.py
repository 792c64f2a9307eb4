"""Holds training between two steps, so that a capture sees one instant."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Callable, Iterator

STEP_PATIENCE_SECS = 5.0
"""How long a save waits for the step in flight."""
# A step in flight may need the one that waits at the gate, so the wait for it has to end.
_STANDOFF_SECS = 1.0


class Gate:
    def __init__(self) -> None:
        self.passed = 0
        """How many steps have ended."""
        self._changed = threading.Condition(threading.Lock())
        self._holders = 0
        self._inside = 0
        self._queued_since: float | None = None

    def enter(self) -> None:
        with self._changed:
            while self._holders:
                self._queued_since = self._queued_since or time.monotonic()
                self._changed.wait()
            self._queued_since = None
            self._inside += 1

    def leave(self) -> None:
        with self._changed:
            self._inside -= 1
            self.passed += 1
            if self._holders:
                self._changed.notify_all()

    def shut(self, grace_secs: float, patience_secs: float, cancelled: Callable[[], bool]) -> None:
        """Closes for good before the save that ends a process, since a later step would be lost."""
        self._hold()
        with self.closed(min(grace_secs / 4, patience_secs), cancelled):
            pass

    def _hold(self) -> None:
        with self._changed:
            self._holders += 1

    @contextlib.contextmanager
    def closed(self, patience_secs: float, cancelled: Callable[[], bool]) -> Iterator[None]:
        """Lets no step begin, and waits up to `patience_secs` for those in flight."""
        deadline = time.monotonic() + patience_secs
        self._hold()
        try:
            with self._changed:
                while self._inside and not cancelled():
                    limit = min(deadline, (self._queued_since or deadline) + _STANDOFF_SECS)
                    if time.monotonic() >= limit:
                        break
                    self._changed.wait(min(0.1, limit - time.monotonic()))
            yield
        finally:
            with self._changed:
                self._holders -= 1
                self._changed.notify_all()
