"""Deadlines for calls that have none of their own."""

from __future__ import annotations

import concurrent.futures
import threading
import time
from typing import Callable, TypeVar

T = TypeVar("T")


class Deadline:
    """Runs out when a call has shown no progress for `secs`."""

    def __init__(self, secs: float) -> None:
        self._secs = secs
        self._ends = time.monotonic() + secs
        self._abandoned = False

    def extend(self) -> None:
        """Notes progress. In a call that has been abandoned it raises, so that the call goes no further."""
        if self._abandoned:
            raise TimeoutError("Abandoned")
        self._ends = time.monotonic() + self._secs

    def wait_for(self, future: concurrent.futures.Future[T]) -> T:
        try:
            while not future.done():
                left = self._ends - time.monotonic()
                if left <= 0:
                    raise TimeoutError(f"No answer for {self._secs:.0f} s")
                concurrent.futures.wait([future], left)
        except BaseException:
            self._abandoned = True
            future.cancel()
            raise
        return future.result()

    def run(self, call: Callable[[], T]) -> T:
        """Runs a blocking call on a thread that can be left behind."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

        try:
            threading.Thread(target=work, name="resilient_tf-store", daemon=True).start()
        except RuntimeError:  # The interpreter is shutting down, and starts no more threads.
            work()
        return self.wait_for(future)
