"""Owns the `RunState`, and takes the session from phase to phase.

Other threads only post events. So recovery also happens while the script is idle or blocked.
"""

from __future__ import annotations

from concurrent import futures
from typing import TYPE_CHECKING

from ..calls import ConnectionLost
from ..clock import Clock
from ..cluster.markers import View
from ..log import logger, one_line
from ..policy import RetryPolicy, retry
from .event_queue import EventQueue, Request
from .roles import JobOver, Role
from .state import Outcome, Phase, SharedState

if TYPE_CHECKING:
    from .interfaces import Connection, Connector

# gRPC takes about a second to dial again. A session that is dead for much longer is not worth keeping.
_CHECK_SECS = 10.0
_CHECK_POLL_SECS = 0.02


class Controller:
    """Until `start` returns, its thread is the script's, where `init_fn` expects to run."""

    def __init__(
        self,
        state: SharedState,
        events: EventQueue,
        role: Role,
        connector: Connector,
        policy: RetryPolicy,
        clock: Clock,
    ) -> None:
        self._state, self._events, self._role = state, events, role
        self._connector, self._policy, self._clock = connector, policy, clock

    def start(self) -> Outcome:
        try:
            outcome = self._connect(None)
        except BaseException as error:
            self._close(error)
            raise
        self._state.update(phase=Phase.RUNNING, start=outcome)
        return outcome

    def serve(self) -> None:
        try:
            while True:
                self.handle_next_event()
        except JobOver as over:
            logger.warning("%s %s stops.", over, self._role.profile.task)
            self._state.end_loop()
            self._close(over)
        except BaseException as error:
            if self._events.failure is None:
                logger.error("%s", error)
            self._close(error)

    def handle_next_event(self) -> None:
        try:
            self._handle(self._events.take())
        except Exception as error:
            fault = (
                None if self._events.failure else self._connector.triage()(error, self._state.now.connection)
            )
            if fault is None:
                raise
            self._recover(fault)

    def _handle(self, event: ConnectionLost | View | Request | None) -> None:
        if isinstance(event, Request):
            try:
                event.outcome.set_result(event.work(self._role))
            except Exception as error:
                event.outcome.set_exception(error)
        self._pause(0)
        if isinstance(event, ConnectionLost):
            raise event
        if isinstance(event, View):
            connection = self._state.now.connection
            self._role.react(connection, event)
            self._role.miss(self._connector.inspect(connection, event), event)

    def _recover(self, fault: ConnectionLost) -> None:
        old = self._state.now.connection
        self._state.update(phase=Phase.CHECKING)
        fault = old.suspend(fault)
        outcome = self._check(old, fault)
        is_new = outcome is None
        if outcome is None:
            old.abandon(fault)
            outcome = self._connect(fault)
        self._connector.recovered(fault, outcome, is_new)
        self._state.update(phase=Phase.RUNNING, recoveries=self._state.now.recoveries + 1)

    def _check(self, connection: Connection, fault: ConnectionLost) -> Outcome | None:
        """Takes the connection up again if the same servers answer on it. Its calls in flight go on."""
        connector, deadline = self._connector, None
        while not (fault.needs_new_session or connection.fault or self._role.must_regroup):
            connector.wait_for_peers(fault, self._pause, for_new_session=False)
            deadline = deadline or self._clock.now() + _CHECK_SECS
            connection.resume()
            try:
                connector.watching(connection, lambda: self._role.confirm(connection))
                self._state.update(phase=Phase.HOOKS, epoch=self._state.now.epoch + 1)
                self._role.resume(connection)
                outcome = Outcome("rejoin", continues=True)
                self._await(connector.set_up(Phase.HOOKS, connection, outcome, is_new=False))
                return outcome
            except Exception as error:
                again = None if self._events.failure else connector.triage()(error, connection)
                if again is None:
                    raise
                is_checking = self._state.now.phase is Phase.CHECKING
                if again.needs_new_session or not is_checking or self._clock.now() > deadline:
                    break
            self._pause(_CHECK_POLL_SECS)
        return None

    def _connect(self, fault: ConnectionLost | None) -> Outcome:
        """Tries until a new connection is set up. `fault` is what ended the last, if there was one."""
        state, connector, fault_in = self._state, self._connector, self._connector.triage()
        failures: list[ConnectionLost] = []

        def attempt() -> Outcome:
            state.update(phase=Phase.CONNECTING, marker=None)
            if fault and failures:
                connector.after_failed_set_up(failures.pop())
            self._pause(0)
            connector.wait_for_peers(fault, self._pause, for_new_session=True)
            connection = connector.open(state.now.connection)
            state.update(connection=connection, epoch=state.now.epoch + 1)
            self._pause(0)
            connector.prepare(connection)
            outcome = self._role.establish(connection)
            for phase in (Phase.LOCAL_SETUP, Phase.HOOKS) if fault else (Phase.LOCAL_SETUP,):
                state.update(phase=phase)
                self._await(connector.set_up(phase, connection, outcome, is_new=True))
            self._role.confirm(connection)
            return outcome

        def should_retry(error: BaseException) -> bool:
            connection = state.now.connection
            lost = None if self._events.failure or not connection else fault_in(error, connection)
            if lost is not None:
                logger.debug(
                    "%s could not set up its session (%s).", self._role.profile.task, one_line(error)
                )
                connection.abandon(lost)
                failures[:] = [lost]
            return lost is not None

        what = f"opening a session for {self._role.profile.where}"
        outcome = retry(
            self._policy, attempt, should_retry, what=what, sleep=self._pause, now=self._clock.now
        )
        self._role.set_up_done()
        return outcome

    def _await(self, set_up: futures.Future[None]) -> None:
        """Set-up may wait for other workers, so heartbeats are handled meanwhile."""
        if not set_up.done():
            set_up.add_done_callback(lambda _: self._events.wake())
        while not set_up.done():
            self._handle(self._events.take())
        set_up.result()

    def _pause(self, seconds: float) -> None:
        if self._events.ended.is_set() or (seconds and self._clock.sleep(seconds, self._events.ended)):
            assert self._events.failure is not None
            raise self._events.failure

    def _close(self, error: BaseException) -> None:
        self._events.end(error)
        self._state.update(phase=Phase.CLOSING)
        while not self._events.is_empty():
            event = self._events.take()
            if isinstance(event, Request):
                event.outcome.set_exception(self._events.failure)
