"""tfdbg without the core dump, and a search for NaNs that needs no dump at all."""

from __future__ import annotations

from ..runtime import compat_debug
from .findings import NonFinite, TensorStats
from .nonfinite import find_nonfinite
from .wrappers import (
    DumpingDebugHook,
    DumpingDebugWrapperSession,
    LocalCLIDebugHook,
    LocalCLIDebugWrapperSession,
)

__all__ = [
    "DumpingDebugHook",
    "DumpingDebugWrapperSession",
    "LocalCLIDebugHook",
    "LocalCLIDebugWrapperSession",
    "NonFinite",
    "TensorStats",
    "find_nonfinite",
]


def _replacements() -> dict[type, type]:
    """Our class for each stock class that `install` replaces."""
    return {
        compat_debug.StockDumpingSession: DumpingDebugWrapperSession,
        compat_debug.StockCLISession: LocalCLIDebugWrapperSession,
        compat_debug.StockDumpingHook: DumpingDebugHook,
        compat_debug.StockCLIHook: LocalCLIDebugHook,
    }
