"""Plays one episode on a cluster."""

from __future__ import annotations

import dataclasses
import shutil
import signal
import time
from pathlib import Path

from resilient_tf import install
from resilient_tf.testing import Cluster, Result

from ..job import STOCK, Job, call
from . import checks, store
from .checks import require
from .schedule import Blow, Episode

_PATIENCE_SECS = 40.0
_CHIEF = "worker:0"
_WORKERS = (_CHIEF, "worker:1")
# Long enough for heartbeats to be late, and for TCP to back off.
_HOST_FAULT_STRETCH = 8
_SPOOLS = "tmp/spool"


class Player:
    def __init__(self, episode: Episode, cluster: Cluster, resources: checks.Resources) -> None:
        self._setup = install if episode.needs_installed_servers else None
        self._episode, self._cluster, self._resources = episode, cluster, resources
        self._outage, self._bug, self._stop = (cluster.shared / name for name in ("outage", "bug", "stop"))
        self._record = cluster.disk(_CHIEF) / store.FOLDER / "run"
        self._job = Job(
            "tables",
            mib=0.125,
            variables=4,
            wrapper=episode.wrapper,
            coupling=episode.coupling,
            save_secs=1,
            directory=store.URL,
            stop_file=str(self._stop),
        )
        self._outage_ends = 0.0

    def begin(self) -> None:
        self._start(self._job)
        self._await_steps()
        # Deleting the spool takes the working copy along, and with it any file that has yet to be sent.
        for name in ("checkpoint", "graph.pbtxt"):
            self._cluster.wait_until((self._record / name).exists, timeout=_PATIENCE_SECS)

    def play(self, blows: list[Blow]) -> None:
        before = self._cluster.result()
        for blow in blows:
            time.sleep(blow.delay)
            self._strike(blow)
        self._cluster.wait_until(self._faults_are_over, timeout=_PATIENCE_SECS)
        after = self._await_steps()
        ps_killed = any(blow.kind in ("kill", "replace") and blow.task.startswith("ps") for blow in blows)
        checks.check_losses(before, after, ps_killed, self._floor(before))
        checks.check_records(before, after, len(blows))
        self._check_terminations(blows, before, after)
        self._resources.check(after, self._cluster.disk(_CHIEF) / "tmp")

    def end(self) -> None:
        self._stop.touch()
        last = self._cluster.wait(timeout=_PATIENCE_SECS)
        saved = checks.read_with_stock(self._record)
        if self._episode.wrapper != "supervisor":  # Which, like stock's, does not save at the end.
            require(saved >= last.step - 10, "The end is saved", f"step {saved} of {last.step} is")
        for task in set(self._cluster.tasks) - {_CHIEF}:
            found = list(self._cluster.disk(task).rglob("*.index"))
            require(not found, "Only the chief needs the directory", f"{task} has {found}")
        self._stop.unlink()
        self._cluster.stop()
        if self._episode.wrapper != "slim":  # Stock slim does not run on recent TensorFlows.
            checks.check_graph(self._record, self._stock_directory())
        self._check_unreadable_directory()

    def _start(self, job: Job) -> None:
        args = ("soak.program:train", job, str(self._outage), str(self._bug))
        env = {"RESILIENT_TF_SPOOL_DIR": f"{self._cluster.local}/{_SPOOLS}"}
        self._cluster.start(call, args, env=env, setup=None if job.side == STOCK else self._setup)

    def _strike(self, blow: Blow) -> None:
        cluster, task, seconds = self._cluster, blow.task, blow.seconds
        if blow.kind == "reset":
            cluster.reset(task, seconds)
        elif blow.kind in ("silence", "forget"):
            cluster.silence(task, seconds, stay_dead=blow.kind == "forget")
        elif blow.kind == "throttle":
            cluster.throttle(task, 50_000, seconds)
        elif blow.kind in ("freeze", "unplug"):
            getattr(cluster, blow.kind)(task, _HOST_FAULT_STRETCH * seconds)
        elif blow.kind == "partition":
            cluster.partition(task, "ps:1" if task == "ps:0" else "ps:0", _HOST_FAULT_STRETCH * seconds)
        elif blow.kind == "replace":
            cluster.unplug(task)  # As in a loss of power, nobody hears of the death.
            cluster.kill(task)
            cluster.replace(task)
        elif blow.kind == "kill":
            cluster.kill(task, restart_after=None if task == _CHIEF else seconds)
            if task == _CHIEF:
                checks.read_with_stock(self._record)
                cluster.restart(task)
        elif blow.kind == "terminate":
            cluster.terminate(task, restart_after=seconds)
        elif blow.kind == "store outage":
            self._outage.touch()
            self._outage_ends = time.time() + 2 * seconds
        elif blow.kind == "spool deleted":
            shutil.rmtree(cluster.disk(task) / _SPOOLS, ignore_errors=True)
        else:
            self._plant_bug(task)

    def _plant_bug(self, task: str) -> None:
        self._bug.touch()
        ended = self._cluster.wait_for_exit(task, timeout=_PATIENCE_SECS)
        self._bug.unlink()
        unchanged = (ended.error or "").startswith(
            "InvalidArgumentError"
        ) and "planted by the soak" in ended.log
        require(unchanged, "A bug stays a bug", f"a NaN check ended {task} with {ended.error}")
        self._cluster.restart(task)

    def _faults_are_over(self) -> bool:
        time.sleep(0.02)
        if self._outage.exists() and time.time() >= self._outage_ends:
            self._outage.unlink()
        return not self._outage.exists() and all(fault.ended for fault in self._cluster.result().faults)

    def _await_steps(self) -> Result:
        """Nothing waits for ever in silence: every worker makes steps that began after now."""
        since = time.time()

        def every_worker_steps() -> Result | None:
            time.sleep(0.02)
            result = self._cluster.result()
            recent = [step.task for step in result.steps if step.started >= since]
            for task in _WORKERS:
                require(result[task].status != 0, "The job goes on", f"{task} has exited with status 0")
            return result if all(recent.count(task) >= 3 for task in _WORKERS) else None

        return self._cluster.wait_until(every_worker_steps, timeout=_PATIENCE_SECS)

    def _floor(self, before: Result) -> int:
        """The lowest step of the last few seconds in which the chief trained."""
        seconds, lowest = 0.0, before.step
        own = [step for step in before.steps if step.task == _CHIEF]
        for earlier, later in zip(own[-2::-1], own[::-1]):
            seconds += min(later.ended - earlier.ended, 0.1)
            lowest = min(lowest, earlier.after)
            if seconds >= checks.MOST_WORK_LOST_SECS:
                return lowest
        return 0

    def _check_terminations(self, blows: list[Blow], before: Result, after: Result) -> None:
        for task in (blow.task for blow in blows if blow.kind == "terminate"):
            status = after[task].statuses[len(before[task].statuses) - 1]
            require(status == 128 + signal.SIGTERM, "SIGTERM exits 143", f"{task} exited with {status}")

    def _stock_directory(self) -> Path:
        directory = self._cluster.shared / "stock"
        job = dataclasses.replace(self._job, side=STOCK, directory=str(directory), waits_for_chief=False)
        self._start(job)
        self._cluster.wait_until((directory / "graph.pbtxt").exists, timeout=_PATIENCE_SECS)
        self._cluster.stop()
        return directory

    def _check_unreadable_directory(self) -> None:
        shutil.rmtree(self._cluster.disk(_CHIEF) / "tmp")
        (self._cluster.disk(_CHIEF) / "tmp").mkdir()
        for data in self._record.glob("*.data-*"):
            data.write_bytes(bytes(byte ^ 0xFF for byte in data.read_bytes()))
        self._start(self._job)
        deadline = time.monotonic() + _PATIENCE_SECS
        while not (self._cluster.step or self._cluster.result()[_CHIEF].error or time.monotonic() > deadline):
            time.sleep(0.02)
        error = self._cluster.result()[_CHIEF].error or ""
        guarantee = '"Cannot read" never means "start from scratch"'
        require(error.startswith("CheckpointCorruptError"), guarantee, error or "the chief raised nothing")
