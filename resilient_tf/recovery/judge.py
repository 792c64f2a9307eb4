"""Settles what an error's class and text leave open."""

from __future__ import annotations

import re
from typing import Callable

from ..runtime.compat import tf
from ..runtime.graphs import task_of
from ..runtime.link import Link, Severed
from .classify import Meaning, classify
from .current import Current
from .roles import Role

_MOST_DOUBTFUL_TRIES = 10
_TASK_IN_ERROR = re.compile(r"(?:remote target|From|from) (/job:\w+(?:/replica:\d+)?/task:\d+)")


class Judge:
    """For the tries at one piece of work."""

    def __init__(self, role: Role, current: Current, progress: Callable[[], int] = lambda: 0) -> None:
        self._role, self._job, self._current = role, role.job, current
        self._progress, self._progress_seen, self._doubts = progress, progress(), 0

    def meaning(self, error: BaseException, link: Link) -> Meaning:
        """`BUG`, `TRANSPORT` or `PASSING`."""
        job = self._job
        if error is self._current.failure:
            return Meaning.BUG
        meaning = classify(error, job.options.retry, frozenset(job.placement.visible))
        if meaning is Meaning.PROBABLY_TRANSPORT:
            seen, self._progress_seen = self._progress_seen, self._progress()
            self._doubts = self._doubts + 1 if seen == self._progress_seen else 1
            stopping = isinstance(error, tf.errors.CancelledError) and job.plan.is_stopping()
            return Meaning.BUG if stopping or self._doubts > _MOST_DOUBTFUL_TRIES else Meaning.TRANSPORT
        if meaning is Meaning.ASK_THE_MARKERS:
            try:
                self._role.confirm(link)
            except (Severed, tf.errors.OpError):
                return Meaning.TRANSPORT
            return Meaning.BUG
        return meaning


def fault_from(error: BaseException, own_task: str) -> Severed:
    fault = Severed.by(error)
    named = map(task_of, _TASK_IN_ERROR.findall(str(getattr(error, "message", ""))))
    fault.where = fault.where or next((task for task in named if task != own_task), "")
    return fault
