"""Large variables go into snapshots by their changed rows, by each route, and come back right."""

import hashlib
import os
import time
from pathlib import Path

import numpy as np
import pytest

import resilient_tf as rtf
from resilient_tf.checkpoint import slices
from resilient_tf.runtime.compat import tf
from resilient_tf.snapshots import chains, large_variables, layer_routes, schedule, tracked

from .programs import FOREVER, all_step, finish, spooled, struck_by, wait_for_snapshot, wait_for_strike

slow = pytest.mark.slow
ROWS = 40_000
# Too little for the model, and enough for all but its large variables.
SMALL_SPOOL = {"spool_max_bytes": 1 << 20}


def _scale_down():
    tracked.LEAST_BYTES, tracked.LEAST_TOTAL_BYTES, slices.SLICE_BYTES = 64 << 10, 0, 1 << 20
    chains.MOST_INCREMENTS, schedule.LEAST_INTERVAL_SECS = 4, 0.1


def _model(task, resource):
    """Embeddings with slots and partitions, a wide part with rows of one number, and a dense layer."""
    with tf.device(task.device_setter), tf.variable_scope("", use_resource=resource):
        step, halves = tf.train.get_or_create_global_step(), tf.fixed_size_partitioner(2)
        seeded = tf.random_uniform_initializer(seed=1)
        deep = tf.get_variable("deep", [ROWS, 32], initializer=seeded, partitioner=halves)
        wide = tf.get_variable("wide", [ROWS + 1], initializer=seeded)
        layer = tf.get_variable("layer", [32, 1024], initializer=seeded)
        ids = (step * 7919 + tf.constant([0, 1001, 2002], tf.int64)) % ROWS
        outputs = tf.reduce_mean(tf.nn.embedding_lookup(deep, ids) @ layer, axis=1) + tf.gather(wide, ids)
        optimizer = tf.train.AdagradOptimizer(0.01)
        gradients = optimizer.compute_gradients(tf.reduce_sum(tf.square(outputs)))
        with tf.control_dependencies([tf.group([gradient for gradient, _ in gradients])]):
            return step, optimizer.apply_gradients(gradients, step)


def _digests(values):
    return {name: hashlib.sha256(np.ascontiguousarray(value)).hexdigest() for name, value in values.items()}


def _train(task, last_step=FOREVER, options=None, resource=True, directory="run", **arguments):
    _scale_down()
    step, train_op = _model(task, resource)
    everything = {each.op.name: each for each in tf.global_variables()}
    options = rtf.Options(**{"snapshot_budget": 0.3, **(options or {})})
    with rtf.ResilientMonitoredSession(
        task.master, task.is_chief, directory, resilience=options, save_summaries_steps=None, **arguments
    ) as sess:
        while sess.run(step) < last_step and not os.path.exists(os.environ["STOP_FILE"]):
            sess.run(train_op)
            time.sleep(0.004)
        return int(sess.run(step)), _digests(sess.run(everything))


def _on_stock(task, last_step, resource, directory):
    _, train_op = _model(task, resource)
    everything, saver = {each.op.name: each for each in tf.global_variables()}, tf.train.Saver()
    with tf.Session(task.master) as sess:
        sess.run(tf.global_variables_initializer())
        for _ in range(last_step):
            sess.run(train_op)
        saver.save(sess, f"{directory}/stock")
        return last_step, _digests(sess.run(everything))


def _stored(path):
    reader = tf.train.load_checkpoint(str(path))
    return _digests({name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()})


def assert_ends_as_on_stock(cluster, resource=True, directory=None):
    """Returns the chief's log."""
    chief = finish(cluster)["worker:0"]
    cluster.stop()
    stock = cluster.run(_on_stock, (chief.value[0], resource, str(cluster.shared)))["worker:0"]
    assert chief.value == stock.value
    assert _stored(directory or cluster.disk("worker:0") / "run") == _stored(cluster.shared / "stock")
    return chief.log


def wait_for_increments(cluster, count=1):
    def newest():
        found = spooled(cluster)[-1:]
        is_long = found and len(found[0]["chains"].get("deep/part_0", {}).get("increments", ())) >= count
        return found[0] if is_long and found[0]["step"] >= step else None

    step = cluster.wait_for_step()
    return cluster.wait_until(newest)


def lose(cluster, *servers, meanwhile=lambda: None, to="a snapshot"):
    def recoveries():
        return cluster.result()["worker:0"].log.count(f"went back to {to}")

    before = recoveries()
    for server in servers:
        cluster.kill(server)
        cluster.wipe(server)
    meanwhile()
    for server in servers:
        cluster.restart(server)
    cluster.wait_until(lambda: recoveries() > before)


