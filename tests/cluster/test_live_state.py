"""While every parameter server holds the run, a fault costs no step."""

import signal
import time

import psutil
import pytest

import resilient_tf as rtf
from resilient_tf.runtime.compat import tf

from .programs import (
    STOCK,
    all_step,
    build,
    die_of_a_reset,
    finish,
    impatient,
    reset_and_recover,
    reset_until,
    start,
)

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("ps:0", {}),
        ("worker:0", {"resource": True}),
        ("ps:1", {"wrapper": "supervisor"}),
    ],
)
def test_a_reset_costs_no_step(cluster, task, settings):
    start(cluster, **settings)
    reset_and_recover(cluster, task)
    all_step(cluster)
    result = finish(cluster)
    assert result.steps_lost == 0
    (event,) = result["worker:0"].value["recoveries"]
    assert (event["action"], event["steps_lost"]) == ("rejoin", 0)
    assert result["worker:0"].log.count("recovered in") == 1


@slow
def test_stock_rolls_back_after_a_reset(make_cluster):
    cluster = make_cluster(workers=1, private_disks=False, env=STOCK)
    start(cluster, workers=1, until=60)
    reset_until(cluster, "ps:0", lambda: cluster.result().steps_lost)
    assert finish(cluster).steps_lost >= 59


@slow
def test_a_stock_supervisor_dies_of_a_reset(make_cluster):
    cluster = make_cluster(workers=1, private_disks=False, env=STOCK)
    start(cluster, workers=1, wrapper="supervisor")
    assert die_of_a_reset(cluster) in ("UnavailableError", "AbortedError")


def test_a_restarted_chief_adopts_the_live_state_even_on_a_new_disk(cluster):
    start(cluster)
    cluster.kill("worker:0")
    cluster.wipe("worker:0")
    killed_at = cluster.step
    cluster.wait_for_step(killed_at + 10, task="worker:1")
    cluster.restart("worker:0")
    all_step(cluster)
    result = finish(cluster)
    assert result.steps_lost == 0
    assert result["worker:0"].value["first_step"] >= killed_at + 10
    assert "Adopted the live state" in result["worker:0"].log
    assert result["worker:1"].value["recoveries"] == []


@pytest.mark.parametrize("task", ["ps:0", pytest.param("worker:0", marks=slow)])
def test_a_connection_that_stays_dead_after_a_silence_is_cut(cluster, task):
    start(cluster)
    cluster.silence(task, stay_dead=True)
    if task == "ps:0":
        cluster.wait_for_log("worker:0", "which is silent")
        assert "/job:ps/task:0" in cluster.result()["worker:0"].log
    else:
        cluster.wait_for_log("worker:0", "the cluster: its tasks are busy", timeout=30)
    cluster.heal(task)
    cluster.wait_for_log("worker:0", "recovered in")
    all_step(cluster)
    assert finish(cluster).steps_lost == 0


@slow
@pytest.mark.parametrize("fault", ["silence", "kill"])
def test_it_gives_up_at_the_deadline_and_names_the_task(make_cluster, fault):
    cluster = make_cluster(workers=1, env=impatient(2))
    start(cluster, workers=1)
    getattr(cluster, fault)("ps:1")
    ended = cluster.wait_for_exit("worker:0")
    assert ended.status == 1
    assert "RecoveryFailedError" in ended.error
    assert f"/job:ps/task:1 ({cluster.address('ps:1')})" in ended.error


@slow
def test_a_throttled_link_only_slows_the_job(make_cluster):
    cluster = make_cluster(ps=1, workers=1)
    start(cluster, workers=1)
    cluster.throttle("ps:0", 2_000)
    cluster.wait_for_step(cluster.step + 2)
    cluster.heal("ps:0")
    result = finish(cluster)
    assert max(step.ended - step.started for step in result.steps) > 0.3
    assert result["worker:0"].value["recoveries"] == []


def _slow_step(task):
    model = build(task)
    calls = []
    with tf.device("/job:worker/task:0"):
        nap = tf.py_func(lambda: calls.append(time.sleep(7)), [], [])
    # One thread runs all ops, so the heartbeat's ops have to wait for the nap too.
    config = tf.ConfigProto(inter_op_parallelism_threads=1)
    events = []
    options = rtf.Options(retry=rtf.RetryPolicy(give_up_after_secs=1), on_event=events.append)
    with rtf.ResilientMonitoredSession(task.master, config=config, resilience=options) as sess:
        sess.run([nap, model["train_op"]])
    return len(calls), [event.kind for event in events if event.kind == "recovery"]


@slow
def test_a_slow_step_is_never_cancelled(make_cluster):
    assert make_cluster(ps=1, workers=1).run(_slow_step)["worker:0"].value == [1, []]


