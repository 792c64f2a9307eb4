"""The ops that queue runners run, over and over and across sessions."""

from __future__ import annotations

from typing import Any, Callable

from ..inputs.queues import QueueRunners
from ..runtime import graphs
from ..runtime.compat import tf


class QueueOps:
    def __init__(self, runners: QueueRunners | None, is_stopping: Callable[[], bool]) -> None:
        self._runners, self._is_stopping = runners, is_stopping
        self._ran_out_in: dict[Any, Any] = {}
        """For each queue, the session in which its runner found no more to put."""

    def callable_for(self, op: Any) -> Callable[[Any], None]:
        """It runs the op on a real session, by TensorFlow's fast path."""
        runners, made = self._runners, [None, None]
        queue = graphs.source_of(op.inputs[0]) if op.type.startswith("Queue") else None

        def run_on(real: Any) -> None:
            if op.type.startswith("QueueClose") and self._is_stale(queue, real):
                return
            try:
                if runners is not None and op in runners.producers and not runners.producers[op].is_plain:
                    return runners.producers[op].run(real, runners.seed)
                if made[0] is not real:
                    made[:] = real, real.make_callable(op)
                made[1]()  # type: ignore[misc]
            except tf.errors.OutOfRangeError:
                self._ran_out_in[queue] = real
                raise

        return run_on

    def _is_stale(self, queue: Any, real: Any) -> bool:
        """A runner that ran out during a fault would close the new session's queue, and so end the epoch."""
        return self._ran_out_in.pop(queue, real) is not real and not self._is_stopping()
