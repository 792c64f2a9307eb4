"""The job that the drill trains: a small network that learns to tell two spirals apart."""

from __future__ import annotations

import contextlib
import math
import os
import time
from typing import Any

import numpy as np

from ...runtime import compat
from ...runtime.compat import tf
from ...testing import Task

_BATCHES = 200_000
_BATCHES_PER_ITEM = 20
_QUIET_SECS = 0.5


def spiral_loss(batch: int = 64, width: int = 32) -> Any:
    labels = tf.random.uniform([batch], maxval=2, dtype=tf.int32)
    radius = tf.random.uniform([batch])
    angle = math.pi * (2 * radius + tf.cast(labels, tf.float32))
    points = tf.stack([radius * tf.cos(angle), radius * tf.sin(angle)], axis=1)
    hidden = tf.tanh(points @ tf.get_variable("hidden", [2, width]) + tf.get_variable("bias", [width]))
    logits = hidden @ tf.get_variable("output", [width, 2])
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))


def barrier(task: Task, name: str, after: Any) -> Any:
    """Ends when every worker has run `after`: each sends a token to all, and takes one from each."""
    workers = task.cluster.num_tasks("worker")
    with tf.device("/job:ps/task:0"):
        queues = [tf.FIFOQueue(-1, tf.bool, shapes=[()], shared_name=f"{name}_{n}") for n in range(workers)]
        with tf.control_dependencies([after]):
            sent = [queue.enqueue(True) for queue in queues]
        with tf.control_dependencies(sent):
            return queues[task.index].dequeue_many(workers).op


def own_devices(task: Task) -> Any:
    """Stock TensorFlow needs these filters, or no session starts while any worker is away."""
    return tf.ConfigProto(device_filters=["/job:ps", f"/job:worker/task:{task.index}"])


def wait_for_chief(task: Task) -> None:
    """Spares a stock worker the 30 s that it sleeps if it starts before the chief."""
    missing = tf.report_uninitialized_variables(tf.global_variables())
    with tf.Session(task.master, config=own_devices(task)) as sess:
        while sess.run(missing).size:
            time.sleep(0.05)


def train(task: Task, protected: bool, directory: str, stop_file: str, barriers: bool) -> list[int]:
    """Returns how many of its batches the servers have counted twice, and how many never."""
    scaffold = None
    with tf.device(task.device_setter):
        train_op = _minimise(spiral_loss())
        seen = tf.get_variable(
            "seen",
            [task.cluster.num_tasks("worker"), _BATCHES],
            tf.int32,
            tf.zeros_initializer(),
            trainable=False,
        )
        number = tf.data.make_one_shot_iterator(tf.data.Dataset.range(_BATCHES)).get_next()
        with tf.control_dependencies([train_op]):
            train_op = tf.scatter_nd_add(seen, [[task.index, number]], [1]).op
        own_row = seen[task.index]
        if barriers:
            train_op = barrier(task, "step", train_op)
            scaffold = tf.train.Scaffold(
                local_init_op=barrier(task, "start", tf.local_variables_initializer())
            )
    with _open(task, protected, directory, scaffold) as sess:
        while not sess.should_stop() and not os.path.exists(stop_file):
            sess.run(train_op)
        counts = np.trim_zeros(compat.unwrap(sess).run(own_row), "b")
    return _twice_and_never(counts)


def train_one_epoch(task: Task, protected: bool, directory: str, batches: int) -> list[int] | None:
    """Stock's workers each have a shard, and ours share a queue. The chief returns the counts of all."""
    items = math.ceil(batches / _BATCHES_PER_ITEM)

    def read(item: Any) -> Any:
        return tf.data.Dataset.range(item * _BATCHES_PER_ITEM, (item + 1) * _BATCHES_PER_ITEM)

    with tf.device(task.device_setter):
        if protected:
            from ...data import elastic_dataset

            dataset = elastic_dataset(range(items), read).batch(1)
        else:
            own_items = tf.data.Dataset.range(items).shard(task.cluster.num_tasks("worker"), task.index)
            dataset = own_items.flat_map(read).batch(1)
        seen = tf.Variable(tf.zeros([items * _BATCHES_PER_ITEM], tf.int32), trainable=False, name="seen")
        number = tf.data.make_one_shot_iterator(dataset).get_next()
        with tf.control_dependencies([number]):
            loss = spiral_loss()
        with tf.control_dependencies([_minimise(loss)]):
            train_op = tf.scatter_add(seen, number, [1], use_locking=True).op
    with _open(task, protected, directory, None) as sess:
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                sess.run(train_op)
        counts, is_moving = compat.unwrap(sess).run(seen), task.is_chief and not protected
        # On stock, the other shards may still be under way.
        while is_moving:
            time.sleep(_QUIET_SECS)
            earlier, counts = counts, compat.unwrap(sess).run(seen)
            is_moving = earlier.sum() != counts.sum()
    return _twice_and_never(counts) if task.is_chief else None


def _minimise(loss: Any) -> Any:
    return tf.train.MomentumOptimizer(0.05, 0.9).minimize(loss, tf.train.get_or_create_global_step())


def _open(task: Task, protected: bool, directory: str, scaffold: Any) -> Any:
    if protected:
        from ...frontends.monitored import ResilientMonitoredSession as open_session
    else:
        open_session = tf.train.MonitoredTrainingSession  # type: ignore[misc]
        if not task.is_chief:
            wait_for_chief(task)
    return open_session(task.master, task.is_chief, directory, scaffold, config=own_devices(task))


def _twice_and_never(counts: Any) -> list[int]:
    return [int(np.maximum(counts - 1, 0).sum()), int((counts == 0).sum())]
