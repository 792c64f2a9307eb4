"""A lost parameter server costs the work since the last snapshot."""

import glob
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import resilient_tf as rtf
from resilient_tf.checkpoint import restore
from resilient_tf.checkpoint.capture import Capture
from resilient_tf.cluster.health import HealthCheck
from resilient_tf.runtime.compat import tf
from resilient_tf.runtime.connection import Connection, Owner
from resilient_tf.testing import at_step

from .programs import (
    FOREVER,
    all_step,
    build,
    finish,
    impatient,
    spooled,
    start,
    struck_by,
    train,
    wait_for_snapshot,
    wait_for_strike,
)

slow = pytest.mark.slow


def restored_step(result):
    (event,) = [each for each in result["worker:0"].value["recoveries"] if each["action"] == "restore"]
    return event["step"]


@pytest.mark.parametrize(
    ("lost", "settings"),
    [
        (["ps:0"], {}),
        (["ps:1"], {"wrapper": "supervisor", "resource": True}),
        (["ps:0", "ps:1"], {"wrapper": "supervisor", "directory": None, "arguments": {"saver": None}}),
    ],
)
def test_all_servers_return_to_the_newest_snapshot(cluster, lost, settings):
    start(cluster, **settings)
    safe = wait_for_snapshot(cluster)
    for task in lost:
        cluster.kill(task)
    for task in lost:
        cluster.restart(task)
    cluster.wait_for_log("worker:1", "recovered in")
    all_step(cluster)
    result = finish(cluster)
    assert restored_step(result) >= safe
    assert [len(result[task].statuses) for task in ("worker:0", "worker:1")] == [1, 1]
    reported = result["worker:0"].value["recoveries"][0]["steps_lost"]
    assert settings or abs(reported - result.steps_lost) <= 4


@slow
@pytest.mark.parametrize("resource", [False, True])
def test_three_losses_leave_the_weights_bit_identical(make_cluster, resource):
    cluster = make_cluster(workers=1)
    settings = {"resource": resource, "directory": None, "pause": 0.005}
    undisturbed = cluster.run(train, (200, {**settings, "pause": 0}))["worker:0"].value["state"]
    cluster.stop()
    faults = [at_step(20).kill("ps:0"), at_step(150).kill("ps:1"), at_step(190).kill("ps:0")]
    result = cluster.run(train, (200, settings), faults=faults)
    assert [each["action"] for each in result["worker:0"].value["recoveries"]].count("restore") == 3
    assert result.steps_lost > 0
    assert result["worker:0"].value["state"] == undisturbed
    assert any("Momentum" in name for name in undisturbed)


@slow
def test_the_chief_and_a_server_are_lost_together(cluster):
    start(cluster)
    safe = wait_for_snapshot(cluster)
    cluster.kill("worker:0")
    cluster.restart("ps:0")
    cluster.restart("worker:0")
    all_step(cluster)
    result = finish(cluster)
    assert result["worker:0"].value["first_step"] >= safe
    assert "Resuming from a snapshot" in result["worker:0"].log


def _warm_start(task, pretrained):
    """Restores by hand after the session has opened. The first process stops short of that."""
    train_op = build(task)["train_op"]
    with tf.device("/job:ps/task:1"):
        warm = tf.get_variable("warm", initializer=0.0)
    saver = tf.train.Saver([warm])
    with rtf.ResilientMonitoredSession(task.master, checkpoint_dir="run", save_checkpoint_secs=None) as sess:
        if not task.attempt:
            task.report("open")
            time.sleep(FOREVER)
        saver.restore(sess, pretrained)
        sess.run(train_op)
        return sess.run(warm)


