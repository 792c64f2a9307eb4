"""Clusters and faults for tests. Importing this package does not import TensorFlow."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cluster import Cluster
    from .faults import at_step
    from .injection import inject
    from .programs import Script, Task
    from .results import ClusterError, Result

__all__ = ["Cluster", "ClusterError", "Result", "Script", "Task", "at_step", "inject"]

_HOMES = {
    "Cluster": "cluster",
    "ClusterError": "results",
    "Result": "results",
    "Script": "programs",
    "Task": "programs",
    "at_step": "faults",
    "inject": "injection",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
