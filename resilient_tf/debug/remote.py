"""Tries the dump directory on other tasks. An op dumps on the machine where it runs."""

from __future__ import annotations

import contextlib
import os
from concurrent import futures
from typing import Any, Mapping

from ..calls import Call, ConnectionLost
from ..cluster.identity import discover
from ..log import one_line
from ..runtime.compat import tf
from ..runtime.connection import Connection, side_config
from .room import shortage

_PATIENCE_SECS = 3.0
_LARGEST_TRIAL_BYTES = 64 << 20
_BLOCK = b"\0" * 4096
_REFUSALS = {
    "No space left": "bytes or inodes",
    "quota": "quota",
    "Too many open files": "file descriptors",
    "too long": "path length",
    "Permission denied": "permission",
    "Read-only file system": "permission",
}


def try_other_tasks(target: str, directory: str, sizes: Mapping[str, int]) -> None:
    """Raises `DebugDumpError` if a task cannot write its number of bytes to `directory`."""
    topology = discover(target)
    # No op can remove a file, so on a disk that we do not see an empty one stays.
    path = os.path.join(directory, f".resilient_tf-trial-{os.getpid()}")
    for task, size in sizes.items():
        if task in ("", topology.task) or (task == (topology.task or "").rpartition("/")[0]):
            continue
        connection = Connection(target, None, side_config([task]))
        try:
            Call(lambda: _write(connection, task, path, size)).start().result(_PATIENCE_SECS)  # noqa: B023
        except (tf.errors.OpError, futures.TimeoutError) as error:
            # A task that is away is the session's business, not ours.
            for symptom, resource in _REFUSALS.items():
                if symptom in getattr(error, "message", ""):
                    raise shortage(directory, resource, one_line(error), topology.describe(task)) from error
        finally:
            connection.abandon(ConnectionLost("The trial is over"))
            with contextlib.suppress(OSError):
                os.remove(path)


def _write(connection: Connection, task: str, path: str, size: int) -> None:
    graph = tf.Graph()
    with graph.as_default(), graph.device(f"{task}/device:CPU:0"):
        blocks: Any = tf.placeholder(tf.int32, [1])
        write = tf.io.write_file(path, tf.strings.reduce_join(tf.fill(blocks, _BLOCK)))
    try:
        connection.run_side(graph, write, {blocks: [min(size, _LARGEST_TRIAL_BYTES) // len(_BLOCK) + 1]})
    finally:
        connection.run_side(graph, write, {blocks: [0]})
