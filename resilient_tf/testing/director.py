"""Follows a run on its own thread: reads the tasks' journals, fires the schedule and ends timed faults."""

from __future__ import annotations

import dataclasses
import threading
import time
from typing import Any, Callable, Iterable

from .faults import Fault
from .launch import SHOW_STACKS
from .machines import Machines
from .results import ClusterError, Outage, Result, Step

_POLL_SECS = 0.005
_LOG_LINES = 120


@dataclasses.dataclass(frozen=True)
class _FollowUp:
    kind: str
    task: str
    is_due: Callable[[], bool]
    action: Callable[[], None]


class Director:
    def __init__(self, machines: Machines, fire: Callable[[Fault], Any]) -> None:
        self.lock = threading.RLock()
        self._machines = machines
        self._fire = fire
        self._failure: BaseException | None = None
        self.unfired: list[Fault] = []
        self.follow_ups: list[_FollowUp] = []
        self._steps: list[Step] = []
        self._outages: list[Outage] = []
        self._highest = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._direct, name="cluster-director", daemon=True)
        self._thread.start()

    @property
    def step(self) -> int:
        return self._steps[-1].after if self._steps else 0

    def begin_run(self) -> None:
        self._steps, self._outages, self._highest, self.unfired = [], [], 0, []
        for machine in self._machines.all:
            machine.processes = machine.processes[-1:] if machine.running else []
        self.schedule(())

    def schedule(self, faults: Iterable[Fault]) -> None:
        self.unfired = sorted([*self.unfired, *faults], key=lambda fault: fault.step)
        self._machines.gate.hold_at(self.unfired[0].step if self.unfired else None)

    def begin_outage(self, kind: str, task: str) -> None:
        self._outages.append(Outage(kind, task, self.step, time.time()))

    def end_outages(self, task: str, *kinds: str) -> None:
        self.cancel_follow_ups(task, *kinds)
        for number, outage in enumerate(self._outages):
            if outage.task == task and outage.kind in kinds and outage.ended is None:
                self._outages[number] = dataclasses.replace(outage, ended=time.time())

    def follow_up(self, kind: str, task: str, is_due: Callable[[], bool], action: Callable[[], None]) -> None:
        self.follow_ups.append(_FollowUp(kind, task, is_due, action))

    def cancel_follow_ups(self, task: str, *kinds: str) -> None:
        self.follow_ups = [each for each in self.follow_ups if each.task != task or each.kind not in kinds]

    def poll(self) -> None:
        with self.lock:
            steps = [step for machine in self._machines.all for step in machine.poll()]
            self._steps += sorted(steps, key=lambda step: step.ended)
            self._highest = max([self._highest, *(step.after for step in steps)])

    def result(self) -> Result:
        with self.lock:
            self.poll()
            tasks = {machine.name: machine.result() for machine in self._machines.all if machine.processes}
            steps, outages = list(self._steps), list(self._outages)
            batches = [
                each
                for machine in self._machines.all
                for process in machine.processes
                for each in process.batches
            ]
        return Result(tasks, steps, outages, batches)

    def wait_until(self, condition: Callable[[], Any], what: str, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while True:
            with self.lock:
                self.poll()
                if self._failure:
                    failure, self._failure = self._failure, None
                    raise self.error(f"A fault could not be fired: {failure!r}") from failure
                outcome = condition()
            if outcome:
                return outcome
            if time.monotonic() >= deadline:
                self._show_stacks()
                raise self.error(f"Waited {timeout:g} s for {what}. The last step was {self.step}.")
            time.sleep(_POLL_SECS)

    def error(self, headline: str) -> ClusterError:
        tasks = self.result().tasks.values()
        states = ["running" if task.status is None else f"exit status {task.status}" for task in tasks]
        # Before the logs, since a CI service may cut those short.
        parts = [headline, "; ".join(f"{task.name}: {state}" for task, state in zip(tasks, states))]
        for task, state in zip(tasks, states):
            lines = task.log.splitlines()
            skipped = [f"[{len(lines) - _LOG_LINES} earlier lines]"] if len(lines) > _LOG_LINES else []
            parts += [f"\n===== {task.name} ({state}) =====", *skipped, *lines[-_LOG_LINES:]]
        return ClusterError("\n".join(parts))

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _show_stacks(self) -> None:
        for machine in self._machines.workers:
            if machine.running:
                machine.processes[-1].send(SHOW_STACKS)
        time.sleep(0.2)

    def _direct(self) -> None:
        while not self._closing.wait(_POLL_SECS if self.unfired or self.follow_ups else 10 * _POLL_SECS):
            with self.lock:
                try:
                    self._advance()
                except Exception as error:
                    self._failure = error

    def _advance(self) -> None:
        self.poll()
        # Only the faults of one step fire together, so each later one finds the job running again.
        if self.unfired and self.unfired[0].step <= self._highest:
            due = [fault for fault in self.unfired if fault.step == self.unfired[0].step]
            self.unfired = self.unfired[len(due) :]
            try:
                for fault in due:
                    self._fire(fault)
            finally:
                self.schedule(())
        for follow_up in list(self.follow_ups):
            if follow_up in self.follow_ups and follow_up.is_due():
                self.follow_ups.remove(follow_up)
                follow_up.action()
