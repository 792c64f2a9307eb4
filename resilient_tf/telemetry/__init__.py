"""Where events go: the run log, TensorBoard and Prometheus. Importing this does not import TensorFlow."""

from __future__ import annotations

import contextlib
from typing import Callable

from ..events import BackgroundSink, Sink
from ..options import Options
from ..storage.stores import open_store
from .log_file import LogReader, LogWriter
from .prometheus import PrometheusSink
from .scalars import ScalarSink
from .story import Story

__all__ = ["open_sinks", "process_sinks"]

process_sinks: list[Sink] = []
"""They get the events of every session in this process. The test cluster adds one."""


def open_sinks(
    directory: str | None, options: Options, add_summary: Callable[[bytes, int], None] | None
) -> list[Sink]:
    """The sinks of one session. None needs closing.

    Args:
        directory: The local folder for the run log.
        options: Gives `on_event` and `prometheus_port`.
        add_summary: Takes a serialised `Summary` and its step.
    """
    story = Story()
    metrics: list[Sink] = []
    if add_summary is not None:
        metrics.append(ScalarSink(story, add_summary))
    if options.prometheus_port is not None:
        metrics.append(PrometheusSink(story, options.prometheus_port))

    sinks: list[Sink] = [] if directory is None else [LogWriter(directory)]
    if metrics:
        if directory is not None:
            # The totals carry on from an earlier chief's. Without its log they start at zero.
            with contextlib.suppress(OSError, ValueError):
                for event in LogReader(open_store(directory)):
                    story.add(event)
        sinks += [story.add, *metrics]
    if options.on_event is not None:
        sinks.append(BackgroundSink(options.on_event))
    return [*sinks, *process_sinks]
