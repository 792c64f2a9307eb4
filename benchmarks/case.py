"""A case: a method, the sides that run it, and its measures with their targets."""

from __future__ import annotations

import dataclasses
import math
import statistics
from typing import Any, Callable, Dict, List, NamedTuple, Sequence

from .job import OURS, STOCK, TUNED

Samples = Dict[str, List[float]]
"""One measure's values, by side."""
Figures = Dict[str, Any]
"""One run's value for each measure, and perhaps a `Timeline` under `TIMELINE`."""
TIMELINE = "timeline"


class Timeline(NamedTuple):
    seconds: list[float]
    steps: list[int]
    faults: list[tuple[float, str]]


def show(value: float) -> str:
    if not math.isfinite(value):
        return "not back" if value > 0 else "unknown"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def known(values: list[float | str]) -> list[float]:
    return [float(value) for value in values if not math.isnan(float(value))]


class Target(NamedTuple):
    text: str
    holds: Callable[[Samples], bool]


def _target(words: str, compare: Callable[[float, float], bool], bound: float, of: str | None) -> Target:
    def holds(samples: Samples) -> bool:
        if of:
            return compare(statistics.median(samples[OURS]), bound * statistics.median(samples[of]))
        return all(compare(value, bound) for value in samples[OURS])

    return Target(f"{words} {bound:g}" + (f" x {of}" if of else ""), holds)


def at_most(bound: float, of: str | None = None) -> Target:
    """A plain bound must hold in every repeat. A ratio to another side compares the medians."""
    return _target("at most", lambda value, limit: value <= limit, bound, of)


def at_least(bound: float, of: str | None = None) -> Target:
    return _target("at least", lambda value, limit: value >= limit, bound, of)


class Measure(NamedTuple):
    name: str
    unit: str = ""
    target: Target | None = None


class Setting(NamedTuple):
    side: str
    seed: int
    quick: bool

    def size(self, full: float, quick: float) -> float:
        return quick if self.quick else full


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    method: str
    run: Callable[[Setting], Figures]
    measures: Sequence[Measure]
    sides: Sequence[str] = (OURS, STOCK, TUNED)
    repeats: int = 3
    budget_secs: float = 10.0
    """Unless --repeats says otherwise, a side that has taken so long is not repeated."""
