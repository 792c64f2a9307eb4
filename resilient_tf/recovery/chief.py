"""The chief: it alone loads the cluster, regroups the workers and writes the markers."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from ..calls import ConnectionLost
from ..cluster.markers import FINISHED, INTERRUPTED, LOADING, READY, REGROUPING, Marker, Slot, View, members
from ..cluster.probe import Probe
from ..errors import RecoveryFailedError, ResilientError
from ..log import logger
from . import contract, protocol
from .protocol import Repair, Start
from .roles import Role, outcome_of
from .state import Load, Outcome, Phase

if TYPE_CHECKING:
    from .interfaces import Connection

_MOST_SETBACKS = 3
# A chief that leaves the steps to others is taken to have done its warm start by then.
_WARM_START_SECS = 5.0
_PARK_SECS = 15.0
_PARK_POLL_SECS = 0.03


class Chief(Role):
    def __init__(self, *arguments: Any, own_terms: set[int]) -> None:
        """`own_terms` are those of this process's chiefs, whose runs the script has chosen to leave."""
        super().__init__(*arguments)
        self._own_terms = own_terms
        self._marker: Marker | None = None
        """The last one that we wrote, or set out to."""
        self._slots: dict[str, Slot] = {}
        """Each as last seen, which outlives the server that held it."""
        self._start: Start | None = None
        self._holds_run = self._is_writing_weights = False
        self._state_when_set_up = READY
        self._opened_at = float("inf")
        self._unreported: Outcome | None = None
        self._high_water: tuple[int, float] | None = None
        self._setbacks: set[int] = set()

    def establish(self, connection: Connection) -> Outcome:
        view = self._markers.look(connection)
        self._slots.update(view.slots)
        repair = self._repair_for(connection, view)
        if not self._holds_run:
            self._unreported = self._begin(connection, view)
        elif repair is Repair.RESTORE:
            self._unreported = self._restore(connection, view)
        else:
            self._rejoin(connection, view)
        self._markers.write_contract(connection, self.profile.contract)
        # A server that came back empty has forgotten who left.
        departed = {task: slot for task, slot in self._slots.items() if slot.left and task not in view.slots}
        self._markers.write_slots(connection, departed)
        step = self._loader.read_step(connection)
        if self.profile.coupled:
            self._loader.drain_tokens(connection, step or 0)
        self._write(connection, state=self._state_when_set_up, was_ready=True)
        self._is_writing_weights = False
        self._count_workers()
        return self._unreported or Outcome(
            "regroup" if self.profile.coupled else "rejoin", step, continues=True
        )

    def set_up_done(self) -> None:
        self._unreported = None

    def resume(self, connection: Connection) -> None:
        if self._marker is not self._state.now.marker:
            self._write(connection)  # The fault has cut a write short.

    def react(self, connection: Connection, view: View) -> None:
        marker = self._ours
        self._repair_for(connection, view)
        if not protocol.is_current(view.markers, marker):
            raise ConnectionLost(
                "A parameter server lost its state", ", ".join(view.empty), needs_new_session=True
            )
        self._slots.update(view.slots)
        self._count_workers()
        if marker.state != READY:
            return
        asking = protocol.regroup_requests(view.slots, marker)
        if asking:
            raise ConnectionLost("A worker asked to regroup", ", ".join(asking))
        is_trained = self._state.now.workers if view.step is None else view.step != marker.loaded_step
        is_late = self._clock.now() > self._opened_at + _WARM_START_SECS
        if is_trained and is_late and not marker.warm_start_done:
            self.record(warm_start_done=True)
        if marker.committed < self._loader.committed_serial:
            self._write(connection, committed=self._loader.committed_serial)

    def miss(self, away: list[str], view: View) -> None:
        holders = [task for task in away if view.slots.get(task, Slot()).joined == self._ours.generation]
        if holders and not self.profile.has_barriers and self._ours.state == READY:
            raise ConnectionLost("A worker went away with its token", ", ".join(holders))

    def note_open(self) -> None:
        self._opened_at = self._clock.now()

    def record(self, **facts: Any) -> None:
        self._write(self._state.now.connection, **facts)
        super().record(**facts)

    def leave(self, connection: Connection, ending: str) -> None:
        if ending not in (FINISHED, INTERRUPTED):
            return
        if self._repair_for(connection, self._markers.look(connection)) is Repair.REJOIN:
            self._state_when_set_up = FINISHED if ending == FINISHED else READY
            self._write(connection, state=ending)

    @property
    def _ours(self) -> Marker:
        assert self._marker is not None
        return self._marker

    def _count_workers(self) -> None:
        count = sum(not slot.left for slot in members(self._slots, self._ours).values())
        if count != self._state.now.workers:
            self._state.update(workers=count)

    def _repair_for(self, connection: Connection, view: View) -> Repair | None:
        """Raises if a newer chief has taken over."""
        if self._marker is None:
            return None
        repair = protocol.chief_after_fault(view.markers, self._loader.stateful, self._marker)
        newer = protocol.newest(view.markers.values())
        if repair is not Repair.YIELD or newer is None:
            return repair
        if self._is_writing_weights:
            # Some of our load may have landed on its own. This makes it load again.
            self._markers.write_marker(connection, dataclasses.replace(newer, state=LOADING, load=0))
        raise ResilientError(
            f"{newer.chief} has become the chief of these parameter servers, so {self.profile.where} stops. "
            "Pass is_chief=True on one task only."
        )

    def _begin(self, connection: Connection, view: View) -> Outcome:
        profile, loader = self.profile, self._loader
        record, last = loader.read_directory(), protocol.newest(view.markers.values())
        # Our own half-written markers must not turn a restart into a resumption.
        if self._start not in (Start.RESTART, Start.AFRESH):
            self._start = self._choose_start(connection, view, record)
        if self._start is Start.AFRESH:
            loader.start_afresh()
            record = loader.read_directory()
        own = self._peers.probe([profile.task]).get(profile.task)
        term = max(last.term + 1 if last else 0, self._clock.next_serial() // 1000)
        ours: dict[str, Any] = {
            "term": self._marker.term if self._marker else term,
            "directory": profile.directory or "",
            "signature": profile.signature,
            "coupled": profile.coupled,
            "chief": profile.task,
            "chief_incarnation": own.incarnation if own else "",
            "chief_exited": False,
        }
        self._own_terms.add(ours["term"])
        if self._start is Start.ADOPT:
            live = protocol.intact(view.markers, self._loader.stateful)
            assert live is not None
            return self._adopt(connection, view, dataclasses.replace(live, **ours))
        return self._load_first(connection, view, record, ours)

    def _choose_start(self, connection: Connection, view: View, record: Any) -> Start:
        profile, stamp, last = self.profile, record.stamp, protocol.newest(view.markers.values())
        # The file stays edited until the next commit, but the rollback is carried out only once.
        honoured = last and stamp and last.honoured_edit == record.newest and last.run_id != stamp.run_id
        is_older = last and stamp and stamp.run_id == last.run_id and stamp.serial < last.committed
        slots = members(view.slots, last) if last and last.directory != (profile.directory or "") else {}
        probes = self._peers.probe(task for task, slot in slots.items() if slot.incarnation and not slot.left)
        signature, ended = profile.signature, self._own_terms - {self._marker.term if self._marker else 0}
        if profile.script_loads:
            # Whatever such a script has written since its last session, the other workers have trained on.
            if last and last.term in ended and protocol.intact(view.markers, self._loader.stateful):
                return Start.ADOPT
            if not contract.is_same_model(profile.contract, self._markers.read_contract(connection)):
                signature = contract.ANOTHER_MODEL
        intent = protocol.Intent(
            profile.directory or "",
            signature,
            profile.run_name,
            stored_names=(stamp.run_name,) if stamp else (),
            edited=bool((record.edited and not honoured) or is_older or profile.rolls_back),
            has_checkpoints=record.has_checkpoints,
            is_being_trained=any(
                each.incarnation == slots[task].incarnation for task, each in probes.items()
            ),
            ended_terms=frozenset(ended),
        )
        start = protocol.chief_at_start(view.markers, self._loader.stateful, intent)
        if start is Start.ADOPT and not self._loader.is_worth_adopting(connection):
            # This fails if the variables were missing only because their server has just restarted.
            self._markers.look(connection, slots=False)
            return Start.RESTART
        if last and last.state not in (FINISHED, INTERRUPTED) and start in (Start.RESTART, Start.AFRESH):
            reason = protocol.why_not_continued(last, intent) or "this run has another name"
            logger.warning("Overwriting the live state of the unfinished run %s: %s.", last.run_id, reason)
        return start

    def _adopt(self, connection: Connection, view: View, marker: Marker) -> Outcome:
        self._take_run(marker.run_id, marker.run_name)
        step = self._loader.read_step(connection)
        done = marker.warm_start_done
        if done is None:
            done = marker.load_continues or step is None or step != marker.loaded_step
        state = READY if marker.state == FINISHED else marker.state
        self._state.update(load=Load("", marker.loaded_step, marker.load, done))
        self._marker, self._holds_run = dataclasses.replace(marker, state=state, warm_start_done=done), True
        self._unreported = Outcome("adopt", step, continues=done)
        self._rejoin(connection, view)
        return self._unreported

    def _rejoin(self, connection: Connection, view: View) -> None:
        previous = self._ours
        if previous.coupled and previous.state != FINISHED:
            self._state.update(phase=Phase.REGROUPING)
            self._write(
                connection, state=REGROUPING, generation=protocol.next_generation(view.markers, previous)
            )
            self._wait_until_parked(connection, view, previous)
        self._loader.revive(connection)

    def _load_first(self, connection: Connection, view: View, record: Any, ours: dict[str, Any]) -> Outcome:
        last, stamp = protocol.newest(view.markers.values()), record.stamp
        survivor = last if self._start is Start.RESUME else None
        if survivor is not None:
            run = self._take_run(survivor.run_id, survivor.run_name)
        else:
            resumes = stamp is not None and not record.edited and self.profile.resumes
            run = self._take_run(stamp.run_id if resumes else None, stamp.run_name if stamp else None)
        generation = protocol.next_generation(view.markers, self._marker)
        self._marker = Marker(
            LOADING,
            run.id,
            load=0,
            generation=generation,
            first_generation=survivor.first_generation if survivor else generation,
            was_ready=bool(survivor and survivor.was_ready and survivor.warm_start_done is not False),
            run_name=run.name,
            honoured_edit=record.newest if record.edited else None,
            follows=last.run_id if last and last.state == FINISHED else "",
            **ours,
        )
        self._begin_load(connection, view, last, fence=True)
        load = (
            self._loader.from_snapshot(connection, finite_only=True) if self._start is Start.RESUME else None
        )
        if load is None and self._ours.was_ready and not self.profile.script_loads:
            load = self._from_checkpoint_of_this_run(connection, view)
        return self._end_load(connection, load or self._loader.as_stock_does(connection))

    def _restore(self, connection: Connection, view: View) -> Outcome:
        self._check_progress()
        # A server's death stops the workers' steps. One that has only been replaced may still serve them.
        fence = self.profile.coupled or any(map(self._peers.has_moved, view.empty))
        self._begin_load(connection, view, self._ours, fence)
        lost = ", ".join(view.empty) or (self._unreported.lost_servers if self._unreported else "")
        previous_step = self._loader.read_step(connection) if self._unreported is None else None
        is_first_load = not self._has_started and self._start is not Start.ADOPT
        # A start-up that has loaded no live training simply begins again, warm start and all.
        begins_again = is_first_load and not self._ours.load_continues
        load = None if begins_again else self._loader.from_snapshot(connection)
        if load is None and is_first_load:
            load = self._loader.as_stock_does(connection)
        outcome = self._end_load(connection, load or self._from_checkpoint_of_this_run(connection, view))
        return dataclasses.replace(outcome, previous_step=previous_step, lost_servers=lost)

    def _from_checkpoint_of_this_run(self, connection: Connection, view: View) -> Load:
        load = self._loader.from_checkpoint(connection)
        if load is None:
            raise self._loader.nothing_to_load([self.profile.describe(host) for host in view.empty])
        return load

    def _begin_load(self, connection: Connection, view: View, previous: Marker | None, fence: bool) -> None:
        self._state.update(phase=Phase.LOADING)
        generation = max(protocol.next_generation(view.markers, previous), self._ours.generation)
        load = self._clock.next_serial()
        self._write(connection, state=LOADING, load=load, generation=generation, absent=())
        if fence and previous is not None:
            self._wait_until_parked(connection, view, previous)
        self._is_writing_weights = True

    def _end_load(self, connection: Connection, load: Load) -> Outcome:
        self.confirm(connection)
        self._state.update(load=dataclasses.replace(load, id=self._ours.load))
        self._loader.finish_load(connection)
        self._marker = dataclasses.replace(
            self._ours,
            loaded_step=load.step,
            load_continues=load.warm_start_done or self._has_started,
            warm_start_done=load.warm_start_done,
            restoring=self._loader.needs_redo(load),
        )
        self._holds_run = True
        return outcome_of(load)

    def _wait_until_parked(self, connection: Connection, view: View, previous: Marker) -> None:
        """Waits until each worker has left its step or is gone. One that never said so has to ask again."""
        profile, reminder = self.profile, self._reminder(3.0)
        expected: set[str] = set()
        if previous.coupled and not self._slots and view.markers[profile.hosts[0]] is None:
            expected = set(profile.workers) - {profile.task}
        while True:
            self._slots.update(self._markers.look(connection, everywhere=False).slots)
            expected.update(members(self._slots, previous))
            stepping = protocol.still_stepping(expected, self._slots, self._ours.generation)
            probes = self._peers.probe(stepping)
            awaited = [
                task
                for task in stepping
                if task not in probes
                or (probes[task].present and not self._is_new(task, probes[task], previous))
            ]
            if not awaited or reminder.waited > _PARK_SECS:
                break
            reminder.remind(f"{', '.join(awaited)} to leave its step")
            connection.pause(_PARK_POLL_SECS + reminder.waited / 10)
        self._marker = dataclasses.replace(self._ours, absent=tuple(stepping) if previous.coupled else ())

    def _is_new(self, task: str, probe: Probe, previous: Marker) -> bool:
        """Whether an independent worker has been restarted since it joined, so that it is in no step."""
        joined = self._slots.get(task, Slot()).incarnation
        return not previous.coupled and bool(joined) and probe.incarnation not in ("", joined)

    def _check_progress(self) -> None:
        """Gives up on a server that is lost again and again before training gets any further."""
        (step, steps_made), now = self._loader.progress, self._clock.now()
        if step is None or self._high_water is None or step > self._high_water[0]:
            self._high_water, self._setbacks = (step or 0, now), set()
            return
        # Tries at one restore count once.
        self._setbacks.add(steps_made)
        overdue = now - self._high_water[1] > self.profile.give_up_after_secs
        if overdue and len(self._setbacks) >= _MOST_SETBACKS:
            raise RecoveryFailedError(
                f"{self.profile.where} has not got past step {self._high_water[0]} for "
                f"{now - self._high_water[1]:.0f} s, because a parameter server is lost each time. See that "
                "server's log for why it ends."
            )

    def _write(self, connection: Connection, **changes: Any) -> None:
        self._marker = dataclasses.replace(self._ours, **changes)
        # Past the load, a marker vouches for the weights, so a server that has lost them must refuse it.
        loaded = () if self._marker.state == LOADING else self._loader.stateful
        if not self._markers.write_marker(connection, self._marker, loaded):
            raise ConnectionLost("The servers' state changed", needs_new_session=True)
        self._state.update(marker=self._marker)
