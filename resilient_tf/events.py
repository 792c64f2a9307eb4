"""What happened to a run, as immutable records on one stream."""

from __future__ import annotations

import collections
import dataclasses
import threading
import time
from typing import Callable, Iterable, Mapping

from .calls import spawn
from .log import logger, one_line

START = "start"
RECOVERY = "recovery"
PROGRESS = "progress"
INPUT = "input"
QUEUE = "queue"
OUTAGE = "outage"
ABSENCE = "absence"
CHECKPOINT = "checkpoint"
SAVE_FAILED = "save_failed"
END = "end"

ENDED = "ended"
"""The action of the last event of an outage or an absence."""

_PROMPT_SECS = 0.05
_LAST_EVENT_SECS = 10.0


@dataclasses.dataclass(frozen=True)
class Event:
    """One thing that happened. A field that does not apply to the kind keeps its default."""

    kind: str
    """`start`, `outage`, `absence`, `recovery`, `input`, `progress`, `queue`, `checkpoint`, `save_failed` or
    `end`."""
    task: str = ""
    """The task that reports it, such as `/job:worker/task:0`."""
    time: float = dataclasses.field(default_factory=time.time)
    """When it was over, in seconds since the epoch."""
    run_id: str = ""
    step: int | None = None
    """The global step afterwards, if the graph has one."""
    action: str = ""
    """For `start` and `recovery`: `initialise`, `restore`, `adopt`, `rejoin`, `regroup` or `retry`.
    For `end`: `finished`, `interrupted`, `preempted` or `failed`. For `outage` and `absence`: `ended`, or
    nothing while it lasts."""
    cause: str = ""
    """What went wrong, on one line."""
    where: str = ""
    """The task at fault if it is known, or the checkpoint that was written."""
    seconds: float = 0.0
    """How long it took. For a recovery, from the first sign of the fault."""
    steps_lost: int = 0
    snapshot_age_secs: float | None = None
    """For `progress` and `outage`: how much work a lost parameter server would cost now."""
    batches_repeated: int | None = None
    """At most how many of this task's, for `start`, `recovery` and `input`. `None` is an unknown number.
    An `input` event tells that a position could not be reached after all."""
    batches_skipped: int | None = None
    items_done: Mapping[str, int] | None = dataclasses.field(default=None, hash=False)
    """For `queue`: those of an elastic dataset, by the worker that finished them."""
    items_leased: Mapping[str, int] | None = dataclasses.field(default=None, hash=False)
    items_left: int | None = None
    """Those that wait for a worker. `None` if they have no end."""


Sink = Callable[[Event], None]


class EventStream:
    """Hands each event to every sink. A sink that fails is reported once and never stops training."""

    def __init__(self, sinks: Iterable[Sink] = ()) -> None:
        self._sinks = list(sinks)
        self._reported: set[int] = set()
        self._lock = threading.RLock()

    def subscribe(self, sink: Sink, earlier: Iterable[Event] = ()) -> None:
        with self._lock:
            alone = EventStream([sink])
            for event in earlier:
                alone.emit(event)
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

    def flush(self) -> None:
        """Gives the user's sink time to catch up, since the process may be about to exit."""
        for sink in self._sinks:
            if isinstance(sink, BackgroundSink):
                sink.wait(_LAST_EVENT_SECS)


class BackgroundSink:
    """Gives a user's sink a thread of its own, so that a slow one holds up nothing but later events."""

    def __init__(self, sink: Sink) -> None:
        self._stream = EventStream([sink])
        self._pending: collections.deque[Event] = collections.deque()
        self._changed = threading.Condition()

    def __call__(self, event: Event) -> None:
        with self._changed:
            is_idle = not self._pending
            if is_idle or event.kind != PROGRESS:
                self._pending.append(event)
            if is_idle:
                spawn("events", self._deliver)
                # A quick sink has mostly seen each event by the time that the script goes on.
                self.wait(_PROMPT_SECS)

    def wait(self, limit_secs: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._pending, limit_secs)

    def _deliver(self) -> None:
        while True:
            self._stream.emit(self._pending[0])
            with self._changed:
                self._pending.popleft()
                self._changed.notify_all()
                if not self._pending:
                    return
