"""Names a link between two servers that holds training up, and gives up on it in the end."""

from __future__ import annotations

import threading
import time
from concurrent import futures
from typing import NamedTuple

from ..calls import Call, ConnectionLost
from ..cluster.links import Link, LinkCheck
from ..cluster.peers import Peers
from ..errors import RecoveryFailedError
from ..log import Reminder
from ..runtime.connection import Connection
from .job import Job
from .outages import Outages
from .progress import Progress

LATE_RUN_SECS = 5.0
_LATE_FIRST_RUN_SECS = 60.0
_TEST_SECS = 8.0


class _BrokenLinks(NamedTuple):
    links: list[Link]
    steps_made: int
    since: float
    reminder: Reminder


class LinkMonitor:
    def __init__(self, job: Job, peers: Peers, progress: Progress, outages: Outages) -> None:
        self._job, self._progress, self._outages = job, progress, outages
        self._check = LinkCheck(job.model.graph, job.placement, peers)
        # The health thread and the controller each witness an outage on their own.
        self._late_runs, self._retries = object(), object()
        self._broken: _BrokenLinks | None = None

    def check(self, connection: Connection) -> None:
        """A run that is late though the heartbeat returns may wait between two servers."""
        job, steps, busy = self._job, self._progress.steps_made, connection.busy_secs()
        if self._broken is not None and steps > self._broken.steps_made + 1:
            self._broken = None
        late_secs = (LATE_RUN_SECS if steps else _LATE_FIRST_RUN_SECS) * job.profile.crowding
        if self._broken is None:
            self._outages.withdraw(self._late_runs)
            if busy < late_secs or len(job.placement.hosts) < 2:
                return
        links = self._check.tick(connection, self._broken.links if self._broken else ())
        if not links:
            self._broken = self._broken if links is None else None
            return
        broken = self._broken or _BrokenLinks(links, steps, time.monotonic() - busy, Reminder(0.0))
        self._broken = broken._replace(links=links)
        self._tell(self._late_runs, links[0], broken.reminder, time.monotonic() - broken.since)

    def wait_until_sound(self, connection: Connection, ended: threading.Event) -> None:
        """Before another try at a run, which over a broken link would apply in part each time."""
        reminder = Reminder(3.0)
        links = self._test_afresh(connection, []) if len(self._job.placement.hosts) > 1 else []
        while links and not ended.wait(min(0.05 + reminder.waited / 10, 1.0) * self._job.profile.crowding):
            self._tell(self._retries, links[0], reminder, reminder.waited)
            links = self._test_afresh(connection, links)
        self._outages.withdraw(self._retries)

    def _test_afresh(self, like: Connection, suspects: list[Link]) -> list[Link]:
        """A session of the same age as the run's would go on failing once a server has been restarted."""
        connection = Connection(self._job.plan.master, None, like.side_config)
        test = Call(lambda: self._check.test(connection, suspects)).start()
        try:
            return list(test.result(_TEST_SECS))
        except futures.TimeoutError:
            return []
        finally:
            connection.abandon(ConnectionLost("The test is over"))

    def _tell(self, witness: object, link: Link, reminder: Reminder, waited: float) -> None:
        job, (receiver, sender) = self._job, link
        reminder.remind(f"{receiver} to reach {sender}")
        self._outages.note(witness, link, f"{receiver} cannot reach {sender}", waited)
        if reminder.waited >= job.options.retry.give_up_after_secs:
            raise RecoveryFailedError(
                f"{job.where} waited {waited:.0f} s for {receiver} to reach {sender}. Mend the network "
                f"between them. If their connection is stuck, or {sender} has moved to another host, "
                f"restart {receiver}: only servers that are started with `resilient-tf run` mend those by "
                "themselves."
            )
