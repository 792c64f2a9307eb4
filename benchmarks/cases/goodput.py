"""Whole runs under a stream of faults."""

from __future__ import annotations

import dataclasses
import random
import statistics
import time

from resilient_tf.testing import at_step

from ..case import Case, Measure, Setting, Target, at_least
from ..job import OURS, STOCK, TUNED, Job
from ..trial import Trial
from .speed import digits

_KINDS = ("reset", "silence", "killed PS", "killed chief")


def _strike(trial: Trial, kind: str, ps: str, silence_secs: float) -> None:
    if kind == "reset":
        trial.reset(ps, 1.0)
    elif kind == "silence":
        trial.silence(ps, silence_secs)
    else:
        trial.kill(ps if kind == "killed PS" else "worker:0", restart_after=1.0)


def _goodput(name: str, what: str, job: Job, faults: int, period: float, target: Target) -> Case:
    def run(setting: Setting) -> dict[str, float]:
        chance = random.Random(setting.seed)
        # Drawn without putting back, so that a short run meets every kind.
        kinds = [kind for _ in range(faults) for kind in chance.sample(_KINDS, len(_KINDS))]
        count, every = int(setting.size(faults, 2)), setting.size(period, 4)
        sized = dataclasses.replace(job, mib=setting.size(job.mib, job.mib / 32))
        with Trial(setting.side, sized) as trial:
            trial.warm_up(1.0)
            calm_since, calm_step = time.time(), trial.step
            trial.watch(every / 3)
            started, first_step = time.time(), trial.step
            rate = (first_step - calm_step) / (started - calm_since)
            for number, kind in enumerate(kinds[:count], 1):
                _strike(trial, kind, f"ps:{chance.randrange(2)}", setting.size(8, 1))
                result = trial.watch(started + number * every - time.time())
            seconds = time.time() - started
        outside = seconds - sum(fault.ended - fault.started for fault in result.faults if fault.ended)
        kept = result.step - first_step
        return {
            "goodput": kept / (rate * outside),
            "steps kept": kept / seconds,
            "steps lost": result.steps_lost,
        }

    method = (
        f"{what}, with a fault every {period:g} s for {faults * period:g} s, drawn by seed from a 1 s "
        f"reset, 8 s of silence, a killed PS and a killed chief. Goodput is the steps kept, over what "
        f"the time outside the faults allows at the rate of the {period / 3:g} s before them. Tuned stock "
        f"saves every {job.tuned_save_secs:g} s."
    )
    measures = [Measure("goodput", "share", target), Measure("steps kept", "steps/s"), Measure("steps lost")]
    return Case(name, method, run, measures, (OURS, TUNED), repeats=1)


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


_AHEAD = at_least(1, TUNED)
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
        budget_secs=35,
    ),
    _goodput("goodput", "The small model", Job(), 6, 30, at_least(0.95)),
    _goodput("goodput-100mib", "100 MiB of tables", Job("tables", 100, tuned_save_secs=10), 4, 15, _AHEAD),
    _goodput("goodput-1gib", "1 GiB of tables", Job("tables", 1024, tuned_save_secs=20), 4, 20, _AHEAD),
    _goodput(
        "goodput-sync", "The small model under SyncReplicasOptimizer", Job(coupling="sync"), 4, 15, _AHEAD
    ),
]
