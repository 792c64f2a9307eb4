"""Keeps out the other tasks on this machine, where the file system has locks."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from typing import Iterator


@contextlib.contextmanager
def locked(descriptor: int, wait_secs: float) -> Iterator[bool]:
    """Yields whether it has the lock, and closes the descriptor afterwards."""
    try:
        deadline = time.monotonic() + wait_secs
        while _is_held_by_another(descriptor) and time.monotonic() < deadline:
            time.sleep(0.01)
        yield not _is_held_by_another(descriptor)
    finally:
        release(descriptor)


def release(descriptor: int) -> None:
    # A child that was forked meanwhile shares the lock, so closing would not release it.
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _is_held_by_another(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
