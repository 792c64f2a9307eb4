"""A worker: it waits for the chief's marker, and never loads anything."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

from ..cluster.board import View
from ..cluster.markers import FINISHED, INTERRUPTED, LOADING, Marker, Slot
from ..errors import InitTimeoutError, RecoveryFailedError, ResilientError
from ..log import Reminder, logger
from ..runtime.compat import tf
from ..runtime.link import Link, Severed
from . import contract, protocol
from .connection import Connection
from .journal import Outcome
from .protocol import Join
from .roles import JobOver, Parts, Role
from .waits import Waits

# How long a worker that finds its job finished waits for the chief of a follow-up run.
FOLLOW_UP_SECS = 10.0
_GRAPH_MISMATCH_SECS = 5.0
_BUSY_SECS = 0.5

# The chief sessions that this process has worked with. A script may open one session after another.
_terms_joined: set[int] = set()


class _NotReadyInTime(InitTimeoutError, tf.errors.DeadlineExceededError):
    """Also the class that stock raises after `max_wait_secs`."""

    def __init__(self, message: str) -> None:
        tf.errors.DeadlineExceededError.__init__(self, None, None, message)


class Worker(Role):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.is_restart = False
        self._last: Marker | None = None
        self._set_up_for: Marker | None = None
        self._slot = Slot()
        self._waits = Waits(parts)
        self._contract: dict[str, Any] = {}

    def establish(self, connection: Connection) -> Outcome:
        link, job = connection.link, self.job
        marker, slot = self._wait_for_marker(link)
        if marker is None:
            return Outcome("rejoin", continues=self.started)
        if self._last is None:
            self.is_restart = slot.joined >= marker.first_generation
            self._compare_graphs(link, marker)
        self._last = marker
        _terms_joined.add(marker.term)
        self.parts.journal.run_id = marker.run_id
        self._write_slot(link, marker, Slot(joined=marker.generation))
        # A regroup that began before the slot was written has not waited for us.
        if not protocol.is_current(job.board.look(link, slots=False).markers, marker):
            raise Severed("The chief called a regroup")
        self.joined = marker
        before = self._set_up_for
        if before is not None and before.load != marker.load:
            return Outcome("restore", marker.loaded_step, "the chief's restore", continues=True)
        action = "regroup" if marker.coupled and job.coupling.coupled else "rejoin"
        # A slot dies with the first server, so after a restore anyone may be a worker that was here before.
        continues = self.started or self.is_restart or marker.load_continues
        return Outcome(action, self.parts.loader.read_step(link), continues=continues)

    def set_up_done(self) -> None:
        self._set_up_for = self.joined

    def look(self, link: Link) -> View:
        # While steps get through, they vouch for the other servers.
        everywhere = link.busy_secs() > _BUSY_SECS
        coupled = self.job.coupling.coupled
        step = self.joined is not None and self.parts.observer.step is not None
        return self.job.board.look(link, everywhere=everywhere, slots=coupled, step=step)

    def react(self, link: Link, view: View) -> None:
        assert self.joined is not None
        marker = protocol.newest(view.markers.values())
        if marker is None or not protocol.is_current(view.markers, self.joined):
            reloaded = marker is None or marker.load != self.joined.load
            raise Severed("The chief is loading the servers" if reloaded else "The chief called a regroup")
        self._last = marker
        _terms_joined.add(marker.term)
        self._post(link)
        if marker.coupled and self.job.coupling.coupled:
            self._waits.check(link, view, marker)

    def leave(self, link: Link, ending: str) -> None:
        if self._last is not None:
            self._post(link)
            if ending == FINISHED:
                self._write_slot(link, self._last, dataclasses.replace(self._slot, left=True))

    def wait_until_ready(self, link: Link, check: Callable[[], list[str]]) -> None:
        job, reminder = self.job, Reminder()
        while True:
            missing = check()
            if not missing:
                return
            hopeless = contract.unreachable(missing, contract.describe(job), self._contract)
            if hopeless and reminder.waited > min(_GRAPH_MISMATCH_SECS, self._limit()):
                raise InitTimeoutError(
                    f"The chief is training, but the graph of {job.where} differs from its graph, so nobody "
                    f"initialises {'; '.join(hopeless[:10])}. Give each global variable the same name and "
                    "device on every task, or make it a local variable."
                )
            self._wait(link, reminder, f"the chief to initialise {', '.join(missing[:10])}", self._limit())

    def _wait_for_marker(self, link: Link) -> tuple[Marker | None, Slot]:
        job, reminder = self.job, Reminder()
        directory = job.plan.directory
        us = protocol.Worker(
            job.task,
            job.coupling.coupled,
            self._last,
            directory.shown_url if directory else None,
            job.options.run,
        )
        while True:
            view = job.board.look(link)
            slot = view.slots.get(job.task, Slot())
            action = protocol.worker_action(view.markers, slot, us)
            marker = protocol.newest(view.markers.values())
            if action is Join.OVER:
                raise JobOver("The job has finished, and its parameter servers no longer hold it.")
            if marker is None:
                if self._last is None and self._chief_keeps_no_markers(link):
                    return None, slot
            elif action is Join.STRAY:
                raise RecoveryFailedError(
                    f"The parameter servers now hold run {marker.run_id}, and {job.where} belongs to an "
                    "earlier one, so it must not update them. Restart this task to join the new run."
                )
            elif action is Join.NOW or (
                action is not Join.PARK and self._may_join_ended(view, marker, reminder)
            ):
                return marker, slot
            elif action in (Join.PARK, Join.REQUEST):
                wanted = marker.generation + (action is Join.REQUEST)
                if slot.wants != wanted:
                    self._write_slot(link, marker, Slot(slot.joined, wanted))
            self._wait(link, reminder, *self._what_for(view, marker, reminder))

    def _may_join_ended(self, view: View, marker: Marker, reminder: Reminder) -> bool:
        """Whether to join a run that has ended, instead of waiting for the next one."""
        job = self.job
        if protocol.agreed(view.markers) is None or marker.state not in (FINISHED, INTERRUPTED):
            return False
        if not job.model.trains:
            return True
        if marker.state != FINISHED or reminder.waited < min(FOLLOW_UP_SECS, self._limit() / 2):
            return False
        chief = job.peers.probe([marker.chief]).get(marker.chief)
        if (
            chief
            and chief.present
            and (marker.term in _terms_joined or chief.incarnation != marker.chief_incarnation)
        ):
            return False
        logger.warning("The job finished before %s joined it, so there is nothing left to train.", job.task)
        self.parts.observer.refusal = "The job has already finished."
        self.parts.end_loop()
        return True

    def _chief_keeps_no_markers(self, link: Link) -> bool:
        """A stock chief, or one that only restores, initialises the variables and writes no marker."""
        job = self.job
        samples = {each.task: each for each in job.hosted_state}
        live = job.inspector.live(link, samples.values())
        return len(live) == len(samples) and not any(job.board.look(link, slots=False).markers.values())

    def _what_for(self, view: View, marker: Marker | None, reminder: Reminder) -> tuple[str, float]:
        """What is being waited for, and for how long it may be."""
        job = self.job
        known = marker or self._last
        chief = known.chief if known else ""
        name = f"the chief {job.topology.describe(chief)}" if chief else "the chief"
        if marker is not None and marker.state == LOADING:
            probe = job.peers.probe([chief]).get(chief) if reminder.waited > self._limit() / 2 else None
            # A load of any size is progress for as long as the chief is there.
            patient = probe is not None and probe.present
            return (
                f"{name} to load the parameter servers",
                job.plan.max_wait_secs if patient else self._limit(),
            )
        empty = [host or "the master" for host in view.empty]
        if empty:
            return (
                f"{name} to come up and {'restore' if known else 'initialise'} {', '.join(empty)}",
                self._limit(),
            )
        return (
            f"{name} to admit this worker (its run is {marker.state if marker else 'unknown'})",
            self._limit(),
        )

    def _limit(self) -> float:
        limit = self.job.options.retry.give_up_after_secs
        return limit if self.started else min(limit, self.job.plan.max_wait_secs)

    def _wait(self, link: Link, reminder: Reminder, what: str, limit: float) -> None:
        if reminder.waited >= limit:
            message = (
                f"{self.job.where} waited {reminder.waited:.0f} s for {what}. See the chief's log, or raise "
                "max_wait_secs and give_up_after_secs (RESILIENT_TF_GIVE_UP_AFTER_SECS)."
            )
            raise RecoveryFailedError(message) if self.started else _NotReadyInTime(message)
        reminder.remind(what)
        link.pause(min(0.03 + reminder.waited / 20, 0.25) * self.job.crowding)

    def _compare_graphs(self, link: Link, marker: Marker) -> None:
        job = self.job
        self._contract = job.board.read_contract(link)
        coupled = marker.coupled and job.coupling.coupled
        found = contract.differences(contract.describe(job), self._contract, coupled)
        if found and marker.state != FINISHED:
            raise ResilientError(
                f"{job.where} disagrees with the chief {marker.chief}: {'; '.join(found[:10])}. Start every "
                "task with the same code, flags and cluster."
            )

    def _write_slot(self, link: Link, marker: Marker, slot: Slot) -> None:
        # Coupled workers must not wait for one that takes no part in their steps.
        if self.job.coupling.coupled or not marker.coupled:
            self._slot = slot
            self.job.board.write_slots(link, {self.job.task: slot})

    def _post(self, link: Link) -> None:
        outbox = self.parts.journal.outbox
        while outbox:
            self.job.board.post(link, outbox.pop(0))
