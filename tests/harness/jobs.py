"""Small jobs on stock TensorFlow, so that the harness is tested apart from the library."""

import os
import tempfile
import time

from resilient_tf.runtime.compat import tf


def own_devices_only(task):
    return tf.ConfigProto(device_filters=["/job:ps", f"/job:{task.job}/task:{task.index}"])


def train(task, steps, directory=None, resource=False, save_steps=None):
    with tf.device(task.device_setter):
        step = tf.train.get_or_create_global_step() if resource else _ref_global_step()
        weight = tf.get_variable("weight", initializer=5.0, use_resource=resource)
        train_op = tf.train.GradientDescentOptimizer(0.01).minimize(weight**2, step)
    creator = tf.train.ChiefSessionCreator(
        master=task.master, config=own_devices_only(task), checkpoint_dir=directory
    )
    hooks = [tf.train.StopAtStepHook(last_step=steps)]
    if directory and task.is_chief:
        hooks.append(
            tf.train.CheckpointSaverHook(
                directory, save_steps=save_steps or steps, scaffold=creator._scaffold
            )
        )
    if not task.is_chief:
        _wait_for_chief(task)
        creator = tf.train.WorkerSessionCreator(master=task.master, config=own_devices_only(task))
    with tf.train.MonitoredSession(creator, hooks) as sess:
        task.report(first=sess.run_step_fn(lambda step_context: step_context.session.run(step)))
        print("training")
        count = 0
        while not sess.should_stop():
            sess.run(train_op)
            count += 1
    return {"count": count}


def _ref_global_step():
    collections = [tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.GLOBAL_STEP]
    return tf.Variable(0, dtype=tf.int64, name="global_step", use_resource=False, collections=collections)


def _wait_for_chief(task):
    """Spares the test stock's 30 s poll."""
    missing = tf.report_uninitialized_variables()
    with tf.Session(task.master, config=own_devices_only(task)) as sess:
        while sess.run(missing).size:
            time.sleep(0.02)


def describe(task):
    marks = [os.path.join(place, "mark") for place in (".", task.disk, tempfile.gettempdir())]
    found = [os.path.exists(mark) for mark in marks]
    for mark in marks:
        open(mark, "w").close()
    devices = tf.Session(task.master, config=own_devices_only(task)).list_devices()
    return {
        "found": found,
        "is_chief": task.is_chief,
        "colour": os.environ.get("COLOUR"),
        "incarnations": {device.name: device.incarnation for device in devices},
    }
