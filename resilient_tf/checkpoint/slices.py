"""Moves big variables between the cluster and this process, a bounded slice at a time."""

from __future__ import annotations

import functools
import itertools
import threading
import time
from typing import Any, Callable, Iterable, Iterator

from ..calls import in_parallel
from ..runtime import aliases, compat
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import Model, Variable
from .bundle import Box
from .meter import Meter

SLICE_BYTES = 16 << 20
_STRING_BYTES = 64
"""A guess, for cutting strings into slices."""
WRITERS = 2
"""One prepares a slice while the server takes in the other's."""


def item_bytes(dtype: Any) -> int:
    return _STRING_BYTES if dtype == tf.string else int(dtype.size)


def is_big(variable: Variable | None) -> bool:
    return variable is not None and variable.nbytes > SLICE_BYTES


def batches(items: Iterable[Any], size_of: Callable[[Any], int]) -> list[list[Any]]:
    """Always the same groups for the same items, because TensorFlow prepares each new set of fetches."""
    groups: list[list[Any]] = []
    room = -1
    for item in items:
        if size_of(item) > room:
            groups.append([])
            room = 2 * SLICE_BYTES
        groups[-1].append(item)
        room -= size_of(item)
    return groups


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


class _Source:
    """Reads boxes of one tensor on a server."""

    def __init__(self, value: Any, gather: Callable[[Any], Any] | None = None) -> None:
        self._graph, self._item_bytes = value.graph, item_bytes(value.dtype.base_dtype)
        self._start, self._size = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.int64, [None])
        self._box = tf.raw_ops.Slice(input=value, begin=self._start, size=self._size)
        self._rows = gather(tf.range(self._start[0], self._start[0] + self._size[0])) if gather else self._box

    def read(self, connection: Connection, task: str, shape: tuple[int, ...], meter: Meter) -> Iterator[Any]:
        def most_values() -> int:
            return max(1, min(meter.call_bytes(task), SLICE_BYTES) // self._item_bytes)

        for start, size in boxes(shape, most_values):
            began, fetch = time.monotonic(), self._rows if size[1:] == shape[1:] else self._box
            values = connection.run_side(self._graph, fetch, {self._start: start, self._size: size})
            meter.note(task, values.nbytes, began)
            yield values


class Buffer:
    """A tensor of our own on a server, which is filled or emptied a slice at a time."""

    def __init__(self, name: str, dtype: Any) -> None:
        raw, self._graph, self._dtype = tf.raw_ops, tf.get_default_graph(), dtype
        # It outlives the session, and the next model on this server may use the name for another type.
        name = f"{name}/{dtype.name}"
        self.ref = raw.VariableV2(shape=None, dtype=dtype, container=aliases.CONTAINER, shared_name=name)
        self._source = _Source(self.ref)
        self._release = raw.Assign(ref=self.ref, value=tf.zeros([0], dtype), validate_shape=False).op

        held = tf.identity(self.ref)
        with tf.control_dependencies([held]):
            released = raw.Assign(ref=self.ref, value=tf.zeros([0], dtype), validate_shape=False)
        with tf.control_dependencies([released]):
            self.taken = tf.identity(held)
            """The contents. The buffer lets go of them, so a variable can take them over with no copy."""

        self._start, self._size = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.int64, [None])
        self._values = tf.placeholder(dtype)
        self._allocate = raw.Assign(
            ref=self.ref, value=tf.fill(self._size, tf.zeros([], dtype)), validate_shape=False
        ).op
        compat.let_take_over_buffer(self._allocate)
        self._reserve = self._allocate
        if dtype == tf.float32:
            # It spares writing the memory twice, but is not there for every type and size.
            blank = raw.Empty(shape=tf.cast(self._size, tf.int32), dtype=dtype)
            self._reserve = raw.Assign(ref=self.ref, value=blank, validate_shape=False).op
            compat.let_take_over_buffer(self._reserve)
        end = self._start + self._size
        self._write_box = raw.StridedSliceAssign(
            ref=self.ref, begin=self._start, end=end, strides=tf.ones_like(end), value=self._values
        ).op
        # Copies whole rows at once, which is several times faster.
        self._write_rows = raw.ScatterUpdate(
            ref=self.ref, indices=tf.range(self._start[0], end[0]), updates=self._values, use_locking=False
        ).op

    def read(self, connection: Connection, task: str, shape: tuple[int, ...], meter: Meter) -> Iterator[Any]:
        """Empties it."""
        yield from self._source.read(connection, task, shape, meter)
        self.release(connection)

    def release(self, connection: Connection) -> None:
        connection.run_side(self._graph, self._release)

    def allocate(self, connection: Connection, shape: tuple[int, ...]) -> None:
        op = self._reserve if max(shape) < 2**31 else self._allocate
        connection.run_side(self._graph, op, {self._size: shape})

    def write(self, connection: Connection, shape: tuple[int, ...], values_in: Callable[[Box], Any]) -> None:
        def write_each(some: list[Box]) -> None:
            for start, size in some:
                op = self._write_rows if len(shape) > 1 and size[1:] == shape[1:] else self._write_box
                feeds = {self._start: start, self._size: size, self._values: values_in((start, size))}
                connection.run_side(self._graph, op, feeds)

        self.allocate(connection, shape)
        cut = list(boxes(shape, lambda: max(1, SLICE_BYTES // item_bytes(self._dtype))))
        in_parallel([functools.partial(write_each, cut[each::WRITERS]) for each in range(WRITERS)])


def assign(variable: Variable, handle: Any, value: Any) -> Any:
    """The variable takes the value's memory over, if nothing else holds that."""
    if variable.is_resource:
        op = tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    else:
        op = tf.raw_ops.Assign(ref=handle, value=value, validate_shape=False).op
    compat.let_take_over_buffer(op)
    return op


class _SliceOps:
    def __init__(self, variable: Variable, is_sparse: bool) -> None:
        handle, self.graph = aliases.alias(variable), tf.get_default_graph()

        def gather(rows: Any) -> Any:
            return tf.raw_ops.ResourceGather(resource=handle, indices=rows, dtype=variable.dtype)

        self.shape = aliases.shape_of(variable, handle)
        self.source = _Source(aliases.value_of(variable, handle), gather if is_sparse else None)
        # Slices go into a buffer that the variable then takes over, so nobody sees it half written.
        self.buffer = Buffer(f"staging/{variable.name}", variable.dtype)
        self.finish = assign(variable, handle, self.buffer.taken)


class Slicer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._ops: dict[Variable, _SliceOps] = {}
        self._lock = threading.Lock()

    def shape_of(self, connection: Connection, variable: Variable) -> tuple[int, ...]:
        ops = self._ops_for(variable)
        return tuple(map(int, connection.run_side(ops.graph, ops.shape)))

    def read(
        self, connection: Connection, variable: Variable, shape: tuple[int, ...], meter: Meter
    ) -> Iterator[Any]:
        return self._ops_for(variable).source.read(connection, variable.task, shape, meter)

    def write(
        self,
        connection: Connection,
        variable: Variable,
        values_in: Callable[[Box], Any],
        before_write: Callable[[], None],
    ) -> None:
        ops = self._ops_for(variable)
        assert variable.shape is not None
        before_write()
        ops.buffer.write(connection, variable.shape, values_in)
        before_write()
        connection.run_side(ops.graph, ops.finish)

    def _ops_for(self, variable: Variable) -> _SliceOps:
        """Each task has its own graph, since TensorFlow prepares a run in time that grows with that."""
        model = self._model
        with self._lock:
            if variable not in self._ops:
                with tf.Graph().as_default():
                    for each in filter(is_big, model.variables.values()):
                        if each.task == variable.task:
                            with tf.device(model.device_of(each.op)):
                                self._ops[each] = _SliceOps(each, each.op in model.copied_on_read)
        return self._ops[variable]
