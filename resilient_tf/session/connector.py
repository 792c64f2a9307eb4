"""TensorFlow's side of the controller: it opens sessions, has them watched, and runs their set-up."""

from __future__ import annotations

import time
from concurrent import futures
from typing import Callable, TypeVar

from ..calls import Call, ConnectionLost, spawn
from ..cluster.markers import View
from ..cluster.moves import watch_for_moves
from ..errors import InitTimeoutError, RecoveryFailedError
from ..recovery.state import Outcome, Phase, SharedState
from ..runtime.connection import Connection
from ..runtime.devices import assigned_devices
from .blocked_runs import BlockedRuns
from .classify import Triage
from .health_monitor import HealthMonitor
from .job import Job
from .local_setup import LocalSetUp
from .peer_waits import PeerWaits

T = TypeVar("T")
CLOSE_SECS = 2.0


class Connector:
    def __init__(
        self,
        job: Job,
        state: SharedState,
        monitor: HealthMonitor,
        local_set_up: LocalSetUp,
        peer_waits: PeerWaits,
        blocked_runs: BlockedRuns,
        confirm: Callable[[Connection], None],
        recovered: Callable[[ConnectionLost, Outcome, bool], None],
        first: Connection | None,
    ) -> None:
        """`first` is the connection on which the script has done its own set-up, if it has."""
        self._first = first
        self._job, self._state, self._monitor, self._local_set_up = job, state, monitor, local_set_up
        self._peer_waits, self._blocked_runs, self._confirm = peer_waits, blocked_runs, confirm
        self._recovered, self.after_failed_set_up = recovered, monitor.after_failed_set_up

    def wait_for_peers(
        self, fault: ConnectionLost | None, pause: Callable[[float], None], for_new_session: bool
    ) -> None:
        plan, limit = self._job.plan, self._job.options.retry.give_up_after_secs
        if fault is None:
            limit = limit if plan.is_chief else min(limit, plan.max_wait_secs)
            self._monitor.wait_for_peers(limit, InitTimeoutError, pause, for_new_session)
            return
        remaining = limit - (time.monotonic() - fault.since)
        try:
            missed = self._monitor.wait_for_peers(remaining, RecoveryFailedError, pause, for_new_session)
        except RecoveryFailedError as error:
            raise error from (error.__cause__ or fault.__cause__ or fault)
        fault.where = missed or fault.where

    def open(self, previous: Connection | None) -> Connection:
        job = self._job
        if previous is not None and job.coupling.coupled:
            # Our old step has to be cancelled on the servers before anyone drains the tokens.
            previous.closed.wait(CLOSE_SECS)
        return self._first if self._first and previous is None else job.connect()

    def prepare(self, connection: Connection) -> None:
        model = self._job.model
        if self._job.in_process:
            return
        watch_for_moves(self._job.topology.addresses.values())
        spawn("health", lambda: self._monitor.watch(connection))
        # Once the session exists on a server, its restart fails it instead of going unnoticed.
        connection.register_graph()
        if self._state.now.start is None:
            model.assigned_devices = assigned_devices(connection, [*model.variables, *model.tables])

    def watching(self, connection: Connection, work: Callable[[], T]) -> T:
        return self._monitor.beat(connection, work)

    def triage(self) -> Triage:
        return Triage(self._job, self._confirm)

    def set_up(
        self, phase: Phase, connection: Connection, outcome: Outcome, is_new: bool
    ) -> futures.Future[None]:
        call = Call(lambda: self._local_set_up.run(phase, connection, outcome, is_new))
        is_brief = self._job.in_process or not (is_new or self._job.options.on_recover)
        return call.run() if is_brief else call.start()

    def recovered(self, fault: ConnectionLost, outcome: Outcome, is_new: bool) -> None:
        self._recovered(fault, outcome, is_new)
        self._monitor.after_recovery()

    def inspect(self, connection: Connection, view: View) -> list[str]:
        """Looks at the runs in flight. Returns the tasks that are away while one waits for the others."""
        state = self._state.now
        self._blocked_runs.check(connection, state)
        return self._peer_waits.check(connection, view) if state.marker and state.marker.coupled else []
