"""What the soak's workers run."""

from __future__ import annotations

import os
from typing import Any

from resilient_tf.runtime.compat import tf
from resilient_tf.testing import Task

from ..job import Job
from ..training import Training
from . import store

_RECORDS = 30_000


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
        number = tf.data.make_one_shot_iterator(tf.data.Dataset.range(_RECORDS)).get_next()
    with tf.device("/job:ps/task:1"):
        seen = [tf.get_variable(f"seen_{each}", initializer=tf.zeros([_RECORDS])) for each in range(2)][
            task.index
        ]
        counts = tf.scatter_add(seen, number, 1.0)[: number + 1]
        miscounted = tf.reduce_sum(tf.abs(counts - 1))
    training = Training(task, job)
    gaps: list[int] = []
    readings: list[int] = []
    told: list[float] = []

    def step(sess: Any) -> bool:
        if not task.is_chief and os.path.exists(bug_file):
            sess.run(checked, {divisor: 0.0})
        one, other = sess.run((first, second))
        # A run that a stall splits reads the two at different times. A real gap is there in the next run too.
        if readings == [one - other] != gaps:
            gaps[:] = readings
            task.report(gap=one - other)
        readings[:] = [one - other]
        off_by = [float(sess.run(miscounted))]
        if told != off_by:
            told[:] = off_by
            task.report(miscounted=told[0])
        return training.step(sess)

    training.run(step)
