"""Turns a seed into episodes of faults."""

from __future__ import annotations

import itertools
import random
from typing import NamedTuple

WRAPPERS = ("monitored", "supervisor", "slim")
COUPLINGS = ("none", "barrier", "sync")

_SERVERS = ("ps:0", "ps:1")
_WORKERS = ("worker:0", "worker:1")
_TARGETS = {
    "reset": _SERVERS + _WORKERS,
    "silence": _SERVERS + _WORKERS,
    "forget": _SERVERS + _WORKERS,
    "throttle": _SERVERS,
    "kill": _SERVERS + _WORKERS,
    "terminate": _WORKERS,
    "bug": _WORKERS[1:],
    "store outage": _WORKERS[:1],
    "spool deleted": _WORKERS[:1],
}
_TARGETS_ON_HOSTS = {
    **dict.fromkeys(["freeze", "unplug", "partition"], _SERVERS + _WORKERS),
    "replace": _SERVERS + _WORKERS[1:],  # The chief's disk holds the store.
    **{kind: _TARGETS[kind] for kind in ("kill", "terminate", "bug", "store outage", "spool deleted")},
}
# A connection that is lost in a short silence takes the watchdog seconds to find, so it is drawn seldom.
_WEIGHTS = {"reset": 8, "kill": 10, "silence": 4, "forget": 0.5}
_WEIGHTS.update(dict.fromkeys(["freeze", "unplug", "partition", "replace"], 6))
_ENDS_A_TASK = ("kill", "terminate", "bug", "replace")
_OVERLAP = 0.4


class Blow(NamedTuple):
    kind: str
    task: str
    delay: float
    """Seconds after the blow before it in its round."""
    seconds: float


class Episode(NamedTuple):
    """One job from start to end. The blows of a round overlap, and the job recovers between rounds."""

    wrapper: str
    coupling: str
    rounds: list[list[Blow]]
    separate_hosts: bool

    @property
    def needs_installed_servers(self) -> bool:
        """A stock server cannot leave a connection to a host that has moved, nor one that stays dead."""
        blows = itertools.chain.from_iterable(self.rounds)
        return self.separate_hosts or any(blow.kind == "forget" and blow.task in _SERVERS for blow in blows)


def _round(chance: random.Random, most: int, spared: str, targets: dict[str, tuple[str, ...]]) -> list[Blow]:
    blows: list[Blow] = []
    while not blows or (len(blows) < min(most, 3) and chance.random() < _OVERLAP):
        (kind,) = chance.choices(list(targets), [_WEIGHTS.get(kind, 1.5) for kind in targets])
        task = chance.choice(targets[kind])
        ended = {spared, *(blow.task for blow in blows if blow.kind in _ENDS_A_TASK)}
        # A bug shows only in a step, so it needs a job that runs.
        if (kind in _ENDS_A_TASK and task in ended) or (kind == "bug" and blows):
            continue
        if kind == "freeze" and task in ended - {spared}:
            continue  # It may have no process.
        delay = round(chance.uniform(0, 0.6), 2) if blows else 0.0
        blows.append(Blow(kind, task, delay, round(chance.uniform(0, 0.6), 2)))
    return blows


def episodes(seed: int, faults: int, separate_hosts: bool = False) -> list[Episode]:
    """Any three episodes in a row cover every wrapper and every coupling, and nine cover every pair."""
    chance = random.Random(seed)
    wrappers, couplings = chance.sample(WRAPPERS, 3), chance.sample(COUPLINGS, 3)
    count = min(faults, 9 if faults >= 90 else 3)
    made = []
    for number, spared in zip(range(count), itertools.cycle(_WORKERS + _SERVERS)):
        # One task lives through each episode, or a leak would never add up.
        rounds, left = [], faults // count + (number < faults % count)
        while left:
            rounds.append(_round(chance, left, spared, _TARGETS_ON_HOSTS if separate_hosts else _TARGETS))
            left -= len(rounds[-1])
        made.append(
            Episode(wrappers[number % 3], couplings[(number + number // 3) % 3], rounds, separate_hosts)
        )
    return made
