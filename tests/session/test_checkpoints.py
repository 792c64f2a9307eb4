"""What goes through the chief comes back equal, and stock TensorFlow agrees."""

import errno
import os
import pathlib
import shutil

import numpy as np
import pytest

import resilient_tf as rtf
from resilient_tf.checkpoint import slices
from resilient_tf.checkpoint.bundle import BundleWriter
from resilient_tf.checkpoint.bundle.reader import BundleReader
from resilient_tf.errors import CheckpointCorruptError, CheckpointDirUnreachableError
from resilient_tf.runtime.compat import tf
from resilient_tf.testing import inject


@pytest.fixture
def tiny_slices(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 256)


def build(seed, partitions, resource):
    """One of each kind of state. Returns an op that changes all of it, and tensors that read it."""
    tf.set_random_seed(seed)
    with tf.variable_scope("", use_resource=resource):
        step = tf.train.get_or_create_global_step()
        table = tf.get_variable("table", [60, 9], partitioner=tf.fixed_size_partitioner(partitions))
        wide = tf.get_variable("wide", [2, 3, 150])
        flat = tf.get_variable("flat", [301], tf.float16)
        text = tf.get_variable("text", initializer=[b"a\0", str(seed).encode()], trainable=False)
    loss = tf.reduce_sum(tf.nn.embedding_lookup(table, [1, 59]) ** 2) + tf.reduce_sum(wide**2)
    optimizer = tf.train.AdagradOptimizer(0.1)
    words = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, -1, -2, -3, 64, name="words")
    key = tf.constant([4], tf.int64)
    change = tf.group(optimizer.minimize(loss, step), words.insert(key, key + seed))
    slots = tf.concat([optimizer.get_slot(part, "accumulator") for part in table], 0)
    return change, [step, tf.convert_to_tensor(table), slots, wide, flat, text, words.lookup(key)]


def assert_equal(first, second):
    for ours, theirs in zip(first, second):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.usefixtures("tiny_slices")
@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("writer", ["ours", "stock"])
def test_each_reads_what_the_other_wrote_with_another_partition_count(master, run_dir, resource, writer):
    def open_session(who):
        if who == "stock":
            return tf.train.MonitoredTrainingSession(checkpoint_dir=run_dir)
        return rtf.ResilientMonitoredSession(master, checkpoint_dir=run_dir)

    with tf.Graph().as_default():
        change, state = build(1, 3, resource)
        with open_session(writer) as sess:
            sess.run(change)
            written = sess.run(state)
    with tf.Graph().as_default():
        change, state = build(2, 2, resource)
        with open_session("stock" if writer == "ours" else "ours") as sess:
            assert_equal(sess.run(state), written)
            sess.run(change)


@pytest.mark.usefixtures("tiny_slices")
@pytest.mark.parametrize("resource", [False, True])
def test_nobody_sees_a_variable_that_is_half_restored(graph, server_master, run_dir, monkeypatch, resource):
    weight = tf.get_variable("weight", [64, 8], initializer=tf.ones_initializer(), use_resource=resource)
    double, saver, seen, read = weight.assign(2 * weight), tf.train.Saver(), set(), BundleReader.read

    def look_and_read(*arguments):
        seen.update(sess.run(weight).ravel())
        return read(*arguments)

    with rtf.ResilientMonitoredSession(server_master) as sess:
        prefix = saver.save(sess, f"{run_dir}/model")
        sess.run(double)
        monkeypatch.setattr(BundleReader, "read", look_and_read)
        saver.restore(sess, prefix)
        assert (seen, set(sess.run(weight).ravel())) == ({2}, {1})


def test_a_saved_iterator_resumes_after_a_restart_and_after_a_fault(server_master, run_dir):
    taken = []
    for _ in range(2):
        with tf.Graph().as_default():
            iterator = tf.data.make_one_shot_iterator(tf.data.Dataset.range(99))
            saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
            tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, saveable)
            take = [iterator.get_next(), tf.train.get_or_create_global_step().assign_add(1)]
            with rtf.ResilientMonitoredSession(
                server_master, checkpoint_dir=run_dir, save_checkpoint_steps=1
            ) as sess:
                taken.append(sess.run(take)[0])
                with inject():
                    taken.append(sess.run(take)[0])
    assert taken == [0, 1, 2, 3]


