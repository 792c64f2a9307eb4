"""Which checkpoints stay after a commit. Pure."""

from __future__ import annotations

import dataclasses
from typing import Container

from .names import series_of, without_spare
from .state import Stamp, State


@dataclasses.dataclass(frozen=True)
class Retention:
    """A Saver's `max_to_keep` and `keep_checkpoint_every_n_hours`."""

    max_to_keep: int | None = 5
    keep_every_hours: float = 10000.0


def after_commit(
    before: State,
    name: str,
    stamp: Stamp,
    retention: Retention,
    *,
    finite: bool,
    now: float,
    damaged: Container[str] = (),
) -> tuple[State, list[str]]:
    """The new state, and the checkpoints to delete. One that is in neither stays, unlisted, for good."""
    sound = [each for each in before.history if each not in damaged and each != name]
    doomed = [each for each in sound if without_spare(each) == name]
    names = [each for each in sound if each not in doomed] + [name]
    times = {**before.times, name: round(now, 3)}
    non_finite = before.non_finite - {name} if finite else before.non_finite | {name}
    preserved_at = times[name] if before.preserved_at is None else before.preserved_at

    # Savers that share a `checkpoint` file each count their own checkpoints.
    series = [each for each in names if series_of(each) == series_of(name)]
    last_finite = [each for each in series if each not in non_finite][-1:]
    for old in series[: -(retention.max_to_keep or 1)]:
        if old in last_finite:
            continue
        names.remove(old)
        if times.get(old, 0.0) > preserved_at + retention.keep_every_hours * 3600:
            preserved_at = times[old]
        elif retention.max_to_keep:
            doomed.append(old)
    return State(name, tuple(names), stamp, name, times, non_finite, preserved_at), doomed
