"""Runs a script's `atexit` handlers as soon as it ends, while its sessions are open and threads can start."""

from __future__ import annotations

import atexit
import sys
import traceback
from typing import Any

# The handlers that these packages register take down what a save needs.
_LEFT_TO_PYTHON = ("concurrent", "logging", "multiprocessing", "weakref", __name__.partition(".")[0])

_register, _unregister = atexit.register, atexit.unregister
_handlers: list[tuple[Any, list[Any], dict[str, Any]]] = []


def record() -> None:
    """Python has the handlers too, and runs them itself unless `run` has."""

    def register(*args: Any, **kwargs: Any) -> Any:
        handler = _register(*args, **kwargs)
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] not in _LEFT_TO_PYTHON:
            _handlers.append((handler, list(args[1:]), kwargs))
        return handler

    def unregister(handler: Any) -> None:
        _unregister(handler)
        _handlers[:] = [each for each in _handlers if each[0] != handler]

    atexit.register, atexit.unregister = register, unregister


def run() -> None:
    while _handlers:
        handler, args, kwargs = _handlers.pop()
        _unregister(handler)
        try:
            handler(*args, **kwargs)
        except SystemExit:
            pass  # As in Python, a handler cannot change the exit status.
        except Exception:
            traceback.print_exc()
