"""Only the chief needs the checkpoint directory."""

import os
import random
import time

import fsspec
import numpy as np
import pytest

import resilient_tf as rtf
from resilient_tf.checkpoint.bundle import open_checkpoint
from resilient_tf.runtime.compat import tf
from tests.stores import gcs_url, s3_url  # noqa: F401

from .programs import STOCK, build, finish, start, train

slow = pytest.mark.slow


def resumed_at(cluster, settings, wipe=False, **more):
    """Trains, stops every task, and returns where the first run ended and the second began."""
    first = cluster.run(train, (30, {**settings, "own_steps": {"worker:1": 0}}), **more)
    cluster.stop()
    for task in cluster.tasks if wipe else ():
        cluster.wipe(task)
    second = cluster.run(train, (0, settings), **more)
    assert second["worker:0"].value["state"] == first["worker:0"].value["state"]
    return second["worker:0"].value["first_step"]


@pytest.mark.parametrize(
    ("wrapper", "absolute"),
    [("monitored", False), ("supervisor", True), pytest.param("monitored", True, marks=slow)],
)
def test_a_job_resumes_at_the_exact_step_with_no_shared_disk(cluster, wrapper, absolute):
    directory = os.path.join(cluster.local, "tmp", "train") if absolute else "ckpt"
    assert resumed_at(cluster, {"directory": directory, "wrapper": wrapper, "resource": absolute}) == 30
    assert not [path for task in ("ps:0", "ps:1") for path in cluster.disk(task).glob("**/model.ckpt*")]


@pytest.mark.parametrize("absolute", [False, pytest.param(True, marks=slow)])
def test_stock_cannot(make_cluster, absolute):
    cluster = make_cluster(workers=1, env=STOCK)
    directory = os.path.join(cluster.local, "tmp", "train") if absolute else "ckpt"
    result = cluster.run(train, (30, {"directory": directory}), check=False)
    assert "NotFoundError" in result["worker:0"].error


@pytest.mark.parametrize("wrapper", ["monitored", pytest.param("supervisor", marks=slow)])
def test_with_a_root_it_resumes_after_every_disk_is_wiped(cluster, wrapper):
    env = {"RESILIENT_TF_ROOT": str(cluster.shared / "root")}
    assert resumed_at(cluster, {"directory": "ckpt", "wrapper": wrapper}, wipe=True, env=env) == 30
    lines = [line for line in cluster.result()["worker:0"].log.splitlines() if "resilient_tf:" in line]
    assert str(cluster.shared / "root" / "ckpt") in lines[0]


@slow
@pytest.mark.parametrize(
    ("store", "wrapper"), [("gcs_url", "monitored"), ("s3_url", "monitored"), ("s3_url", "supervisor")]
)
def test_a_bucket_outlives_every_disk(cluster, request, tmp_path, store, wrapper):
    url = request.getfixturevalue(store)
    assert resumed_at(cluster, {"directory": url, "wrapper": wrapper}, wipe=True, env=url.env) == 30
    bucket, path = fsspec.core.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
    copy = tmp_path / "copy"
    copy.mkdir()
    for name in bucket.find(path):
        bucket.get_file(name, str(copy / os.path.basename(name)))
    assert list(copy.glob("*tfevents*"))
    assert (copy / "graph.pbtxt").exists()
    assert tf.train.load_variable(str(copy), "global_step") == 30


@slow
def test_an_outage_of_the_store_costs_no_step(make_cluster, s3_url):  # noqa: F811
    cluster = make_cluster(workers=1)
    with s3_url.flaky() as proxy:
        start(cluster, workers=1, env=proxy.env, directory=s3_url, arguments={"save_checkpoint_secs": 0.5})
        proxy.fail("503", times=10**9)
        cluster.wait_for_log("worker:0", "the save before it is still going on")
        step = cluster.step + 50
        cluster.wait_for_step(step)
        proxy.heal()
        cluster.wait_until(lambda: int((rtf.latest_checkpoint(s3_url) or "-0").rpartition("-")[2]) > step)
        result = finish(cluster)
    assert proxy.fired
    assert (result.steps_lost, result["worker:0"].value["recoveries"]) == (0, [])


