"""Which tasks a session needs, and which of them hold the run."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..runtime.compat import tf
from ..runtime.graphs import job_of, task_of
from ..runtime.model import Model
from .identity import Topology

_REACHES_ANY_TASK = r"Collective|RemoteCall|Nccl|TPU"
_WORKER_JOBS = ("chief", "master", "worker")


@dataclasses.dataclass(frozen=True)
class Placement:
    hosts: tuple[str, ...]
    """The parameter servers, which hold the markers. The first also holds the workers' slots."""
    stateful: frozenset[str]
    """The hosts whose loss loses state."""
    peers: tuple[str, ...]
    """The tasks with a known address that must be up before a session can open."""
    filters: tuple[str, ...]
    """The device filters of its sessions. Empty means all tasks."""

    def is_hosted(self, task: str) -> bool:
        return any(_covers(task, host) for host in self.hosts) if task else self.hosts == ("",)


def _covers(pattern: str, task: str) -> bool:
    wanted, actual = tf.DeviceSpec.from_string(pattern), tf.DeviceSpec.from_string(task)
    return wanted.job in (None, actual.job) and wanted.task in (None, actual.task)


def place(model: Model, topology: Topology, config: Any) -> Placement:
    holders = {variable.task for variable in model.state}
    own_filters = tuple(config.device_filters)

    def visible(task: str, filters: tuple[str, ...]) -> bool:
        return not filters or any(_covers(each, task) for each in filters)

    jobs = {job_of(task) for task in holders} - {""}
    server_jobs = jobs - {*_WORKER_JOBS, job_of(topology.task or "")}
    hosts = [
        task for job in sorted(server_jobs) for task in topology.tasks_of(job) if visible(task, own_filters)
    ]
    if not hosts:
        hosts = sorted(task for task in holders if job_of(task) in (server_jobs or jobs)) or [""]
    holders |= {task_of(table.device) for table in model.tables}
    stateful = frozenset(
        host for host in hosts if any(task == host or (task and _covers(task, host)) for task in holders)
    )
    filters = own_filters or _default_filters(model, topology, hosts)
    peers = tuple(task for task in topology.addresses if visible(task, filters))
    return Placement(tuple(hosts), stateful or frozenset(hosts), peers, filters)


def _default_filters(model: Model, topology: Topology, hosts: list[str]) -> tuple[str, ...]:
    """Hides the tasks that the graph does not name, so that no session waits for them.

    A device that names a job but no task keeps that whole job visible, and so lands where it would have.
    """
    named = {task_of(device) for device in model.devices} - {""}
    unplaced_state = any(not variable.task for variable in model.state)
    if (
        topology.task is None
        or unplaced_state
        or any(not job_of(task) for task in named)
        or model.ops_matching(_REACHES_ANY_TASK)
    ):
        return ()
    return tuple(sorted({topology.task, *hosts, *named} - {""}))
