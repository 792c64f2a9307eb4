"""Where TensorFlow's placer puts ops. An op's own `device` is only a request."""

from __future__ import annotations

import collections
import contextlib
from typing import Any, Iterable

from . import compat, graphs
from .compat import tf
from .connection import Connection


def assigned_devices(connection: Connection, holders: Iterable[Any]) -> dict[str, str]:
    """By op name. It is empty if no task has a choice of devices, which spares the cluster the question."""
    listed = connection.call(connection.session.list_devices)
    choices = collections.Counter(
        graphs.task_of(each.name) for each in listed if "XLA" not in each.device_type
    )
    ops = list(holders)
    if not ops or max(choices.values()) == 1:
        return {}
    # Running such an op only looks its resource up.
    metadata = tf.RunMetadata()
    connection.run(ops, None, tf.RunOptions(output_partition_graphs=True), metadata)
    names = {op.name for op in ops}
    return {
        node.name: node.device
        for part in metadata.partition_graphs
        for node in part.node
        if node.name in names
    }


def requested_devices(graph: Any) -> dict[Any, str]:
    """By op. The placer keeps an op beside the state that it uses, whatever its own `device` says."""
    devices: dict[Any, str] = {}
    for op in graph.get_operations():
        # An initial value comes before the variable that it is placed beside.
        beside = _placed_beside(op) or op
        devices[op] = devices.get(beside) or beside.device or op.device
    return devices


def holders_used_by(op: Any) -> list[Any]:
    """The ops from which it takes a variable or another resource, and not just its value."""
    taken = compat.handles_taken_by(op)
    return [each.op for each in op.inputs if each.name in taken]


def _placed_beside(op: Any) -> Any:
    taken = holders_used_by(op)
    # A function's ops are placed one by one.
    if taken and not any(compat.function_names(op.node_def)):
        return taken[0]
    group = None if op.device else graphs.attribute(op, "_class")
    with contextlib.suppress(KeyError):
        return op.graph.get_operation_by_name(group[0].decode().partition("@")[2]) if group else None
