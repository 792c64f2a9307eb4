"""Makes the script's runs, and keeps account of them."""

from __future__ import annotations

import copy
import dataclasses
import sys
import time
from typing import Any, Callable

import numpy as np

from ..calls import ConnectionLost
from ..log import logger
from ..recovery.state import SharedState
from ..runtime import graphs
from ..runtime.compat import tf
from ..runtime.connection import Connection, Owner
from ..runtime.step_lock import StepLock
from .buffers import Buffers
from .caller import BACKGROUND, Caller, Kind
from .dispatcher import Dispatcher
from .effects import Analyser, Effects, is_iterator_handle
from .job import Job
from .progress import Progress
from .redo_log import MOST_BYTES, RedoLog


@dataclasses.dataclass(eq=False)
class Flight:
    """A run that has begun and not ended."""

    effects: Effects
    caller: Caller
    connection: Connection
    epoch: int
    started: float
    starved: list[Any]
    """Its takes from buffers that were empty when it began."""


class Runner:
    def __init__(
        self,
        job: Job,
        state: SharedState,
        dispatcher: Dispatcher,
        progress: Progress,
        step_lock: StepLock,
        redo_log: RedoLog,
        before_other_write: Callable[[], None],
    ) -> None:
        """`before_other_write` is called before a run that changes the state and is not a step."""
        self.buffers = Buffers(self._run_put)
        self.flights: set[Flight] = set()
        """All but those of queue runners."""
        self.completed: dict[Effects, tuple[int, float]] = {}
        """For each kind of run, the epoch in which the last one began, and how long it took."""
        self._repeating: set[object] = set()
        self._job, self._state, self._dispatcher, self._progress = job, state, dispatcher, progress
        self._step_lock, self._redo_log, self._before_other_write = step_lock, redo_log, before_other_write
        self._parse = Analyser(job).parse
        self._set_up: dict[Any, tuple[Any, Any, Connection]] = {}
        """For each iterator, table or token queue, the op that last filled it, its feeds, and where."""
        self._handles: dict[bytes, Any] = {}
        """The tensor behind each iterator handle that was fetched."""
        self._renewed: dict[bytes, bytes] = {}

    def report_repeated_steps(self) -> bool:
        """Whether a step has failed, and is being tried again. The caller says so."""
        were_any = bool(self._repeating)
        self._repeating.clear()
        return were_any

    def run(
        self, caller: Caller, nest: Any, feed_dict: Any = None, options: Any = None, metadata: Any = None
    ) -> Any:
        fetches, effects = self._parse(nest)
        is_step = effects.steps or (effects.only_overwrites and self._is_training_loop(effects))
        is_set_up = caller.kind is not Kind.SCRIPT or self._is_warm_start(effects, is_step)
        guard = caller.guard if is_set_up and effects.writers else None

        def go(connection: Connection) -> Any:
            feeds = self._renew(feed_dict) if self._renewed and feed_dict else feed_dict
            forbidden = guard and guard.forbidden(connection, effects.writers)
            if guard and forbidden:
                return guard.run(connection, fetches, forbidden, feeds, options, metadata)
            if not effects.watched:
                return connection.run(nest, feeds, options, metadata)
            values, watched = connection.run((nest, effects.watched), feeds, options, metadata)
            seen[:] = watched
            return values

        seen: list[Any] = []
        values = self._track(caller, effects, is_step, feed_dict, go, seen)
        if (
            is_set_up
            and effects.written
            and caller.connection is None
            and caller.kind is not Kind.LOAD
            and self._job.plan.is_chief
        ):
            self._log_for_redo(caller, effects, feed_dict)
        return values

    def forward(self, caller: Caller, nest: Any, work: Callable[[Any], Any]) -> Any:
        """For a run that `work` makes on the real session, in a way of its own."""
        effects, owner = self._parse(nest)[1], Owner.QUEUE_RUNNER if caller is BACKGROUND else Owner.SCRIPT

        def go(connection: Connection) -> Any:
            return connection.call(lambda: work(connection.session), owner)

        return self._track(caller, effects, effects.steps, None, go, [])

    def is_fed_by_runner(self, op: Any) -> bool:
        """Whether the op is of the kind that a queue runner runs, and so waits by design."""
        runners = self._job.model.graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS)
        is_listed = any(op is graphs.op_of(each) for runner in runners for each in runner.enqueue_ops)
        return is_listed or op.type.startswith("QueueEnqueue") or op in self._job.coupling.aggregating

    def renew_handles(self, connection: Connection) -> None:
        """From now on, iterator handles from earlier sessions are swapped for their successors."""
        self._renewed = connection.run_on(self._job.model.graph, dict(self._handles)) if self._handles else {}

    def repeat_set_up(self, caller: Caller) -> None:
        """Runs the initialisers that earlier sessions saw, and this one has not."""
        for op, feed_dict, connection in list(self._set_up.values()):
            if connection is not caller.connection:
                self.run(caller, op, feed_dict)

    def _track(
        self,
        caller: Caller,
        effects: Effects,
        is_step: bool,
        feed_dict: Any,
        go: Callable[[Connection], Any],
        seen: list[Any],
    ) -> Any:
        progress, is_script = self._progress, caller.kind is Kind.SCRIPT
        is_live = caller.connection is None
        tried: list[Connection] = []
        if is_step and is_script and not self._state.now.load.warm_start_done:
            self._dispatcher.record(caller, warm_start_done=True)
        if effects.excludes_captures and not is_step and is_live:
            self._before_other_write()

        def attempt(connection: Connection) -> Any:
            state, step_before = self._state.now, progress.step
            if state.refusal is not None and is_step and is_live:
                raise tf.errors.OutOfRangeError(None, None, state.refusal)
            uses_buffers, has_run = effects.takes or effects.puts, False
            starved = (
                self.buffers.begin(connection, effects, state.recoveries, is_script) if uses_buffers else []
            )
            if effects.excludes_captures:
                self._step_lock.enter()
            flight = Flight(effects, caller, connection, state.epoch, time.monotonic(), starved)
            try:
                if caller is not BACKGROUND:
                    self.flights.add(flight)
                values = go(connection)
                has_run = True
                self._count(flight, is_step, step_before, seen)
            except tf.errors.OutOfRangeError as error:
                if (
                    not self._job.in_process
                    and connection in tried
                    and any("GetNext" in op.type for op in effects.may_block)
                ):
                    # TensorFlow 2 ends an iterator for good if a run fails while it waits for that iterator.
                    raise ConnectionLost("The fault has ended the input", needs_new_session=True) from error
                raise
            finally:
                tried.append(connection)
                if is_step and is_script and not has_run:
                    self._repeating.add(attempt)
                self.flights.discard(flight)
                if effects.excludes_captures:
                    self._step_lock.leave()
                if uses_buffers:
                    self.buffers.end(effects, feed_dict, has_run, caller is not BACKGROUND)
            for op in effects.set_up:
                filled = op.inputs[1 if "Iterator" in op.type else 0] if op.inputs else op.outputs[0]
                self._set_up[graphs.source_of(filled)] = op, feed_dict and dict(feed_dict), connection
            return values

        try:
            values = self._dispatcher.call(attempt, caller)
            if attempt in self._repeating:
                # It was still in flight when the recovery ended.
                logger.warning("A step that the fault interrupted was run again, so it may apply twice.")
            return values
        finally:
            self._repeating.discard(attempt)

    def _count(self, flight: Flight, is_step: bool, step_before: int | None, seen: list[Any]) -> None:
        progress, effects, kind = self._progress, flight.effects, flight.caller.kind
        self.completed[effects] = flight.epoch, time.monotonic() - flight.started
        if effects.written:
            progress.writes += 1
            progress.state_writes += kind is not Kind.LOAD and not effects.written <= self._job.model.locals
        if kind is Kind.SCRIPT or kind is Kind.BACKGROUND:
            progress.runs_made += 1
            if is_step:
                progress.note_step()
                self._redo_log.note_step()
        progress.advances += effects.advances
        step = None if step_before is None else step_before + effects.advances
        for tensor, value in zip(effects.watched, seen):
            if not tensor.dtype.is_integer and is_iterator_handle(tensor):
                self._handles[np.asarray(value, object).item()] = tensor
            elif step is not None:
                step = max(step, int(value))
        if step is not None and progress.step is not None:
            progress.step = max(progress.step, step)

    def _is_training_loop(self, effects: Effects) -> bool:
        """A script that sets the same weights a second time computes its updates itself."""
        sets_weights = effects.assigns_whole and not effects.written.isdisjoint(self._job.model.weights)
        return sets_weights and effects in self.completed

    def _is_warm_start(self, effects: Effects, is_step: bool) -> bool:
        is_repeat = effects.assigns_whole and effects in self.completed
        is_first = not self._progress.steps_made and not (is_repeat and self._state.now.load.warm_start_done)
        return effects.only_overwrites and not is_step and is_first

    def _log_for_redo(self, caller: Caller, effects: Effects, feed_dict: Any) -> None:
        if self._job.in_process or effects.waits_on:
            return
        nbytes = sum(getattr(each, "nbytes", sys.getsizeof(each)) for each in (feed_dict or {}).values())
        is_repeatable = not effects.may_block and nbytes <= MOST_BYTES
        # The script may reuse its arrays.
        feeds = (
            {key: copy.copy(value) for key, value in feed_dict.items()}
            if feed_dict and is_repeatable
            else None
        )

        def redo(again: Caller) -> None:
            self.run(
                dataclasses.replace(again, guard=caller.guard), [effects.targets, effects.tensors], feeds
            )

        key = effects if effects.only_overwrites and effects.assigns_whole else object()
        self._redo_log.add(
            key, redo if is_repeatable else None, nbytes, effects.written <= self._job.model.locals
        )

    def _run_put(self, connection: Connection, op: Any, feed_dict: Any, options: Any) -> None:
        self.run(Caller(Kind.SET_UP, connection), op, feed_dict, options)

    def _renew(self, feed_dict: Any) -> Any:
        return {
            key: self._renewed.get(value, value) if isinstance(value, bytes) else value
            for key, value in feed_dict.items()
        }
