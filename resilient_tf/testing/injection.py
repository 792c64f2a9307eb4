"""Faults in one process, with no cluster and no waiting."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator

from .. import policy
from ..checkpoint import capture
from ..runtime import compat, graphs
from ..runtime.compat import tf
from ..runtime.model import ASSIGNMENTS, Model

PHASES = ("step", "init", "local_init", "save", "restore")


class Injection:
    def __init__(self, error: Any, at_step: int | None, phase: str, times: int, after_run: bool) -> None:
        self.fired = 0
        """How often the error has been raised."""
        self._error, self._at_step, self._phase, self._times = error, at_step, phase, times
        self._after_run = after_run
        self._steps_seen = 0
        self._triggers: dict[tuple[Any, int], tuple[set[Any], Any]] = {}
        self._lock = threading.Lock()

    def _around_run(self, session: Any, ops: list[Any], proceed: Callable[[], Any]) -> Any:
        graph = session.graph
        if not graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES):
            return proceed()  # One of our own graphs.
        if (graph, graph.version) not in self._triggers:
            model = Model(graph)
            self._triggers[graph, graph.version] = _ops_of_phase(model, self._phase), model.step_tensor
        triggers, step = self._triggers[graph, graph.version]
        if triggers.isdisjoint(ops):
            return proceed()
        is_due = self.fired < self._times and self._is_time(session, step)
        if is_due and not self._after_run:
            self._fire()
        result = proceed()
        self._steps_seen += 1
        if is_due:
            self._fire()
        return result

    def _is_time(self, session: Any, step: Any) -> bool:
        if self._at_step is None or self.fired:
            return True
        return bool((self._steps_seen if step is None else session.run(step)) >= self._at_step)

    def _fire(self) -> None:
        with self._lock:
            if self.fired >= self._times:
                return
            self.fired += 1
        if not isinstance(self._error, type):
            raise self._error
        text = "Injected by resilient_tf.testing."
        raise (
            self._error(None, None, text) if issubclass(self._error, tf.errors.OpError) else self._error(text)
        )


def _ops_of_phase(model: Model, phase: str) -> set[Any]:
    if phase in ("save", "restore"):
        return graphs.downstream(model.ops_of_type("SaveV2" if phase == "save" else "RestoreV2"))
    if phase == "step":
        return graphs.downstream(
            op for op in model.writers_of_state() if op.type not in ASSIGNMENTS or op in model.updates
        )
    return set(
        model.graph.get_collection(tf.GraphKeys.INIT_OP if phase == "init" else tf.GraphKeys.LOCAL_INIT_OP)
    )


@contextlib.contextmanager
def inject(
    error: Any = None,
    *,
    at_step: int | None = None,
    phase: str = "step",
    times: int = 1,
    after_run: bool = False,
) -> Iterator[Injection]:
    """Inside the block, a session of this process raises `error`, and retries do not wait.

    It strikes stock sessions too. If the fault never fires, leaving the block raises `AssertionError`.

    Args:
        error: An exception or its class. The default is `tf.errors.UnavailableError`.
        at_step: Strikes the first step that begins at or after this global step. The default is the first.
        phase: `step`, `init`, `local_init`, `save` or `restore`.
        times: How many tries in a row fail.
        after_run: Lets the run take its input and apply its updates first, as when only the reply is lost.
    """
    error = tf.errors.UnavailableError if error is None else error
    if not isinstance(error, BaseException) and not (
        isinstance(error, type) and issubclass(error, BaseException)
    ):
        raise TypeError(f"error is {error!r}. Give an exception or an exception class.")
    if phase not in PHASES:
        raise ValueError(f"There is no phase {phase!r}. Use one of: {', '.join(PHASES)}.")
    if at_step is not None and phase != "step":
        raise ValueError(f"at_step goes with phase='step', not with {phase!r}. Leave one of them out.")
    if times < 1:
        raise ValueError(f"times is {times}. Give 1 or more.")
    injection = Injection(error, at_step, phase, times, after_run)
    with contextlib.ExitStack() as undo:
        undo.callback(compat.around_every_run(injection._around_run))
        undo.enter_context(policy.without_waits())
        if phase == "save":
            # Our saves run no save op.
            capture.before_fetch.append(injection._fire)
            undo.callback(capture.before_fetch.remove, injection._fire)
        yield injection
    if injection.fired < times:
        where = f"phase {phase!r}" + ("" if at_step is None else f" at step {at_step}")
        raise AssertionError(f"The fault for {where} fired {injection.fired} of {times} times.")
