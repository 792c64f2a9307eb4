"""One `tf.Session` on the cluster, whose calls can be abandoned.

TensorFlow may never give back a call to a task that is away, not even when its session is closed. So
each call runs on a helper thread while the caller waits in Python, where it can be woken and where signal
handlers run.
"""

from __future__ import annotations

import enum
import re
import threading
import time
from typing import Any, Callable, NamedTuple

from ..calls import Call, ConnectionLost
from . import compat
from .compat import tf
from .side_sessions import SideSessions, close

_UNKNOWN_TASK = re.compile(r"No worker known as (/job:\w+)(?:/replica:\d+)?(/task:\d+)")


class Owner(enum.Enum):
    LIBRARY = enum.auto()
    """It can be made again at no cost, so any fault ends it."""
    SCRIPT = enum.auto()
    """It may hold a batch, so it goes on for as long as the session does."""
    BACKGROUND = enum.auto()
    """The same, but it waits by design, as a queue runner does, so it is never late."""


class Master(NamedTuple):
    target: str
    config: Any


class Connection:
    """A session on the user's graph, and one on each of our own graphs. It never outlives a server.

    Our ops live in graphs of their own and reach the user's variables by shared name, which keeps them
    out of every saved graph and export.
    """

    def __init__(self, target: str, session: Any, side_config: Any, in_process: bool = False) -> None:
        self.session = session
        self.in_process = in_process
        self.side_config = side_config
        self.fault: ConnectionLost | None = None
        """Why it was abandoned."""
        self.abandoned = threading.Event()
        self.closed = threading.Event()
        self._target = target
        self._suspicion: ConnectionLost | None = None
        self._side_sessions = SideSessions()
        self._calls: dict[Call, Owner] = {}
        self._lock = threading.Lock()

    def call(self, work: Callable[[], Any], owner: Owner = Owner.SCRIPT) -> Any:
        if self.in_process:
            return work()
        call = Call(work)
        self._calls[call] = owner
        try:
            fault = self.fault or (self._suspicion if owner is Owner.LIBRARY else None)
            if fault is not None:
                raise fault
            return call.start().outcome()
        except tf.errors.InternalError as error:
            unknown = _UNKNOWN_TASK.search(error.message)
            if unknown is None:
                raise
            message = (
                f"The parameter servers do not know {unknown[1]}{unknown[2]}: the cluster spec that they "
                "were started with lacks it. Use a task that their spec lists, or add it there and restart "
                "them. Spare workers may be listed and never started."
            )
            raise tf.errors.InternalError(None, None, message) from None
        finally:
            del self._calls[call]

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        return self.call(lambda: self.session.run(fetches, feed_dict, options, run_metadata))

    def run_with(self, riders: list[Any], *arguments: Any) -> tuple[Any, list[Any] | None]:
        """`run`, and the values of more tensors. They may be among those added to the graph's copy."""
        if not riders:
            return self.run(*arguments), None
        return self.call(lambda: compat.run_with_riders(self.session, riders, *arguments))

    def run_added(
        self, fetches: Any, feed_dict: Any = None, owner: Owner = Owner.LIBRARY, on_this_thread: bool = False
    ) -> Any:
        """`on_this_thread` keeps a session in this process from using its pool, which a step may fill."""
        options = tf.RunOptions(inter_op_thread_pool=-1) if on_this_thread else None
        return self.call(lambda: compat.run_added(self.session, fetches, feed_dict, options), owner)

    def run_side(
        self,
        graph: Any,
        fetches: Any,
        feed_dict: Any = None,
        options: Any = None,
        by_name: bool = False,
        master: Master | None = None,
        owner: Owner = Owner.LIBRARY,
    ) -> Any:
        """With `by_name`, the fetches and feeds are stand-ins for nodes that only the native graph has."""
        target, config = master or (self._target, self.side_config)

        def run() -> Any:
            with self._side_sessions.use(target, graph, config) as session:
                if by_name:
                    return compat.run_added(session, fetches, feed_dict)
                return session.run(fetches, feed_dict, options)

        return self.call(run, owner)

    def run_on(self, graph: Any, fetches: Any, feed_dict: Any = None) -> Any:
        """A read or a restore of our own, on the user's graph or one of ours."""
        if graph is not self.session.graph:
            return self.run_side(graph, fetches, feed_dict)
        return self.call(lambda: self.session.run(fetches, feed_dict), Owner.LIBRARY)

    def register_graph(self) -> None:
        self.call(lambda: compat.register_graph(self.session))

    def pause(self, seconds: float) -> None:
        if self.abandoned.wait(seconds):
            assert self.fault is not None
            raise self.fault

    def busy_secs(self) -> float:
        """The age of the oldest call that does not wait by design."""
        started = [
            call.started for call, owner in self._calls.copy().items() if owner is not Owner.BACKGROUND
        ]
        return time.monotonic() - min(started) if started else 0.0

    def abort_calls(self, owner: Owner, error: BaseException, older_than_secs: float = 0.0) -> None:
        for call, its_owner in self._calls.copy().items():
            if its_owner is owner and time.monotonic() - call.started >= older_than_secs:
                call.abort(error)

    def suspend(self, fault: ConnectionLost) -> ConnectionLost:
        """Ends our own calls until `resume`. Returns the first fault, which is the cause of the others."""
        with self._lock:
            first = self._suspicion = self._suspicion or fault
            first.needs_new_session |= fault.needs_new_session
        self.abort_calls(Owner.LIBRARY, first)
        return first

    def resume(self) -> None:
        self._suspicion = None

    def abandon(self, fault: ConnectionLost) -> None:
        """Wakes every waiting call with `fault`, and closes the sessions behind their backs."""
        with self._lock:
            if self.fault is not None:
                return
            self.fault = fault = self._suspicion or fault
            sessions = [self.session, *self._side_sessions.end(fault)]
        for call in self._calls.copy():
            call.abort(fault)
        self.abandoned.set()
        closing = Call(lambda: close(sessions))
        closing.add_done_callback(lambda _: self.closed.set())
        closing.run() if self.in_process else closing.start()


def side_config(device_filters: list[str]) -> Any:
    """The configuration of a session on one of our own graphs, which have nothing to optimise."""
    config = tf.ConfigProto(device_filters=device_filters, allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    return config
