"""The chief's `snapshots` thread."""

from __future__ import annotations

import itertools
import threading

from ..calls import ConnectionLost
from ..log import Warnings, one_line
from ..recovery.event_queue import EventQueue
from ..recovery.state import Phase, SharedState
from .classify import Meaning, classify
from .dispatcher import TICK_SECS
from .job import Job
from .reporter import Reporter
from .snapshotter import Snapshotter

_TICKS_PER_POLL = 3


def take_snapshots(
    job: Job,
    state: SharedState,
    events: EventQueue,
    snapshotter: Snapshotter,
    reporter: Reporter,
    ending: threading.Event,
) -> None:
    warnings, failures = Warnings(), 0
    # Scripts save as soon as their session is open, and that capture is a snapshot too.
    snapshotter.postpone()
    for tick in itertools.count():
        if ending.wait(TICK_SECS) or events.failure is not None:
            return
        seen = state.now
        if seen.phase is not Phase.RUNNING:
            continue
        reporter.progress(snapshotter.age_secs())
        try:
            if (seen.workers or len(job.topology.workers) > 1) and tick % _TICKS_PER_POLL == 0:
                snapshotter.answer_requests(seen.connection)
            if snapshotter.is_due():
                snapshotter.take(seen.connection, may_yield=True)
                failures = 0
        except Exception as error:
            meaning = classify(error, job.options.retry)
            if meaning is Meaning.BUG:
                warnings.once("bug", f"A snapshot failed ({one_line(error)}). Training goes on.")
            # The heartbeat meets the same fault, unless only the capture's fetches are broken.
            failures = failures + 1 if meaning is Meaning.TRANSPORT and state.now is seen else 0
            if failures > 1:
                events.post_fault(seen, ConnectionLost(one_line(error), needs_new_session=True))
