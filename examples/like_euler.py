"""MonitoredTrainingSession, partitioned embeddings, a relative directory, and a hook that counts workers."""

import time

import tensorflow.compat.v1 as tf
from flags import start_task


class WaitForAllHook(tf.train.SessionRunHook):
    """Keeps each worker until all have finished, by a counter on a parameter server."""

    def __init__(self, workers, collection):
        self._workers = workers
        self._finished = tf.Variable(0, trainable=False, name="finished_workers", collections=[collection])
        self._finish = self._finished.assign_add(1, use_locking=True)

    def end(self, session):
        print(f"finished as number {session.run(self._finish)}", flush=True)
        while session.run(self._finished) < self._workers:
            time.sleep(0.05)


flags = start_task(model_dir="ckpt", counter="local")
with tf.device(flags.setter):
    step = tf.train.get_or_create_global_step()
    table = tf.get_variable("embeddings", [100, 8], partitioner=tf.fixed_size_partitioner(4))
    nodes = tf.random.uniform([32], maxval=100, dtype=tf.int64)
    ours, neighbours = (tf.nn.embedding_lookup(table, ids) for ids in (nodes, (nodes + 1) % 100))
    loss = tf.reduce_mean(tf.nn.softplus(-tf.reduce_sum(ours * neighbours, 1)))
    train_op = tf.train.AdagradOptimizer(0.5).minimize(loss, step)
    collection = tf.GraphKeys.LOCAL_VARIABLES if flags.counter == "local" else tf.GraphKeys.GLOBAL_VARIABLES

    with tf.train.MonitoredTrainingSession(
        master=flags.server.target,
        is_chief=flags.is_chief,
        checkpoint_dir=flags.model_dir,
        hooks=[WaitForAllHook(flags.workers, collection)],
    ) as sess:
        # Like Euler's, the workers finish at different times.
        while sess.run([train_op, step])[1] < flags.steps // (1 + flags.task_index):
            pass
