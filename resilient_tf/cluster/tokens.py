"""Empties and feeds the queues and accumulators that couple workers. It never closes one."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from ..log import logger
from ..runtime import graphs
from ..runtime.aliases import alias_of_op
from ..runtime.compat import tf
from ..runtime.connection import Connection
from .coupling import Coupling, SharedQueue

_MOST_STALE_WAITERS = 10_000
_TAKE_MILLISECONDS = 10_000


class _QueueOps:
    def __init__(self, queue: SharedQueue, step: Any) -> None:
        handle = alias_of_op(queue.op, queue.op.device)
        types = queue.op.get_attr("component_types")
        shapes = [tf.TensorShape(shape).as_list() for shape in queue.op.get_attr("shapes")] or [[]] * len(
            types
        )
        token = [tf.zeros([length or 0 for length in shape], dtype) for shape, dtype in zip(shapes, types)]
        if step is not None:
            token = [tf.cast(step, types[0])]
        self.size = tf.raw_ops.QueueSizeV2(handle=handle)
        self.put = tf.raw_ops.QueueEnqueueV2(handle=handle, components=token)
        self.take = tf.raw_ops.QueueDequeueV2(handle=handle, component_types=types)[0].op


class _AccumulatorOps:
    def __init__(self, op: Any, step: Any) -> None:
        handle, dtype, raw = alias_of_op(op, op.device), op.get_attr("dtype"), tf.raw_ops
        family = "ResourceAccumulator" if op.type.startswith("Resource") else "Accumulator"
        take = "SparseAccumulator" if op.type.startswith("Sparse") else family
        self.size = getattr(raw, f"{family}NumAccumulated")(handle=handle)
        taken = getattr(raw, f"{take}TakeGradient")(handle=handle, num_required=1, dtype=dtype)
        self.take = tf.nest.flatten(taken)[0].op
        self.set_step = getattr(raw, f"{family}SetGlobalStep")(handle=handle, new_global_step=step)


class Tokens:
    def __init__(self, coupling: Coupling) -> None:
        self._graph = tf.Graph()
        with self._graph.as_default():
            self._step = tf.placeholder_with_default(np.int64(0), [])
            self._queues = {}
            for queue in coupling.queues:
                with tf.device(queue.op.device):
                    self._queues[queue] = _QueueOps(
                        queue, self._step if queue in coupling.token_queues else None
                    )
            self._accumulators = []
            for op in coupling.accumulators:
                with tf.device(op.device):
                    self._accumulators.append(_AccumulatorOps(op, self._step))
        self._graph.finalize()

    def drain(self, connection: Connection, step: int) -> None:
        """Leaves no token and no gradient. Every worker must have left its step."""

        def run(fetches: Any) -> Any:
            return connection.run_side(self._graph, fetches, {self._step: step})

        def select(holders: list[Any], filled: bool) -> list[Any]:
            sizes = run([each.size for each in holders])
            return [each for each, size in zip(holders, sizes) if bool(size) == filled]

        queues = list(self._queues.values())
        # A dequeue from a lost connection may still wait on the server, and would steal a later token.
        for _ in range(_MOST_STALE_WAITERS):
            empty = select(queues, filled=False)
            if not empty:
                break
            run([each.put for each in empty])
        filled: list[Any] = [*queues, *self._accumulators]
        while True:
            filled = select(filled, filled=True)
            if not filled:
                break
            try:
                options = tf.RunOptions(timeout_in_ms=_TAKE_MILLISECONDS)
                connection.run_side(self._graph, [each.take for each in filled], options=options)
            except tf.errors.DeadlineExceededError:
                # A take from a lost chief is ahead of ours. The next gradients will serve it.
                logger.warning("Some gradients could not be drained, and will count towards the next step.")
                filled = queues
        run([each.set_step for each in self._accumulators])

    def release(self, connection: Connection, queues: list[SharedQueue], count: int, step: int) -> None:
        """Gives a waiter the tokens that its departed peers never will."""
        for queue in queues:
            ops = self._queues[queue]
            for _ in range(count):
                if connection.run_side(self._graph, ops.size):
                    break
                connection.run_side(self._graph, ops.put, {self._step: step})

    def make_room(self, connection: Connection, queues: list[SharedQueue]) -> None:
        """Takes a token from each full queue that a waiter signals. Its owner may have left."""
        for queue in queues:
            ops, capacity = self._queues[queue], queue.op.get_attr("capacity")
            if 0 < capacity <= connection.run_side(self._graph, ops.size):
                # The owner may be there after all, and take the token first.
                with contextlib.suppress(tf.errors.DeadlineExceededError):
                    connection.run_side(self._graph, ops.take, options=tf.RunOptions(timeout_in_ms=1000))


def blocking_op(queues: list[SharedQueue]) -> str:
    op = queues[0].dequeues[0]
    return f"{op.name} ({op.type} on {graphs.task_of(queues[0].op.device) or 'the master'})"
