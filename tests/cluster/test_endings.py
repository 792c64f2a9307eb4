"""Every job ends, and what follows it starts from the right state."""

import os
import signal
import threading
import time

import pytest

import resilient_tf as rtf
from resilient_tf.cli import main
from resilient_tf.cluster import ps_exit
from resilient_tf.cluster.probe import Status
from resilient_tf.recovery import worker
from resilient_tf.runtime import preemption
from resilient_tf.runtime.compat import tf
from resilient_tf.session.local_setup import NotReadyInTime
from resilient_tf.testing import ClusterError

from .programs import (
    FOREVER,
    all_step,
    build,
    finish,
    impatient,
    reset_and_recover,
    start,
    struck_by,
    train,
    wait_for_strike,
)

slow = pytest.mark.slow


def serve_until_finished(task):
    rtf.join_until_finished(task.server)


def _short_wait_for_follow_ups():
    worker.FOLLOW_UP_SECS = 0.5


@pytest.mark.parametrize(
    "settings",
    [{"coupling": "sync", "wrapper": "supervisor"}, pytest.param({"coupling": "sync"}, marks=slow)],
)
def test_every_task_of_a_synchronous_job_exits_cleanly(cluster, settings):
    result = cluster.run(train, (40, settings), ps=serve_until_finished)
    assert [cluster.wait_for_exit(task, timeout=20).status for task in cluster.tasks] == [0, 0, 0, 0]
    assert "threads still running" not in result["worker:0"].log


def _end_once_struck(task, is_open):
    model = build(task)
    with rtf.ResilientMonitoredSession(task.master, task.is_chief) as sess:
        sess.run(model["train_op"])
        if is_open:
            wait_for_strike(task)
    if not is_open:
        wait_for_strike(task)


@pytest.mark.parametrize("is_open", [False, pytest.param(True, marks=slow)])
def test_the_servers_exit_though_one_is_silent_as_the_chief_ends(make_cluster, is_open):
    cluster = make_cluster(workers=1)
    cluster.start(_end_once_struck, (is_open,), ps=serve_until_finished)
    struck_by(cluster, lambda: cluster.silence("ps:1"))
    # The chief has gone past the silent one.
    assert cluster.wait_for_exit("ps:0", timeout=30).status == 0
    cluster.heal("ps:1")
    assert [cluster.wait_for_exit(task, timeout=30).status for task in ("ps:1", "worker:0")] == [0, 0]
    assert ("was not told" in cluster.result()["worker:0"].log) == is_open


def test_a_server_exits_though_another_has_gone_as_the_chief_ends(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_end_once_struck, (False,), ps=serve_until_finished)
    struck_by(cluster, lambda: cluster.kill("ps:0"))
    assert [cluster.wait_for_exit(task, timeout=30).status for task in ("ps:1", "worker:0")] == [0, 0]


def _chief_ends_first(task):
    if task.is_chief:
        return _end_once_struck(task, is_open=True)
    return train(task, FOREVER, {"directory": None})


def _short_wait_for_the_dead():
    ps_exit._ABSENCE_SECS[Status.DOWN] = 0.5


@slow
def test_a_server_outwaits_a_frozen_worker_and_not_a_dead_one(make_cluster):
    cluster = make_cluster(ps=1, setup=_short_wait_for_the_dead)
    cluster.start(_chief_ends_first, ps=serve_until_finished)
    cluster.wait_for_step(task="worker:1")
    struck_by(cluster, lambda: cluster.freeze("worker:1"))
    assert cluster.wait_for_exit("worker:0").status == 0
    with pytest.raises(ClusterError, match="ps:0 to exit"):
        cluster.wait_for_exit("ps:0", timeout=6)
    cluster.kill("worker:1")
    assert cluster.wait_for_exit("ps:0", timeout=30).status == 0


def _end_with_a_pipeline_that_is_slow_to_stop(task):
    ps_exit._ANNOUNCE_SECS = ps_exit._LOOK_SECS = 2
    is_reading = threading.Event()

    def read(number):
        if number:
            is_reading.set()
            time.sleep(10)
        return number

    model = build(task)
    with tf.device("/job:worker/task:0"):
        numbers = tf.data.Dataset.range(2).map(lambda each: tf.py_func(read, [each], tf.int64)).prefetch(1)
        batch = tf.data.make_one_shot_iterator(numbers).get_next()
    options = rtf.Options(keep_input_position=False)
    with rtf.ResilientMonitoredSession(task.master, task.is_chief, resilience=options) as sess:
        sess.run([model["train_op"], batch])
        return is_reading.wait(30)


def test_the_servers_exit_though_the_chiefs_session_is_slow_to_close(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_end_with_a_pipeline_that_is_slow_to_stop, ps=serve_until_finished)
    chief = cluster.wait_for_exit("worker:0", timeout=60)
    assert chief.value and "did not reach" not in chief.log
    assert [cluster.wait_for_exit(task, timeout=30).status for task in ("ps:0", "ps:1")] == [0, 0]


