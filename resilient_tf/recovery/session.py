"""The session that scripts hold. Its identity stays the same while the one under it is replaced."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable, Iterator

from ..cluster.markers import FINISHED
from ..runtime import compat
from ..runtime.compat import tf
from ..runtime.link import Severed
from . import diversion, savers
from .connection import Connection
from .keeper import Keeper
from .lifecycle import Lifecycle, ending_for
from .plan import Job, Plan


class ResilientSession(compat.HollowSession):
    def __init__(self, plan: Plan) -> None:
        if plan.config is not None and not isinstance(plan.config, tf.ConfigProto):
            raise TypeError(f"config is a {type(plan.config).__name__}. Give a tf.ConfigProto.")
        job = Job(plan)
        super().__init__(plan.master, plan.graph, job.config)
        self.keeper = Keeper(job, self)
        self.lifecycle = Lifecycle(self.keeper)
        self.savers = savers.SaverCalls(self.keeper, self.lifecycle)
        self.recorded_error: Callable[[], BaseException | None] = lambda: None
        self._close_is_deferred = False
        self._token_closes = {op for queue in job.coupling.queues for op in queue.closes}
        diversion.divert_calls_with(ResilientSession)
        if plan.is_chief and plan.directory is not None and not job.only_restores:
            # It may yet be an evaluator, so it takes the directory from a trainer only by saving.
            plan.directory.prepare()
        self.lifecycle.start()

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        keeper = self.keeper
        if isinstance(fetches, tf.Operation) and fetches.type.startswith("QueueClose"):
            # A stopping queue runner would close the queue that the other workers take their tokens from.
            return None if fetches in self._token_closes else self._run_op(fetches, background=True)
        guard = keeper.set_up.guard
        if guard.applies:
            return keeper.call(
                lambda now: guard.run(now.link, fetches, now.renew(feed_dict), options, run_metadata)
            )
        return keeper.call(lambda now: now.link.run(fetches, now.renew(feed_dict), options, run_metadata))

    def make_callable(self, fetches: Any, feed_list: Any = None, accept_options: bool = False) -> Any:
        if feed_list is not None and not isinstance(feed_list, (list, tuple)):
            raise TypeError(f"feed_list is a {type(feed_list).__name__}. Give a list or a tuple.")
        if isinstance(fetches, tf.Operation) and feed_list is None and not accept_options:
            background = compat.is_queue_runner_thread()
            return lambda: self._run_op(fetches, background)
        return lambda *values, **settings: self.run(fetches, dict(zip(feed_list or (), values)), **settings)

    def forward(self, work: Callable[[Any], Any]) -> Any:
        return self.keeper.call(lambda now: now.link.call(lambda: work(now.link.session)))

    def list_devices(self) -> Any:
        return self.forward(lambda real: real.list_devices())

    def partial_run_setup(self, fetches: Any, feeds: Any = None) -> Any:
        return self.forward(lambda real: real.partial_run_setup(fetches, feeds))

    def partial_run(self, handle: Any, fetches: Any, feed_dict: Any = None) -> Any:
        return self.forward(lambda real: real.partial_run(handle, fetches, feed_dict))

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        # Stock closes on another thread after an exception, where the exception is not in flight.
        try:
            self.lifecycle.finish(error or self.recorded_error())
        finally:
            super().__exit__(kind, error, traceback)

    def close(self) -> None:
        if not self._close_is_deferred:
            self._close_after(sys.exc_info()[1])

    @contextlib.contextmanager
    def closing_after(self, error: BaseException | None) -> Iterator[None]:
        """Closes once stock's own ending has run, which would swallow the error of a failed last commit."""
        self._close_is_deferred = True
        try:
            with self.lifecycle.watching_for_rollback():
                if ending_for(error) == FINISHED:
                    # The hooks' `end` methods expect every save to be committed.
                    self.lifecycle.flush()
                yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._close_is_deferred = False
            self._close_after(error)

    def _close_after(self, error: BaseException | None) -> None:
        self.mark_closed()
        self.lifecycle.close(error or self.recorded_error())

    @contextlib.contextmanager
    def first_set_up(self, replay: Callable[[], None]) -> Iterator[None]:
        """For what a wrapper does once the session is open. `replay` does it again after a recovery."""
        keeper = self.keeper
        assert keeper.first_outcome is not None
        guarded = keeper.set_up.guard.applies
        with guarded.raised() if keeper.first_outcome.continues else contextlib.nullcontext():
            yield
        keeper.set_up.replays.append(replay)
        if not keeper.job.in_process and (keeper.recoveries or keeper.current.ready is None):
            # That recovery could not know of the replay, so part of the set-up is gone.
            keeper.call(_start_over_once())

    def _run_op(self, op: Any, background: bool) -> None:
        self.keeper.call(lambda now: now.run_op(op, background), background)


def _start_over_once() -> Callable[[Connection], None]:
    reasons = [Severed("A fault interrupted the hooks' set-up")]

    def start_over(_: Connection) -> None:
        if reasons:
            raise reasons.pop()

    return start_over
