"""The faults that the drill rehearses."""

from __future__ import annotations

import dataclasses
import time
from typing import Callable

from ...testing import Cluster

_SETTLE_SECS = 0.2


def workers(cluster: Cluster) -> list[str]:
    return [task for task in cluster.tasks if task.startswith("worker:")]


def _terminate_workers(cluster: Cluster) -> None:
    # The workers are held at the fault's step. The waits let each get there, and then notice its signal.
    time.sleep(_SETTLE_SECS)
    for task in workers(cluster):
        cluster.terminate(task)
    time.sleep(_SETTLE_SECS)


def _replace(fault: Callable[[Cluster, str], None], task: str) -> Callable[[Cluster], None]:
    def strike(cluster: Cluster) -> None:
        fault(cluster, task)
        cluster.replace(task)

    return strike


@dataclasses.dataclass(frozen=True)
class Scenario:
    title: str
    strike: Callable[[Cluster], None]
    """Runs while the workers are held at the fault's step."""
    restarts_everything: bool = False
    private_disks: bool = False
    separate_hosts: bool = False
    barriers: bool = False
    may_lose_steps: bool = False
    loses_worker: bool = False
    """The built-in job then trains one epoch to its end, and must miss nothing."""

    def follow_through(self, cluster: Cluster, patience: float) -> None:
        if self.restarts_everything:
            for task in workers(cluster):
                cluster.wait_for_exit(task, timeout=patience)
            for task in cluster.tasks:
                cluster.restart(task)


SCENARIOS = {
    "reset": Scenario("Connections to a PS reset for 1 s", lambda cluster: cluster.reset("ps:0", 1.0)),
    "killed-chief": Scenario("Chief killed and restarted", lambda cluster: cluster.kill("worker:0", 0.5)),
    "unshared-directory": Scenario(
        "Job restarted with no shared disk", _terminate_workers, restarts_everything=True, private_disks=True
    ),
    "killed-ps": Scenario(
        "PS killed and restarted", lambda cluster: cluster.kill("ps:0", 0.5), may_lose_steps=True
    ),
    "silent-link": Scenario(
        "Link silent for 5 s, its connections lost",
        lambda cluster: cluster.silence("ps:0", 5.0, stay_dead=True),
    ),
    "sigterm": Scenario("Job ended by SIGTERM and restarted", _terminate_workers, restarts_everything=True),
    "barrier-hang": Scenario(
        "Worker restarted behind a barrier",
        lambda cluster: cluster.kill(workers(cluster)[-1], 0.5),
        barriers=True,
    ),
    "lost-worker": Scenario(
        "Worker killed, never to return",
        lambda cluster: cluster.kill(workers(cluster)[-1]),
        loses_worker=True,
    ),
    "frozen-ps": Scenario(
        "PS frozen for 5 s", lambda cluster: cluster.freeze("ps:0", 5.0), separate_hosts=True
    ),
    "unplugged-ps": Scenario(
        "PS unplugged for 5 s", lambda cluster: cluster.unplug("ps:0", 5.0), separate_hosts=True
    ),
    "partition": Scenario(
        "Worker cut off from a PS for 5 s",
        lambda cluster: cluster.partition(workers(cluster)[-1], "ps:0", 5.0),
        separate_hosts=True,
    ),
    "replaced-ps": Scenario(
        "PS unplugged, and replaced elsewhere",
        _replace(Cluster.unplug, "ps:0"),
        separate_hosts=True,
        may_lose_steps=True,
    ),
    "replaced-chief": Scenario(
        "Chief frozen, and replaced elsewhere", _replace(Cluster.freeze, "worker:0"), separate_hosts=True
    ),
}
