"""The run's health as TensorBoard scalars."""

from __future__ import annotations

import os
import socket
import time
import uuid
from typing import Any, Callable

from .. import events
from .story import Story

_KINDS = (events.START, events.RECOVERY, events.OUTAGE, events.PROGRESS, events.QUEUE, events.END)


FOLDER = ".resilient_tf.summaries"


class EventFile:
    """Ours, in a folder of its own: scripts count on the order of stock's events, and on finding one file."""

    def __init__(self, logdir: str) -> None:
        from ..runtime.compat import tf

        folder = os.path.join(logdir, FOLDER)
        name = f"events.out.tfevents.{time.time():.0f}.{socket.gethostname()}.{uuid.uuid4().hex[:8]}"
        os.makedirs(folder, exist_ok=True)
        self._event, self._records = tf.Event, tf.io.TFRecordWriter(os.path.join(folder, name))
        self.add(file_version="brain.Event:2")

    def add(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


class ScalarSink:
    def __init__(self, story: Story, add_summary: Callable[[bytes, int], None]) -> None:
        self._story = story
        self._add_summary = add_summary

    def __repr__(self) -> str:
        return "<TensorBoard scalars>"

    def __call__(self, event: events.Event) -> None:
        from ..runtime.compat import tf  # Not at the top: `report` imports this package.

        if event.kind not in _KINDS:
            return
        totals = self._story.totals()
        scalars = {
            "recoveries": totals.recoveries,
            "steps_lost": totals.steps_lost,
            "batches_repeated": None if totals.batches_unknown else totals.batches_repeated,
            "batches_skipped": None if totals.batches_unknown else totals.batches_skipped,
            "snapshot_age_secs": self._story.snapshot_age_secs,
            "goodput": totals.goodput,
        }
        items = self._story.items
        if items is not None:
            scalars["items_left"] = items.left
            for name, by_task in (("items_done", items.done), ("items_leased", items.leased)):
                scalars[name] = sum(by_task.values())
                scalars.update(
                    {name + task.replace(":", "_"): each for task, each in by_task.items() if task}
                )
        summary = tf.Summary()
        for name, value in scalars.items():
            if value is not None:
                summary.value.add(tag=f"resilient_tf/{name}", simple_value=value)
        self._add_summary(summary.SerializeToString(), int(self._story.step or 0))
