"""Scripts under `resilient-tf run`, beside the same on stock TensorFlow."""

import importlib.util
import os
import textwrap

import numpy as np
import pytest

from resilient_tf.runtime.compat import tf
from resilient_tf.testing import Script
from tests.directory.support import steps

from .programs import wait_for_snapshot

slow = pytest.mark.slow

PRELUDE = """
    import json, os, sys, time
    import tensorflow.compat.v1 as tf

    tf.disable_eager_execution()
    config = json.loads(os.environ["TF_CONFIG"])

    def serve():
        server = tf.train.Server(config["cluster"], config["task"]["type"], config["task"]["index"])
        if config["task"]["type"] == "ps":
            server.join()
        return server.target, tf.train.replica_device_setter(cluster=config["cluster"])
"""


def script(cluster, source, *words, **settings):
    path = cluster.shared / "job.py"
    path.write_text(textwrap.dedent(PRELUDE) + textwrap.dedent(source))
    return Script(path, list(map(str, words)), **settings)


SEVERAL_SAVERS = """
    master, devices = serve()
    folder = sys.argv[1]
    with tf.device(devices):
        step = tf.train.get_or_create_global_step()
        halves = tf.fixed_size_partitioner(2)
        table = tf.get_variable("table", [6, 2], initializer=tf.ones_initializer(), partitioner=halves)
        loss = tf.reduce_sum(tf.convert_to_tensor(table) ** 2)
        train_op = tf.train.AdagradOptimizer(0.1).minimize(loss, step)
    best, part = tf.train.Saver(max_to_keep=1), tf.train.Saver(list(table), max_to_keep=None)
    scaffold = tf.train.Scaffold(saver=tf.train.Saver(max_to_keep=2, sharded=True))
    with tf.train.MonitoredTrainingSession(master, True, folder, scaffold, save_checkpoint_steps=5) as sess:
        plain = sess._sess._sess._sess._sess
        for count in range(1, 18):
            sess.run(train_op)
            if count in (3, 7):
                best.save(plain, folder + "/model.ckpt", step)
            if count % 8 == 0:
                part.save(plain, folder + "/table", step, latest_filename="tables", write_meta_graph=False)
"""


def contents(folder):
    """Each checkpoint's tensors, the other files' names, and what each `checkpoint` file lists."""
    found = {}
    for path in folder.iterdir():
        if path.suffix == ".index":
            reader = tf.train.NewCheckpointReader(str(path)[: -len(".index")])
            found[path.name] = {
                key: reader.get_tensor(key).tolist() for key in reader.get_variable_to_shape_map()
            }
        elif path.name in ("checkpoint", "tables"):
            found[path.name] = path.read_text().replace(f"{folder}/", "")
        elif not path.name.startswith((".resilient_tf.", "resilient_tf.events.", "events.")):
            found[path.name.partition(".data-")[0]] = None
    return found


@pytest.mark.parametrize("has_root", [False, pytest.param(True, marks=slow)])
def test_with_no_fault_a_script_leaves_what_it_leaves_on_stock(make_cluster, has_root):
    cluster = make_cluster(workers=1, private_disks=False)
    stock, ours = cluster.shared / "stock", cluster.shared / "ours"
    env = {"RESILIENT_TF_ROOT": cluster.shared} if has_root else {}
    for _ in range(2):
        cluster.run(script(cluster, SEVERAL_SAVERS, stock, protected=False))
        cluster.stop()
        cluster.wipe("worker:0")
        cluster.run(script(cluster, SEVERAL_SAVERS, "ours" if has_root else ours), env=env)
        cluster.stop()
        assert contents(ours) == contents(stock)
    assert steps(ours) == [7, 8, 16, 24, 25, 32, 33, 34]


