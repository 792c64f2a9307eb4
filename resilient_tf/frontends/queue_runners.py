"""Queue runners after a new session."""

from __future__ import annotations

from typing import Any, Iterable

from ..runtime import compat


def restart(session: Any, runners: Iterable[Any], coordinator: Any) -> None:
    """Those that ran out of input have to fill the new session's queues. The others carry on."""
    for runner in runners:
        for thread in runner.create_threads(session, coord=coordinator, daemon=True):
            # The runner's first one still waits for the end of the job.
            if not compat.only_closes_queue(thread):
                thread.start()
