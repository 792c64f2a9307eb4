"""Keeps one working connection, and replaces it after a fault.

Callers never recover by themselves. One that meets a fault severs the link and waits. The keeper's thread
builds the next one, so recovery also happens while the script is idle or blocked.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import threading
import time
from typing import Any, Callable, Iterator, TypeVar

from ..cluster.watchdog import Watchdog
from ..errors import InitTimeoutError, RecoveryFailedError
from ..log import Reminder, logger, one_line
from ..policy import retry
from ..runtime.calls import spawn
from ..runtime.compat import tf
from ..runtime.graphs import task_of
from ..runtime.link import Link, Severed
from . import protocol
from .chief import Chief
from .classify import Meaning, classify
from .connection import Connection
from .journal import Journal, Outcome
from .loading import Loader
from .observer import Observer
from .plan import Job
from .replay import LocalSetUp
from .roles import Alone, JobOver, Parts, Restorer, Role
from .saves import Saves
from .snapshots import Snapshots
from .worker import Worker

T = TypeVar("T")

_HEARTBEAT_SECS = 1.0
_COUPLED_HEARTBEAT_SECS = 0.2
_TICK_SECS = 0.1
_CLOSE_SECS = 2.0
_MOST_DOUBTFUL_TRIES = 10
_TASK_IN_ERROR = re.compile(r"(?:remote target|From|from) (/job:\w+(?:/replica:\d+)?/task:\d+)")


class Keeper:
    def __init__(self, job: Job, session: Any) -> None:
        self.job = job
        self.over = False
        """Whether the job has ended around this task."""
        self.failure: BaseException | None = None
        self.first_outcome: Outcome | None = None
        self.guarded_threads: set[int] = set()
        """The threads that are running set-up, which must not write trained state."""
        self.recoveries = 0

        plan = job.plan
        saver = plan.schedule.saver if plan.schedule else plan.saver
        observer, journal = Observer(job), Journal(job)
        snapshots = Snapshots(job, self._confirm, saver)
        saves = Saves(job, snapshots, journal, self.call, self.fail)
        loader = Loader(job, snapshots, session, saver)
        self.parts = Parts(job, observer, journal, snapshots, saves, loader, self._end_loop)
        self.role: Role = _role_in(job)(self.parts)
        self.set_up = LocalSetUp(self.parts, self.role, session)

        self._session = session
        self._watchdog = Watchdog(job.peers, job.task, job.options.retry.give_up_after_secs)
        self._changed = threading.Condition()
        self._latest: Connection | None = None
        self._ready: Connection | None = None
        self._builder: int | None = None
        self._is_replaying = False
        self._ended = threading.Event()

    def start(self) -> Outcome:
        """Opens the first connection on the calling thread, where the script's `init_fn` expects to run."""
        try:
            self.first_outcome = self._connect(None)
        except BaseException as error:
            self.fail(error)
            raise
        self.role.started = True
        if not self.job.in_process:
            spawn("keeper", self._keep)
        return self.first_outcome

    @property
    def ready(self) -> Connection | None:
        connection = self._ready
        return connection if connection is not None and connection.link.fault is None else None

    @property
    def is_building(self) -> bool:
        """Whether the calling thread is the one that is setting up a connection."""
        return self._builder == threading.get_ident()

    def call(self, work: Callable[[Connection], T], background: bool = False) -> T:
        """Runs `work` on a working connection, and again on the next one after a fault."""
        if self.is_building:
            assert self._latest is not None
            return work(self._latest)
        connection = self.ready or self._wait_for_connection(background)
        try:
            return work(connection)
        except Exception as error:
            first: list[Exception] = [error]
            fault = self._fault_from(error)
        doubts = itertools.count()
        in_place = False

        def attempt() -> T:
            nonlocal connection
            if first:
                raise first.pop()
            connection = self.ready or self._wait_for_connection(background)
            return work(connection)

        def should_retry(error: BaseException) -> bool:
            nonlocal in_place
            meaning = self._judge(error, connection.link, doubts)
            in_place = meaning is Meaning.PASSING or self.job.in_process
            if meaning is not Meaning.BUG and not in_place:
                connection.link.sever(self._fault_from(error))
            return meaning is not Meaning.BUG

        try:
            result = retry(self.job.options.retry, attempt, should_retry, what=f"a run of {self.job.where}")
        except RecoveryFailedError as error:
            self.fail(error)
            raise
        if in_place:
            step = self.parts.observer.step
            self.parts.journal.recovered(fault, Outcome("retry", step), step)
            self._tell_user()
        return result

    def fail(self, error: BaseException) -> None:
        """Ends the session. Every waiting and later call raises `error`."""
        with self._changed:
            if self.failure is not None:
                return
            self.failure, self._ready = error, None
            self._ended.set()
            self._changed.notify_all()
            if self._latest is not None:
                self._latest.link.sever(Severed(one_line(error)))

    def close(self) -> None:
        self.fail(RuntimeError("Attempted to use a closed Session."))
        if self._latest is not None:
            self._latest.link.closed.wait(_CLOSE_SECS)

    def _wait_for_connection(self, background: bool) -> Connection:
        with self._changed:
            while True:
                if self.failure is not None:
                    raise self.failure
                connection = self.ready
                if connection is None and background and self._is_replaying:
                    # A hook that is being replayed may wait for a queue runner's input.
                    connection = self._latest
                if connection is not None and connection.link.fault is None:
                    return connection
                if (background or isinstance(threading.current_thread(), tf.train.LooperThread)) and (
                    self.job.plan.is_stopping()
                ):
                    raise _stopped()
                self._changed.wait(_TICK_SECS)

    def _judge(self, error: BaseException, link: Link, doubts: Iterator[int]) -> Meaning:
        """Settles what `classify` leaves open, as `BUG`, `TRANSPORT` or `PASSING`."""
        job = self.job
        if error is self.failure:
            return Meaning.BUG
        meaning = classify(error, job.options.retry, frozenset(job.placement.visible))
        if meaning is Meaning.PROBABLY_TRANSPORT:
            stopping = isinstance(error, tf.errors.CancelledError) and job.plan.is_stopping()
            return Meaning.BUG if stopping or next(doubts) >= _MOST_DOUBTFUL_TRIES else Meaning.TRANSPORT
        if meaning is Meaning.ASK_THE_MARKERS:
            try:
                self._confirm(link)
            except (Severed, tf.errors.OpError):
                return Meaning.TRANSPORT
            return Meaning.BUG
        return meaning

    def _confirm(self, link: Link) -> None:
        """Raises unless the servers still hold what this link set up for."""
        if not self.job.in_process:
            joined = self.role.joined
            markers = self.job.board.look(link, slots=False).markers
            if joined is not None and not protocol.is_current(markers, joined):
                raise Severed("The servers' state changed")

    def _fault_from(self, error: BaseException) -> Severed:
        fault = Severed.by(error)
        named = map(task_of, _TASK_IN_ERROR.findall(str(getattr(error, "message", ""))))
        fault.where = fault.where or next((task for task in named if task != self.job.task), "")
        return fault

    def _keep(self) -> None:
        try:
            while self.failure is None:
                assert self._latest is not None
                link = self._latest.link
                while not link.severed.wait(_TICK_SECS):
                    if self.job.plan.is_stopping():
                        link.abort_background(_stopped(), older_than_secs=_TICK_SECS)
                assert link.fault is not None
                step_before = self.parts.observer.step
                outcome = self._connect(link.fault)
                self.recoveries += 1
                self.parts.journal.recovered(link.fault, outcome, step_before)
                self._publish()
        except JobOver as over:
            logger.warning("%s %s stops.", over, self.job.task)
            self._end_loop()
            self.fail(tf.errors.OutOfRangeError(None, None, str(over)))
        except BaseException as error:
            if self.failure is None:
                logger.error("%s", error)
            self.fail(error)

    def _connect(self, fault: Severed | None) -> Outcome:
        job, policy = self.job, self.job.options.retry
        by_hand = dict(self.parts.observer.set_up)
        doubts = itertools.count()
        began = time.monotonic() if fault is None else fault.since

        def attempt() -> Outcome:
            self._pause(0)
            if fault is None:
                limit = (
                    policy.give_up_after_secs
                    if job.plan.is_chief
                    else min(policy.give_up_after_secs, job.plan.max_wait_secs)
                )
                self._watchdog.wait_for_peers(limit, InitTimeoutError, self._pause)
            else:
                remaining = policy.give_up_after_secs - (time.monotonic() - began)
                with _caused_by(fault):
                    missed = self._watchdog.wait_for_peers(remaining, RecoveryFailedError, self._pause)
                fault.where = missed or fault.where
            return self._build(by_hand, is_recovery=fault is not None)

        def should_retry(error: BaseException) -> bool:
            if self._latest is None or self._judge(error, self._latest.link, doubts) is Meaning.BUG:
                return False
            logger.debug("%s could not set up its session (%s).", job.task, one_line(error))
            self._latest.link.sever(self._fault_from(error))
            return True

        outcome = retry(
            policy, attempt, should_retry, what=f"opening a session for {job.where}", sleep=self._pause
        )
        self.role.set_up_done()
        return outcome

    def _build(self, by_hand: dict[Any, Any], is_recovery: bool) -> Outcome:
        job, observer, previous = self.job, self.parts.observer, self._latest
        if previous is not None and job.coupling.coupled:
            # Our old step has to be cancelled on the servers before anyone drains the tokens.
            previous.link.closed.wait(_CLOSE_SECS)
        connection = Connection(job, observer)
        link = connection.link
        with self._changed:
            self._latest, self.role.joined = connection, None
            if self.failure is not None:
                link.sever(Severed(one_line(self.failure)))
            # At the start, init_fn may run threads of its own.
            self._ready = None if is_recovery else connection
        observer.waits.clear()
        observer.set_up = {}
        if not job.in_process:
            spawn("watchdog", lambda: self._watch(link))
        self._builder, observer.setting_up = threading.get_ident(), True
        try:
            with job.plan.graph.as_default():
                # Once both sessions exist on a server, its restart fails them instead of going unnoticed.
                link.register_graph()
                outcome = self.role.establish(connection)
                observer.step = outcome.step
                self.set_up.run_local_init(link, guarded=outcome.continues or is_recovery)
                if is_recovery:
                    self._is_replaying = True
                    with self.guarding():
                        self.set_up.replay(connection, by_hand)
                        self._tell_user()
                elif outcome.action == "adopt":
                    self.parts.loader.resume_inputs(link)
                self._confirm(link)
        finally:
            self._builder, observer.setting_up, self._is_replaying = None, False, False
            observer.set_up = {**by_hand, **observer.set_up}
        return outcome

    def _publish(self) -> None:
        with self._changed:
            if self.failure is None:
                self._ready = self._latest
            self._changed.notify_all()

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        self.guarded_threads.add(threading.get_ident())
        try:
            yield
        finally:
            self.guarded_threads.discard(threading.get_ident())

    def _watch(self, link: Link) -> None:
        role, observer = self.role, self.parts.observer
        interval = _COUPLED_HEARTBEAT_SECS if self.job.coupling.coupled else _HEARTBEAT_SECS

        unused = set(self.job.placement.visible) - set(self.job.placement.used)
        reminder = Reminder(30.0)

        def heartbeat() -> None:
            joined, advances = role.joined, observer.advances
            view = role.look(link)
            if joined is not None and link.fault is None:
                role.react(link, view)
                observer.correct_step(view.step, advances)

        try:
            while not link.severed.wait(interval * self.job.crowding):
                self._watchdog.beat(link, heartbeat, unused)
                if self._is_replaying:
                    reminder.remind("a hook's after_create_session, or on_recover, to return")
        except (Severed, tf.errors.OpError) as error:
            link.sever(self._fault_from(error))
        except Exception as error:
            if link.fault is None:
                logger.error("%s", error)
                self.fail(error)

    def _tell_user(self) -> None:
        if self.job.options.on_recover is not None:
            self.job.options.on_recover(self._session)

    def _pause(self, seconds: float) -> None:
        if self._ended.wait(seconds):
            assert self.failure is not None
            raise self.failure

    def _end_loop(self) -> None:
        self.over = True
        self.job.plan.request_stop()


def _role_in(job: Job) -> Callable[[Parts], Role]:
    if not job.plan.is_chief:
        return Worker
    if job.in_process:
        return Alone
    return Restorer if job.only_restores else Chief


def _stopped() -> Exception:
    return tf.errors.CancelledError(None, None, "The session is stopping.")


@contextlib.contextmanager
def _caused_by(fault: Severed) -> Iterator[None]:
    try:
        yield
    except RecoveryFailedError as error:
        raise error from (error.__cause__ or fault.__cause__ or fault)