NEW_POD = """
    master, devices = serve()
    os.makedirs("run", exist_ok=True)
    with open("run/starts.txt", "a") as file:
        file.write("start\\n")
    state = tf.train.get_checkpoint_state("run")
    for path in state.all_model_checkpoint_paths if state else ():
        with tf.Graph().as_default(), tf.Session() as sess:
            tf.train.import_meta_graph(path + ".meta", clear_devices=True).restore(sess, path)
            print("found", sess.run(tf.train.get_global_step()), tf.train.load_variable(path, "global_step"))
    with tf.device(devices):
        advance = tf.train.get_or_create_global_step().assign_add(1)
    with tf.train.MonitoredTrainingSession(master, True, "run", save_checkpoint_steps=1) as sess:
        sess.run(advance), sess.run(advance)
"""


def test_a_new_pod_sees_the_directory_as_the_last_one_left_it(make_cluster):
    cluster = make_cluster(ps=1, workers=1)
    for _ in range(2):
        result = cluster.run(script(cluster, NEW_POD), env={"RESILIENT_TF_ROOT": cluster.shared / "root"})
        cluster.stop()
        cluster.wipe("worker:0")
    assert all(f"found {step} {step}" in result["worker:0"].log for step in range(3))
    assert (cluster.shared / "root" / "run" / "starts.txt").read_text() == "start\nstart\n"


WARM_START = """
    master, devices = serve()
    folder, how = sys.argv[1:]
    with tf.device(devices):
        step = tf.train.get_or_create_global_step()
        advance = [step.assign_add(1), tf.get_variable("count", initializer=0).assign_add(1)]
    source = "old" if how == "directory" else how == "look-up" and tf.train.latest_checkpoint("old")
    if source:
        tf.train.init_from_checkpoint(source, {"count": "count"})
    print("resumes:", tf.train.latest_checkpoint(folder), tf.train.get_checkpoint_state(folder))
    with tf.train.MonitoredTrainingSession(master, True, folder) as sess:
        print("reached", *sess.run(advance))
"""


@slow
def test_a_new_run_name_is_heeded_before_the_session_opens_and_never_costs_a_warm_start_in_silence(
    make_cluster,
):
    cluster = make_cluster(ps=1, workers=1)
    for folder in ("old", "run"):
        cluster.run(script(cluster, WARM_START, folder, "none"))
    log = cluster.run(script(cluster, WARM_START, "run", "directory"), env={"RESILIENT_TF_RUN": "b"})[
        "worker:0"
    ].log
    assert "resumes: None None" in log and "reached 1 2" in log
    result = cluster.run(
        script(cluster, WARM_START, "new", "look-up"), env={"RESILIENT_TF_RUN": "b"}, check=False
    )
    assert result["worker:0"].status == 1 and "give the checkpoint's own path" in result["worker:0"].log


EVALUATOR_STOPS_TRAINER = """
    master, devices = serve() if config["task"]["type"] != "evaluator" else ("", None)
    if config["task"]["type"] == "evaluator":
        tf.train.load_variable(next(tf.train.checkpoints_iterator("run")), "global_step")
        os.makedirs("run/export")
        with open("run/export/good-enough", "w") as file:
            file.write("yes")
        sys.exit()
    with tf.device(devices):
        advance = tf.train.get_or_create_global_step().assign_add(1)
    with tf.train.MonitoredTrainingSession(master, True, "run") as sess:
        while not os.path.exists("run/export/good-enough"):
            sess.run(advance)
            time.sleep(0.01)
"""


def test_what_an_evaluator_writes_on_its_own_disk_reaches_the_root_and_the_trainer(make_cluster):
    cluster = make_cluster(ps=1, workers=1, other_jobs={"evaluator": 1})
    cluster.run(script(cluster, EVALUATOR_STOPS_TRAINER), env={"RESILIENT_TF_ROOT": cluster.shared / "root"})
    assert (cluster.shared / "root" / "run" / "export" / "good-enough").read_text() == "yes"


