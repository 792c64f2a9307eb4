"""One fault, struck once at one job, and what came of it."""

from __future__ import annotations

import dataclasses
import os
import time
from pathlib import Path
from typing import Any, Sequence

from ...frontends.install import install
from ...testing import Cluster, ClusterError, Result, Script, Task, at_step
from .confinement import Confinement
from .scenarios import Scenario, workers

RECOVERED = "recovered"

_START_SECS = 120.0
_NOT_FOR_A_DRILL = {
    f"RESILIENT_TF_{name}": None for name in ("ROOT", "SPOOL_DIR", "PROMETHEUS_PORT", "PS_EXIT")
}


@dataclasses.dataclass(frozen=True)
class Plan:
    ps: int
    workers: int
    step: int
    patience: float
    script: str | None = None
    script_args: Sequence[str] = ()
    flags: bool = False


@dataclasses.dataclass(frozen=True)
class Outcome:
    outcome: str
    """`recovered`, `died`, `stalled`, `incomplete` if the epoch ended with batches missing, or `not_struck`
    if the job never reached the fault's step."""
    steps_lost: int | None
    """None if no step was seen after the fault, so that there is nothing to count from."""
    seconds_to_recover: float | None = None
    detail: str = ""
    run: str | None = None
    """The checkpoint directory."""
    logs: str = dataclasses.field(default="", repr=False)
    batches_repeated: int | None = None
    """Counted on the servers for the drill's own job. For a script, the most that its tasks told of."""
    batches_skipped: int | None = None


def _train(task: Task, function: str, *args: Any) -> Any:
    from . import job  # Here, so that only the tasks import TensorFlow.

    return getattr(job, function)(task, *args)