def test_a_snapshot_from_before_the_warm_start_does_not_cancel_it(make_cluster):
    cluster = make_cluster(workers=1)
    with tf.Graph().as_default(), tf.Session() as sess:
        sess.run(tf.get_variable("warm", initializer=7.0).initializer)
        pretrained = tf.train.Saver().save(sess, str(cluster.shared / "pretrained"))
    cluster.start(_warm_start, (pretrained,))
    cluster.wait_until(lambda: cluster.result()["worker:0"].reports)
    cluster.kill("worker:0")
    cluster.restart("ps:1")
    cluster.restart("worker:0")
    chief = cluster.wait()["worker:0"]
    assert "Resuming from a snapshot" in chief.log
    assert chief.value == 7.0


def _count_visits(task):
    train_op = build(task)["train_op"]
    with tf.device("/job:ps/task:1"):
        visits = tf.get_variable("visits", initializer=0, collections=[tf.GraphKeys.LOCAL_VARIABLES])
    visit = visits.assign_add(1)
    with rtf.ResilientMonitoredSession(task.master, task.is_chief) as sess:
        if not task.is_chief:
            task.report(sess.run(visit))
        while not os.path.exists(os.environ["STOP_FILE"]):
            sess.run(train_op)


def test_a_worker_lost_with_its_slot_resets_nothing_on_the_servers(cluster):
    cluster.start(_count_visits, only=["ps:0", "ps:1", "worker:0"])
    cluster.wait_for_step()
    cluster.restart("worker:1")
    all_step(cluster)
    wait_for_snapshot(cluster)
    cluster.kill("worker:1")
    cluster.restart("ps:0")
    cluster.restart("worker:1")
    all_step(cluster)
    assert finish(cluster)["worker:1"].reports == [1, 2]


def _stay_below(task):
    """Goes further the first time than ever again. Nothing but the checkpoint of step 0 is saved."""
    model, recoveries = build(task), []
    options = rtf.Options(snapshot_budget=0, on_recover=recoveries.append)
    with rtf.ResilientMonitoredSession(task.master, checkpoint_dir="run", resilience=options) as sess:
        while True:
            if sess.run(model["step"]) < (5 if recoveries else 20):
                sess.run(model["train_op"])
            time.sleep(0.01)


@slow
def test_only_a_run_that_is_set_back_again_and_again_gives_up(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_stay_below, env=impatient(5))
    cluster.wait_until(lambda: cluster.step == 20 and list(cluster.disk("worker:0").glob("run/checkpoint")))
    for losses in (1, 2, 3):
        cluster.restart("ps:1")
        cluster.wait_until(lambda: len(cluster.result().steps) >= 20 + 5 * losses)  # noqa: B023
        cluster.wait_until(lambda: time.time() > cluster.result().faults[0].started + 6.5)
    cluster.restart("ps:1")
    assert "has not got past step 20" in cluster.wait_for_exit("worker:0").error


def _idle_chief(task):
    """The chief never steps. It has a table, a local counter and a variable that its Saver leaves out."""
    model = build(task)
    with tf.device("/job:ps/task:1"):
        saved_table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, -1, -2, -3, name="saved")
        saver = tf.train.Saver(sharded=True)
        table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, -1, -2, -3, name="unsaved")
        unsaved = tf.get_variable("unsaved_total", initializer=0)
        counter = tf.get_variable("counter", initializer=0, collections=[tf.GraphKeys.LOCAL_VARIABLES])
        fixed = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7]), -1)
    key = tf.constant([5], tf.int64)
    fill = [
        saved_table.insert(key, key + 1),
        table.insert(key, key + 2),
        unsaved.assign(3),
        counter.assign(4),
    ]
    read = [
        saved_table.lookup(key)[0],
        table.lookup(key)[0],
        unsaved,
        counter,
        fixed.lookup(tf.constant("a")),
    ]
    scaffold = tf.train.Scaffold(saver=saver)
    with rtf.ResilientMonitoredSession(task.master, task.is_chief, "checkpoints", scaffold) as sess:
        if task.is_chief:
            sess.run(fill)
            task.report("filled")
        while not os.path.exists(os.environ["STOP_FILE"]):
            time.sleep(0.005)
            if not task.is_chief:
                sess.run(model["train_op"])
        return sess.run(read)


