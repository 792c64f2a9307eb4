"""A trainer may prune or replace a checkpoint while another task reads it."""

from __future__ import annotations

import contextlib
import os
from typing import Callable, Iterator

from ..errors import CheckpointCorruptError
from ..log import logger
from ..runtime.compat import tf
from .bundle import BundleError
from .stored.names import INDEX

# A Saver raises ValueError for a prefix that is not there.
_UNREADABLE = (
    tf.errors.NotFoundError,
    tf.errors.DataLossError,
    ValueError,
    BundleError,
    CheckpointCorruptError,
)


@contextlib.contextmanager
def unless_overtaken(prefix: str | None, has_newer: Callable[[], bool]) -> Iterator[None]:
    """Swallows a failure to read the checkpoint if it has gone, so that the caller can choose again."""
    before = _version(prefix)
    try:
        yield
    except _UNREADABLE:
        now = _version(prefix)
        if now == before and (now is not None or not has_newer()):
            raise
        logger.warning(
            "%s was pruned or replaced while in use, so the newest checkpoint takes its place. If this "
            "happens often, have the trainer keep more of them.",
            prefix or "A checkpoint",
        )


def _version(prefix: str | None) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        if prefix is not None:
            index = os.stat(prefix + INDEX)
            return index.st_ino, index.st_mtime_ns
    return None
