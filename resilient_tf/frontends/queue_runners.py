"""Queue runners after a new session."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Iterable

from ..runtime import compat
from ..runtime.compat import tf
from ..session.protected import ProtectedSession

_followed: weakref.WeakKeyDictionary[Any, Runners] = weakref.WeakKeyDictionary()


def restart(session: Any, runners: Iterable[Any], coordinator: Any) -> None:
    """Those that ran out of input have to fill the new session's queues. The others carry on."""
    for runner in runners:
        for thread in runner.create_threads(session, coord=coordinator, daemon=True):
            # The runner's first one still waits for the end of the job.
            if not compat.only_closes_queue(thread):
                thread.start()


class Runners:
    """Those that a script starts by itself, with their coordinators."""

    def __init__(self) -> None:
        self._coordinators: dict[Any, Any] = {}

    def follow(self, session: Any) -> None:
        _followed[session] = self
        stock = tf.train.QueueRunner.create_threads
        if getattr(stock, "is_followed", False):
            return

        @functools.wraps(stock)
        def create_threads(runner: Any, sess: Any, coord: Any = None, *args: Any, **kwargs: Any) -> Any:
            ours = compat.unwrap(sess)
            if isinstance(ours, ProtectedSession) and ours in _followed:
                _followed[ours]._coordinators[runner] = coord
                ours.expect_input()
            return stock(runner, sess, coord, *args, **kwargs)

        create_threads.is_followed = True  # type: ignore[attr-defined]
        tf.train.QueueRunner.create_threads = create_threads

    def is_stopping(self) -> bool:
        coordinators = list(self._coordinators.values())
        return bool(coordinators) and all(each is not None and each.should_stop() for each in coordinators)

    def recorded_error(self) -> BaseException | None:
        errors = map(compat.error_of, filter(None, list(self._coordinators.values())))
        return next(filter(None, errors), None)

    def restart(self, session: Any) -> None:
        for runner, coordinator in list(self._coordinators.items()):
            if coordinator is None or not coordinator.should_stop():
                restart(session, [runner], coordinator)
