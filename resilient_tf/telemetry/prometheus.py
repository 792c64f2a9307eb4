"""The run's health as Prometheus metrics."""

from __future__ import annotations

import threading
from typing import Any, Iterator

from ..events import Event
from ..installation import install_command
from ..log import logger, one_line
from .story import ItemCounts, Story

# A name that ends in _total is a counter.
_METRICS = {
    "recoveries_total": "Faults that the run recovered from.",
    "steps_lost_total": "Steps that were rolled back.",
    "batches_repeated_total": "At most how many batches were trained on again.",
    "batches_skipped_total": "At most how many batches were passed over.",
    "batches_unknown_total": "Faults that repeated or skipped an unknown number of batches.",
    "lost_seconds_total": "Time spent recovering and repeating lost steps.",
    "checkpoints_total": "Checkpoints committed.",
    "failed_saves_total": "Saves that failed.",
    "goodput_ratio": "The share of wall time that was not lost.",
    "global_step": "The global step at the last event.",
    "snapshot_age_seconds": "The work that a lost parameter server would cost.",
    "last_event_timestamp_seconds": "When the last event happened.",
    "outage_seconds": "For how long training has been waiting for a task, or 0.",
    "items_left": "Items of the elastic dataset that wait for a worker.",
}
# Gauges with one more label.
_LABELLED_METRICS = {
    "items_done": ("worker", "Items of the elastic dataset that a worker has finished."),
    "items_leased": ("worker", "Items of the elastic dataset that a worker holds."),
    "away_since_timestamp_seconds": ("away", "Since when a task has not answered."),
}

_lock = threading.Lock()
_endpoints: dict[int, _Endpoint] = {}


def _client() -> Any:
    try:
        import prometheus_client.core
    except ImportError as error:
        raise ImportError(
            "prometheus_port needs the package prometheus_client. "
            f"Leave the port unset, or run: {install_command('prometheus_client')}"
        ) from error
    return prometheus_client


class _Endpoint:
    """One port of this process. It outlives sessions, and shows the latest values from each task."""

    def __init__(self, port: int) -> None:
        self.values: dict[str, dict[str, Any]] = {}
        self._port = port
        self._serving = self._warned = False
        self._registry = _client().CollectorRegistry()
        self._registry.register(self)

    def serve(self) -> None:
        if self._serving:
            return
        try:
            _client().start_http_server(self._port, registry=self._registry)
            self._serving = True
        except OSError as error:
            if not self._warned:
                logger.warning(
                    "Cannot serve metrics on port %d (%s). Training goes on, and the port is tried again at "
                    "each event. Give each task on a host its own RESILIENT_TF_PROMETHEUS_PORT.",
                    self._port,
                    one_line(error),
                )
            self._warned = True

    def collect(self) -> Iterator[Any]:
        core = _client().core
        for name, meaning in _METRICS.items():
            kind = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
            family = kind(f"resilient_tf_{name}", meaning, labels=["task"])
            for task, values in self.values.copy().items():
                if values[name] is not None:
                    family.add_metric([task], values[name])
            yield family
        for name, (label, meaning) in _LABELLED_METRICS.items():
            family = core.GaugeMetricFamily(f"resilient_tf_{name}", meaning, labels=["task", label])
            for task, values in self.values.copy().items():
                for other, value in values[name].items():
                    family.add_metric([task, other], value)
            yield family


class PrometheusSink:
    def __init__(self, story: Story, port: int) -> None:
        self._story, self._port = story, port
        self._task: str | None = None
        with _lock:
            if port not in _endpoints:
                _endpoints[port] = _Endpoint(port)
            _endpoints[port].serve()

    def __repr__(self) -> str:
        return f"<Prometheus metrics on port {self._port}>"

    def __call__(self, event: Event) -> None:
        # A session's first event is its own. Later ones may be forwarded from other tasks.
        if self._task is None:
            self._task = event.task
        story, totals = self._story, self._story.totals()
        items, outage = story.items or ItemCounts({}, {}, None), story.outage
        with _lock:
            _endpoints[self._port].serve()
            _endpoints[self._port].values[self._task] = {
                "recoveries_total": totals.recoveries,
                "steps_lost_total": totals.steps_lost,
                "batches_repeated_total": totals.batches_repeated,
                "batches_skipped_total": totals.batches_skipped,
                "batches_unknown_total": totals.batches_unknown,
                "lost_seconds_total": totals.seconds_lost,
                "checkpoints_total": story.saves.count,
                "failed_saves_total": story.failed_save_count,
                "goodput_ratio": totals.goodput,
                "global_step": story.step,
                "snapshot_age_seconds": story.snapshot_age_secs,
                "last_event_timestamp_seconds": story.last_time,
                "outage_seconds": story.last_time - (outage.time - outage.seconds) if outage else 0,
                "away_since_timestamp_seconds": story.away(),
                "items_done": items.done,
                "items_leased": items.leased,
                "items_left": items.left,
            }
