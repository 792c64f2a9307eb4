"""Lets a server read its share of a checkpoint itself, if it has the very same files."""

from __future__ import annotations

import collections
import functools
import glob
import pathlib
from typing import Any, Callable

from ..runtime import graphs
from ..runtime.compat import tf
from ..runtime.connection import Connection
from .layout import Assignment
from .stored.names import INDEX

LEAST_BYTES = 32 << 20


@functools.lru_cache(maxsize=None)
def _file_ops(task: str) -> tuple[Any, Any, Any]:
    with tf.Graph().as_default(), tf.device(f"{task}/device:CPU:0"):
        path = tf.placeholder(tf.string, [])
        return path, tf.io.matching_files(path), tf.io.read_file(path)


def _has_index(connection: Connection, task: str, prefix: str) -> bool:
    """The index holds the checksum of every tensor, so other data under the same name cannot pass."""
    path, matches, content = _file_ops(task)
    feeds = {path: prefix + INDEX}
    # A read of a missing file would leave an error in the server's log.
    return bool(
        len(connection.run_side(path.graph, matches, feeds))
        and connection.run_side(path.graph, content, feeds) == pathlib.Path(prefix + INDEX).read_bytes()
    )


def read_on_server(
    connection: Connection, task: str, parts: list[Assignment], prefix: str, before_write: Callable[[], None]
) -> list[Assignment]:
    """Runs those of the task's parts that a sharded Saver reads there. Returns the others."""
    by_reader = collections.defaultdict(list)
    for part in parts:
        if part.variable is not None:
            by_reader[part.entries[0].tensor.op].append(part)
    # A restore op reads all of its tensors, whichever are wanted.
    readers = [
        op
        for op, own in by_reader.items()
        if graphs.task_of(op.device) == task and len(own) == len(op.outputs)
    ]
    chosen = {part: part.entries[0].nbytes for op in readers for part in by_reader[op]}
    if sum(chosen.values()) < LEAST_BYTES or glob.has_magic(prefix):
        return parts
    errors = tf.errors
    try:
        if not _has_index(connection, task, prefix):
            return parts
        before_write()
        connection.run_on(
            readers[0].graph, [part.op for part in chosen], {op.inputs[0]: prefix for op in readers}
        )
    except (errors.UnavailableError, errors.AbortedError, errors.CancelledError):
        raise
    except (errors.OpError, OSError):
        return parts
    return [part for part in parts if part not in chosen]
