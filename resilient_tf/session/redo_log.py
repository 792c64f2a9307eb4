"""The script's warm start and restores, for as long as no snapshot holds them. A rollback does them again."""

from __future__ import annotations

import copy
import sys
import threading
from typing import Any, Callable, NamedTuple

from ..clock import Clock
from ..errors import RecoveryFailedError
from ..recovery.state import Load
from .caller import Caller
from .effects import Effects

_MOST_BYTES = 256 << 20
_MOST_ENTRIES = 100_000


def kept_feeds(feed_dict: Any, effects: Effects) -> tuple[dict[Any, Any] | None, int]:
    """Copies, since the script may reuse its arrays, and their size. `None` if the run cannot be repeated."""
    feeds = feed_dict or {}
    nbytes = sum(getattr(each, "nbytes", sys.getsizeof(each)) for each in feeds.values())
    is_repeatable = not effects.may_block and nbytes <= _MOST_BYTES
    return {key: copy.copy(value) for key, value in feeds.items()} if is_repeatable else None, nbytes


def key_for(effects: Effects) -> object:
    """Equal where a later run makes the earlier one needless."""
    return effects if effects.assigns_whole and (effects.only_overwrites or not effects.writers) else object()


class _Entry(NamedTuple):
    serial: int
    redo: Callable[[Caller], object]
    nbytes: int
    is_local: bool


class RedoLog:
    def __init__(self, where: str, clock: Clock) -> None:
        self.first_step_serial = 0
        """What was written before it is in any checkpoint that holds a step of this session."""
        self._where, self._clock = where, clock
        self._entries: dict[object, _Entry] = {}
        self._nbytes = 0
        self._needs_serial = 0
        """A load from before this lacks a write that the log no longer has."""
        self._lock = threading.Lock()

    def add(self, key: object, redo: Callable[[Caller], object] | None, nbytes: int, is_local: bool) -> None:
        """It replaces the entry with the same key. `redo` is `None` for a write that cannot be done again."""
        serial = self._clock.next_serial()
        with self._lock:
            replaced = self._entries.pop(key, None)
            self._nbytes -= replaced.nbytes if replaced else 0
            if redo is None or self._nbytes + nbytes > _MOST_BYTES or len(self._entries) >= _MOST_ENTRIES:
                self._needs_serial = serial
            else:
                self._entries[key] = _Entry(serial, redo, nbytes, is_local)
                self._nbytes += nbytes

    def note_step(self) -> None:
        self.first_step_serial = self.first_step_serial or self._clock.next_serial()

    def forget_before(self, serial: int, with_locals: bool) -> None:
        """For a snapshot, or for a commit, which has no local variables."""
        with self._lock:
            for key, entry in list(self._entries.items()):
                if entry.serial < serial and (with_locals or not entry.is_local):
                    del self._entries[key]
                    self._nbytes -= entry.nbytes
                    self._needs_serial = max(self._needs_serial, 0 if entry.is_local else entry.serial)

    def is_ahead_of(self, load: Load) -> bool:
        return bool(self._missing_from(load)) or load.serial < self._needs_serial

    def redo(self, load: Load, caller: Caller) -> None:
        if load.serial < self._needs_serial:
            raise RecoveryFailedError(
                f"A lost parameter server took the run back to before the script's own warm start or "
                f"restore, which {self._where} cannot repeat. Start this task again, and the script does."
            )
        for entry in self._missing_from(load):
            entry.redo(caller)

    def _missing_from(self, load: Load) -> list[_Entry]:
        with self._lock:
            return [each for each in self._entries.values() if each.is_local or each.serial > load.serial]
