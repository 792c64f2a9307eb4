"""What a watched run will write, worked out from its graph and its feeds."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple

import numpy as np

from ..runtime.compat import tf
from ..runtime.graphs import flat_ops, task_of, upstream

# What the graph does not tell is guessed.
_UNKNOWN_DIMENSION = 128
_LOOP_TURNS = 1000
_STRING_BYTES = 256
_FILES_IN_A_LOOP_BODY = 32

_HEADER_BYTES = 512
_TIMESTAMP_CHARS = 17
_LOOP_FUNCTIONS = ("While", "StatelessWhile")


class Dump(NamedTuple):
    """The files of one watch."""

    watch: Any
    task: str
    path: str
    """The longest of their paths, below the device's folder."""
    files: int
    file_bytes: int
    is_float: bool
    is_guess: bool

    @property
    def graph_bytes(self) -> int:
        """What the watch's two nodes add to the dumped graph."""
        return int(_HEADER_BYTES + 4 * self.watch.ByteSize())


class Estimate(NamedTuple):
    dumps: list[Dump]
    tasks: set[str]
    graph_bytes: int
    """Each run also dumps its graph."""
    hidden_files: int
    """From loops that are functions, which only the wildcard watches."""


def estimate(watches: Iterable[Any], graph: Any, fetches: Any, feed_dict: Any) -> Estimate:
    """`fetches` is None if any op may run."""
    ops = {op.name: op for op in _ops_that_run(graph, fetches)}
    looped = _looped(ops.values())
    sizes = _Sizes(graph, feed_dict or {})
    dumps, graph_bytes = [], sum(op.node_def.ByteSize() for op in ops.values())
    for watch in watches:
        op = ops.get(watch.node_name)
        if op is None or not 0 <= watch.output_slot < len(op.outputs):
            continue
        tensor = op.outputs[watch.output_slot]
        debug_ops = [name.partition("(")[0] for name in watch.debug_ops]
        size, is_guess = sizes.of(tensor) if "DebugIdentity" in debug_ops else (0, False)
        path = f"{op.name}_{watch.output_slot}_{max(debug_ops, key=len, default='')}" + "0" * _TIMESTAMP_CHARS
        files = len(debug_ops) * (_LOOP_TURNS if op in looped else 1)
        size += _HEADER_BYTES + 2 * len(op.name)
        is_float = tensor.dtype.is_floating or tensor.dtype.is_complex
        dumps.append(Dump(watch, task_of(op.device), path, files, size, is_float, is_guess or op in looped))
    loops = sum(op.type in _LOOP_FUNCTIONS for op in ops.values())
    tasks = {task_of(op.device) for op in ops.values()}
    return Estimate(dumps, tasks, graph_bytes, loops * _LOOP_TURNS * _FILES_IN_A_LOOP_BODY)


def _ops_that_run(graph: Any, fetches: Any) -> list[Any]:
    try:
        if fetches is not None:
            return upstream(flat_ops(graph, fetches))
    except (TypeError, ValueError, KeyError):
        pass  # A composite fetch, or a wrong one that the session will report.
    return list(graph.get_operations())


def _looped(ops: Iterable[Any]) -> set[Any]:
    """The ops inside loops. Nested loops count as one."""
    ops = list(ops)
    if not any(op.type in ("Enter", "RefEnter") for op in ops):
        return set()
    depths: dict[Any, int] = {}
    for op in sorted(ops, key={op: i for i, op in enumerate(ops[0].graph.get_operations())}.__getitem__):
        sources = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        depth = max((depths.get(source, 0) for source in sources), default=0)
        depths[op] = depth + (op.type in ("Enter", "RefEnter")) - (op.type in ("Exit", "RefExit"))
    return {op for op, depth in depths.items() if depth > 0}


class _Sizes:
    """Takes an unknown dimension to be the largest that the feeds give to one, which is mostly the batch."""

    def __init__(self, graph: Any, feed_dict: Any) -> None:
        dimensions, self._largest_feed = [], 0
        for key, value in feed_dict.items():
            tensor = graph.as_graph_element(key) if isinstance(key, (str, bytes)) else key
            if isinstance(tensor, tf.Tensor) and not tensor.shape.is_fully_defined():
                shape = np.shape(value)
                declared = [None] * len(shape) if tensor.shape.ndims is None else tensor.shape.as_list()
                dimensions += [size for size, known in zip(shape, declared) if known is None]
                self._largest_feed = max(self._largest_feed, int(np.prod(shape)))
        self._dimension = max(dimensions, default=_UNKNOWN_DIMENSION)

    def of(self, tensor: Any) -> tuple[int, bool]:
        """Its bytes, and whether they are a guess."""
        dtype = tensor.dtype.base_dtype
        if dtype in (tf.resource, tf.variant):
            return 0, False
        shape = [None, None] if tensor.shape.ndims is None else tensor.shape.as_list()
        count = 1
        for size in shape:
            count *= 1 if size is None else size
        if None in shape:
            count *= self._dimension
        if shape.count(None) > 1:
            count = max(count, self._largest_feed)
        if dtype == tf.string:
            return count * _STRING_BYTES, True
        return count * dtype.size, None in shape
