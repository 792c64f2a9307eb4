"""Makes the script's runs, and keeps account of them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from typing import Any, Callable, List, Optional, Tuple

import numpy as np

from ..calls import ConnectionLost
from ..inputs.iterators import new_seed
from ..log import logger
from ..recovery.state import SharedState
from ..runtime import graphs
from ..runtime.compat import tf
from ..runtime.connection import Connection, Owner
from ..runtime.step_lock import StepLock
from .buffers import Buffers
from .caller import BACKGROUND, Caller, HooksMissedRecovery, Kind
from .departure import Departure
from .dispatcher import Dispatcher
from .effects import Analyser, Effects, is_iterator_handle
from .guard import Guard
from .handover import Handover
from .input_tracker import InputTracker, Taking
from .job import Job
from .progress import Progress
from .redo_log import RedoLog, kept_feeds, key_for

# The script's values, those of the tensors that rode along, and those of the watched fetches.
_Result = Tuple[Any, Optional[List[Any]], List[Any]]
_NO_RIDERS: Any = contextlib.nullcontext([])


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
        tracker: InputTracker | None,
        departure: Departure | None,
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
        self._tracker, self._departure = tracker, departure
        analyser = Analyser(job)
        self._parse, self.catch_up = analyser.parse, analyser.catch_up
        self._late_guard: Guard | None = None
        self._begun: set[Any] = set()
        self.local_initialisers: dict[Any, None] = {}
        """Those that the script has run by itself."""
        self._set_up: dict[Any, tuple[Any, Any, Connection | None]] = {}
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
        guard = guard or (self._late_guard if effects.initialises and caller.kind is Kind.SCRIPT else None)

        seed = new_seed() if effects.starts and self._tracker else 0
        seeds = self._tracker.seed_feeds(effects.starts, seed) if seed and self._tracker else None

        skipped: set[Any] = set()

        def go(connection: Connection, riders: list[Any]) -> _Result:
            feeds = self._renew(feed_dict) if self._renewed and feed_dict else feed_dict
            feeds = {**seeds, **(feeds or {})} if seeds else feeds
            forbidden = guard and guard.forbidden(connection, effects.writers)
            if guard and forbidden:
                skipped.update(forbidden)
                return guard.run(connection, fetches, forbidden, feeds, options, metadata), None, []
            if not effects.watched:
                return (*connection.run_with(riders, nest, feeds, options, metadata), [])
            (values, watched), ridden = connection.run_with(
                riders, (nest, effects.watched), feeds, options, metadata
            )
            return values, ridden, watched

        values = self._track(caller, effects, is_step, feed_dict, go, seed)
        if effects.initialises:
            self._begun |= effects.written
        if (
            (
                is_set_up
                or (effects.initialises and not effects.written <= self._job.model.locals and not skipped)
            )
            and effects.written
            and caller.connection is None
            and caller.kind is not Kind.LOAD
            and self._job.plan.is_chief
        ):
            self._log_for_redo(caller, effects, feed_dict)
        return values

    def spare_late_variables(self, guard: Guard) -> None:
        """For a restarted script. Its first initialiser of a variable that it adds later is set-up too."""
        self._begun = set(self._job.model.variables)
        self._late_guard = guard.narrowed(lambda holder: holder not in self._begun)

    def take_over(self, handover: Handover) -> None:
        """Takes note of the set-up that the script has done before this session began."""
        for effects, feed_dict, seed in handover.runs.values():
            self._note_set_up(effects, feed_dict, handover.connection)
            for op in effects.starts if self._tracker else ():
                assert self._tracker is not None
                self._tracker.note_start(op, feed_dict, seed, by_script=True, is_recovery=False)
        self._handles.update(handover.handles)

    def forward(self, caller: Caller, nest: Any, work: Callable[[Any], Any]) -> Any:
        """For a run that `work` makes on the real session, in a way of its own."""
        effects, owner = self._parse(nest)[1], Owner.BACKGROUND if caller is BACKGROUND else Owner.SCRIPT

        def go(connection: Connection, _: list[Any]) -> _Result:
            return connection.call(lambda: work(connection.session), owner), None, []

        return self._track(caller, effects, effects.steps, None, go)

    def redo_last_writes(self, caller: Caller, has_loaded: bool) -> None:
        if self._departure is not None and not self._job.in_process:
            self._departure.redo_writes(caller, has_loaded)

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
        go: Callable[[Connection, list[Any]], _Result],
        seed: int = 0,
    ) -> Any:
        tracker, departure = self._tracker, self._departure
        is_script, is_live = caller.kind is Kind.SCRIPT, caller.connection is None
        if is_step and is_script and not self._state.now.load.warm_start_done:
            self._dispatcher.record(caller, warm_start_done=True)
        if effects.excludes_captures and not is_step and is_live:
            self._before_other_write()
        taking, is_last_write = None, not is_step and is_script and self._is_last_write(effects, feed_dict)
        if tracker and departure and caller is not BACKGROUND:
            others = {departure.writes_key: 1} if is_last_write else {}
            taking = tracker.taking(effects, feed_dict, is_step and is_script, self._handles, others)
        tried: list[Connection] = []

        def attempt(connection: Connection) -> Any:
            if caller.hooked_on not in (None, connection):
                raise HooksMissedRecovery
            if is_step and is_live and self._state.now.refusal is not None:
                raise tf.errors.OutOfRangeError(None, None, self._state.now.refusal)
            while True:
                try:
                    return self._run_once(caller, connection, effects, is_step, feed_dict, go, taking)
                except BaseException as error:
                    is_end = isinstance(error, tf.errors.OutOfRangeError)
                    if is_end and self._has_more(connection, effects, is_step and is_script, taking, tried):
                        continue
                    if is_step and is_script and not is_end:
                        self._repeating.add(attempt)
                    raise
                finally:
                    tried.append(connection)

        try:
            values = self._dispatcher.call(attempt, caller)
            if attempt in self._repeating:
                # It was still in flight when the recovery ended.
                logger.warning("A step that the fault interrupted was run again, so it may apply twice.")
        finally:
            self._repeating.discard(attempt)
        if tracker:
            for op in effects.starts:
                tracker.note_start(
                    op, feed_dict, seed, is_script, not is_live and self._state.now.start is not None
                )
        if taking and effects.starts:
            taking.note_end_of_run()
        if departure and is_last_write:
            departure.note_write(functools.partial(self._write_again, effects))
        elif departure and is_step and is_script:
            departure.note_step()
        return values

    def _run_once(
        self,
        caller: Caller,
        connection: Connection,
        effects: Effects,
        is_step: bool,
        feed_dict: Any,
        go: Callable[[Connection, list[Any]], _Result],
        taking: Taking | None,
    ) -> Any:
        state, step_before, uses_buffers = self._state.now, self._progress.step, effects.takes or effects.puts
        is_script, has_run = caller.kind is Kind.SCRIPT, False
        with taking.on(connection) if taking else _NO_RIDERS as riders:
            starved = (
                self.buffers.begin(connection, effects, state.recoveries, is_script) if uses_buffers else []
            )
            if effects.excludes_captures:
                self._step_lock.enter()
            flight = Flight(effects, caller, connection, state.epoch, time.monotonic(), starved)
            try:
                if caller is not BACKGROUND:
                    self.flights.add(flight)
                values, ridden, seen = go(connection, riders)
                has_run = True
                self._count(flight, is_step, step_before, seen)
                if taking:
                    taking.note_values(connection, ridden)
            finally:
                self.flights.discard(flight)
                if effects.excludes_captures:
                    self._step_lock.leave()
                if uses_buffers:
                    self.buffers.end(effects, feed_dict, has_run, caller is not BACKGROUND)
        if effects.set_up or effects.initialises:
            self._note_set_up(effects, feed_dict, connection)
        return values

    def _note_set_up(self, effects: Effects, feed_dict: Any, connection: Connection | None) -> None:
        model = self._job.model
        for op in effects.set_up:
            filled = op.inputs[1 if "Iterator" in op.type else 0] if op.inputs else op.outputs[0]
            self._set_up[graphs.source_of(filled)] = op, feed_dict and dict(feed_dict), connection
        if effects.initialises and not feed_dict:
            self.local_initialisers.update(
                (op, None) for op in effects.writers if model.locals.issuperset(model.writers[op])
            )

    def _has_more(
        self,
        connection: Connection,
        effects: Effects,
        is_step: bool,
        taking: Taking | None,
        tried: list[Connection],
    ) -> bool:
        """After `OutOfRangeError`: whether to make the run again at once."""
        if taking and taking.is_kept:
            if taking.has_more(connection):
                return True
        elif (
            not self._job.in_process
            and connection in tried
            and any("GetNext" in op.type for op in effects.may_block)
        ):
            # TensorFlow 2 ends an iterator for good if a run fails while it waits for that iterator.
            raise ConnectionLost("The fault has ended the input", needs_new_session=True)
        if taking and self._departure and is_step:
            self._departure.ran_out(connection, taking.may_start_again)
        return False

    def _is_last_write(self, effects: Effects, feed_dict: Any) -> bool:
        """A write after a step may be the task's last, so a rollback must not undo it."""
        return bool(
            effects.written
            and self._progress.steps_made
            and not (feed_dict or effects.may_block or self._job.in_process)
            and (effects.written - self._job.model.locals).isdisjoint(self._job.model.weights)
        )

    def _write_again(self, effects: Effects, caller: Caller) -> None:
        assert self._tracker and self._departure and caller.connection
        counter = self._tracker.counter(((self._departure.writes_key, 1),), ())
        self.run(caller, [effects.targets, effects.tensors])
        caller.connection.run_added(counter)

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
        return sets_weights and effects in self.completed and not effects.initialises

    def _is_warm_start(self, effects: Effects, is_step: bool) -> bool:
        is_repeat = effects.assigns_whole and effects in self.completed
        is_first = not self._progress.steps_made and not (is_repeat and self._state.now.load.warm_start_done)
        return effects.only_overwrites and not is_step and is_first

    def _log_for_redo(self, caller: Caller, effects: Effects, feed_dict: Any) -> None:
        if self._job.in_process or effects.waits_on:
            return
        feeds, nbytes = kept_feeds(feed_dict, effects)

        def redo(again: Caller) -> None:
            self.run(
                dataclasses.replace(again, guard=caller.guard), [effects.targets, effects.tensors], feeds
            )

        is_local = effects.written <= self._job.model.locals
        self._redo_log.add(key_for(effects), None if feeds is None else redo, nbytes, is_local)

    def _run_put(self, connection: Connection, op: Any, feed_dict: Any, options: Any) -> None:
        self.run(Caller(Kind.SET_UP, connection), op, feed_dict, options)

    def _renew(self, feed_dict: Any) -> Any:
        return {
            key: self._renewed.get(value, value) if isinstance(value, bytes) else value
            for key, value in feed_dict.items()
        }
