"""A task's own set-up. What lives on a surviving task is kept, and what was lost is set up again."""

from __future__ import annotations

import threading
from typing import Any, Callable, Iterable

from ..cluster.marker_store import MarkerStore
from ..errors import GraphMismatchError, InitTimeoutError
from ..log import Reminder, Warnings
from ..recovery import contract
from ..recovery.state import Outcome, Phase, SharedState
from ..recovery.worker import Patience
from ..runtime import graphs
from ..runtime.aliases import Inspector
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import Model, is_shared
from .caller import Callbacks, Caller, Kind
from .dispatcher import Dispatcher
from .guard import Guard
from .job import Job
from .loader import Loader
from .progress import Progress
from .readiness import Readiness
from .redo_log import RedoLog
from .runner import Runner

_GRAPH_MISMATCH_SECS = 5.0


class NotReadyInTime(InitTimeoutError, tf.errors.DeadlineExceededError):
    """Also the class that stock raises after `max_wait_secs`."""

    def __init__(self, message: str) -> None:
        tf.errors.DeadlineExceededError.__init__(self, None, None, message)


def pipeline_locals(model: Model) -> set[Any]:
    """The counters of an input pipeline go with its queues, which die with the session."""
    runners = model.graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS)
    private = [each for each in runners if not is_shared(graphs.source_of(each.queue.queue_ref))]
    ops = graphs.upstream(graphs.op_of(op) for each in private for op in each.enqueue_ops)
    return {holder for op in ops for holder in model.writers.get(op, ())} & model.locals


