"""Tries the links that a step needs, and takes no batch. After a reset, each is back in its own time."""

from __future__ import annotations

import itertools
from typing import Sequence

from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.graph_copy import GraphCopy

# With more servers, only the links to and from the first are tried.
_MOST_FULLY_LINKED = 8


class Links:
    """Its ops run in the script's own session, whose links are not those of our other sessions."""

    def __init__(self, copy: GraphCopy, hosts: Sequence[str], own_task: str) -> None:
        tasks = [own_task, *hosts]
        with copy.adding():
            self._fed, sent, self._received = tf.placeholder(tf.float32, []), {}, []
            for task in tasks:
                with tf.device(f"{task}/device:CPU:0"):
                    sent[task] = tf.sin(self._fed)
            for source, target in itertools.permutations(tasks, 2):
                if len(hosts) <= _MOST_FULLY_LINKED or not {source, target}.isdisjoint(tasks[:2]):
                    with tf.device(f"{target}/device:CPU:0"):
                        self._received.append(sent[source] + sent[target])

    def check(self, connection: Connection) -> None:
        connection.run_added(self._received, {self._fed: 0.0})
