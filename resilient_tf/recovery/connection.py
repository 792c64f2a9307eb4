"""One try at a session: its link, and what lives and dies with it."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ..runtime import compat
from ..runtime.link import Link, side_config
from .gate import Gate
from .observer import Observer
from .plan import Job


class Connection:
    def __init__(self, job: Job, observer: Observer) -> None:
        self.gate = Gate()
        self.renewed_handles: dict[bytes, bytes] = {}
        self._observe = functools.partial(observer.observe, self.gate)
        session = compat.ObservedSession(job.plan.master, job.plan.graph, job.config, self._observe)
        self.link = Link(
            job.plan.master, session, side_config(list(job.placement.side_filters)), job.in_process
        )
        self._callables: dict[Any, Callable[[], Any]] = {}

    def renew(self, feed_dict: Any) -> Any:
        """Swaps iterator handles from an earlier session for their successors."""
        if not (self.renewed_handles and feed_dict):
            return feed_dict
        return {
            key: self.renewed_handles.get(value, value) if isinstance(value, bytes) else value
            for key, value in feed_dict.items()
        }

    def run_op(self, op: Any, background: bool) -> None:
        """Runs one op by TensorFlow's fast path, as queue runners do for every example."""

        def run() -> None:
            if op not in self._callables:
                self._callables[op] = self.link.session.make_callable(op)
            self._observe([op], [], {}, self._callables[op])

        self.link.call(run, background)
