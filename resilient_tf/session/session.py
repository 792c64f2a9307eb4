"""The session that scripts hold, and the one object that front ends touch.

Its identity stays the same while the one under it is replaced.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import sys
import threading
import time
from typing import Any, Callable, Iterator

from ..calls import ConnectionLost, spawn
from ..checkpoint.contents import Contents
from ..checkpoint.managers import Managers
from ..checkpoint.saver_retention import SaverRetention
from ..clock import Clock
from ..cluster import terms
from ..cluster.marker_store import MarkerStore
from ..cluster.peers import Peers
from ..cluster.tokens import Tokens
from ..errors import RecoveryFailedError
from ..inputs.tables import PositionTables
from ..log import logger
from ..recovery import roles
from ..recovery.chief import Chief
from ..recovery.controller import Controller
from ..recovery.endings import FINISHED, Ending
from ..recovery.event_queue import EventQueue
from ..recovery.state import Outcome, SharedState
from ..recovery.worker import Patience, Worker
from ..runtime import compat, graphs
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import is_shared
from ..runtime.process import process
from ..runtime.step_lock import StepLock
from ..snapshots.large_variables import LargeVariables
from ..snapshots.layer_routes import LayerRoutes
from ..snapshots.spool import Spool
from ..snapshots.spool_store import SpoolStore, clear_debris
from ..snapshots.tracked import find_large
from ..storage.resolver import is_url
from . import protection
from .blocked_runs import BlockedRuns
from .caller import BACKGROUND, SCRIPT, Callbacks, Caller, HooksMissedRecovery, Kind
from .checkpointer import Checkpointer
from .connector import Connector
from .departure import Departure
from .dispatcher import Dispatcher
from .echoes import Echoes
from .elastic_inputs import ElasticInputs
from .handover import Handover
from .health_monitor import HealthMonitor
from .input_tracker import InputTracker
from .job import Job
from .last_save import LastSave
from .loader import Loader
from .local_setup import LocalSetUp, NotReadyInTime
from .peer_waits import PeerWaits
from .plan import Plan
from .position_keeper import PositionKeeper
from .progress import Progress
from .protected import ProtectedSession
from .queue_ops import QueueOps
from .redo_log import RedoLog
from .reporter import Reporter
from .restores import Restores
from .runner import Runner
from .saves import Saves
from .shutdown import Shutdown, ending_for
from .snapshot_loop import take_snapshots
from .snapshotter import Snapshotter

_FAULTS = RecoveryFailedError, tf.errors.AbortedError, tf.errors.UnavailableError


class ScheduledSaves(compat.SessionProxy):
    """A Saver that is handed this in the session's place saves on a schedule: nobody waits for its files."""


