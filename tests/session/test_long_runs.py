"""What only shows after many faults, or many saves."""

import os
import threading
import time

import pytest

import resilient_tf as rtf
from resilient_tf.runtime.compat import tf
from resilient_tf.testing import inject
from tests.waiting import wait_until

pytestmark = pytest.mark.usefixtures("graph")


def threads_named(text):
    return sum(text in thread.name for thread in threading.enumerate())


def test_a_blocked_enqueue_outlives_faults_that_are_further_apart_than_the_deadline(server_master):
    advance = tf.train.get_or_create_global_step().assign_add(1)
    queue = tf.FIFOQueue(1, tf.int32, [[]])
    tf.train.add_queue_runner(tf.train.QueueRunner(queue, [queue.enqueue_many([[1, 2, 3]])]))
    size, take, patience = queue.size(), queue.dequeue(), 2.0
    options = rtf.Options(retry=rtf.RetryPolicy(give_up_after_secs=patience))
    with rtf.ResilientMonitoredSession(server_master, resilience=options) as sess:
        for train_secs in (patience, 0):
            wait_until(lambda: sess.run(size))
            with inject():
                sess.run(advance)
            until = time.monotonic() + train_secs
            while time.monotonic() < until:
                sess.run(advance)
        assert sess.run(take) == 1
        assert not sess.should_stop()


def test_a_queue_runner_that_has_ended_leaves_no_thread_at_each_recovery(server_master):
    advance = tf.train.get_or_create_global_step().assign_add(1)
    take = tf.train.range_input_producer(1, num_epochs=1).dequeue()
    with rtf.ResilientMonitoredSession(server_master) as sess:
        for _ in range(3):
            wait_until(lambda: threads_named("QueueRunner") == 1)
            with inject():
                sess.run(advance)
        with pytest.raises(tf.errors.OutOfRangeError):
            while True:
                sess.run(take)
        wait_until(lambda: threads_named("QueueRunner") <= 1)


def test_saves_into_ever_new_folders_keep_few_threads(tmp_path):
    tf.train.get_or_create_global_step()
    saver, before = tf.train.Saver(), threads_named("mirror")
    with rtf.ResilientMonitoredSession(resilience=rtf.Options(root=tmp_path / "root")) as sess:
        for number in range(14):
            saver.save(sess, str(tmp_path / f"export-{number}" / "model"), write_meta_graph=False)
        wait_until(lambda: threads_named("mirror") - before <= 8)
    assert len(list((tmp_path / "root").rglob("*.index"))) == 14


def test_a_capture_that_a_killed_chief_left_in_the_directory_is_removed(run_dir):
    tf.train.get_or_create_global_step().assign_add(1)
    debris = os.path.join(run_dir, ".resilient_tf.capture-x1")
    os.makedirs(debris)
    rtf.ResilientMonitoredSession(checkpoint_dir=run_dir).close()
    assert not os.path.exists(debris)
