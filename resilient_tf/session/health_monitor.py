"""Sends the heartbeat, and posts what it finds. It decides nothing, and runs no user code."""

from __future__ import annotations

from typing import Callable, Mapping, TypeVar

from ..calls import Call, ConnectionLost
from ..cluster.health import HealthCheck
from ..cluster.marker_store import MarkerStore
from ..cluster.markers import View, members
from ..cluster.peers import Peers
from ..cluster.ping import Ping
from ..cluster.probe import Probe
from ..cluster.roll_call import RollCall
from ..errors import ResilientError
from ..log import Reminder, logger
from ..recovery.event_queue import EventQueue
from ..recovery.state import Phase, RunState, SharedState
from ..runtime.compat import tf
from ..runtime.connection import Connection, Owner
from .classify import fault_from
from .dispatcher import TICK_SECS, stopped
from .echoes import Echoes
from .job import Job
from .link_monitor import LATE_RUN_SECS, LinkMonitor
from .progress import Progress
from .reporter import Reporter

T = TypeVar("T")

_HEARTBEAT_SECS = 1.0
_COUPLED_HEARTBEAT_SECS = 0.2
_BUSY_SECS = 0.5
_MOST_FAILURES = 3


class HealthMonitor:
    def __init__(
        self,
        job: Job,
        state: SharedState,
        events: EventQueue,
        markers: MarkerStore,
        peers: Peers,
        progress: Progress,
        reporter: Reporter,
        echoes: Echoes,
    ) -> None:
        self._job, self._state, self._events, self._markers = job, state, events, markers
        self._progress, self._reporter, self._echoes = progress, reporter, echoes
        limit = job.options.retry.give_up_after_secs
        self._check = HealthCheck(peers, job.task, limit, self._note_away, lambda: progress.steps_made)
        self._roll_call = RollCall(job.topology.addresses, reporter.absence)
        self._peers, self._ping = peers, Ping(peers)
        self._links = LinkMonitor(job, peers, progress, reporter.outages)
        self._unused = set(job.placement.visible) - set(job.placement.used)

    def wait_for_peers(
        self,
        limit_secs: float,
        error_class: type[ResilientError],
        pause: Callable[[float], None],
        for_new_session: bool,
    ) -> str:
        def pause_and_release(seconds: float) -> None:
            self._release_queue_runners(self._state.now.connection)
            pause(seconds)

        if for_new_session and self._state.now.start is None:
            Call(self._peers.is_replaced).start()  # In the background, since the address may be silent.
        elif for_new_session and self._peers.is_replaced():
            raise ResilientError(
                f"{self._job.where} has been replaced: its address leads to another process now, which "
                "trains on in its place. Do not start this one again."
            )
        return self._check.wait_for_peers(
            limit_secs, error_class, pause_and_release, () if for_new_session else self._unused
        )

    def after_recovery(self) -> None:
        if self._echoes.repeat_a_run:
            self._links.wait_until_sound(self._state.now.connection, self._events.ended)

    def after_failed_set_up(self, fault: ConnectionLost) -> None:
        if self._echoes.note_failed_set_up(fault):
            self._links.wait_until_sound(self._state.now.connection, self._events.ended)

    def beat(self, connection: Connection, work: Callable[[], T]) -> T:
        return self._check.beat(
            connection, work, self._unused, lambda: self._release_queue_runners(connection)
        )

    def watch(self, connection: Connection) -> None:
        """Until the connection is abandoned."""
        job, failures, reminder = self._job, 0, Reminder(30.0)
        interval = (
            _COUPLED_HEARTBEAT_SECS if job.coupling.coupled else _HEARTBEAT_SECS
        ) * job.profile.crowding
        since_last = Reminder(interval)
        while not connection.abandoned.wait(TICK_SECS):
            self._release_queue_runners(connection)
            seen = self._state.now
            if not since_last.is_due or seen.phase is Phase.CHECKING or seen.connection is not connection:
                continue
            if seen.phase is Phase.HOOKS:
                reminder.remind("a hook's after_create_session, or on_recover, to return")
            else:
                reminder = Reminder(30.0)
            try:
                view = self.beat(connection, lambda: self._heartbeat(connection, seen))  # noqa: B023
                self._links.check(connection)
            except (ConnectionLost, tf.errors.OpError) as error:
                fault = fault_from(error, job.task)
                failures += fault is not error
                fault.needs_new_session |= failures >= _MOST_FAILURES
                self._events.post_fault(seen, fault)
            except Exception as error:
                if connection.fault is None:
                    logger.error("%s", error)
                    self._events.end(error)
            else:
                failures = 0
                if seen.is_joined:
                    self._events.post_heartbeat(seen, view)
                if seen.phase is Phase.RUNNING and self._state.now.epoch == seen.epoch:
                    self._reporter.outages.withdraw(self._check)
                    self._echoes.end_if_running()
                if job.owns_run and seen.is_joined and seen.marker is not None:
                    slots = members(view.slots, seen.marker)
                    self._roll_call.tick([task for task, slot in slots.items() if not slot.left])
            since_last = Reminder(interval)

    def _note_away(self, away: Mapping[str, Probe], waited_secs: float) -> None:
        cause = " and ".join(f"{task} {each.status.value}" for task, each in away.items())
        self._reporter.outages.note(self._check, away, cause, waited_secs)

    def _heartbeat(self, connection: Connection, seen: RunState) -> View:
        self._ping_other_tasks(connection)
        job, progress, advances = self._job, self._progress, self._progress.advances
        view = self._markers.look(
            connection,
            # While a worker's steps get through, they vouch for the other servers.
            everywhere=job.plan.is_chief or connection.busy_secs() > _BUSY_SECS,
            slots=job.owns_run or job.coupling.coupled,
            step=seen.is_joined and progress.step is not None,
            events=job.owns_run and seen.is_joined,
        )
        if seen.marker is not None and seen.is_joined:
            self._reporter.exchange(connection, view)
        # A step that has fallen is a load's, which set-up takes in.
        is_same_load = all(
            each and seen.marker and each.load == seen.marker.load for each in view.markers.values()
        )
        if (
            seen.phase is Phase.RUNNING
            and self._state.now.epoch == seen.epoch
            and (is_same_load or not seen.marker)
        ):
            progress.correct_step(view.step, advances)
        return view

    def _ping_other_tasks(self, connection: Connection) -> None:
        """Only for a run that is late, since the graph may name a task that no run needs."""
        job = self._job
        if job.topology.task is not None and connection.busy_secs() > LATE_RUN_SECS * job.profile.crowding:
            others = set(job.placement.used).difference(job.placement.hosts, [job.topology.task])
            self._ping.send(connection, tuple(task for task in self._peers.needed if task in others))

    def _release_queue_runners(self, connection: Connection | None) -> None:
        if connection is not None and self._job.plan.is_stopping():
            connection.abort_calls(Owner.BACKGROUND, stopped(), older_than_secs=TICK_SECS)
