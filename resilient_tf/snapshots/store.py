"""What a session asks of the place that keeps its snapshots."""

from __future__ import annotations

import abc
from typing import Any, Callable, ContextManager, NamedTuple

from ..checkpoint.layout import Assignment
from ..checkpoint.meter import Meter
from ..runtime.connection import Connection
from .manifest import Snapshot


class Origin(NamedTuple):
    """The moment that a capture shows."""

    serial: int
    load: int
    warm_start_done: bool
    positions: bytes | None = None


Hold = Callable[[Callable[[int], None]], Origin]
"""Calls the function with a serial, to read the servers while their state stands still. It may call it twice.

From then until the capture returns, no other capture reads them.
"""


class DamagedSnapshotError(Exception):
    """The store has warned, and will not offer that snapshot again."""


class SnapshotStore(abc.ABC):
    """It alone knows which snapshots are valid: the run's own, from the directory's last commit onwards."""

    location: str
    committed_serial: int
    """That of the directory's last whole commit."""

    @abc.abstractmethod
    def begin_run(self, run_id: str, committed_serial: int) -> None: ...

    @abc.abstractmethod
    def note_commit(self, serial: int) -> None:
        """The directory now holds this capture, which makes the earlier ones obsolete."""

    @abc.abstractmethod
    def capacity(self) -> int: ...

    @abc.abstractmethod
    def route(self) -> str:
        """Where it keeps the large variables. Unless that is the spool, a checkpoint is no snapshot."""

    @abc.abstractmethod
    def copy_secs(self) -> float:
        """What a capture is likely to take, once TensorFlow has prepared it and each variable has a base."""

    @abc.abstractmethod
    def capture(
        self, connection: Connection, saver: Any, hold: Hold, meter: Meter, keep: bool, fallback: str | None
    ) -> Snapshot:
        """Call `release` afterwards.

        Args:
            connection: It is not replaced half-way.
            saver: What to capture.
            hold: Keeps the state still.
            meter: Paces the transfer.
            keep: Whether to add all other state, and keep the whole as a snapshot.
            fallback: A folder for a checkpoint's capture, if the store has no room. Without one, the capture
                is optional, and may raise `OSError` or `SlowLinkError`.
        """

    @abc.abstractmethod
    def release(self, snapshot: Snapshot) -> None: ...

    @abc.abstractmethod
    def as_checkpoint(self, snapshot: Snapshot, fallback: str) -> ContextManager[str]:
        """The prefix of one whole checkpoint, for the length of the block. Raises `DamagedSnapshotError`."""

    @abc.abstractmethod
    def newest(self, finite_only: bool = False) -> ContextManager[Snapshot | None]:
        """The newest that is valid and sound. It stays for the length of the block."""

    @abc.abstractmethod
    def restore(
        self,
        connection: Connection,
        snapshot: Snapshot,
        wanted: Callable[[Assignment], bool],
        before_write: Callable[[], None],
    ) -> list[Assignment]:
        """Returns what it has restored. Raises `DamagedSnapshotError`, perhaps half-way."""

    @abc.abstractmethod
    def discard(self) -> None:
        """Gives up the run's snapshots, because it has ended or gone back behind them."""

    @abc.abstractmethod
    def close(self) -> None: ...
