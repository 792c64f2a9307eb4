"""What happened in a run: each task's outcome, the steps, and what each fault cost."""

from __future__ import annotations

import bisect
import dataclasses
import math
from typing import Any, Mapping, NamedTuple, Sequence

from ..telemetry.faults import total


class ClusterError(AssertionError):
    """A task failed, a wait timed out or a fault never fired. The message ends with each task's log."""


class Step(NamedTuple):
    """One training step of one task. Times are in seconds since the epoch."""

    task: str
    started: float
    ended: float
    before: int | None
    """The global step before it, or None if the graph has none."""
    after: int
    """The global step after it, or else the process's own count."""


@dataclasses.dataclass(frozen=True)
class TaskResult:
    """The outcome of a task's latest process. `log`, `reports` and `statuses` cover its restarts too."""

    name: str
    pid: int
    status: int | None
    """The exit status, the negative number of the signal that ended it, or None while it runs."""
    statuses: list[int | None]
    value: Any
    """What the function returned."""
    error: str | None
    """The class and message of the exception that ended it."""
    reports: list[Any] = dataclasses.field(repr=False)
    log: str = dataclasses.field(repr=False)
    started: float
    ended: float | None


@dataclasses.dataclass(frozen=True)
class Outage:
    """A fault that fired, and its cost."""

    kind: str
    task: str
    step: int
    started: float
    ended: float | None = None
    """When the link healed or the task was started again."""
    steps_lost: int = 0
    seconds_to_recover: float | None = None
    """From `ended` until every worker had made a step, or None if one never did."""


class Rollback(NamedTuple):
    time: float
    steps_lost: int


def find_rollbacks(steps: Sequence[Step]) -> list[Rollback]:
    """Finds the steps that began below what an earlier one had reached. `steps` are sorted by their ends."""
    rollbacks: list[Rollback] = []
    ends: list[float] = []
    highest: list[int] = []
    reached: dict[str, int] = {}
    fallen_from = start = top = 0
    for step in steps:
        if step.before is None:
            continue
        if rollbacks and step.started < rollbacks[-1].time:
            # It overlaps the rollback, so it may tell of either side. If it is lower, it came first.
            last = rollbacks[-1]
            rollbacks[-1] = Rollback(last.time, max(last.steps_lost, fallen_from - step.before))
            continue
        earlier = bisect.bisect_right(ends, step.started)
        if earlier and step.before < highest[earlier - 1]:
            fallen_from, start, top = top, step.before, 0
            rollbacks.append(Rollback(step.ended, fallen_from - step.before))
            ends, highest, reached = [], [], {}
        # TensorFlow may read the global step after the step's own increment, which makes both values one
        # too high. That cannot be so if the step began where the same task's last one ended.
        is_certain = step.before == reached.get(step.task, start)
        reached[step.task] = step.after if is_certain else step.before
        top = max(top, step.after)
        ends.append(step.ended)
        highest.append(max([reached[step.task], *highest[-1:]]))
    return rollbacks


class Result:
    """A run so far. `result["worker:0"]` is that task's `TaskResult`.

    Attributes:
        tasks: The `TaskResult` of each task that was started, by name.
        steps: Every `Step` of every task, in order.
        step: The global step at the end.
        steps_lost: How many steps were undone because the global step went back.
        batches_repeated: At most how many batches were trained on again, as the tasks have told. `None` if
            one did not know, as on stock TensorFlow.
        batches_skipped: The same for those that were passed over.
        faults: An `Outage` for each fault that fired, in order.
    """

    def __init__(
        self,
        tasks: Mapping[str, TaskResult],
        steps: Sequence[Step],
        faults: Sequence[Outage],
        batches: Sequence[Sequence[int | None]] = (),
    ) -> None:
        self.batches_repeated, self.batches_skipped = map(total, zip(*batches or [(None, None)]))
        self.tasks = dict(tasks)
        self.steps = sorted(steps, key=lambda step: step.ended)
        self._ends = [step.ended for step in self.steps]
        self._workers = {step.task for step in self.steps}
        rollbacks = find_rollbacks(self.steps)
        self.steps_lost = sum(rollback.steps_lost for rollback in rollbacks)
        since = rollbacks[-1].time if rollbacks else 0.0
        kept = [step.after for step in self.steps if step.started >= since or step.ended == since]
        self.step = max(kept, default=0)
        next_starts = [fault.started for fault in faults[1:]] + [math.inf]
        self.faults = [
            dataclasses.replace(
                fault,
                steps_lost=sum(each.steps_lost for each in rollbacks if fault.started <= each.time < until),
                seconds_to_recover=self._seconds_to_recover(fault),
            )
            for fault, until in zip(faults, next_starts)
        ]

    def __getitem__(self, name: str) -> TaskResult:
        if name not in self.tasks:
            raise KeyError(f"{name!r} did not run. The tasks that did are {', '.join(self.tasks)}.")
        return self.tasks[name]

    def __repr__(self) -> str:
        statuses = {name: task.status for name, task in self.tasks.items()}
        return f"Result(step={self.step}, steps_lost={self.steps_lost}, {statuses}, faults={self.faults})"

    @property
    def values(self) -> dict[str, Any]:
        """What each task that has ended cleanly returned, by name."""
        return {name: task.value for name, task in self.tasks.items() if task.status == 0}

    def _seconds_to_recover(self, fault: Outage) -> float | None:
        if fault.ended is None:
            return None
        back: dict[str, float] = {}
        for step in self.steps[bisect.bisect_left(self._ends, fault.ended) :]:
            if step.started >= fault.started:
                back.setdefault(step.task, step.ended - fault.ended)
            if len(back) == len(self._workers):
                break
        # A worker that found the job finished has nothing to come back to.
        if any(self.tasks[name].status != 0 for name in self._workers - set(back)):
            return None
        return max(back.values(), default=None)