def test_an_idle_chief_restores_tables_locals_and_what_the_saver_leaves_out(cluster):
    cluster.start(_idle_chief)
    cluster.wait_until(lambda: cluster.result()["worker:0"].reports)
    cluster.wait_for_step()
    cluster.wait_for_step(cluster.step + 5)
    wait_for_snapshot(cluster)
    cluster.restart("ps:1")
    cluster.wait_for_log("worker:1", "recovered in")
    cluster.wait_for_step()
    assert finish(cluster).values == {"worker:0": [6, 7, 3, 4, 7], "worker:1": [6, 7, 3, 4, 7]}


def _stall_in(task, phase):
    """Once armed, stops inside a capture or a restore until the test has killed a server."""
    owner, name = {"capture": (Capture, "fetch"), "restore": (restore, "_restore_task")}[phase]
    original = getattr(owner, name)

    def stalled(*args):
        if os.path.exists("armed"):
            task.report("inside")
        while os.path.exists("armed"):
            time.sleep(0.01)
        return original(*args)

    setattr(owner, name, stalled)
    return train(task, 250, {"pause": 0.005, "directory": None})


@slow
@pytest.mark.parametrize("phase", ["capture", "restore"])
def test_a_server_lost_in_the_middle_of_a_transfer(make_cluster, phase):
    cluster = make_cluster(workers=1)
    undisturbed = cluster.run(train, (250, {"directory": None, "pause": 0}))["worker:0"].value["state"]
    cluster.stop()
    cluster.start(_stall_in, (phase,))
    cluster.wait_for_step(20)
    armed = cluster.disk("worker:0") / "armed"
    armed.touch()
    if phase == "restore":
        cluster.restart("ps:1")
    cluster.wait_until(lambda: "inside" in cluster.result()["worker:0"].reports)
    cluster.restart("ps:0")
    armed.unlink()
    assert cluster.wait()["worker:0"].value["state"] == undisturbed


def _count_steps(task):
    model = build(task)
    hooks = [tf.train.StopAtStepHook(num_steps=80)]
    with rtf.ResilientMonitoredSession(
        task.master, checkpoint_dir="run", hooks=hooks, save_summaries_steps=5
    ) as sess:
        while not sess.should_stop():
            sess.run(model["train_op"])
    (events,) = glob.glob("run/*tfevents*")
    logs = [event for event in tf.train.summary_iterator(events) if event.HasField("session_log")]
    starts = [event.step for event in logs if event.session_log.status == tf.SessionLog.START]
    return tf.train.load_variable("run", "global_step"), starts


@slow
def test_num_steps_holds_and_tensorboard_is_told_of_the_rollback(make_cluster):
    result = make_cluster(workers=1).run(_count_steps, faults=[at_step(50).kill("ps:0")])
    last_step, starts = result["worker:0"].value
    assert last_step == 80
    assert 50 - result.steps_lost in starts[1:]


@slow
def test_damaged_snapshots_are_passed_over_for_the_checkpoint(make_cluster):
    cluster = make_cluster(workers=1)
    start(cluster, workers=1)
    wait_for_snapshot(cluster)
    cluster.kill("ps:0")
    cluster.wait_for_log("worker:0", "which refuses connections")
    for snapshot in spooled(cluster):
        data = snapshot["folder"] / "model.data-00000-of-00001"
        flipped = bytes(byte ^ 1 for byte in data.read_bytes())
        data.unlink()
        data.write_bytes(flipped)
    cluster.restart("ps:0")
    cluster.wait_for_log("worker:0", "went back to checkpoint model.ckpt-0")
    assert "is damaged" in finish(cluster)["worker:0"].log


@slow
def test_a_deleted_spool_warns_once_and_fills_again(make_cluster):
    cluster = make_cluster(workers=1)
    start(cluster, workers=1)
    for _ in range(2):
        wait_for_snapshot(cluster)
        shutil.rmtree(spooled(cluster)[0]["folder"].parent, ignore_errors=True)
    safe = wait_for_snapshot(cluster)
    cluster.restart("ps:0")
    cluster.wait_for_log("worker:0", "recovered in")
    result = finish(cluster)
    assert restored_step(result) >= safe
    assert result["worker:0"].log.count("were deleted") == 1
    assert spooled(cluster) == []


