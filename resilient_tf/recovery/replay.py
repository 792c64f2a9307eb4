"""A task's own set-up, which every new session needs again."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import numpy as np

from ..runtime import compat
from ..runtime.compat import tf
from ..runtime.link import Link
from .connection import Connection
from .guard import Guard
from .roles import Role


class LocalSetUp:
    def __init__(self, role: Role) -> None:
        self.replays: list[Callable[[], None]] = []
        """What the wrapper did after the session first opened."""
        self.guard = Guard(role.job)
        self._role, self._parts = role, role.parts
        self._job, self._plan = role.job, role.job.plan

    def run_local_init(self, link: Link, guarded: bool) -> None:
        plan = self._plan
        if plan.local_init_op is not None:
            self._role.wait_until_ready(link, lambda: _uninitialised(link, plan.ready_for_local_init_op))
            arguments = plan.local_init_op, plan.local_init_feed_dict, plan.local_init_run_options
            if guarded:
                self.guard.run(link, *arguments)
            else:
                link.run(*arguments)
        self._role.wait_until_ready(link, lambda: _uninitialised(link, plan.ready_op))

    def replay(self, connection: Connection, by_hand: dict[Any, tuple[Any, dict[str, Any]]]) -> None:
        """`by_hand` is the set-up that earlier sessions saw. What the hooks run again is not run twice."""
        link, observer = connection.link, self._parts.observer
        self._renew_handles(connection)
        self._set_local_steps(link)
        for replay in list(self.replays):
            replay()
        for resource, (op, feeds) in by_hand.items():
            if observer.set_up.get(resource, (None,))[0] is not op:
                link.run(op, connection.renew(feeds))
        if self._plan.is_chief:
            self._parts.loader.resume_inputs(link)

    def _renew_handles(self, connection: Connection) -> None:
        known = dict(self._parts.observer.handles)
        if known:
            connection.renewed_handles = connection.link.run_on(self._plan.graph, known)

    def _set_local_steps(self, link: Link) -> None:
        """An accumulator drops the gradients of a worker whose local step is behind."""
        stale = {variable.op for variable in self._job.coupling.local_steps if variable}
        step = self._parts.loader.read_step(link) if stale else None
        for variable in self._plan.graph.get_collection(tf.GraphKeys.LOCAL_VARIABLES):
            if step is not None and variable.op in stale:
                link.run_on(self._plan.graph, variable.initializer, {variable.initializer.inputs[1]: step})


def restart_queue_runners(session: Any, runners: Iterable[Any], coordinator: Any) -> None:
    """Those that ran out of input have to fill the new session's queues. The others carry on."""
    for runner in runners:
        for thread in runner.create_threads(session, coord=coordinator, daemon=True):
            # The runner's first one still waits for the end of the job.
            if not compat.only_closes_queue(thread):
                thread.start()


def _uninitialised(link: Link, ready_op: Any) -> list[str]:
    """Reads a ready op, which gives the names of what is missing or fails on the first."""
    if ready_op is None:
        return []
    try:
        names = link.run(ready_op)
    except tf.errors.FailedPreconditionError as error:
        if "uninitialized" not in error.message:
            raise
        return [error.message.splitlines()[0]]
    if names is None or np.asarray(names).dtype.kind not in "OS":
        return []
    return [name.decode() for name in np.ravel(names)]
