"""What the sessions of one script share, and what is left to do when it ends.

Importing this does not import TensorFlow.
"""

from __future__ import annotations

import atexit
import logging
import os
import sys
import time
from typing import Callable, Optional

from ..log import logger
from . import preemption

Task = Callable[[Optional[BaseException]], None]


class Process:
    def __init__(self) -> None:
        self.started_at = time.time()
        self.open_masters: dict[object, str] = {}
        """Where each of our sessions that is training does so."""
        self._said: set[str] = set()
        self.is_under_run = False
        """Whether `resilient-tf run` will call `end` while uploads still work."""
        self.error: BaseException | None = None
        """What ended the script, if `resilient-tf run` saw it."""
        self._tasks: dict[object, Task] = {}
        os.register_at_fork(after_in_child=self._tasks.clear)

    @property
    def has_said_anything(self) -> bool:
        """Of what is protected."""
        return bool(self._said)

    def say(self, line: str, level: int = logging.INFO) -> None:
        if line not in self._said:
            self._said.add(line)
            logger.log(level, "%s", line)

    def say_unprotected(self, reason: str) -> None:
        self.say(f"This training is not protected, because {reason}.", logging.WARNING)

    def at_end(self, key: object, task: Task) -> None:
        """`task` gets the exception that ended the script, if any. It replaces one with the same key."""
        self._tasks[key] = task
        # The last handler to be registered runs first, while the libraries that we use still work.
        atexit.unregister(self.end)
        atexit.register(self.end)

    def cancel(self, key: object) -> None:
        self._tasks.pop(key, None)

    def end(self) -> Exception | None:
        """Returns the first task's failure, such as that of a session which the script has left open."""
        first = None
        while self._tasks and not preemption.received():
            task = self._tasks.pop(next(iter(self._tasks)))
            try:
                task(self.error or getattr(sys, "last_value", None))
            except Exception as failure:
                logger.error("%s", failure)
                first, self.error = first or failure, self.error or failure
        preemption.wait_for_saves()
        return first


process = Process()
