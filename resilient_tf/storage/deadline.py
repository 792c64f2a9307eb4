"""Deadlines for calls that have none of their own."""

from __future__ import annotations

import time
from concurrent import futures
from typing import Callable, TypeVar, cast

from ..calls import Call

T = TypeVar("T")

_CHECK_SECS = 0.1


class Deadline:
    """Runs out when a call has shown no progress for `secs`. `check` ends the wait sooner by raising."""

    def __init__(self, secs: float, check: Callable[[], None] = lambda: None) -> None:
        self._secs, self._check = secs, check
        self._ends = time.monotonic() + secs
        self._abandoned = False

    def extend(self) -> None:
        """Notes progress. In a call that has been abandoned it raises, so that the call goes no further."""
        if self._abandoned:
            raise TimeoutError("Abandoned")
        self._ends = time.monotonic() + self._secs

    def wait_for(self, future: futures.Future[T]) -> T:
        try:
            while not future.done():
                left = self._ends - time.monotonic()
                if left <= 0:
                    raise TimeoutError(f"No answer for {self._secs:.0f} s")
                self._check()
                futures.wait([future], min(left, _CHECK_SECS))
        except BaseException:
            self._abandoned = True
            future.cancel()
            raise
        return future.result()

    def run(self, work: Callable[[], T], on_abandon: Callable[[Call], None] = lambda call: None) -> T:
        """Runs a blocking call on a thread that can be left behind."""
        call = Call(work)
        try:
            call.start()
        except RuntimeError:  # The interpreter is shutting down, and starts no more threads.
            call.run()
        try:
            return cast(T, self.wait_for(call))
        finally:
            if self._abandoned:
                on_abandon(call)
