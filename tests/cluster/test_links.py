"""Connections that an ordinary heartbeat does not travel: between two servers, and to another worker."""

import os
import sys
import time

import pytest

import resilient_tf as rtf
from resilient_tf.runtime.compat import tf

from .programs import impatient, struck_by, wait_for_strike

pytestmark = pytest.mark.slow


def _replicate_in_the_graph(task):
    if not task.is_chief:
        task.server.join()
    with tf.device("/job:worker/task:1"):
        one = tf.sign(tf.random.uniform([], 1, 2))
    with tf.device("/job:worker/task:0"):
        one = tf.cast(one, tf.int64)
    with tf.device("/job:ps/task:0"):
        advance = tf.assign_add(tf.train.get_or_create_global_step(), one)
    with rtf.ResilientMonitoredSession(task.master) as session:
        while not os.path.exists(os.environ["STOP_FILE"]):
            session.run(advance)
            time.sleep(0.002)


def test_a_dead_connection_to_another_worker_is_cut_and_a_silent_worker_is_named(make_cluster):
    cluster = make_cluster(ps=1, env=impatient(15))
    cluster.start(_replicate_in_the_graph)
    cluster.wait_for_step(30)
    cluster.silence("worker:1", 0.5, stay_dead=True)
    cluster.wait_for_log("worker:0", "recovered in")
    cluster.wait_for_step(cluster.step + 30)
    assert cluster.result().steps_lost == 0
    cluster.silence("worker:1")
    error = cluster.wait_for_exit("worker:0").error
    assert f"/job:worker/task:1 ({cluster.address('worker:1')}), which is silent" in error


def _outlive_a_named_worker(task):
    if not task.is_chief:
        return wait_for_strike(task)
    with tf.device("/job:worker/task:1"):
        tf.random.uniform([])
    with tf.device("/job:worker/task:0"):
        nap = tf.py_func(lambda: time.sleep(8), [], [])
    with tf.device("/job:ps/task:0"):
        advance = tf.assign_add(tf.train.get_or_create_global_step(), 1)
    events = []
    options = rtf.Options(on_event=events.append)
    with rtf.ResilientMonitoredSession(task.master, resilience=options) as session:
        session.run(advance)
        wait_for_strike(task)
        session.run(nap)
        step = int(session.run(advance))
    return step, [each.kind for each in events if each.kind in ("outage", "recovery")]


def test_a_late_run_does_not_wait_for_a_worker_that_it_does_not_need(make_cluster):
    cluster = make_cluster(ps=1, env=impatient(5))
    cluster.start(_outlive_a_named_worker)
    struck_by(cluster, lambda: cluster.kill("worker:1"))
    assert cluster.wait_for_exit("worker:0").value == [2, []]


def _send_large_tensors(task):
    with tf.device("/job:ps/task:1"):
        size = tf.placeholder(tf.int32, [])
        large = tf.random.uniform([size], 1, 2)
    with tf.device("/job:ps/task:0"):
        one = tf.cast(tf.sign(tf.reduce_sum(large)), tf.int64)
        advance = tf.assign_add(tf.train.get_or_create_global_step(), one)
    with rtf.ResilientMonitoredSession(task.master) as session:
        # Quick ones widen gRPC's window, so that a whole tensor fits in front of the test.
        for _ in range(20):
            session.run(advance, {size: 1 << 20})
        wait_for_strike(task)
        for _ in range(2):
            print("a slow step", file=sys.stderr, flush=True)
            for each in (1 << 18, 1, 1):
                step = session.run(advance, {size: each})
    return int(step)


def test_a_link_that_is_only_slow_is_not_named_again(make_cluster):
    cluster = make_cluster(workers=1, setup=rtf.install)
    cluster.start(_send_large_tensors)
    struck_by(cluster, lambda: cluster.throttle("ps:1", 60_000))
    result = cluster.wait()
    _, first, second = result["worker:0"].log.split("a slow step")
    assert "to reach /job:ps/task:1" in first and "to reach" not in second
    assert result["worker:0"].value == 26 and "is stuck" not in result["ps:0"].log
