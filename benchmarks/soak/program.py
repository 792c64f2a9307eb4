"""What the soak's workers run."""

from __future__ import annotations

import os
from typing import Any

from resilient_tf.runtime.compat import tf
from resilient_tf.testing import Task

from ..job import Job
from ..training import Training
from . import store


def train(task: Task, job: Job, outage_file: str, bug_file: str) -> None:
    store.register(outage_file)
    # One counter on each PS. They move together, unless one PS goes back without the other.
    counters = []
    for index in range(task.cluster.num_tasks("ps")):
        with tf.device(f"/job:ps/task:{index}"):
            counters.append(tf.get_variable(f"counter_{index}", initializer=0, trainable=False))
    first, second = (tf.assign_add(counter, 1, use_locking=True) for counter in counters)
    with tf.device(f"/job:worker/task:{task.index}"):
        divisor = tf.placeholder(tf.float32, [])
        checked = tf.check_numerics(1 / divisor, "planted by the soak")
    training = Training(task, job)
    gaps: list[int] = []

    def step(sess: Any) -> bool:
        if not task.is_chief and os.path.exists(bug_file):
            sess.run(checked, {divisor: 0.0})
        one, other = sess.run((first, second))
        if gaps != [one - other]:
            gaps[:] = [one - other]
            task.report(gap=one - other)
        return training.step(sess)

    training.run(step)
