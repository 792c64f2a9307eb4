"""The chief's part in positions: it captures and loads those of all tasks with the weights."""

from __future__ import annotations

import contextlib
import secrets
import time
from typing import Callable, Iterator

from ..inputs.position import Count, Positions
from ..inputs.tables import PositionTables
from ..log import logger
from ..runtime.connection import Connection

HOLD_SECS = 1.0
"""The longest that workers wait for a capture. One that takes longer goes on beside their steps."""
_OF_THE_MOMENT = Count.HOLD, Count.SECURES, Count.UNKNOWN, Count.DOUBT


class PositionKeeper:
    """With no tables, it does nothing."""

    def __init__(self, tables: PositionTables | None) -> None:
        self.is_finished = False
        """Once it is, checkpoints get no positions, which are not for the next run."""
        self._tables = tables
        self._secures = False
        self._capture_secs = 0.0

    def read_records(self, connection: Connection) -> dict[int, bytes]:
        """Before a capture, so that no state is ahead of its count."""
        records = self._tables.all_records(connection) if self._tables else {}
        return {key: value for key, value in records.items() if value and key != Count.LOAD.key()}

    def capture(
        self, connection: Connection, records: dict[int, bytes], fetch: Callable[[], None], beside_steps: bool
    ) -> bytes | None:
        """Calls `fetch`, and returns the positions at its start, so that no batch is missed."""
        tables = self._tables
        before = tables.all_counts(connection) if tables else {}
        if tables is None or not Count.TAKEN.among(before):
            fetch()
            has_any = any(Count.WRITES.among(before)) or any(Count.QUEUE.among(records))
            return Positions(_lasting(before), records).encode() if has_any else None
        with self._holding(connection, tables) if beside_steps else contextlib.nullcontext(False) as is_held:
            before, began = tables.all_counts(connection) if is_held else before, time.monotonic()
            fetch()
            after = tables.all_counts(connection) if beside_steps else before
            self._capture_secs = time.monotonic() - began
        # Unless all were held, one more step may have been under way.
        margin = beside_steps and not (is_held and self._capture_secs < HOLD_SECS)
        # Only a lone worker's capture falls between two steps.
        least = int(beside_steps or len(Count.STAGE.among(before)) > 1)
        doubts = {
            Count.DOUBT.beside(key): max(count - before.get(key, 0) + margin, least)
            for key, count in Count.TAKEN.among(after).items()
        }
        return Positions({**_lasting(before), **doubts}, records).encode()

    def load(
        self, connection: Connection, read: Callable[[], bytes | None], what: str, is_start: bool
    ) -> None:
        """`is_start` says that weights with no positions are those that the run began with."""
        if self._tables is None:
            return
        try:
            stored = read()
            positions = None if stored is None else Positions.decode(stored)
        except ValueError as error:
            logger.warning("The input's positions for %s are not applied, because %s.", what, error)
            positions = None
        counts, records = positions or ({Count.UNKNOWN.key(): int(not is_start)}, {})
        records = {**records, Count.LOAD.key(): secrets.token_hex(8).encode()}
        self._tables.replace(
            connection, Positions({**counts, Count.SECURES.key(): int(self._secures)}, records)
        )

    def offer_snapshots(self, connection: Connection, secures: bool) -> None:
        """Says whether a worker that leaves may wait for one."""
        self._secures = secures
        if self._tables is not None:
            self._tables.write(connection, {Count.SECURES.key(): int(secures), Count.HOLD.key(): 0})

    def answer_requests(self, connection: Connection, take_snapshot: Callable[[], None]) -> None:
        if self._tables is None or not self._secures:
            return
        counts = self._tables.all_counts(connection)
        answers = {Count.SECURED.beside(key): value for key, value in Count.REQUESTED.among(counts).items()}
        if any(counts.get(key) != value for key, value in answers.items()):
            take_snapshot()
            self._tables.write(connection, answers)

    @contextlib.contextmanager
    def _holding(self, connection: Connection, tables: PositionTables) -> Iterator[bool]:
        if self._capture_secs >= HOLD_SECS:
            yield False
            return
        tables.write(connection, {Count.HOLD.key(): time.time_ns()})
        yield True
        tables.write(connection, {Count.HOLD.key(): 0})


def _lasting(counts: dict[int, int]) -> dict[int, int]:
    passing = {key for kind in _OF_THE_MOMENT for key in kind.among(counts)}
    return {key: value for key, value in counts.items() if key not in passing}
