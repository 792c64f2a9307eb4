"""Commits checkpoints behind training, one at a time and in order."""

from __future__ import annotations

import collections
import concurrent.futures
import os
import threading
import time
import weakref
from typing import Any, Callable

from ..calls import spawn
from ..log import logger

# A save that follows another this closely waits for it, as it would in stock.
_BRIEF_SECS = 2.0


class Errand:
    def __init__(
        self, name: str, work: Callable[[], Any], optional: bool, clean_up: Callable[[], None]
    ) -> None:
        self.name = name
        self.work = work
        self.optional = optional
        """Whether a newer save may take its place."""
        self.clean_up = clean_up
        self.outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()


class Errands:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: collections.deque[Errand] = collections.deque()
        self._busy_since: float | None = None
        _all.add(self)

    def submit(self, errand: Errand) -> None:
        """Never holds up training for a slow store: a scheduled save that is still waiting is dropped."""
        with self._changed:
            while self._waiting and self._busy_since is not None:
                remaining = self._busy_since + _BRIEF_SECS - time.monotonic()
                if remaining <= 0:
                    break
                self._changed.wait(remaining)
            for stale in [each for each in self._waiting if each.optional]:
                logger.warning(
                    "Skipping %s for %s: the save before it is still going on.", stale.name, errand.name
                )
                self._waiting.remove(stale)
                stale.clean_up()
            self._waiting.append(errand)
            if self._busy_since is None:
                self._busy_since = time.monotonic()
                spawn("publisher", self._work)

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether nothing is left to do."""
        with self._changed:
            return self._changed.wait_for(lambda: self._busy_since is None, timeout)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._busy_since = time.monotonic() if self._waiting else None
                self._changed.notify_all()
                if not self._waiting:
                    return
                errand = self._waiting.popleft()
            try:
                try:
                    result = errand.work()
                finally:
                    errand.clean_up()
            except BaseException as error:
                errand.outcome.set_exception(error)
            else:
                errand.outcome.set_result(result)


_all: weakref.WeakSet[Errands] = weakref.WeakSet()
os.register_at_fork(after_in_child=_all.clear)


def wait_for_pending_commits(timeout: float) -> None:
    """A script that looks for its own newest checkpoint expects a scheduled save to be there, as in stock."""
    for errands in list(_all):
        errands.wait(timeout)