class LocalSetUp:
    def __init__(
        self,
        job: Job,
        state: SharedState,
        session: Any,
        dispatcher: Dispatcher,
        markers: MarkerStore,
        loader: Loader,
        runner: Runner,
        progress: Progress,
        redo_log: RedoLog,
        callbacks: Callbacks,
        rejoin_inputs: Callable[[Connection, Outcome], None],
    ) -> None:
        self._rejoin_inputs = rejoin_inputs
        self.replays: list[Callable[[], None]] = []
        """What the front end did after the session first opened."""
        self.start_guard: Guard | None = None
        """For the script's start-up, if it has come to a run that is under way."""
        self._job, self._plan, self._state, self._markers = job, job.plan, state, markers
        self._loader, self._runner, self._progress, self._redo_log = loader, runner, progress, redo_log
        self._session, self._dispatcher, self._callbacks = session, dispatcher, callbacks
        self._inspector, self._warnings = Inspector(job.model), Warnings()
        self._readiness = Readiness(job.model, self._inspector)
        self._guard: Guard | None = None
        self._emptied: set[Any] = set()
        """What the passes since the last whole one have found empty, and may have half set up."""
        self._one_at_a_time = threading.Lock()

    def run(self, phase: Phase, connection: Connection, outcome: Outcome, is_new: bool) -> None:
        with self._one_at_a_time, self._plan.graph.as_default():
            connection.pause(0)
            if phase is Phase.LOCAL_SETUP:
                self._rejoin_inputs(connection, outcome)
                self._initialise(connection, outcome)
                if self._state.now.start is not None:
                    self._catch_up(connection, outcome)
                self._set_local_steps(connection, self._progress.step)
                self._runner.redo_last_writes(Caller(Kind.SET_UP, connection), outcome.has_loaded)
                return
            if is_new:
                self._replay(connection)
            self._on_recover(connection, self._guard if is_new else None)
            self._emptied = set()

    def after_retry(self, connection: Connection) -> None:
        """For an error that cost nothing but a second try, and that the controller never saw."""
        with self._one_at_a_time, self._plan.graph.as_default():
            self._on_recover(connection, None)

    def _on_recover(self, connection: Connection, guard: Guard | None) -> None:
        """It is there to renew the task's own state, so it may."""
        guard = (guard or self._new_guard(lambda *_: True)).narrowed(self._job.goes_back)
        if self._job.options.on_recover is not None:
            with self._callbacks.made_as(Caller(Kind.SET_UP, connection, guard)):
                self._job.options.on_recover(self._session)

    def _initialise(self, connection: Connection, outcome: Outcome) -> None:
        plan, is_recovery = self._plan, self._state.now.start is not None
        if is_recovery:
            self._guard = self._guard_for_recovery(connection, outcome)
        else:
            self._guard = self.start_guard = self._guard_for_start(outcome) if outcome.continues else None
            self._progress.start_from(outcome.step)
        if plan.local_init_op is not None:
            self._wait_until_ready(connection, plan.ready_for_local_init_op)
            caller = Caller(Kind.SET_UP, connection, self._guard)
            self._runner.run(
                caller, plan.local_init_op, plan.local_init_feed_dict, plan.local_init_run_options
            )
        elif plan.script_loads and is_recovery:
            self._runner.run(
                Caller(Kind.SET_UP, connection, self._guard), list(self._runner.local_initialisers)
            )
        elif plan.script_loads:
            self._runner.repeat_set_up(Caller(Kind.SET_UP, connection, self._guard))
        self._wait_until_ready(connection, plan.ready_op)
        if outcome.action == "adopt":
            self._loader.resume_inputs(connection)

    def _catch_up(self, connection: Connection, outcome: Outcome) -> None:
        """Completes a load, before a save in the background may see it."""
        state, step, caller = self._state.now, outcome.step, Caller(Kind.SET_UP, connection)
        self._runner.renew_handles(connection)
        if outcome.has_loaded:
            if self._redo_log.is_ahead_of(state.load) and (not state.marker or state.marker.restoring):
                self._redo_log.redo(state.load, caller)
                self._dispatcher.record(caller, restoring=self._progress.is_restoring)
                step = self._loader.read_step(connection)
            self._progress.go_back(step, state.load, outcome.previous_step)
        else:
            self._progress.step = step

    def _replay(self, connection: Connection) -> None:
        caller = Caller(Kind.SET_UP, connection, self._guard)
        with self._callbacks.made_as(caller):
            for replay in list(self.replays):
                replay()
        self._runner.repeat_set_up(caller)
        if self._plan.is_chief:
            self._loader.resume_inputs(connection)

    def _guard_for_start(self, outcome: Outcome) -> Guard:
        """As on stock, a restarted script sets again what only it ever sets, such as a learning rate."""
        job, model = self._job, self._job.model
        lost = pipeline_locals(model)
        if outcome.has_loaded and self._plan.is_chief:
            lost |= {op for op in model.locals if op.name not in self._state.now.load.restored_locals}

        def keeps(_: Any, holder: Any) -> bool:
            if holder in model.locals:
                return job.goes_back(holder) and holder not in lost
            is_ours = holder not in model.variables and not job.is_hosted(graphs.task_of(holder.device))
            return holder in model.trained and not is_ours

        return self._new_guard(keeps)

    def _guard_for_recovery(self, connection: Connection, outcome: Outcome) -> Guard:
        job, model = self._job, self._job.model
        lost = pipeline_locals(model) | {each.op for each in job.coupling.local_steps if each}
        if outcome.has_loaded:
            # A local variable on a server that the load has not taken back would be from another moment.
            restored: Iterable[str] = self._state.now.load.restored_locals
            if not self._plan.is_chief:
                restored = self._markers.read_contract(connection).get("locals", ())
            lost |= {op for op in model.locals if job.goes_back(op) and op.name not in restored}

        def keeps(writer: Any, holder: Any) -> bool:
            is_copy = outcome.has_loaded and not job.goes_back(holder) and self._copies_weights(writer)
            return holder not in lost and not is_copy

        return self._new_guard(keeps, self._emptied)

    def _new_guard(self, keeps: Callable[[Any, Any], bool], empty: set[Any] | None = None) -> Guard:
        return Guard(self._job.model, self._inspector, keeps, self._warnings, empty)

    def _copies_weights(self, writer: Any) -> bool:
        """A task's own copy of the weights has to follow them back."""
        return not self._job.model.weights.isdisjoint(
            graphs.upstream([each.op for each in list(writer.inputs)[1:]])
        )

    def _set_local_steps(self, connection: Connection, step: int | None) -> None:
        """An accumulator drops the gradients of a worker whose local step is behind."""
        stale = {variable.op for variable in self._job.coupling.local_steps if variable}
        for variable in self._plan.graph.get_collection(tf.GraphKeys.LOCAL_VARIABLES):
            if step is not None and variable.op in stale:
                connection.run_on(
                    self._plan.graph, variable.initializer, {variable.initializer.inputs[1]: step}
                )

    def _wait_until_ready(self, connection: Connection, ready_op: Any) -> None:
        job, reminder, has_started = self._job, Reminder(), self._state.now.start is not None
        patience = Patience(job.profile, NotReadyInTime)
        while True:
            missing = self._readiness.missing(connection, ready_op)
            if not missing:
                return
            if self._plan.is_chief:
                raise RuntimeError(
                    f"Init operations did not make model ready on {job.where}. Variables not initialized: "
                    f"{', '.join(missing)}. Add them to the Saver or to an init op."
                )
            hopeless = contract.unreachable(
                missing, job.profile.contract, self._markers.read_contract(connection)
            )
            if hopeless and reminder.waited > min(_GRAPH_MISMATCH_SECS, patience.limit(has_started)):
                raise GraphMismatchError(
                    f"The chief is training, but the graph of {job.where} differs from its graph, so nobody "
                    f"initialises {'; '.join(hopeless[:10])}. Give each global variable the same name and "
                    "device on every task, or make it a local variable."
                )
            patience.wait(
                connection, reminder, f"the chief to initialise {', '.join(missing[:10])}", has_started
            )