def _save_in_a_loop(task):
    model = build(task)
    saver = tf.train.Saver(max_to_keep=2, sharded=True)
    scaffold = tf.train.Scaffold(saver=saver)
    with rtf.ResilientMonitoredSession(task.master, True, "run", scaffold, save_checkpoint_secs=None) as sess:
        while not os.path.exists(os.environ["STOP_FILE"]):
            sess.run(model["train_op"])
            task.report(saver.save(sess, "run/model", global_step=model["step"]))
        saver.save(sess, "run/model", global_step=model["step"])


@slow
def test_a_chief_killed_during_saves_leaves_a_whole_checkpoint(make_cluster):
    cluster, directory = make_cluster(ps=1, workers=1), None
    delays = random.Random(0)
    cluster.start(_save_in_a_loop)
    for _ in range(10):
        saves = len(cluster.result()["worker:0"].reports)
        cluster.wait_until(lambda: len(cluster.result()["worker:0"].reports) > saves)  # noqa: B023
        time.sleep(delays.uniform(0, 0.02))  # Picks the moment within a save.
        cluster.kill("worker:0")
        directory = cluster.disk("worker:0") / "run"
        reported = int(cluster.result()["worker:0"].reports[-1].rpartition("-")[2])
        prefix = tf.train.latest_checkpoint(str(directory))
        with open_checkpoint(prefix) as reader:
            reader.verify()
        assert tf.train.load_variable(prefix, "global_step") >= reported
        cluster.restart("worker:0")
    finish(cluster)
    kept = tf.train.get_checkpoint_state(str(directory)).all_model_checkpoint_paths
    expected = {
        os.path.basename(prefix) + end
        for prefix in kept
        for end in (".index", ".meta", ".data-00000-of-00001")
    }
    assert {path.name for path in directory.iterdir() if "model" in path.name} == expected
    assert len(kept) == 2


def _stock_with_check(task, directory):
    model = build(task)
    hook = rtf.hooks.CheckpointDirCheckHook(directory, master=task.master)
    with tf.train.MonitoredTrainingSession(
        task.master, checkpoint_dir=directory, chief_only_hooks=[hook]
    ) as sess:
        sess.run(model["train_op"])


def test_the_check_hook_names_the_server_that_lacks_the_directory(make_cluster):
    cluster = make_cluster(workers=1)
    error = cluster.run(_stock_with_check, ("ckpt",), check=False)["worker:0"].error
    assert "CheckpointDirUnreachableError" in error
    assert f"/job:ps/task:0 ({cluster.address('ps:0')})" in error
    assert "ckpt" in error
    cluster.run(_stock_with_check, (str(cluster.shared / "ckpt"),))
    assert not list(cluster.directory.glob("**/*probe*"))


@slow
def test_a_model_beyond_the_spool_goes_through_the_servers(make_cluster):
    cluster = make_cluster(workers=1)
    options = {"spool_max_bytes": 10}
    refused = cluster.run(train, (30, {"options": options}), check=False)
    assert "CheckpointDirUnreachableError" in refused["worker:0"].error
    assert "spool_max_bytes" in refused["worker:0"].error
    assert not refused.steps
    cluster.stop()
    assert resumed_at(cluster, {"options": options, "directory": str(cluster.shared / "run")}) == 30


