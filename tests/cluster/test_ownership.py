"""Live state and snapshots belong to one run."""

import os
import shutil
import tempfile

import pytest

import resilient_tf as rtf
from resilient_tf.runtime.compat import tf

from .programs import FOREVER, all_step, build, finish, spooled, start, train, wait_for_snapshot

slow = pytest.mark.slow


def test_a_directory_put_back_from_a_backup_beats_the_snapshots_since(make_cluster, tmp_path):
    cluster = make_cluster(ps=1, workers=1)
    directory, backup = cluster.disk("worker:0") / "checkpoints", tmp_path / "backup"
    start(cluster, workers=1, arguments={"save_checkpoint_steps": 10**6})
    cluster.wait_until(lambda: (directory / "checkpoint").exists())
    cluster.terminate("worker:0")
    cluster.wait_for_exit("worker:0")
    shutil.copytree(directory, backup)
    saved = int(tf.train.load_variable(str(backup), "global_step"))
    cluster.stop()

    start(cluster, workers=1, arguments={"save_checkpoint_steps": 50})
    cluster.wait_until(lambda: not tf.train.latest_checkpoint(str(directory)).endswith(f"-{saved}"))
    wait_for_snapshot(cluster)
    cluster.stop()
    shutil.rmtree(directory)
    shutil.copytree(backup, directory)
    assert spooled(cluster)[-1]["step"] > saved
    start(cluster, workers=1)
    assert finish(cluster)["worker:0"].value["first_step"] == saved


def _evaluate_beside(task):
    """The trainer's process also evaluates its directory, in a session of its own that saves a best model."""
    model, spool = build(task), rtf.Options(spool_dir="spool")

    def snapshots():
        return set(tf.io.gfile.glob("spool/*/*/snapshot.json"))

    with rtf.ResilientMonitoredSession(task.master, checkpoint_dir="run", resilience=spool) as sess:
        while len(snapshots()) < 2:
            sess.run(model["train_op"])
        assert rtf.latest_checkpoint("run")
        with tf.Graph().as_default():
            weight = tf.get_variable("weight", [3])
            small = rtf.Options(spool_dir="spool", spool_max_bytes=40)
            supervisor = rtf.Supervisor(logdir="run", save_model_secs=0, summary_op=None, resilience=small)
            with supervisor.managed_session(start_standard_services=False) as evaluation:
                evaluation.run(weight)
                supervisor.saver.save(evaluation, "best/model")
        return len(snapshots())


def test_an_evaluator_on_the_same_machine_leaves_the_trainers_snapshots(make_cluster):
    assert make_cluster(workers=1).run(_evaluate_beside)["worker:0"].value >= 2


def _trials(task):
    firsts = []
    for trial in (1.0, 2.0, 3.0):
        with tf.Graph().as_default(), tf.device(task.device_setter):
            weight = tf.get_variable("weight", initializer=trial)
            train_op = tf.train.GradientDescentOptimizer(1.0).minimize(weight)
            try:
                with rtf.ResilientMonitoredSession(task.master) as sess:
                    firsts.append(sess.run(weight))
                    sess.run(train_op)
                    if trial == 2.0:
                        raise ArithmeticError("diverged")
            except ArithmeticError:
                continue
    return firsts


def test_a_trial_that_the_script_gave_up_is_not_adopted_by_the_next(make_cluster):
    chief = make_cluster(ps=1, workers=1).run(_trials)["worker:0"]
    assert chief.value == [1.0, 2.0, 3.0]
    assert chief.log.count("Overwriting the live state") == 1


def _train_in_a_new_directory(task):
    return train(task, FOREVER, {"directory": os.path.relpath(tempfile.mkdtemp(dir="."))})


def test_a_chief_with_a_new_directory_adopts_a_run_that_is_being_trained(cluster):
    cluster.start(_train_in_a_new_directory)
    all_step(cluster)
    reached = cluster.wait_for_step(30)
    cluster.restart("worker:0")
    all_step(cluster)
    result = finish(cluster)
    assert result["worker:0"].value["first_step"] >= reached and result.steps_lost == 0


@slow
def test_with_nobody_training_it_starts_afresh_and_says_so(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_train_in_a_new_directory)
    cluster.wait_for_step(30)
    cluster.restart("worker:0")
    cluster.wait_for_log("worker:0", "Overwriting the live state")
    assert finish(cluster)["worker:0"].value["first_step"] == 0
