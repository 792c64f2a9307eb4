"""Ends a server's connection that is dead though its peer answers a new one.

A proxy or a firewall that has forgotten a connection leaves it so, and gRPC goes on using it. Its own
keepalive cannot be turned on in TensorFlow 1. Silence proves nothing, since a call may wait for a tensor for
hours. So a silent connection is given a call that needs no waiting: the one that a probe makes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import time
from concurrent import futures
from typing import Any, Collection

from ..calls import Call, in_parallel
from ..log import logger
from ..runtime import compat
from ..runtime.compat import tf
from ..runtime.connection import side_config
from . import sockets
from .identity import Topology, from_server
from .probe import Status, probe, split_address
from .sockets import TcpConnection, Traffic

_LOOK_SECS = 2.0
_SOCKETS_PER_SEC = 200
_LONG_SILENCE_SECS = 30.0
_ANSWER_SECS = 2.0
_CHANCES = 3
_MOST_IN_A_ROUND = 16
_watched: set[str] = set()


def keep_alive(server: Any) -> None:
    """For as long as the process lives, as its server does."""
    try:
        topology = from_server(server)
    except ValueError:
        return  # TensorFlow took addresses that cannot be probed.
    target = tf.compat.as_str(server.target)
    if len(topology.addresses) > 1 and target not in _watched:
        _watched.add(target)
        # On TensorFlow 2 the target is the listed address, and the way there may be what is broken.
        watcher = _Keepalive(topology, f"grpc://localhost:{split_address(target)[1]}")
        threading.Thread(target=watcher.run, name="resilient_tf-keepalive", daemon=True).start()


@dataclasses.dataclass
class _Silence:
    """Since a connection last received something."""

    traffic: Traffic
    since: float
    writes: int
    """The looks that found more written."""

    def is_suspect(self, now: float) -> bool:
        """One write is how a slow step begins. More are what a worker's tests and retries cause."""
        return self.writes > 2 or (self.writes > 0 and now - self.since > _LONG_SILENCE_SECS)


class _Keepalive:
    def __init__(self, topology: Topology, master: str) -> None:
        self._topology, self._master = topology, master
        self._addresses = {task: each for task, each in topology.addresses.items() if task != topology.task}
        self._ports = {split_address(each)[1] for each in self._addresses.values()}
        self._silences: dict[TcpConnection, _Silence] = {}
        self._tasks: dict[TcpConnection, str | None] = {}

    def run(self) -> None:
        tested: Collection[TcpConnection] = ()
        while True:
            time.sleep(max(_LOOK_SECS, len(self._silences) / _SOCKETS_PER_SEC))
            self._look(tested)
            with contextlib.suppress(RuntimeError):  # No thread can be started, as at exit.
                tested = self._test(self._suspects())

    def _look(self, tested: Collection[TcpConnection]) -> None:
        before, self._silences = self._silences, {}
        for connection, traffic in sockets.traffic().items():
            silence = before.get(connection)
            if silence is None or traffic.received != silence.traffic.received or connection in tested:
                # A test's own writes must not call for the next test.
                silence = _Silence(traffic, time.monotonic(), int(connection not in tested))
            silence.writes += traffic.written != silence.traffic.written
            silence.traffic = traffic
            self._silences[connection] = silence
        self._tasks = {each: task for each, task in self._tasks.items() if each in self._silences}

    def _suspects(self) -> dict[TcpConnection, str]:
        now = time.monotonic()
        silent = [
            each
            for each, silence in self._silences.items()
            if each.remote[1] in self._ports and silence.is_suspect(now)
        ]
        unknown = set(silent) - set(self._tasks)
        if unknown:
            tasks = {
                endpoint: task
                for task, address in self._addresses.items()
                for endpoint in sockets.endpoints(*split_address(address))
            }
            self._tasks.update({each: tasks.get(each.remote) for each in unknown})
        silent.sort(key=lambda each: -self._silences[each].writes)
        known = [(each, self._tasks[each]) for each in silent]
        return dict([(each, task) for each, task in known if task][:_MOST_IN_A_ROUND])

    def _test(self, suspects: dict[TcpConnection, str]) -> Collection[TcpConnection]:
        """Cuts the dead ones, and returns those that need no other test."""
        # A call to a task that is away would block until it is back.
        suspects = self._of_serving_tasks(suspects)
        if not suspects:
            return ()
        first = last = sockets.traffic()
        call = Call(functools.partial(self._call, set(suspects.values()))).start()
        sound: set[TcpConnection] = set()
        for chance in range(_CHANCES):
            if chance:
                suspects = self._of_serving_tasks(suspects)
            if futures.wait([call], _ANSWER_SECS).done:
                return sound | set(suspects)
            before, last = last, sockets.traffic()
            sound |= {each for each in suspects if not _is_still(before.get(each), last.get(each))}
            suspects = {each: task for each, task in suspects.items() if each not in sound}
        # If it took no part in the call, that went over another connection to the task.
        dead = {each for each in suspects if last[each].queued or last[each].written != first[each].written}
        for task in sorted({suspects[each] for each in dead}):
            logger.warning(
                "The connection from %s to %s is stuck, though that task answers, so it is reset.",
                self._topology.task,
                self._topology.describe(task),
            )
        sockets.cut(dead.__contains__)
        return sound | set(suspects)

    def _of_serving_tasks(self, suspects: dict[TcpConnection, str]) -> dict[TcpConnection, str]:
        tasks = list(set(suspects.values()))
        addresses = [self._addresses[task] for task in tasks]
        probes = in_parallel([functools.partial(probe, each, _ANSWER_SECS) for each in addresses])
        serving = {task for task, each in zip(tasks, probes) if each.status is Status.SERVING}
        return {each: task for each, task in suspects.items() if task in serving}

    def _call(self, tasks: Collection[str]) -> None:
        """A new session asks each task that it sees for its status, over the connections that steps use."""
        graph = tf.Graph()
        with graph.as_default(), tf.device(self._topology.task):
            nothing = tf.no_op()
        config = side_config([str(self._topology.task), *tasks])
        with contextlib.closing(compat.OwnSession(self._master, graph, config)) as session:
            session.run(nothing)


def _is_still(before: Traffic | None, after: Traffic | None) -> bool:
    """Whether it is open, has received nothing, and is not working off a backlog on a slow link."""
    if before is None or after is None or after.received != before.received:
        return False
    return not (after.queued and after.acknowledged != before.acknowledged)
