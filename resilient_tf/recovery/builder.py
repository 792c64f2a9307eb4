"""Opens a connection, sets it up, and has it watched."""

from __future__ import annotations

import threading
import time
from typing import Any, Callable

from ..calls import spawn
from ..cluster.watchdog import Watchdog
from ..errors import InitTimeoutError, RecoveryFailedError
from ..log import Reminder, logger, one_line
from ..policy import retry
from ..runtime.compat import tf
from ..runtime.link import Link, Severed
from .classify import Meaning
from .connection import Connection
from .current import Current
from .journal import Outcome
from .judge import Judge, fault_from
from .replay import LocalSetUp
from .roles import Role

CLOSE_SECS = 2.0
_HEARTBEAT_SECS = 1.0
_COUPLED_HEARTBEAT_SECS = 0.2


class Builder:
    def __init__(
        self, role: Role, set_up: LocalSetUp, current: Current, tell_user: Callable[[], None]
    ) -> None:
        self.thread: int | None = None
        """The one that is setting up a connection."""
        self._role, self._parts, self._job = role, role.parts, role.job
        self._set_up, self._current, self._tell_user = set_up, current, tell_user
        self._watchdog = Watchdog(role.job.peers, role.job.task, role.job.options.retry.give_up_after_secs)

    def connect(self, fault: Severed | None) -> Outcome:
        """Tries until one is set up. `fault` is what ended the last, if there was one."""
        job, current = self._job, self._current
        by_hand = dict(self._parts.observer.set_up)
        judge = Judge(self._role, current)

        def attempt() -> Outcome:
            current.pause(0)
            self._wait_for_peers(fault)
            return self._build(by_hand, is_recovery=fault is not None)

        def should_retry(error: BaseException) -> bool:
            if current.latest is None or judge.meaning(error, current.latest.link) is Meaning.BUG:
                return False
            logger.debug("%s could not set up its session (%s).", job.task, one_line(error))
            current.latest.link.sever(fault_from(error, job.task))
            return True

        what = f"opening a session for {job.where}"
        outcome = retry(job.options.retry, attempt, should_retry, what=what, sleep=current.pause)
        self._role.set_up_done()
        return outcome

    def _wait_for_peers(self, fault: Severed | None) -> None:
        plan, limit = self._job.plan, self._job.options.retry.give_up_after_secs
        if fault is None:
            limit = limit if plan.is_chief else min(limit, plan.max_wait_secs)
            self._watchdog.wait_for_peers(limit, InitTimeoutError, self._current.pause)
            return
        remaining = limit - (time.monotonic() - fault.since)
        try:
            missed = self._watchdog.wait_for_peers(remaining, RecoveryFailedError, self._current.pause)
        except RecoveryFailedError as error:
            raise error from (error.__cause__ or fault.__cause__ or fault)
        fault.where = missed or fault.where

    def _build(self, by_hand: dict[Any, Any], is_recovery: bool) -> Outcome:
        job, observer, current = self._job, self._parts.observer, self._current
        if current.latest is not None and job.coupling.coupled:
            # Our old step has to be cancelled on the servers before anyone drains the tokens.
            current.latest.link.closed.wait(CLOSE_SECS)
        connection = Connection(job, observer)
        link, self._role.joined = connection.link, None
        # At the start, init_fn may run threads of its own.
        current.replace(connection, ready=not is_recovery)
        observer.waits.clear()
        observer.set_up = {}
        if not job.in_process:
            spawn("watchdog", lambda: self._watch(link))
        self.thread, observer.setting_up = threading.get_ident(), True
        try:
            with job.plan.graph.as_default():
                # Once both sessions exist on a server, its restart fails them instead of going unnoticed.
                link.register_graph()
                outcome = self._role.establish(connection)
                if is_recovery and outcome.action not in ("restore", "initialise"):
                    observer.step = outcome.step
                else:
                    observer.start_from(outcome.step, after_fault=is_recovery)
                self._set_up.run_local_init(link, guarded=outcome.continues or is_recovery)
                if is_recovery:
                    current.is_replaying = True
                    with self._set_up.guard.applies.raised():
                        self._set_up.replay(connection, by_hand)
                        self._tell_user()
                elif outcome.action == "adopt":
                    self._parts.loader.resume_inputs(link)
                self._role.confirm(link)
        finally:
            self.thread, observer.setting_up, current.is_replaying = None, False, False
            observer.set_up = {**by_hand, **observer.set_up}
        return outcome

    def _watch(self, link: Link) -> None:
        job, role, observer = self._job, self._role, self._parts.observer
        interval = _COUPLED_HEARTBEAT_SECS if job.coupling.coupled else _HEARTBEAT_SECS
        unused = set(job.placement.visible) - set(job.placement.used)
        reminder = Reminder(30.0)

        def heartbeat() -> None:
            joined, advances = role.joined, observer.advances
            view = role.look(link)
            if joined is not None and link.fault is None:
                role.react(link, view)
                observer.correct_step(view.step, advances)

        try:
            while not link.severed.wait(interval * job.crowding):
                self._watchdog.beat(link, heartbeat, unused)
                if self._current.is_replaying:
                    reminder.remind("a hook's after_create_session, or on_recover, to return")
        except (Severed, tf.errors.OpError) as error:
            link.sever(fault_from(error, job.task))
        except Exception as error:
            if link.fault is None:
                logger.error("%s", error)
                self._current.fail(error)
