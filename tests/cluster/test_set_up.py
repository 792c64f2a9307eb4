"""What lives on a surviving task is kept, and what was lost is set up again."""

import contextlib
import os
import time

import pytest
from tensorflow.core.protobuf import config_pb2

import resilient_tf as rtf
from resilient_tf.checkpoint import restore
from resilient_tf.runtime.compat import tf
from resilient_tf.session import redo_log, restores, snapshotter
from resilient_tf.testing import inject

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


def _warm_start_beyond_the_log(task):
    redo_log._MOST_BYTES, snapshotter.Snapshotter.is_due = 0, lambda _: False
    return _warm_start_and_lose_a_server(task, "an assignment", None)


def test_a_warm_start_that_cannot_be_redone_is_done_by_the_restarted_script(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_warm_start_beyond_the_log)
    chief = struck_by(cluster, lambda: cluster.restart("ps:1")).wait_for_exit("worker:0")
    assert "cannot repeat" in chief.error
    cluster.restart("worker:0")
    assert cluster.wait()["worker:0"].value == 7.0


def _lose_a_server_after_a_restore(task, prefix):
    write = restores.Restores._write

    def write_and_wait(*arguments):
        write(*arguments)
        wait_for_strike(task)

    with tf.device("/job:ps/task:1"):
        warm = tf.get_variable("warm", initializer=0.0)
    saver, restores.Restores._write = tf.train.Saver([warm]), write_and_wait
    with rtf.ResilientMonitoredSession(task.master) as sess:
        saver.restore(sess, prefix)
        return sess.run(warm)


def test_a_restore_outlives_a_server_that_is_lost_as_it_ends(make_cluster):
    cluster = make_cluster(workers=1, watch_steps=False)
    cluster.start(_lose_a_server_after_a_restore, (pretrained(cluster, warm=7.0),))
    cluster.wait_until(lambda: cluster.result()["worker:0"].reports)
    cluster.restart("ps:1")
    cluster.wait_for_log("worker:0", "went back to")
    assert struck_by(cluster, lambda: None).wait()["worker:0"].value == 7.0


def _train_past_a_warm_start(task, shared):
    """Only a Saver of the script's own, which we do not see into, holds the training."""

    class OwnSaver(tf.train.Saver):
        def save(self, sess, path, global_step):
            prefix = f"{path}-{global_step}"
            sess.run(self.saver_def.save_tensor_name, {self.saver_def.filename_tensor_name: prefix})
            tf.train.update_checkpoint_state(shared, prefix)
            return prefix

    with tf.device("/job:ps/task:1"):
        step, weight = tf.train.get_or_create_global_step(), tf.get_variable("weight", initializer=0.0)
        warm_start, train_op = weight.assign(7.0), tf.group(weight.assign_add(1), step.assign_add(1))
    saver, options = OwnSaver(), rtf.Options(snapshot_budget=0)
    with rtf.Supervisor(logdir=shared, save_model_secs=0, resilience=options).managed_session(
        task.master
    ) as sess:
        sess.run(warm_start)
        sess.run(train_op)
        saver.save(sess, f"{shared}/model", 1)
        wait_for_strike(task)
        return sess.run(weight)


def test_a_warm_start_is_not_redone_over_a_later_checkpoint(make_cluster):
    cluster = make_cluster(workers=1, watch_steps=False)
    cluster.start(_train_past_a_warm_start, (str(cluster.shared / "run"),))
    assert struck_by(cluster, lambda: cluster.restart("ps:1")).wait()["worker:0"].value == 8.0


def _meet_an_error_of_its_own(task, where):
    errors = [tf.errors.UnavailableError(None, None, "The feature store is away.")]

    def fail_once(*_):
        if errors:
            raise errors.pop()

    class Flaky(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            if where == "a hook's set-up":
                fail_once()

        def before_run(self, context):
            if where == "a hook" and context.session.run(step) == 5:
                fail_once()

    with tf.device("/job:ps/task:0"):
        step = tf.train.get_or_create_global_step()
        advance = step.assign_add(1)
    gave_up = tf.errors.AbortedError(None, None, "All 10 retry attempts failed.")
    options = rtf.Options(on_recover=lambda session: session.run(step.initializer))
    with rtf.ResilientMonitoredSession(task.master, True, "run", hooks=[Flaky()], resilience=options) as sess:
        for count in range(8):
            with inject(gave_up) if where == "storage" and count == 5 else contextlib.nullcontext():
                sess.run(advance)
        task.report(int(sess.run(step)))
    return bool(errors)


@pytest.mark.parametrize("where", ["a hook", "a hook's set-up", "storage"])
def test_an_error_beside_the_cluster_costs_no_step(make_cluster, where):
    cluster = make_cluster(ps=1, workers=1, watch_steps=False)
    chief = cluster.run(_meet_an_error_of_its_own, (where,))["worker:0"]
    assert chief.reports == [8] and "Overwriting" not in chief.log
    assert chief.value == ("ran it again" in chief.log) == (where == "storage")
    assert tf.train.load_variable(str(cluster.disk("worker:0") / "run"), "global_step") == 8


def _restore_by_hand(task, prefix):
    """The first process stops for good between the two servers of its restore."""
    train_op, halves = build(task)["train_op"], []
    for index in range(2):
        with tf.device(f"/job:ps/task:{index}"):
            halves.append(tf.get_variable(f"half{index}", initializer=0.0))
    saver, restore_task = tf.train.Saver(halves), restore._restore_task

    def stop_half_way(connection, transfers, server, *rest):
        if "/task:1" in server:
            time.sleep(FOREVER)
        restore_task(connection, transfers, server, *rest)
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
