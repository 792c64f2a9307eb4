"""Supervisor, SyncReplicasOptimizer, moving averages, a loop of its own, and a directory in /tmp."""

import os
import tempfile

import tensorflow.compat.v1 as tf
from flags import line_fitting_loss, start_task

flags = start_task(train_dir=os.path.join(tempfile.gettempdir(), "imagenet_train"))
if flags.is_chief:
    tf.gfile.MakeDirs(flags.train_dir)

with tf.device(flags.setter):
    step = tf.train.get_or_create_global_step()
    loss = line_fitting_loss()
    optimizer = tf.train.SyncReplicasOptimizer(
        tf.train.RMSPropOptimizer(0.02),
        replicas_to_aggregate=flags.workers,
        variable_averages=tf.train.ExponentialMovingAverage(0.9, step),
        variables_to_average=tf.trainable_variables(),
    )
    train_op = optimizer.minimize(loss, step)
    if flags.is_chief:
        # A global variable that only the chief's graph has, on the chief's own device.
        with tf.device(flags.device):
            smooth_loss = tf.get_variable("smooth_loss", initializer=0.0, trainable=False)
            train_op = tf.group(train_op, smooth_loss.assign(0.9 * smooth_loss + 0.1 * loss))
    init_tokens = optimizer.get_init_tokens_op()
    saver = tf.train.Saver()
    supervisor = tf.train.Supervisor(
        is_chief=flags.is_chief, logdir=flags.train_dir, summary_op=None, global_step=step, saver=saver
    )

sess = supervisor.prepare_or_wait_for_session(flags.server.target)
supervisor.start_queue_runners(sess)
if flags.is_chief:
    supervisor.start_queue_runners(sess, [optimizer.get_chief_queue_runner()])
    sess.run(init_tokens)

while not supervisor.should_stop():
    _, loss_value, step_value = sess.run([train_op, loss, step])
    if step_value >= flags.steps:
        print(f"step {step_value}, loss {loss_value:.4f}")
        break

supervisor.stop()
if flags.is_chief:
    saver.save(sess, os.path.join(flags.train_dir, "model.ckpt"), global_step=step)
