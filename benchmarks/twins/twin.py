"""Runs one script on both sides, and compares how they end."""

from __future__ import annotations

import dataclasses
import json
import os
import signal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resilient_tf.cli.run import GAVE_UP
from resilient_tf.runtime.compat import tf
from resilient_tf.testing import Cluster, ClusterError, Script

from . import moments, script
from .choices import STEPS, Choices

CHIEF = "chief:0"
_PATIENCE_SECS = 30.0
_MOST_RESTARTS = 2
_MOST_BATCHES = 3


class FaultMissed(Exception):
    """The script never came to the moment of its fault, so the twin shows nothing."""


@dataclasses.dataclass(frozen=True)
class Ending:
    status: int | str
    values: dict[str, Any]
    checkpoint: dict[str, Any]
    """The name of the newest, and its tensors."""
    log: str = dataclasses.field(compare=False, repr=False)

    def differences_from(self, stock: Ending, slack: float = 0.0, batches: int = 0) -> list[str]:
        """`slack` is how many steps' update a value may be off by, and `batches` how many ids."""
        if self.status != stock.status:
            return [f"the chief's status is {self.status}"]
        # A step adds `frozen` to each weight, and a record to each of the others.
        per_step = {"weights": stock.values["frozen"], "mean": 1 / (STEPS - 1), "records": 1, "table": 1}
        per_step["seen-values"] = per_step["table"]
        return [
            f"{where}{key} is {ours.get(key)}, not {theirs.get(key)}"
            for where, ours, theirs in [
                ("", self.values, stock.values),
                ("saved ", self.checkpoint, stock.checkpoint),
            ]
            for key in sorted({*ours, *theirs})
            if not _is_within(ours.get(key), theirs.get(key), slack * per_step.get(key, 0))
            and not (
                key == "ids" and np.abs(np.subtract(ours.get(key, np.inf), theirs[key])).sum() <= batches
            )
        ]


class Comparison(NamedTuple):
    differences: list[str]
    allowed: list[str]
    """Those of one interrupted step, applied in part, and of the few batches repeated or skipped."""


def _is_within(ours: Any, theirs: Any, bound: float) -> bool:
    if not bound or ours is None or theirs is None:
        return ours == theirs
    return np.shape(ours) == np.shape(theirs) and np.abs(np.subtract(ours, theirs)).max() <= bound


def compare(choices: Choices, protected: bool = True, keep: Path | None = None) -> Comparison:
    """How a disturbed run ends otherwise than an undisturbed one on stock. `keep` gets the logs."""
    stock = run(choices, protected=False, disturbed=False, keep=keep and keep / "stock")
    if stock.status == -signal.SIGABRT and stock.values and "exception not rethrown" in stock.log:
        # The script has ended. Stock aborts if a queue runner comes out of TensorFlow while Python exits.
        stock = dataclasses.replace(stock, status=0)
    if stock.status != 0:
        raise ValueError(f"Stock does not run the script {choices}:\n{stock.log}")
    ours = run(choices, protected, disturbed=True, keep=keep and keep / "disturbed")
    cuts_a_step = (choices.fault, choices.moment) == ("reset", "input_taken")
    differences = ours.differences_from(stock, cuts_a_step and "may apply twice" in ours.log, _MOST_BATCHES)
    if choices.update == "sync_replicas" and "went back to" in ours.log:
        beyond = ours.differences_from(stock, slack=1)
        differences = [each for each in differences if each in beyond or "weights" in each]
    return Comparison(differences, [each for each in ours.differences_from(stock) if each not in differences])


def run(choices: Choices, protected: bool, disturbed: bool, keep: Path | None) -> Ending:
    # Stock needs the shared disk. The harness's step watcher would add a fetch to the script's runs.
    settings = {"other_jobs": {"chief": 1}, "watch_steps": False, "setup": moments.stop_in_restores}
    with Cluster(ps=2, workers=0, directory=keep, **settings) as cluster:
        faults = _faults(choices) if disturbed else []
        env = {moments.VARIABLE: cluster.shared, "RESILIENT_TF_GIVE_UP_AFTER_SECS": _PATIENCE_SECS / 2}
        program = Script(script.__file__, [json.dumps(dataclasses.asdict(choices))], protected=protected)
        try:
            _arm(cluster, faults[:1])
            cluster.start(program, env=env)
            for index, (moment, _, fault) in enumerate(faults):
                _strike(cluster, moment, fault, faults[index + 1 : index + 2])
            status: int | str = _wait_as_a_scheduler_does(cluster)
        except ClusterError:
            status = "none: it hangs"
        disk = cluster.disk(CHIEF)
        result = disk / script.RESULT
        values = json.loads(result.read_text()) if result.exists() else {}
        return Ending(status, values, _newest_in(disk / script.DIRECTORY), cluster.result()[CHIEF].log)


def _faults(choices: Choices) -> list[tuple[str, int, str]]:
    if choices.moment == "restore":
        return [("before_step", choices.step, "killed_server"), ("restore", 0, choices.fault)]
    return [(choices.moment, 0 if choices.moment in ("start", "last_save") else choices.step, choices.fault)]


def _arm(cluster: Cluster, faults: list[tuple[str, int, str]]) -> None:
    for moment, step, _ in faults:
        (cluster.shared / "draft").write_text(str(step))
        os.replace(cluster.shared / "draft", cluster.shared / f"{moment}.wanted")


def _strike(cluster: Cluster, moment: str, fault: str, following: list[tuple[str, int, str]]) -> None:
    reached = cluster.shared / f"{moment}.reached"
    cluster.wait_until(
        lambda: reached.exists() or cluster.result()[CHIEF].status is not None, timeout=_PATIENCE_SECS
    )
    if not reached.exists():
        if cluster.result()[CHIEF].status == 0:
            raise FaultMissed(moment)
        return
    _arm(cluster, following)
    if fault == "reset":
        # Both, so that the step is lost whole, unless the end of the reset overtakes its failure.
        for server in ("ps:0", "ps:1"):
            cluster.reset(server, seconds=0.3)
    else:
        cluster.restart(CHIEF if fault == "killed_chief" else "ps:1")
    reached.unlink()


def _wait_as_a_scheduler_does(cluster: Cluster) -> int:
    for _ in range(_MOST_RESTARTS):
        if cluster.wait_for_exit(CHIEF, timeout=_PATIENCE_SECS).status != GAVE_UP:
            break
        cluster.restart(CHIEF)
    return cluster.wait_for_exit(CHIEF, timeout=_PATIENCE_SECS).status


def _newest_in(directory: Path) -> dict[str, Any]:
    state = tf.train.get_checkpoint_state(str(directory))
    if state is None:
        return {}
    name = os.path.basename(state.model_checkpoint_path)
    reader = tf.train.NewCheckpointReader(str(directory / name))
    return {
        "name": name,
        **{key: reader.get_tensor(key).tolist() for key in reader.get_variable_to_shape_map()},
    }
