"""What the figures were taken on."""

from __future__ import annotations

import os
import platform

import psutil

import resilient_tf
from resilient_tf.testing import Cluster, Task


def quiet_tensorflow() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def _version(task: Task) -> str:
    import tensorflow

    return tensorflow.__version__


def tensorflow_version() -> str:
    """Asks a task, which also gets TensorFlow's import out of the way of the first case."""
    with Cluster(ps=0) as cluster:
        return cluster.run(_version).values["worker:0"]


def describe(tensorflow: str) -> str:
    return (
        f"resilient_tf {resilient_tf.__version__}, TensorFlow {tensorflow}, "
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, "
        f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"load {os.getloadavg()[0]:.1f} at the start."
    )
