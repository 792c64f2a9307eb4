"""Calls on helper threads, which the caller can walk away from."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import queue
import sys
import threading
import time
from concurrent import futures
from typing import Any, Callable

_IDLE_HELPER_SECS = 5.0
_SETTLE_SECS = 2.0


class ConnectionLost(Exception):
    """Why a connection is in doubt, or was given up. Every call that it ends raises it."""

    def __init__(
        self, cause: str, where: str = "", since: float | None = None, needs_new_session: bool = False
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.where = where
        self.since = time.monotonic() if since is None else since
        self.needs_new_session = needs_new_session


class Call(futures.Future):
    """The future of a function on a helper thread. The first outcome counts: its own, or an abort.

    A standard executor would not do: it joins its threads at exit, and ours may never return.
    """

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__()
        self._work = work
        self._undecided = threading.Lock()
        self._unsettled = threading.Lock()
        self._unsettled.acquire()
        self.started = time.monotonic()

    def start(self) -> Call:
        try:
            _idle_helpers.pop().put(self)
        except IndexError:
            inbox: queue.SimpleQueue[Call] = queue.SimpleQueue()
            inbox.put(self)
            spawn("call", lambda: _help(inbox))
        return self

    def run(self) -> Call:
        """Does the work on this thread."""
        self._settle(*self._outcome())
        return self

    def outcome(self) -> Any:
        """`result()` for the one thread that started it, at a fraction of the cost. Every step pays this."""
        self._unsettled.acquire()
        return self.result()

    def abort(self, error: BaseException) -> None:
        self._settle(None, error)

    def cancel(self) -> bool:
        """The work cannot be stopped, and whoever left it behind may still want to know when it ends."""
        return False

    def _outcome(self) -> tuple[Any, BaseException | None]:
        try:
            return self._work(), None
        except BaseException as error:
            return None, error

    def _settle(self, value: Any, error: BaseException | None) -> None:
        if self._undecided.acquire(False):
            self.set_result(value) if error is None else self.set_exception(error)
            self._unsettled.release()

    def _perform(self, inbox: queue.SimpleQueue[Call]) -> None:
        value, error = self._outcome()
        # Free before the caller wakes, so that its next call finds this thread.
        _idle_helpers.append(inbox)
        self._settle(value, error)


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
    is_busy = any(thread.is_alive() for thread in _threads.copy())
    if is_busy and sys.platform == "linux" and "tensorflow" in sys.modules:
        # Python ends such a thread, which C++ answers with std::terminate. From now on that only parks it.
        set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
        set_terminate(ctypes.CDLL(None).pause)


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
