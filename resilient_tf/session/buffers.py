"""Staging areas and queues that the script fills by itself.

Such a script puts one batch for each that a step takes. A step that a fault interrupts takes one for
nothing, and the script would never make that good.
"""

from __future__ import annotations

import dataclasses
import threading
from typing import Any, Callable

from ..runtime import graphs
from ..runtime.aliases import alias_of_op
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import is_shared
from .effects import Effects

# How long an empty buffer waits for a put that is under way on another thread.
_PUT_SECS = 1.0
_GUESSED_PUT_MILLIS = 5000


@dataclasses.dataclass(eq=False)
class Buffer:
    level: int = 0
    """What it holds, by the runs that have ended."""
    owed: int = 0
    interrupted: int = 0
    """What failed runs may have taken."""
    connection: Connection | None = None
    """That of the last put. A private queue dies with it."""
    puts_made: int = 0
    puts_in_flight: int = 0
    recoveries: int = 0
    """How many there had been when `level` was last read from the buffer itself."""
    refill: tuple[Any, Any] | None = None
    """The script's last plain put, and its feeds."""


class Buffers:
    def __init__(self, run_put: Callable[[Connection, Any, Any, Any], None]) -> None:
        self._run_put = run_put
        self._by_op: dict[Any, tuple[Buffer, int]] = {}
        self._by_name: dict[Any, Buffer] = {}
        self._size_ops: dict[Buffer, Any] = {}
        self._changed = threading.Condition()

    def of(self, op: Any) -> tuple[Buffer, int]:
        """The buffer that the op puts to or takes from, and how many elements at a time."""
        if op not in self._by_op:
            count = None
            if op.type.startswith("QueueDequeue") and len(op.inputs) > 1:
                count = graphs.constant(op.inputs[1])
            elif op.type.startswith("QueueEnqueueMany"):
                count = tf.compat.dimension_value(op.inputs[1].shape[0])
            is_queue = op.type.startswith("Queue")
            name = graphs.source_of(op.inputs[0]) if is_queue else (op.device, op.get_attr("shared_name"))
            self._by_op[op] = self._by_name.setdefault(name, Buffer()), int(count or 1)
        return self._by_op[op]

    def begin(self, connection: Connection, effects: Effects, recoveries: int, is_script: bool) -> list[Any]:
        """Returns the takes that are sure to wait for a put. Call `end` afterwards."""
        starved = []
        for op in effects.takes if recoveries and is_script else ():
            buffer, count = self.of(op)
            if buffer.refill is not None:
                self._make_good(connection, op, buffer, count, recoveries)
                starved += [op] if buffer.level < count else []
        with self._changed:
            for op in effects.puts:
                buffer = self.of(op)[0]
                buffer.puts_in_flight, buffer.connection = buffer.puts_in_flight + 1, connection
        return starved

    def end(self, effects: Effects, feed_dict: Any, has_run: bool, is_script: bool) -> None:
        with self._changed:
            for op in effects.puts:
                buffer, count = self.of(op)
                buffer.puts_in_flight -= 1
                if has_run:
                    buffer.level, buffer.puts_made = buffer.level + count, buffer.puts_made + 1
                    is_plain = not effects.steps and all(
                        self.of(each)[0] is not buffer for each in effects.takes
                    )
                    if is_script and (is_plain or buffer.refill is None or buffer.refill[0] is op):
                        buffer.refill = op, feed_dict
            for op in effects.takes:
                buffer, count = self.of(op)
                if has_run:
                    buffer.level = max(0, buffer.level - count)
                else:
                    buffer.interrupted += count
            self._changed.notify_all()

    def size(self, connection: Connection, take: Any) -> int | None:
        """`None` for a private queue whose graph has no op that tells."""
        buffer = self.of(take)[0]
        if buffer not in self._size_ops:
            self._size_ops[buffer] = _size_op(take)
        size = self._size_ops[buffer]
        return None if size is None else int(connection.run_on(size.graph, size))

    def _make_good(
        self, connection: Connection, take: Any, buffer: Buffer, count: int, recoveries: int
    ) -> None:
        if buffer.recoveries != recoveries:
            expected = buffer.level
            size = self.size(connection, take)
            if size is None:
                size = max(0, expected - buffer.interrupted) if connection is buffer.connection else 0
            with self._changed:
                buffer.owed += max(0, expected - size)
                buffer.level, buffer.recoveries, buffer.interrupted = size, recoveries, 0
        while buffer.owed > 0 and buffer.level < count:
            with self._changed:
                self._changed.wait_for(lambda: not buffer.puts_in_flight, _PUT_SECS)
            if buffer.level < count:
                assert buffer.refill is not None
                buffer.owed -= self.of(buffer.refill[0])[1]
                try:
                    self._put(connection, buffer, {buffer})
                except tf.errors.DeadlineExceededError:
                    buffer.level, buffer.owed = count, 0  # It is full, so the take never happened.

    def _put(self, connection: Connection, buffer: Buffer, filling: set[Buffer]) -> None:
        """In a pipeline, one stage's put takes from the stage before it, which is refilled first."""
        assert buffer.refill is not None
        op, feed_dict = buffer.refill
        sources = {
            self.of(each)[0] for each in graphs.upstream([op]) if each in self._by_op and each is not op
        }
        if buffer in sources:
            return
        for source in sources - filling:
            if source.refill is not None:
                self._put(connection, source, filling | {source})
        is_guess = buffer in self._size_ops and self._size_ops[buffer] is None
        options = tf.RunOptions(timeout_in_ms=_GUESSED_PUT_MILLIS) if is_guess else None
        self._run_put(connection, op, feed_dict, options)


def _size_op(take: Any) -> Any:
    if take.type == "Unstage":
        names = "dtypes", "capacity", "memory_limit", "container", "shared_name"
        with tf.Graph().as_default(), tf.device(take.device):
            return tf.raw_ops.StageSize(**{name: take.get_attr(name) for name in names})
    queue = graphs.source_of(take.inputs[0])
    if not is_shared(queue):
        return next((op.outputs[0] for op in queue.outputs[0].consumers() if op.type == "QueueSizeV2"), None)
    with tf.Graph().as_default(), tf.device(queue.device):
        return tf.raw_ops.QueueSizeV2(handle=alias_of_op(queue, queue.device))
