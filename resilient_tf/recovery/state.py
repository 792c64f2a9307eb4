"""What is true of a session at one moment. Only the controller's thread changes it."""

from __future__ import annotations

import dataclasses
import enum
import threading
from typing import Any, Callable, Mapping

from ..cluster.markers import Marker


class Phase(enum.Enum):
    CONNECTING = enum.auto()
    LOADING = enum.auto()
    WAITING = enum.auto()
    REGROUPING = enum.auto()
    LOCAL_SETUP = enum.auto()
    HOOKS = enum.auto()
    """The script's own set-up runs again. Queue runners may feed it."""
    RUNNING = enum.auto()
    CHECKING = enum.auto()
    CLOSING = enum.auto()


# A fault leads from any phase to CONNECTING, and the end of the session to CLOSING.
_NEXT = {
    Phase.CONNECTING: {Phase.LOADING, Phase.WAITING, Phase.REGROUPING, Phase.LOCAL_SETUP},
    Phase.LOADING: {Phase.LOCAL_SETUP},
    Phase.WAITING: {Phase.LOCAL_SETUP},
    Phase.REGROUPING: {Phase.LOCAL_SETUP},
    Phase.LOCAL_SETUP: {Phase.HOOKS, Phase.RUNNING},
    Phase.HOOKS: {Phase.RUNNING},
    Phase.RUNNING: {Phase.CHECKING},
    Phase.CHECKING: {Phase.HOOKS},
}

INITIALISERS, SNAPSHOT, CHECKPOINT, CHIEF = (
    "the initialisers",
    "a snapshot",
    "checkpoint",
    "the chief's restore",
)


@dataclasses.dataclass(frozen=True)
class Run:
    id: str = ""
    name: str | None = None


@dataclasses.dataclass(frozen=True)
class Load:
    """What the weights on the servers descend from."""

    source: str = ""
    step: int | None = None
    id: int = 0
    warm_start_done: bool = False
    """Whether the weights hold all that the script writes before its first step."""
    serial: int = 0
    """That of the capture which was loaded. If that is unknown, one that is surely no later."""
    checkpoint: str = ""
    restored_locals: frozenset[str] = frozenset()
    """The local variables that went back with the weights. A checkpoint has none."""

    def describe(self) -> str:
        return f"{self.source} {self.checkpoint}".strip()


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a task came to hold a usable state."""

    action: str
    step: int | None = None
    continues: bool = False
    """Whether the state holds training that a script's start-up would know nothing of."""
    is_restart: bool = False
    """Whether an earlier process of this worker took part in the run."""
    lost_servers: str = ""
    previous_step: int | None = None
    """The step that a restore went back from, if the server that counts steps survived."""

    @property
    def has_loaded(self) -> bool:
        return self.action in ("restore", "initialise")


@dataclasses.dataclass(frozen=True)
class RunState:
    phase: Phase = Phase.CONNECTING
    run: Run = Run()
    load: Load = Load()
    connection: Any = None
    epoch: int = 0
    """Rises with each new connection, and each time that the old one is taken up again after a fault."""
    recoveries: int = 0
    marker: Marker | None = None
    """What the servers must hold for this connection to go on."""
    start: Outcome | None = None
    """How the session began, once it has."""
    workers: int = 0
    """How many others take part, as far as the chief knows."""
    is_over: bool = False
    """Whether the job has ended around this task."""
    refusal: str | None = None
    """Once set, a training step ends the loop with `OutOfRangeError`."""

    @property
    def is_joined(self) -> bool:
        return self.phase in (Phase.LOCAL_SETUP, Phase.HOOKS, Phase.RUNNING)


class SharedState:
    """Holds the `RunState`. Any thread may read `now`, with no lock."""

    def __init__(self, request_stop: Callable[[], None] = lambda: None) -> None:
        self.now = RunState()
        self.changed = threading.Condition()
        self._request_stop = request_stop

    def update(self, **changes: Any) -> None:
        with self.changed:
            old, new = self.now.phase, changes.get("phase", self.now.phase)
            assert new in (old, Phase.CONNECTING, Phase.CLOSING, *_NEXT.get(old, ())), (old, new)
            self.now = dataclasses.replace(self.now, **changes)
            self.changed.notify_all()

    def end_loop(self, refusal: str | None = None) -> None:
        """Makes the script's `should_stop()` true."""
        self.update(is_over=True, refusal=refusal or self.now.refusal)
        self._request_stop()


@dataclasses.dataclass(frozen=True)
class Profile:
    """What the protocol needs to know of this task. It never changes."""

    task: str
    where: str
    hosts: tuple[str, ...]
    workers: tuple[str, ...] = ()
    addresses: Mapping[str, str] = dataclasses.field(default_factory=dict)
    directory: str | None = None
    run_name: str | None = None
    signature: str = ""
    contract: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    coupled: bool = False
    has_barriers: bool = False
    trains: bool = True
    resumes: bool = True
    script_loads: bool = False
    """Whether the script has filled the servers itself. As on stock, it may train whatever they hold."""
    rolls_back: bool = False
    """Whether it has restored an older checkpoint over the live run."""
    give_up_after_secs: float = float("inf")
    max_wait_secs: float = float("inf")
    crowding: float = 1.0
    """How much less often it polls, so that the first server's load stops growing with the job."""

    def describe(self, task: str) -> str:
        return f"{task} ({self.addresses[task]})" if task in self.addresses else task or "the master"
