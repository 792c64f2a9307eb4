"""Keeps one working connection, and replaces it after a fault.

Callers never recover by themselves. One that meets a fault severs the link and waits. The keeper's thread
builds the next one, so recovery also happens while the script is idle or blocked.
"""

from __future__ import annotations

import threading
from typing import Any, Callable, TypeVar

from ..calls import spawn
from ..errors import RecoveryFailedError
from ..log import logger
from ..policy import retry
from ..runtime.compat import tf
from .builder import CLOSE_SECS, Builder
from .checkpointer import Checkpointer
from .chief import Chief
from .classify import Meaning
from .connection import Connection
from .current import TICK_SECS, Current, stopped
from .journal import Journal, Outcome
from .judge import Judge, fault_from
from .loading import Loader
from .observer import Observer
from .plan import Job
from .replay import LocalSetUp
from .roles import Alone, JobOver, Parts, Restorer, Role
from .snapshots import Snapshots
from .worker import Worker

T = TypeVar("T")


class Keeper:
    def __init__(self, job: Job, session: Any) -> None:
        self.job = job
        self.over = False
        """Whether the job has ended around this task."""
        self.first_outcome: Outcome | None = None
        self.recoveries = 0
        self.current = Current(job.plan.is_stopping)

        plan = job.plan
        saver = plan.schedule.saver if plan.schedule else plan.saver
        observer, journal = Observer(job), Journal(job)
        snapshots = Snapshots(job, observer, lambda link: self.role.confirm(link), saver)
        checkpointer = Checkpointer(job, snapshots, observer, journal, self)
        loader = Loader(job, snapshots, session, saver)
        self.parts = Parts(job, observer, journal, snapshots, checkpointer, loader, self._end_loop)
        self.role: Role = _role_in(job)(self.parts)
        self.set_up = LocalSetUp(self.role)
        self.session = session
        self._builder = Builder(self.role, self.set_up, self.current, self._tell_user)

    def start(self) -> Outcome:
        """Opens the first connection on the calling thread, where the script's `init_fn` expects to run."""
        try:
            self.first_outcome = self._builder.connect(None)
        except BaseException as error:
            self.current.fail(error)
            raise
        self.role.started = True
        if not self.job.in_process:
            spawn("keeper", self._keep)
        return self.first_outcome

    @property
    def is_building(self) -> bool:
        """Whether the calling thread is the one that is setting up a connection."""
        return self._builder.thread == threading.get_ident()

    def call(self, work: Callable[[Connection], T], background: bool = False) -> T:
        """Runs `work` on a working connection, and again on the next one after a fault."""
        current = self.current
        if self.is_building:
            assert current.latest is not None
            return work(current.latest)
        connection = current.ready or current.wait(background)
        try:
            return work(connection)
        except Exception as error:
            first = error
        return self._call_again(work, background, connection, first)

    def close(self) -> None:
        self.current.fail(RuntimeError("Attempted to use a closed Session."))
        if self.current.latest is not None:
            self.current.latest.link.closed.wait(CLOSE_SECS)

    def _call_again(
        self, work: Callable[[Connection], T], background: bool, connection: Connection, first: Exception
    ) -> T:
        job, current = self.job, self.current
        observer, fault = self.parts.observer, fault_from(first, job.task)

        def progress() -> int:
            # One call, such as an enqueue, may block through hours of training and any number of faults.
            return observer.runs_made if background else observer.steps_made

        judge = Judge(self.role, current, progress)
        unjudged, in_place = [first], False

        def attempt() -> T:
            nonlocal connection
            if unjudged:
                raise unjudged.pop()
            connection = current.wait(background)
            return work(connection)

        def should_retry(error: BaseException) -> bool:
            nonlocal in_place
            meaning = judge.meaning(error, connection.link)
            in_place = meaning is Meaning.PASSING or job.in_process
            if meaning is not Meaning.BUG and not in_place:
                connection.link.sever(fault_from(error, job.task))
            return meaning is not Meaning.BUG

        try:
            what = f"a run of {job.where}"
            result = retry(job.options.retry, attempt, should_retry, what=what, progress=progress)
        except RecoveryFailedError as error:
            current.fail(error)
            raise
        if in_place:
            self.parts.journal.recovered(fault, Outcome("retry", observer.step), observer.step)
            self._tell_user()
        return result

    def _keep(self) -> None:
        current = self.current
        try:
            while current.failure is None:
                assert current.latest is not None
                link = current.latest.link
                while not link.severed.wait(TICK_SECS):
                    if self.job.plan.is_stopping():
                        link.abort_background(stopped(), older_than_secs=TICK_SECS)
                assert link.fault is not None
                step_before = self.parts.observer.step
                outcome = self._builder.connect(link.fault)
                self.recoveries += 1
                self.parts.journal.recovered(link.fault, outcome, step_before)
                current.publish()
        except JobOver as over:
            logger.warning("%s %s stops.", over, self.job.task)
            self._end_loop()
            current.fail(tf.errors.OutOfRangeError(None, None, str(over)))
        except BaseException as error:
            if current.failure is None:
                logger.error("%s", error)
            current.fail(error)

    def _tell_user(self) -> None:
        if self.job.options.on_recover is not None:
            self.job.options.on_recover(self.session)

    def _end_loop(self) -> None:
        self.over = True
        self.job.plan.request_stop()


def _role_in(job: Job) -> Callable[[Parts], Role]:
    if not job.plan.is_chief:
        return Worker
    if job.in_process:
        return Alone
    return Restorer if job.only_restores else Chief
