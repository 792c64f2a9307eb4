"""One process of a task, as the test sees it."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from pathlib import Path
from typing import Any

from . import forkserver
from .journal import Journal
from .launch import Launch
from .results import Step

# With the heading that Python gives to the errors of finalisers, other threads and exit handlers.
_PRINTED_ERROR = re.compile(
    r"^((?:Exception ignored|Exception in thread|Error in atexit).*\n)?"
    r"Traceback .*\n(?: .*\n)+(?:\w+\.)*(\w.*)",
    re.MULTILINE,
)


class Process:
    def __init__(self, name: str, launch: Launch) -> None:
        self.name = name
        self.status: int | None = None
        self.ended: float | None = None
        self.value: Any = None
        self.error: str | None = None
        self.reports: list[Any] = []
        self.steps: list[Step] = []
        self.batches: list[list[int | None]] = []
        """Those repeated and skipped, as each start and recovery has told."""
        self.exit_expected = False
        self._log_path = Path(launch.log_path)
        self._log_path.touch()
        self._journal = Journal(launch.journal_path)
        self.pid, self._parent = forkserver.fork(launch)
        self.started = time.time()

    @property
    def running(self) -> bool:
        return self.status is None

    @property
    def crashed(self) -> bool:
        return bool(self.status) and not self.exit_expected

    @property
    def log(self) -> str:
        return self._log_path.read_text(encoding="utf-8", errors="replace")

    def poll(self) -> list[Step]:
        """Takes in what the process has written, and returns the new steps."""
        known = len(self.steps)
        for kind, value in self._journal.read_new():
            if kind == "step":
                self.steps.append(Step(self.name, *value))
            elif kind == "report":
                self.reports.append(value)
            elif kind == "batches":
                self.batches.append(value)
            elif kind == "value":
                self.value = value
            elif kind == "error":
                self.error = value
            elif kind == "exit":
                self.status, self.ended = value
        if self.running and self._parent.poll() is not None:
            self.status, self.ended = -signal.SIGKILL, time.time()
            self.error = "The process that started this task has died."
        if not self.running:
            self._journal.close()
            if (self.status or 0) > 0 and not self.error:
                # `resilient-tf run`, like some scripts, prints the exception itself.
                printed = _PRINTED_ERROR.findall(self.log)
                self.error = next((error for aside, error in reversed(printed) if not aside), None)
        return self.steps[known:]

    def send(self, number: int) -> None:
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
