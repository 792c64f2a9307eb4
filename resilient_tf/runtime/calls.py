"""Calls on helper threads, which the caller can walk away from."""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import threading
import time
from typing import Any, Callable, Iterator

_IDLE_HELPER_SECS = 5.0
_SETTLE_SECS = 2.0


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
            spawn("call", lambda: _help(inbox))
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
_threads: set[threading.Thread] = set()
_dismissal = Call(lambda: None)
os.register_at_fork(after_in_child=_idle_helpers.clear)


def spawn(name: str, work: Callable[[], Any]) -> None:
    """Starts a thread that cannot keep the process alive, but is given a moment to end when that exits."""
    _threads.difference_update([each for each in _threads.copy() if not each.is_alive()])
    thread = threading.Thread(target=work, name=f"resilient_tf-{name}", daemon=True)
    thread.start()
    _threads.add(thread)


def _help(inbox: queue.SimpleQueue[Call]) -> None:
    while True:
        try:
            call = inbox.get(timeout=_IDLE_HELPER_SECS)
        except queue.Empty:
            # If the inbox is no longer listed, a caller has just taken it.
            with contextlib.suppress(ValueError):
                _idle_helpers.remove(inbox)
                return
        else:
            if call is _dismissal:
                return
            call._perform(inbox)
            del call


@atexit.register
def _settle() -> None:
    """A thread that comes out of TensorFlow while Python shuts down aborts the process."""
    deadline = time.monotonic() + _SETTLE_SECS
    while any(thread.is_alive() for thread in _threads.copy()) and time.monotonic() < deadline:
        with contextlib.suppress(IndexError):
            while True:
                _idle_helpers.pop().put(_dismissal)
        time.sleep(0.005)


class ThreadFlag:
    """True on each thread that is inside `raised()`."""

    def __init__(self) -> None:
        self._threads: set[int] = set()

    def __bool__(self) -> bool:
        return threading.get_ident() in self._threads

    @contextlib.contextmanager
    def raised(self) -> Iterator[None]:
        self._threads.add(threading.get_ident())
        try:
            yield
        finally:
            self._threads.discard(threading.get_ident())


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
