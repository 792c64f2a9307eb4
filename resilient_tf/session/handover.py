"""What a plain script has done before it trains, for the recovering session to go on from."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, NamedTuple

from ..runtime.connection import Connection
from .effects import Effects
from .job import Job


class SetUpRun(NamedTuple):
    effects: Effects
    feed_dict: Any
    seed: int
    """That of the iterators which it has initialised."""


@dataclasses.dataclass
class Handover:
    runs: dict[Effects, SetUpRun] = dataclasses.field(default_factory=dict)
    """The last of each kind, in their order."""
    restored: str | None = None
    """The checkpoint that all of the weights have come from, if they have."""
    handles: dict[bytes, Any] = dataclasses.field(default_factory=dict)
    """The tensor behind each iterator handle that was fetched."""
    has_written: bool = False
    """Whether it has changed what the servers hold."""
    has_skipped: bool = False
    """Whether a write was left out, to spare a live run."""
    rolls_back: bool = False
    """Whether it has restored an older checkpoint of the live run."""
    job: Job | None = None
    connection: Connection | None = None
    """The one that has seen all of it, if that still works."""
    load: Callable[[Connection], None] = lambda connection: None
    """Makes sure that the servers hold all that the script has written, skipped writes included."""
