"""Moves many small variables of one server as one tensor. Each tensor on its own would cost a call."""

from __future__ import annotations

import collections
import functools
import threading
from typing import Any, Iterable, Sequence, TypeVar

import numpy as np

from ..runtime.bulk import BulkGraph
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import Model, Variable
from . import slices
from .bundle.tensors import volume
from .layout import Assignment, Entry

T = TypeVar("T", Entry, Assignment)

LEAST_COUNT = 32
_MOST_BYTES_EACH = 64 << 10
_TYPES = tf.float16, tf.float32, tf.float64, tf.int32, tf.int64


class _Pack:
    def __init__(self, variables: Sequence[Variable], device: str) -> None:
        self._variables, self._device, self._dtype = variables, device, variables[0].dtype
        self._shapes = [each.shape or () for each in variables]
        self._sizes = tuple(map(volume, self._shapes))
        self._reading = functools.lru_cache(maxsize=None)(self._build_reading)
        self._writing = functools.lru_cache(maxsize=None)(self._build_writing)

    def read(self, connection: Connection) -> list[np.ndarray] | None:
        graph, fetches = self._reading()
        lengths, values = graph.run(connection, fetches)
        if lengths.tolist() != [length for shape in self._shapes for length in shape]:
            return None
        parts = np.split(values, np.cumsum(self._sizes)[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes)]

    def write(self, connection: Connection, arrays: Iterable[Any]) -> None:
        graph, values, done = self._writing()
        graph.run(connection, [done], {values: np.concatenate([np.ravel(each) for each in arrays])})

    def _build_reading(self) -> tuple[BulkGraph, list[Any]]:
        graph, device, dtype = BulkGraph(), self._device, self._dtype
        values = [graph.value(each, device) for each in self._variables]
        shapes = graph.add("ShapeN", device, values, T=dtype, N=len(values))
        lengths = graph.joined([f"{shapes}:{index}" for index in range(len(values))], tf.int32, device)
        flat = graph.joined([graph.flat(each, dtype, device) for each in values], dtype, device)
        graph.finish()
        return graph, [graph.tensor(lengths, tf.int32), graph.tensor(flat, dtype)]

    def _build_writing(self) -> tuple[BulkGraph, Any, Any]:
        graph, device, dtype = BulkGraph(), self._device, self._dtype
        values = graph.add("Placeholder", device, dtype=dtype)
        inputs = [values, graph.constant(self._sizes, device), graph.constant(0, device)]
        parts = graph.add("SplitV", device, inputs, T=dtype, Tlen=tf.int32, num_split=len(self._sizes))
        writes = []
        for index, (each, shape) in enumerate(zip(self._variables, self._shapes)):
            value = graph.add("Reshape", device, [f"{parts}:{index}", graph.constant(shape, device)], T=dtype)
            inputs = [graph.alias(each, device), value]
            if each.is_resource:
                writes.append(graph.add("AssignVariableOp", device, inputs, dtype=dtype))
            else:
                writes.append(graph.add("Assign", device, inputs, T=dtype, validate_shape=False))
        done = graph.add("NoOp", device, [f"^{each}" for each in writes])
        graph.finish()
        return graph, graph.tensor(values, dtype), graph.tensor(done, dtype).op


class Packs:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._packs: dict[tuple[Variable, ...], _Pack] = {}
        self._lock = threading.Lock()
        self._place_of = functools.lru_cache(maxsize=None)(self._find_place)

    def divide(self, items: Iterable[T]) -> tuple[list[list[T]], list[T]]:
        """The packs, and the rest. Always the same for the same items."""
        alike: dict[Any, dict[Variable, T]] = collections.defaultdict(dict)
        rest: list[T] = []
        for item in items:
            place = item.variable and self._place_of(item.variable)
            if item.variable and place and item.variable not in alike[place]:
                alike[place][item.variable] = item
            else:
                rest.append(item)
        packs: list[list[T]] = []
        for members in alike.values():
            for batch in slices.batches(members, lambda variable: variable.nbytes):
                if len(batch) >= LEAST_COUNT:
                    packs.append([members[each] for each in batch])
                else:
                    rest += [members[each] for each in batch]
        return packs, rest

    def read(self, connection: Connection, entries: list[Entry]) -> list[np.ndarray] | None:
        """`None` if the script has given one of them another shape than its graph says."""
        return self._pack_of(entries).read(connection)

    def write(self, connection: Connection, parts: list[Assignment], arrays: Iterable[Any]) -> None:
        self._pack_of(parts).write(connection, arrays)

    def _find_place(self, variable: Variable) -> tuple[str, Any] | None:
        device = self._model.device_of(variable.op)
        is_small = variable.dtype in _TYPES and 0 < variable.nbytes <= _MOST_BYTES_EACH
        is_on_cpu = tf.DeviceSpec.from_string(device).device_type in (None, "CPU")
        return (device, variable.dtype) if is_small and is_on_cpu else None

    def _pack_of(self, items: list[T]) -> _Pack:
        variables = tuple(item.variable for item in items if item.variable)
        with self._lock:
            if variables not in self._packs:
                self._packs[variables] = _Pack(variables, self._model.device_of(variables[0].op))
            return self._packs[variables]
