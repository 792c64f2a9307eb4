"""Time, as an object that a test can replace."""

from __future__ import annotations

import threading
import time


class Clock:
    def __init__(self) -> None:
        self._serial = 0
        self._lock = threading.Lock()

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float, until: threading.Event) -> bool:
        """Returns whether the event cut it short."""
        return until.wait(seconds)

    def next_serial(self, above: int = 0) -> int:
        """Rises with each call. It follows the time of day, which orders those of different machines too."""
        with self._lock:
            self._serial = max(self._serial + 1, above + 1, time.time_ns() // 1000)
            return self._serial
