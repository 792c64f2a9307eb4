"""Makes the last change to a file win, although an abandoned one may land after it."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Callable

from ..calls import Call, spawn
from ..log import logger, one_line
from .redaction import fit_to_show, redact

_TRIES = 3


class Changes:
    """The changes to one file. Hold `lock` while making one."""

    def __init__(self, url: str) -> None:
        self.lock = threading.RLock()
        self._url = url
        self._in_doubt = 0
        self._redo: Callable[[], None] | None = None

    def watch(self, call: Call) -> None:
        """For a change that its caller has stopped waiting for. A blocking call cannot be ended."""
        self._in_doubt += 1
        call.add_done_callback(lambda _: spawn("late-change", self._repair))

    def made(self, prepare_redo: Callable[[], Callable[[], None]]) -> None:
        """After a change that succeeded."""
        self._redo = prepare_redo() if self._in_doubt else None

    def _repair(self) -> None:
        with self.lock:
            self._in_doubt -= 1
            for tries_left in reversed(range(_TRIES)):
                try:
                    return self._redo() if self._redo else None
                except Exception as error:
                    if not tries_left:
                        cause = one_line(fit_to_show(error))
                        logger.error("%s may hold an abandoned write (%s).", redact(self._url), cause)


_lock = threading.Lock()
_files: weakref.WeakValueDictionary[tuple[int, str], Changes] = weakref.WeakValueDictionary()


def changes_to(url: str) -> Changes:
    with _lock:
        return _files.setdefault((os.getpid(), url), Changes(url))