def _two_sessions(task):
    for last_step in (10, 20):
        with tf.Graph().as_default():
            value = train(task, last_step)
        if task.is_chief and last_step == 10:
            time.sleep(1.5)  # Three of the servers' polls.
    return value


@slow
def test_a_server_stays_between_two_sessions_and_after_a_crash(make_cluster):
    cluster = make_cluster(ps=1, workers=1)
    cluster.start(train, ps=serve_until_finished)
    cluster.wait_for_step(5)
    cluster.kill("worker:0")
    cluster.wipe("worker:0")
    result = cluster.run(_two_sessions, ps=serve_until_finished)
    assert "Adopted" in result["worker:0"].log
    assert result["worker:0"].value["state"]["global_step"] >= 20
    assert cluster.wait_for_exit("ps:0").status == 0


@slow
def test_a_late_worker_learns_that_the_job_is_over(make_cluster):
    cluster = make_cluster(ps=1, setup=_short_wait_for_follow_ups)
    cluster.start(train, (FOREVER, {"own_steps": {"worker:0": 10}}), only=["ps:0", "worker:0"])
    assert cluster.wait_for_exit("worker:0").status == 0
    cluster.restart("worker:1")
    late = cluster.wait_for_exit("worker:1")
    assert (late.status, late.value["state"]["global_step"]) == (0, 10)
    assert "nothing left to train" in late.log


@slow
def test_a_worker_that_starts_just_before_the_next_chief_joins_it(make_cluster):
    cluster = make_cluster(ps=1)
    cluster.run(train, (10,))
    start(cluster, only=["worker:1"])
    cluster.wait_for_log("worker:1", "its run is finished")
    cluster.restart("worker:0")
    all_step(cluster)
    assert "Resuming from checkpoint" in finish(cluster)["worker:0"].log


@slow
def test_a_server_that_never_starts_is_named(make_cluster):
    cluster = make_cluster(workers=1, env=impatient(1))
    start(cluster, only=["ps:0", "worker:0"])
    error = cluster.wait_for_exit("worker:0").error
    assert "InitTimeoutError" in error
    assert f"/job:ps/task:1 ({cluster.address('ps:1')})" in error


@slow
def test_a_worker_whose_chief_never_starts_raises_what_stock_does(make_cluster):
    cluster = make_cluster(ps=1)
    start(cluster, only=["ps:0", "worker:1"], arguments={"max_wait_secs": 1})
    assert "for the chief to come up and initialise /job:ps/task:0" in cluster.wait_for_exit("worker:1").error
    assert issubclass(NotReadyInTime, tf.errors.DeadlineExceededError)


def _close_when_told(task):
    model = build(task)
    with rtf.ResilientMonitoredSession(task.master, task.is_chief) as sess:
        sess.run(model["train_op"])
        while not os.path.exists(os.environ["STOP_FILE"]):
            time.sleep(0.01)


@slow
@pytest.mark.parametrize("fault", ["kill", "silence"])
def test_close_is_bounded_when_a_server_is_away(cluster, fault):
    cluster.start(_close_when_told)
    cluster.wait_until(lambda: len(cluster.result().steps) == 2)
    getattr(cluster, fault)("ps:0")
    result = finish(cluster)
    assert "was not told" in result["worker:1"].log


@slow
@pytest.mark.parametrize("restart_servers", [True, False])
def test_a_stray_worker_cannot_update_the_next_run(make_cluster, restart_servers):
    cluster = make_cluster(ps=1)
    start(cluster)
    cluster.kill("worker:0")
    if restart_servers:
        cluster.restart("ps:0")
    settings = {"directory": "fresh", "own_steps": {"worker:0": 7}, "options": {"run": "next"}}
    cluster.start(train, (FOREVER, settings), only=["worker:0"])
    assert cluster.wait_for_exit("worker:0").value["state"]["global_step"] == 7
    assert "belongs to an earlier one" in cluster.wait_for_exit("worker:1").error


def _poison(task):
    model = build(task)
    (weight,) = tf.global_variables("weight:0")
    poison = weight.assign([float("nan")] * 3)
    with rtf.ResilientMonitoredSession(task.master, checkpoint_dir="checkpoints") as sess:
        sess.run(model["train_op"])
        sess.run(poison)
        raise FloatingPointError


@slow
def test_a_state_with_nan_is_not_adopted(make_cluster):
    cluster = make_cluster(workers=1)
    assert cluster.run(_poison, check=False)["worker:0"].status == 1
    result = cluster.run(train, (5,))
    assert "holds NaN" in result["worker:0"].log
    assert result["worker:0"].value["first_step"] == 0


@slow
def test_a_new_run_name_starts_afresh_and_deletes_nothing(make_cluster):
    cluster = make_cluster(workers=1)
    start(cluster, workers=1, env={"RESILIENT_TF_RUN": "first"}, arguments={"save_checkpoint_steps": 10})
    cluster.kill("worker:0")
    assert cluster.run(train, (0,), env={"RESILIENT_TF_RUN": "first"})["worker:0"].value["first_step"] >= 30
    assert cluster.run(train, (3,), env={"RESILIENT_TF_RUN": "second"})["worker:0"].value["first_step"] == 0
    assert list(cluster.disk("worker:0").glob("checkpoints/set-aside/**/model.ckpt-20.index"))