def train(master, directory, steps, poison_at=None, keep=5, **arguments):
    """Trains `steps` more steps, saving after each, and returns the step that it began at."""
    with tf.Graph().as_default():
        step = tf.train.get_or_create_global_step()
        slot = tf.get_variable("slot", initializer=0.0, trainable=False)
        tf.get_variable("best_loss", initializer=float("inf"), trainable=False)
        advance, poison = step.assign_add(1), slot.assign(float("nan"))
        scaffold = tf.train.Scaffold(saver=tf.train.Saver(max_to_keep=keep))
        with rtf.ResilientMonitoredSession(
            master, True, directory, scaffold, save_checkpoint_steps=1, **arguments
        ) as sess:
            first = sess.run(step)
            for index in range(steps):
                if index == poison_at:
                    sess.run(poison)
                sess.run(advance)
        return first


def kept(directory):
    return sorted(int(path.stem.rpartition("-")[2]) for path in pathlib.Path(directory).glob("*.index"))


def test_checkpoints_do_not_pile_up_over_restarts(run_dir):
    assert [train("", run_dir, 3, keep=2) for _ in range(3)] == [0, 3, 6]
    assert kept(run_dir) == [8, 9]


def test_the_last_finite_checkpoint_is_never_pruned(master, run_dir, caplog):
    train(master, run_dir, 6, poison_at=2, keep=2)
    assert kept(run_dir) == [2, 5, 6]
    assert "slot holds NaN" in caplog.text


def flip_a_bit(directory, step):
    path = pathlib.Path(directory, f"model.ckpt-{step}.data-00000-of-00001")
    data = path.read_bytes()
    path.write_bytes(bytes([data[0] ^ 1]) + data[1:])


def test_a_flipped_bit_falls_back_loudly_and_none_good_raises(master, run_dir, caplog):
    train(master, run_dir, 2)
    flip_a_bit(run_dir, 2)
    assert train(master, run_dir, 0) == 1
    assert "model.ckpt-2" in caplog.text
    flip_a_bit(run_dir, 1)
    flip_a_bit(run_dir, 0)
    with pytest.raises(CheckpointCorruptError, match=r"model\.ckpt-0"):
        train(master, run_dir, 0)
    assert kept(run_dir) == [0, 1, 2]


def test_a_junk_state_file_in_a_moved_directory_resumes_from_the_newest(master, run_dir, tmp_path):
    train(master, run_dir, 3)
    moved = shutil.move(run_dir, str(tmp_path / "run [1] é"))
    assert train(master, moved, 1) == 3
    pathlib.Path(moved, "checkpoint").write_bytes(b"\xff\x00junk")
    assert train(master, moved, 0) == 4


@pytest.mark.parametrize("max_unsaved_secs", [3600, 0])
def test_a_full_disk_warns_and_training_goes_on_until_too_much_is_unsaved(
    graph, run_dir, monkeypatch, caplog, max_unsaved_secs
):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    advance = tf.train.get_or_create_global_step().assign_add(1)
    options = rtf.Options(max_unsaved_secs=max_unsaved_secs)
    sess = rtf.ResilientMonitoredSession(checkpoint_dir=run_dir, save_checkpoint_steps=1, resilience=options)
    with monkeypatch.context() as patch:
        patch.setattr(BundleWriter, "finish", no_space)
        assert sess.run(advance) == 1
    if max_unsaved_secs:
        assert "training goes on" in caplog.text
        sess.close()
        assert kept(run_dir) == [0, 1]
    else:
        with pytest.raises(CheckpointDirUnreachableError, match="max_unsaved_secs"), sess:
            sess.run(advance)
        assert kept(run_dir) == [0]
    assert not [name for name in os.listdir(run_dir) if "capture" in name]


