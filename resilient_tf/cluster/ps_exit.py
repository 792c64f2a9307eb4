"""Lets a parameter server end with its job."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from concurrent import futures
from typing import Any

from .. import environment, log
from ..calls import Call, ConnectionLost
from ..runtime.compat import tf
from ..runtime.connection import Connection, side_config
from ..runtime.graphs import job_of
from .identity import from_server
from .keepalive import keep_alive
from .marker_store import MarkerStore
from .markers import FINISHED, READY, Marker, View, members
from .moves import watch_for_moves
from .peers import Peers
from .placement import Placement
from .probe import Status

_POLL_SECS = 0.5
_LOOK_SECS = 5.0
_ANNOUNCE_SECS = 20.0
# A task opens no session while it closes one, which waits for tf.data's threads. Its tuner naps up to 60 s.
_CLOSING_SECS = 90.0
# How long a worker that never said goodbye must be away before it counts as gone. A silent one may only be
# frozen, but nothing that it trains is saved once the chief has exited.
_ABSENCE_SECS = {Status.DOWN: 10.0, Status.SILENT: 120.0}


def join_until_finished(server: Any) -> None:
    """Like `server.join()`, but returns once the chief's process has ended cleanly and the workers have left.

    It never returns because of a fault, nor between two sessions of one script.
    """
    if environment.disabled():
        server.join()
        return
    log.show_by_default()
    server.start()
    topology, master = from_server(server), tf.compat.as_str(server.target)
    assert topology.task is not None
    watch_for_moves(topology.addresses.values())
    keep_alive(server)
    first = topology.tasks_of(job_of(topology.task))[0]
    here, there = _Reader(master, topology.task, topology.task), _Reader(master, topology.task, first)
    peers = Peers(topology, (), master)
    last_seen: dict[str, float] = {}
    try:
        while True:
            time.sleep(_POLL_SECS)
            view = here.look()
            marker = None if view is None else view.markers[topology.task]
            if marker is None or not marker.chief_exited:
                last_seen.clear()
                continue
            # The first server holds the slots. Once it has gone, only the probes are left to go by.
            listed = there.look() if peers.probe([first])[first].present else None
            current = members(listed.slots if listed else {}, marker)
            now = time.monotonic()
            staying = {task for task, slot in current.items() if not slot.left}
            unheard = [task for task in topology.workers if task not in current and task != marker.chief]
            probes = peers.probe([*staying, *unheard])
            present = {task for task, each in probes.items() if each.present}
            for task in staying:
                if task in present or task not in last_seen:
                    last_seen[task] = now
            if not present and all(
                task in probes and now - last_seen[task] > _ABSENCE_SECS[probes[task].status]
                for task in staying
            ):
                log.logger.info("The job is over, so %s exits.", topology.task)
                return
    finally:
        here.close()
        there.close()


def announce_exit(
    master: str, placement: Placement, peers: Peers, ours: Marker, closed: threading.Event
) -> None:
    """For the chief, as its process ends cleanly. It does nothing if another session has begun since."""
    untold = [host for host in placement.hosts if host not in ("", ours.chief)]
    began = time.monotonic()
    deadline = began + _ANNOUNCE_SECS
    # Some versions of Python start no thread at exit.
    with contextlib.suppress(RuntimeError):
        while untold and time.monotonic() < deadline:
            statuses = {host: each.status for host, each in peers.probe(untold).items()}
            # Only a refusal shows that a server has gone. One that is silent may just be busy.
            untold = [host for host in untold if statuses.get(host) is not Status.DOWN]
            present = [host for host in untold if statuses.get(host) is not Status.SILENT]
            # A session waits for every task that it sees, and a server that has been told soon exits.
            filters = [*present, ours.chief] if ours.chief in placement.used else placement.side_filters
            is_closing = not closed.is_set() and time.monotonic() < began + _CLOSING_SECS
            if present and _tell(Connection(master, None, side_config(list(filters))), present, ours):
                untold = [host for host in untold if host not in present]
                continue
            time.sleep(_POLL_SECS)
            if present and is_closing:
                deadline = time.monotonic() + _ANNOUNCE_SECS
    if untold:
        log.logger.warning("The news that the job is over did not reach %s.", ", ".join(untold))


def _tell(connection: Connection, hosts: list[str], ours: Marker) -> bool:
    def tell() -> None:
        # One that has come back empty, or is half loaded, must not seem to hold a finished run.
        holders = [
            host
            for host, each in MarkerStore(hosts).look(connection, slots=False).markers.items()
            if each and (each.term, each.load) == (ours.term, ours.load) and each.state in (READY, FINISHED)
        ]
        if holders:
            last = dataclasses.replace(ours, state=FINISHED, chief_exited=True)
            MarkerStore(holders).write_marker(connection, last)

    try:
        Call(tell).start().result(_LOOK_SECS)
    except (futures.TimeoutError, tf.errors.OpError):
        return False
    finally:
        connection.abandon(ConnectionLost("The process is ending"))
    return True


class _Reader:
    """Reads one server's markers, and shrugs at faults."""

    def __init__(self, master: str, own_task: str, host: str) -> None:
        self._store = MarkerStore([host])
        self._open = lambda: Connection(master, None, side_config([own_task, host]))
        self._connection = self._open()

    def look(self) -> View | None:
        with contextlib.suppress(tf.errors.OpError, futures.TimeoutError):
            view: View = Call(lambda: self._store.look(self._connection)).start().result(_LOOK_SECS)
            return view
        self.close()
        self._connection = self._open()
        return None

    def close(self) -> None:
        self._connection.abandon(ConnectionLost("Done reading"))
        self._connection.closed.wait(1.0)
