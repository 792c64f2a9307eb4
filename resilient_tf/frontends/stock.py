"""For code that has to get stock's own sessions, although `install()` has been called."""

from __future__ import annotations

import contextlib
import contextvars
from typing import Iterator

_is_stock = contextvars.ContextVar("is_stock", default=False)
is_left_to_stock = _is_stock.get


@contextlib.contextmanager
def stock_sessions() -> Iterator[None]:
    token = _is_stock.set(True)
    try:
        yield
    finally:
        _is_stock.reset(token)
