"""Unchanged scripts under `resilient-tf run`."""

import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from resilient_tf.runtime.compat import tf
from resilient_tf.testing import Script, at_step
from tests.stores import s3_url  # noqa: F401

from .programs import all_step, die_of_a_reset, impatient, reset_and_recover, wait_for_snapshot

slow = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"
PS_EXIT = {"RESILIENT_TF_PS_EXIT": "1"}


def example(name, *args, **more):
    return Script(EXAMPLES / f"like_{name}.py", args, flags=True, **more)


def saved(directory, name="global_step"):
    return tf.train.load_variable(str(directory), name)


def test_inception_outlives_a_reset_and_its_chief_and_every_task_exits(cluster):
    faults = [at_step(40).reset("ps:0", seconds=0.3), at_step(80).kill("worker:0")]
    env = {**PS_EXIT, "RESILIENT_TF_ROOT": cluster.shared}
    result = cluster.run(example("inception", "--steps=120"), faults=faults, env=env)
    assert result.steps_lost == 0
    assert [cluster.wait_for_exit(task).status for task in cluster.tasks] == [0, 0, 0, 0]
    assert saved(cluster.shared / "imagenet_train") >= 120
    assert abs(saved(cluster.shared / "imagenet_train", "weights/ExponentialMovingAverage") - 1).max() < 0.3


def test_the_plain_loop_outlives_a_reset_its_chief_and_a_server(cluster):
    cluster.start(Script(EXAMPLES / "plain_loop.py", ["--steps=1000000000"], flags=True))
    all_step(cluster)
    cluster.wait_until((cluster.disk("worker:0") / "plain_train" / "checkpoint").exists)
    reset_and_recover(cluster)
    cluster.restart("worker:0")
    assert "Skipping the script's restore" in cluster.wait_for_log("worker:0", "Adopted the live state")
    safe = wait_for_snapshot(cluster)
    assert cluster.result().steps_lost == 0
    cluster.restart("ps:1")
    cluster.wait_for_log("worker:0", "went back to a snapshot")
    all_step(cluster)
    assert cluster.step >= safe
    logs = {task: cluster.result()[task].log for task in cluster.tasks}
    assert "only serves" in logs["ps:0"]
    assert [logs[task].count("is protected against") for task in ("worker:0", "worker:1")] == [2, 1]


@slow
@pytest.mark.parametrize("counter", ["local", "global"])
def test_euler_keeps_its_count_of_finished_workers(cluster, counter):
    cluster.start(example("euler", "--steps=1200", f"--counter={counter}"))
    cluster.wait_for_log("worker:1", "finished as number 1")
    reset_and_recover(cluster)
    cluster.restart("worker:0")
    result = cluster.wait()
    assert "finished as number 2" in result["worker:0"].log
    assert result.steps_lost == 0
    assert saved(cluster.disk("worker:0") / "ckpt", "embeddings").shape == (100, 8)


@pytest.mark.long
@pytest.mark.parametrize("counter", ["local", pytest.param("global", marks=slow)])
def test_eulers_count_of_finished_workers_outlives_its_server(cluster, counter):
    cluster.start(
        example("euler", "--steps=1200", f"--counter={counter}"), env={"RESILIENT_TF_SNAPSHOT_BUDGET": 1e-4}
    )
    cluster.wait_for_log("worker:1", "finished as number 1")
    for server in ("ps:0", "ps:1"):
        cluster.restart(server)
    result = cluster.wait()
    assert "finished as number 2" in result["worker:0"].log and result.steps_lost


def _pretrain(directory):
    with tf.Graph().as_default(), tf.Session() as sess:
        sess.run(tf.get_variable("backbone", initializer=[[50.0]] * 4).initializer)
        tf.train.Saver().save(sess, str(directory / "pretrained"), write_state=False)


