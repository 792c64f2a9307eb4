"""Ties an iterator over an elastic dataset to the queue, through a session's steps and faults."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
import time
from typing import Any, Callable, NamedTuple

from ...calls import ConnectionLost, spawn
from ...log import Reminder, logger
from ...runtime import preemption
from ...runtime.compat import tf
from ...runtime.connection import Connection
from ..pipeline import Pipeline, Start
from . import heartbeat, unreadable
from .leases import Lessee, Watch
from .passes import Pass
from .queue import Head, Membership, Survey, WorkQueue
from .route import Route
from .store import TableStore

_TRANSPORT = ConnectionLost, tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError
_POLLS_PER_LEASE = 200
_LOOKS_PER_LEASE = 5


class Setting(NamedTuple):
    task: str
    is_chief: bool
    workers: int
    lease_secs: float
    store: TableStore
    may_wait: Callable[[float], bool]
    """Whether a worker that has had no item for so long should stay for those that others may hand back."""
    report: Callable[[WorkQueue, Survey, int, bool], None]


@dataclasses.dataclass
class _Round:
    queue_id: str = ""
    number: int = 0
    has_run_out: bool = False
    cuts: int = 0


# These outlast a session, since a script may open one for each epoch.
_rounds: dict[str, _Round] = collections.defaultdict(_Round)
_earlier_digests: set[str] = set()


class ElasticCursor:
    """Whatever goes wrong, the cure is one: hand back, join anew, and start the pipeline again."""

    why_not_kept = None
    passes_begun = 0

    def __init__(self, pipeline: Pipeline, start: Start, route: Route, setting: Setting) -> None:
        self.pipeline, self.start, self.route, self._setting = pipeline, start, route, setting
        self.take: Any = None
        """The op that the script takes batches with."""
        source = route.source
        self._queue = WorkQueue(
            setting.store, source.items, source.slot, source.name, setting.task, setting.is_chief
        )
        self._watch = Watch(self._queue, setting.lease_secs, time.monotonic)
        self._suspects = unreadable.Suspects(source)
        self._round = _rounds[source.name]
        self._pass: Pass | None = None
        self._has_taken = False
        """Since the script last started the iterator."""
        self._local = threading.local()
        self._lock = threading.Lock()
        self._round.cuts = 0
        self._advance_round()

    @property
    def will_end(self) -> bool:
        return self.route.source.items.per_round is not None

    @property
    def has_begun(self) -> bool:
        return self._pass is not None

    @property
    def has_run_out(self) -> bool:
        return self.has_begun and self._round.has_run_out

    def note_start(self, start: Start, route: Route, is_recovery: bool) -> None:
        self.start, self.route = start, route
        self.note_interruption()
        if not is_recovery:
            self._round.cuts += self._has_taken and not self._round.has_run_out
            self._has_taken = False
            self._advance_round()

    def note_interruption(self) -> None:
        """The iterator has been given another dataset, or has gone with its session."""
        if self._pass is not None:
            self._pass.lessee.is_broken = True

    def begin(self, connection: Connection, is_step: bool, is_retry: bool) -> bool:
        if preemption.received():
            threading.Event().wait()  # The items have gone back, and the process is about to exit.
        self._setting.store.connection = connection
        with self._lock:
            own = self._pass
            if own is not None:
                own.confirm_fetched()
                # The try that failed may have taken a batch.
                own.lessee.is_broken |= is_retry and getattr(self._local, "own", None) is own
            if own is None or not own.lessee.may_train():
                own = self._open(connection)
            own.begin()
            self._has_taken = True
        self._local.own, self._local.is_step = own, is_step
        return True

    def end(self, connection: Connection, count: int, counts: bool, error: BaseException | None) -> None:
        own = self._local.own
        own.lessee.is_broken |= isinstance(error, _TRANSPORT)
        own.end(0 if error else count * self.route.elements_per_take, self._local.is_step)

    def explain(self, error: BaseException) -> BaseException:
        """An error in the input gets the name of its item."""
        is_other = isinstance(
            error, (tf.errors.OutOfRangeError, tf.errors.DeadlineExceededError, *_TRANSPORT)
        )
        if is_other or not unreadable.is_from(self.take, error):
            return error
        lessee = self._local.own.lessee
        named = self._suspects.blame(lessee, error)
        with contextlib.suppress(*_TRANSPORT):
            lessee.renew()
        return named

    def has_more(self, connection: Connection) -> bool:
        """After `OutOfRangeError`. It waits while others hold items, since they may die with them."""
        own = self._local.own
        lessee = own.lessee
        if lessee.is_broken:
            return True
        if not lessee.is_exhausted or self._gives_batch(connection):
            lessee.is_broken = True  # Something else has ended.
            return False
        while not own.wait_for_steps(0.1):
            connection.pause(0)
        if lessee.is_broken:
            return True
        lessee.ledger.note_drained()
        lessee.leave()
        has_more = self._wait_for_items(connection, lessee.membership)
        self._round.has_run_out = not has_more
        return has_more

    def hand_back(self, has_failed: bool) -> None:
        if self._pass is None:
            return
        self._pass.hand_back(has_failed)
        if self._setting.is_chief:
            survey = self._look(is_last=True)
            held = sum(each.held for each in survey.holders.values())
            unfinished = held + survey.head.returned + survey.head.set_aside
            if unfinished and (self.has_run_out or self._pass.lessee.is_exhausted):
                logger.warning(
                    "The chief ends with %d items of the elastic dataset trained only in part.", unfinished
                )

    def close(self) -> None:
        if self._pass is not None:
            self._pass.lessee.is_broken = True
            self._pass.lessee.has_left.set()

    def _advance_round(self) -> None:
        self._round.number += self._round.has_run_out
        self._round.has_run_out = False

    def _open(self, connection: Connection) -> Pass:
        setting, source = self._setting, self.route.source
        if self._pass is not None:
            self._pass.hand_back()
        elif self.route.unknown_stage:
            logger.warning(
                "%s hides which records of the elastic dataset a step has trained, so a worker's items count "
                "as done only when the queue is empty, and a fault repeats them all. "
                "Move that stage into the `read` function.",
                self.route.unknown_stage,
            )
        resumes = source.is_repeatable and not self.route.may_reorder
        lessee = Lessee(self._queue, self._join, resumes, setting.lease_secs, time.monotonic)
        self._pass = own = Pass(lessee)
        look_secs = setting.lease_secs / _LOOKS_PER_LEASE * (1 if setting.is_chief else setting.workers)
        spawn("leases", lambda: heartbeat.beat(own, self._look, setting.lease_secs, look_secs))
        source.attach(lessee)
        try:
            self.pipeline.restart(connection, self.start, 0)
        except BaseException:
            lessee.is_broken = True
            raise
        return own

    def _join(self) -> Membership:
        own, digest = self._round, self.route.source.items.digest

        def round_for(head: Head) -> int:
            return own.number if head.id == own.queue_id else head.round

        membership = self._queue.join(round_for, _earlier_digests, own.cuts)
        own.queue_id, own.number, own.has_run_out = membership.queue_id, membership.round, False
        _earlier_digests.add(digest)
        return membership

    def _look(self, is_last: bool = False) -> Survey:
        survey = self._watch.look()
        self._setting.report(self._queue, survey, self._round.number, is_last)
        return survey

    def _gives_batch(self, connection: Connection) -> bool:
        try:
            self.pipeline.take(connection)
        except tf.errors.OutOfRangeError:
            return False
        return True

    def _wait_for_items(self, connection: Connection, membership: Membership) -> bool:
        reminder = Reminder(self._setting.lease_secs * 3)
        while True:
            survey = self._look()
            if survey.head.id != membership.queue_id or self._queue.has_work(survey.head, membership.round):
                return True
            holding = [task for task, holder in survey.holders.items() if holder.held]
            if (
                not holding
                or survey.head.round > membership.round
                or not self._setting.may_wait(reminder.waited)
            ):
                return False
            reminder.remind(f"the last items, which {', '.join(holding)} may yet hand back")
            connection.pause(self._setting.lease_secs / _POLLS_PER_LEASE + min(reminder.waited / 20, 1.0))
