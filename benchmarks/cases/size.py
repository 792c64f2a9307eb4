"""Big models and many workers."""

from __future__ import annotations

from typing import Callable

import psutil

from ..case import Case, Measure, Setting, at_most
from ..job import OURS, STOCK, TUNED, Job
from ..trial import Trial


def _round_trip(side: str, mib: float, variables: int, shared_disk: bool = False) -> dict[str, float]:
    job = Job("tables", mib, variables, save_secs=None)
    with Trial(side, job, workers=1, shared_disk=shared_disk, proxies=False, watch_steps=False) as trial:

        def session() -> dict[str, float]:
            trial.launch("training:save_or_restore")
            value = trial.wait(timeout=900).values["worker:0"]
            trial.stop()
            return value

        saved, restored = session(), session()
    if saved["sample"] != restored["sample"]:
        raise AssertionError(f"{side} restored {restored['sample']} where it had saved {saved['sample']}.")
    return {
        "save": saved["seconds"],
        "restore": restored["seconds"],
        "chief's memory": max(saved["peak_mib"], restored["peak_mib"]),
    }


def _killed_ps(side: str, job: Job, workers: int) -> dict[str, float]:
    with Trial(side, job, workers=workers, proxies=False) as trial:
        trial.warm_up(2.0)
        trial.kill("ps:1", restart_after=0.2)
        seconds = trial.recovery(patience=120)["time to recover"]
        memory = psutil.Process(trial.result()["worker:0"].pid).memory_info().rss
    return {"time to recover": seconds, "chief's memory": memory / 2**20}


def _killed_at(side: str, batches: int) -> dict[str, float]:
    with Trial(side, Job("embeddings", from_dataset=True, pace_secs=0), workers=1, proxies=False) as trial:
        trial.launch()
        trial.wait_for_step(batches, timeout=300)
        trial.kill("worker:0", restart_after=0)
        seconds = trial.recovery()["time to recover"]
        if "resumes after batch" not in trial.result()["worker:0"].log:
            raise AssertionError("The input was not resumed.")
    return {"time to recover": seconds}


def _growth(
    name: str,
    method: str,
    run: Callable[[Setting, int], dict[str, float]],
    factor: int,
    units: dict[str, str],
    sides: tuple[str, ...],
    most: float | None = None,
) -> Case:
    def both(setting: Setting) -> dict[str, float]:
        small, large = run(setting, 1), run(setting, factor)
        figures = {f"{measure}, large": large[measure] for measure in units}
        return {**figures, **{f"{measure}, growth": large[measure] / small[measure] for measure in units}}

    measures = []
    for measure, unit in units.items():
        measures += [
            Measure(f"{measure}, large", unit),
            Measure(f"{measure}, growth", "x", at_most(most or factor)),
        ]
    return Case(name, method, both, measures, sides)


_TIMES = {"save": "s", "restore": "s"}
_RECOVERY = {"time to recover": "s", "chief's memory": "MiB"}
_HOW = "A restore is the opening of a session on fresh PS tasks, with the files in the page cache."

CASES = [
    Case(
        "big-variable",
        f"One variable of 2.5 GiB is saved and restored. {_HOW}",
        lambda setting: _round_trip(setting.side, setting.size(2560, 64), 1),
        [Measure("chief's memory", "MiB", at_most(1200)), Measure("save", "s"), Measure("restore", "s")],
        (OURS, STOCK),
        repeats=1,
    ),
    Case(
        "restore",
        f"1 GiB in 16 variables is saved and restored. {_HOW}",
        lambda setting: _round_trip(setting.side, setting.size(1024, 32), 16),
        [Measure("restore", "s", at_most(2.5, STOCK)), Measure("save", "s")],
        (OURS, STOCK),
        budget_secs=60,
    ),
    Case(
        "restore-shared",
        f"The same, with a disk that all tasks share for ours too. {_HOW}",
        lambda setting: _round_trip(setting.side, setting.size(1024, 32), 16, shared_disk=True),
        [Measure("restore", "s", at_most(1.5, STOCK)), Measure("save", "s")],
        (OURS, STOCK),
        budget_secs=60,
    ),
    Case(
        "killed-ps-10000-variables",
        "A PS is killed under one worker with 10,000 small variables.",
        lambda setting: _killed_ps(
            setting.side, Job("tables", 0, int(setting.size(10_000, 100)), tuned_save_secs=600), 1
        ),
        [Measure("time to recover", "s", at_most(1, TUNED)), Measure("chief's memory", "MiB", at_most(1536))],
        (OURS, TUNED),
    ),
    _growth(
        "more-bytes",
        "Saving and restoring 100 MiB, then 1,000 MiB.",
        lambda setting, factor: _round_trip(setting.side, factor * setting.size(100, 4), 16),
        10,
        _TIMES,
        (OURS,),
    ),
    _growth(
        "more-variables",
        "Saving and restoring 300 small variables, then 3,000.",
        lambda setting, factor: _round_trip(setting.side, 0, factor * int(setting.size(300, 10))),
        10,
        _TIMES,
        (OURS,),
    ),
    _growth(
        "recovery-by-variables",
        "A PS is killed under one worker with 1,000 small variables, then with 10,000.",
        lambda setting, factor: _killed_ps(
            setting.side, Job("tables", 0, factor * int(setting.size(1000, 10))), 1
        ),
        10,
        _RECOVERY,
        (OURS,),
    ),
    _growth(
        "recovery-by-workers",
        "A PS is killed under 2 workers, then under 16. Steps take 100 ms.",
        lambda setting, factor: _killed_ps(
            setting.side, Job(pace_secs=0.1), factor * int(setting.size(2, 1))
        ),
        8,
        _RECOVERY,
        (OURS,),
    ),
    _growth(
        "recovery-by-position",
        "A worker that reads tf.data is killed after 300 batches, then after 3,000.",
        lambda setting, factor: _killed_at(setting.side, factor * int(setting.size(300, 10))),
        10,
        {"time to recover": "s"},
        (OURS,),
        most=2,
    ),
]
