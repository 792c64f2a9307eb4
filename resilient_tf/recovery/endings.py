"""The reasons for which a session closes, and what each one saves."""

from __future__ import annotations

import dataclasses
import enum
import math

from ..cluster import markers


class Saves(enum.Enum):
    QUEUED = enum.auto()
    """Only what the script has asked for."""
    EVERYTHING = enum.auto()
    """Also the scheduled saves that failed. The session fails if a fault undid its last steps."""
    NEWEST_SNAPSHOT = enum.auto()
    LIVE_STATE = enum.auto()
    """Or the newest snapshot, if the servers are gone."""


@dataclasses.dataclass(frozen=True)
class Ending:
    action: str
    """What the markers and the last event call it."""
    saves: Saves
    flush_secs: float
    """How long it waits for the commits that are queued."""
    goodbye_secs: float
    """How long it tries to tell the cluster. Unless it has, the next chief adopts the live state."""


FINISHED = Ending(markers.FINISHED, Saves.EVERYTHING, math.inf, 5.0)
INTERRUPTED = Ending(markers.INTERRUPTED, Saves.QUEUED, 5.0, 1.0)
FAILED = Ending("failed", Saves.QUEUED, 30.0, 1.0)
"""An error in the script, or a newer chief."""
GAVE_UP = Ending("failed", Saves.NEWEST_SNAPSHOT, 30.0, 0.0)
PREEMPTED = Ending("preempted", Saves.LIVE_STATE, 30.0, 0.0)
