"""What a session's callers wait for: a working connection, or the error that ended the session."""

from __future__ import annotations

import threading
from typing import Callable

from ..log import one_line
from ..runtime.compat import tf
from ..runtime.link import Severed
from .connection import Connection

TICK_SECS = 0.1


def stopped() -> Exception:
    return tf.errors.CancelledError(None, None, "The session is stopping.")


class Current:
    def __init__(self, is_stopping: Callable[[], bool]) -> None:
        self.latest: Connection | None = None
        """It may be severed, or still being set up."""
        self.failure: BaseException | None = None
        self.is_replaying = False
        self._is_stopping = is_stopping
        self._ready: Connection | None = None
        self._changed = threading.Condition()
        self._ended = threading.Event()

    @property
    def ready(self) -> Connection | None:
        connection = self._ready
        return connection if connection is not None and connection.link.fault is None else None

    def wait(self, background: bool) -> Connection:
        with self._changed:
            while True:
                if self.failure is not None:
                    raise self.failure
                connection = self.ready
                if connection is None and background and self.is_replaying:
                    # A hook that is being replayed may wait for a queue runner's input.
                    connection = self.latest
                if connection is not None and connection.link.fault is None:
                    return connection
                is_service = background or isinstance(threading.current_thread(), tf.train.LooperThread)
                if is_service and self._is_stopping():
                    raise stopped()
                self._changed.wait(TICK_SECS)

    def replace(self, connection: Connection, ready: bool) -> None:
        with self._changed:
            self.latest = connection
            if self.failure is not None:
                connection.link.sever(Severed(one_line(self.failure)))
            self._ready = connection if ready else None

    def publish(self) -> None:
        with self._changed:
            if self.failure is None:
                self._ready = self.latest
            self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        """Ends the session. Every waiting and later call raises `error`."""
        with self._changed:
            if self.failure is not None:
                return
            self.failure, self._ready = error, None
            self._ended.set()
            self._changed.notify_all()
            if self.latest is not None:
                self.latest.link.sever(Severed(one_line(error)))

    def pause(self, seconds: float) -> None:
        if self._ended.wait(seconds):
            assert self.failure is not None
            raise self.failure
