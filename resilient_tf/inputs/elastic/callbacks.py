"""Calls from a pipeline into Python. One that comes while Python shuts down aborts the process."""

from __future__ import annotations

import atexit
import time
from typing import Any, Callable

from ...runtime.compat import tf

_QUIET_SECS, _MOST_SECS = 0.1, 3.0
_is_exiting = False
_under_way: list[None] = []
_last_call = 0.0


def call_python(
    function: Callable[..., Any], arguments: list[Any], dtypes: Any, name: str | None = None
) -> Any:
    def call(*values: Any) -> Any:
        global _last_call
        _under_way.append(None)
        try:
            if _is_exiting:
                raise StopIteration  # Which ends the pipeline, and so its threads.
            return function(*values)
        finally:
            _last_call = time.monotonic()
            _under_way.pop()

    return tf.numpy_function(call, arguments, dtypes, name=name)


@atexit.register
def _let_pipelines_end() -> None:
    global _is_exiting
    _is_exiting, deadline = True, time.monotonic() + _MOST_SECS
    while (_under_way or time.monotonic() < _last_call + _QUIET_SECS) and time.monotonic() < deadline:
        time.sleep(_QUIET_SECS / 10)