@slow
def test_a_worker_waits_for_a_late_chief_and_a_late_server(cluster):
    start(cluster, only=["ps:0", "worker:1"])
    cluster.wait_for_log("worker:1", f"/job:ps/task:1 ({cluster.address('ps:1')}), which refuses")
    cluster.restart("ps:1")
    cluster.restart("worker:0")
    all_step(cluster)
    assert finish(cluster).steps_lost == 0


def _pause_in(task, phase):
    """Stops once inside init_fn or local_init_op, until the link to the server has been reset."""
    model = build(task)
    tries = []

    def pause(*_):
        tries.append(None)
        if len(tries) == 1:
            task.report("paused")
            while not tf.io.gfile.exists(f"{task.disk}/go"):
                time.sleep(0.01)
        return 0

    if phase == "init_fn":
        scaffold = tf.train.Scaffold(init_fn=lambda _, sess: (pause(), sess.run(model["step"])))
    else:
        with tf.device("/job:worker/task:0"):
            paused = tf.py_func(pause, [], tf.int64)
        with tf.device("/job:ps/task:0"):
            scaffold = tf.train.Scaffold(local_init_op=tf.identity(paused).op)
    with rtf.ResilientMonitoredSession(task.master, scaffold=scaffold) as sess:
        for _ in range(5):
            sess.run(model["train_op"])
        return len(tries), sess.run(model["step"])


@pytest.mark.parametrize("phase", ["init_fn", "local_init_op"])
def test_a_server_lost_during_start_up_is_recovered(make_cluster, phase):
    cluster = make_cluster(workers=1)
    cluster.start(_pause_in, (phase,))
    cluster.wait_until(lambda: cluster.result()["worker:0"].reports)
    cluster.restart("ps:0")
    (cluster.disk("worker:0") / "go").touch()
    assert cluster.wait()["worker:0"].value == [2, 5]


def _bugs(task):
    model = build(task)
    with tf.device("/job:ps/task:0"):
        values = tf.placeholder(tf.float32)
        never_initialised = tf.Variable(1.0, collections=[])
        fetches = {
            "shape": tf.reshape(values, [5]),
            "nan": tf.check_numerics(tf.log(-values), "the loss"),
            "uninitialised": never_initialised + 1,
        }
    retries, raised = [], {}
    options = rtf.Options(retry=rtf.RetryPolicy(on_retry=lambda *details: retries.append(details)))
    with rtf.ResilientMonitoredSession(task.master, resilience=options) as sess:
        retries.clear()
        for name, fetch in fetches.items():
            try:
                sess.run(fetch, {values: [1.0, 2.0]})
            except tf.errors.OpError as error:
                raised[name] = type(error).__name__
        sess.run(model["train_op"])
    return raised, len(retries)


def test_a_bug_reaches_the_caller_with_no_retry(make_cluster):
    raised, retries = make_cluster(workers=1).run(_bugs)["worker:0"].value
    assert raised["shape"] == raised["nan"] == "InvalidArgumentError"
    assert raised["uninitialised"] in ("FailedPreconditionError", "NotFoundError")
    assert retries == 0


@slow
def test_ctrl_c_ends_a_blocked_step_and_the_next_chief_restarts(make_cluster):
    cluster = make_cluster(workers=1)
    start(cluster, workers=1)
    cluster.signal("worker:0", signal.SIGINT)
    assert "KeyboardInterrupt" in cluster.wait_for_exit("worker:0").log
    cluster.restart("worker:0")
    cluster.wait_for_log("worker:0", "Resuming from checkpoint model.ckpt-0")
    cluster.wait_for_step()
    cluster.silence("ps:0")
    cluster.wait_for_log("worker:0", "which is silent")
    cluster.signal("worker:0", signal.SIGINT)
    assert cluster.wait_for_exit("worker:0").log.count("KeyboardInterrupt") >= 2


@slow
def test_threads_and_descriptors_stay_bounded(make_cluster):
    cluster = make_cluster(workers=1)
    start(cluster, workers=1)
    chief = psutil.Process(cluster.result()["worker:0"].pid)

    def strike(times):
        for index in range(times):
            recoveries = cluster.result()["worker:0"].log.count("recovered in")
            reset_and_recover(cluster) if index % 3 else cluster.restart("ps:1")
            cluster.wait_until(lambda: cluster.result()["worker:0"].log.count("recovered in") > recoveries)  # noqa: B023
            cluster.wait_for_step()

    strike(4)
    threads, descriptors = chief.num_threads(), chief.num_fds()
    strike(12)
    cluster.wait_until(
        lambda: chief.num_threads() <= threads + 6 and chief.num_fds() <= descriptors + 6, timeout=20
    )
    assert len(finish(cluster)["worker:0"].value["recoveries"]) >= 16
