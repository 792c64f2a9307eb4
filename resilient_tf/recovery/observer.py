"""Watches the user's runs go by, and learns from them at no extra round trip."""

from __future__ import annotations

import dataclasses
import time
from typing import Any, Callable

import numpy as np

from ..cluster.coupling import SharedQueue
from ..runtime import compat, graphs
from ..runtime.compat import tf
from ..runtime.model import ASSIGNMENTS
from .gate import Gate
from .plan import Job

_SET_UP = r"MakeIterator|MultiDeviceIteratorInit|InitializeTable"


@dataclasses.dataclass(frozen=True)
class Run:
    """What running one set of fetches does."""

    fetches: list[Any]
    gated: bool
    steps: bool
    """Whether it is a training step."""
    writes: bool
    advances: bool
    waits_on: list[SharedQueue]
    step_positions: list[int]
    handle_positions: list[int]
    set_up: list[Any]


class Observer:
    def __init__(self, job: Job) -> None:
        self.step: int | None = None
        """The global step, as far as it is known."""
        self.advances = 0
        self.writes = self.state_writes = 0
        """Runs that wrote any variable, and those after set-up that wrote more than local ones."""
        self.steps_undone = 0
        """How far faults have taken the global step back, in all. With none, this task's updates count."""
        self.state_writes_captured = 0
        """How many of `state_writes` the newest snapshot holds."""
        self._state_writes_at_rollback: int | None = None
        self.before_other_write: Callable[[], None] = lambda: None
        """Called before a run that changes the state and is not a step."""
        self._rolled_back: tuple[int, int] | None = None
        self.runs_made = self.steps_made = 0
        """Set-up does not count."""
        self.steps_are_coupled = False
        self.setting_up = False
        self.refusal: str | None = None
        """Once set, a training step ends the loop with `OutOfRangeError`."""
        self.waits: dict[object, tuple[list[SharedQueue], float]] = {}
        """The runs in flight that wait for other workers, each with its queues and its start."""
        self.usual_wait_secs = 0.0
        """How long the last such step took."""
        self.set_up: dict[Any, tuple[Any, dict[str, Any]]] = {}
        """For each iterator, table or token queue, the op that last filled it and that op's feeds."""
        self.handles: dict[bytes, Any] = {}
        """The tensor behind each iterator handle that was fetched."""

        model, coupling = job.model, job.coupling
        self._model = model
        self._runs: dict[tuple[int, ...], Run] = {}
        trained = {op for op, each in model.variables.items() if each.trainable or each is model.step}
        self._stepping = graphs.downstream(
            op for op, target in model.writers.items() if target in trained and op.type not in ASSIGNMENTS
        )
        step = model.step and model.step.op
        self._advancing = graphs.downstream(
            op for op, target in model.writers.items() if target is step and "Add" in op.type
        )
        # A queue runner may wait in its enqueue for ever, so it cannot be waited for.
        feeding = graphs.downstream(model.ops_matching("QueueEnqueue")) if not coupling.queues else set()
        self._gated = coupling.aggregating or graphs.downstream(model.writers_of_state()) - feeding
        self._waiting = {queue: graphs.downstream(queue.dequeues) for queue in coupling.queues}
        tokens = {op for queue in coupling.token_queues for op in queue.enqueues} - coupling.aggregating
        self._set_up_ops = {*model.ops_matching(_SET_UP), *tokens}
        self._step_reads = {tensor.name for tensor in model.graph.get_collection(compat.GLOBAL_STEP_READ_KEY)}

    def observe(
        self, gate: Gate, targets: list[Any], fetches: list[Any], feeds: Any, go: Callable[[], Any]
    ) -> Any:
        key = (*map(id, targets), *map(id, fetches))
        run = self._runs.get(key)
        if run is None:
            run = self._runs[key] = self._analyse(targets, fetches)
        if self.refusal is not None and run.steps and not self.setting_up:
            raise tf.errors.OutOfRangeError(None, None, self.refusal)
        if run.gated:
            if not run.steps and not self.setting_up:
                self.before_other_write()
            gate.enter()
        if run.waits_on:
            started = time.monotonic()
            self.steps_are_coupled = self.steps_are_coupled or not self.setting_up
            self.waits[go] = run.waits_on, started
        step_before = self.step
        try:
            values = go()
            if run.waits_on and not self.setting_up:
                self.usual_wait_secs = time.monotonic() - started
        finally:
            if run.waits_on:
                self.waits.pop(go, None)
            if run.gated:
                gate.leave()
        self._learn(run, step_before, values, feeds)
        return values

    def _learn(self, run: Run, step_before: int | None, values: Any, feeds: Any) -> None:
        self.writes += run.writes
        if not self.setting_up:
            self.runs_made += 1
            self.steps_made += run.steps
            self.state_writes += run.gated or run.steps
        if self.step is not None and step_before is not None:
            self.advances += run.advances
            seen = [int(values[position]) for position in run.step_positions]
            self.step = max(self.step, step_before + run.advances, *seen)
        for op in run.set_up:
            filled = op.inputs[1 if "Iterator" in op.type else 0]
            self.set_up[graphs.source_of(filled)] = op, compat.fed_tensors(feeds)
        for position in run.handle_positions:
            self.handles[np.asarray(values[position], object).item()] = run.fetches[position]

    def start_from(self, step: int | None, after_fault: bool = False) -> None:
        """Takes in the step that a load or a new session has found."""
        if not after_fault:
            self.steps_undone, self._rolled_back, self._state_writes_at_rollback = 0, None, None
        elif self._model.step is None and self.state_writes > self.state_writes_captured:
            self.steps_undone += self.state_writes - self.state_writes_captured
            self._state_writes_at_rollback = self.state_writes
        elif step is not None and self.step is not None and step < self.step:
            self.steps_undone += self.step - step
            self._rolled_back = max(self.step, self.undone_last_step or 0), self.steps_made
        self.step, self.state_writes_captured = step, self.state_writes

    @property
    def is_last_update_undone(self) -> bool:
        """For a model with no global step."""
        return self._state_writes_at_rollback == self.state_writes

    @property
    def undone_last_step(self) -> int | None:
        """The step that a fault took the run back from, if this task has made none since."""
        return self._rolled_back[0] if self._rolled_back and self._rolled_back[1] == self.steps_made else None

    def names_truly(self, named: int | None, held: int | None) -> bool:
        """Whether the number in a checkpoint's name promises no steps that a fault has undone.

        A number further ahead than that is not a step, but a count of examples or a time.
        """
        if named is None or held is None or not self.steps_undone:
            return True
        return not 0 < named - held <= self.steps_undone + 1

    def correct_step(self, step: int | None, advances_before: int) -> None:
        """Takes in a step that was read from the server while `advances` went up from `advances_before`."""
        if step is not None and self.step is not None:
            self.step = max(step, min(self.step, step + self.advances - advances_before))

    def _analyse(self, targets: list[Any], fetches: list[Any]) -> Run:
        ops = {*targets, *(tensor.op for tensor in fetches)}
        step = self._model.step
        waits_on = [queue for queue, waiting in self._waiting.items() if not waiting.isdisjoint(ops)]

        def reads_step(tensor: Any) -> bool:
            return step is not None and (
                tensor.name in self._step_reads or self._model.variable_behind(tensor) is step
            )

        return Run(
            fetches=list(fetches),
            gated=not self._gated.isdisjoint(ops),
            steps=bool(waits_on) or not self._stepping.isdisjoint(ops),
            writes=not self._model.writing.isdisjoint(ops),
            advances=not self._advancing.isdisjoint(ops),
            waits_on=waits_on,
            step_positions=[
                i for i, each in enumerate(fetches) if each.dtype.is_integer and reads_step(each)
            ],
            handle_positions=[
                i for i, each in enumerate(fetches) if each.op.type == "IteratorToStringHandle"
            ],
            set_up=[op for op in graphs.ungroup(ops) if op in self._set_up_ops],
        )
