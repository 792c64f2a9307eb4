"""The directories that one session saves to, each with its manager."""

from __future__ import annotations

import threading
from typing import Iterator

from ..options import Options
from .directory import RunDirectory
from .manager import CheckpointManager

# A script may export each step into a folder of its own, and an open one may keep a thread.
_MOST_OTHERS = 8


class Managers:
    def __init__(self, main: RunDirectory | None, options: Options) -> None:
        self._main, self._options = main, options
        self._managers = {main: CheckpointManager(main)} if main else {}
        self._lock = threading.RLock()

    def __iter__(self) -> Iterator[CheckpointManager]:
        with self._lock:
            return iter(list(self._managers.values()))

    def keep_open(self, main: RunDirectory) -> None:
        """For a session that has learnt its own directory only now."""
        self._main = main

    def find(self, folder: str, state_file: str) -> RunDirectory | None:
        """The open directory that has this path, in any spelling, and this `checkpoint` file."""
        directories = (manager.directory for manager in self)
        return next(
            (each for each in directories if each.state_file == state_file and each.holds(folder)), None
        )

    def open(self, folder: str, state_file: str) -> RunDirectory:
        with self._lock:
            main, found = self._main, self.find(folder, state_file)
            if found is None:
                # A private working copy's path leads to no record.
                typed = main.url if main and main.is_private and main.holds(folder) else folder
                found = RunDirectory(typed or ".", self._options, state_file)
            return self.of(found).directory

    def of(self, directory: RunDirectory) -> CheckpointManager:
        with self._lock:
            manager = self._managers.pop(directory, None) or CheckpointManager(directory)
            self._managers[directory] = manager
            others = [each for each in self._managers.values() if each.directory is not self._main]
            unused = [each for each in others[:-_MOST_OTHERS] if each.wait(0) and not each.failed_series]
            for each in unused:
                del self._managers[each.directory]
                each.directory.close()
            return manager

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether every save has been seen to."""
        return all(manager.wait(timeout) for manager in self)
