"""Hosts that freeze, lose their network, or come back at another address. A dead one answers nothing."""

import os
import time

import pytest

import resilient_tf as rtf
from resilient_tf.runtime.compat import tf
from resilient_tf.testing import hosts

from . import one_epoch
from .programs import all_step, build, finish, impatient, start, wait_for_snapshot
from .test_outages import ask  # noqa: F401

IS_OLD = tf.__version__.startswith("1.")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(hosts.why_unavailable() is not None, reason=hosts.why_unavailable() or ""),
]


@pytest.fixture
def cluster(make_cluster):
    made = make_cluster(separate_hosts=True, setup=rtf.install)
    start(made, directory=str(made.shared / "run"))
    wait_for_snapshot(made)
    return made


def wait_until_healed(cluster):
    cluster.wait_until(lambda: all(fault.ended for fault in cluster.result().faults))
    all_step(cluster)


def test_faults_that_pass_cost_no_step(cluster):
    for strike in (
        lambda: cluster.freeze("ps:1", 6),
        lambda: cluster.unplug("ps:0", 6),
        lambda: cluster.partition("worker:1", "ps:1", 6),
        lambda: cluster.partition("ps:0", "ps:1", 6),
        lambda: cluster.unplug("worker:0", 6),
    ):
        strike()
        wait_until_healed(cluster)
    result = finish(cluster)
    assert len(result.faults) == 5 and result.steps_lost == 0
    held = [each for each in result.steps if 1 < each.ended - result.faults[1].started < 5]
    assert not held and "Waiting for /job:ps/task:0 (ps-0:2222)" in result["worker:0"].log


@pytest.mark.parametrize(("task", "fault"), [("ps:1", "freeze"), ("ps:0", "unplug"), ("worker:0", "unplug")])
def test_a_host_is_replaced_at_another_address(cluster, task, fault):
    reached = cluster.step
    getattr(cluster, fault)(task)
    cluster.replace(task)
    all_step(cluster)
    cluster.wait_for_step(reached + 100)
    result = finish(cluster)
    assert len(result[task].statuses) == 2
    assert "went back to" in result["worker:0"].log if task.startswith("ps") else result.steps_lost == 0


def test_a_frozen_chief_that_wakes_beside_its_replacement_stops(cluster):
    cluster.freeze("worker:0")
    cluster.replace("worker:0")
    all_step(cluster)
    cluster.heal("worker:0")
    cluster.wait_until(lambda: cluster.result()["worker:0"].statuses[0] is not None, timeout=60)
    assert "has been replaced" in cluster.result()["worker:0"].log
    all_step(cluster)
    assert finish(cluster).steps_lost == 0


@pytest.mark.parametrize("task", ["ps:0", "ps:1"])
def test_all_tasks_leave_a_replaced_server_that_still_answers(make_cluster, task):
    cluster = make_cluster(separate_hosts=True, setup=rtf.install)
    one_epoch.start(cluster, "one-shot", pauses=(0.05, 0.05))
    one_epoch.wait_for_batches(cluster, 20)
    wait_for_snapshot(cluster)
    cluster.replace(task)
    assert "went back to" in cluster.wait(timeout=120)["worker:0"].log
    assert all(repeated <= 5 and not skipped for repeated, skipped in one_epoch.tally(cluster))


def _count_tries(task, directory):
    """Each try at a step counts, and then sends a value from the second server to the first."""
    with tf.device("/job:ps/task:0"):
        step, tries = tf.train.get_or_create_global_step(), tf.Variable(0)
    with tf.device("/job:ps/task:1"):
        one = tf.Variable(1, dtype=tf.int64)
        with tf.control_dependencies([tries.assign_add(1)]):
            increment = one * one
    with tf.device("/job:ps/task:0"):
        train_op = tf.assign_add(step, increment)
    with rtf.ResilientMonitoredSession(task.master, task.is_chief, directory) as sess:
        while not os.path.exists(os.environ["STOP_FILE"]):
            sess.run(train_op)
            time.sleep(0.01)
        return sess.run(tries) - sess.run(step)


def test_steps_wait_for_a_stock_server_that_still_calls_a_replaced_one(make_cluster, ask):  # noqa: F811
    quick_look_ups = {"TF_GRPC_DEFAULT_OPTIONS": "grpc.dns_min_time_between_resolutions_ms=500"}
    cluster = make_cluster(workers=1, separate_hosts=True, env=quick_look_ups)
    run = cluster.shared / "run"
    cluster.start(_count_tries, (str(run),))
    cluster.wait_for_step(30)
    wait_for_snapshot(cluster)
    cluster.replace("ps:1")
    cluster.wait_for_log("worker:0", "Waiting for /job:ps/task:0 to reach /job:ps/task:1")
    cluster.wait_until(lambda: ask("report", run)["is_held_up"])
    cluster.restart("ps:0")
    all_step(cluster, 1)
    assert finish(cluster).values["worker:0"] <= 5


def _in_lock_step(task, directory):
    model = build(task, coupling="sync")
    hook = model["optimizer"].make_session_run_hook(task.is_chief, num_tokens=0)
    with rtf.ResilientMonitoredSession(task.master, task.is_chief, directory, hooks=[hook]) as sess:
        while not sess.should_stop():
            sess.run(model["train_op"])


def test_a_replaced_chief_leaves_no_call_that_takes_the_next_gradients(make_cluster):
    cluster = make_cluster(separate_hosts=True, setup=rtf.install)
    cluster.start(_in_lock_step, (str(cluster.shared / "run"),))
    cluster.wait_for_step(30)
    cluster.wait_until(lambda: (cluster.shared / "run" / "checkpoint").exists())
    reached = cluster.step
    for strike in (cluster.unplug, cluster.replace):
        strike("ps:0")
        strike("worker:0")
    all_step(cluster)
    cluster.wait_for_step(reached + 50)


def test_a_partition_between_two_servers_shows_and_ends_with_their_names(make_cluster, ask):  # noqa: F811
    cluster = make_cluster(workers=1, separate_hosts=True, setup=rtf.install, env=impatient(15))
    run = cluster.shared / "run"
    start(cluster, workers=1, directory=str(run), coupling="sync")
    cluster.partition("ps:0", "ps:1")
    cluster.wait_until(lambda: ask("report", run)["is_held_up"])
    assert sorted(ask("report", run)["away"]) == ["/job:ps/task:0", "/job:ps/task:1"]
    assert "Mend the network between them" in cluster.wait_for_exit("worker:0", timeout=120).error


def test_a_stock_server_follows_a_move_or_is_named(make_cluster):
    cluster = make_cluster(
        workers=1, separate_hosts=True, env={"RESILIENT_TF_GIVE_UP_AFTER_SECS": 15 if IS_OLD else 120}
    )
    start(cluster, workers=1)
    wait_for_snapshot(cluster)
    cluster.freeze("ps:1")
    cluster.replace("ps:1")
    if IS_OLD:
        assert "another host, restart /job:ps/task:0:" in cluster.wait_for_exit("worker:0", timeout=120).error
    else:  # Its gRPC gives up on the old host by itself.
        cluster.wait_for_log("worker:0", "went back to", timeout=120)
        all_step(cluster, 1)
