"""The chief: it alone loads the cluster, regroups the workers and writes the markers."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from typing import Any

from ..checkpoint.directory import Record
from ..cluster.board import View
from ..cluster.markers import FINISHED, INTERRUPTED, LOADING, READY, REGROUPING, Marker, Slot
from ..errors import RecoveryFailedError, ResilientError
from ..runtime.compat import tf
from ..runtime.link import Link, Severed
from . import contract, protocol
from .connection import Connection
from .journal import Outcome
from .loading import SNAPSHOT
from .protocol import Repair, Start
from .roles import Parts, Role
from .roster import Roster
from .waits import Waits

_MOST_SETBACKS = 3


class Chief(Role):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.marker: Marker | None = None
        """The last one that we wrote, or set out to."""
        self._holds_run = self._has_finished = False
        self._start: Start | None = None
        self._roster = Roster(parts.job)
        self._waits = Waits(parts)
        self._unreported: Outcome | None = None
        self._high_water: tuple[int, float] | None = None
        self._setbacks: set[int] = set()

    def establish(self, connection: Connection) -> Outcome:
        link, job = connection.link, self.job
        view = job.board.look(link)
        self._roster.slots.update(view.slots)
        repair = self._repair_for(view)
        if not self._holds_run:
            self._unreported = self._begin(connection, view)
        elif repair is Repair.RESTORE:
            self._unreported = self._restore(connection, view)
        else:
            self._regroup(link, view)
            self.parts.loader.revive(link)
        assert self.marker is not None
        job.board.write_contract(link, contract.describe(job))
        self._roster.restore_departures(link, view)
        step = self.parts.loader.read_step(link)
        if job.coupling.coupled:
            job.tokens.drain(link, step or 0)
        self._write(link, state=FINISHED if self._has_finished else READY, was_ready=True)
        self.joined = self.marker
        self.parts.snapshots.others_are_stepping = self._roster.has_workers(self.marker)
        return self._unreported or Outcome(
            "regroup" if job.coupling.coupled else "rejoin", step, continues=True
        )

    def set_up_done(self) -> None:
        self._unreported = None

    def look(self, link: Link) -> View:
        joined = self.joined is not None
        return self.job.board.look(link, step=joined and self.parts.observer.step is not None, mail=joined)

    def react(self, link: Link, view: View) -> None:
        job, marker = self.job, self.marker
        assert marker is not None
        self._repair_for(view)
        if not protocol.is_current(view.markers, marker):
            raise Severed("A parameter server lost its state", ", ".join(view.empty))
        self._roster.slots.update(view.slots)
        self.parts.snapshots.others_are_stepping = self._roster.has_workers(marker)
        if view.mail:
            job.board.discard_mail(link, list(view.mail))
            self.parts.journal.receive(view.mail.values())
        if not marker.coupled or marker.state != READY:
            return
        asking = protocol.regroup_requests(view.slots, marker)
        if asking:
            raise Severed("A worker asked to regroup", ", ".join(asking))
        away = self._waits.check(link, view, marker)
        holders = [task for task in away if view.slots.get(task, Slot()).joined == marker.generation]
        if holders and not job.coupling.barriers:
            raise Severed("A worker went away with its token", ", ".join(holders))

    def leave(self, link: Link, ending: str) -> None:
        if ending in (FINISHED, INTERRUPTED):
            view = self.job.board.look(link, mail=True)
            self.parts.journal.receive(view.mail.values())
            self.job.board.discard_mail(link, list(view.mail))
            if self._repair_for(view) is Repair.REJOIN:
                self._has_finished = ending == FINISHED
                self._write(link, state=ending)

    def _repair_for(self, view: View) -> Repair | None:
        """Raises if a newer chief has taken over."""
        if self.marker is None:
            return None
        repair = protocol.chief_after_fault(view.markers, self.job.placement.stateful, self.marker)
        if repair is Repair.YIELD:
            newer = protocol.newest(view.markers.values())
            raise ResilientError(
                f"{newer.chief if newer else 'Another task'} has become the chief of these parameter "
                f"servers, so {self.job.where} stops. Pass is_chief=True on one task only."
            )
        return repair

    def _begin(self, connection: Connection, view: View) -> Outcome:
        link, job, directory = connection.link, self.job, self.job.plan.directory
        record, last = self._record(), protocol.newest(view.markers.values())
        stamp = record.stamp
        # The file stays edited until the next commit, but the rollback is carried out only once.
        honoured = last and stamp and last.honoured_edit == record.newest and last.run_id != stamp.run_id
        intent = protocol.Intent(
            directory.shown_url if directory else "",
            job.signature,
            job.options.run,
            stored_names=(stamp.run_name,) if stamp else (),
            edited=record.edited and not honoured,
        )
        # Our own half-written markers must not turn a restart into a resumption.
        if self._start not in (Start.RESTART, Start.AFRESH):
            self._start = protocol.chief_at_start(view.markers, job.placement.stateful, intent)
        if self._start is Start.ADOPT and not self.parts.loader.is_worth_adopting(link):
            # This fails if the variables were missing only because their server has just restarted.
            job.board.look(link, slots=False)
            self._start = Start.RESTART
        if self._start is Start.AFRESH and directory is not None:
            directory.start_afresh()
            record = self._record()
        serial = record.stamp.serial if record.stamp else 0
        self.parts.snapshots.next_serial(above=serial)
        self.parts.snapshots.floor = serial
        own = job.peers.probe([job.task]).get(job.task)
        term = max(last.term + 1 if last else 0, time.time_ns() // 10**6)
        ours: dict[str, Any] = {
            "term": self.marker.term if self.marker else term,
            "coupled": job.coupling.coupled,
            "chief": job.task,
            "chief_incarnation": own.incarnation if own else "",
        }
        if self._start is Start.ADOPT:
            live = protocol.intact(view.markers, job.placement.stateful)
            assert live is not None
            return self._adopt(link, view, dataclasses.replace(live, **ours))
        return self._load_first(connection, view, record, intent, ours)

    def _adopt(self, link: Link, view: View, marker: Marker) -> Outcome:
        self._take_run(marker.run_id, marker.run_name)
        self.marker, self._holds_run = marker, True
        step = self.parts.loader.read_step(link)
        # If nothing was trained, the script's own warm start may not have happened yet.
        has_trained = marker.load_continues or step is None or step != marker.loaded_step
        self._unreported = Outcome("adopt", step, continues=has_trained)
        self.parts.snapshots.untrained_step = None if has_trained else step
        self._regroup(link, view)
        self.parts.loader.revive(link)
        return self._unreported

    def _load_first(
        self,
        connection: Connection,
        view: View,
        record: Record,
        intent: protocol.Intent,
        ours: dict[str, Any],
    ) -> Outcome:
        link, parts = connection.link, self.parts
        last, stamp = protocol.newest(view.markers.values()), record.stamp
        survivor = last if self._start is Start.RESUME else None
        if survivor is not None:
            run_id = self._take_run(survivor.run_id, survivor.run_name)
        else:
            resumes = stamp is not None and not record.edited and self.job.plan.resumes
            run_id = self._take_run(
                stamp.run_id if stamp and resumes else None, stamp.run_name if stamp else None
            )
        generation = protocol.next_generation(view.markers, self.marker)
        self.marker = Marker(
            LOADING,
            run_id,
            load=0,
            generation=generation,
            first_generation=survivor.first_generation if survivor else generation,
            was_ready=bool(survivor and survivor.was_ready),
            directory=intent.directory,
            run_name=parts.checkpointer.run_name,
            signature=intent.signature,
            honoured_edit=record.newest if record.edited else None,
            follows=last.run_id if last and last.state == FINISHED else "",
            **ours,
        )
        self._begin_load(link, view, last, fence=True)
        outcome = parts.loader.from_snapshot(link, finite_only=True) if self._start is Start.RESUME else None
        if outcome is None and self.marker.was_ready:
            outcome = self._from_checkpoint_of_this_run(link, view)
        return self._end_load(connection, outcome or self._load_as_stock_does(link))

    def _restore(self, connection: Connection, view: View) -> Outcome:
        assert self.marker is not None
        link = connection.link
        self._check_progress()
        self._begin_load(link, view, self.marker, fence=self.job.coupling.coupled)
        lost = ", ".join(view.empty) or (self._unreported.lost_servers if self._unreported else "")
        previous_step = self.parts.loader.read_step(link) if self._unreported is None else None
        is_first_load = not self.started and self._start is not Start.ADOPT
        # A start-up that has loaded no live training simply begins again, warm start and all.
        begins_again = is_first_load and not self.marker.load_continues
        outcome = None if begins_again else self.parts.loader.from_snapshot(link)
        if outcome is None and is_first_load:
            outcome = self._load_as_stock_does(link)
        outcome = self._end_load(connection, outcome or self._from_checkpoint_of_this_run(link, view))
        self.parts.journal.mark_rollback(outcome.step)
        return dataclasses.replace(outcome, previous_step=previous_step, lost_servers=lost)

    def _from_checkpoint_of_this_run(self, link: Link, view: View) -> Outcome:
        job, parts = self.job, self.parts
        parts.checkpointer.managers.wait(job.options.retry.give_up_after_secs if not self.started else 5.0)
        stamp = None if job.plan.resumes else self._record().stamp
        ours = job.plan.resumes or (stamp is not None and stamp.run_id == parts.snapshots.run_id)
        outcome = parts.loader.from_checkpoint(link) if ours else None
        if outcome is None:
            lost = ", ".join(map(job.topology.describe, view.empty))
            raise RecoveryFailedError(
                f"{lost or 'A parameter server'} lost its state, and {job.where} has no snapshot in "
                f"{parts.snapshots.spool.path} and no checkpoint to restore. To train from the beginning, "
                "restart all parameter servers or set RESILIENT_TF_RUN to a new name."
            )
        return outcome

    def _begin_load(self, link: Link, view: View, previous: Marker | None, fence: bool) -> None:
        assert self.marker is not None
        generation = protocol.next_generation(view.markers, previous)
        load = self.parts.snapshots.next_serial()
        self._write(
            link, state=LOADING, load=load, generation=max(generation, self.marker.generation), absent=()
        )
        if fence and previous is not None:
            self._fence(link, view, previous)

    def _end_load(self, connection: Connection, outcome: Outcome) -> Outcome:
        assert self.marker is not None
        snapshots = self.parts.snapshots
        snapshots.untrained_step = None if outcome.continues else outcome.step
        if outcome.source != SNAPSHOT:
            snapshots.floor = snapshots.next_serial()
        if outcome.action == "initialise":
            # Until there is a snapshot, a lost server would leave nothing to go back to.
            # A variable may be left for local_init_op to initialise. The next snapshot will do, then.
            with contextlib.suppress(tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
                snapshots.take(connection)
        self.marker = dataclasses.replace(
            self.marker, loaded_step=outcome.step, load_continues=outcome.continues or self.started
        )
        self._holds_run = True
        return outcome

    def _regroup(self, link: Link, view: View) -> None:
        previous = self.marker
        assert previous is not None
        if previous.coupled and previous.state != FINISHED:
            generation = protocol.next_generation(view.markers, previous)
            self._write(link, state=REGROUPING, generation=generation)
            self._fence(link, view, previous)

    def _fence(self, link: Link, view: View, previous: Marker) -> None:
        """Those who may still be in a step have to ask for another regroup."""
        assert self.marker is not None
        stepping = self._roster.wait_until_parked(link, view, previous, self.marker.generation)
        self.marker = dataclasses.replace(self.marker, absent=tuple(stepping) if previous.coupled else ())

    def _check_progress(self) -> None:
        """Gives up on a server that is lost again and again before training gets any further."""
        step, now = self.parts.observer.step, time.monotonic()
        if step is None or self._high_water is None or step > self._high_water[0]:
            self._high_water, self._setbacks = (step or 0, now), set()
            return
        # Tries at one restore count once.
        self._setbacks.add(self.parts.observer.steps_made)
        overdue = now - self._high_water[1] > self.job.options.retry.give_up_after_secs
        if overdue and len(self._setbacks) >= _MOST_SETBACKS:
            raise RecoveryFailedError(
                f"{self.job.where} has not got past step {self._high_water[0]} for "
                f"{now - self._high_water[1]:.0f} s, because a parameter server is lost each time. See that "
                "server's log for why it ends."
            )

    def _write(self, link: Link, **changes: Any) -> None:
        assert self.marker is not None
        self.marker = dataclasses.replace(self.marker, **changes)
        self.job.board.write_marker(link, self.marker)
