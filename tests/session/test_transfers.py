"""The ways in which variables travel give the same values."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import resilient_tf as rtf
from resilient_tf.calls import ConnectionLost
from resilient_tf.checkpoint import direct_reads, packs, slices
from resilient_tf.checkpoint.contents import Contents
from resilient_tf.runtime.compat import tf
from resilient_tf.runtime.connection import Connection, side_config
from resilient_tf.runtime.model import Model
from resilient_tf.snapshots import manifest, tracked
from resilient_tf.snapshots.chains import Chains
from resilient_tf.snapshots.spool_layers import SpoolLayers

SAMPLE = Path(__file__).parent / "fixtures" / "snapshot-3"


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


def small_variables():
    shapes, values = [[], [3], [2, 5], [1, 1, 1]], {}
    for dtype in (np.float32, np.int64):
        for number in range(packs.LEAST_COUNT + 20):
            shape = shapes[number % len(shapes)]
            value = (np.arange(np.prod(shape)).reshape(shape) + number).astype(dtype)
            made = tf.get_variable(f"v{len(values)}", initializer=value, use_resource=number % 3 == 0)
            values[made] = value
    return values


def test_many_small_variables_travel_as_one_tensor(graph, server_master, run_dir, monkeypatch):
    reads, writes = (count_calls(monkeypatch, packs.Packs, name) for name in ("read", "write"))
    values, advance = small_variables(), tf.train.get_or_create_global_step().assign_add(1)
    spoil, saver = [each.assign(each * 0 - 1) for each in values], tf.train.Saver()
    with rtf.ResilientMonitoredSession(server_master, checkpoint_dir=run_dir) as sess:
        sess.run(advance)
        prefix = saver.save(sess, f"{run_dir}/own")
        sess.run(spoil)
        saver.restore(sess, prefix)
        restored = sess.run(list(values))
    assert reads and len(writes) == 2
    for (variable, value), found in zip(values.items(), restored):
        for each in (found, tf.train.load_variable(prefix, variable.op.name)):
            assert np.shape(each) == value.shape and np.array_equal(each, value)


def test_one_of_them_that_has_changed_its_shape_is_saved_as_it_is(graph, server_master, run_dir):
    variable = list(small_variables())[2]
    reshape = tf.assign(variable, tf.ones([5, 2]), validate_shape=False)
    advance = tf.train.get_or_create_global_step().assign_add(1)
    with rtf.ResilientMonitoredSession(server_master, checkpoint_dir=run_dir) as sess:
        sess.run([reshape, advance])
    assert np.array_equal(tf.train.load_variable(run_dir, variable.op.name), np.ones([5, 2]))


def test_the_ready_op_still_names_the_one_of_many_that_is_missing(graph, server_master):
    variables = list(small_variables())
    scaffold = tf.train.Scaffold(tf.variables_initializer(variables[1:]))
    with pytest.raises(RuntimeError, match=r"not initialized: v0\."):
        rtf.ResilientMonitoredSession(server_master, scaffold=scaffold)


def test_a_server_that_has_the_checkpoint_reads_it_itself(
    graph, _server, server_master, run_dir, monkeypatch
):
    monkeypatch.setattr(direct_reads, "LEAST_BYTES", 0)
    monkeypatch.setattr(slices, "SLICE_BYTES", 1000)
    pushed = count_calls(monkeypatch, slices.Slicer, "write")
    job = _server.server_def.job_name
    with tf.device(f"/job:{job}/task:0"):
        table = tf.get_variable("table", initializer=tf.ones([100, 8]))
        tf.train.get_or_create_global_step()
    double = tf.group(table.assign(2 * table), tf.train.get_global_step().assign_add(1))
    for expected in (1, 2):
        with rtf.ResilientMonitoredSession(server_master, checkpoint_dir=run_dir) as sess:
            assert np.array_equal(sess.run(table), np.full([100, 8], expected))
            sess.run(double)
        tf.Session.reset(server_master, [job])
    assert not pushed


def test_a_snapshot_of_format_3_restores(graph, server_master, tmp_path, monkeypatch):
    monkeypatch.setattr(tracked, "LEAST_BYTES", 1)
    spool = shutil.copytree(SAMPLE, tmp_path / "spool")
    table = tf.get_variable("table", [40, 32])
    tf.scatter_add(table, [0], tf.ones([1, 32]))
    saver, model = tf.train.Saver(), Model(graph)
    large = tracked.find_large(model, Contents(model, saver, False, bool), lambda task: "")
    connection = Connection(server_master, tf.Session(server_master), side_config([]))
    snapshot = manifest.read(str(spool / "snapshot"))
    Chains(large, SpoolLayers(str(spool / "layers"))).restore(connection, snapshot.chains, lambda: None)
    expected = np.arange(40 * 32).reshape(40, 32)
    expected[[3, 17]] += 1
    assert snapshot.chains["table"].increments and np.array_equal(connection.run(table), expected)
    connection.abandon(ConnectionLost("The test is over"))
