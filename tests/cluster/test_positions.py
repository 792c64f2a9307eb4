"""Every record is trained on once, whatever fails. The servers count each record's id."""

import contextlib
import os
import re

import pytest

import resilient_tf as rtf
from resilient_tf.runtime.compat import tf
from resilient_tf.session import snapshotter

from . import one_epoch
from .one_epoch import BATCHES, tally, wait_for_batches
from .programs import build, struck_by, wait_for_snapshot, wait_for_strike

slow = pytest.mark.slow
KINDS = [
    "one-shot",
    "queue runners",
    pytest.param("initialisable", marks=slow),
    pytest.param("by handle", marks=slow),
    pytest.param("two epochs", marks=slow),
    pytest.param("not serialisable", marks=slow),
    pytest.param("saved by the script", marks=slow),
    pytest.param("generator", marks=slow),
    pytest.param("cursor", marks=slow),
]


def logs(cluster):
    return "\n".join(
        re.findall(r"resilient_tf: .*", "".join(each.log for each in cluster.result().tasks.values()))
    )


def off_by(cluster, epochs=1):
    return max(map(sum, tally(cluster, epochs)))


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_each_position_outlives_each_fault(make_cluster, kind):
    cluster = make_cluster()
    one_epoch.start(cluster, kind, pauses=(0.03, 0.03))
    wait_for_batches(cluster, 20)
    wait_for_snapshot(cluster)
    for fault in ("ps:1", "worker:1", "reset", "worker:0", "ps:0"):
        cluster.reset("ps:1", seconds=0.3) if fault == "reset" else cluster.restart(fault)
        wait_for_batches(cluster, 5)
    result = cluster.wait()
    assert len(result.faults) == 5 and result.steps_lost
    # One batch for each fault, and two where the script's own cursor moves before the update.
    assert off_by(cluster, 2 if kind == "two epochs" else 1) <= (10 if kind == "cursor" else 5), logs(cluster)


@pytest.mark.long
def test_the_log_and_the_events_give_a_true_bound(make_cluster):
    cluster = make_cluster()
    one_epoch.start(cluster, "one-shot")
    wait_for_batches(cluster, 20)
    wait_for_snapshot(cluster)
    cluster.restart("ps:1")
    result = cluster.wait()
    for index, (repeated, skipped) in enumerate(tally(cluster)):
        said = re.search(r"recovered in .*at most (\d) batch(es)? repeated\.", result[f"worker:{index}"].log)
        assert said and repeated <= int(said[1]) <= 3 and not skipped, logs(cluster)
    assert sum(map(sum, tally(cluster))) <= result.batches_repeated <= 6 and result.batches_skipped == 0


def stop_half_way(cluster, kind="one-shot", **settings):
    one_epoch.start(cluster, kind, **settings)
    wait_for_batches(cluster, 60)
    cluster.terminate("worker:0")
    assert cluster.wait_for_exit("worker:0").status == 143
    cluster.stop()
    cluster.wipe("worker:0")
    return max(cluster.shared.glob("run/.resilient_tf.*.positions"), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["one-shot", pytest.param("queue runners", marks=slow)])
def test_a_job_that_is_stopped_whole_resumes_its_input(make_cluster, kind):
    cluster = make_cluster()
    stop_half_way(cluster, kind)
    one_epoch.start(cluster, kind)
    assert max(cluster.wait().values.values()) <= BATCHES - 59
    assert off_by(cluster) <= 1, logs(cluster)