def layer_files(cluster, task):
    """`os.walk` does not mind a folder that goes meanwhile."""
    paths = [Path(folder, name) for folder, _, names in os.walk(cluster.disk(task) / "tmp") for name in names]
    return [each for each in paths if each.match("[0-9]*-*.data*")]


@pytest.mark.long
@pytest.mark.parametrize(
    ("route", "resource"),
    [
        ("spool", True),
        ("peers", False),
        ("directory", True),
        pytest.param("spool", False, marks=slow),
        pytest.param("peers", True, marks=slow),
    ],
)
def test_losing_each_server_in_turn_ends_bit_identical_to_stock(make_cluster, route, resource):
    cluster = make_cluster(workers=1)
    directory = cluster.shared / "run" if route == "directory" else None
    options = {} if route == "spool" else SMALL_SPOOL
    cluster.start(_train, (FOREVER, options, resource, str(directory or "run")))
    first = wait_for_increments(cluster)
    assert first["route"] == route
    assert ("layer" in first["chains"]) == (route != "spool")
    lose(cluster, "ps:0")
    unfolded = wait_for_increments(cluster)["chains"]["deep/part_0"]["base"]
    cluster.wait_until(lambda: spooled(cluster)[-1]["chains"]["deep/part_0"]["base"] != unfolded)
    wait_for_increments(cluster)
    assert bool(layer_files(cluster, "worker:0")) == (route == "spool")
    assert bool(layer_files(cluster, "ps:1")) == (route == "peers")
    lose(cluster, "ps:1")
    wait_for_increments(cluster)
    log = assert_ends_as_on_stock(cluster, resource, directory)
    assert "damaged" not in log and "snapshot failed" not in log
    assert not [path for task in cluster.tasks for path in layer_files(cluster, task)]
    assert not list(cluster.shared.glob("run/*snapshots*"))


def _struck_after_a_save(task, directory, options):
    _scale_down()
    schedule.LEAST_INTERVAL_SECS = FOREVER
    _, train_op = _model(task, resource=True)
    scaffold = tf.train.Scaffold(saver=tf.train.Saver(sharded=True))
    unsaved = []
    for server in range(2):
        with tf.device(f"/job:ps/task:{server}"):
            unsaved += [tf.Variable(0.0), tf.Variable(0.0, collections=[tf.GraphKeys.LOCAL_VARIABLES])]
    step = [train_op, [each.assign_add(1) for each in unsaved]]
    with rtf.ResilientMonitoredSession(
        task.master, True, directory, scaffold, resilience=rtf.Options(**options)
    ) as sess:
        for number in range(30):
            sess.run(step)
            if number == 20:
                scaffold.saver.save(sess, f"{directory}/model.ckpt", number)
                wait_for_strike(task)
        return [float(each) for each in sess.run(unsaved)]


@pytest.mark.parametrize("route", ["peers", "directory", pytest.param("spool", marks=slow)])
def test_what_the_saver_leaves_out_outlives_a_server_lost_just_after_a_save(make_cluster, route):
    cluster = make_cluster(workers=1)
    directory = str(cluster.shared / "run") if route == "directory" else "run"
    cluster.start(_struck_after_a_save, (directory, {} if route == "spool" else SMALL_SPOOL))

    def strike():
        assert spooled(cluster)[-1]["route"] == route
        cluster.restart("ps:0")

    chief = struck_by(cluster, strike).wait()["worker:0"]
    assert chief.value == [30] * 4 and "went back to a snapshot at step 21" in chief.log


def _with_long_chains(task, **settings):
    global _scale_down
    _scale_down()
    chains.MOST_INCREMENTS, _scale_down = 1000, lambda: None
    return _train(task, **settings)


@pytest.mark.long
@pytest.mark.parametrize("damage", ["flipped", pytest.param("missing", marks=slow)])
def test_a_damaged_increment_falls_back_to_the_last_whole_chain(make_cluster, damage):
    cluster = make_cluster(workers=1)
    cluster.start(_with_long_chains)
    name = wait_for_increments(cluster, 4)["chains"]["deep/part_0"]["increments"][2][0]
    (whole,) = [
        each for each in spooled(cluster) if len(each["chains"]["deep/part_0"]["increments"]) == 2
    ] or [None]

    def spoil():
        cluster.wait_for_log("worker:0", "which refuses connections")
        (data,) = [each for each in layer_files(cluster, "worker:0") if each.name.startswith(name)]
        data.unlink() if damage == "missing" else data.write_bytes(bytes(b ^ 1 for b in data.read_bytes()))

    lose(cluster, "ps:1", meanwhile=spoil)
    wait_for_increments(cluster)
    log = assert_ends_as_on_stock(cluster)
    assert "is damaged" in log
    assert whole is None or f"went back to a snapshot at step {whole['step']}" in log


