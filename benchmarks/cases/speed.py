"""What protection costs when nothing fails."""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
import time
from pathlib import Path
from typing import Any

import psutil

from ..case import Case, Measure, Setting, Target, at_least, at_most
from ..job import OURS, STOCK, Job
from ..trial import Trial

_SETTLE_SECS, _TIMED_SECS = 1, 6


@functools.lru_cache(maxsize=None)
def digits() -> Any:
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)


def _pin(trial: Trial, cores: list[int]) -> None:
    for task in trial.result().tasks.values():
        for thread in psutil.Process(task.pid).threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)


def _rate(
    name: str,
    model: str,
    what: str,
    share: float,
    from_dataset: bool = False,
    mib: float = 1,
    timed_secs: int = _TIMED_SECS,
    wrapper: str = "monitored",
) -> Case:
    def run(setting: Setting) -> dict[str, float]:
        data = digits() if model == "convnet" else None
        job = Job(
            model,
            setting.size(mib, mib / 32),
            data=data,
            from_dataset=from_dataset,
            wrapper=wrapper,
            installed=wrapper == "plain",
        )
        cores = sorted(os.sched_getaffinity(0))
        halves = [cores[: (len(cores) + 1) // 2], cores[len(cores) // 2 :]]
        with contextlib.ExitStack() as stack:
            trials = [
                stack.enter_context(Trial(side, job, proxies=False, watch_steps=False))
                for side in (OURS, STOCK)
            ]
            for trial in trials:
                trial.launch("training:count_steps")
            for trial in trials:
                trial.watch(
                    60, lambda result, tasks=trial.workers: all(result[task].reports for task in tasks)
                )
            begins = time.time() + _SETTLE_SECS
            ends = begins + setting.size(timed_secs, 1)
            while time.time() < ends:
                halves.reverse()
                for trial, half in zip(trials, halves):
                    _pin(trial, half)
                time.sleep(0.5)
            for trial in trials:
                Path(trial.job.stop_file).touch()
            steps = [[end for own in trial.wait().values.values() for end in own] for trial in trials]
        ours, stock = (sum(begins <= end < ends for end in each) / (ends - begins) for each in steps)
        return {"rate": ours, "stock's rate": stock, "share of stock's": ours / stock}

    method = (
        f"Both workers' steps of {what}, unpaced and unwatched, over {timed_secs} s. A machine's speed "
        "drifts by more than the difference, so ours and stock run at once. Each has half of the cores, and "
        "they swap halves twice a second."
    )
    target = Target(f"median at least {share:g}", lambda samples: statistics.median(samples[OURS]) >= share)
    measures = [Measure("rate", "steps/s"), Measure("stock's rate", "steps/s")]
    return Case(
        name,
        method,
        run,
        [*measures, Measure("share of stock's", "", target)],
        (OURS,),
        repeats=9,
        budget_secs=120,
    )


def _start_up(setting: Setting) -> dict[str, float]:
    with Trial(setting.side, Job(), proxies=False) as trial:
        trial.warm_up(0)
        result = trial.result()
        first = {step.task: step.ended for step in reversed(result.steps)}
        return {"start-up": max(first.values()) - result["worker:0"].started}


def _slow_link(setting: Setting, ballast_mib: int = 0) -> dict[str, float]:
    job = Job("download", mib=1, ballast_mib=ballast_mib, pace_secs=0)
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
            "steps' share of the link": bytes_per_sec(setting.size(30 if ballast_mib else 10, 2)) / link,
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
    _rate("empty-steps", "empty", "a graph that only counts them", 0.95),
    _rate("convnet-rate", "convnet", "a convolutional network on scikit-learn's digits", 0.97),
    _rate("plain-rate", "convnet", "that network, on a plain tf.Session", 0.97, wrapper="plain"),
    _rate("embeddings-rate", "embeddings", "a partitioned embedding model", 0.97),
    _rate("sparse-rate", "sparse", "1 GiB of sparse tables", 0.97, mib=1024, timed_secs=30),
    _rate("convnet-dataset-rate", "convnet", "that network, fed by tf.data", 0.97, from_dataset=True),
    _rate("embeddings-dataset-rate", "embeddings", "that model, fed by tf.data", 0.97, from_dataset=True),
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
        "slow-link-64mib",
        "As slow-link, for 30 s, with 64 MiB more that each snapshot has to take whole.",
        lambda setting: _slow_link(setting, 64),
        [Measure("steps' share of the link", "share", at_least(0.9))],
        (OURS, STOCK),
        budget_secs=120,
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
