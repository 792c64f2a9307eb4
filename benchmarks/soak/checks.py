"""The guarantees, as checks on a running episode."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

import psutil

from resilient_tf.runtime.compat import tf
from resilient_tf.testing import Result

MOST_WORK_LOST_SECS = 5.0
_MOST_GAP_CHANGE = 10
_MOST_BATCHES = 3
_MOST_GROWTH = {"threads": 60, "descriptors": 40, "MiB of memory": 200}
_MOST_SCRATCH_BYTES = 4 * 2**20


class Violation(AssertionError):
    pass


def require(holds: object, guarantee: str, found: str) -> None:
    if not holds:
        raise Violation(f"{guarantee}: {found}")


def check_losses(before: Result, after: Result, ps_killed: bool, floor: int) -> None:
    """`floor` is the lowest step that a restore may rightly go back to."""
    lost = after.steps_lost - before.steps_lost
    require(ps_killed or not lost, "Live state is never rolled back", f"{lost} steps were lost")
    lowest = min(step.after for step in after.steps[len(before.steps) :])
    require(
        lowest >= floor, "A lost PS costs seconds", f"it went back to step {lowest}, and {floor} was safe"
    )
    gaps = _reported(after, "worker:0", "gap")
    known = max(1, len(_reported(before, "worker:0", "gap")))
    change = max((abs(later - earlier) for earlier, later in zip(gaps[known - 1 :], gaps[known:])), default=0)
    require(change <= _MOST_GAP_CHANGE, "All PS tasks return together", f"they moved {change} steps apart")


def check_records(before: Result, after: Result, faults: int) -> None:
    for task in ("worker:0", "worker:1"):
        more = _reported(after, task, "miscounted")[-1] - _reported(before, task, "miscounted")[-1]
        require(more <= _MOST_BATCHES * faults, "Every record once", f"{task} repeated or missed {more:g}")


def _reported(result: Result, task: str, name: str) -> list[float]:
    return [report[name] for report in result[task].reports if name in report]


def read_with_stock(directory: Path) -> int:
    """Reads every listed checkpoint whole, and returns the newest one's step. Nobody may be writing."""
    guarantee = "A committed checkpoint is whole, and stock TensorFlow reads it"
    state = tf.train.get_checkpoint_state(str(directory))
    require(state, guarantee, f"{directory} lists none")
    try:
        for prefix in (*state.all_model_checkpoint_paths, state.model_checkpoint_path):
            reader = tf.train.load_checkpoint(prefix)
            tensors = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    except (tf.errors.OpError, ValueError) as error:
        raise Violation(f"{guarantee}: {error}") from error
    return int(tensors["global_step"])


def check_graph(ours: Path, stock: Path) -> None:
    def ops(directory: Path) -> set[str]:
        return set(
            re.findall(r'^node {\n  name: "(.*)"', (directory / "graph.pbtxt").read_text(), re.MULTILINE)
        )

    added = ops(ours) - ops(stock)
    require(ops(ours) and not added, "The saved graph holds none of our ops", f"it has {sorted(added)[:10]}")


class Resources:
    """Holds each process to what it used when it was first seen training."""

    def __init__(self) -> None:
        self._first: dict[int, dict[str, float]] = {}
        self.growth = dict.fromkeys(_MOST_GROWTH, 0.0)

    def check(self, result: Result, temporary: Path) -> None:
        for task in result.tasks.values():
            process = psutil.Process(task.pid)
            amounts = (process.num_threads(), process.num_fds(), process.memory_info().rss / 2**20)
            now = dict(zip(_MOST_GROWTH, amounts))
            for what, first in self._first.setdefault(task.pid, now).items():
                growth = now[what] - first
                self.growth[what] = max(self.growth[what], growth)
                require(
                    growth <= _MOST_GROWTH[what],
                    "Resources stay bounded",
                    f"{task.name} has {growth:.0f} more {what}",
                )
        size = 0
        with contextlib.suppress(FileNotFoundError):  # The chief is writing and pruning.
            for path in temporary.rglob("*.data-*"):
                size += path.stat().st_size
        require(size <= _MOST_SCRATCH_BYTES, "The spool stays bounded", f"it holds {size} bytes")
