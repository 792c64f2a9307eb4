"""Fits a capture's calls to each server's link, and calls off one that would crowd out the steps."""

from __future__ import annotations

import dataclasses
import time

BULK_BYTES = 256 << 10
"""A smaller call tells the link's delay, and not its rate."""
_FIRST_BYTES = 1 << 20
_CALL_SECS = 0.25
_MOST_GROWTH = 4


class SlowLinkError(Exception):
    """A snapshot was dropped, to leave a slow link to the steps."""

    def __init__(self, task: str, bytes_per_sec: float) -> None:
        super().__init__(f"{bytes_per_sec / 1024:,.0f} KiB/s from {task or 'the server'}")


@dataclasses.dataclass
class Link:
    """What has come from one task in bulk."""

    nbytes: int = 0
    seconds: float = 0.0
    call_bytes: int = _FIRST_BYTES


class Meter:
    """For one capture. It raises once a link is below `least_rate` and has been used for `allowed_secs`."""

    def __init__(self, least_rate: float = 0.0, allowed_secs: float = 0.0) -> None:
        self.links: dict[str, Link] = {}
        self._least_rate, self._allowed_secs = least_rate, allowed_secs

    def call_bytes(self, task: str) -> int:
        """How much the next call should move."""
        return self.links.get(task, Link()).call_bytes

    def note(self, task: str, nbytes: int, began: float) -> None:
        if nbytes < BULK_BYTES:
            return
        link, seconds = self.links.setdefault(task, Link()), max(time.monotonic() - began, 1e-6)
        rate = nbytes / seconds
        link.nbytes, link.seconds = link.nbytes + nbytes, link.seconds + seconds
        link.call_bytes = int(max(2 * BULK_BYTES, min(rate * _CALL_SECS, _MOST_GROWTH * nbytes)))
        if rate < self._least_rate and link.seconds > self._allowed_secs:
            raise SlowLinkError(task, rate)
