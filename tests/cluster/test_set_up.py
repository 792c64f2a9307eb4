"""What lives on a surviving task is kept, and what was lost is set up again."""

import os
import time

import pytest
from tensorflow.core.protobuf import config_pb2

import resilient_tf as rtf
from resilient_tf.checkpoint import restore
from resilient_tf.runtime.compat import tf

from .programs import FOREVER, all_step, build, finish, spooled, struck_by, wait_for_snapshot, wait_for_strike

slow = pytest.mark.slow
LOCAL = [tf.GraphKeys.LOCAL_VARIABLES]


class OnOpen(tf.train.SessionRunHook):
    def __init__(self, work):
        self._work = work

    def after_create_session(self, session, coord):
        self._work(session)


def pretrained(cluster, **values):
    with tf.Graph().as_default(), tf.Session() as sess:
        sess.run([tf.get_variable(name, initializer=value).initializer for name, value in values.items()])
        return tf.train.Saver().save(sess, str(cluster.shared / "pretrained"))


def _frozen_network(task, prefix):
    train_op = build(task)["train_op"]
    with tf.device(f"/job:worker/task:{task.index}"):
        frozen = tf.get_variable("frozen", initializer=0.0, trainable=False, collections=LOCAL)
        own_steps = tf.get_variable("own_steps", initializer=0, trainable=False, collections=LOCAL)
        saver, count = tf.train.Saver([frozen]), own_steps.assign_add(1)
    hooks, seen, made = [OnOpen(lambda session: saver.restore(session, prefix))], set(), 0
    with rtf.ResilientMonitoredSession(task.master, task.is_chief, hooks=hooks) as sess:
        while not os.path.exists(os.environ["STOP_FILE"]):
            seen.add(float(sess.run([train_op, frozen])[1]))
            sess.run(count)
            made += 1
        return sorted(seen), bool(sess.run(own_steps) >= made)


@pytest.mark.parametrize("lost", ["ps:0", pytest.param("worker:0", marks=slow), "worker:1"])
def test_a_workers_own_variables_are_kept_or_filled_again(cluster, lost):
    cluster.start(_frozen_network, (pretrained(cluster, frozen=7.0),))
    all_step(cluster)
    cluster.restart(lost)
    if lost == "ps:0":
        cluster.wait_for_log("worker:1", "recovered in")
    all_step(cluster)
    result = finish(cluster)
    assert [result[task].value for task in ("worker:0", "worker:1")] == [[[7.0], True]] * 2


def _warm_start_and_lose_a_server(task, how, prefix):
    train_op = build(task)["train_op"]
    with tf.device("/job:ps/task:1"):
        warm = tf.get_variable("warm", initializer=0.0, trainable=False)
    fed, saver = tf.placeholder(tf.float32, []), tf.train.Saver([warm])
    load = warm.assign(fed)

    def start(session):
        saver.restore(session, prefix) if "restore" in how else session.run(load, {fed: 7.0})

    hooks = [OnOpen(start)] if "hook" in how else []
    with rtf.ResilientMonitoredSession(task.master, checkpoint_dir="run", hooks=hooks) as sess:
        if not hooks:
            start(sess)
        sess.run(train_op)
        wait_for_strike(task)
        sess.run(train_op)
        return sess.run(warm)


@pytest.mark.parametrize("how", ["a hook's assignment", "a hook's restore", "an assignment", "a restore"])
def test_a_warm_start_outlives_a_server_that_is_lost_at_once(make_cluster, how):
    cluster = make_cluster(workers=1)
    cluster.start(_warm_start_and_lose_a_server, (how, pretrained(cluster, warm=7.0)))
    chief = struck_by(cluster, lambda: cluster.restart("ps:1")).wait()["worker:0"]
    assert "went back to" in chief.log
    assert chief.value == 7.0


def _restore_by_hand(task, prefix):
    """The first process stops for good between the two servers of its restore."""
    train_op, halves = build(task)["train_op"], []
    for index in range(2):
        with tf.device(f"/job:ps/task:{index}"):
            halves.append(tf.get_variable(f"half{index}", initializer=0.0))
    saver, restore_task = tf.train.Saver(halves), restore._restore_task

    def stop_half_way(connection, slicer, parts, *rest):
        if "/task:1" in parts[0].op.device:
            time.sleep(FOREVER)
        restore_task(connection, slicer, parts, *rest)
        task.report("half")

    with rtf.ResilientMonitoredSession(task.master, checkpoint_dir="run") as sess:
        found = sess.run(halves)
        sess.run(train_op)
        if not task.attempt:
            restore._restore_task = stop_half_way
        saver.restore(sess, prefix)
        return found, sess.run(halves)


