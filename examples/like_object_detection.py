"""slim.learning.train, an input queue, a warm start from another name, and a check for NaN."""

import os

import tensorflow.compat.v1 as tf
from flags import line_fitting_loss, start_task

try:
    import tf_slim as slim
except ImportError:
    from tensorflow.contrib import slim

flags = start_task(train_dir="training", fine_tune_checkpoint="")
if flags.is_chief:
    tf.gfile.MakeDirs(flags.train_dir)
    tf.gfile.Copy(__file__, os.path.join(flags.train_dir, "pipeline.config"), overwrite=True)

with tf.device(flags.setter):
    # The input reads a variable, so the queue runner depends on a parameter server too.
    scale = tf.get_variable("input_scale", initializer=1.0, trainable=False)
    batch = tf.train.batch([tf.random.normal([1, 4]) * scale], 4, capacity=16, enqueue_many=True)
    loss = tf.check_numerics(line_fitting_loss(batch), "The loss is inf or NaN.")
    update = tf.train.GradientDescentOptimizer(0.05).minimize(loss, tf.train.get_or_create_global_step())
    with tf.control_dependencies([update]):
        train_op = tf.identity(loss)

    init_fn = None
    if flags.fine_tune_checkpoint:
        (weights,) = tf.trainable_variables()
        init_fn = slim.assign_from_checkpoint_fn(flags.fine_tune_checkpoint, {"backbone": weights})

last_loss = slim.learning.train(
    train_op,
    logdir=flags.train_dir,
    master=flags.server.target,
    is_chief=flags.is_chief,
    number_of_steps=flags.steps,
    init_fn=init_fn,
    saver=tf.train.Saver(sharded=True),
)
print(f"last loss {last_loss}")
