"""Walking a TensorFlow graph."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterable

from . import compat
from .compat import tf

_PASS_THROUGH = {"Identity", "RefIdentity", "Switch", "RefSwitch", "Enter", "RefEnter"}


@functools.lru_cache(maxsize=4096)
def task_of(device: str) -> str:
    """`/job:ps/task:1` for any device of that task. Parts that the device leaves open are left out."""
    spec = tf.DeviceSpec.from_string(device)
    job = f"/job:{spec.job}" if spec.job else ""
    return job if spec.task is None else f"{job}/task:{spec.task}"


def job_of(task: str) -> str:
    return str(tf.DeviceSpec.from_string(task).job or "")


def attribute(op: Any, name: str, default: Any = None) -> Any:
    try:
        value = op.get_attr(name)
    except ValueError:
        return default
    return value.decode() if isinstance(value, bytes) else value


def op_of(element: Any) -> Any:
    return element if isinstance(element, tf.Operation) else element.op


def origin_of(tensor: Any) -> Any:
    """The output that reaches `tensor` unchanged."""
    while tensor.op.type in _PASS_THROUGH:
        tensor = tensor.op.inputs[0]
    return tensor


def source_of(tensor: Any) -> Any:
    return origin_of(tensor).op


def constant(tensor: Any) -> Any:
    """The value of a constant, else `None`. Unlike `tf.get_static_value`, it leaves the tensor feedable."""
    op = source_of(tensor)
    return tf.make_ndarray(op.get_attr("value")) if op.type == "Const" else None


def reach(ops: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]) -> list[Any]:
    found = dict.fromkeys(ops)
    pending = list(found)
    while pending:
        for op in neighbours(pending.pop()):
            if op not in found:
                found[op] = None
                pending.append(op)
    return list(found)


def upstream(ops: Iterable[Any], stop_at: Callable[[Any], bool] = lambda op: False) -> list[Any]:
    """The ops and all that they need, without looking behind those that `stop_at` accepts."""
    return reach(
        ops, lambda op: [] if stop_at(op) else [*(each.op for each in op.inputs), *op.control_inputs]
    )


def consumers(ops: Iterable[Any], stop_at: Callable[[Any], bool]) -> list[Any]:
    """The ops and all that their outputs flow to, without looking beyond those that `stop_at` accepts."""
    return reach(ops, lambda op: [] if stop_at(op) else _direct_consumers(op))


def _direct_consumers(op: Any) -> list[Any]:
    return [each for output in op.outputs for each in output.consumers()]


def downstream(ops: Iterable[Any]) -> set[Any]:
    """The ops and all that need them."""
    return set(reach(ops, lambda op: [*_direct_consumers(op), *compat.control_consumers(op)]))


def ungroup(ops: Iterable[Any]) -> list[Any]:
    """The ops, with each `tf.group` replaced by its members."""
    return [op for op in upstream(ops, stop_at=lambda op: op.type != "NoOp") if op.type != "NoOp"]


def fed_values(graph: Any, feed_dict: Any) -> dict[str, Any]:
    """By the tensor's name. The parts of a nest or a sparse tensor are listed with no value."""
    fed = {}
    for key, value in feed_dict.items():
        if isinstance(key, tf.Tensor):
            fed[key.name] = value
            continue
        for part in tf.nest.flatten(key, expand_composites=not isinstance(key, tf.Variable)):
            # The run itself reports a bad key.
            with contextlib.suppress(TypeError, ValueError, KeyError):
                fed[graph.as_graph_element(part).name] = value if part is key else None
    return fed


def flat_ops(graph: Any, fetches: Any) -> list[Any]:
    """The ops behind a nest of fetches, which may be given by name."""
    return [op_of(graph.as_graph_element(each)) for each in tf.nest.flatten(fetches) if each is not None]