@slow
def test_a_checkpoint_is_whole_although_its_base_was_damaged(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_with_long_chains)
    name = wait_for_increments(cluster)["chains"]["deep/part_0"]["base"][0][0]
    (data,) = [each for each in layer_files(cluster, "worker:0") if each.name.startswith(f"{name}.")]
    with data.open("r+b") as file:
        file.write(b"damage")
    assert "is damaged" in assert_ends_as_on_stock(cluster)


def _stall_in(task, phase):
    """Stops in the middle of a snapshot or a fold, once the test has asked for it."""
    from resilient_tf.snapshots.spool_layers import SpoolLayers

    name = {"snapshot": "_write", "fold": "fold"}[phase]
    original = getattr(SpoolLayers, name)

    def stalled(*arguments):
        result = original(*arguments)
        if os.path.exists("armed"):
            task.report("inside")
            time.sleep(FOREVER)
        return result

    setattr(SpoolLayers, name, stalled)
    return _train(task)


@slow
@pytest.mark.parametrize("phase", ["snapshot", "fold"])
def test_a_chief_killed_half_way_leaves_a_snapshot_that_restores(make_cluster, phase):
    cluster = make_cluster(workers=1)
    cluster.start(_stall_in, (phase,))
    safe = wait_for_increments(cluster)["step"]
    (cluster.disk("worker:0") / "armed").touch()
    cluster.wait_until(lambda: "inside" in cluster.result()["worker:0"].reports)
    cluster.kill("worker:0")
    (cluster.disk("worker:0") / "armed").unlink()
    cluster.restart("ps:1")
    cluster.restart("worker:0")
    log = cluster.wait_for_log("worker:0", "Resuming from a snapshot")
    assert int(log.partition("a snapshot at step ")[2].split()[0].strip(".,")) >= safe
    wait_for_increments(cluster)
    assert "damaged" not in assert_ends_as_on_stock(cluster)


def _preferring_servers(task):
    large_variables.LEAST_MEASURED_BYTES, layer_routes._LEAST_GAIN, layer_routes._LEAST_PEERS_TO_GAIN = (
        0,
        0,
        2,
    )
    return _train(task)


@slow
def test_a_server_whose_disk_fails_warns_once_and_the_spool_takes_over(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_preferring_servers)
    assert wait_for_increments(cluster)["route"] == "peers"
    (folder,) = cluster.disk("ps:1").glob("tmp/resilient_tf-spool-*-layers")
    # Not even root can write below a file.
    folder.with_name("file").symlink_to("/dev/null")
    cluster.signal("worker:0", 19)
    folder.rename(folder.with_name("moved"))
    folder.with_name("file").rename(folder)
    cluster.signal("worker:0", 18)
    cluster.wait_for_log("worker:0", "cannot keep snapshots")
    cluster.wait_until(lambda: spooled(cluster)[-1]["route"] == "spool")
    wait_for_increments(cluster)
    lose(cluster, "ps:0")
    log = assert_ends_as_on_stock(cluster)
    assert log.count("cannot keep snapshots") == 1 and "Measured: spool" in log


@slow
def test_with_both_copies_lost_the_run_goes_back_to_its_checkpoint(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_train, (FOREVER, SMALL_SPOOL))
    wait_for_increments(cluster)
    lose(cluster, "ps:0", "ps:1", to="checkpoint")
    assert "no server has" in assert_ends_as_on_stock(cluster)


@slow
@pytest.mark.parametrize("options", [{}, SMALL_SPOOL])
def test_asynchronous_workers_go_on_from_a_chain(cluster, options):
    cluster.start(_train, (FOREVER, options), {"save_checkpoint_secs": 0.5})
    all_step(cluster)
    for server in ("ps:1", "ps:0"):
        safe = wait_for_snapshot(cluster)
        lose(cluster, server, to="")
        all_step(cluster)
        assert cluster.step >= safe
    assert "damaged" not in finish(cluster)["worker:0"].log


def _grow(task):
    _scale_down()
    with tf.device(task.device_setter):
        step = tf.train.get_or_create_global_step()
        table = tf.get_variable("table", initializer=tf.ones([1000, 64]), use_resource=False)
        grow = tf.assign(table, tf.fill([1200, 64], 2.0), validate_shape=False)
    advance = step.assign_add(1)
    with rtf.ResilientMonitoredSession(task.master, checkpoint_dir="run") as sess:
        sess.run(advance)
        sess.run(grow)
        sess.run(advance)
    return tf.train.load_variable("run", "table")


