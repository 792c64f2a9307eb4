"""Tests what other tasks can see of a directory, with file ops placed on them."""

from __future__ import annotations

import contextlib
import socket
import uuid
from concurrent import futures
from typing import Any, Iterable

from ..calls import Call, ConnectionLost
from ..errors import CheckpointDirUnreachableError
from ..log import one_line
from ..runtime.compat import tf
from ..runtime.connection import Connection, side_config
from .identity import Topology

_FIX = (
    "Mount one shared disk there on every task, or give a URL that TensorFlow reads. Stock sessions can "
    "instead change to resilient_tf.ResilientMonitoredSession, with which only the chief needs the directory."
)


def check_directory(
    path: str, master: str, tasks: Iterable[str], topology: Topology, timeout: float = 60.0, fix: str = _FIX
) -> None:
    """Raises `CheckpointDirUnreachableError` unless this process and each task share the directory.

    Each task must read a file written here, and this process one written there. Both are removed.
    """
    token = uuid.uuid4().hex
    ours = f"{path.rstrip('/')}/.resilient_tf-probe-{token}"
    try:
        try:
            tf.io.gfile.makedirs(path)
            with tf.io.gfile.GFile(ours, "w") as file:
                file.write(token)
        except tf.errors.OpError as error:
            raise CheckpointDirUnreachableError(
                f"{topology.task or 'The chief'} on {socket.gethostname()} cannot write to {path} "
                f"({one_line(error)}). Give a directory that it may write to."
            ) from error
        for task in tasks:
            if task != topology.task:
                filters = [task, topology.task] if task and topology.task else []
                connection = Connection(master, None, side_config(filters))
                try:
                    Call(lambda: _exchange(connection, task, ours, token)).start().result(timeout)  # noqa: B023
                except (tf.errors.OpError, ValueError, futures.TimeoutError) as error:
                    reason = (
                        f"no answer in {timeout:g} s"
                        if isinstance(error, futures.TimeoutError)
                        else one_line(error)
                    )
                    raise CheckpointDirUnreachableError(
                        f"{topology.describe(task)} does not share the checkpoint directory {path} with "
                        f"{socket.gethostname()} ({reason}). {fix}"
                    ) from error
                finally:
                    connection.abandon(ConnectionLost("The directory was checked"))
                    connection.closed.wait(1.0)
    finally:
        for name in (ours, f"{ours}-reply"):
            with contextlib.suppress(tf.errors.OpError):
                tf.io.gfile.remove(name)


def _exchange(connection: Connection, task: str, ours: str, token: str) -> None:
    graph = tf.Graph()
    with graph.as_default(), graph.device(f"{task}/device:CPU:0"):
        # The reply needs the read, so a task with a disk of its own is left with no file of ours.
        reply: Any = tf.io.write_file(f"{ours}-reply", tf.io.read_file(ours))
    connection.run_side(graph, reply)
    with tf.io.gfile.GFile(f"{ours}-reply") as file:
        if file.read() != token:
            raise ValueError("its reply did not arrive intact")
