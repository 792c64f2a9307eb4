"""Which task this process is, and where the others listen."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any, Mapping

from ..log import logger
from ..runtime import compat
from ..runtime.compat import tf
from ..runtime.graphs import job_of

_NOT_TRAINING = ("ps", "evaluator")


@dataclasses.dataclass(frozen=True)
class Topology:
    addresses: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """`host:port` for each task name, such as `/job:ps/task:0`. Empty if the cluster is unknown."""
    task: str | None = None
    """This process, if known."""

    def tasks_of(self, job: str) -> list[str]:
        return [task for task in self.addresses if job_of(task) == job]

    @property
    def workers(self) -> list[str]:
        """The tasks that train, the chief among them."""
        return [task for task in self.addresses if job_of(task) not in _NOT_TRAINING]

    def describe(self, task: str) -> str:
        return f"{task} ({self.addresses[task]})" if task in self.addresses else task or "the master"


def task_name(job: str, index: int) -> str:
    return f"/job:{job}/task:{index}"


def address_of(master: str) -> str | None:
    scheme, separator, address = master.partition("://")
    return address if separator and scheme.startswith("grpc") else None


def topology_from(description: Any, source: str = "Options.cluster") -> Topology:
    """Reads a `ClusterSpec`, a dict of jobs, or a dict shaped like `TF_CONFIG`."""
    if isinstance(description, (tf.train.ClusterSpec, tf.train.ClusterDef)):
        description = tf.train.ClusterSpec(description).as_dict()
    if not isinstance(description, Mapping):
        raise ValueError(f"{source} is a {type(description).__name__}. Give a mapping of jobs to addresses.")
    if "cluster" not in description:
        return Topology(_addresses(description, source))
    addresses = topology_from(description["cluster"], f'{source}["cluster"]').addresses
    return Topology(addresses, _own_task(description.get("task"), addresses, f'{source}["task"]'))


def _addresses(jobs: Mapping[str, Any], source: str) -> dict[str, str]:
    addresses = {}
    for job, tasks in sorted(jobs.items()):
        listed = dict(enumerate(tasks)) if isinstance(tasks, (list, tuple)) else tasks
        if not isinstance(listed, Mapping) or not all(
            str(index).isdigit() and isinstance(address, str) and address.rpartition(":")[2].isdigit()
            for index, address in listed.items()
        ):
            raise ValueError(f'{source}["{job}"] is {tasks!r}. Give a list of "host:port" addresses.')
        for index in sorted(listed, key=int):
            addresses[task_name(job, int(index))] = listed[index]
    return addresses


def _own_task(task: Any, addresses: Mapping[str, str], source: str) -> str | None:
    if not task:
        return None
    if not isinstance(task, Mapping) or not isinstance(task.get("type"), str):
        raise ValueError(f'{source} is {task!r}. Give {{"type": JOB, "index": NUMBER}}.')
    if not str(task.get("index", 0)).isdigit():
        raise ValueError(f'{source}["index"] is {task["index"]!r}. Give a number from 0.')
    name = task_name(task["type"], int(task.get("index", 0)))
    if name in addresses:
        return name
    if task["type"] == "evaluator" or not addresses:
        return None
    raise ValueError(
        f"{source} names {name}, which is not in the cluster. Use one of: {', '.join(addresses)}."
    )


def from_tf_config() -> Topology:
    """Raises `ValueError`, naming the field, if `TF_CONFIG` is malformed."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}")
    except ValueError as error:
        raise ValueError(f"TF_CONFIG is not JSON ({error}). Correct it or unset it.") from error
    if not isinstance(config, dict):
        raise ValueError('TF_CONFIG is not a JSON object. Give {"cluster": {...}, "task": {...}}.')
    return topology_from(config, "TF_CONFIG") if "cluster" in config else Topology()


def from_server(server: Any) -> Topology:
    definition = server.server_def
    task = task_name(definition.job_name, definition.task_index)
    addresses = dict(topology_from(definition.cluster, "The server's cluster").addresses)
    if addresses[task].endswith(":0"):
        addresses[task] = address_of(tf.compat.as_str(server.target)) or addresses[task]
    return Topology(addresses, task)


def discover(master: str, cluster: Any = None) -> Topology:
    """From `Options.cluster`, else the live `Server` that `master` names, else `TF_CONFIG`."""
    given = Topology() if cluster is None else topology_from(cluster)
    if given.task:
        return given
    try:
        configured = from_tf_config()
    except ValueError as error:
        # Stock sessions never read it, so it must not stop a job that they would run.
        logger.warning("%s It is ignored.", error)
        configured = Topology()
    for server in compat.live_servers():
        if tf.compat.as_str(server.target) == master:
            served = from_server(server)
            if configured.task not in (None, served.task):
                _warn_of_contradiction(configured, master, served.task)
            return Topology(given.addresses or served.addresses, served.task)
    known = given if given.addresses else configured
    named = _task_at(known, address_of(master) or "")
    if known.task is not None and named != known.task:
        _warn_of_contradiction(known, master, named)
        return Topology(known.addresses if named else {})
    return Topology(known.addresses, named if named in known.workers else None)


def _task_at(topology: Topology, address: str) -> str | None:
    exact = [task for task, listed in topology.addresses.items() if listed == address]
    if exact or topology.task is None:
        return exact[0] if exact else None
    # A task reaches its own server by a name of its own, such as localhost.
    host, _, port = address.rpartition(":")
    same_port = topology.addresses[topology.task].endswith(f":{port}")
    return topology.task if same_port or host in ("localhost", "127.0.0.1") else None


def _warn_of_contradiction(configured: Topology, master: str, actual: str | None) -> None:
    logger.warning(
        'TF_CONFIG["task"] says that this is %s, but master=%r is %s. Going by master.',
        configured.task,
        master,
        actual or 'not in TF_CONFIG["cluster"]',
    )