@pytest.mark.long
def test_object_detection_warm_starts_and_trains_through_resets(cluster):
    _pretrain(cluster.disk("worker:0"))
    cluster.start(example("object_detection", "--fine_tune_checkpoint=pretrained", "--steps=700"))
    all_step(cluster)
    reset_and_recover(cluster)
    result = cluster.wait()
    directory = cluster.disk("worker:0") / "training"
    assert result.steps_lost == 0
    assert abs(saved(directory, "weights") - 1).max() < 0.1
    cluster.stop()
    again = cluster.run(example("object_detection", "--steps=1"), only=["ps:0", "ps:1", "worker:0"])
    assert again.steps[0].before >= 700


@slow
def test_stock_object_detection_dies_of_a_reset(make_cluster):
    cluster = make_cluster(workers=1, private_disks=False)
    script = example("object_detection", "--steps=100000", protected=False)
    cluster.start(script)
    cluster.wait_for_step(40)
    assert die_of_a_reset(cluster) in ("UnavailableError", "AbortedError")


@slow
def test_slim_resumes_from_a_root_whose_scheme_tensorflow_lacks(make_cluster, s3_url):  # noqa: F811
    cluster = make_cluster(workers=1, env={**s3_url.env, "RESILIENT_TF_ROOT": s3_url})
    cluster.run(example("object_detection", "--steps=30"))
    cluster.stop()
    cluster.wipe("worker:0")
    assert cluster.run(example("object_detection", "--steps=40")).steps[0].before in (30, 31)


def test_cnn_benchmarks_regroups_with_no_saver(cluster):
    faults = [at_step(40).kill("worker:1"), at_step(80).reset("ps:0", seconds=0.3), at_step(120).kill("ps:1")]
    result = cluster.run(example("cnn_benchmarks"), faults=faults, env=PS_EXIT)
    assert [fault.steps_lost for fault in result.faults[:2]] == [0, 0]
    assert result.step >= 199  # The last two steps may have read the same value.
    assert [cluster.wait_for_exit(task).status for task in cluster.tasks] == [0, 0, 0, 0]


@slow
def test_giving_up_exits_138_and_a_server_dies_of_sigterm_at_once(make_cluster):
    cluster = make_cluster(workers=1, env=impatient(1))
    cluster.start(example("euler", "--steps=1000000"))
    cluster.wait_for_step(10)
    cluster.signal("ps:1", signal.SIGTERM)
    assert cluster.wait_for_exit("ps:1").status == 143
    assert cluster.wait_for_exit("worker:0").status == 138
    assert "with nothing protected" not in cluster.result()["ps:1"].log


ESTIMATOR = """
    import sys
    import tensorflow.compat.v1 as tf

    def model_fn(features, mode):
        loss = tf.reduce_mean(tf.square(features["x"] * (tf.get_variable("w", initializer=3.0) - 1)))
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, predictions={"loss": loss})
        train_op = tf.train.GradientDescentOptimizer(0.01).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def input_fn():
        return tf.data.Dataset.from_tensors({"x": [1.0, 2.0]}).repeat()

    def serving():
        x = tf.placeholder(tf.float32)
        return tf.estimator.export.ServingInputReceiver({"x": x}, {"x": x})

    estimator = tf.estimator.Estimator(model_fn, "model", tf.estimator.RunConfig(save_checkpoints_steps=100))
    exporter = tf.estimator.FinalExporter("final", serving)
    evaluation = tf.estimator.EvalSpec(input_fn, 1, exporters=exporter, start_delay_secs=0, throttle_secs=1)
    tf.estimator.train_and_evaluate(estimator, tf.estimator.TrainSpec(input_fn, max_steps=150), evaluation)
"""


