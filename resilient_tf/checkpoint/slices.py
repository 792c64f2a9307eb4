"""Moves big variables between the cluster and this process, a bounded slice at a time."""

from __future__ import annotations

import itertools
import threading
import time
from typing import Any, Callable, Iterator

import numpy as np

from ..runtime import aliases, compat, graphs
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import Model, Variable
from .bundle import Box

SLICE_BYTES = 16 << 20
# A transfer starts with slices this much smaller, and grows them while they are quick.
_FIRST_SLICE_DIVISOR = 16
_QUICK_SECS = 0.25


def is_big(variable: Variable | None) -> bool:
    return variable is not None and variable.nbytes > SLICE_BYTES


def boxes(shape: tuple[int, ...], most_values: Callable[[], int]) -> Iterator[Box]:
    """Consecutive boxes that cover `shape` in row-major order. `most_values()` may change between them."""
    axis, inner = len(shape) - 1, 1
    while axis > 0 and inner * shape[axis] <= most_values():
        axis, inner = axis - 1, inner * shape[axis]
    for outer in itertools.product(*map(range, shape[:axis])):
        start = 0
        while start < shape[axis]:
            length = min(max(1, most_values() // inner), shape[axis] - start)
            tail = shape[axis + 1 :]
            yield (*outer, start, *[0] * len(tail)), (*[1] * axis, length, *tail)
            start += length


class _SliceOps:
    def __init__(self, variable: Variable, sparse: bool) -> None:
        assert variable.shape is not None
        raw, dtype, rank = tf.raw_ops, variable.dtype, len(variable.shape)
        handle = aliases.alias(variable)
        self.start, self.size = tf.placeholder(tf.int64, [rank]), tf.placeholder(tf.int64, [rank])
        self.values = tf.placeholder(dtype)
        self.shape = raw.VariableShape(input=handle, out_type=tf.int64) if variable.is_resource else None
        if self.shape is None:
            self.shape = raw.Shape(input=handle, out_type=tf.int64)
        self.read = self.read_rows = tf.slice(aliases.value_of(variable, handle), self.start, self.size)
        rows = tf.range(self.start[0], self.start[0] + self.size[0])
        if sparse:
            # Once a resource variable has been read sparsely, each dense read copies all of it.
            self.read_rows = raw.ResourceGather(resource=handle, indices=rows, dtype=dtype)

        # Slices go into a buffer that the variable then takes over, so nobody sees it half written.
        name = f"staging/{variable.name}"
        target = raw.VariableV2(shape=None, dtype=dtype, container=aliases.CONTAINER, shared_name=name)
        staged = tf.identity(target)
        with tf.control_dependencies([staged]):
            released = raw.Assign(ref=target, value=tf.zeros([0], dtype), validate_shape=False)
        with tf.control_dependencies([released]):
            if variable.is_resource:
                self.finish = raw.AssignVariableOp(resource=handle, value=staged)
            else:
                self.finish = raw.Assign(ref=handle, value=staged, validate_shape=False).op
        compat.let_take_over_buffer(self.finish)
        if dtype == tf.float32 and max(variable.shape) < 2**31:
            # It spares writing the memory twice, but is not there for every type and size.
            blank = raw.Empty(shape=tf.cast(self.size, tf.int32), dtype=dtype)
        else:
            blank = tf.fill(self.size, tf.zeros([], dtype))
        self.allocate = raw.Assign(ref=target, value=blank, validate_shape=False).op
        self.write = raw.StridedSliceAssign(
            ref=target,
            begin=self.start,
            end=self.start + self.size,
            strides=np.ones(rank, np.int64),
            value=self.values,
        ).op
        # Copies whole rows at once, which is several times faster.
        self.write_rows = raw.ScatterUpdate(
            ref=target, indices=rows, updates=self.values, use_locking=False
        ).op


class Slicer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._graph = tf.Graph()
        self._ops: dict[Variable, _SliceOps] = {}
        self._lock = threading.Lock()

    def shape_of(self, connection: Connection, variable: Variable) -> tuple[int, ...]:
        return tuple(map(int, connection.run_side(self._graph, self._ops_for(variable).shape)))

    def read(self, connection: Connection, variable: Variable, shape: tuple[int, ...]) -> Iterator[Any]:
        ops = self._ops_for(variable)
        most_bytes = SLICE_BYTES // _FIRST_SLICE_DIVISOR

        def most_values() -> int:
            return max(1, most_bytes // int(variable.dtype.size))

        for start, size in boxes(shape, most_values):
            began = time.monotonic()
            fetch = ops.read_rows if size[1:] == shape[1:] else ops.read
            values = connection.run_side(self._graph, fetch, {ops.start: start, ops.size: size})
            if time.monotonic() - began < _QUICK_SECS:
                most_bytes = min(4 * most_bytes, SLICE_BYTES)
            yield values

    def write(
        self,
        connection: Connection,
        variable: Variable,
        values_in: Callable[[Box], Any],
        before_write: Callable[[], None],
    ) -> None:
        ops, shape = self._ops_for(variable), variable.shape
        assert shape is not None
        before_write()
        connection.run_side(self._graph, ops.allocate, {ops.size: shape})
        for start, size in boxes(shape, lambda: max(1, SLICE_BYTES // variable.dtype.size)):
            op = ops.write_rows if len(shape) > 1 and size[1:] == shape[1:] else ops.write
            feeds = {ops.start: start, ops.size: size, ops.values: values_in((start, size))}
            connection.run_side(self._graph, op, feeds)
        before_write()
        connection.run_side(self._graph, ops.finish)

    def _ops_for(self, variable: Variable) -> _SliceOps:
        with self._lock:
            if not self._ops:
                users = self._model.ops_matching(r"Resource(Gather|Scatter|SparseApply)")
                sparse = {graphs.source_of(op.inputs[0]) for op in users}
                with self._graph.as_default():
                    for each in filter(is_big, self._model.variables.values()):
                        with self._graph.device(self._model.device_of(each.op)):
                            self._ops[each] = _SliceOps(each, each.op in sparse)
        return self._ops[variable]