EARLY_STOPPING = """
    class Pace(tf.train.SessionRunHook):
        def after_run(self, context, values):
            time.sleep(0.02)

    def model_fn(features, mode):
        rising = tf.get_variable("rising", initializer=0.0)
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, predictions={"y": features["x"] * rising})
        train_op = tf.train.GradientDescentOptimizer(1.0).minimize(-rising, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=rising + 0, train_op=train_op, training_hooks=[Pace()])

    def input_fn():
        return tf.data.Dataset.from_tensors({"x": [1.0]}).repeat()

    def serving():
        x = tf.placeholder(tf.float32)
        return tf.estimator.export.ServingInputReceiver({"x": x}, {"x": x})

    estimator = tf.estimator.Estimator(model_fn, "model", tf.estimator.RunConfig(save_checkpoints_steps=50))
    stop = tf.estimator.experimental.stop_if_no_decrease_hook(estimator, "loss", 10, run_every_secs=1)
    exporter = tf.estimator.LatestExporter("latest", serving, exports_to_keep=1)
    evaluation = tf.estimator.EvalSpec(input_fn, 1, exporters=exporter, start_delay_secs=0, throttle_secs=1)
    tf.estimator.train_and_evaluate(estimator, tf.estimator.TrainSpec(input_fn, 10**6, [stop]), evaluation)
"""


@pytest.mark.estimator
def test_an_estimator_stops_early_on_the_word_of_an_evaluator_with_a_disk_of_its_own(make_cluster):
    cluster = make_cluster(ps=1, workers=0, other_jobs={"chief": 1, "evaluator": 1})
    cluster.start(script(cluster, EARLY_STOPPING), env={"RESILIENT_TF_ROOT": cluster.shared / "root"})
    assert cluster.wait_for_exit("chief:0", timeout=120).status == 0
    exports = cluster.shared / "root" / "model" / "export" / "latest"
    own = cluster.disk("evaluator:0") / "model" / "export" / "latest"
    cluster.wait_until(
        lambda: os.listdir(exports) == os.listdir(own) and list(exports.glob("*/saved_model.pb"))
    )


DYNAMIC_EMBEDDINGS = """
    from tensorflow_recommenders_addons import dynamic_embedding as de

    master, devices = serve()
    how, last_step = sys.argv[1], int(sys.argv[2])
    creator = de.CuckooHashTableCreator(saver=de.FileSystemSaver()) if how == "files" else None
    with tf.device(devices):
        step = tf.train.get_or_create_global_step()
        table = de.get_variable("ids", devices=["/job:ps/task:0"], initializer=0.0, kv_creator=creator)
        key = tf.constant([7], tf.int64)
        with tf.control_dependencies([table.upsert(key, table.lookup(key) + 1)]):
            train_op = step.assign_add(1)
        value = table.lookup(key)
    folder, every = os.path.abspath("tmp/run"), int(sys.argv[3])
    with tf.train.MonitoredTrainingSession(master, True, folder, save_checkpoint_steps=every) as sess:
        while sess.run(train_op) < last_step and not os.path.exists(os.environ["STOP_FILE"]):
            time.sleep(0.005)
        print("step and value:", sess.run(step), int(sess.run(value)))
"""


def reached(result):
    return np.array(result["worker:0"].log.rpartition("step and value:")[2].split()[:2], int).tolist()


needs_addons = pytest.mark.skipif(
    not importlib.util.find_spec("tensorflow_recommenders_addons"), reason="It needs Recommenders-Addons."
)


@needs_addons
@pytest.mark.parametrize("how", ["checkpoint", "files"])
def test_dynamic_embeddings_resume_from_the_root_on_a_new_machine(make_cluster, how):
    cluster = make_cluster(ps=1, workers=1, private_disks=False)
    env = {"RESILIENT_TF_ROOT": cluster.shared / "root"}
    for last_step in (40, 80):
        result = cluster.run(script(cluster, DYNAMIC_EMBEDDINGS, how, last_step, 10), env=env)
        assert reached(result) == [last_step, last_step]
        cluster.stop()
        cluster.wipe("worker:0")
    assert steps(cluster.shared / "root" / "run") == [40, 50, 60, 70, 80]
    log = result["worker:0"].log
    assert "takes stock's route" in log and ("no snapshots" in log) == (how == "files")


