"""Calls on helper threads, which the caller can walk away from."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from typing import Any, Callable

_IDLE_HELPER_SECS = 5.0


class Call:
    """A function running on a helper thread. The first outcome counts: its own, or an abort."""

    __slots__ = ("_outcome", "_work", "background", "started")

    def __init__(self, work: Callable[[], Any], background: bool = False) -> None:
        self._work = work
        self._outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self.background = background
        self.started = time.monotonic()

    def start(self) -> Call:
        try:
            _idle_helpers.pop().put(self)
        except IndexError:
            inbox: queue.SimpleQueue[Call] = queue.SimpleQueue()
            inbox.put(self)
            threading.Thread(target=_help, args=(inbox,), name="resilient_tf-call", daemon=True).start()
        return self

    def abort(self, error: BaseException) -> None:
        self._outcome.put((None, error))

    def result(self, timeout: float | None = None) -> Any:
        """Raises `queue.Empty` if there is no outcome in time. An outcome can be taken once."""
        value, error = self._outcome.get(timeout=timeout)
        if error is not None:
            raise error
        return value

    def _perform(self, inbox: queue.SimpleQueue[Call]) -> None:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = self._work(), None
        except BaseException as error:
            outcome = None, error
        # Free before the caller wakes, so that its next call finds this thread.
        _idle_helpers.append(inbox)
        self._outcome.put(outcome)


_idle_helpers: list[queue.SimpleQueue[Call]] = []
os.register_at_fork(after_in_child=_idle_helpers.clear)


def _help(inbox: queue.SimpleQueue[Call]) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_HELPER_SECS)._perform(inbox)
        except queue.Empty:
            # If the inbox is no longer listed, a caller has just taken it.
            with contextlib.suppress(ValueError):
                _idle_helpers.remove(inbox)
                return


def in_parallel(jobs: list[Callable[[], Any]]) -> list[Any]:
    """Runs the jobs at once. All have ended before the first error is raised."""
    if len(jobs) == 1:
        return [jobs[0]()]
    results, errors = [], []
    for call in [Call(job).start() for job in jobs]:
        try:
            results.append(call.result())
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results
