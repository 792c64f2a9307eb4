"""The run's health as TensorBoard scalars."""

from __future__ import annotations

from typing import Callable

from .. import events
from .story import Story

_KINDS = (events.START, events.RECOVERY, events.PROGRESS, events.END)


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
            "snapshot_age_secs": self._story.snapshot_age_secs,
            "goodput": totals.goodput,
        }
        summary = tf.Summary()
        for name, value in scalars.items():
            if value is not None:
                summary.value.add(tag=f"resilient_tf/{name}", simple_value=value)
        self._add_summary(summary.SerializeToString(), int(self._story.step or 0))