@needs_addons
@pytest.mark.parametrize("how", ["checkpoint", "files"])
def test_dynamic_embeddings_go_back_with_the_weights_when_their_server_is_lost(make_cluster, how):
    cluster = make_cluster(ps=1, workers=1, private_disks=False)
    cluster.start(script(cluster, DYNAMIC_EMBEDDINGS, how, 10**6, 10**6 if how == "checkpoint" else 100))
    cluster.wait_for_step(130)
    safe = wait_for_snapshot(cluster) if how == "checkpoint" else 100
    cluster.restart("ps:0")
    cluster.wait_for_log("worker:0", "recovered in")
    first_step = int(
        cluster.result()["worker:0"].log.partition("recovered in")[2].partition("at step ")[2].split(",")[0]
    )
    cluster.wait_for_step(task="worker:0")
    (cluster.shared / "stop").touch()
    step, value = reached(cluster.wait())
    assert first_step >= safe and step == value


SAVES_AT_EXIT = """
    import atexit

    master, devices = serve()
    with tf.device(devices):
        step = tf.train.get_or_create_global_step()
        advance = step.assign_add(1)
    saver = tf.train.Saver()
    atexit.register(lambda: sess.close())
    atexit.register(lambda: saver.save(sess._sess._sess._sess._sess, sys.argv[1] + "/last", 2))
    atexit.unregister(atexit.register(lambda: os._exit(1)))
    sess = tf.train.MonitoredTrainingSession(master, checkpoint_dir=sys.argv[1])
    for _ in range(3):
        sess.run(advance)
"""


@slow
def test_a_script_saves_and_closes_in_its_exit_handlers(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(script(cluster, SAVES_AT_EXIT, cluster.shared / "run", protected=True))
    ended = cluster.wait_for_exit("worker:0")
    # A handler that raises leaves the status as it is, and a traceback through its line.
    assert ended.status == 0 and "in <lambda>" not in ended.log, ended.log
    assert steps(cluster.shared / "run") == [0, 2, 3]


SLOW_EVALUATOR = """
    def model_fn(features, mode):
        rising = tf.get_variable("rising", initializer=0.0)
        train_op = tf.train.GradientDescentOptimizer(1.0).minimize(-rising, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=rising + 0, train_op=train_op)

    def input_fn():
        return tf.data.Dataset.from_tensors([1.0]).repeat()

    class Overtaken(tf.train.SessionRunHook):
        def begin(self):
            if not os.path.exists(f"{model}/model.ckpt-2.index"):
                trainer.train(input_fn, max_steps=2)
            elif sys.argv[2:]:
                raise ValueError(sys.argv[2])

    model, as_evaluator = sys.argv[1], os.environ.pop("TF_CONFIG")
    trainer = tf.estimator.Estimator(model_fn, model, tf.estimator.RunConfig(keep_checkpoint_max=1))
    trainer.train(input_fn, max_steps=1)
    os.environ["TF_CONFIG"] = as_evaluator
    evaluator = tf.estimator.Estimator(model_fn, model)
    evaluation = tf.estimator.EvalSpec(input_fn, 1, hooks=[Overtaken()], start_delay_secs=0, throttle_secs=0)
    tf.estimator.train_and_evaluate(evaluator, tf.estimator.TrainSpec(input_fn, 2), evaluation)
"""


@pytest.mark.estimator
@pytest.mark.parametrize("bug", [[], pytest.param(["a bug"], marks=slow)])
def test_an_evaluator_outlives_the_pruning_of_its_checkpoint_but_not_a_bug(make_cluster, bug):
    cluster = make_cluster(ps=0, workers=0, other_jobs={"chief": 1, "evaluator": 1})
    cluster.start(script(cluster, SLOW_EVALUATOR, cluster.shared / "model", *bug), only=["evaluator:0"])
    end = cluster.wait_for_exit("evaluator:0", timeout=120)
    assert (end.status, end.error) == ((1, "ValueError: a bug") if bug else (0, None)), end.log
    assert end.log.count("model.ckpt-1 was pruned") == 1