@slow
def test_an_unusable_spool_warns_once_and_falls_back_to_checkpoints(make_cluster):
    cluster = make_cluster(workers=1)
    (cluster.shared / "file").touch()
    options = {"spool_dir": str(cluster.shared / "file")}
    start(cluster, workers=1, until=45, options=options, arguments={"save_checkpoint_steps": 20})
    cluster.restart("ps:0")
    cluster.wait_for_log("worker:0", "went back to checkpoint")
    result = finish(cluster)
    assert restored_step(result) >= 40
    assert result["worker:0"].log.count("cannot be used") == 1


def _mark_late(task):
    """A write of the markers is held up until a server has restarted, and lands before the chief looks."""
    run_side, wait_for_peers = Connection.run_side, HealthCheck.wait_for_peers
    is_armed, has_landed = threading.Event(), threading.Event()

    def held_up(self, graph, fetches, feeds=None, *rest, **keywords):
        def write():
            wait_for_strike(task)
            try:
                fresh = Connection(task.master, None, self.side_config)
                rtf.RetryPolicy()(run_side)(fresh, graph, fetches, feeds)
            finally:
                has_landed.set()

        if '"state": "ready"' in str(feeds) and os.path.exists(flag) and not is_armed.is_set():
            is_armed.set()
            return self.call(write, Owner.LIBRARY)
        return run_side(self, graph, fetches, feeds, *rest, **keywords)

    def after_the_write(*arguments):
        assert not is_armed.is_set() or has_landed.wait(60)
        return wait_for_peers(*arguments)

    flag = os.environ["STOP_FILE"] + ".armed"
    Connection.run_side, HealthCheck.wait_for_peers = held_up, after_the_write
    return train(task, FOREVER, {"arguments": {"save_checkpoint_secs": 1}})


@slow
def test_a_late_marker_does_not_pass_an_empty_server_off_as_intact(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_mark_late)
    cluster.wait_for_step(30)
    saved = wait_for_snapshot(cluster)
    (cluster.shared / "stop.armed").touch()
    struck_by(cluster, lambda: cluster.restart("ps:1"))
    cluster.wait_for_log("worker:0", "recovered")
    assert restored_step(finish(cluster)) >= saved


@slow
def test_with_nothing_to_restore_it_raises(make_cluster):
    cluster = make_cluster(workers=1)
    settings = {"directory": None, "options": {"snapshot_budget": 0}}
    result = cluster.run(train, (FOREVER, settings), faults=[at_step(20).kill("ps:1")], check=False)
    assert "RecoveryFailedError" in result["worker:0"].error
    assert "/job:ps/task:1" in result["worker:0"].error


@slow
def test_a_snapshot_of_another_run_is_never_restored(make_cluster):
    cluster = make_cluster(workers=1)
    start(cluster, workers=1)
    wait_for_snapshot(cluster)
    cluster.stop()
    assert spooled(cluster)
    shutil.rmtree(cluster.disk("worker:0") / "checkpoints")
    assert cluster.run(train, (5,))["worker:0"].value["first_step"] == 0


@slow
def test_a_server_may_return_at_a_new_address_under_its_name(tmp_path):
    isolate = ["unshare", "--map-root-user", "--mount", "--net", "--pid", "--kill-child", "--mount-proc"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.call([*isolate, "true"]):
        pytest.skip("This needs `ip`, and a machine that allows namespaces.")
    script = Path(__file__).with_name("moving_server.py")
    ended = subprocess.run(
        [*isolate, sys.executable, "-m", "resilient_tf", "run", str(script)],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(script.parents[2])},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert ended.stdout.split() == ["1", "2"], ended.stderr
    assert "went back to a snapshot at step 1" in ended.stderr
