"""Empties and feeds the queues and accumulators that couple workers. It never closes one."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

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


def _renew(accumulator: Any, step: Any) -> Any:
    """Puts an empty accumulator in its place. It works once in a session, whose kernel creates only once.

    Emptying would not do. A take whose cancellation was lost may still wait there. It would get the next
    gradients and advance the accumulator's step, after which all others are dropped as stale.
    """
    raw, attributes = tf.raw_ops, ("dtype", "shape", "container", "shared_name")
    # This handle finds an accumulator of any kind.
    old = raw.ResourceConditionalAccumulator(**{name: accumulator.get_attr(name) for name in attributes})
    with tf.control_dependencies([raw.DestroyResourceOp(resource=old)]):
        new = getattr(raw, accumulator.type)(
            **{name: accumulator.get_attr(name) for name in (*attributes, "reduction_type")}
        )
    family = "ResourceAccumulator" if accumulator.type.startswith("Resource") else "Accumulator"
    return getattr(raw, f"{family}SetGlobalStep")(handle=new, new_global_step=step)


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
            self._renewals = []
            for op in coupling.accumulators:
                with tf.device(op.device):
                    self._renewals.append(_renew(op, self._step))
        self._graph.finalize()

    def drain(self, connection: Connection, step: int) -> None:
        """Leaves no token and no gradient. Once for a connection, after every worker has left its step."""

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
        filled = select(queues, filled=True)
        while filled:
            # A late dequeue may take the token first.
            with contextlib.suppress(tf.errors.DeadlineExceededError):
                options = tf.RunOptions(timeout_in_ms=_TAKE_MILLISECONDS)
                connection.run_side(self._graph, [each.take for each in filled], options=options)
            filled = select(filled, filled=True)
        run(self._renewals)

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
