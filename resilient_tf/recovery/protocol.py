"""What each task does next, as pure functions of what it has observed."""

from __future__ import annotations

import dataclasses
import enum
from typing import Collection, Iterable, Mapping, Optional

from ..cluster.markers import FINISHED, INTERRUPTED, LOADING, READY, REGROUPING, Marker, Slot

Markers = Mapping[str, Optional[Marker]]


def newest(markers: Iterable[Marker | None]) -> Marker | None:
    present = [marker for marker in markers if marker is not None]
    return max(present, key=lambda each: (each.term, each.generation, each.state != LOADING), default=None)


def intact(markers: Markers, stateful: Collection[str]) -> Marker | None:
    """The run's marker, if every server that holds state still holds that of one completed load.

    A chief that dies while writing leaves markers that differ. One that has left `loading` is proof
    enough, since none does before the load is complete everywhere.
    """
    held = [markers[host] for host in stateful]
    if None in held or len({marker.load for marker in held if marker}) != 1:
        return None
    return newest(marker for marker in held if marker and marker.state != LOADING)


def agreed(markers: Markers) -> Marker | None:
    """The marker, if all servers tell a worker the same."""
    told = {marker and (marker.load, marker.generation, marker.state) for marker in markers.values()}
    return None if len(told) != 1 else newest(markers.values())


class Start(enum.Enum):
    ADOPT = enum.auto()
    """Go on with the live state."""
    RESUME = enum.auto()
    """Load the newest snapshot or checkpoint."""
    RESTART = enum.auto()
    """Load the newest checkpoint or initialise, as stock does."""
    AFRESH = enum.auto()
    """Set the checkpoints aside and initialise."""


@dataclasses.dataclass(frozen=True)
class Intent:
    """What a starting chief knows without asking the cluster."""

    directory: str
    signature: str
    run_name: str | None = None
    stored_names: tuple[str | None, ...] = ()
    """The run name in the directory, if a commit of ours is there."""
    edited: bool = False
    """Whether someone has pointed the directory at an earlier checkpoint, or put a backup in its place."""
    has_checkpoints: bool = False
    is_being_trained: bool = False
    """Whether a worker that trained under the last chief is still there."""
    ended_terms: frozenset[int] = frozenset()
    """Those of the sessions that this very process has opened before."""


def why_not_continued(last: Marker, intent: Intent) -> str | None:
    if intent.edited:
        return "the directory now names an earlier checkpoint"
    if last.term in intent.ended_terms:
        return "this script has opened a new session"
    if last.signature != intent.signature:
        return "the variables differ"
    # Scripts put the time of their start in the directory's name.
    if last.directory != intent.directory and (intent.has_checkpoints or not intent.is_being_trained):
        return f"it belongs to {last.directory or 'no directory'}"
    return None


def chief_at_start(markers: Markers, stateful: Collection[str], intent: Intent) -> Start:
    last = newest(markers.values())
    is_ours = last is not None and (last.directory == intent.directory or intent.is_being_trained)
    names = intent.stored_names or ((last.run_name,) if last and is_ours else ())
    if intent.run_name is not None and any(name != intent.run_name for name in names):
        return Start.AFRESH
    if last is None:
        return Start.RESTART if intent.edited else Start.RESUME
    if last.state in (FINISHED, INTERRUPTED) or why_not_continued(last, intent):
        return Start.RESTART
    is_half_restored = any(marker and marker.restoring for marker in markers.values())
    if intact(markers, stateful) and not is_half_restored:
        return Start.ADOPT
    return Start.RESUME if last.directory == intent.directory else Start.RESTART


class Repair(enum.Enum):
    REJOIN = enum.auto()
    RESTORE = enum.auto()
    YIELD = enum.auto()
    """A newer chief has the cluster."""


def chief_after_fault(markers: Markers, stateful: Collection[str], ours: Marker) -> Repair:
    if any(marker is not None and marker.term > ours.term for marker in markers.values()):
        return Repair.YIELD
    live = intact(markers, stateful)
    return Repair.REJOIN if live is not None and live.load == ours.load else Repair.RESTORE


def next_generation(markers: Markers, ours: Marker | None) -> int:
    return 1 + max((marker.generation for marker in (*markers.values(), ours) if marker), default=0)


def regroup_requests(slots: Mapping[str, Slot], marker: Marker) -> list[str]:
    return sorted(task for task, slot in slots.items() if marker.coupled and slot.wants > marker.generation)


def still_stepping(expected: Iterable[str], slots: Mapping[str, Slot], generation: int) -> list[str]:
    """The workers that have not said that they are out of their step."""
    return sorted(
        task
        for task in expected
        if task not in slots or not (slots[task].left or slots[task].wants >= generation)
    )


class Join(enum.Enum):
    NOW = enum.auto()
    WAIT = enum.auto()
    PARK = enum.auto()
    """Say that we are out of our step, and wait for the generation being prepared."""
    REQUEST = enum.auto()
    """Ask for the next generation, and wait."""
    OVER = enum.auto()
    """Our job finished, and its state is gone."""
    STRAY = enum.auto()
    """The cluster now trains another run."""


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A worker that wants to join."""

    task: str
    coupled: bool = False
    last: Marker | None = None
    """The marker of its last look, if it has joined in this session."""
    directory: str | None = None
    run_name: str | None = None
    joins_any_run: bool = False


def worker_action(markers: Markers, slot: Slot, worker: Candidate) -> Join:
    marker, latest, last = agreed(markers), newest(markers.values()), worker.last
    if last is not None and latest is not None and latest.run_id != last.run_id and not worker.joins_any_run:
        if last.state == FINISHED or latest.follows == last.run_id:
            return Join.OVER
        if not _was_meant_for(worker, latest, last):
            return Join.STRAY
    if marker is None:
        lost = None in markers.values() and last is not None
        finished = any(each is not None and each.state == FINISHED for each in (last, latest))
        return Join.OVER if lost and finished else Join.WAIT
    if marker.state in (LOADING, REGROUPING):
        return Join.PARK
    # A coupled chief may need this worker for the set-up in which it redoes the script's writes.
    if marker.restoring and not marker.coupled:
        return Join.WAIT
    if last is None and worker.run_name not in (None, marker.run_name) and marker.run_name is not None:
        return Join.WAIT
    if marker.state != READY:
        return Join.NOW if last is not None else Join.WAIT
    has_spent_tokens = slot.joined == marker.generation or worker.task in marker.absent
    return Join.REQUEST if worker.coupled and marker.coupled and has_spent_tokens else Join.NOW


def _was_meant_for(worker: Candidate, new: Marker, old: Marker) -> bool:
    """A worker that starts before its chief may first join what an earlier job left on the servers."""
    return worker.directory == new.directory != old.directory or (
        worker.run_name is not None and worker.run_name == new.run_name != old.run_name
    )


def is_current(markers: Markers, joined: Marker) -> bool:
    """Whether a task that set up for `joined` may go on stepping, or the chief that wrote it loading."""
    is_preparing = joined.state in (LOADING, REGROUPING)
    return all(
        marker is not None
        and (marker.load, marker.generation) == (joined.load, joined.generation)
        and (marker.term == joined.term if is_preparing else marker.state not in (LOADING, REGROUPING))
        for marker in markers.values()
    )


def too_few_remain(left: Collection[str], chief: str, workers: int, gradients_needed: int | None) -> bool:
    """Whether a wait can never end. `gradients_needed` is `None` for a barrier, which needs everyone."""
    if gradients_needed is None or chief in left:
        return bool(left)
    return bool(left) and workers - len(left) < min(gradients_needed, workers)