@pytest.mark.estimator
@pytest.mark.parametrize("jobs", [{"chief": 1, "evaluator": 1}, pytest.param({"master": 1}, marks=slow)])
def test_an_estimator_loses_no_step_and_is_evaluated_and_exported(make_cluster, jobs):
    cluster = make_cluster(ps=1, workers=0, other_jobs=jobs)
    script = cluster.shared / "estimator.py"
    script.write_text(textwrap.dedent(ESTIMATOR))
    env = {"RESILIENT_TF_ROOT": cluster.shared / "root"}
    result = cluster.run(Script(script), faults=[at_step(60).reset("ps:0", seconds=0.3)], env=env)
    assert result.steps_lost == 0
    assert saved(cluster.shared / "root" / "model") == 150
    exporter = "evaluator:0" if "evaluator" in jobs else "master:0"
    (export,) = cluster.disk(exporter).glob("model/export/final/*/saved_model.pb")
    assert b"resilient" not in export.read_bytes()
    assert "with nothing protected" not in result[exporter].log


@pytest.mark.long
@pytest.mark.estimator
@pytest.mark.timeout(600)
def test_a_one_epoch_estimator_trains_each_record_once_through_four_faults(make_cluster):
    cluster = make_cluster(other_jobs={"chief": 1, "evaluator": 1}, private_disks=False, env=PS_EXIT)
    path, run, batch = EXAMPLES / "one_epoch_wide_and_deep.py", cluster.shared / "run", 20
    data = f"--data_dir={cluster.shared / 'data'}"
    subprocess.run([sys.executable, path, data, "--prepare"], check=True, capture_output=True)
    cluster.start(Script(path, [data, f"--model_dir={run}", f"--batch_size={batch}", "--step_secs=0.08"]))
    trainers = "chief:0", "worker:0", "worker:1"
    for fault in ("reset", "ps:1", "worker:0", "chief:0"):
        for task in trainers:
            cluster.wait_for_step(cluster.step + 20, task, timeout=120)
        cluster.reset("ps:0", seconds=2) if fault == "reset" else cluster.restart(fault)
    ends = [cluster.wait_for_exit(task, timeout=240) for task in cluster.tasks]
    assert [(end.status, end.error) for end in ends] == [(0, None)] * 6, ends[-1].log[-3000:]
    assert len(cluster.result().faults) == 4 and cluster.result().steps_lost
    assert list(run.glob("export/final/*/saved_model.pb"))
    excess = saved(run, "seen") - 1
    # Worker n has the files, and so the ids, that leave n when divided by three.
    off_by = [abs(excess[index::3]).sum() / batch for index in range(3)]
    print(f"Batches repeated or missed: {off_by}")
    assert max(off_by) <= 4


@pytest.mark.long
@pytest.mark.estimator
@pytest.mark.timeout(600)
def test_an_elastic_estimator_finishes_its_epoch_while_workers_come_and_go(make_cluster):
    cluster = make_cluster(workers=4, other_jobs={"chief": 1}, private_disks=False, env=PS_EXIT)
    path, run, batch = EXAMPLES / "one_epoch_wide_and_deep.py", cluster.shared / "run", 20
    data = f"--data_dir={cluster.shared / 'data'}"
    subprocess.run([sys.executable, path, data, "--prepare"], check=True, capture_output=True)
    flags = [data, f"--model_dir={run}", f"--batch_size={batch}", "--step_secs=0.08", "--elastic"]
    cluster.start(Script(path, flags), only=["ps:0", "ps:1", "chief:0", "worker:0", "worker:1"])
    for task in ("worker:0", "worker:1"):
        cluster.wait_for_step(cluster.step + 20, task, timeout=120)
    cluster.kill("worker:0")
    cluster.terminate("worker:1")
    cluster.restart("worker:2")
    assert [cluster.wait_for_exit(task, timeout=240).status for task in ("chief:0", "worker:2")] == [0, 0]
    assert {step.task for step in cluster.result().steps} == {"chief:0", "worker:0", "worker:1", "worker:2"}
    excess = saved(run, "seen") - 1
    print(f"Records repeated: {excess.sum()}")
    assert excess.min() == 0 and excess.sum() <= 10 * batch
