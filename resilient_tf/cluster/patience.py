"""How long to wait for a small call over a link whose speed is unknown, and may change."""

from __future__ import annotations

MOST_SECS = 120.0
_DECAY = 0.98


class Patience:
    def __init__(self, least_secs: float) -> None:
        self._learnt_secs = self._least_secs = least_secs
        self._doubled_secs = 0.0

    @property
    def secs(self) -> float:
        return min(max(self._learnt_secs, self._doubled_secs), MOST_SECS)

    def learn(self, took_secs: float) -> None:
        """A slow link earns patience at once, and loses it gradually."""
        self._learnt_secs = min(max(self._least_secs, 4 * took_secs, _DECAY * self._learnt_secs), MOST_SECS)
        self._doubled_secs *= _DECAY

    def double(self) -> None:
        self._doubled_secs = 2 * self.secs

    def undo_doubling(self) -> None:
        self._doubled_secs = 0.0