class ResilientSession(ProtectedSession):
    def __init__(self, plan: Plan, handover: Handover | None = None) -> None:
        if plan.config is not None and not isinstance(plan.config, tf.ConfigProto):
            raise TypeError(f"config is a {type(plan.config).__name__}. Give a tf.ConfigProto.")
        self._job = job = Job(plan, handover.job, handover.rolls_back) if handover else Job(plan)
        self._handover, self._growing = handover, threading.Lock()
        # Such a script has trained here before, so its set-up is no restart's.
        is_own = bool(handover and (terms.own or terms.joined))
        super().__init__(plan.master, plan.graph, job.config)
        self._close_is_deferred = False
        self._starting: Caller | None = None
        self._hooked_on: contextvars.ContextVar[Connection | None] = contextvars.ContextVar(
            "hooks", default=None
        )
        self._token_closes = {op for queue in job.coupling.queues for op in queue.closes}
        controller = self._assemble(job)
        if job.owns_run and plan.directory is not None:
            # It may yet be an evaluator, so it takes the directory from a trainer only by saving.
            plan.directory.prepare()
        began = time.monotonic()
        try:
            self._shutdown.register()
            outcome = self._start(controller, is_own)
        except BaseException as error:
            self._events.end(error)
            self._shutdown.close(error)
            raise
        cost = self._tracker.cost(is_new_session=True, repeats_step=False) if self._tracker else None
        self._reporter.started(outcome, time.monotonic() - began, cost, is_own)
        if not plan.is_chief:
            self._protection = protection.describe(job, has_snapshots=self._state.now.marker is not None)
        if process.is_under_run or (plan.script_loads and self._state.now.marker is None):
            process.say(self._protection)
        if job.owns_run:
            parts = self._state, self._events, self._snapshotter, self._reporter, self._shutdown.begun
            spawn("snapshots", lambda: take_snapshots(job, *parts))

    # tf.Session

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        caller = self._caller()
        if isinstance(fetches, tf.Operation) and fetches.type.startswith("QueueClose"):
            return None if self._must_stay_open(fetches) else self._callable(fetches)()
        if type(fetches) is dict and compat.HOOKED_RUN_KEY in fetches and caller.connection is None:
            caller = Caller(caller.kind, guard=caller.guard, hooked_on=self._hooked_on.get())
        return self._runner.run(caller, fetches, feed_dict, options, run_metadata)

    def make_callable(self, fetches: Any, feed_list: Any = None, accept_options: bool = False) -> Any:
        self._follow_graph()
        is_plain = isinstance(fetches, tf.Operation) and feed_list is None and not accept_options
        if is_plain and self._runner.is_fed_by_runner(fetches):
            return self._callable(fetches)
        return super().make_callable(fetches, feed_list, accept_options)

    def forward(self, fetches: Any, work: Callable[[Any], Any]) -> Any:
        return self._runner.forward(self._caller(), fetches, work)

    def close(self) -> None:
        if not self._close_is_deferred:
            self._close_after(sys.exc_info()[1])

    # For front ends

    @property
    def is_over(self) -> bool:
        """Whether the job has ended around this task."""
        return self._state.now.is_over

    @contextlib.contextmanager
    def first_set_up(self, replay: Callable[[], None]) -> Iterator[None]:
        """For what a front end does once the session is open. `replay` does it again in each new one."""
        seen = self._state.now
        with self._callbacks.made_as(Caller(Kind.SET_UP, guard=self._local_set_up.start_guard)):
            yield
        self._local_set_up.replays.append(replay)
        self._events.request(lambda role: role.note_open())
        unasked = [ConnectionLost("A fault interrupted the hooks' set-up", needs_new_session=True)]

        def start_over(connection: Connection) -> None:
            # A session that was opened meanwhile could not know of the replay.
            if connection is not seen.connection and unasked:
                raise unasked.pop()

        self._dispatcher.call(start_over)

    def run_with_hooks(self, run: Callable[[], Any]) -> Any:
        """`run` calls the hooks and then this session. It starts again if a new session comes in between."""
        token = self._hooked_on.set(self._state.now.connection)
        try:
            return run()
        except HooksMissedRecovery:
            pass
        finally:
            self._hooked_on.reset(token)
        # Only once, so that a run that always fails still comes to its deadline.
        return run()

    def input_position(self) -> int | None:
        return self._tracker.position() if self._tracker else None

    def save(self, saver: Any, handed: Any, *arguments: Any) -> Any:
        is_scheduled = isinstance(handed, ScheduledSaves) and not self._close_is_deferred
        return self._saves.save(self._caller(), is_scheduled, saver, self, *arguments)

    def watch_save(self, saver: Any, latest_filename: str | None, save: Callable[[], Any]) -> Any:
        return self._saves.watch_save(saver, latest_filename, save)

    def restore(self, saver: Any, handed: Any, save_path: Any) -> None:
        caller = self._caller()
        if caller.connection is None:
            self._checkpointer.wait_for_deferred_capture()
        self._restores.restore(caller, saver, self, save_path)

    @contextlib.contextmanager
    def joining_threads(self) -> Iterator[None]:
        """While the script waits for its other threads, their calls do not wait for a recovery."""
        self._dispatcher.is_joining_threads = True
        try:
            yield
        finally:
            self._dispatcher.is_joining_threads = False

    def finish(self, error: BaseException | None) -> None:
        self._shutdown.finish(error or self._job.plan.recorded_error())

    def hand_over(self) -> None:
        """Closes for another session of this process, which goes on with the run."""
        self._close_after(tf.errors.AbortedError(None, None, "The script opens its session again."))

    @contextlib.contextmanager
    def closing_after(self, error: BaseException | None, hook_asked_to_stop: bool) -> Iterator[None]:
        """Closes once stock's own ending has run, which would swallow the error of a failed last commit."""
        self._close_is_deferred = True
        if hook_asked_to_stop:
            self._shutdown.note_unnoticed_rollback()
        try:
            if ending_for(error or self._job.plan.recorded_error()) is FINISHED:
                self._shutdown.wait_for_workers()
            with self._shutdown.watching_for_rollback():
                if ending_for(error) is FINISHED:
                    # The hooks' `end` methods expect every save to be committed.
                    self._shutdown.flush()
                yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._close_is_deferred = False
            self._close_after(error)

    def _follow_graph(self) -> None:
        if self.graph.version == self._job.graph_version:
            return
        with self._growing:
            self._job.catch_up()
            self._runner.catch_up()
        seen = self._state.now
        if seen.connection is not None and not self._job.extend(seen.connection):
            fault = ConnectionLost("The graph has grown onto another task", needs_new_session=True)
            seen.connection.abandon(fault)
            self._events.post_fault(seen, fault)

    def _caller(self) -> Caller:
        self._follow_graph()
        caller = self._callbacks.caller()
        if caller is not None:
            return caller
        if self._progress.steps_made:
            return SCRIPT
        state = self._state.now
        # Before the start, only threads of `init_fn` have the session.
        return (self._starting or SCRIPT) if state.start else Caller(Kind.LOAD, state.connection)

    def _must_stay_open(self, close: Any) -> bool:
        """A stopping queue runner would close what other workers, or this task once restarted, still need."""
        is_shared_queue = is_shared(graphs.source_of(close.inputs[0]))
        return close in self._token_closes or (is_shared_queue and self._shutdown.may_be_undone)

    def _callable(self, op: Any) -> Callable[[], None]:
        run_on = self._queue_ops.callable_for(op)
        return lambda: self._runner.forward(self._callbacks.caller() or BACKGROUND, op, run_on)

    def _close_after(self, error: BaseException | None) -> None:
        self.mark_closed()
        error, marker = error or self._job.plan.recorded_error(), self._state.now.marker
        if marker is not None and any(isinstance(each, _FAULTS) for each in (error, self._events.failure)):
            # The script did not choose to leave the run, so its next session may take it up.
            terms.own.discard(marker.term)
        self._shutdown.close(error)

    def _assemble(self, job: Job) -> Controller:
        plan, options, clock = job.plan, job.options, Clock()
        self._state = state = SharedState(plan.request_stop)
        self._events = events = EventQueue(state)
        self._callbacks = callbacks = Callbacks()
        self._progress = progress = Progress(job.model.step is not None)
        markers, tokens = MarkerStore(job.placement.hosts, job.model), Tokens(job.coupling)
        peers = Peers(job.topology, job.placement.visible, plan.master)
        step_lock, redo_log = StepLock(), RedoLog(job.where, clock)

        def confirm(connection: Connection) -> None:
            if not job.in_process:
                roles.confirm(markers, connection, state.now.marker)

        self._reporter = reporter = Reporter(job, state, markers, progress)
        self._echoes = Echoes(progress, reporter.outages, reporter.lost_position)
        tables = (
            PositionTables(job.copy, job.placement.hosts[0], job.in_process)
            if job.copy and job.keeps_positions
            else None
        )
        elastic = ElasticInputs(job, state, reporter.emit)
        self._tracker = tracker = (
            InputTracker(job, tables, elastic, reporter.lost_position) if tables else None
        )
        self._keeper = keeper = PositionKeeper(tables if job.owns_run else None)
        self._queue_ops = QueueOps(tracker.runners if tracker else None, plan.is_stopping)

        saver = plan.schedule.saver if plan.schedule else plan.saver
        self._contents = contents = Contents(job.model, saver, job.in_process, job.is_hosted)
        self._store = store = _store_for(job, contents)
        self._snapshotter = snapshotter = Snapshotter(
            job, state, store, contents, progress, step_lock, redo_log, keeper, confirm, clock
        )
        loader = Loader(
            job,
            state,
            self,
            store,
            snapshotter,
            contents,
            tokens,
            progress,
            redo_log,
            keeper,
            callbacks,
            confirm,
            clock,
            self._handover,
        )

        self._dispatcher = dispatcher = Dispatcher(
            job, state, events, progress, confirm, self._retried_in_place
        )
        managers = Managers(plan.directory, options)
        self._checkpointer = checkpointer = Checkpointer(
            job,
            state,
            events,
            dispatcher,
            managers,
            store,
            snapshotter,
            contents,
            progress,
            keeper,
            reporter,
            clock,
        )
        departure = None
        if tables and tracker:
            departure = Departure(
                job, state, dispatcher, tables, tracker, snapshotter, progress, peers, confirm
            )
        self._runner = runner = Runner(
            job,
            state,
            dispatcher,
            progress,
            step_lock,
            redo_log,
            tracker,
            departure,
            checkpointer.wait_for_deferred_capture,
        )
        last_save = LastSave(
            job, state, self, dispatcher, checkpointer, snapshotter, loader, contents, progress
        )
        self._shutdown = Shutdown(
            job,
            state,
            events,
            dispatcher,
            checkpointer,
            managers,
            last_save,
            loader,
            progress,
            reporter,
            peers,
            keeper,
            departure,
            elastic,
            self._on_closed,
        )
        self._saves = Saves(job, state, checkpointer, managers, contents, progress, self._shutdown, reporter)
        self._restores = Restores(
            job, state, dispatcher, loader, snapshotter, contents, progress, redo_log, callbacks, confirm
        )

        self._local_set_up = LocalSetUp(
            job,
            state,
            self,
            dispatcher,
            markers,
            loader,
            runner,
            progress,
            redo_log,
            callbacks,
            self._rejoin_inputs,
        )
        connector = Connector(
            job,
            state,
            HealthMonitor(job, state, events, markers, peers, progress, reporter, self._echoes),
            self._local_set_up,
            PeerWaits(job, state, runner, peers, tokens, reporter.outages),
            BlockedRuns(job, runner, progress),
            confirm,
            self._recovered,
            self._handover.connection if self._handover else None,
        )
        has_snapshots = snapshotter.enabled and not contents.omissions.why_captures_fall_short
        self._protection = protection.describe(job, has_snapshots)
        contract = {**job.profile.contract, "protection": self._protection}
        role = _role(
            job, dataclasses.replace(job.profile, contract=contract), state, markers, loader, peers, clock
        )
        return Controller(state, events, role, connector, options.retry, clock)

    def _start(self, controller: Controller, is_own: bool) -> Outcome:
        job, plan, directory = self._job, self._job.plan, self._job.plan.directory
        falls_short = self._contents.omissions.why_captures_fall_short if job.owns_run else None
        if falls_short and self._snapshotter.enabled:
            self._snapshotter.disable(
                "There will be no snapshots, so a lost parameter server costs all work since the last "
                f"checkpoint. Only {type(self._contents.saver).__name__} itself can save all that it "
                f"restores: {falls_short}."
            )
        for warning in self._contents.omissions.warnings() if job.owns_run and directory else ():
            logger.warning("%s", warning)
        if self._handover is not None:
            self._runner.take_over(self._handover)
        outcome = controller.start()
        spawn("controller", controller.serve)
        if self._handover and outcome.action == "adopt" and (is_own or self._handover.has_written):
            self._dispatcher.call(self._snapshotter.secure)
        guard = self._local_set_up.start_guard
        if guard is not None and not is_own:
            self._runner.spare_late_variables(guard.narrowed(lambda holder: holder not in job.model.locals))
            self._starting = Caller(
                Kind.SCRIPT, guard=guard.narrowed(lambda holder: holder not in job.model.locals)
            )
        if directory is None:
            return outcome
        if not job.owns_run:
            directory.join(plan.is_chief)
        if (
            plan.is_chief
            and plan.resumes
            and outcome.action != "initialise"
            and isinstance(plan.saver, tf.train.Saver)
        ):
            SaverRetention(plan.saver, directory.script_path, directory.holds).inherit(directory.listed())
        if plan.is_chief and plan.schedule is not None:
            if not falls_short:
                self._checkpointer.check_route(plan.schedule.saver, directory)
            if job.model.trains:
                clear_debris(directory.local_path)
        return outcome

    def _rejoin_inputs(self, connection: Connection, outcome: Outcome) -> None:
        if self._tracker is not None:
            is_offered = self._snapshotter.enabled and not (
                self._job.coupling.coupled or self._shutdown.begun.is_set()
            )
            self._keeper.offer_snapshots(connection, is_offered)
            self._tracker.rejoin(connection, outcome)

    def _recovered(self, fault: ConnectionLost, outcome: Outcome, is_new: bool) -> None:
        repeats_step = self._runner.report_repeated_steps()
        cost = self._tracker.cost(is_new, repeats_step) if self._tracker else None
        if not self._echoes.absorb(fault, outcome, cost):
            self._reporter.recovered(fault, outcome, is_new, repeats_step, cost)

    def _retried_in_place(self, fault: ConnectionLost) -> None:
        self._recovered(fault, Outcome("retry"), is_new=False)
        self._dispatcher.call(self._local_set_up.after_retry)

    def _on_closed(self, ending: Ending) -> None:
        if ending is FINISHED and self._snapshotter.enabled:
            self._store.discard()
        if self._job.plan.is_chief:
            self._store.close()


def _store_for(job: Job, contents: Contents) -> SpoolStore:
    options, directory = job.options, job.plan.directory
    hosts = " ".join(map(job.topology.describe, job.placement.hosts))
    spool = Spool(
        options.spool_dir, directory.url if directory else job.task + hosts, options.spool_max_bytes
    )
    plain_path = directory.url if directory and not is_url(directory.url) else None
    routes = LayerRoutes(spool, plain_path, job.plan.master, job.placement, job.topology)
    find = functools.lru_cache(maxsize=None)(lambda: find_large(job.model, contents, job.host_of))
    return SpoolStore(
        spool,
        job.model.step,
        contents.signature(job.plan.script_loads),
        contents,
        LargeVariables(find, contents, routes, spool.capacity),
    )


def _role(job: Job, *arguments: Any) -> roles.Role:
    if not job.plan.is_chief:
        return Worker(*arguments, patience=Patience(job.profile, NotReadyInTime), joined_terms=terms.joined)
    if job.in_process:
        return roles.Standalone(*arguments)
    return roles.Evaluator(*arguments) if job.only_restores else Chief(*arguments, own_terms=terms.own)
