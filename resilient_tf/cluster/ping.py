"""Extends a heartbeat to tasks that hold no marker, such as the other workers of a replicated graph."""

from __future__ import annotations

from typing import Any

from ..runtime.compat import tf
from ..runtime.connection import Connection
from .peers import Peers
from .probe import Status


class Ping:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._built: dict[tuple[str, ...], tuple[Any, list[Any]]] = {}

    def send(self, connection: Connection, tasks: tuple[str, ...]) -> None:
        """Returns once a tensor has gone to each task and back."""
        # One that refuses may have finished. A run that needs it fails by itself.
        if not tasks or any(each.status is Status.DOWN for each in self._peers.probe(tasks).values()):
            return
        if tasks not in self._built:
            self._built[tasks] = _build(tasks)
        value, copies = self._built[tasks]
        connection.run_side(value.graph, copies, {value: 0.0})


def _build(tasks: tuple[str, ...]) -> tuple[Any, list[Any]]:
    with tf.Graph().as_default():
        value, copies = tf.placeholder(tf.float32, []), []
        for task in tasks:
            with tf.device(f"{task}/device:CPU:0"):
                copies.append(tf.identity(value))
    return value, copies
