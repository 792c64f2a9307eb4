"""How a script and its driver meet at the moment of a fault. They talk through files."""

from __future__ import annotations

import os
import time
from pathlib import Path

from resilient_tf.checkpoint import restore

VARIABLE = "TWIN_MOMENTS"
"""Names the folder. A file `MOMENT.wanted` there holds the step at which to stop."""


def reach(moment: str, step: int = 0) -> None:
    """In the script: waits until the driver has struck, if it wants to here. That happens once."""
    wanted = Path(os.environ.get(VARIABLE, ""), f"{moment}.wanted")
    if VARIABLE in os.environ and wanted.exists() and step >= int(wanted.read_text()):
        reached = wanted.with_suffix(".reached")
        wanted.rename(reached)
        while reached.exists():
            time.sleep(0.005)


def stop_in_restores() -> None:
    """For each task, before its script. A restore is ours, so the script has no place to stop in it."""
    restore_task = restore._restore_task

    def stop_and_restore(connection, transfers, task, *rest):
        if "/task:1" in task:
            reach("restore")
        restore_task(connection, transfers, task, *rest)

    restore._restore_task = stop_and_restore
