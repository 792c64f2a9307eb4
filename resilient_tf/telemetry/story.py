"""What a run's events add up to, in bounded memory. It serves the live metrics and `resilient-tf report`."""

from __future__ import annotations

import collections
import dataclasses
from typing import Generic, Mapping, NamedTuple, TypeVar

from .. import events
from ..events import Event
from .faults import Fault, FaultList

T = TypeVar("T")

_CHIEF_STARTS = ("initialise", "restore", "adopt")
_UNPLANNED_ENDS = {"preempted": "The chief was told to stop (SIGTERM)", "failed": "The run failed"}
_CHIEF_DIED = "The chief died without ending its session"
_SAMPLES = 1000
_LISTED_FAILED_SAVES = 100


class Sample(Generic[T]):
    """An even sample of a series of any length, with its last item."""

    def __init__(self) -> None:
        self.count = 0
        self._kept: list[T] = []
        self._tail: list[T] = []
        self._every = 1

    def add(self, item: T) -> None:
        self._tail = [item]
        if self.count % self._every == 0:
            self._kept.append(self._tail.pop())
            if len(self._kept) > _SAMPLES:
                self._kept, self._every = self._kept[::2], self._every * 2
        self.count += 1

    def items(self) -> list[T]:
        return self._kept + self._tail


class Totals(NamedTuple):
    faults: int
    recoveries: int
    steps_lost: int
    seconds_lost: float
    seconds: float
    """Wall time, less the breaks between a clean end and the next start."""
    goodput: float
    """The share of `seconds` that went neither to faults nor to steps that were lost."""
    batches_repeated: int = 0
    batches_skipped: int = 0
    batches_unknown: int = 0
    """How many faults cost a number that the two leave out."""


class ItemCounts(NamedTuple):
    """Those of an elastic dataset. The first two are by worker."""

    done: Mapping[str, int]
    leased: Mapping[str, int]
    left: int | None