def test_a_saver_works_on_our_session_and_is_stock_on_any_other(graph, master, tmp_path):
    weight = tf.get_variable("weight", initializer=1.0)
    double, restored = weight.assign(weight * 2), []

    class Subclass(tf.train.Saver):
        def restore(self, sess, save_path):
            restored.append(save_path)
            super().restore(sess, save_path)

    saver = Subclass(pad_step_number=True)
    with rtf.ResilientMonitoredSession(master) as sess:
        prefix = saver.save(sess, str(tmp_path / "best" / "model"), global_step=3)
        assert prefix == str(tmp_path / "best" / "model-00000003") == saver.last_checkpoints[-1]
        sess.run(double)
        saver.restore(sess, prefix)
        assert (sess.run(weight), restored) == (1.0, [prefix])
        with pytest.raises(ValueError, match="not a valid checkpoint"):
            saver.restore(sess, prefix + "-absent")
        with pytest.raises(ValueError, match="latest_filename"):
            saver.save(sess, prefix, latest_filename="a/b")
    assert str(tmp_path) not in (tmp_path / "best" / "checkpoint").read_text()
    with tf.Session() as plain:
        saver.restore(plain, prefix)
        saver.save(plain, str(tmp_path / "plain"))
    assert str(tmp_path) in (tmp_path / "checkpoint").read_text()


@pytest.mark.parametrize(
    ("name", "shape", "error"),
    [("other", [], tf.errors.NotFoundError), ("slot", [2], tf.errors.InvalidArgumentError)],
)
def test_a_checkpoint_that_does_not_fit_raises_what_stock_does(graph, master, run_dir, name, shape, error):
    train("", run_dir, 1)
    tf.train.get_or_create_global_step()
    tf.get_variable(name, shape)
    with pytest.raises(error, match=name):
        rtf.ResilientMonitoredSession(master, checkpoint_dir=run_dir)


def test_a_session_that_only_restores_writes_nothing(graph, master, run_dir):
    train("", run_dir, 2)
    before = {path.name: path.read_bytes() for path in pathlib.Path(run_dir).rglob("*") if path.is_file()}
    step = tf.train.get_or_create_global_step()
    silent = {"save_checkpoint_secs": None, "save_summaries_steps": None, "log_step_count_steps": None}
    with rtf.ResilientMonitoredSession(master, checkpoint_dir=run_dir, **silent) as sess:
        assert sess.run(step) == 2
    assert {
        path.name: path.read_bytes() for path in pathlib.Path(run_dir).rglob("*") if path.is_file()
    } == before


def test_init_from_checkpoint_warm_starts_a_variable_and_its_average(graph, master, run_dir):
    train("", run_dir, 0)
    warm = tf.get_variable("warm", initializer=0.0)
    tf.train.init_from_checkpoint(run_dir, {"best_loss": warm})
    follower = tf.Variable(warm.initial_value)
    with rtf.ResilientMonitoredSession(master) as sess:
        assert sess.run([warm, follower]) == [float("inf")] * 2


def test_the_script_finds_its_own_scheduled_save(graph, master, run_dir):
    advance = tf.train.get_or_create_global_step().assign_add(1)
    latest = rtf.latest_checkpoint if master else tf.train.latest_checkpoint
    with rtf.ResilientMonitoredSession(master, checkpoint_dir=run_dir, save_checkpoint_steps=1) as sess:
        for _ in range(3):
            step = sess.run(advance)
            assert latest(run_dir) == f"{run_dir}/model.ckpt-{step}"


def test_a_checkpoint_that_a_trainer_prunes_before_it_is_restored_gives_way(graph, master, run_dir, tmp_path):
    train("", run_dir, 2, keep=1)
    later = shutil.copytree(run_dir, tmp_path / "later")
    train("", str(later), 3, keep=1)

    class Overtaken(tf.train.Saver):
        def restore(self, sess, save_path):
            if later.exists():
                shutil.rmtree(run_dir)
                later.rename(run_dir)
            super().restore(sess, save_path)

    step = tf.train.get_or_create_global_step()
    scaffold = tf.train.Scaffold(saver=Overtaken())
    with rtf.ResilientMonitoredSession(master, True, run_dir, scaffold, save_checkpoint_secs=None) as sess:
        assert sess.run(step) == 5
