"""Large tables, of which a step changes few rows."""

from __future__ import annotations

import psutil

from ..case import Case, Measure, Setting, at_most
from ..job import OURS, TUNED, Job
from ..trial import Trial

_STEP_SECS = 0.03
_PHASES = 3


def _killed_ps(gib: int, save_secs: float, share: float) -> Case:
    def run(setting: Setting) -> dict[str, float]:
        period = setting.size(save_secs, 1)
        job = Job(
            "sparse",
            setting.size(1024 * gib, 64),
            pace_secs=0,
            least_step_secs=_STEP_SECS,
            tuned_save_secs=period,
        )
        with Trial(setting.side, job, proxies=False) as trial:
            trial.warm_up(period * (1 + (setting.seed % _PHASES + 0.5) / _PHASES))
            servers = [psutil.Process(trial.result()[f"ps:{index}"].pid) for index in range(2)]
            memory = sum(each.memory_info().rss for each in servers) / 2**20
            trial.kill(f"ps:{setting.seed % 2}", restart_after=1.0)
            cost = trial.recovery(patience=120)
        return {**cost, "cost": cost["work lost"] + cost["time to recover"], "servers' memory": memory}

    method = (
        f"{gib} GiB in 16 tables, of which two workers change about 15,000 rows of 256 bytes a second. Tuned "
        f"stock saves every {save_secs:g} s. A PS is killed for 1 s in the second such period: after a "
        "sixth, a half or five sixths of it, by seed. The cost is the work lost and the time to recover."
    )
    measures = [
        Measure("cost", "s", at_most(share, TUNED)),
        Measure("work lost", "s"),
        Measure("time to recover", "s"),
        Measure("servers' memory", "MiB", at_most(1.1, TUNED)),
    ]
    return Case(f"killed-ps-sparse-{gib}gib", method, run, measures, (OURS, TUNED), budget_secs=300)


def _bytes_moved(setting: Setting) -> dict[str, float]:
    job = Job("sparse", setting.size(1024, 64), save_secs=None)
    with Trial(setting.side, job, workers=1, proxies=False, watch_steps=False) as trial:
        # With so small a budget, no snapshot in between takes some of the changes.
        trial.launch("training:save_twice", env={"RESILIENT_TF_SNAPSHOT_BUDGET": "1e-6"})
        found = trial.wait(timeout=300).values["worker:0"]
    return {"moved": found["moved"] / 2**20, "moved for each that changed": found["moved"] / found["changed"]}


CASES = [
    _killed_ps(1, 10, 1 / 2),
    _killed_ps(4, 30, 1 / 3),
    Case(
        "bytes-moved",
        "1 GiB of tables is saved, trained for 200 steps and saved again. The second save's bytes are "
        "counted on the chief's connections, and the changed rows by comparing the two checkpoints.",
        _bytes_moved,
        [Measure("moved", "MiB"), Measure("moved for each that changed", "x", at_most(1.5))],
        (OURS,),
        repeats=1,
    ),
]