def test_half_a_restore_is_never_adopted(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_restore_by_hand, (pretrained(cluster, half0=7.0, half1=7.0),))
    cluster.wait_until(lambda: cluster.result()["worker:0"].reports)
    cluster.restart("worker:0")
    chief = cluster.wait()["worker:0"]
    assert "Adopted" not in chief.log
    assert chief.value == [[0.0, 0.0], [7.0, 7.0]]


def _unusual_trainer(task, update):
    """It saves by hand if at all, and has no optimizer op."""
    with tf.device(task.device_setter):
        step, weight = tf.train.get_or_create_global_step(), tf.get_variable("weight", initializer=0.0)
        fed = tf.placeholder(tf.float32, [])
        new_weight = fed if update == "in Python" else weight + 1
        train_op = tf.group(step.assign(step + 1), weight.assign(new_weight))
    supervisor = rtf.Supervisor(logdir="run", save_model_secs=0)
    with supervisor.managed_session(task.master) as sess:
        task.report(sess.run(weight))
        call = sess._make_callable_from_options(config_pb2.CallableOptions(target=[train_op.name]))
        while not os.path.exists(os.environ["STOP_FILE"]):
            call() if update == "by a callable" else sess.run(train_op, {fed: sess.run(weight) + 1})
            time.sleep(0.005)
        return sess.run(weight)


@pytest.mark.parametrize("update", ["by assignments", "by a callable", pytest.param("in Python", marks=slow)])
def test_any_kind_of_trainer_is_protected(make_cluster, update):
    cluster = make_cluster(workers=1, watch_steps=False)

    def snapshot_past(step):
        return cluster.wait_until(lambda: max([0, *(each["step"] - step for each in spooled(cluster))]))

    cluster.start(_unusual_trainer, (update,))
    safe = snapshot_past(0)
    cluster.restart("worker:0")
    cluster.wait_for_log("worker:0", "Adopted the live state")
    later = safe + snapshot_past(safe)
    cluster.restart("ps:1")
    cluster.wait_for_log("worker:0", "went back to a snapshot")
    chief = finish(cluster)["worker:0"]
    assert chief.reports[1] >= safe and chief.value >= later


def _mean_of_ones(task):
    train_op = build(task)["train_op"]
    with tf.device(lambda op: f"/job:ps/task:{int('total' in op.name)}"):
        mean, update = tf.metrics.mean(1.0)
    with rtf.ResilientMonitoredSession(task.master) as sess:
        while not os.path.exists(os.environ["STOP_FILE"]):
            sess.run([train_op, update])
        return sess.run(mean)


def test_the_halves_of_a_metric_go_back_together(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_mean_of_ones)
    cluster.wait_for_step(10)
    cluster.wait_for_step(wait_for_snapshot(cluster) + 10)
    cluster.wait_for_step(cluster.step + 10)
    cluster.restart("ps:1")
    cluster.wait_for_log("worker:0", "went back to a snapshot")
    assert finish(cluster)["worker:0"].value == 1.0


def _two_devices():
    server = tf.train.Server.__init__

    def with_two(self, *arguments, **settings):
        server(self, *arguments, **settings, config=tf.ConfigProto(device_count={"CPU": 2}))

    tf.train.Server.__init__ = with_two


def _count_on_a_second_device(task):
    with tf.device("/job:ps/task:0"):
        step = tf.train.get_or_create_global_step()
    # The placer puts a reference variable with the op that changes it.
    with tf.device("/job:ps/task:0/device:CPU:1"):
        advance = tf.assign_add(step, 1)
    with rtf.ResilientMonitoredSession(task.master, checkpoint_dir="run") as sess:
        task.report(sess.run(step))
        while not os.path.exists(os.environ["STOP_FILE"]):
            sess.run(advance)
            time.sleep(0.005)
        return sess.run(step)


def test_a_variable_is_found_on_the_device_that_the_placer_chose(make_cluster):
    cluster = make_cluster(ps=1, workers=1, setup=_two_devices, watch_steps=False)
    cluster.start(_count_on_a_second_device)
    safe = cluster.wait_until(lambda: max([0, *(each["step"] for each in spooled(cluster))]))
    cluster.wait_until(lambda: any(each["step"] > safe for each in spooled(cluster)))
    assert "recovered in" not in cluster.result()["worker:0"].log
    cluster.restart("worker:0")
    cluster.wait_for_log("worker:0", "Adopted the live state")
    chief = finish(cluster)["worker:0"]
    assert chief.reports[1] > safe
    saved = tf.train.load_variable(str(cluster.disk("worker:0") / "run"), "global_step")
    assert saved == chief.value
