"""SIGTERM saves, chains the earlier handler and exits 143."""

import multiprocessing
import os
import signal
import time

import pytest

import resilient_tf as rtf
from resilient_tf.runtime.compat import tf

from .programs import FOREVER, build, start, train, wait_for_snapshot

slow = pytest.mark.slow


def saved_step(directory):
    return tf.train.load_variable(str(directory), "global_step")


def _with_earlier_handler(task, settings):
    def handler(*_):
        task.report("chained")
        raise SystemExit(0)

    signal.signal(signal.SIGTERM, handler)
    train(task, FOREVER, settings)


@pytest.mark.parametrize("wrapper", ["monitored", "supervisor"])
def test_no_step_is_lost(make_cluster, wrapper):
    cluster = make_cluster(workers=1)
    cluster.start(_with_earlier_handler, ({"wrapper": wrapper},))
    cluster.wait_for_step(30)
    cluster.signal("worker:0", signal.SIGTERM)
    ended = cluster.wait_for_exit("worker:0")
    assert ended.status == 143
    assert ended.reports.count("chained") == 1
    assert saved_step(cluster.disk("worker:0") / "checkpoints") == len(cluster.result().steps)


@slow
@pytest.mark.parametrize("state", ["both_at_once", "recovering", "blocked"])
def test_with_the_server_away_the_newest_snapshot_is_published(make_cluster, state):
    cluster = make_cluster(workers=1, env={"RESILIENT_TF_PREEMPTION_GRACE_SECS": "4"})
    start(cluster, workers=1)
    safe = wait_for_snapshot(cluster)
    cluster.silence("ps:0") if state == "blocked" else cluster.signal("ps:0", signal.SIGTERM)
    if state != "both_at_once":
        cluster.wait_for_log("worker:0", "Waiting for /job:ps/task:0")
    cluster.signal("worker:0", signal.SIGTERM)
    assert cluster.wait_for_exit("worker:0").status == 143
    assert saved_step(cluster.disk("worker:0") / "checkpoints") >= safe


@slow
def test_during_start_up_it_just_exits(make_cluster):
    cluster = make_cluster(ps=1)
    start(cluster, only=["worker:0", "worker:1"])
    for task in ("worker:0", "worker:1"):
        cluster.wait_for_log(task, "Waiting for")
        cluster.signal(task, signal.SIGTERM)
        assert cluster.wait_for_exit(task).status == 143
    assert not list(cluster.disk("worker:0").glob("checkpoints/model*"))


def _blocked_in_tensorflow(task, in_process):
    step = tf.train.get_or_create_global_step()
    advance, never = step.assign_add(1), tf.FIFOQueue(1, tf.int32).dequeue()
    with rtf.ResilientMonitoredSession(
        "" if in_process else task.master, checkpoint_dir="checkpoints"
    ) as sess:
        for _ in range(7):
            sess.run(advance)
        child = multiprocessing.get_context("fork").Process(target=signal.pause)
        child.start()
        while child.is_alive():
            child.terminate()
            child.join(0.05)
        task.report(child.exitcode)
        sess.run(never)


@pytest.mark.parametrize("in_process", [True, pytest.param(False, marks=slow)])
def test_a_step_blocked_inside_tensorflow_does_not_stop_the_save(make_cluster, in_process):
    cluster = make_cluster(ps=1, workers=1)
    cluster.start(_blocked_in_tensorflow, (in_process,))
    cluster.wait_until(lambda: cluster.result()["worker:0"].reports)
    cluster.signal("worker:0", signal.SIGTERM)
    ended = cluster.wait_for_exit("worker:0")
    assert (ended.status, ended.reports) == (143, [-signal.SIGTERM])
    assert saved_step(cluster.disk("worker:0") / "checkpoints") == 7


def _stock_with_hooks(task, directory):
    model = build(task)
    hooks = [rtf.hooks.PreemptionHook(directory), rtf.hooks.StallHook(after_secs=0.5)]
    with tf.train.MonitoredTrainingSession(
        task.master, checkpoint_dir=directory, chief_only_hooks=hooks
    ) as sess:
        while not os.path.exists(os.environ["STOP_FILE"]):
            sess.run(model["train_op"])
            time.sleep(0.002)


def test_the_hooks_give_a_stock_session_the_diagnosis_and_the_save(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_stock_with_hooks, (str(cluster.shared / "run"),))
    cluster.wait_for_step(20)
    cluster.silence("ps:1")
    cluster.wait_for_log("worker:0", f"/job:ps/task:1 ({cluster.address('ps:1')}), which is silent")
    cluster.heal("ps:1")
    cluster.wait_for_step(cluster.step + 5)
    cluster.signal("worker:0", signal.SIGTERM)
    assert cluster.wait_for_exit("worker:0").status == 143
    assert saved_step(cluster.shared / "run") == len(cluster.result().steps)