@slow
@pytest.mark.parametrize("change", ["damaged", "foreign", "other files", "turned off"])
def test_a_position_that_is_not_this_inputs_is_not_applied(make_cluster, change):
    cluster = make_cluster()
    path = stop_half_way(cluster)
    stored = bytearray(path.read_bytes())
    if change == "other files":
        one_epoch.write_files(cluster.shared, 2, offset=7)
    elif change != "turned off":
        stored[len(stored) // 2 if change == "damaged" else 0] ^= 1
        path.write_bytes(stored)
    one_epoch.start(
        cluster, "one-shot", pauses=(0, 0), options={"keep_input_position": change != "turned off"}
    )
    result = cluster.wait()
    assert list(result.values.values()) == [BATCHES, BATCHES]
    warning = "starts over, because" if change == "other files" else "are not applied, because"
    assert result["worker:0"].log.count(warning) == (change != "turned off")


@slow
def test_the_positions_of_a_finished_run_are_not_for_the_next(make_cluster):
    cluster = make_cluster()
    one_epoch.start(cluster, "one-shot", most_steps=120)
    cluster.wait()
    assert not list(cluster.shared.glob("run/.resilient_tf.*.positions"))
    one_epoch.start(cluster, "one-shot", pauses=(0, 0))
    assert list(cluster.wait().values.values()) == [BATCHES, BATCHES]


@pytest.mark.long
def test_a_loop_that_feeds_follows_its_position(make_cluster):
    cluster = make_cluster()
    one_epoch.start(cluster, "feeds", pauses=(0.03, 0.005))
    wait_for_batches(cluster, 20)
    cluster.restart("worker:1")
    wait_for_snapshot(cluster)
    wait_for_batches(cluster, 10, ["worker:0"])
    cluster.restart("ps:1")
    assert cluster.wait().steps_lost
    assert off_by(cluster) <= 3, logs(cluster)


@pytest.mark.long
@pytest.mark.parametrize("wrapper", ["monitored", "supervisor"])
def test_the_last_checkpoint_waits_for_the_other_workers_input(make_cluster, wrapper):
    cluster = make_cluster()
    one_epoch.start(cluster, "one-shot", wrapper, pauses=(0, 0.015))
    result = cluster.wait()
    last_steps = [
        max(step.ended for step in result.steps if step.task == f"worker:{each}") for each in (0, 1)
    ]
    assert last_steps[0] < last_steps[1] and off_by(cluster) == 0


@slow
def test_a_chief_that_the_script_stops_does_not_wait(make_cluster):
    cluster = make_cluster()
    one_epoch.start(cluster, "one-shot", pauses=(0, 1), most_steps=100)
    assert cluster.wait_for_exit("worker:0").status == 0
    assert cluster.result()["worker:1"].status is None


@pytest.mark.long
def test_the_work_of_a_worker_that_has_left_outlives_a_server(make_cluster):
    cluster = make_cluster()
    one_epoch.start(cluster, "one-shot", pauses=(0.02, 0), options={"snapshot_budget": 1e-4})
    assert cluster.wait_for_exit("worker:1").status == 0
    cluster.restart("ps:1")
    assert "went back to" in cluster.wait()["worker:0"].log
    assert tally(cluster)[1] == (0, 0)


def _epoch_by_epoch(task):
    """A server is lost in the second epoch, and the last snapshot is from the first."""
    snapshotter.Snapshotter.is_due = lambda _: False
    with tf.device("/job:ps/task:1"):
        step, seen = tf.train.get_or_create_global_step(), tf.get_variable("seen", initializer=[0.0] * 20)
    with tf.device("/job:worker/task:0"):
        first = tf.placeholder(tf.int64, [])
        iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(first, first + 10))
        number = iterator.get_next()
    train_op, made = tf.group(tf.scatter_add(seen, number, 1.0), step.assign_add(1)), 0
    with rtf.ResilientMonitoredSession(task.master, True, "run", save_checkpoint_steps=8) as sess:
        for value in (0, 10):
            sess.run(iterator.initializer, {first: value})
            with contextlib.suppress(tf.errors.OutOfRangeError):
                while True:
                    sess.run(train_op)
                    made += 1
                    if made == 13:
                        wait_for_strike(task)
        return made, sess.run(seen)


def test_a_rollback_into_the_epoch_before_finishes_that_one_first(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_epoch_by_epoch)
    made, seen = struck_by(cluster, lambda: cluster.restart("ps:1")).wait()["worker:0"].value
    assert made == 25 and seen == [1] * 20


class _CountCalls(tf.train.SessionRunHook):
    def __init__(self):
        self.calls = []

    def after_create_session(self, session, coord):
        self.calls.append("session")

    def before_run(self, context):
        self.calls.append("before")

    def after_run(self, context, values):
        self.calls.append("after")


def _lose_a_server_under_a_hook(task):
    train_op, hook = build(task)["train_op"], _CountCalls()
    with rtf.ResilientMonitoredSession(task.master, hooks=[hook]) as sess:
        sess.run(train_op)
        task.report("waiting")
        while hook.calls.count("session") == 1 or hook.calls[-2:] != ["before", "after"]:
            sess.run(train_op)
    return hook.calls


def test_hooks_get_before_run_again_in_a_new_session(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_lose_a_server_under_a_hook)
    calls = struck_by(cluster, lambda: cluster.restart("ps:1")).wait()["worker:0"].value
    assert calls[-3:] == ["session", "before", "after"]


def _repeat_until_the_chief_is_done(task, done):
    with tf.device(task.device_setter):
        iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(20))
        advance = tf.train.get_or_create_global_step().assign_add(iterator.get_next())
    with rtf.ResilientMonitoredSession(task.master, task.is_chief, "run") as sess:
        while not os.path.exists(done):
            sess.run(iterator.initializer)
            with contextlib.suppress(tf.errors.OutOfRangeError):
                while True:
                    sess.run(advance)
            if task.is_chief:
                break
    open(done, "w").close()


def test_the_chief_does_not_wait_for_a_worker_that_repeats_its_input_until_the_chief_is_done(cluster):
    result = cluster.run(_repeat_until_the_chief_is_done, (str(cluster.shared / "done"),), timeout=60)
    assert [result[task].status for task in ("worker:0", "worker:1")] == [0, 0]


def _count_the_end_in_a_trainable_local(task):
    train_op = build(task)["train_op"]
    with tf.device("/job:ps/task:1"):
        done = tf.Variable(0, collections=[tf.GraphKeys.LOCAL_VARIABLES])
        count = done.assign_add(1)
    snapshotter.Snapshotter.is_due = lambda _: False
    with rtf.ResilientMonitoredSession(task.master, True, "run") as sess:
        sess.run(train_op)
        sess.run(count)
        wait_for_strike(task)
        counted = sess.run(done)
        sess.run(train_op)
    return counted


def test_a_write_after_the_last_step_is_done_again_after_a_rollback(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_count_the_end_in_a_trainable_local)
    chief = struck_by(cluster, lambda: cluster.restart("ps:1")).wait()["worker:0"]
    assert "went back to" in chief.log and chief.value == 1
