"""One side's job on one cluster."""

from __future__ import annotations

import dataclasses
import math
import time
from typing import Any, Callable

import resilient_tf as rtf
from resilient_tf.testing import Cluster, ClusterError, Result

from .job import OURS, TUNED, Job, call

PATIENCE_SECS = 12.0
_START_SECS = 300.0
_TUNED_GRPC = (
    "grpc.keepalive_time_ms=600000,grpc.keepalive_timeout_ms=5000,grpc.max_reconnect_backoff_ms=500,"
    "grpc.initial_reconnect_backoff_ms=200,grpc.min_reconnect_backoff_ms=1000"
)


class Trial(Cluster):
    """Ours gets private disks, and stock a shared one. Tuned stock is restarted whenever it crashes."""

    def __init__(
        self, side: str, job: Job, ps: int = 2, workers: int = 2, shared_disk: bool = False, **more: Any
    ) -> None:
        env = {"TF_GRPC_DEFAULT_OPTIONS": _TUNED_GRPC} if side == TUNED else {}
        if job.installed and side == OURS:
            more["setup"] = rtf.install
        super().__init__(ps, workers, private_disks=side == OURS and not shared_disk, env=env, **more)
        self.workers = [task for task in self.tasks if task.startswith("worker")]
        self.job = dataclasses.replace(
            job, side=side, directory=f"{self.local}/run", stop_file=str(self.shared / "stop")
        )

    def __enter__(self) -> Trial:
        return self

    def launch(self, function: str = "training:train", **more: Any) -> None:
        self.start(call, (function, self.job), **more)

    def warm_up(self, seconds: float) -> None:
        self.launch()
        for task in self.workers:
            self.wait_for_step(1, task, timeout=_START_SECS)
        self.watch(seconds)

    def watch(self, seconds: float, until: Callable[[Result], Any] | None = None) -> Result:
        """Lets the job run, and plays the restart loop. A crash of ours ends the benchmark."""
        deadline = time.monotonic() + seconds
        # A result takes time in proportion to the run, and takes it from the proxies in this process.
        while time.monotonic() < deadline and not (until and until(self.result())):
            time.sleep(min(0.1, max(0.0, deadline - time.monotonic())))
            self._director.poll()
            for last in (last for machine in self._machines.all for last in machine.processes[-1:]):
                if last.crashed and self.job.side == OURS:
                    raise ClusterError(f"{last.name} exited with status {last.status}:\n{last.log[-4000:]}")
                if last.crashed and self.job.side == TUNED:
                    self.restart(last.name)
        return self.result()

    def recovery(self, patience: float = PATIENCE_SECS) -> dict[str, float]:
        """The cost of the last fault. A job that is not back within `patience` of its end takes infinity."""

        def settled(result: Result) -> bool:
            dead = self.job.side != TUNED and any(result[task].status for task in self.workers)
            return dead or result.faults[-1].seconds_to_recover is not None

        self.watch(_START_SECS, lambda result: all(fault.ended for fault in result.faults))
        return cost_of_last_fault(self.watch(patience, settled))


def cost_of_last_fault(result: Result) -> dict[str, float]:
    fault = result.faults[-1]
    before = [step for step in result.steps if step.ended <= result.faults[0].started]
    # With no step after the fault, nobody can tell how far it went back.
    lost = result.steps_lost if result.steps[-1].started >= fault.started else math.nan
    kept = before[-1].after - lost
    return {
        "steps lost": lost,
        "work lost": math.nan
        if math.isnan(lost)
        else before[-1].ended - next((step.ended for step in before if step.after >= kept), before[-1].ended),
        "time to recover": math.inf if fault.seconds_to_recover is None else fault.seconds_to_recover,
    }
