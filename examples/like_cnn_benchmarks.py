"""Supervisor with no saver, a barrier at the end of local_init_op, and another in each step."""

import tensorflow.compat.v1 as tf
from flags import line_fitting_loss, start_task

flags = start_task()


def barrier(name, after):
    """Each worker puts a token in every other worker's queue, and waits for theirs in its own."""
    with tf.device("/job:ps/task:0"):
        queues = [
            tf.FIFOQueue(flags.workers, [tf.bool], [[]], shared_name=f"{name}_{i}")
            for i in range(flags.workers)
        ]
        own = queues.pop(flags.task_index)
        with tf.control_dependencies(after):
            signals = [queue.enqueue(True) for queue in queues]
        return tf.group(signals, own.dequeue_many(len(queues)))


with tf.device(flags.setter):
    step = tf.train.get_or_create_global_step()
    update = tf.train.GradientDescentOptimizer(0.05).minimize(line_fitting_loss(), step)
train_op = barrier("step_end", [update])
local_init = [tf.local_variables_initializer(), tf.tables_initializer()]

supervisor = tf.train.Supervisor(
    is_chief=flags.is_chief,
    logdir=None,
    saver=None,
    ready_for_local_init_op=tf.report_uninitialized_variables(tf.global_variables()),
    local_init_op=[*local_init, barrier("init_end", local_init)],
)
with supervisor.managed_session(flags.server.target) as sess:
    while sess.run([train_op, step])[1] < flags.steps and not supervisor.should_stop():
        pass
    supervisor.stop()
supervisor.stop()
