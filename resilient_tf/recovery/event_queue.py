"""How other threads reach the controller."""

from __future__ import annotations

import queue
import threading
from concurrent import futures
from typing import Any, Callable, NamedTuple

from ..calls import ConnectionLost
from ..cluster.markers import View
from ..log import one_line
from .roles import Role
from .state import Phase, RunState, SharedState


class Request(NamedTuple):
    work: Callable[[Role], Any]
    outcome: futures.Future[Any]


class EventQueue:
    """`seen` is the state that the posting thread acted on. A fault or view of an earlier epoch is stale."""

    def __init__(self, state: SharedState) -> None:
        self.failure: BaseException | None = None
        """What ended the session. The first counts."""
        self.ended = threading.Event()
        self._state = state
        self._events: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()

    def post_fault(self, seen: RunState, fault: ConnectionLost) -> None:
        """The controller may itself be waiting for the cluster, so its calls are ended here."""
        with self._state.changed:
            now = self._state.now
            if now.epoch != seen.epoch:
                return
            if now.phase is Phase.RUNNING:
                fault = now.connection.suspend(fault)
            elif now.phase is not Phase.CHECKING:
                now.connection.abandon(fault)
            self._events.put((seen.epoch, fault))

    def post_heartbeat(self, seen: RunState, view: View) -> None:
        self._events.put((seen.epoch, view))

    def request(self, work: Callable[[Role], Any]) -> futures.Future[Any]:
        """Has the controller's thread do the work, between two events."""
        request = Request(work, futures.Future())
        with self._state.changed:
            if self.failure is None:
                self._events.put((0, request))
            else:
                request.outcome.set_exception(self.failure)
        return request.outcome

    def wake(self) -> None:
        self._events.put((0, None))

    def end(self, error: BaseException) -> None:
        """Every waiting and later call raises `error`, or the one that came before it."""
        with self._state.changed:
            self.failure = self.failure or error
            self.ended.set()
            self.wake()
            self._state.changed.notify_all()
            if self._state.now.connection is not None:
                self._state.now.connection.abandon(ConnectionLost(one_line(self.failure)))

    def take(self) -> ConnectionLost | View | Request | None:
        """For the controller. It waits for one."""
        epoch, event = self._events.get()
        return event if isinstance(event, Request) or epoch == self._state.now.epoch else None

    def is_empty(self) -> bool:
        return self._events.empty()
