"""Finds the op where a NaN begins, by fetching a step's tensors without running its updates."""

from __future__ import annotations

from typing import Any, Callable, Dict, Iterable, Mapping

import numpy as np

from ..runtime import compat_debug
from ..runtime.compat import tf
from ..runtime.graphs import downstream, op_of, source_of, upstream
from .effects import VARIABLES, ops_with_effects
from .findings import NonFinite, as_numbers, source_of_op, stats_of

Values = Dict[str, Any]

_NUMERIC_CHECKS = ("CheckNumerics", "CheckNumericsV2")
_CHECKS = (*_NUMERIC_CHECKS, "Assert")
_CONTROL_FLOW = ("Switch", "RefSwitch", "Merge", "RefMerge", "Enter", "RefEnter", "Exit", "RefExit")
_LARGEST_VARIABLE_BYTES = 256 << 20


def find_nonfinite(
    session: Any, fetches: Any, feed_dict: Mapping[Any, Any] | None = None
) -> NonFinite | None:
    """Names the first op behind `fetches` that gives a NaN or an infinity, or returns None.

    It computes what `session.run(fetches, feed_dict)` would, but runs no hook and no op that changes a
    variable or a table. It adds nothing to the graph and writes no file. It does take input from queues and
    iterators, and it holds the step's tensors in memory. Infinite constants, as in masks, are not faults.

    Args:
        session: A session, a monitored session or a tfdbg wrapper.
        fetches: The training op, the loss, or any nest of them.
        feed_dict: As for `session.run`.
    """
    graph = session.graph
    run = _plain_run(session, feed_dict)
    fed = {tensor.name for tensor in _elements(graph, list(feed_dict or ()))}
    ops = _ops_behind(graph, fetches, fed)
    effects = ops_with_effects(graph, ops)

    # A check that fails would take the batch with it, so the first look goes around them all.
    checks = [op for op in ops if op.type in _CHECKS]
    found = _first_fault(ops, _evaluate(run, ops, effects + checks, fed))
    if found is None and checks:
        failed: list[Any] = []
        while True:
            try:
                return _first_fault(ops, _evaluate(run, ops, effects + failed, fed))
            except tf.errors.InvalidArgumentError as error:
                culprits = [op for op in checks if error.op and op.name == error.op.name and op not in failed]
                if not culprits:
                    raise
                failed += culprits
    return found


def _ops_behind(graph: Any, fetches: Any, fed: set[str]) -> list[Any]:
    """In the order in which they were built, which puts each after its inputs."""

    def is_fed(op: Any) -> bool:
        return any(tensor.name in fed for tensor in op.outputs)

    direct = upstream(map(op_of, _elements(graph, fetches)), is_fed)
    # A gradient need not use the value that it derives from, yet that is where the user must look.
    needed = set(upstream([*direct, *filter(None, map(compat_debug.forward_op, direct))], is_fed))
    return [op for op in graph.get_operations() if op in needed]


def _plain_run(session: Any, feed_dict: Any) -> Callable[[Any], Values]:
    session = compat_debug.without_wrappers(session)
    if compat_debug.is_monitored(session):
        return lambda fetches: session.run_step_fn(
            lambda step_context: step_context.session.run(fetches, feed_dict)
        )
    return lambda fetches: session.run(fetches, feed_dict)


def _elements(graph: Any, nest: Any) -> list[Any]:
    parts = []
    for each in tf.nest.flatten(nest):
        is_sparse = isinstance(each, (tf.SparseTensor, tf.IndexedSlices))
        parts += [each.indices, each.values, each.dense_shape] if is_sparse else [each]
    return [graph.as_graph_element(each) for each in parts if each is not None]


def _is_float(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _can_fetch(tensor: Any) -> bool:
    dtype = tensor.dtype.base_dtype
    if not (_is_float(tensor) or dtype.is_integer or dtype.is_bool) or not tensor.graph.is_fetchable(tensor):
        return False
    if source_of(tensor).type in ("ReadVariableOp", *VARIABLES):
        count = tensor.shape.num_elements() or 0
        if count * dtype.size > _LARGEST_VARIABLE_BYTES:
            return False
    # One output of a switch is always dead, and fetching it fails the run.
    return tensor.op.type not in ("Switch", "RefSwitch", "Enter", "RefEnter")


def _evaluate(run: Callable[[Any], Values], ops: list[Any], avoided: list[Any], fed: set[str]) -> Values:
    """The value of each numeric tensor that can be had without running the avoided ops."""
    blocked = downstream(avoided)
    tensors: list[Any] = []
    for op in ops:
        given = [tensor for tensor in op.outputs if tensor.name in fed]
        tensors += given or ([] if op in blocked else op.outputs)
    values = run({tensor.name: tensor for tensor in tensors if _can_fetch(tensor)})
    waiting = [op for op in ops if op in blocked and (op not in avoided or op.type in _NUMERIC_CHECKS)]
    return {**_evaluate_aside(waiting, values), **values}


def _evaluate_aside(ops: Iterable[Any], known: Values) -> Values:
    """Computes, in a scratch graph, the pure ops that only wait for an avoided op.

    With batch normalisation, the usual recipe makes all the gradients wait for the moving averages.
    """
    scratch = tf.Graph()
    copies: dict[str, Any] = {}
    feeds = {}

    def copy_of(tensor: Any) -> Any:
        if tensor.name not in copies:
            with scratch.as_default():
                copies[tensor.name] = tf.placeholder(tensor.dtype.base_dtype)
            feeds[copies[tensor.name]] = known[tensor.name]
        return copies[tensor.name]

    wanted = {}
    for op in ops:
        is_ready = all(tensor.name in copies or tensor.name in known for tensor in op.inputs)
        if not (is_ready and _runs_anywhere(op)) or all(out.name in known for out in op.outputs):
            continue
        outputs = inputs = list(map(copy_of, op.inputs))
        if op.type not in _NUMERIC_CHECKS:
            attrs = {name: attr for name, attr in op.node_def.attr.items() if not name.startswith("_")}
            dtypes = [out.dtype.base_dtype for out in op.outputs]
            outputs = scratch.create_op(op.type, inputs, dtypes, attrs=attrs).outputs
        for tensor, copy in zip(op.outputs, outputs):
            copies[tensor.name] = copy
            if _can_fetch(tensor):
                wanted[tensor.name] = copy
    if not wanted:
        return {}
    with tf.Session(graph=scratch) as session:
        return dict(session.run(wanted, feeds))


def _runs_anywhere(op: Any) -> bool:
    calls = any(attr.func.name or attr.list.func for attr in op.node_def.attr.values())
    has_state = op.op_def.is_stateful and op.type not in _NUMERIC_CHECKS
    return not (calls or has_state or op.type in _CONTROL_FLOW) and op.graph.is_fetchable(op)


def _first_fault(ops: list[Any], values: Values) -> NonFinite | None:
    deliberate: set[str] = set()
    for op in ops:
        for tensor in filter(_is_float, op.outputs):
            array = as_numbers(values.get(tensor.name, 0.0))
            if np.isfinite(array).all():
                continue
            from_constant = op.type == "Const" or any(each.name in deliberate for each in op.inputs)
            if from_constant and not np.isnan(array).any():
                deliberate.add(tensor.name)
                continue
            inputs = tuple(stats_of(each, values[each.name]) for each in op.inputs if each.name in values)
            return NonFinite(op.name, op.type, stats_of(tensor, array), inputs, *source_of_op(op))
    return None
