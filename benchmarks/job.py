"""What a benchmark asks its tasks to train. Importing this does not import TensorFlow."""

from __future__ import annotations

import dataclasses
import importlib
from typing import Any

from resilient_tf.testing import Task

OURS, STOCK, TUNED = "ours", "stock", "tuned"


@dataclasses.dataclass(frozen=True)
class Job:
    model: str = "small"
    mib: float = 1
    variables: int = 16
    ballast_mib: int = 0
    data: Any = None
    from_dataset: bool = False
    """Whether the model draws its batches from tf.data, whose position is kept, and not from random ops."""
    wrapper: str = "monitored"
    """`monitored`, `supervisor`, `slim`, or one of the two that need `installed`: `creator` and `plain`."""
    coupling: str = "none"
    """`none`, `barrier` or `sync`."""
    pace_secs: float = 0.01
    """A sleep in each step, which stands for an accelerator and leaves the cores to the cluster."""
    least_step_secs: float = 0
    """Each step is padded to this length, so that the rate does not follow the machine's drifting speed."""
    last_step: int | None = None
    save_secs: float | None = 600
    tuned_save_secs: float = 5
    waits_for_chief: bool = True
    """Spares default stock its 30 s sleep at the first start, which only one case is about."""
    installed: bool = False
    """Whether our tasks call `install()` first, as they do under `resilient-tf run`."""
    side: str = OURS
    directory: str = ""
    stop_file: str = ""


def call(task: Task, name: str, *args: Any) -> Any:
    """Calls `module:function` of this package in a task."""
    module, function = name.split(":")
    return getattr(importlib.import_module(f".{module}", __package__), function)(task, *args)
