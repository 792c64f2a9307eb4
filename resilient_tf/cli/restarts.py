"""`resilient-tf run --restarts`: starts a task again, where no scheduler does."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from typing import Any, Sequence

from ..log import logger
from ..testing import linux

GAVE_UP = 138
"""Schedulers such as Kubeflow's retry a task that exits with this."""
_IS_LINUX = sys.platform == "linux"
_FIRST_WAIT_SECS, _LONGEST_WAIT_SECS = 1.0, 30.0
_SETTLED_SECS = 60.0
_POLL_SECS = 0.05
_STOPPING = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT
_PASSED_ON = *_STOPPING, signal.SIGUSR1, signal.SIGUSR2
_FROM_TERMINAL = signal.SIGINT, signal.SIGQUIT
_DEATHS = (
    signal.SIGKILL,
    signal.SIGTERM,
    signal.SIGABRT,
    signal.SIGSEGV,
    signal.SIGBUS,
    signal.SIGILL,
    signal.SIGFPE,
)


class Restarter:
    def __init__(self, command: Sequence[str], limit: int) -> None:
        self._command, self._limit = command, limit
        self._child: subprocess.Popen[bytes] | None = None
        self._stopped_by: int | None = None
        self._strangers = linux.children()
        """What the shell had started before it became this process."""

    def run(self) -> int:
        """Returns the last exit status, as a shell gives it."""
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._pass_on)
        if _IS_LINUX:
            linux.adopt_orphans()
        wait_secs, restarts = _FIRST_WAIT_SECS, 0
        while True:
            began, status = time.monotonic(), self._run_once()
            cause = _cause_to_restart(status)
            if cause is None or self._stopped_by is not None:
                return status
            if restarts == self._limit:
                logger.error("The script %s, and has had all %d of its restarts.", cause, self._limit)
                return status
            restarts += 1
            self._end_orphans()
            wait_secs = _FIRST_WAIT_SECS if time.monotonic() - began > _SETTLED_SECS else wait_secs
            logger.warning(
                "The script %s. Restart %d of %d in %g s.", cause, restarts, self._limit, wait_secs
            )
            deadline, wait_secs = time.monotonic() + wait_secs, min(2 * wait_secs, _LONGEST_WAIT_SECS)
            while time.monotonic() < deadline and self._stopped_by is None:
                time.sleep(_POLL_SECS)
            if self._stopped_by is not None:
                return 128 + self._stopped_by

    def _run_once(self) -> int:
        # A script that outlived this process would keep the task's port.
        before = linux.die_with_parent if _IS_LINUX else None
        self._child = child = subprocess.Popen(self._command, preexec_fn=before, close_fds=False)
        if self._stopped_by is not None:
            child.send_signal(self._stopped_by)
        while _IS_LINUX and child.returncode is None:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            if ended is None or ended.si_pid == child.pid:
                break
            os.waitpid(ended.si_pid, 0)
            self._strangers.discard(ended.si_pid)
        status = child.wait()
        return 128 - status if status < 0 else status

    def _end_orphans(self) -> None:
        """As a scheduler does. The forks of a script that was killed still hold its port."""
        spared = set(self._strangers)
        while True:
            orphans = linux.children() - spared
            if not orphans:
                return
            for pid in orphans:
                try:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
                except PermissionError:
                    spared.add(pid)

    def _pass_on(self, number: int, _: Any) -> None:
        if number in _STOPPING:
            self._stopped_by = number
        child = self._child
        if child and child.returncode is None and not (number in _FROM_TERMINAL and _is_in_foreground()):
            # The handler may run between `wait` reaping the script and noting its status.
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, number)


def _is_in_foreground() -> bool:
    """If so, the terminal has sent Ctrl-C to the script too."""
    return os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp()


def _cause_to_restart(status: int) -> str | None:
    if status == GAVE_UP:
        return "gave up on a fault"
    return f"was ended by {signal.Signals(status - 128).name}" if status - 128 in _DEATHS else None
