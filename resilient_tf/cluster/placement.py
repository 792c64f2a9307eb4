"""Which tasks a session needs, and which of them hold the run."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Iterable

from ..runtime.compat import tf
from ..runtime.graphs import job_of, task_of
from ..runtime.model import Model
from .identity import Topology

_REACHES_ANY_TASK = r"Collective|RemoteCall|Nccl|TPU"
WORKER_JOBS = ("chief", "master", "worker")


@dataclasses.dataclass(frozen=True)
class Placement:
    hosts: tuple[str, ...]
    """The parameter servers, which hold the markers. The first also holds the workers' slots."""
    stateful: frozenset[str]
    """The hosts whose loss loses state."""
    used: tuple[str, ...]
    """The tasks that a step may need."""
    visible: tuple[str, ...]
    """The tasks that must be up before a session can open."""
    filters: tuple[str, ...]
    """The device filters of the user's session. Empty means all tasks."""
    side_filters: tuple[str, ...]
    """Those of the sessions on our own graphs."""

    def is_hosted(self, task: str) -> bool:
        return (self.task_for(task) or task) in self.hosts

    def task_for(self, device: str) -> str | None:
        """Where an op with this device runs, if the cluster is known."""
        return _first_covered(task_of(device), self.visible)


@functools.lru_cache(maxsize=4096)
def _covers(pattern: str, task: str) -> bool:
    wanted, actual = tf.DeviceSpec.from_string(pattern), tf.DeviceSpec.from_string(task)
    return wanted.job in (None, actual.job) and wanted.task in (None, actual.task)


def _first_covered(pattern: str, tasks: Iterable[str]) -> str | None:
    """TensorFlow gives an op whose device leaves the task open to the first task that fits."""
    return min((task for task in tasks if _covers(pattern, task)), default=None)


def place(model: Model, topology: Topology, config: Any, may_grow: bool = False) -> Placement:
    """A graph that may grow is taken to use every parameter server."""

    def seen_through(filters: Iterable[str]) -> list[str]:
        return [task for task in topology.addresses if not filters or any(_covers(f, task) for f in filters)]

    users_filters = tuple(config.device_filters)
    allowed = seen_through(users_filters)

    def resolve(device: str) -> str:
        return _first_covered(task_of(device), allowed) or task_of(device)

    holders = {resolve(device) for device in {variable.op.device for variable in model.state}}
    jobs = {job_of(task) for task in holders} - {""}
    server_jobs = jobs - {*WORKER_JOBS, job_of(topology.task or "")}
    hosts = [task for task in allowed if job_of(task) in server_jobs]
    hosts = (
        hosts or sorted(task for task in holders if job_of(task) in (server_jobs or jobs)) or [resolve("")]
    )
    holders |= {resolve(table.device) for table in (*model.tables, *model.custom_resources)}

    named = {device for device in model.devices if task_of(device)}
    later = set(allowed).difference(topology.workers, topology.tasks_of("evaluator")) if may_grow else ()
    used = tuple(sorted({topology.task or "", *later, *hosts, *holders, *map(resolve, named)} - {""}))
    is_certain = all(job_of(task_of(device)) for device in named) and not model.ops_matching(
        _REACHES_ANY_TASK
    )
    # Hiding the tasks that the graph does not use spares every session the wait for them.
    ours = used if topology.task is not None and is_certain else ()
    filters = users_filters or ours
    return Placement(
        tuple(hosts),
        frozenset(holders.intersection(hosts) or hosts),
        used,
        tuple(seen_through(filters)),
        filters,
        used if topology.task is not None else users_filters,
    )
