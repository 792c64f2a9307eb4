"""Retention by a Saver's own list, as in stock."""

from __future__ import annotations

import dataclasses
import os
import threading
import weakref
from typing import Any, Callable, Iterable

from ..runtime import compat
from .stored.names import prefix_of
from .stored.retention import Decision, Retention
from .stored.state import State


@dataclasses.dataclass
class _Memory:
    """What a Saver's own list does not tell."""

    inherited: set[str] = dataclasses.field(default_factory=set)
    prefixes: set[str] = dataclasses.field(default_factory=set)
    overdue: dict[str, float] = dataclasses.field(default_factory=dict)
    """When each path left the list. It is deleted by the Saver's next commit to that path's directory."""


_lock = threading.Lock()
_memories: weakref.WeakKeyDictionary[Any, _Memory] = weakref.WeakKeyDictionary()


class SaverRetention(Retention):
    """One Saver's saves into `folder`, as the script spells it. `holds` knows the other spellings."""

    is_extra = False

    def __init__(self, saver: Any, folder: str, holds: Callable[[str], bool]) -> None:
        self._saver, self._folder, self._holds = saver, folder, holds
        self._memory = _memories.setdefault(saver, _Memory())

    def inherit(self, checkpoints: Iterable[tuple[str, float]]) -> None:
        """Gives the Saver the names and times of the run that it resumes."""
        entries = [(os.path.join(self._folder, name), when) for name, when in checkpoints]
        with _lock:
            self._saver.set_last_checkpoints_with_time(entries)
            self._memory.inherited = {path for path, _ in entries}

    def decide(self, before: State, name: str, now: float) -> Decision:
        with _lock:
            entries, dropped = self._after_saving(name, now)
            overdue, preserved_at = dict(self._memory.overdue), before.preserved_at
            if dropped and self._is_preserved(dropped, before):
                preserved_at = min(dropped[1], now)
            elif dropped and self._may_delete(dropped[0], name):
                overdue[dropped[0]] = now
        listed = [each for each in (self._name_of(path) for path, _ in entries) if each and each != name]
        expired = [
            each
            for each, since in ((self._name_of(path), since) for path, since in overdue.items())
            if each and each not in (*listed, name) and before.times.get(each, 0.0) <= since
        ]
        return Decision([*listed, name], expired, now if preserved_at is None else preserved_at)

    def settle(self, before: State, name: str, now: float, decision: Decision) -> None:
        # A commit to another directory may have moved the list on since `decide`.
        with _lock:
            memory, (entries, dropped) = self._memory, self._after_saving(name, now)
            if dropped and self._is_preserved(dropped, before):
                compat.note_preserved(self._saver, dropped[1])
            elif dropped and self._may_delete(dropped[0], name):
                memory.overdue[dropped[0]] = now
            for path in [path for path in memory.overdue if self._name_of(path) in (*decision.expired, name)]:
                del memory.overdue[path]
            memory.prefixes.add(prefix_of(name))
            self._saver.set_last_checkpoints_with_time(entries)

    def _after_saving(
        self, name: str, now: float
    ) -> tuple[list[tuple[str, float]], tuple[str, float] | None]:
        """The Saver's list, and what falls off it. That is one at most, even if it inherited too many."""
        entries, limit = compat.last_checkpoints_with_time(self._saver), self._saver.saver_def.max_to_keep
        if not limit:
            return entries, None
        entries = [each for each in entries if self._name_of(each[0]) != name]
        entries.append((os.path.join(self._folder, name), now))
        return (entries[1:], entries[0]) if len(entries) > limit else (entries, None)

    def _is_preserved(self, entry: tuple[str, float], before: State) -> bool:
        """Stock's period begins anew with each process, so a job that restarts often would keep none."""
        due = compat.next_preserved_after(self._saver)
        if before.preserved_at is not None:
            due = min(due, before.preserved_at + self._saver.saver_def.keep_checkpoint_every_n_hours * 3600)
        return entry[1] > due

    def _may_delete(self, path: str, saving: str) -> bool:
        """A resumed `checkpoint` file may have listed another Saver's."""
        own = {*self._memory.prefixes, prefix_of(saving)}
        return path not in self._memory.inherited or prefix_of(os.path.basename(path)) in own

    def _name_of(self, path: str) -> str | None:
        folder, name = os.path.split(path)
        return name if folder == self._folder or self._holds(folder) else None
