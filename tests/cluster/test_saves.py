"""A save holds what its caller thinks, and what was captured reaches the directory."""

import os
import signal
import threading
import time

import pytest

import resilient_tf as rtf
from resilient_tf.checkpoint.capture import Capture
from resilient_tf.runtime.compat import tf
from resilient_tf.storage import local
from tests.waiting import wait_until

from .programs import FOREVER, all_step, build, finish, impatient, start, train, wait_for_snapshot

slow = pytest.mark.slow


def checkpoints(directory, key="global_step"):
    """The value in each checkpoint, by the step in its name."""
    prefixes = (str(path)[: -len(".index")] for path in directory.glob("*.index"))
    return {int(each.rpartition("-")[2]): tf.train.load_variable(each, key) for each in prefixes}


def _late_captures():
    """Gives a capture that is not waited for every chance to see a later state."""
    save = Capture.save
    Capture.save = lambda *arguments: time.sleep(0.05) or save(*arguments)


def _swapping(task, how):
    model = build(task)
    with tf.device(task.device_setter):
        served = tf.get_variable("served", initializer=1.0, trainable=False)
    swap_in, swap_out = served.assign(100.0), served.assign(1.0)

    class Subclass(tf.train.CheckpointSaverHook):
        def _save(self, session, step):
            session.run(swap_in)
            super()._save(session, step)
            session.run(swap_out)

    class Around(tf.train.SessionRunHook):
        """Swaps before or after the stock hook has its turn."""

        def __init__(self, op):
            self.after_create_session = lambda session, _: session.run(op)
            self.after_run = lambda context, _: context.session.run(op)
            self.end = lambda session: session.run(op)

    kind = Subclass if how == "subclass" else tf.train.CheckpointSaverHook
    hook = kind("run", save_steps=20, saver=tf.train.Saver(max_to_keep=None))
    hooks = [hook] if how == "subclass" else [Around(swap_in), hook, Around(swap_out)]
    with rtf.ResilientMonitoredSession(task.master, task.is_chief, chief_only_hooks=hooks) as sess:
        while not os.path.exists(os.environ["STOP_FILE"]):
            sess.run(model["train_op"])
            time.sleep(0.005)


@pytest.mark.long
@pytest.mark.parametrize("how", ["subclass", "other hooks"])
def test_weights_that_are_swapped_in_around_a_save_are_what_it_holds(make_cluster, how):
    cluster = make_cluster(ps=1, setup=_late_captures)
    cluster.start(_swapping, (how,))
    all_step(cluster)
    cluster.wait_for_step(cluster.step + 400)
    finish(cluster)
    values = checkpoints(cluster.disk("worker:0") / "run", "served")
    assert len(values) > 3 and set(values.values()) == {100}


def _last_save_meets_a_fault(task, how):
    model, recovered = build(task), threading.Event()
    options = rtf.Options(on_recover=lambda _: recovered.set(), snapshot_budget=0.03 * task.attempt)

    def meet_the_fault():
        if not task.attempt:
            task.report("ready")
            recovered.wait()

    if how == "hook":

        class Listener(tf.train.CheckpointSaverListener):
            def before_save(self, session, step):
                if step == 50:
                    meet_the_fault()

        saving = tf.train.CheckpointSaverHook(
            "run", save_steps=30, saver=tf.train.Saver(), listeners=[Listener()]
        )
        with rtf.ResilientMonitoredSession(
            task.master, True, "run", hooks=[saving], save_checkpoint_secs=None, resilience=options
        ) as sess:
            for _ in range(50 - sess.run(model["step"])):
                sess.run(model["train_op"])
        return
    supervisor = rtf.Supervisor(logdir="run", save_model_secs=0, resilience=options)
    sess = supervisor.prepare_or_wait_for_session(task.master)
    for step in range(sess.run(model["step"]) + 1, 51):
        sess.run(model["train_op"])
        if step == 30:
            supervisor.saver.save(sess, "run/model.ckpt", step)
    supervisor.stop()
    meet_the_fault()
    supervisor.saver.save(sess, "run/model.ckpt", 50)


