"""What protection costs when nothing fails."""

from __future__ import annotations

import functools
import statistics
import time
from typing import Any

from ..case import Case, Measure, Setting, Target, at_least, at_most
from ..job import OURS, STOCK, Job
from ..trial import Trial


@functools.lru_cache(maxsize=None)
def digits() -> Any:
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)


def _rate(name: str, model: str, what: str, share: float) -> Case:
    def run(setting: Setting) -> dict[str, float]:
        job = Job(model, data=digits() if model == "convnet" else None, timed_secs=setting.size(4, 1))
        with Trial(setting.side, job, proxies=False, watch_steps=False) as trial:
            trial.launch("training:count_steps")
            return {"rate": sum(trial.wait().values.values())}

    method = f"Both workers' steps of {what}, unpaced and unwatched, over 4 s."
    return Case(
        name, method, run, [Measure("rate", "steps/s", at_least(share, STOCK))], (OURS, STOCK), budget_secs=30
    )


def _start_up(setting: Setting) -> dict[str, float]:
    with Trial(setting.side, Job(), proxies=False) as trial:
        trial.warm_up(0)
        result = trial.result()
        first = {step.task: step.ended for step in reversed(result.steps)}
        return {"start-up": max(first.values()) - result["worker:0"].started}


def _slow_link(setting: Setting) -> dict[str, float]:
    job = Job("download", mib=1, pace_secs=0)
    with Trial(setting.side, job, ps=1) as trial:

        def bytes_per_sec(seconds: float) -> float:
            started, first = time.monotonic(), trial.step
            trial.watch(seconds)
            return (trial.step - first) * job.mib * 2**20 / (time.monotonic() - started)

        trial.warm_up(0.5)
        link = bytes_per_sec(1.5) / 10
        trial.throttle("ps:0", link)
        trial.watch(0.5)
        return {
            "steps' share of the link": bytes_per_sec(setting.size(10, 2)) / link,
            "steps lost": trial.result().steps_lost,
        }


def _pause(setting: Setting) -> dict[str, float]:
    period = setting.size(8, 1)
    with Trial(
        setting.side, Job("tables", mib=setting.size(1024, 32), save_secs=period), proxies=False
    ) as trial:
        trial.warm_up(0)
        since = time.time()
        result = trial.watch(3.2 * period)
        gaps = []
        for task in trial.workers:
            ends = [
                since,
                *(step.ended for step in result.steps if step.task == task and step.ended > since),
                time.time(),
            ]
            gaps += [later - earlier for earlier, later in zip(ends, ends[1:])]
        run = trial.disk("worker:0") / "run"
        saves = sum(index.stat().st_mtime > since for index in run.glob("*.index"))
        return {"longest pause": max(gaps), "checkpoints written": saves}


_ONE_SECOND_MORE = Target(
    "at most stock + 1",
    lambda samples: statistics.median(samples[OURS]) <= statistics.median(samples[STOCK]) + 1,
)

CASES = [
    _rate("empty-steps", "empty", "a graph that only counts them", 0.93),
    _rate("convnet-rate", "convnet", "a convolutional network on scikit-learn's digits", 0.97),
    _rate("embeddings-rate", "embeddings", "a partitioned embedding model", 0.97),
    Case(
        "start-up",
        "From the chief's start, with TensorFlow already imported, until both workers have made a step.",
        _start_up,
        [Measure("start-up", "s", _ONE_SECOND_MORE)],
        (OURS, STOCK),
    ),
    Case(
        "slow-link",
        "Each step pulls 1 MiB from one PS, whose link is cut for 10 s to a tenth of what the job was using.",
        _slow_link,
        [
            Measure("steps' share of the link", "share", at_least(0.9)),
            Measure("steps lost", target=at_most(0)),
        ],
        (OURS, STOCK),
    ),
    Case(
        "pause",
        "Two asynchronous workers save 1 GiB every 8 s for 26 s. A pause is a gap in either's steps.",
        _pause,
        [
            Measure("longest pause", "s", at_most(0.2, STOCK)),
            Measure("checkpoints written", target=at_least(1)),
        ],
        (OURS, STOCK),
    ),
]
