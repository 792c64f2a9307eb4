"""Moves hash tables of any size. An export is two whole tensors, and none above 2 GiB can leave its task."""

from __future__ import annotations

import re
import threading
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from ..runtime import aliases, compat, graphs
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import Model, is_shared
from . import slices
from .bundle import Box, Reader
from .layout import Assignment, Entry
from .meter import Meter

_EXPORT = re.compile(r".*Table\w*Export(V2)?$")
_TABLE = re.compile(r".*Table")
_PLAIN = ("Const", "Identity", "Reshape", "NoOp")
# So many tables' worth may come back in the call that exports them.
_AT_ONCE = 4


def export_behind(entry: Entry) -> Any:
    """The op that exports the entry's table, if it is a table's."""
    op = graphs.source_of(entry.tensor)
    return op if _EXPORT.match(op.type) else None


def _shared_table(op: Any, given: Sequence[Any] = ()) -> Any:
    """The table that `op` works on, if a copy of the op in a graph of our own would do the same."""
    stops = {tensor.op for tensor in given}
    needed = [each for each in graphs.upstream([op], stop_at=stops.__contains__) if each not in stops]
    if not op.inputs or not all(each.type in _PLAIN or _TABLE.match(each.type) for each in needed):
        return None
    table = graphs.source_of(op.inputs[0])
    return table if _TABLE.match(table.type) and is_shared(table) else None


class _Exports:
    """Those of one task. A small one comes back at once, and a large one is held on the server."""

    def __init__(self, model: Model, entries: Sequence[Entry]) -> None:
        self.graph, most_bytes = tf.Graph(), _AT_ONCE * slices.SLICE_BYTES // max(len(entries), _AT_ONCE)
        self.export: list[Any] = []
        self.buffers: list[slices.Buffer] = []
        copies: dict[Any, Any] = {}
        with self.graph.as_default():
            for entry in entries:
                op = export_behind(entry)
                table = _shared_table(op)
                if op not in copies:
                    copies[op] = aliases.copy_of(op, model.device_of(table))
                with tf.device(model.device_of(table)):
                    self._add(
                        entry, copies[op].outputs[graphs.origin_of(entry.tensor).value_index], most_bytes
                    )

    def _add(self, entry: Entry, tensor: Any, most_bytes: int) -> None:
        shape = tf.shape(tensor, out_type=tf.int64)
        is_large = tf.reduce_prod(shape) * slices.item_bytes(tensor.dtype) > most_bytes
        small, large = tf.raw_ops.Switch(data=tensor, pred=is_large)
        buffer = slices.Buffer(f"export/{entry.key}", tensor.dtype)
        hold = tf.raw_ops.Assign(ref=buffer.ref, value=large, validate_shape=False).op
        compat.let_take_over_buffer(hold)
        with tf.control_dependencies([hold]):
            nothing = tf.zeros([0], tensor.dtype)
        self.export.append((shape, tf.raw_ops.Merge(inputs=[small, nothing])[0]))
        self.buffers.append(buffer)


class _Import:
    def __init__(self, model: Model, part: Assignment) -> None:
        tensors, self.graph = [entry.tensor for entry in part.entries], tf.Graph()
        device = model.device_of(_shared_table(part.op, tensors))
        with self.graph.as_default():
            with tf.device(device):
                self.buffers = [
                    slices.Buffer(f"import/{each.key}", each.tensor.dtype) for each in part.entries
                ]
            self.finish = aliases.copy_of(
                part.op, device, dict(zip(tensors, (b.taken for b in self.buffers)))
            )


class TableTransfer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._ops: dict[Any, Any] = {}
        self._lock = threading.Lock()

    def can_read(self, entry: Entry) -> bool:
        op = export_behind(entry)
        return op is not None and _shared_table(op) is not None

    def read(
        self, connection: Connection, task: str, entries: Sequence[Entry], meter: Meter
    ) -> Iterator[tuple[Entry, tuple[int, ...], Iterator[Any]]]:
        """Each entry with its shape and its values, of which a large table's come in slices."""
        ops = self._once(tuple(entries), lambda: _Exports(self._model, entries))
        exported = connection.run_side(ops.graph, ops.export)
        for entry, buffer, (lengths, values) in zip(entries, ops.buffers, exported):
            shape = tuple(map(int, lengths))
            if values.shape == shape:
                yield entry, shape, iter([values])
            else:
                yield entry, shape, buffer.read(connection, task, shape, meter)

    def can_write(self, part: Assignment) -> bool:
        return _shared_table(part.op, [entry.tensor for entry in part.entries]) is not None

    def write(
        self, connection: Connection, part: Assignment, reader: Reader, before_write: Callable[[], None]
    ) -> None:
        ops = self._once(part, lambda: _Import(self._model, part))
        for entry, buffer in zip(part.entries, ops.buffers):

            def values_in(box: Box, key: str = entry.key) -> np.ndarray:
                return reader.read(key, box)

            before_write()
            buffer.write(connection, reader.tensors[entry.key].shape, values_in)
        before_write()
        connection.run_side(ops.graph, ops.finish)

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        with self._lock:
            if key not in self._ops:
                self._ops[key] = make()
            return self._ops[key]
