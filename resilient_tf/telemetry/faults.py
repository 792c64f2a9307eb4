"""Faults, pieced together from the reports of every task that noticed them."""

from __future__ import annotations

import dataclasses
from typing import Iterator, Sequence

LISTED_FAULTS = 1000
_OPEN_FAULTS = 32
"""How many faults back a late report can still find its own."""
_CLOCK_SLACK_SECS = 0.25
_SAME_CULPRIT_SECS = 5.0
_DRASTIC_FIRST = ("initialise", "restore", "adopt", "regroup", "rejoin", "retry")


@dataclasses.dataclass
class Fault:
    start: float
    end: float
    tasks: set[str]
    """The tasks that reported it."""
    cause: str
    where: str
    action: str
    """How the run recovered. Empty if it has not."""
    step: int | None
    steps_lost: int = 0
    redo_secs: float = 0.0
    """The time that the lost steps had taken."""
    batches_repeated: int | None = None
    """At most, over all tasks. `None` if one of them did not know."""
    batches_skipped: int | None = None

    @property
    def seconds_lost(self) -> float:
        return self.end - self.start + self.redo_secs

    def is_same_as(self, other: Fault) -> bool:
        """A task reports each fault once, so two reports from one task are two faults."""
        slack = _SAME_CULPRIT_SECS if self.where and self.where == other.where else _CLOCK_SLACK_SECS
        close = self.start <= other.end + slack and other.start <= self.end + slack
        return close and self.tasks.isdisjoint(other.tasks)

    def joined_with(self, other: Fault) -> Fault:
        """The task that did the most about the fault knows the most about it."""
        main, rest = sorted(
            (self, other), key=lambda fault: (_rank(fault.action), not fault.where, fault.start)
        )
        return Fault(
            start=min(main.start, rest.start),
            end=max(main.end, rest.end),
            tasks=main.tasks | rest.tasks,
            cause=main.cause or rest.cause,
            where=main.where or rest.where,
            action=main.action,
            step=rest.step if main.step is None else main.step,
            steps_lost=max(main.steps_lost, rest.steps_lost),
            redo_secs=max(main.redo_secs, rest.redo_secs),
            batches_repeated=total((main.batches_repeated, rest.batches_repeated)),
            batches_skipped=total((main.batches_skipped, rest.batches_skipped)),
        )


def total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _rank(action: str) -> int:
    return _DRASTIC_FIRST.index(action) if action in _DRASTIC_FIRST else len(_DRASTIC_FIRST)


@dataclasses.dataclass
class Losses:
    """Sums over faults, added in order of their start. Time that two of them share counts once."""

    faults: int = 0
    recoveries: int = 0
    steps: int = 0
    seconds: float = 0.0
    batches_repeated: int = 0
    batches_skipped: int = 0
    batches_unknown: int = 0
    """How often the two were not known."""
    _until: float = float("-inf")

    def add(self, fault: Fault) -> None:
        self.faults += 1
        self.recoveries += bool(fault.action)
        self.steps += fault.steps_lost
        self.seconds += max(fault.end - max(fault.start, self._until), 0.0) + fault.redo_secs
        self._until = max(self._until, fault.end)
        if fault.action:
            self.add_batches(fault.batches_repeated, fault.batches_skipped)

    def add_batches(self, repeated: int | None, skipped: int | None) -> None:
        self.batches_repeated += repeated or 0
        self.batches_skipped += skipped or 0
        self.batches_unknown += repeated is None or skipped is None


class FaultList:
    """The newest faults in order of their start, and sums over all."""

    def __init__(self) -> None:
        self._listed: list[Fault] = []
        self._unlisted = Losses()

    def add(self, fault: Fault) -> None:
        listed = self._listed
        for index in reversed(range(max(len(listed) - _OPEN_FAULTS, 0), len(listed))):
            if fault.is_same_as(listed[index]):
                fault = fault.joined_with(listed.pop(index))
        index = len(listed)
        while index and listed[index - 1].start > fault.start:
            index -= 1
        listed.insert(index, fault)
        if len(listed) > LISTED_FAULTS:
            self._unlisted.add(listed.pop(0))

    def add_batches(self, repeated: int | None, skipped: int | None) -> None:
        """Those that came to light after the recovery."""
        self._unlisted.add_batches(repeated, skipped)

    def __iter__(self) -> Iterator[Fault]:
        return iter(self._listed)

    def losses(self, *extra: Fault) -> Losses:
        losses = dataclasses.replace(self._unlisted)
        for fault in (*self._listed, *extra):
            losses.add(fault)
        return losses
