"""Keeps TensorFlow graph-mode training alive on parameter-server clusters.

Names load on first use, so importing the package patches nothing and does not import TensorFlow.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import data, debug, errors, hooks, slim, testing
    from .checkpoint.lookup import checkpoints_iterator, latest_checkpoint
    from .cluster.ps_exit import join_until_finished
    from .frontends.install import install
    from .frontends.monitored import ResilientMonitoredSession
    from .frontends.plain import Session
    from .frontends.positions import input_position
    from .frontends.supervisor import Supervisor
    from .options import Options
    from .policy import RetryPolicy
    from .storage.resolver import resolve_checkpoint_dir

__version__ = "0.1.0"

__all__ = [
    "Options",
    "ResilientMonitoredSession",
    "RetryPolicy",
    "Session",
    "Supervisor",
    "checkpoints_iterator",
    "data",
    "debug",
    "errors",
    "hooks",
    "input_position",
    "install",
    "join_until_finished",
    "latest_checkpoint",
    "resolve_checkpoint_dir",
    "slim",
    "testing",
]

_HOMES = {
    "Options": "options",
    "ResilientMonitoredSession": "frontends.monitored",
    "RetryPolicy": "policy",
    "Session": "frontends.plain",
    "Supervisor": "frontends.supervisor",
    "checkpoints_iterator": "checkpoint.lookup",
    "input_position": "frontends.positions",
    "install": "frontends.install",
    "join_until_finished": "cluster.ps_exit",
    "latest_checkpoint": "checkpoint.lookup",
    "resolve_checkpoint_dir": "storage.resolver",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    if name in __all__:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
