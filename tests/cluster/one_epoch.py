"""A one-epoch job that counts each record's id on a server, with every kind of input."""

import os
import time

import numpy as np

import resilient_tf as rtf
from resilient_tf.runtime.compat import tf

BATCH, FILES, BATCHES = 5, 4, 240
SHARD = BATCH * BATCHES
"""The records of one worker."""


def write_files(folder, workers, offset=0):
    for worker in range(workers):
        ids = np.arange(worker * SHARD, (worker + 1) * SHARD)
        for number, part in enumerate(np.split(np.roll(ids, offset), FILES)):
            np.savetxt(folder / f"in-{worker}-{number}.txt", part, fmt="%06d")


def _number(text):
    return tf.strings.to_number(text, tf.int64)


def _shuffled(pattern, epochs=1):
    files = tf.data.Dataset.list_files(pattern)
    lines = files.interleave(tf.data.TextLineDataset, 2, num_parallel_calls=2).shuffle(50).repeat(epochs)
    return lines.map(_number, num_parallel_calls=2).batch(BATCH).prefetch(2)


class _Initialise(tf.train.SessionRunHook):
    def __init__(self, op):
        self._op = op

    def after_create_session(self, session, coord):
        session.run(self._op)


class _FeedHandle(tf.train.SessionRunHook):
    def __init__(self, placeholder, iterator):
        self._placeholder, self._handle = placeholder, iterator.string_handle()

    def after_create_session(self, session, coord):
        self._value = session.run(self._handle)

    def before_run(self, context):
        return tf.train.SessionRunArgs([], {self._placeholder: self._value})


def make_input(kind, pattern, first):
    """Returns a batch of ids, and the hooks that it needs."""
    one_shot = tf.data.make_one_shot_iterator
    if kind == "one-shot":
        return one_shot(_shuffled(pattern)).get_next(), []
    if kind == "two epochs":
        return one_shot(_shuffled(pattern, 2)).get_next(), []
    if kind == "initialisable":
        iterator = tf.data.make_initializable_iterator(_shuffled(pattern))
        return iterator.get_next(), [_Initialise(iterator.initializer)]
    if kind == "by handle":
        handle = tf.placeholder(tf.string, [])
        batch = tf.data.Iterator.from_string_handle(handle, tf.int64, [None]).get_next()
        return batch, [_FeedHandle(handle, one_shot(_shuffled(pattern)))]
    if kind == "not serialisable":
        return one_shot(_shuffled(pattern).cache()).get_next(), []
    if kind == "saved by the script":
        iterator = one_shot(_shuffled(pattern))
        saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
        tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, saveable)
        return iterator.get_next(), []
    if kind == "generator":
        dataset = tf.data.Dataset.from_generator(lambda: range(first, first + SHARD), tf.int64, [])
        return one_shot(dataset.batch(BATCH)).get_next(), []
    if kind == "cursor":
        cursors = [
            tf.get_variable(f"cursor{each}", initializer=np.int64(0), trainable=False) for each in (0, 1)
        ]
        cursor = cursors[first // SHARD]
        dataset = tf.data.Dataset.range(first, first + SHARD).skip(tf.identity(cursor)).batch(BATCH)
        iterator = tf.data.make_initializable_iterator(dataset)
        batch = iterator.get_next()
        with tf.control_dependencies([cursor.assign_add(tf.size(batch, out_type=tf.int64))]):
            return tf.identity(batch), [_Initialise(iterator.initializer)]
    assert kind == "queue runners"
    files = tf.train.string_input_producer(sorted(tf.io.gfile.glob(pattern)), num_epochs=1)
    return _number(tf.train.batch([tf.TextLineReader().read(files)[1]], BATCH, capacity=2 * BATCH)), []


def train(task, kind, wrapper="monitored", pauses=(0.01, 0.01), options=None, most_steps=None):
    shared, first = os.path.dirname(os.environ["STOP_FILE"]), task.index * SHARD
    with tf.device(task.device_setter):
        step = tf.train.get_or_create_global_step()
        seen = tf.get_variable(
            "seen", [task.cluster.num_tasks("worker") * SHARD], initializer=tf.zeros_initializer()
        )
        if kind == "feeds":
            ids, hooks = tf.placeholder(tf.int64, [None]), []
        else:
            ids, hooks = make_input(kind, f"{shared}/in-{task.index}-*.txt", first)
        with tf.control_dependencies([tf.scatter_add(seen, ids, tf.ones_like(ids, tf.float32), True)]):
            train_op = step.assign_add(1)
    resilience, steps = rtf.Options(**(options or {})), 0

    def loop(sess, should_stop):
        nonlocal steps
        while not should_stop() and steps != most_steps:
            feeds = None
            if kind == "feeds":
                position = rtf.input_position(sess)
                if position == BATCHES:
                    return
                feeds = {ids: first + position * BATCH + np.arange(BATCH)}
            sess.run(train_op, feeds)
            steps += 1
            time.sleep(pauses[task.index])

    if wrapper == "monitored":
        with rtf.ResilientMonitoredSession(
            task.master,
            task.is_chief,
            f"{shared}/run",
            hooks=hooks,
            save_checkpoint_secs=1,
            resilience=resilience,
        ) as sess:
            loop(sess, sess.should_stop)
    else:
        supervisor = rtf.Supervisor(is_chief=task.is_chief, logdir=f"{shared}/run", resilience=resilience)
        with supervisor.managed_session(task.master) as sess:
            loop(sess, supervisor.should_stop)
    return steps


def start(cluster, *arguments, **keywords):
    workers = sum(name.startswith("worker") for name in cluster.tasks)
    if not list(cluster.shared.glob("in-*")):
        write_files(cluster.shared, workers)
    cluster.start(train, arguments, keywords)


def wait_for_batches(cluster, count, tasks=("worker:0", "worker:1")):
    """Until each of the tasks has made that many more steps."""

    def made(task):
        return sum(step.task == task for step in cluster.result().steps)

    before = {task: made(task) for task in tasks}
    cluster.wait_until(lambda: all(made(task) >= before[task] + count for task in tasks))


def tally(cluster, epochs=1):
    """For each worker, the batches that the last checkpoint has seen too often, and too seldom."""
    excess = tf.train.load_variable(str(cluster.shared / "run"), "seen").reshape(-1, SHARD) - epochs
    return [(np.maximum(row, 0).sum() / BATCH, np.maximum(-row, 0).sum() / BATCH) for row in excess]