@slow
def test_a_rollback_is_obeyed_although_the_servers_are_ahead(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(train, (FOREVER, {"arguments": {"save_checkpoint_steps": 100}}))
    cluster.wait_for_step(230)
    cluster.kill("worker:0")
    directory = cluster.disk("worker:0") / "checkpoints"
    assert main(["checkpoints", str(directory), "--rollback", "100", "--yes"]) == 0
    assert cluster.run(train, (0,))["worker:0"].value["first_step"] == 100


def _evaluate(task, directory):
    """Worker 0 trains. Worker 1 opens a session that only restores, once told to."""
    if task.is_chief:
        return train(task, FOREVER, {"directory": directory})
    with tf.device(task.device_setter):
        step = tf.train.get_or_create_global_step()
    with rtf.ResilientMonitoredSession(task.master, True, directory, save_checkpoint_secs=None) as sess:
        return sess.run(step)


@slow
def test_an_evaluation_does_not_overwrite_a_live_run(make_cluster):
    cluster = make_cluster(ps=1)
    cluster.start(_evaluate, (str(cluster.shared / "run"),), only=["ps:0", "worker:0"])
    cluster.wait_for_step(20)
    cluster.restart("worker:1")
    assert (
        "would overwrite the run that /job:worker/task:0 is training"
        in cluster.wait_for_exit("worker:1").error
    )
    (cluster.shared / "stop").touch()
    trained = cluster.wait_for_exit("worker:0").value["state"]["global_step"]
    cluster.restart("worker:1")
    assert cluster.wait_for_exit("worker:1").value == trained
    assert cluster.result().steps_lost == 0


def _stock_chief(task):
    if task.is_chief:
        os.environ["RESILIENT_TF_DISABLE"] = "1"
    return train(task, FOREVER, {"directory": None})


@slow
def test_our_worker_runs_beside_a_stock_chief(cluster):
    cluster.start(_stock_chief)
    all_step(cluster)
    assert finish(cluster)["worker:1"].value["state"]["global_step"] > 0


def _second_chief(task):
    task.is_chief = True
    return train(task, FOREVER, {"directory": None})


@slow
def test_the_newer_of_two_chiefs_wins(make_cluster):
    cluster = make_cluster(ps=1)
    cluster.start(_second_chief, only=["ps:0", "worker:0"])
    cluster.wait_for_step(10)
    cluster.restart("worker:1")
    assert "Pass is_chief=True on one task only" in cluster.wait_for_exit("worker:0").error
    cluster.wait_for_step(task="worker:1")
    assert cluster.result().steps_lost == 0


@slow
def test_a_job_whose_variables_live_on_the_chief(make_cluster):
    cluster = make_cluster(ps=0)
    cluster.start(_on_workers_only)
    all_step(cluster)
    cluster.wait_until((cluster.disk("worker:0") / "checkpoints" / "checkpoint").exists)
    cluster.restart("worker:0")
    cluster.wait_for_log("worker:1", "recovered in")
    all_step(cluster)
    assert "Resuming from" in finish(cluster)["worker:0"].log


def _on_workers_only(task):
    task.device_setter = tf.train.replica_device_setter(1, "/job:worker", f"/job:worker/task:{task.index}")
    return train(task)


def _default_device_setter(task):
    """Its ops name the worker job but no task."""
    task.device_setter = tf.train.replica_device_setter(cluster=task.cluster)
    return train(task, FOREVER, {"own_steps": {"worker:2": 3}})


@slow
def test_a_recovery_does_not_wait_for_a_worker_that_has_finished(make_cluster):
    cluster = make_cluster(ps=1, workers=3)
    cluster.start(_default_device_setter)
    assert cluster.wait_for_exit("worker:2").status == 0
    all_step(cluster)
    reset_and_recover(cluster, witness="worker:1")
    all_step(cluster)
    assert finish(cluster).steps_lost == 0


def _end_badly(task, how):
    model = build(task)
    supervisor = rtf.Supervisor(logdir="checkpoints")
    sess = supervisor.prepare_or_wait_for_session(task.master)
    for _ in range(9):
        sess.run(model["train_op"])
    if how == "exit":
        raise SystemExit(1)
    caught = []
    signal.signal(signal.SIGTERM, lambda *_: caught.append(True))
    os.kill(os.getpid(), signal.SIGTERM)
    while not (caught and preemption.was_signalled()):
        time.sleep(0.01)
    supervisor.stop()


@slow
@pytest.mark.parametrize("how", ["exit", "own_sigterm_handler"])
def test_a_run_that_was_cut_short_is_not_marked_finished(make_cluster, how):
    cluster = make_cluster(ps=1, workers=1)
    cluster.run(_end_badly, (how,), check=False)
    assert cluster.run(train, (0,))["worker:0"].value["first_step"] == 9
