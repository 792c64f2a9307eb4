"""Where TensorFlow's placer has put the state. An op's own `device` is only a request."""

from __future__ import annotations

import collections
from typing import Any, Iterable

from . import graphs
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
