"""Renews a worker's leases in the background, and looks after the others'."""

from __future__ import annotations

import time
from typing import Callable

from ...calls import ConnectionLost
from ...runtime.compat import tf
from .passes import Pass
from .queue import Survey

_BEATS_PER_LEASE = 40
_IDLE_LEASES = 6


def beat(own: Pass, look: Callable[[], Survey], lease_secs: float, look_secs: float) -> None:
    """Returns when the lessee has left."""
    lessee, looked_at = own.lessee, time.monotonic()
    while not lessee.has_left.wait(lease_secs / _BEATS_PER_LEASE):
        try:
            if lessee.is_broken and own.idle_secs:
                lessee.leave()
                continue
            lessee.renew()
            if time.monotonic() - looked_at >= look_secs:
                looked_at, survey = time.monotonic(), look()
                # A script that has turned to other work must not hold up the end for all.
                is_awaited = len(survey.holders) > 1 and not lessee.queue.has_work(
                    survey.head, lessee.membership.round
                )
                if is_awaited and own.idle_secs > _IDLE_LEASES * lease_secs:
                    own.hand_back()
        except (ConnectionLost, tf.errors.OpError, RuntimeError):
            pass  # The session recovers, or ends the pass.
