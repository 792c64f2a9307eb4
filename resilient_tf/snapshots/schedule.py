"""How far apart snapshots must be to stay within their budget."""

from __future__ import annotations

import collections
import statistics
from typing import NamedTuple

LEAST_INTERVAL_SECS = 1.0
# Closer than this, so little work is at risk that a capture is charged in full.
_SHORT_INTERVAL_SECS = 2.0
# A capture that steps do not feel still loads the servers and the network.
_LEAST_SHARE = 0.25
_LEAST_STEPS_TO_TELL = 20
_CAPTURES_POOLED = 8


class Moment(NamedTuple):
    time: float
    steps: int
    """How many this task has made."""


class Pace:
    """A capture that pauses training costs its length. One beside it costs the steps that it displaces."""

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._lengths: collections.deque[float] = collections.deque(maxlen=3)
        self._steps: collections.deque[tuple[float, float]] = collections.deque(maxlen=_CAPTURES_POOLED)
        """For each capture, the steps that this task would have made meanwhile, and those that it made."""
        self._last_end: Moment | None = None

    def record(self, began: Moment, ended: Moment, streamed: bool, at_most_secs: float) -> None:
        length, last, self._last_end = ended.time - began.time, self._last_end, ended
        self._lengths.append(min(length, at_most_secs))
        if streamed and last is not None and began.time > last.time:
            usual = length * (began.steps - last.steps) / (began.time - last.time)
            # One that an outage has stalled counts for no more than any other.
            weight = self._usual_secs() / length if length > self._usual_secs() else 1.0
            self._steps.append((weight * usual, weight * (ended.steps - began.steps)))

    def interval_secs(self, streams: bool) -> float:
        """From the start of one capture to that of the next."""
        in_full = self._usual_secs() / self._budget
        share = self._displaced_share() if streams else 1.0
        return max(share * in_full, min(in_full, _SHORT_INTERVAL_SECS), LEAST_INTERVAL_SECS)

    def _usual_secs(self) -> float:
        return statistics.median_low(self._lengths or [0.0])

    def _displaced_share(self) -> float:
        if not self._steps:
            return _LEAST_SHARE  # Only a capture can tell, and the work is at risk until then.
        usual, made = sum(each for each, _ in self._steps), sum(each for _, each in self._steps)
        return max(1 - made / usual, _LEAST_SHARE) if usual >= _LEAST_STEPS_TO_TELL else 1.0
