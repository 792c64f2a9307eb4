"""What an error means. Its class alone often misleads."""

from __future__ import annotations

import enum
import re
from typing import Any, Callable

from ..calls import ConnectionLost
from ..log import one_line
from ..policy import RetryPolicy, also_retried
from ..runtime.compat import tf
from ..runtime.graphs import task_of
from .job import Job


class Meaning(enum.Enum):
    BUG = enum.auto()
    """The caller gets it at once, unchanged."""
    TRANSPORT = enum.auto()
    """A connection or a task was lost: check the servers, and open a new session if need be."""
    PROBABLY_TRANSPORT = enum.auto()
    """The same, but only a few times in a row."""
    ASK_THE_MARKERS = enum.auto()
    """A restarted server if they have changed, and a bug if they have not."""
    PASSING = enum.auto()
    """Storage, or an error that the user asked to retry. The session is sound: run it again."""


_STORAGE = re.compile(r"All \d+ retry attempts failed|Failed to rename")
_LOST_CONNECTION = re.compile(
    r"RST_STREAM|Stream removed|Socket closed|OS Error|Connection reset|GOAWAY|Broken pipe"
    r"|[Tt]ransport closed"
)
_CLOSED_QUEUE = re.compile(r"is closed|(En|De)queue operation was cancelled")
_TASK_IN_ERROR = re.compile(r"(?:remote target|From|from) (/job:\w+(?:/replica:\d+)?/task:\d+)")
_DEAD_SESSION = re.compile(r"incarnation|handle is not found|Session \S+ is not found|has been closed")
_MOST_DOUBTFUL_TRIES = 10
_REQUESTED_TASK = re.compile(r"assigned to (/job:\w+)(?:/replica:\d+)?(/task:\d+)?")


def classify(error: BaseException, policy: RetryPolicy, tasks: frozenset[str] = frozenset()) -> Meaning:
    """`tasks` are those that the session should be able to see."""
    if isinstance(error, ConnectionLost):
        return Meaning.TRANSPORT
    meaning = _of_op_error(error, tasks) if isinstance(error, tf.errors.OpError) else Meaning.BUG
    if meaning is not Meaning.TRANSPORT and isinstance(error, Exception) and also_retried(policy, error):
        return Meaning.PASSING if meaning is Meaning.BUG else Meaning.TRANSPORT
    return meaning


class Triage:
    """Settles what an error's class and text leave open, for the tries at one piece of work."""

    def __init__(
        self, job: Job, confirm: Callable[[Any], None], progress: Callable[[], int] = lambda: 0
    ) -> None:
        self._job, self._confirm = job, confirm
        self._progress, self._progress_seen, self._doubts = progress, progress(), 0

    def __call__(self, error: BaseException, connection: Any) -> ConnectionLost | None:
        """The fault behind the error, or `None` for a bug."""
        return None if self.meaning(error, connection) is Meaning.BUG else fault_from(error, self._job.task)

    def meaning(self, error: BaseException, connection: Any) -> Meaning:
        """`BUG`, `TRANSPORT` or `PASSING`."""
        job = self._job
        meaning = classify(error, job.options.retry, frozenset(job.placement.visible))
        if meaning is Meaning.PROBABLY_TRANSPORT:
            seen, self._progress_seen = self._progress_seen, self._progress()
            self._doubts = self._doubts + 1 if seen == self._progress_seen else 1
            stopping = isinstance(error, tf.errors.CancelledError) and job.plan.is_stopping()
            return Meaning.BUG if stopping or self._doubts > _MOST_DOUBTFUL_TRIES else Meaning.TRANSPORT
        if meaning is Meaning.ASK_THE_MARKERS:
            try:
                self._confirm(connection)
            except (ConnectionLost, tf.errors.OpError):
                return Meaning.TRANSPORT
            return Meaning.BUG
        return meaning


def fault_from(error: BaseException, own_task: str) -> ConnectionLost:
    if isinstance(error, ConnectionLost):
        return error
    message = str(getattr(error, "message", ""))
    where = next((task for task in map(task_of, _TASK_IN_ERROR.findall(message)) if task != own_task), "")
    is_dead = isinstance(error, tf.errors.InvalidArgumentError) or _DEAD_SESSION.search(message)
    fault = ConnectionLost(one_line(error), where, needs_new_session=bool(is_dead))
    fault.__cause__ = error
    return fault


def _of_op_error(error: tf.errors.OpError, tasks: frozenset[str]) -> Meaning:
    errors, message = tf.errors, error.message
    if isinstance(error, (errors.AbortedError, errors.UnknownError)) and _STORAGE.search(message):
        return Meaning.PASSING
    if isinstance(error, (errors.UnavailableError, errors.AbortedError)):
        return Meaning.TRANSPORT
    if isinstance(error, (errors.FailedPreconditionError, errors.NotFoundError)):
        return Meaning.ASK_THE_MARKERS
    if isinstance(error, errors.CancelledError):
        return Meaning.ASK_THE_MARKERS if _CLOSED_QUEUE.search(message) else Meaning.PROBABLY_TRANSPORT
    # An exception in a py_func also arrives as UnknownError, with a traceback that may say anything.
    if isinstance(error, (errors.InternalError, errors.UnknownError)) and "Traceback" not in message:
        return Meaning.PROBABLY_TRANSPORT if _LOST_CONNECTION.search(message) else Meaning.BUG
    if isinstance(error, errors.InvalidArgumentError) and "Cannot assign a device" in message:
        return Meaning.PROBABLY_TRANSPORT if _names_an_absent_task(message, tasks) else Meaning.BUG
    return Meaning.BUG


def _names_an_absent_task(message: str, tasks: frozenset[str]) -> bool:
    requested = _REQUESTED_TASK.search(message)
    if requested is None:
        return False
    job, task = requested.group(1), requested.group(2) or "/task:0"
    available = message.partition("available devices are")[2].partition("]")[0]
    # If the task is among the available ones, what is missing is a GPU.
    return job + task in tasks and f"{job}/replica:0{task}/" not in available
