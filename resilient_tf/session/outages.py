"""Tells of a wait for other tasks while it lasts."""

from __future__ import annotations

import dataclasses
import threading
import time
from typing import Any, Callable, Collection

from .. import events
from ..recovery.state import SharedState

_SHORTEST_SECS = 3.0
_REPEAT_SECS = 5.0


@dataclasses.dataclass
class _Outage:
    began: float
    witnesses: set[object] = dataclasses.field(default_factory=set)
    told_at: float = float("-inf")
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)


class Outages:
    """One at a time. Several checks may witness it, each on its own thread, and it lasts while one does."""

    def __init__(self, state: SharedState, emit: Callable[..., None]) -> None:
        self._state, self._emit = state, emit
        self._outage: _Outage | None = None
        self._lock = threading.Lock()

    @property
    def is_on(self) -> bool:
        return self._outage is not None

    def note(self, witness: object, tasks: Collection[str], cause: str, waited_secs: float) -> None:
        now = time.monotonic()
        with self._lock:
            outage = self._outage or _Outage(now - waited_secs)
            if self._state.now.start is None or now - outage.began < _SHORTEST_SECS:
                return
            self._outage = outage
            outage.witnesses.add(witness)
            if now - outage.told_at >= _REPEAT_SECS:
                outage.told_at, outage.fields = now, {"where": ", ".join(tasks), "cause": cause}
                self._emit(seconds=now - outage.began, **outage.fields)

    def withdraw(self, witness: object) -> None:
        """For one that has passed by itself."""
        with self._lock:
            outage = self._outage
            if outage is not None and outage.witnesses == {witness}:
                self._outage = None
                self._emit(action=events.ENDED, seconds=time.monotonic() - outage.began, **outage.fields)
            elif outage is not None:
                outage.witnesses.discard(witness)

    def end_by_recovery(self) -> None:
        """The recovery's own event covers it."""
        with self._lock:
            self._outage = None
