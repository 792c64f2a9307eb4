"""The library's logger."""

from __future__ import annotations

import logging
import re
import time
from typing import Callable

logger = logging.getLogger("resilient_tf")

# What TensorFlow puts around the cause in its messages.
_FRAMING = re.compile(
    r"Graph execution error|.*From /job:\S+$|Detected at node|Node: |File \"|=====|Aggregated|\d+ root error"
)


class _FallbackHandler(logging.Handler):
    """Prints to standard error for as long as the program has set up no logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.lastResort and not logging.getLogger().handlers and len(logger.handlers) == 1:
            logging.lastResort.emit(logging.makeLogRecord({"msg": self.format(record)}))


def show_by_default() -> None:
    """Makes our few INFO lines visible, unless the program has chosen a level for this logger."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        handler = _FallbackHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s resilient_tf: %(message)s"))
        logger.addHandler(handler)


def one_line(error: BaseException, limit: int = 300) -> str:
    """The error's class and the line of its text that names the cause."""
    lines = [line.strip() for line in str(getattr(error, "message", error)).splitlines() if line.strip()]
    # The stack that defined a failing op comes before its name.
    start = max((index for index, line in enumerate(lines) if line.startswith("Node: ")), default=0)
    telling = [line for line in lines[start:] if not _FRAMING.match(line)]
    text = "".join(char if char.isprintable() else " " for char in (telling or [""])[0][:limit])
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class Warnings:
    def __init__(self) -> None:
        self._given: set[object] = set()

    def once(self, topic: object, message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            logger.warning("%s", message)


class Reminder:
    """Warns about a wait that goes on: first after `first_secs`, then less and less often."""

    def __init__(self, first_secs: float = 5.0, now: Callable[[], float] = time.monotonic) -> None:
        self._now, self._started = now, now()
        self._next_secs = first_secs

    @property
    def waited(self) -> float:
        return self._now() - self._started

    @property
    def is_due(self) -> bool:
        return self.waited >= self._next_secs

    def remind(self, what: str) -> None:
        if self.is_due:
            waited = self.waited
            self._next_secs = waited + min(max(waited, 10.0), 60.0)
            logger.warning("Waiting for %s (%.0f s so far).", what, waited)
