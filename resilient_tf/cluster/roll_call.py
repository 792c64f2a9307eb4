"""Notices workers that have died. Independent workers need nothing from them, so no step would."""

from __future__ import annotations

import functools
import time
from typing import Callable, Collection, Mapping

from ..calls import Call, in_parallel
from .probe import probe

_ROUND_SECS = 5.0
_PROBE_SECS = 3.0
_MOST_IN_A_ROUND = 50


class RollCall:
    """A worker is absent once it has missed two probes in a row."""

    def __init__(self, addresses: Mapping[str, str], on_change: Callable[[str, bool, float], None]) -> None:
        """`on_change` gets the task, whether it is absent now, and the seconds since it was first missed."""
        self._addresses, self._on_change = addresses, on_change
        self._asked_at: dict[str, float] = {}
        self._missed_since: dict[str, float] = {}
        self._absent: set[str] = set()
        self._round: Call | None = None
        self._next_round = time.monotonic() + _ROUND_SECS

    def tick(self, workers: Collection[str]) -> None:
        """`workers` have joined and not left. It returns at once."""
        if time.monotonic() >= self._next_round and (self._round is None or self._round.done()):
            self._next_round = time.monotonic() + _ROUND_SECS
            self._round = Call(
                lambda: self._call([each for each in workers if each in self._addresses])
            ).start()

    def _call(self, workers: list[str]) -> None:
        def urgency(task: str) -> tuple[bool, float]:
            return task in self._absent or task not in self._missed_since, self._asked_at.get(task, 0.0)

        began, asked = time.monotonic(), sorted(workers, key=urgency)[:_MOST_IN_A_ROUND]
        probes = in_parallel([functools.partial(probe, self._addresses[task], _PROBE_SECS) for task in asked])
        missed = {task for task, each in zip(asked, probes) if not each.present}
        self._asked_at.update(dict.fromkeys(asked, began))
        for task, since in list(self._missed_since.items()):
            is_absent = task in missed or (task in self._absent and task in workers and task not in asked)
            if is_absent != (task in self._absent):
                self._absent ^= {task}
                self._on_change(task, is_absent, time.monotonic() - since)
            if not is_absent:
                del self._missed_since[task]
        for task in missed:
            self._missed_since.setdefault(task, began)
