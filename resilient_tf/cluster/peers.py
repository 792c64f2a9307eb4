"""Whether the tasks that a session needs are there."""

from __future__ import annotations

import functools
from typing import Iterable, Mapping

from ..calls import Call, in_parallel
from . import sockets
from .identity import Topology, address_of
from .probe import Probe, Status, probe, split_address

MASTER = "the master"
_SHORTEST_PROBE_SECS = 0.7
_LONGEST_PROBE_SECS = 15.0
# More than gRPC's own pings amount to.
_MIN_FLOW_BYTES = 200


class Peers:
    """Probes tasks, with a patience that stretches to fit the link."""

    def __init__(self, topology: Topology, needed: Iterable[str], master: str) -> None:
        self._addresses = dict(topology.addresses)
        self.needed = [task for task in needed if task != topology.task]
        self._own_port = None
        master_address = address_of(master)
        self._listed_address = topology.addresses.get(topology.task or "")
        self._was_reached = False
        if master_address is not None:
            # This task's own address need not be reachable from inside, but its master is.
            self._addresses[topology.task or MASTER] = master_address
            if master_address not in map(self._addresses.get, self.needed):
                self.needed.append(topology.task or MASTER)
            if topology.task is not None:
                self._own_port = split_address(master_address)[1]
        self._latency = 0.0
        self._patient: set[str] = set()
        self._endpoints: dict[str, set[sockets.Endpoint]] = {task: set() for task in self.needed}
        self._moved: dict[sockets.TcpConnection, int] = {}
        self.flow_bytes = 0
        """The most that one of our connections moved between the last two looks, or 0 for next to nothing."""

    def probe(self, tasks: Iterable[str] | None = None) -> dict[str, Probe]:
        """Probes the given tasks, or the needed ones. Those with no known address are left out."""
        asked = [task for task in (self.needed if tasks is None else tasks) if task in self._addresses]
        timeout = min(max(_SHORTEST_PROBE_SECS, 4 * self._latency), _LONGEST_PROBE_SECS)
        probes = dict(
            zip(asked, in_parallel([functools.partial(self._probe, task, timeout) for task in asked]))
        )
        if all(result.status is not Status.SILENT for result in probes.values()):
            slowest = max((result.seconds for result in probes.values()), default=0.0)
            self._latency = max(slowest, self._latency / 2)
        return probes

    def away(self, probes: Mapping[str, Probe]) -> dict[str, Probe]:
        """The tasks that failed their probe, less the silent ones whose data still arrives."""
        flowing = self._flowing()
        if any(result.status is Status.SILENT for result in probes.values()):
            sockets.keep_open(lambda each: each.local_port == self._own_port)
        return {
            task: result
            for task, result in probes.items()
            if result.status is Status.DOWN or (result.status is Status.SILENT and task not in flowing)
        }

    def describe(self, probes: Mapping[str, Probe]) -> str:
        return " and ".join(
            f"{task} ({self._addresses[task]}), which {result.status.value}"
            for task, result in probes.items()
        )

    def cut(self, tasks: Iterable[str] | None = None) -> None:
        """Ends our connections to the tasks, and all that others opened to our server."""
        chosen = self.needed if tasks is None else tasks
        remote = {endpoint for task in chosen for endpoint in self._endpoints.get(task, ())}
        sockets.cut(lambda each: each.remote in remote or each.local_port == self._own_port)

    def is_replaced(self) -> bool:
        """Whether this task's address, which led to its server at an earlier call, now leads to another."""
        if self._listed_address is None or self._own_port is None:
            return False
        # Not the master's address, which on TensorFlow 2 is that same name.
        addresses = self._listed_address, f"localhost:{self._own_port}"
        found = [probe(each, _SHORTEST_PROBE_SECS).incarnation for each in addresses]
        self._was_reached |= all(found) and found[0] == found[1]
        return self._was_reached and all(found) and found[0] != found[1]

    def has_moved(self, task: str) -> bool:
        """Whether it has had another address, where its earlier process may still run."""
        known = self._endpoints.get(task)
        return bool(known and known - sockets.endpoints(*split_address(self._addresses[task])))

    def _probe(self, task: str, timeout: float) -> Probe:
        result = probe(self._addresses[task], timeout)
        if result.present and task in self._endpoints:
            # Old addresses stay, since a stuck connection leads to where the task used to be.
            self._endpoints[task] |= sockets.endpoints(*split_address(self._addresses[task]))
        if result.status is Status.SILENT and task not in self._patient:
            self._patient.add(task)
            Call(lambda: self._probe_patiently(task, timeout)).start()
        return result

    def _probe_patiently(self, task: str, usual_timeout: float) -> None:
        """Short probes notice a healed link soonest. This one notices a link that is merely slow."""
        try:
            if probe(self._addresses[task], _LONGEST_PROBE_SECS).present:
                # The first may have waited out a silence, so the second tells the link's speed.
                result = probe(self._addresses[task], _LONGEST_PROBE_SECS)
                if result.present and result.seconds > usual_timeout / 2:
                    self._latency = max(self._latency, result.seconds)
        finally:
            self._patient.discard(task)

    def _flowing(self) -> set[str]:
        """The tasks with which data has moved since the last look."""
        before, self._moved = self._moved, sockets.bytes_moved()
        moved = {each: total - before.get(each, total) for each, total in self._moved.items()}
        moving = [each for each, count in moved.items() if count >= _MIN_FLOW_BYTES]
        remote = {each.remote for each in moving}
        flowing = {task for task, known in self._endpoints.items() if known & remote}
        ours = {endpoint for known in self._endpoints.values() for endpoint in known}
        self.flow_bytes = max(
            (moved[each] for each in moving if each.remote in ours or each.local_port == self._own_port),
            default=0,
        )
        return flowing
