"""Keeps snapshots off a link that has turned slow."""

from __future__ import annotations

import collections
import functools
import time
from typing import Any

from ..calls import in_parallel
from ..checkpoint.meter import Link, Meter, SlowLinkError
from ..runtime.compat import tf
from ..runtime.connection import Connection

_SLOWDOWN = 4
_PROBE_BYTES = 512 << 10
_PROBE_DELAY_SECS = 0.02
"""What a call may take on a busy machine, whatever its size."""
_LEAST_PROBED_BYTES = 8 * _PROBE_BYTES
# With no rate to compare with, a link is slow below this, and only a long capture gives way.
_LEAST_RATE, _COLD_SECS = 1 << 20, 5.0
_LEAST_ALLOWED_SECS = 0.2


@functools.lru_cache(maxsize=None)
def _probe(task: str) -> Any:
    with tf.Graph().as_default(), tf.device(f"{task}/device:CPU:0"):
        return tf.fill([_PROBE_BYTES // 4], 1.0)


class LinkCheck:
    """On a slow link, a snapshot waits until the budget has saved up all the time that it will take."""

    def __init__(self) -> None:
        self._links: dict[str, Link] = {}
        self._rates: collections.deque[float] = collections.deque(maxlen=3)

    def learn(self, meter: Meter) -> None:
        self._links = meter.links
        if meter.links:
            self._rates.append(min(link.nbytes / link.seconds for link in meter.links.values()))

    def meter(self, connection: Connection, saved_secs: float, is_warm: bool) -> Meter:
        """For a snapshot that may be dropped. Raises `SlowLinkError` if it should not even begin."""
        if not (is_warm and self._rates):
            return Meter(_LEAST_RATE, max(saved_secs, _COLD_SECS))
        least_rate, allowed = max(self._rates) / _SLOWDOWN, max(saved_secs, _LEAST_ALLOWED_SECS)

        def check(task: str, link: Link) -> None:
            # A small call is easily held up, so it gets a second chance.
            for _ in range(2):
                probe, began = _probe(task), time.monotonic()
                connection.run_side(probe.graph, probe)
                seconds = time.monotonic() - began
                rate = _PROBE_BYTES / seconds
                if seconds <= _PROBE_DELAY_SECS + _PROBE_BYTES / least_rate or link.nbytes / rate <= allowed:
                    return
            raise SlowLinkError(task, rate)

        links = [each for each in self._links.items() if each[1].nbytes >= _LEAST_PROBED_BYTES]
        in_parallel([functools.partial(check, *each) for each in links])
        return Meter(least_rate, allowed)
