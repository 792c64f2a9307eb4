"""Gives each call a working connection, and tries it again after a fault.

A caller never recovers by itself. It tells the controller, and waits for the next epoch.
"""

from __future__ import annotations

from typing import Any, Callable, TypeVar

from ..calls import ConnectionLost
from ..errors import RecoveryFailedError
from ..policy import retry
from ..recovery.event_queue import EventQueue
from ..recovery.roles import JobOver
from ..recovery.state import Phase, RunState, SharedState
from ..runtime.compat import tf
from ..runtime.connection import Connection
from .caller import SCRIPT, Caller, Kind
from .classify import Meaning, Triage, fault_from
from .job import Job
from .progress import Progress

T = TypeVar("T")

TICK_SECS = 0.1
# A session remembers for good that it failed to prepare a set of fetches.
_MOST_TRIES_IN_ONE_SESSION = 3


def stopped() -> Exception:
    return tf.errors.CancelledError(None, None, "The session is stopping.")


class Dispatcher:
    def __init__(
        self,
        job: Job,
        state: SharedState,
        events: EventQueue,
        progress: Progress,
        confirm: Callable[[Connection], None],
        retried_in_place: Callable[[ConnectionLost], None],
    ) -> None:
        self.is_joining_threads = False
        """Whether the script waits for its other threads to end, so that none may wait for a recovery."""
        self._job, self._state, self._events, self._progress = job, state, events, progress
        self._confirm, self._retried_in_place = confirm, retried_in_place

    def call(self, work: Callable[[Connection], T], caller: Caller = SCRIPT) -> T:
        if caller.connection is not None:
            return work(caller.connection)
        seen = self._state.now
        if seen.phase is not Phase.RUNNING or seen.connection.fault is not None:
            seen = self._wait(caller, 0)
        try:
            return work(seen.connection)
        except Exception as error:
            first = error
        return self._call_again(work, caller, seen, first)

    def record(self, caller: Caller, **facts: Any) -> None:
        """Returns once a successor would find them."""
        self.call(lambda _: self._events.request(lambda role: role.record(**facts)).result(), caller)

    def _wait(self, caller: Caller, after_epoch: int) -> RunState:
        is_background = caller.kind is Kind.BACKGROUND
        with self._state.changed:
            while True:
                self._raise_if_ended()
                now = self._state.now
                # A hook that runs again may wait for a queue runner's input.
                is_open = now.phase is Phase.RUNNING or (is_background and now.phase is Phase.HOOKS)
                if is_open and now.epoch > after_epoch and now.connection.fault is None:
                    return now
                if self.is_joining_threads or (is_background and self._job.plan.is_stopping()):
                    raise stopped()
                self._state.changed.wait(TICK_SECS)

    def _raise_if_ended(self) -> None:
        failure = self._events.failure
        if isinstance(failure, JobOver):
            raise tf.errors.OutOfRangeError(None, None, str(failure))
        if failure is not None:
            raise failure

    def _call_again(
        self, work: Callable[[Connection], T], caller: Caller, seen: RunState, first: Exception
    ) -> T:
        job, counts = self._job, self._progress

        def progress() -> int:
            # One call, such as an enqueue, may block through hours of training and any number of faults.
            return counts.runs_made if caller.kind is Kind.BACKGROUND else counts.steps_made

        triage, unjudged = Triage(job, self._confirm, progress), [first]
        failures: list[Any] = []
        in_place = is_refused = False

        def attempt() -> T:
            nonlocal seen, is_refused
            if unjudged:
                raise unjudged.pop()
            is_refused = True
            seen = self._wait(caller, 0 if in_place else seen.epoch)
            is_refused = False
            return work(seen.connection)

        def should_retry(error: BaseException) -> bool:
            nonlocal in_place
            meaning = Meaning.BUG if is_refused else triage.meaning(error, seen.connection)
            in_place = meaning is Meaning.PASSING or job.in_process
            if meaning is Meaning.BUG:
                return False
            # The session's end cuts off the calls in flight, and `on_retry` must not take that for a fault.
            self._raise_if_ended()
            if not in_place:
                fault = fault_from(error, job.task)
                if fault is not error:
                    failures[:] = [each for each in failures if each == (seen.connection, progress())]
                    failures.append((seen.connection, progress()))
                    fault.needs_new_session |= len(failures) >= _MOST_TRIES_IN_ONE_SESSION
                self._events.post_fault(seen, fault)
            return True

        def sleep(seconds: float) -> None:
            # The controller paces the other tries.
            self._events.ended.wait(seconds if in_place else 0)

        try:
            what = f"a run of {job.where}"
            result = retry(
                job.options.retry, attempt, should_retry, what=what, sleep=sleep, progress=progress
            )
        except RecoveryFailedError as error:
            self._events.end(error)
            raise
        if in_place:
            self._retried_in_place(fault_from(first, job.task))
        return result
