"""What happened to a run, as immutable records on one stream."""

from __future__ import annotations

import dataclasses
import threading
import time
from typing import Callable, Iterable

from .log import logger, one_line

START = "start"
RECOVERY = "recovery"
PROGRESS = "progress"
CHECKPOINT = "checkpoint"
SAVE_FAILED = "save_failed"
END = "end"


@dataclasses.dataclass(frozen=True)
class Event:
    """One thing that happened. A field that does not apply to the kind keeps its default."""

    kind: str
    """`start`, `recovery`, `progress`, `checkpoint`, `save_failed` or `end`."""
    task: str = ""
    """The task that reports it, such as `/job:worker/task:0`."""
    time: float = dataclasses.field(default_factory=time.time)
    """When it was over, in seconds since the epoch."""
    run_id: str = ""
    step: int | None = None
    """The global step afterwards, if the graph has one."""
    action: str = ""
    """For `start` and `recovery`: `initialise`, `restore`, `adopt`, `rejoin`, `regroup` or `retry`.
    For `end`: `finished`, `interrupted`, `preempted` or `failed`."""
    cause: str = ""
    """What went wrong, on one line."""
    where: str = ""
    """The task at fault if it is known, or the checkpoint that was written."""
    seconds: float = 0.0
    """How long it took. For a recovery, from the first sign of the fault."""
    steps_lost: int = 0
    snapshot_age_secs: float | None = None
    """For `progress`: how much work a lost parameter server would cost now."""


Sink = Callable[[Event], None]


class EventStream:
    """Hands each event to every sink. A sink that fails is reported once and never stops training."""

    def __init__(self, sinks: Iterable[Sink] = ()) -> None:
        self._sinks = list(sinks)
        self._reported: set[int] = set()
        self._lock = threading.RLock()

    def subscribe(self, sink: Sink) -> None:
        self._sinks.append(sink)

    def emit(self, event: Event) -> None:
        with self._lock:
            for sink in self._sinks:
                try:
                    sink(event)
                except Exception as error:
                    if id(sink) not in self._reported:
                        self._reported.add(id(sink))
                        logger.warning(
                            "The event sink %r failed (%s). Training goes on.", sink, one_line(error)
                        )