def _warm_start(task, how):
    with tf.Graph().as_default(), tf.Session() as sess:
        sess.run(tf.get_variable("old", initializer=[4.0, 5.0, 6.0]).initializer)
        pretrained = tf.train.Saver(write_version=1 if how == "v1" else 2).save(
            sess, f"{task.disk}/pretrained"
        )
    model = build(task)
    (weight,) = tf.global_variables("weight:0")
    scaffold = None
    if how == "init_from_checkpoint":
        tf.train.init_from_checkpoint(pretrained, {"old": weight})
    else:
        with tf.device("/job:ps/task:0"):
            saver = tf.train.Saver({"old": weight}, write_version=1 if how == "v1" else 2)
        if how != "after":
            scaffold = tf.train.Scaffold(init_fn=lambda _, sess: saver.restore(sess, pretrained))
    with rtf.ResilientMonitoredSession(task.master, scaffold=scaffold) as sess:
        if how == "after":
            saver.restore(sess, pretrained)
        task.report(sess.run(weight))
        for _ in range(10):
            sess.run(model["train_op"])
        task.report(sess.run(weight))
        if task.attempt == 0:
            time.sleep(60)  # Until it is killed.


@pytest.mark.parametrize(
    "how", ["init_fn", *(pytest.param(how, marks=slow) for how in ("init_from_checkpoint", "after", "v1"))]
)
def test_a_warm_start_needs_no_shared_disk_and_never_runs_twice(make_cluster, how):
    cluster = make_cluster(workers=1)
    cluster.start(_warm_start, (how,))
    cluster.wait_until(lambda: len(cluster.result()["worker:0"].reports) == 2)
    cluster.restart("worker:0")
    warm, trained, adopted, _ = cluster.wait()["worker:0"].reports
    assert warm == [4.0, 5.0, 6.0]
    assert not np.allclose(trained, warm)
    assert adopted == trained


@slow
def test_shards_that_stock_left_on_the_server_are_found(make_cluster):
    cluster = make_cluster(ps=1, workers=1)
    (cluster.disk("ps:0") / "checkpoints").mkdir()
    state = cluster.run(train, (30,), env=STOCK)["worker:0"].value["state"]
    cluster.stop()
    assert not list(cluster.disk("worker:0").glob("checkpoints/*.index"))
    assert cluster.run(train, (0,))["worker:0"].value["state"] == state


def _chief_of_its_own(task, directory):
    advance = tf.train.get_or_create_global_step().assign_add(1)
    with rtf.ResilientMonitoredSession(checkpoint_dir=directory, save_checkpoint_secs=0.1) as sess:
        while not os.path.exists(os.environ["STOP_FILE"]):
            sess.run(advance)
            time.sleep(0.005)


@slow
def test_the_older_of_two_chiefs_in_one_directory_stops_at_its_next_commit(make_cluster):
    cluster = make_cluster(ps=0)
    cluster.start(_chief_of_its_own, (str(cluster.shared / "run"),), only=["worker:0"])
    cluster.wait_for_step(10)
    cluster.restart("worker:1")
    assert "SupersededError" in cluster.wait_for_exit("worker:0").error
    cluster.wait_for_step(task="worker:1")
    (cluster.shared / "stop").touch()
    assert cluster.wait_for_exit("worker:1").status == 0
    last = [step for step in cluster.result().steps if step.task == "worker:1"][-1]
    assert tf.train.load_variable(str(cluster.shared / "run"), "global_step") in (last.after, last.after + 1)


def _trainer_and_evaluator(task, directory):
    if task.is_chief:
        return _chief_of_its_own(task, directory)
    step = tf.train.get_or_create_global_step()
    step.assign_add(1)
    with rtf.ResilientMonitoredSession(checkpoint_dir=directory, save_checkpoint_secs=None) as sess:
        sess.run(step)
    with rtf.Supervisor(logdir=directory).managed_session(start_standard_services=False) as sess:
        return sess.run(step)


@slow
def test_an_evaluator_that_never_saves_leaves_the_directory_to_the_trainer(make_cluster):
    cluster = make_cluster(ps=0)
    directory = cluster.shared / "run"
    cluster.start(_trainer_and_evaluator, (str(directory),), only=["worker:0"])
    cluster.wait_for_step(40)
    cluster.restart("worker:1")
    assert cluster.wait_for_exit("worker:1").value > 0
    assert not list(directory.glob("*finished*"))
    assert finish(cluster)["worker:0"].status == 0
