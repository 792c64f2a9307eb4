"""The tasks of the elastic cases: one epoch over TFRecord files, with each record counted on a server."""

from __future__ import annotations

import contextlib
import glob
import os
import time
import tracemalloc
from typing import Any

import numpy as np

import resilient_tf as rtf
from resilient_tf.cli.drill.job import own_devices, wait_for_chief
from resilient_tf.inputs.elastic.items import Items
from resilient_tf.runtime.compat import tf
from resilient_tf.testing import Task

from .cases.elastic import BATCH, Epoch

_FIELDS, _ROWS = 20, 100_000
_FEATURES = {"id": tf.io.FixedLenFeature([], tf.int64), "fields": tf.io.FixedLenFeature([_FIELDS], tf.int64)}


def _write_files(epoch: Epoch) -> None:
    chance = np.random.RandomState(0)
    for number in range(epoch.files):
        with tf.io.TFRecordWriter(f"{epoch.folder}/in-{number:05}") as writer:
            for index in range(number * epoch.per_file, (number + 1) * epoch.per_file):
                example = tf.train.Example()
                example.features.feature["id"].int64_list.value.append(index)
                example.features.feature["fields"].int64_list.value.extend(
                    chance.randint(_ROWS, size=_FIELDS)
                )
                writer.write(example.SerializeToString())


def _meet(task: Task, epoch: Epoch, name: str) -> None:
    with open(f"{epoch.folder}/{name}-{task.index}", "w"):
        pass
    while len(glob.glob(f"{epoch.folder}/{name}-*")) < epoch.workers and not os.path.exists(
        f"{epoch.folder}/go"
    ):
        time.sleep(0.005)


def _batches(task: Task, epoch: Epoch) -> Any:
    files = [f"{epoch.folder}/in-{number:05}" for number in range(epoch.files)]
    if epoch.is_elastic:
        records = rtf.data.elastic_dataset(files, tf.data.TFRecordDataset, epoch.epochs)
    else:
        records = tf.data.TFRecordDataset(files[task.index :: epoch.workers]).repeat(epoch.epochs)
    batches = (
        records.shuffle(epoch.shuffle).batch(BATCH).map(lambda text: tf.io.parse_example(text, _FEATURES))
    )
    return tf.data.make_one_shot_iterator(batches.prefetch(2)).get_next()


def train(task: Task, epoch: Epoch) -> None:
    if task.is_chief and not os.path.exists(f"{epoch.folder}/written-0"):
        _write_files(epoch)
    _meet(task, epoch, "written")
    with tf.device(task.device_setter):
        batch, step = _batches(task, epoch), tf.train.get_or_create_global_step()
        seen = tf.Variable(tf.zeros([epoch.records], tf.int32), trainable=False, name="seen")
        hidden = tf.nn.embedding_lookup(tf.get_variable("table", [_ROWS, 16]), batch["fields"])
        hidden = tf.tanh(
            tf.reshape(hidden, [-1, _FIELDS * 16]) @ tf.get_variable("hidden", [_FIELDS * 16, 64])
        )
        loss = tf.reduce_mean(tf.square(hidden - 0.5))
        with tf.control_dependencies([tf.train.AdagradOptimizer(0.01).minimize(loss, step)]):
            train_op = tf.scatter_add(seen, batch["id"], tf.ones_like(batch["id"], tf.int32), True).op
    if not (epoch.is_protected or task.is_chief):
        wait_for_chief(task)
    open_session = rtf.ResilientMonitoredSession if epoch.is_protected else tf.train.MonitoredTrainingSession
    step_secs = epoch.step_secs * (epoch.slowdown if task.index == epoch.workers - 1 else 1)
    with open_session(task.master, task.is_chief, f"{epoch.folder}/run", config=own_devices(task)) as sess:
        sess.run(train_op)
        _meet(task, epoch, "ready")
        ends, due = [time.time()], time.monotonic()
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                sess.run(train_op)
                due = max(due + step_secs, time.monotonic())
                time.sleep(max(due - time.monotonic(), 0))
                ends.append(time.time())
        task.report(ends)


def tally(task: Task, epoch: Epoch) -> tuple[int, int]:
    excess = tf.train.load_variable(f"{epoch.folder}/run", "seen") - epoch.epochs
    return int(np.maximum(excess, 0).sum()), int(np.maximum(-excess, 0).sum())


def lease(task: Task, folder: str, count: int, leases: int) -> dict[str, float]:
    """Trains on items of one record, so that each step takes a lease."""
    names = [f"/data/day={number // 1000}/part-{number:06}.tfrecord" for number in range(count)]
    tracemalloc.start()
    held = Items(names, 1, 0)
    memory, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del held
    with tf.device(task.device_setter):
        dataset = rtf.data.elastic_dataset(names, tf.data.Dataset.from_tensors, seed=0).batch(1)
        with tf.control_dependencies([tf.data.make_one_shot_iterator(dataset).get_next()]):
            train_op = tf.train.get_or_create_global_step().assign_add(1)
    with rtf.ResilientMonitoredSession(
        task.master, True, f"{folder}/run", save_checkpoint_steps=leases
    ) as sess:
        sess.run(train_op)
        began = time.monotonic()
        for _ in range(leases):
            sess.run(train_op)
        seconds = time.monotonic() - began
        # A finished run keeps no positions, so they are measured while it is open.
        positions = f"{folder}/run/.resilient_tf.model.ckpt-{leases}.positions"
        while not os.path.exists(positions):
            time.sleep(0.05)
        return {"seconds": seconds / leases, "memory": memory, "stored": os.path.getsize(positions)}
