"""A worker: it waits for the chief's marker, and never loads anything."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, Callable

from ..calls import ConnectionLost
from ..cluster.markers import FINISHED, INTERRUPTED, LOADING, Marker, Slot, View
from ..errors import RecoveryFailedError, ResilientError
from ..log import Reminder, logger
from . import contract, protocol
from .protocol import Join
from .roles import JobOver, Role
from .state import CHIEF, Load, Outcome, Phase, Profile, Run

if TYPE_CHECKING:
    from .interfaces import Connection

# How long a worker that finds its job finished waits for the chief of a follow-up run.
FOLLOW_UP_SECS = 10.0


@dataclasses.dataclass(frozen=True)
class Patience:
    """How a worker waits for its chief."""

    profile: Profile
    not_ready: Callable[[str], Exception]
    """Makes the error for a session that never started."""

    def limit(self, has_started: bool) -> float:
        limit = self.profile.give_up_after_secs
        return limit if has_started else min(limit, self.profile.max_wait_secs)

    def wait(
        self,
        connection: Connection,
        reminder: Reminder,
        what: str,
        has_started: bool,
        limit: float | None = None,
    ) -> None:
        if reminder.waited >= (self.limit(has_started) if limit is None else limit):
            message = (
                f"{self.profile.where} waited {reminder.waited:.0f} s for {what}. See the chief's log, or "
                "raise max_wait_secs and give_up_after_secs (RESILIENT_TF_GIVE_UP_AFTER_SECS)."
            )
            raise RecoveryFailedError(message) if has_started else self.not_ready(message)
        reminder.remind(what)
        connection.pause(min(0.03 + reminder.waited / 20, 0.25) * self.profile.crowding)


class Worker(Role):
    def __init__(self, *arguments: Any, patience: Patience, joined_terms: set[int]) -> None:
        """`joined_terms` are those of the chiefs that this process has worked with, in any session."""
        super().__init__(*arguments)
        self._patience, self._joined_terms = patience, joined_terms
        self._last: Marker | None = None
        self._set_up_for: Marker | None = None
        self._slot = Slot()
        self._is_restart = False

    def establish(self, connection: Connection) -> Outcome:
        self._state.update(phase=Phase.WAITING)
        marker, slot = self._wait_for_marker(connection)
        if marker is None:
            return Outcome("rejoin", continues=self._has_started)
        if self._last is None:
            self._is_restart = slot.joined >= marker.first_generation
        if self._last is None and not self.profile.script_loads:
            self._compare_graphs(connection, marker)
        self._note(marker)
        incarnation = self._slot.incarnation or self._incarnation_if_led(marker)
        self._write_slot(connection, marker, Slot(joined=marker.generation, incarnation=incarnation))
        load = Load(CHIEF, marker.loaded_step, marker.load, warm_start_done=True)
        self._state.update(run=Run(marker.run_id, marker.run_name), load=load, marker=marker)
        # A regroup that began before the slot was written has not waited for us.
        self.confirm(connection)
        if self._set_up_for is not None and self._set_up_for.load != marker.load:
            return Outcome("restore", marker.loaded_step, continues=True)
        action = "regroup" if marker.coupled and self.profile.coupled else "rejoin"
        # A slot dies with the first server, so after a restore anyone may be a worker that was here before.
        continues = self._has_started or self._is_restart or marker.load_continues
        return Outcome(action, self._loader.read_step(connection), continues, self._is_restart)

    def set_up_done(self) -> None:
        self._set_up_for = self._state.now.marker

    def react(self, connection: Connection, view: View) -> None:
        joined, marker = self._state.now.marker, protocol.newest(view.markers.values())
        if joined is None:
            if self.profile.script_loads and marker is not None:
                raise ConnectionLost("The chief has begun to keep the run", needs_new_session=True)
            return
        if marker is None or not protocol.is_current(view.markers, joined):
            reloaded = marker is None or marker.load != joined.load
            cause = "The chief is loading the servers" if reloaded else "The chief called a regroup"
            raise ConnectionLost(cause, needs_new_session=True)
        self._note(marker)

    def leave(self, connection: Connection, ending: str) -> None:
        if self._last is not None and ending == FINISHED:
            self._write_slot(connection, self._last, dataclasses.replace(self._slot, left=True))

    def _note(self, marker: Marker) -> None:
        self._last = marker
        self._joined_terms.add(marker.term)

    def _incarnation_if_led(self, marker: Marker) -> str:
        """A worker that starts before its own chief may first join what an earlier job has left."""
        probes = self._peers.probe([marker.chief, self.profile.task])
        chief, own = probes.get(marker.chief), probes.get(self.profile.task)
        return own.incarnation if chief and own and chief.incarnation == marker.chief_incarnation else ""

    def _wait_for_marker(self, connection: Connection) -> tuple[Marker | None, Slot]:
        profile, reminder = self.profile, self._reminder()
        us = protocol.Candidate(
            profile.task,
            profile.coupled,
            self._last,
            profile.directory,
            profile.run_name,
            profile.script_loads,
        )
        while True:
            view = self._markers.look(connection)
            slot = view.slots.get(profile.task, Slot())
            action = protocol.worker_action(view.markers, slot, us)
            marker = protocol.newest(view.markers.values())
            if action is Join.OVER:
                raise JobOver("The job has finished, and its parameter servers no longer hold it.")
            if profile.script_loads and self._last is None and action is Join.WAIT:
                if self._goes_on_unled(connection, view, marker, reminder):
                    return marker, slot
            elif marker is None:
                if self._last is None and self._chief_keeps_no_markers(connection):
                    return None, slot
            elif action is Join.STRAY:
                raise RecoveryFailedError(
                    f"The parameter servers now hold run {marker.run_id}, and {profile.where} belongs to an "
                    "earlier one, so it must not update them. Restart this task to join the new run."
                )
            elif action is Join.NOW or (
                action is not Join.PARK and self._may_join_ended(view, marker, reminder)
            ):
                return marker, slot
            elif action in (Join.PARK, Join.REQUEST):
                wanted = marker.generation + (action is Join.REQUEST)
                if slot.wants != wanted:
                    self._write_slot(
                        connection, marker, Slot(slot.joined, wanted, False, self._slot.incarnation)
                    )
            what, limit = self._what_for(view, marker, reminder)
            self._patience.wait(connection, reminder, what, self._has_started, limit)

    def _may_join_ended(self, view: View, marker: Marker, reminder: Reminder) -> bool:
        """Whether to join a run that has ended, instead of waiting for the next one."""
        if protocol.agreed(view.markers) is None or marker.state not in (FINISHED, INTERRUPTED):
            return False
        if not self.profile.trains:
            return True
        limit = self._patience.limit(self._has_started)
        if marker.state != FINISHED or reminder.waited < min(FOLLOW_UP_SECS, limit / 2):
            return False
        chief = self._peers.probe([marker.chief]).get(marker.chief)
        is_known = marker.term in self._joined_terms
        if chief and chief.present and (is_known or chief.incarnation != marker.chief_incarnation):
            return False
        logger.warning(
            "The job finished before %s joined it, so there is nothing left to train.", self.profile.task
        )
        self._state.end_loop("The job has already finished.")
        return True

    def _goes_on_unled(
        self, connection: Connection, view: View, marker: Marker | None, reminder: Reminder
    ) -> bool:
        """Stock would train at once. This gives a chief the time to begin a run, and asks it to."""
        has_ended = marker is not None and marker.state in (FINISHED, INTERRUPTED)
        if marker is not None and not (has_ended and protocol.agreed(view.markers)):
            return False
        slot = view.slots.get(self.profile.task, Slot())
        if slot.left or not slot.wants:
            self._markers.write_slots(connection, {self.profile.task: Slot(wants=1)})
        chief = self._peers.probe([marker.chief]).get(marker.chief) if marker else None
        is_same = marker is not None and chief and chief.incarnation in ("", marker.chief_incarnation)
        if is_same and not self.profile.coupled:
            return True
        return reminder.waited > FOLLOW_UP_SECS

    def _chief_keeps_no_markers(self, connection: Connection) -> bool:
        """A stock chief, or one that only restores, initialises the variables and writes no marker."""
        is_initialised = self._loader.is_initialised(connection)
        return is_initialised and not any(self._markers.look(connection, slots=False).markers.values())

    def _what_for(self, view: View, marker: Marker | None, reminder: Reminder) -> tuple[str, float | None]:
        """What is being waited for, and for how long, if that is longer than usual."""
        known = marker or self._last
        chief = known.chief if known else ""
        name = f"the chief {self.profile.describe(chief)}" if chief else "the chief"
        if marker is not None and (marker.state == LOADING or marker.restoring):
            is_late = reminder.waited > self._patience.limit(self._has_started) / 2
            probe = self._peers.probe([chief]).get(chief) if is_late else None
            # A load of any size is progress for as long as the chief is there.
            limit = self.profile.max_wait_secs if probe and probe.present else None
            return f"{name} to load the parameter servers", limit
        empty = ", ".join(host or "the master" for host in view.empty)
        if empty:
            return f"{name} to come up and {'restore' if known else 'initialise'} {empty}", None
        return f"{name} to admit this worker (its run is {marker.state if marker else 'unknown'})", None

    def _compare_graphs(self, connection: Connection, marker: Marker) -> None:
        coupled = marker.coupled and self.profile.coupled
        found = contract.differences(self.profile.contract, self._markers.read_contract(connection), coupled)
        if found and marker.state != FINISHED:
            raise ResilientError(
                f"{self.profile.where} disagrees with the chief {marker.chief}: {'; '.join(found[:10])}. "
                "Start every task with the same code, flags and cluster."
            )

    def _write_slot(self, connection: Connection, marker: Marker, slot: Slot) -> None:
        # Coupled workers must not wait for one that takes no part in their steps.
        if self.profile.coupled or not marker.coupled:
            self._slot = slot
            self._markers.write_slots(connection, {self.profile.task: slot})
