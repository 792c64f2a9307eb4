"""Whole runs under a stream of faults."""

from __future__ import annotations

import bisect
import dataclasses
import math
import random
import statistics
import time

from resilient_tf.testing import Result, at_step

from ..case import TIMELINE, Case, Figures, Measure, Setting, Target, Timeline, at_least
from ..job import OURS, STOCK, TUNED, Job
from ..trial import Trial
from .speed import digits

_KINDS = ("reset", "silence", "killed PS", "killed chief")
_FAULTS, _PERIOD_SECS = 6, 30
_STEP_SECS = 0.03
_AHEAD = at_least(1, TUNED)


def _strike(trial: Trial, kind: str, ps: str, silence_secs: float) -> None:
    if kind == "reset":
        trial.reset(ps, 1.0)
    elif kind == "silence":
        trial.silence(ps, silence_secs)
    else:
        trial.kill(ps if kind == "killed PS" else "worker:0", restart_after=1.0)


def _figures(result: Result, start: float, period: float, kinds: list[str]) -> Figures:
    ends = [step.ended for step in result.steps]

    def step_at(second: float) -> int:
        return result.steps[max(0, bisect.bisect(ends, start + second) - 1)].after

    rate = (step_at(0) - step_at(-period / 2)) / (period / 2)
    moments = [number * period for number in range(len(kinds) + 1)]
    marks = [step_at(moment) for moment in moments]
    allowed = [period - ((fault.ended or fault.started) - fault.started) for fault in result.faults]
    losses = [seconds - (last - first) / rate for seconds, first, last in zip(allowed, marks, marks[1:])]
    ticks = [tick / 4 for tick in range(int(4 * moments[-1]) + 1)]
    return {
        "goodput": 1 - sum(losses) / sum(allowed),
        "steps kept": (marks[-1] - marks[0]) / moments[-1],
        "fault-free rate": rate,
        **{
            f"cost of a {kind}": statistics.mean(
                [loss for each, loss in zip(kinds, losses) if each == kind] or [math.nan]
            )
            for kind in _KINDS
        },
        TIMELINE: Timeline(ticks, [step_at(tick) - marks[0] for tick in ticks], list(zip(moments, kinds))),
    }


def _goodput(
    name: str, what: str, job: Job, target: Target, sides: tuple[str, ...] = (OURS, TUNED), kept: float = 1
) -> Case:
    def run(setting: Setting) -> Figures:
        chance = random.Random(setting.seed)
        # Drawn without putting back, so that each run meets every kind.
        kinds = [kind for _ in range(2) for kind in chance.sample(_KINDS, len(_KINDS))]
        kinds, period = kinds[: int(setting.size(_FAULTS, 2))], setting.size(_PERIOD_SECS, 4)
        mib = setting.size(job.mib, job.mib / 32)
        sized = dataclasses.replace(job, mib=mib, pace_secs=0, least_step_secs=_STEP_SECS)
        with Trial(setting.side, sized) as trial:
            trial.warm_up(period * 2 / 3)
            start = time.time()
            for number, kind in enumerate(kinds, 1):
                _strike(trial, kind, f"ps:{chance.randrange(2)}", setting.size(8, 1))
                result = trial.watch(start + number * period - time.time())
        return _figures(result, start, period, kinds)

    method = (
        f"{what}, with a fault every {_PERIOD_SECS} s for {_FAULTS * _PERIOD_SECS} s, drawn by seed from a "
        "1 s reset, 8 s of silence, and a PS or the chief killed for 1 s. Steps are padded to "
        f"{1000 * _STEP_SECS:g} ms. Goodput is the steps kept, over what the time outside the faults allows "
        f"at the side's own rate in the {_PERIOD_SECS // 2} s before them. A fault's cost is the shortfall "
        f"until the next fault, in seconds of training. Tuned stock saves every {job.tuned_save_secs:g} s, "
        "which about balances the time to save against the work lost."
    )
    measures = [Measure("goodput", "share", target), Measure("steps kept", "steps/s", at_least(kept, TUNED))]
    measures.append(Measure("fault-free rate", "steps/s"))
    measures += [Measure(f"cost of a {kind}", "s") for kind in _KINDS]
    return Case(name, method, run, measures, sides, repeats=1)


def _accuracy(setting: Setting) -> dict[str, float]:
    steps = int(setting.size(1000, 200))
    faults = [
        at_step(steps // 5).reset("ps:0", 0.2),
        at_step(2 * steps // 5).kill("ps:1"),
        at_step(3 * steps // 5).kill("worker:0"),
        at_step(4 * steps // 5).silence("ps:1", 0.5),
    ]
    with Trial(setting.side, Job("convnet", data=digits(), pace_secs=0, last_step=steps)) as trial:
        trial.launch(faults=faults if setting.side == OURS else [])
        return {"accuracy": trial.wait()["worker:0"].reports[-1]["accuracy"]}


_WITHIN_SPREAD = Target(
    "at least stock's lowest", lambda samples: statistics.median(samples[OURS]) >= min(samples[STOCK])
)

CASES = [
    Case(
        "accuracy",
        "The convolutional network trains for 1,000 steps: ours through four faults, stock undisturbed.",
        _accuracy,
        [Measure("accuracy", "share", _WITHIN_SPREAD)],
        (OURS, STOCK),
        repeats=5,
        budget_secs=120,
    ),
    _goodput("goodput", "The small model", Job(tuned_save_secs=2), at_least(0.95), (OURS, STOCK, TUNED)),
    _goodput(
        "goodput-100mib", "100 MiB that snapshots take whole", Job("dense", 100, tuned_save_secs=4), _AHEAD
    ),
    _goodput(
        "goodput-1gib", "1 GiB that snapshots take whole", Job("dense", 1024, tuned_save_secs=10), _AHEAD
    ),
    _goodput(
        "goodput-sparse-1gib",
        "1 GiB of sparse tables",
        Job("sparse", 1024, tuned_save_secs=10),
        at_least(0.95),
    ),
    _goodput(
        "goodput-sparse-4gib",
        "4 GiB of sparse tables",
        Job("sparse", 4096, tuned_save_secs=30),
        _AHEAD,
        kept=1.25,
    ),
    _goodput(
        "goodput-sync",
        "The small model under SyncReplicasOptimizer",
        Job(coupling="sync", tuned_save_secs=2),
        _AHEAD,
    ),
]