class Story:
    """Takes the chief's events in order. Those that it forwards for workers may come at any time."""

    def __init__(self) -> None:
        self.first_time: float | None = None
        self.last_time = 0.0
        self.run_id = ""
        self.state = "running"
        """`running`, or the action of the `end` event."""
        self.step: int | None = None
        self.snapshot_age_secs: float | None = None
        self.steps: Sample[tuple[float, int]] = Sample()
        self.saves: Sample[Event] = Sample()
        self.failed_saves: collections.deque[Event] = collections.deque(maxlen=_LISTED_FAILED_SAVES)
        self.failed_save_count = 0
        self.outage: Event | None = None
        """The last word of one that holds up the chief, or the task that tells this story."""
        self.absent: dict[str, float] = {}
        """The workers that do not answer, and since when."""
        self.items: ItemCounts | None = None
        self._faults = FaultList()
        self._chief: str | None = None
        self._last_of_chief: Event | None = None
        self._end: Event | None = None
        self._break_secs = 0.0
        self._step_time = 0.0
        self._trained_steps = 0
        self._trained_secs = 0.0

    def add(self, event: Event) -> None:
        is_start = event.kind == events.START
        if event.kind in (events.START, events.RECOVERY, events.END) and self.outage is not None:
            is_over = event.task == self.outage.task or event.action in _CHIEF_STARTS
            self.outage = None if is_over else self.outage
        if is_start and event.action in _CHIEF_STARTS:
            self._chief_started(event)
        elif event.kind == events.RECOVERY or (is_start and event.cause):
            self._recovered(event)
        elif event.kind == events.INPUT:
            self._faults.add_batches(event.batches_repeated, event.batches_skipped)
        elif event.kind == events.OUTAGE:
            self.outage = None if event.action == events.ENDED else event
            if self.outage is None:
                waited = dataclasses.replace(event, action="wait", batches_repeated=0, batches_skipped=0)
                self._add_fault(waited, event.time - event.seconds, event.cause, event.where, 0)
        elif event.kind == events.ABSENCE and event.action == events.ENDED:
            self.absent.pop(event.where, None)
        elif event.kind == events.ABSENCE:
            self.absent[event.where] = event.time - event.seconds
        elif event.kind == events.QUEUE:
            self.items = ItemCounts(event.items_done or {}, event.items_leased or {}, event.items_left)
        elif event.kind == events.CHECKPOINT:
            self.saves.add(event)
        elif event.kind == events.SAVE_FAILED:
            self.failed_saves.append(event)
            self.failed_save_count += 1
        elif event.kind == events.PROGRESS and self._is_chiefs(event):
            self.snapshot_age_secs = event.snapshot_age_secs
            self._trained(event, event.time)
        elif event.kind == events.END and self._is_chiefs(event):
            self._trained(event, event.time)
            self._end, self.state = event, event.action or "finished"

        began = event.time - event.seconds if event.kind == events.RECOVERY else event.time
        self.first_time = began if self.first_time is None else min(self.first_time, began)
        self.last_time = max(self.last_time, event.time)
        if self._is_chiefs(event):
            self._last_of_chief = event
            self.run_id = event.run_id or self.run_id

    def _is_chiefs(self, event: Event) -> bool:
        return self._chief in (None, event.task)

    def _trained(self, event: Event, until: float) -> None:
        """Notes the steps since the last event that gave one. They ran up to the time `until`."""
        if event.step is not None and self.step is not None:
            gained = event.step + event.steps_lost - self.step
            if gained >= 0 and until > self._step_time:
                self._trained_steps += gained
                self._trained_secs += until - self._step_time
        self._reached(event)

    def _reached(self, event: Event) -> None:
        if event.step is not None:
            self.step, self._step_time = event.step, event.time
            self.steps.add((event.time, event.step))

    def _recovered(self, event: Event) -> None:
        began = event.time - event.seconds
        if self._is_chiefs(event) and event.kind == events.RECOVERY:
            self._trained(event, began)
        where = event.where or (event.task if event.kind == events.START else "")
        self._add_fault(event, began, event.cause, where, event.steps_lost)

    def _chief_started(self, event: Event) -> None:
        last, end = self._last_of_chief, self._end
        if end is not None and end.action not in _UNPLANNED_ENDS:
            self._break_secs += max(event.time - end.time, 0.0)
        elif last is not None and (self._chief is not None or last.kind == events.PROGRESS):
            reached = max(self.step or 0, last.step or 0)
            rolled_back = 0 if event.step is None or event.action == "adopt" else reached - event.step
            cause = _CHIEF_DIED if end is None else end.cause or _UNPLANNED_ENDS[end.action]
            where = (end and end.where) or last.task
            self._add_fault(event, (end or last).time, cause, where, max(rolled_back, event.steps_lost))
        elif event.cause:
            self._recovered(event)  # The earlier chief's log went with its disk.
        self._chief, self._end, self.state = event.task, None, "running"
        self.absent = {}
        self._reached(event)

    def _add_fault(self, event: Event, began: float, cause: str, where: str, steps_lost: int) -> None:
        steps_lost = max(steps_lost, 0)
        step_secs = self._trained_secs / self._trained_steps if self._trained_steps else 0.0
        began, redo_secs = min(began, event.time), steps_lost * step_secs
        fault = Fault(
            began, event.time, {event.task}, cause, where, event.action, event.step, steps_lost, redo_secs
        )
        fault.batches_repeated, fault.batches_skipped = event.batches_repeated, event.batches_skipped
        self._faults.add(fault)

    def _unrecovered(self) -> list[Fault]:
        end, outage = self._end, self.outage
        if end is None and outage is not None:
            began = outage.time - outage.seconds
            return [Fault(began, self.last_time, {outage.task}, outage.cause, outage.where, "", outage.step)]
        if end is None or end.action not in _UNPLANNED_ENDS:
            return []
        cause = end.cause or _UNPLANNED_ENDS[end.action]
        return [
            Fault(end.time - end.seconds, end.time, {end.task}, cause, end.where or end.task, "", end.step)
        ]

    def away(self) -> dict[str, float]:
        """The tasks that do not answer, and since when."""
        outage = self.outage
        awaited = {}
        if outage is not None and outage.where:
            awaited = dict.fromkeys(outage.where.split(", "), outage.time - outage.seconds)
        return {**self.absent, **awaited} if self._end is None else {}

    def faults(self) -> list[Fault]:
        """The newest faults, oldest first."""
        return [*self._faults, *self._unrecovered()]

    def totals(self) -> Totals:
        lost = self._faults.losses(*self._unrecovered())
        seconds = (
            0.0 if self.first_time is None else max(self.last_time - self.first_time - self._break_secs, 0)
        )
        goodput = max(1 - lost.seconds / seconds, 0.0) if seconds else 1.0
        batches = lost.batches_repeated, lost.batches_skipped, lost.batches_unknown
        return Totals(lost.faults, lost.recoveries, lost.steps, lost.seconds, seconds, goodput, *batches)