class Rehearsal:
    def __init__(self, plan: Plan, scenario: Scenario, protected: bool, directory: Path) -> None:
        self._plan, self._scenario, self._protected = plan, scenario, protected
        self._directory = directory.resolve()
        self._stop_file = self._directory / "stop"

    def run(self) -> Outcome:
        plan = self._plan
        with Cluster(
            plan.ps,
            plan.workers,
            private_disks=self._scenario.private_disks,
            env={"TF_CPP_MIN_LOG_LEVEL": "2", **_NOT_FOR_A_DRILL},
            directory=self._directory,
            separate_hosts=self._scenario.separate_hosts,
        ) as cluster:
            self._start(cluster)
            try:
                self._follow(cluster)
                outcome = self._recovered(cluster.result())
            except ClusterError as error:
                outcome = dataclasses.replace(self._failed(cluster.result()), logs=str(error))
        return dataclasses.replace(outcome, run=self._find_run())

    def _find_run(self) -> str | None:
        for folder, subfolders, files in os.walk(self._directory):
            if "checkpoint" in files:
                return folder
            # The shared directory first, and temporary ones, which may hold copies, last.
            subfolders.sort(key=lambda name: (name != "shared", name == "tmp", name))
        return None

    def _start(self, cluster: Cluster) -> None:
        plan = self._plan
        disk = cluster.local if self._scenario.private_disks else str(cluster.shared)
        run = os.path.join(disk, "run")
        faults = [at_step(plan.step).call(self._scenario.strike)]
        if plan.script is None and self._scenario.loses_worker:
            cluster.start(_train, ("train_one_epoch", self._protected, run, 3 * plan.step), faults=faults)
        elif plan.script is None:
            args = ("train", self._protected, run, str(self._stop_file), self._scenario.barriers)
            # Servers follow a task to a new host only under protection.
            setup = install if self._protected and self._scenario.separate_hosts else None
            cluster.start(_train, args, faults=faults, setup=setup)
        else:
            script_args = [arg.replace("{train_dir}", run) for arg in plan.script_args]
            cluster.start(
                Script(plan.script, script_args, protected=self._protected, flags=plan.flags),
                faults=faults,
                setup=Confinement(str(self._directory), disk, os.getcwd(), self._protected),
            )

    def _follow(self, cluster: Cluster) -> None:
        def until(condition: Any, timeout: float) -> None:
            def met_or_over() -> bool:
                time.sleep(0.05)
                result = cluster.result()
                return bool(condition(result)) or all(result[task].status == 0 for task in workers(cluster))

            cluster.wait_until(met_or_over, timeout=timeout)

        patience = self._plan.patience
        until(lambda result: result.faults, _START_SECS + patience)
        if not cluster.result().faults:
            cluster.wait()
        if self._scenario.loses_worker:
            return self._follow_survivors(cluster)
        self._scenario.follow_through(cluster, patience)
        until(lambda result: all(fault.ended for fault in result.faults), _START_SECS)
        until(lambda result: _seconds_to_recover(result) is not None, patience)
        if self._protected:
            self._finish(cluster)

    def _follow_survivors(self, cluster: Cluster) -> None:
        survivors = workers(cluster)[:-1]
        if self._plan.script is None:
            for task in survivors:
                cluster.wait_for_exit(task, timeout=_START_SECS + self._plan.patience)
        cluster.wait_until(
            lambda: _seconds_to_recover(cluster.result()) is not None, timeout=self._plan.patience
        )
        if self._protected and self._plan.script is not None:
            self._finish(cluster)

    def _finish(self, cluster: Cluster) -> None:
        """Ends the run in order, so that its log is whole."""
        if self._plan.script is None:
            self._stop_file.touch()
            cluster.wait(timeout=2 * self._plan.patience)
            return
        for task in reversed(workers(cluster)):
            try:
                cluster.terminate(task)
            except ClusterError:
                continue  # The script has come to its end.
            cluster.wait_for_exit(task, timeout=self._plan.patience)

    def _recovered(self, result: Result) -> Outcome:
        seconds = _seconds_to_recover(result)
        if seconds is None:
            return Outcome("stalled", None, detail="it ended with no step after the fault")
        counted = [each for each in result.values.values() if each is not None]
        repeated, skipped = (
            map(sum, zip(*counted)) if counted else (result.batches_repeated, result.batches_skipped)
        )
        if self._scenario.loses_worker and not counted:
            repeated = skipped = None  # Nobody is left to tell of that worker's input.
        is_incomplete = self._scenario.loses_worker and skipped
        return Outcome(
            "incomplete" if is_incomplete else RECOVERED,
            result.steps_lost,
            round(seconds, 3),
            f"{skipped} batches were never trained on" if is_incomplete else "",
            batches_repeated=repeated,
            batches_skipped=skipped,
        )

    def _failed(self, result: Result) -> Outcome:
        stepped = (
            bool(result.faults and result.steps) and result.steps[-1].started > result.faults[-1].started
        )
        steps_lost = result.steps_lost if stepped else None
        struck = {fault.task for fault in result.faults if fault.ended is None}
        for task in result.tasks.values():
            if task.status and task.name not in struck:
                return Outcome(
                    "died", steps_lost, detail=f"{task.name}: {task.error or f'status {task.status}'}"
                )
        if not result.faults:
            return Outcome(
                "not_struck", None, detail=f"it got to step {result.step}, not to {self._plan.step}"
            )
        if _seconds_to_recover(result) is not None:
            return Outcome("stalled", steps_lost, detail="it recovered, but did not end when asked to")
        return Outcome("stalled", steps_lost, detail=f"not back after {self._plan.patience:g} s")


def _seconds_to_recover(result: Result) -> float | None:
    fault = max(result.faults, key=lambda fault: fault.ended or 0.0)
    if fault.ended is not None or fault.kind != "kill":
        return fault.seconds_to_recover
    # Its task has not returned, so it is the others that have to step.
    back = {
        step.task: step.ended - fault.started for step in result.steps[::-1] if step.started > fault.started
    }
    others = [
        each for name, each in result.tasks.items() if name.startswith("worker:") and name != fault.task
    ]
    is_back = all(each.name in back or each.status == 0 for each in others)
    return max(back.values(), default=None) if is_back else None
