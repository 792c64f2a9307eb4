"""Tests the links between parameter servers, which no heartbeat travels."""

from __future__ import annotations

import functools
import threading
import time
from typing import Any, Collection, NamedTuple

from ..calls import Call, ConnectionLost, in_parallel
from ..runtime.compat import tf
from ..runtime.connection import Connection, Owner
from ..runtime.devices import holders_used_by, requested_devices
from .patience import MOST_SECS, Patience
from .peers import Peers
from .placement import Placement

_ROUND_SECS = 4.0
_LEAST_PATIENCE_SECS = 3.0
_MOST_IN_A_ROUND = 16


class Link(NamedTuple):
    """The receiver of a tensor dials its sender."""

    receiver: str
    sender: str


def links_in(graph: Any, placement: Placement) -> set[Link]:
    """A firewall may well close the others."""

    @functools.lru_cache(maxsize=None)
    def host_of(device: str) -> str | None:
        task = placement.task_for(device)
        return task if task in placement.hosts else None

    hosts = {op: host_of(device) for op, device in requested_devices(graph).items()}
    pairs: set[tuple[str | None, str | None]] = set()
    for op, host in hosts.items():
        if host:
            sources = *(each.op for each in op.inputs), *op.control_inputs
            pairs.update((host, hosts.get(each)) for each in sources)
            # A loop or a branch that uses another server's variable has that server do a part.
            pairs.update((hosts.get(each), host) for each in holders_used_by(op))
    return {Link(first, second) for first, second in pairs if first and second and first != second}


class LinkCheck:
    """Works in rounds. One thread calls `tick`, and any may call `test`."""

    def __init__(self, graph: Any, placement: Placement, peers: Peers) -> None:
        self._users_graph, self._placement, self._peers = graph, placement, peers
        self._lock = threading.Lock()
        self._graph: Any = None
        self._transfers: dict[Link, Any] = {}
        self._tested_at: dict[Link, float] = {}
        self._patience: dict[Link, Patience] = {}
        self._patient: set[Link] = set()
        self._round: Call | None = None
        self._next_round = 0.0

    def tick(self, connection: Connection, suspects: Collection[Link]) -> list[Link] | None:
        """The broken links, if a round has just ended. It returns at once."""
        last, now = self._round, time.monotonic()
        if last is not None and last.done():
            self._round = None
            broken, ended = last.result()
            return broken if now - ended < _ROUND_SECS else None
        if last is None and now >= self._next_round:
            self._next_round = now + _ROUND_SECS
            self._round = Call(lambda: (self.test(connection, suspects), time.monotonic())).start()
        return None

    def test(self, connection: Connection, suspects: Collection[Link]) -> list[Link]:
        """One round, with the suspects first."""
        with self._lock:
            if self._graph is None:
                self._build()
            links = sorted(
                self._transfers, key=lambda each: (each not in suspects, self._tested_at.get(each, 0))
            )[:_MOST_IN_A_ROUND]
            self._tested_at.update(dict.fromkeys(links, time.monotonic()))
        carried = in_parallel([functools.partial(self._carries, connection, link) for link in links])
        failed = [link for link, works in zip(links, carried) if not works]
        # A server that is away is the heartbeat's to report.
        probes = self._peers.probe({task for link in failed for task in link})
        away = {task for task, each in probes.items() if not each.present}
        return sorted(link for link in failed if away.isdisjoint(link))

    def _build(self) -> None:
        graph = tf.Graph()
        with graph.as_default():
            for link in links_in(self._users_graph, self._placement):
                with tf.device(f"{link.sender}/device:CPU:0"):
                    value = tf.random.uniform([])  # A constant would be copied, not sent.
                with tf.device(f"{link.receiver}/device:CPU:0"):
                    self._transfers[link] = tf.identity(value)
                self._patience[link] = Patience(_LEAST_PATIENCE_SECS)
        self._graph = graph

    def _carries(self, connection: Connection, link: Link) -> bool:
        arrived = self._send(connection, link, self._patience[link].secs, Owner.LIBRARY)
        if not arrived and link not in self._patient and len(self._patient) < _MOST_IN_A_ROUND:
            self._patient.add(link)
            # Short tests notice a healed link soonest. This one notices a link that large tensors fill.
            test = Call(lambda: self._send(connection, link, MOST_SECS, Owner.BACKGROUND))
            test.start().add_done_callback(lambda _: self._patient.discard(link))
        return arrived

    def _send(self, connection: Connection, link: Link, limit_secs: float, owner: Owner) -> bool:
        options, began = tf.RunOptions(timeout_in_ms=int(1000 * limit_secs)), time.monotonic()
        try:
            connection.run_side(self._graph, self._transfers[link], options=options, owner=owner)
        except (ConnectionLost, tf.errors.OpError):
            return False
        self._patience[link].learn(time.monotonic() - began)
        return True