@slow
def test_a_variable_that_changes_its_shape_is_saved_as_it_is(make_cluster):
    saved = make_cluster(workers=1).run(_grow)["worker:0"].value
    np.testing.assert_array_equal(saved, np.full([1200, 64], 2))


def _train_models_in_turn(task):
    """As a search over sizes does, with the same names and a container for each model."""
    _scale_down()
    for trial, (rows, dtype) in enumerate([(10_000, tf.float32), (30_000, tf.float32), (9000, tf.float64)]):
        with tf.Graph().as_default(), tf.container(f"trial{trial}"), tf.device(task.device_setter):
            step = tf.train.get_or_create_global_step()
            table = tf.get_variable("table", initializer=tf.ones([rows, 32], dtype), use_resource=False)
            with tf.control_dependencies([tf.scatter_add(table, [rows - 1], tf.ones([1, 32], dtype))]):
                advance = step.assign_add(1)
            with rtf.ResilientMonitoredSession(task.master, checkpoint_dir=f"run{trial}") as sess:
                sess.run(advance)
                saver = tf.get_collection(tf.GraphKeys.SAVERS)[0]
                saver.restore(sess, saver.save(sess, f"saved{trial}/model"))
                sess.run(advance)
    return [tf.train.load_variable(f"run{trial}", "table")[-2:, 0] for trial in range(3)]


@slow
def test_models_of_other_sizes_and_types_can_follow_on_the_same_servers(make_cluster):
    assert make_cluster(workers=1).run(_train_models_in_turn)["worker:0"].value == [[1, 3]] * 3


def _leave_a_table_unset(task):
    _scale_down()
    with tf.device(task.device_setter):
        step = tf.train.get_or_create_global_step()
        table = tf.get_variable("table", initializer=tf.ones([10_000, 32]), use_resource=False)
        tf.Variable(tf.ones([10_000, 32]), name="spare", collections=["later"], use_resource=False)
        with tf.control_dependencies([tf.scatter_add(table, [0], tf.ones([1, 32]))]):
            advance = step.assign_add(1)
    with rtf.ResilientMonitoredSession(task.master, checkpoint_dir="run") as sess:
        sess.run(advance)
    return float(tf.train.load_variable("run", "table")[0, 0])


@slow
def test_a_large_variable_outside_the_saver_needs_no_value(make_cluster):
    assert make_cluster(workers=1).run(_leave_a_table_unset)["worker:0"].value == 2


def _fill_tables(task):
    """Every table is many slices long."""
    from tensorflow.python.ops.lookup_ops import MutableHashTable

    slices.SLICE_BYTES = 4096
    with tf.device("/job:ps/task:1"):
        step = tf.train.get_or_create_global_step()
        vectors = MutableHashTable(tf.int64, tf.float32, tf.zeros([8]), name="vectors")
        words = MutableHashTable(tf.string, tf.int64, -1, name="words")
        saver = tf.train.Saver(sharded=True)
        dense = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, -1, -2, -3, 4096, name="unsaved")
    keys = tf.range(2000, dtype=tf.int64)
    fill = [
        vectors.insert(keys, tf.cast(keys[:, None], tf.float32) * tf.ones([8])),
        words.insert(tf.as_string(keys), keys),
        dense.insert(keys, keys),
    ]
    read = [vectors.lookup(keys)[:, 7], words.lookup(tf.as_string(keys)), dense.lookup(keys)]
    advance, scaffold = step.assign_add(1), tf.train.Scaffold(saver=saver)
    with rtf.ResilientMonitoredSession(task.master, True, "run", scaffold) as sess:
        sess.run(fill)
        while not os.path.exists(os.environ["STOP_FILE"]):
            sess.run(advance)
            time.sleep(0.005)
        return [each.tolist() for each in sess.run(read)]


def test_tables_travel_in_slices(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_fill_tables)
    cluster.wait_for_step(2)
    wait_for_snapshot(cluster)
    lose(cluster, "ps:1")
    cluster.wait_for_step()
    assert finish(cluster)["worker:0"].value == [list(range(2000))] * 3
    reader = tf.train.load_checkpoint(str(cluster.disk("worker:0") / "run"))
    assert sorted(reader.get_tensor("vectors-values")[:, 0]) == list(range(2000))
    words = dict(zip(reader.get_tensor("words-keys"), reader.get_tensor("words-values")))
    assert words == {str(n).encode(): n for n in range(2000)}
