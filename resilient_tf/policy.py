"""What is retried, how long to wait between tries, and when to give up."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
import random
import sys
import time
from typing import Any, Callable, Iterator, TypeVar, cast

import tenacity

from . import environment
from .errors import RecoveryFailedError
from .log import logger, one_line

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# Scripts seed the shared generator, which must neither steer our jitter nor be moved by it.
_jitter = random.SystemRandom()
_blocks_without_waits: list[object] = []


@contextlib.contextmanager
def without_waits() -> Iterator[None]:
    """For `testing.inject`: inside the block, every thread retries at once."""
    _blocks_without_waits.append(None)
    try:
        yield
    finally:
        _blocks_without_waits.pop()


def check_duration(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}. Give a number of seconds.")
    if not float(value) >= 0:
        raise ValueError(f"{name} is {value!r}. Give zero or more seconds.")


def _is_transient(error: BaseException) -> bool:
    """Lost connections and time-outs, TensorFlow's included if the program has imported it."""
    if isinstance(error, (ConnectionError, TimeoutError)):
        return True
    tf_errors = getattr(sys.modules.get("tensorflow"), "errors", None)
    return tf_errors is not None and isinstance(error, (tf_errors.UnavailableError, tf_errors.AbortedError))


@dataclasses.dataclass(frozen=True)
class RetryPolicy:
    """Jittered exponential back-off with a deadline. An instance also decorates your own functions.

    Args:
        give_up_after_secs: How long to go on without progress. The default outlasts a 15-minute reschedule.
        initial_wait_secs: The first wait. Each later one doubles.
        max_wait_secs: The longest wait.
        also_retry: More errors to retry: an exception class, a tuple of them, or a predicate.
        on_retry: Called before each wait with the error, the number of the failed try and the wait.
    """

    give_up_after_secs: float = dataclasses.field(
        default_factory=lambda: environment.read("GIVE_UP_AFTER_SECS", float, 1800.0)
    )
    initial_wait_secs: float = 0.05
    max_wait_secs: float = 0.5
    also_retry: Any = ()
    on_retry: Callable[[BaseException, int, float], None] | None = None

    def __post_init__(self) -> None:
        for name in ("give_up_after_secs", "initial_wait_secs", "max_wait_secs"):
            check_duration(name, getattr(self, name))
        if isinstance(self.also_retry, type) or not callable(self.also_retry):
            several = isinstance(self.also_retry, (list, tuple, set))
            classes = tuple(self.also_retry) if several else (self.also_retry,)
            if not all(isinstance(each, type) and issubclass(each, Exception) for each in classes):
                raise TypeError(
                    f"also_retry is {self.also_retry!r}. Give subclasses of Exception, or a predicate."
                )
            object.__setattr__(self, "also_retry", classes)
        if self.on_retry is not None and not callable(self.on_retry):
            raise TypeError(f"on_retry is {self.on_retry!r}. Give a function of (error, attempt, wait_secs).")

    def __call__(self, function: F) -> F:
        """Retries `function` after transport errors, and raises `RecoveryFailedError` at the deadline."""
        name = getattr(function, "__qualname__", repr(function))

        def should_retry(error: BaseException) -> bool:
            if not (_is_transient(error) or also_retried(self, error)):
                return False
            logger.warning("%s failed (%s).", name, one_line(error))
            return True

        @functools.wraps(function)
        def retried(*args: Any, **kwargs: Any) -> Any:
            return retry(self, lambda: function(*args, **kwargs), should_retry, what=name)

        return cast(F, retried)


def also_retried(policy: RetryPolicy, error: BaseException) -> bool:
    if isinstance(policy.also_retry, tuple):
        return isinstance(error, policy.also_retry)
    return bool(policy.also_retry(error))


def retry(
    policy: RetryPolicy,
    attempt: Callable[[], T],
    should_retry: Callable[[BaseException], bool],
    *,
    what: str,
    sleep: Callable[[float], Any] = time.sleep,
    now: Callable[[], float] = time.monotonic,
    progress: Callable[[], object] = lambda: None,
) -> T:
    """Calls `attempt` until it returns. A change of `progress()` restarts the deadline."""
    stalled: list[Any] = []

    def out_of_time(_: tenacity.RetryCallState) -> bool:
        if not stalled or stalled[0] != progress():
            stalled[:] = progress(), now()
        return bool(now() - stalled[1] >= policy.give_up_after_secs)

    def wait(state: tenacity.RetryCallState) -> float:
        if _blocks_without_waits:
            return 0.0
        ceiling = policy.initial_wait_secs * 2 ** min(state.attempt_number - 1, 40)
        return min(ceiling, policy.max_wait_secs) * _jitter.uniform(0.5, 1.0)

    def announce(state: Any) -> None:
        if policy.on_retry is not None:
            try:
                policy.on_retry(state.outcome.exception(), state.attempt_number, state.next_action.sleep)
            except Exception as error:
                logger.warning("on_retry failed (%s). Retrying all the same.", one_line(error))

    def give_up(state: Any) -> None:
        error = state.outcome.exception()
        raise RecoveryFailedError(
            f"Gave up on {what} after {state.attempt_number} tries and {policy.give_up_after_secs:g} s with "
            f"no progress. The last error was {one_line(error)}. Mend that cause and start again, or raise "
            "give_up_after_secs (RESILIENT_TF_GIVE_UP_AFTER_SECS)."
        ) from error

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and should_retry(error)),
        stop=out_of_time,
        wait=wait,
        sleep=sleep,
        before_sleep=announce,
        retry_error_callback=give_up,
    )(attempt)
