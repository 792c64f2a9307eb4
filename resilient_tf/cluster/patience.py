"""How long to wait for a small call over a link whose speed is unknown, and may change."""

from __future__ import annotations

MOST_SECS = 120.0


class Patience:
    def __init__(self, least_secs: float) -> None:
        self.secs = self._least_secs = least_secs

    def learn(self, took_secs: float) -> None:
        """A slow link earns patience at once, and loses it gradually."""
        self.secs = min(max(self._least_secs, 4 * took_secs, 0.98 * self.secs), MOST_SECS)

    def double(self) -> None:
        self.secs = min(2 * self.secs, MOST_SECS)
