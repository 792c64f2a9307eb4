"""A run that a fault has left waiting trains on, or is named and raises."""

import time

import pytest
from tensorflow.python.ops import data_flow_ops

import resilient_tf as rtf
from resilient_tf.runtime.compat import tf
from resilient_tf.testing import inject

from .programs import build, impatient, struck_by, wait_for_strike


def _staged(task, kind, fault):
    """One batch is put at the start, and one after each step."""
    step = build(task)["step"]
    with tf.device("/job:ps/task:0" if fault == "restart" else "/job:worker/task:0"):
        if kind == "staging area":
            area = data_flow_ops.StagingArea([tf.int64], [[]])
            put, batch = area.put([tf.constant(1, tf.int64)]), tf.nest.flatten(area.get())[0]
        else:
            queue = tf.FIFOQueue(2, tf.int64, [[]])
            put, batch = queue.enqueue(1), queue.dequeue()
    advance = step.assign_add(batch)
    with rtf.ResilientMonitoredSession(task.master) as sess:
        sess.run(put)
        sess.run(advance)
        sess.run(put)
        if fault == "restart":
            wait_for_strike(task)
            sess.run(advance)
        else:
            with inject(after_run=True):
                sess.run(advance)
        before = sess.run(step)
        for _ in range(3):
            sess.run(put)
            sess.run(advance)
        return sess.run(step) - before


@pytest.mark.parametrize("fault", ["lost reply", "restart"])
@pytest.mark.parametrize("kind", ["staging area", "queue"])
def test_a_batch_that_a_fault_took_is_put_again(make_cluster, kind, fault):
    cluster = make_cluster(workers=1, env=impatient(20), watch_steps=False)
    cluster.start(_staged, (kind, fault))
    if fault == "restart":
        struck_by(cluster, lambda: cluster.restart("ps:0"))
    chief = cluster.wait()["worker:0"]
    assert "recovered in" in chief.log
    assert chief.value == 3


def _hand_over_one_at_a_time(task):
    step = build(task)["step"]
    with tf.device("/job:worker/task:0"):
        queue = tf.FIFOQueue(1, tf.int64, [[]])
        put, advance = queue.enqueue(1), step.assign_add(queue.dequeue())
    with rtf.ResilientMonitoredSession(task.master) as sess, inject(at_step=2):
        for _ in range(4):
            sess.run(put)
            sess.run(advance)
        return sess.run(step)


def test_a_batch_that_a_fault_left_in_a_full_queue_is_not_put_again(make_cluster):
    assert make_cluster(workers=1, watch_steps=False).run(_hand_over_one_at_a_time)["worker:0"].value == 4


def _wait_for_input(task):
    step = build(task)["step"]

    def read(index):
        if index == 3:
            wait_for_strike(task)
        return index

    with tf.device("/job:worker/task:0"):
        records = tf.data.Dataset.range(9).map(lambda index: tf.py_func(read, [index], tf.int64)).prefetch(1)
        record = tf.data.make_one_shot_iterator(records).get_next()
    advance, seen = step.assign_add(record * 0 + 1), []
    with rtf.ResilientMonitoredSession(task.master) as sess:
        while not sess.should_stop():
            seen.append(int(sess.run([record, advance])[0]))
            task.report(seen[-1])
    return seen


def test_a_reset_during_a_wait_for_tf_data_does_not_end_the_input(make_cluster):
    cluster = make_cluster(workers=1, watch_steps=False)
    cluster.start(_wait_for_input)
    cluster.wait_until(lambda: 2 in cluster.result()["worker:0"].reports)
    cluster.reset("ps:0", seconds=0.5)
    struck_by(cluster, lambda: cluster.wait_until(lambda: cluster.result().faults[-1].ended))
    assert cluster.wait()["worker:0"].value[-1] == 8


def _starved(task):
    """Another session filled the queue, so nothing tells how to fill it again."""
    step = build(task)["step"]
    with tf.device("/job:ps/task:0"):
        queue = tf.FIFOQueue(9, tf.int64, [[]], shared_name="records")
        fill, advance = queue.enqueue_many([[1] * 9]), step.assign_add(queue.dequeue(name="next_record"))
    with tf.Session(task.master) as other:
        other.run(fill)
    with rtf.ResilientMonitoredSession(task.master) as sess:
        sess.run(advance)
        wait_for_strike(task)
        sess.run(advance)


def test_a_run_that_stays_blocked_is_named_with_its_op_and_raises(make_cluster):
    cluster = make_cluster(workers=1, env=impatient(6), watch_steps=False)
    cluster.start(_starved)
    chief = struck_by(cluster, lambda: cluster.restart("ps:0")).wait_for_exit("worker:0")
    place = "next_record (QueueDequeueV2 on /job:ps/task:0)"
    assert f"Waiting for {place}" in chief.log
    assert chief.error.startswith("RecoveryFailedError") and place in chief.error


def _slow_after_a_fault(task):
    train_op, naps = build(task)["train_op"], [0, 0, 6]
    with tf.device("/job:worker/task:0"):
        nap = tf.py_func(lambda: time.sleep(naps.pop(0)), [], [])
    with rtf.ResilientMonitoredSession(task.master) as sess:
        sess.run([nap, train_op])
        with inject(after_run=True):
            sess.run([nap, train_op])
    return naps


@pytest.mark.slow
def test_a_step_that_is_only_slow_after_a_recovery_goes_on(make_cluster):
    chief = make_cluster(workers=1, env=impatient(1), watch_steps=False).run(_slow_after_a_fault)["worker:0"]
    assert chief.value == [] and chief.log.count("recovered in") == 1


def _slow_listener(task):
    """Each event waits for the script, which trains for longer than a stuck connection is put up with."""
    train_op, end, kinds = build(task)["train_op"], time.monotonic() + 9, []

    def on_event(event):
        kinds.append(event.kind)
        time.sleep(max(0, end - time.monotonic()))

    options = rtf.Options(on_event=on_event)
    with rtf.ResilientMonitoredSession(task.master, task.is_chief, resilience=options) as sess:
        stepped_meanwhile = time.monotonic() < end
        while time.monotonic() < end:
            sess.run(train_op)
    return stepped_meanwhile, kinds


@pytest.mark.slow
def test_a_slow_on_event_holds_up_nothing(cluster):
    stepped_meanwhile, kinds = cluster.run(_slow_listener)["worker:0"].value
    assert stepped_meanwhile and "recovery" not in kinds
    assert kinds.count("start") == 2 and kinds[-1] == "end"


def _slow_alert(task):
    train_op, kinds = build(task)["train_op"], []

    def on_event(event):
        time.sleep(0 if task.is_chief else 2)
        kinds.append(event.kind)

    options = rtf.Options(on_event=on_event)
    with rtf.ResilientMonitoredSession(task.master, task.is_chief, resilience=options) as sess:
        sess.run(train_op)
        if task.is_chief:
            wait_for_strike(task)
    return kinds


@pytest.mark.slow
def test_a_worker_that_ends_lets_on_event_catch_up(cluster):
    cluster.start(_slow_alert)
    struck_by(cluster, lambda: cluster.wait_for_exit("worker:1"))
    assert cluster.wait()["worker:1"].value == ["start"]