@pytest.mark.long
@pytest.mark.parametrize("how", ["hook", "after the stop"])
def test_a_last_save_that_spans_a_rollback_takes_its_true_name_and_the_run_is_not_finished(make_cluster, how):
    cluster = make_cluster(workers=1)
    cluster.start(_last_save_meets_a_fault, (how,))
    cluster.wait_until(lambda: cluster.result()["worker:0"].reports)
    cluster.restart("ps:1")
    assert "the run has not finished" in cluster.wait_for_exit("worker:0").error
    directory = cluster.disk("worker:0") / "run"
    assert 50 not in checkpoints(directory) and not list(directory.glob(".*finished"))
    cluster.restart("worker:0")
    assert cluster.wait_for_exit("worker:0").status == 0
    held = checkpoints(directory)
    assert 50 in held and all(name == step for name, step in held.items())


@pytest.mark.parametrize("wrapper", ["monitored", pytest.param("supervisor", marks=slow)])
def test_giving_up_publishes_the_newest_snapshot(make_cluster, wrapper):
    cluster = make_cluster(workers=1, env=impatient(1))
    start(cluster, workers=1, wrapper=wrapper)
    safe = wait_for_snapshot(cluster)
    cluster.kill("ps:0")
    assert "RecoveryFailedError" in cluster.wait_for_exit("worker:0").error
    name, step = max(checkpoints(cluster.disk("worker:0") / "checkpoints").items())
    assert name == step >= safe


def _with_an_upload_that_stalls(task):
    link_or_copy = local._link_or_copy

    def stall(source, target):
        if ".data-" in source and os.path.exists("checkpoints/checkpoint") and not task.reported:
            task.reported = True
            task.report("stalled")
            wait_until(lambda: False, timeout=600)
        link_or_copy(source, target)

    task.reported, local._link_or_copy = False, stall
    train(task, FOREVER, {"arguments": {"save_checkpoint_steps": 20}})


def test_the_save_after_sigterm_does_not_wait_behind_an_upload(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_with_an_upload_that_stalls)
    cluster.wait_until(lambda: "stalled" in cluster.result()["worker:0"].reports)
    cluster.wait_for_step(cluster.step + 5)
    cluster.signal("worker:0", signal.SIGTERM)
    assert cluster.wait_for_exit("worker:0").status == 143
    directory = cluster.disk("worker:0") / "checkpoints"
    assert tf.train.load_variable(str(directory), "global_step") == len(cluster.result().steps)


def _keeps_only_its_best(task):
    model, best = build(task), tf.train.Saver(max_to_keep=1)
    supervisor = rtf.Supervisor(logdir="run", saver=best, save_model_secs=0)
    with supervisor.managed_session(task.master) as sess:
        sess.run(model["train_op"])
        if task.attempt != 1:
            best.save(sess, "run/model.ckpt", model["step"])
        while task.attempt < 2:
            sess.run(model["train_op"])
            time.sleep(0.005)


def test_a_save_that_the_script_did_not_ask_for_pushes_out_none_of_its_own(make_cluster):
    cluster = make_cluster(ps=1, workers=1)
    directory = cluster.disk("worker:0") / "run"
    cluster.start(_keeps_only_its_best)
    for _ in range(2):
        cluster.wait_for_step(cluster.step + 10)
        cluster.signal("worker:0", signal.SIGTERM)
        assert cluster.wait_for_exit("worker:0").status == 143
        assert set(checkpoints(directory)) == {1, len(cluster.result().steps)}
        cluster.restart("worker:0")
    assert cluster.wait_for_exit("worker:0").status == 0
    assert set(checkpoints(directory)) == {len(cluster.result().steps)}
