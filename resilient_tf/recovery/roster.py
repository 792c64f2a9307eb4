"""What the chief knows of the workers."""

from __future__ import annotations

from ..cluster.board import View
from ..cluster.markers import Marker, Slot, members
from ..log import Reminder
from ..runtime.link import Link
from . import protocol
from .plan import Job

_PARK_SECS = 15.0
_PARK_POLL_SECS = 0.03


class Roster:
    def __init__(self, job: Job) -> None:
        self.slots: dict[str, Slot] = {}
        """Each as last seen, which outlives the server that held it."""
        self._job = job

    def has_workers(self, marker: Marker) -> bool:
        return any(not slot.left for slot in members(self.slots, marker).values())

    def restore_departures(self, link: Link, view: View) -> None:
        """A server that came back empty has forgotten who left."""
        departed = {task: slot for task, slot in self.slots.items() if slot.left and task not in view.slots}
        self._job.board.write_slots(link, departed)

    def wait_until_parked(self, link: Link, view: View, previous: Marker, generation: int) -> list[str]:
        """Waits until each worker has left its step or is gone. Returns those that never said so."""
        job, reminder = self._job, Reminder(3.0)
        expected: set[str] = set()
        if previous.coupled and not self.slots and view.markers[job.placement.hosts[0]] is None:
            expected = set(job.topology.workers) - {job.task}
        while True:
            self.slots.update(job.board.look(link, everywhere=False).slots)
            expected.update(members(self.slots, previous))
            stepping = protocol.still_stepping(expected, self.slots, generation)
            probes = job.peers.probe(stepping)
            awaited = [task for task in stepping if task not in probes or probes[task].present]
            if not awaited or reminder.waited > _PARK_SECS:
                return stepping
            reminder.remind(f"{', '.join(awaited)} to leave its step")
            link.pause(_PARK_POLL_SECS + reminder.waited / 10)
