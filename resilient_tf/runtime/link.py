"""One connection to the cluster, whose calls can be abandoned.

TensorFlow may never give back a call to a task that is away, not even when its session is closed. So
each call runs on a helper thread while the caller waits in Python, where it can be woken and where signal
handlers run.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any, Callable

from ..calls import Call
from ..log import one_line
from . import compat
from .compat import tf


class Severed(Exception):
    """Why a link was given up. Every call that was waiting on the link raises it."""

    def __init__(self, cause: str, where: str = "", since: float | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.where = where
        self.since = time.monotonic() if since is None else since

    @classmethod
    def by(cls, error: BaseException) -> Severed:
        if isinstance(error, Severed):
            return error
        fault = cls(one_line(error))
        fault.__cause__ = error
        return fault


class Link:
    """A session on the user's graph and one on each of our own graphs. They never recover.

    Our ops live in graphs of their own and reach the user's variables by shared name, which keeps them
    out of every saved graph and export.
    """

    def __init__(self, target: str, session: Any, side_config: Any, in_process: bool = False) -> None:
        self.session = session
        self.fault: Severed | None = None
        self.diagnosis: Severed | None = None
        """The real cause, known in advance, of the errors that cutting a connection is about to bring."""
        self.severed = threading.Event()
        self.closed = threading.Event()
        self._target = target
        self._side_config = side_config
        self.in_process = in_process
        self._side_sessions: dict[Any, Any] = {}
        self._calls: set[Call] = set()
        self._lock = threading.Lock()

    def call(self, work: Callable[[], Any], background: bool = False) -> Any:
        if self.in_process:
            return work()
        call = Call(work, background)
        self._calls.add(call)
        try:
            if self.fault is not None:
                raise self.fault
            return call.start().result()
        finally:
            self._calls.discard(call)

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        return self.call(lambda: self.session.run(fetches, feed_dict, options, run_metadata))

    def run_side(self, graph: Any, fetches: Any, feed_dict: Any = None, options: Any = None) -> Any:
        with self._lock:
            if self.fault is not None:
                raise self.fault
            if graph not in self._side_sessions:
                self._side_sessions[graph] = tf.Session(self._target, graph=graph, config=self._side_config)
            session = self._side_sessions[graph]
        return self.call(lambda: session.run(fetches, feed_dict, options))

    def run_on(self, graph: Any, fetches: Any, feed_dict: Any = None) -> Any:
        """Runs on the user's graph or one of ours, unseen by whoever observes the user's steps."""
        if graph is not self.session.graph:
            return self.run_side(graph, fetches, feed_dict)
        return self.call(lambda: self.session.run_unobserved(fetches, feed_dict))

    def register_graph(self) -> None:
        self.call(lambda: compat.register_graph(self.session))

    def pause(self, seconds: float) -> None:
        if self.severed.wait(seconds):
            assert self.fault is not None
            raise self.fault

    def busy_secs(self) -> float:
        """The age of the oldest call that is not a queue runner's, which wait by design."""
        started = [call.started for call in self._calls.copy() if not call.background]
        return time.monotonic() - min(started) if started else 0.0

    def abort_background(self, error: BaseException, older_than_secs: float) -> None:
        for call in self._calls.copy():
            if call.background and time.monotonic() - call.started > older_than_secs:
                call.abort(error)

    def sever(self, fault: Severed) -> None:
        """Wakes every waiting call with `fault`, and closes the sessions behind their backs."""
        with self._lock:
            if self.fault is not None:
                return
            self.fault = fault = self.diagnosis or fault
            sessions = [self.session, *self._side_sessions.values()]
            self._side_sessions.clear()
        for call in self._calls.copy():
            call.abort(fault)
        self.severed.set()
        if self.in_process:
            self._close(sessions)
        else:
            Call(lambda: self._close(sessions)).start()

    def _close(self, sessions: list[Any]) -> None:
        for session in sessions:
            if session is not None:
                with contextlib.suppress(tf.errors.OpError):
                    session.close()
        self.closed.set()


def side_config(device_filters: list[str]) -> Any:
    """The configuration of a session on one of our own graphs, which have nothing to optimise."""
    config = tf.ConfigProto(device_filters=device_filters, allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    return config
