"""A plain tf.Session: the script initialises, restores and saves by itself, and the workers poll."""

import time

import tensorflow.compat.v1 as tf
from flags import line_fitting_loss, start_task

flags = start_task(train_dir="plain_train")
with tf.device(flags.setter):
    step = tf.train.get_or_create_global_step()
    train_op = tf.train.AdamOptimizer(0.05).minimize(line_fitting_loss(), step)

with tf.Session(flags.server.target) as sess:
    saver = tf.train.Saver(sharded=True)
    if flags.is_chief:
        sess.run(tf.global_variables_initializer())
        newest = tf.train.latest_checkpoint(flags.train_dir)
        if newest:
            saver.restore(sess, newest)
    missing = tf.report_uninitialized_variables()
    while sess.run(missing).size:
        time.sleep(0.1)

    reached = saved_at = sess.run(step)
    while reached < flags.steps:
        sess.run(train_op)
        reached = sess.run(step)
        if flags.is_chief and reached >= saved_at + 100:
            saver.save(sess, f"{flags.train_dir}/model.ckpt", step)
            saved_at = reached
    if flags.is_chief:
        saver.save(sess, f"{flags.train_dir}/model.ckpt", step)
