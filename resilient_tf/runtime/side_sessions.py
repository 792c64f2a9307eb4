"""A connection's sessions on our own graphs, each shared by all threads that run its graph."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator

from ..calls import Call, ConnectionLost
from . import compat
from .compat import tf


class SideSessions:
    def __init__(self) -> None:
        self._current: dict[Any, Any] = {}
        self._users: dict[Any, int] = {}
        """Of each open session, which may have been replaced."""
        self._fault: ConnectionLost | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def use(self, target: str, graph: Any, config: Any) -> Iterator[Any]:
        """A session that meets a fault is replaced at once, and closed when its last user is done.

        Closing it sooner would fail the others' runs, with errors that read like faults or bugs of their own.
        """
        with self._lock:
            if self._fault is not None:
                raise self._fault
            if graph not in self._current:
                self._current[graph] = compat.OwnSession(target, graph, config)
            session = self._current[graph]
            self._users[session] = self._users.get(session, 0) + 1
        is_spoilt = False
        try:
            yield session
        except (RuntimeError, tf.errors.OpError) as error:
            if self._fault is not None:
                raise ConnectionLost(self._fault.cause) from error
            # If it was still preparing these fetches, the session would give the same error for ever.
            is_spoilt = isinstance(error, tf.errors.UnavailableError)
            raise
        finally:
            self._release(graph, session, is_spoilt)

    def end(self, fault: ConnectionLost) -> list[Any]:
        """Returns the open sessions, for the caller to close."""
        with self._lock:
            self._fault, sessions = fault, list(self._users)
            self._current.clear()
            self._users.clear()
        return sessions

    def _release(self, graph: Any, session: Any, is_spoilt: bool) -> None:
        with self._lock:
            if self._fault is not None:
                return
            if is_spoilt and self._current.get(graph) is session:
                del self._current[graph]
            self._users[session] -= 1
            if not self._users[session] and self._current.get(graph) is not session:
                del self._users[session]
                Call(lambda: close([session])).start()


def close(sessions: list[Any]) -> None:
    for session in filter(None, sessions):
        with contextlib.suppress(tf.errors.OpError):
            session.close()
