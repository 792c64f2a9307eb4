"""A job whose workers share files through the queue. A server counts each record's id."""

import os
import time

import numpy as np

import resilient_tf as rtf
from resilient_tf.runtime.compat import tf

BATCH, FILES, PER_FILE, SHUFFLE = 5, 40, 50, 60
RECORDS = FILES * PER_FILE


def write_files(folder):
    for number, ids in enumerate(np.split(np.arange(RECORDS), FILES)):
        np.savetxt(folder / f"in-{number:02}.txt", ids, fmt="%06d")


def _reshuffled(name):
    return tf.data.TextLineDataset(name).shuffle(10)


def make_dataset(pattern, kind, epochs):
    read = _reshuffled if kind == "not repeatable" else tf.data.TextLineDataset
    if kind == "ranges":
        pattern, read = rtf.data.file_ranges(pattern, 200), rtf.data.read_lines
    lines = rtf.data.elastic_dataset(pattern, read, epochs, seed=1).shuffle(SHUFFLE)
    ids = lines.map(lambda text: tf.strings.to_number(text, tf.int64), num_parallel_calls=2)
    return (ids.padded_batch(BATCH, []) if kind == "padded" else ids.batch(BATCH)).prefetch(2)


def train(
    task, kind="plain", wrapper="monitored", pause=0.02, epochs=1, rounds=1, patterns=None, chief_waits=False
):
    shared = os.path.dirname(os.environ["STOP_FILE"])
    pattern = (patterns or {}).get(task.index, "in-*.txt")
    with tf.device(task.device_setter):
        step = tf.train.get_or_create_global_step()
        seen = tf.get_variable("seen", [RECORDS], initializer=tf.zeros_initializer())
        dataset = make_dataset(f"{shared}/{pattern}", kind, epochs)
        iterator = (
            tf.data.make_one_shot_iterator(dataset)
            if wrapper == "monitored" and rounds == 1
            else tf.data.make_initializable_iterator(dataset)
        )
        batch = iterator.get_next()
        ids = tf.placeholder(tf.int64, [None]) if kind == "fed" else batch
        with tf.control_dependencies([tf.scatter_add(seen, ids, tf.ones_like(ids, tf.float32), True)]):
            train_op = step.assign_add(1)

    def loop(run):
        while chief_waits and task.is_chief and not os.path.exists(os.environ["STOP_FILE"]):
            time.sleep(0.01)
        for _ in range(rounds):
            if rounds > 1 or wrapper != "monitored":
                run(iterator.initializer)
            try:
                while True:
                    run(train_op, {ids: run(batch)} if kind == "fed" else None)
                    time.sleep(pause)
            except tf.errors.OutOfRangeError:
                pass

    if wrapper == "monitored":
        with rtf.ResilientMonitoredSession(
            task.master, task.is_chief, f"{shared}/run", save_checkpoint_secs=1
        ) as sess:
            loop(sess.run)
    else:
        supervisor = rtf.Supervisor(is_chief=task.is_chief, logdir=f"{shared}/run")
        with supervisor.managed_session(task.master) as sess:
            loop(sess.run)
            if task.is_chief:
                supervisor.saver.save(sess, supervisor.save_path, step)


def hide_the_last_worker_from_the_servers():
    create = tf.train.Server.__init__

    def create_with_less(server, cluster, job_name, task_index):
        jobs = cluster.as_dict()
        if job_name == "ps":
            jobs["worker"].pop()
        create(server, jobs, job_name, task_index)

    tf.train.Server.__init__ = create_with_less


def start(cluster, only=None, **settings):
    if not list(cluster.shared.glob("in-*")):
        write_files(cluster.shared)
    cluster.start(train, kwargs=settings, only=only)


def tally(cluster, epochs=1):
    """The records that the last checkpoint has seen too often, and too seldom."""
    excess = tf.train.load_variable(str(cluster.shared / "run"), "seen") - epochs
    return int(np.maximum(excess, 0).sum()), int(np.maximum(-excess, 0).sum())
