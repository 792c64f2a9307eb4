"""Savers, hooks and files that are not the usual ones."""

import contextlib
import inspect
import os
import pathlib
import pydoc

import numpy as np
import pytest
from tensorflow.python.ops import lookup_ops
from tensorflow.python.training import saver as saver_module

import resilient_tf as rtf
from resilient_tf.checkpoint.bundle import BundleWriter
from resilient_tf.runtime import compat
from resilient_tf.runtime.compat import tf
from tests.bundle import stock
from tests.directory.support import steps

QUIET = {"save_summaries_steps": None, "log_step_count_steps": None}


def model():
    step = tf.train.get_or_create_global_step()
    weight = tf.get_variable("weight", initializer=0.0)
    return weight, tf.group(step.assign_add(1), weight.assign_add(1.0))


def names_in(folder):
    return sorted(path.stem for path in pathlib.Path(folder).glob("*.index"))


def test_help_and_signature_show_the_real_arguments():
    stock_names = list(inspect.signature(tf.train.MonitoredTrainingSession).parameters)
    ours = list(inspect.signature(rtf.ResilientMonitoredSession).parameters)
    assert ours[: len(stock_names)] == stock_names and ours[-1] == "resilience"
    page = pydoc.plain(pydoc.render_doc(rtf.ResilientMonitoredSession))
    assert "ResilientMonitoredSession(master" in page.replace("\n |      ", "") and "*args" not in page


def test_savers_that_share_a_directory_and_a_prefix_prune_only_their_own(graph, master, run_dir):
    _, train = model()
    rolling, best, every = (tf.train.Saver(max_to_keep=keep) for keep in (2, 1, None))
    with rtf.Supervisor(logdir=run_dir, saver=rolling, save_model_secs=0).managed_session(master) as sess:
        for step in range(1, 13):
            sess.run(train)
            {3: best, 4: every, 8: every}.get(step, rolling).save(sess, f"{run_dir}/model.ckpt", step)
    assert steps(run_dir) == [3, 4, 8, 11, 12]


def test_a_saver_prunes_each_directory_only_when_it_saves_there(graph, tmp_path):
    model()
    saver = tf.train.Saver(max_to_keep=2)
    with rtf.ResilientMonitoredSession() as sess:
        for step, folder in enumerate(["main", "best", "main", "main", "main"]):
            saver.save(sess, str(tmp_path / folder / "model"), step)
        assert (steps(tmp_path / "main"), steps(tmp_path / "best")) == ([3, 4], [1])
        saver.save(sess, str(tmp_path / "best" / "model"), 5)
    assert (steps(tmp_path / "main"), steps(tmp_path / "best")) == ([3, 4], [5])


def test_a_list_that_the_script_has_set_is_obeyed(graph, run_dir):
    model()
    saver = tf.train.Saver(max_to_keep=1)
    with rtf.ResilientMonitoredSession() as sess:
        saver.save(sess, f"{run_dir}/model", 1)
        saver.set_last_checkpoints_with_time([])
        saver.set_last_checkpoints([saver.save(sess, f"{run_dir}/model", 2)])
        for step in (3, 4):
            saver.save(sess, f"{run_dir}/model", step)
    assert steps(run_dir) == [1, 2, 4]


@pytest.mark.parametrize("how", ["init_from_checkpoint", "init_fn", "resume"])
def test_published_weights_with_a_snappy_index_are_read(graph, master, tmp_path, how):
    prefix = str(tmp_path / "published")
    with BundleWriter(prefix) as writer:
        writer.add("weight", np.float32(0.5))
        writer.finish()
    stock.compress(prefix + ".index")
    tf.train.update_checkpoint_state(str(tmp_path), prefix)
    weight = tf.get_variable("weight", initializer=0.0)
    saver = tf.train.Saver()
    if how == "init_from_checkpoint":
        tf.train.init_from_checkpoint(prefix, {"weight": weight})
    scaffold = tf.train.Scaffold(
        init_fn=(lambda _, sess: saver.restore(sess, prefix)) if how == "init_fn" else None
    )
    directory = tmp_path if how == "resume" else None
    with rtf.ResilientMonitoredSession(
        master, True, directory, scaffold, save_checkpoint_secs=None, **QUIET
    ) as sess:
        assert sess.run(weight) == 0.5


def test_a_saver_of_some_partitions_restores_them_and_no_others(graph, master, run_dir):
    table = tf.get_variable("table", [6, 2], partitioner=tf.fixed_size_partitioner(3))
    first = next(iter(table))
    clear, some, every = first.assign(tf.zeros([2, 2])), tf.train.Saver([first]), tf.train.Saver()
    with rtf.ResilientMonitoredSession(master) as sess:
        before, prefix = sess.run(first), some.save(sess, f"{run_dir}/model")
        sess.run(clear)
        with pytest.raises(tf.errors.InvalidArgumentError, match="only some partitions"):
            every.restore(sess, prefix)
        some.restore(sess, rtf.latest_checkpoint(run_dir))
        np.testing.assert_array_equal(sess.run(first), before)


class SavesByItself(tf.train.Saver):
    """It never calls the stock method on our session, and keeps a file beside each checkpoint."""

    restored = None

    def save(self, sess, save_path, global_step=None, **arguments):
        prefix = compat.stock_save(self, sess, save_path, global_step, **arguments)
        pathlib.Path(f"{prefix}_extra").mkdir(exist_ok=True)
        pathlib.Path(f"{prefix}_extra", "step").write_text(str(global_step))
        return prefix

    def restore(self, sess, save_path):
        compat.stock_restore(self, sess, save_path)
        self.restored = pathlib.Path(f"{save_path}_extra", "step").read_text()


class WritesMore(saver_module.BulkSaverBuilder):
    """Its ops make files of their own from the file name."""

    def save_op(self, filename_tensor, saveables):
        with tf.control_dependencies([super().save_op(filename_tensor, saveables)]):
            return tf.io.write_file(tf.strings.join([filename_tensor, "_extra"]), "more")

    def bulk_restore(self, filename_tensor, *rest):
        with tf.control_dependencies([tf.io.read_file(tf.strings.join([filename_tensor, "_extra"]))]):
            return super().bulk_restore(filename_tensor, *rest)


UNKNOWN_SAVERS = {
    "subclass": lambda: SavesByItself(max_to_keep=2),
    "ops": lambda: tf.train.Saver(max_to_keep=2, builder=WritesMore()),
}


@pytest.mark.parametrize("kind", UNKNOWN_SAVERS)
@pytest.mark.parametrize("record", ["plain", "root", "url"])
def test_a_saver_that_we_do_not_know_takes_stocks_route_and_reaches_the_record(
    master, tmp_path, monkeypatch, bare_url, caplog, kind, record
):
    options = rtf.Options(root=bare_url if record == "root" else None)
    typed, began = f"{bare_url}/run" if record == "url" else "run", []
    for pod in ("a", "b"):
        (tmp_path / pod).mkdir()
        monkeypatch.chdir(tmp_path / ("a" if record == "plain" else pod))
        with tf.Graph().as_default():
            weight, train = model()
            scaffold = tf.train.Scaffold(saver=UNKNOWN_SAVERS[kind]())
            with rtf.ResilientMonitoredSession(
                master, True, typed, scaffold, save_checkpoint_steps=1, resilience=options, **QUIET
            ) as sess:
                began.append(sess.run(weight))
                for _ in range(3):
                    sess.run(train)
    assert began == [0, 3] and getattr(scaffold.saver, "restored", "3") == "3"
    assert steps("run" if record == "plain" else f"{bare_url}/run") == [5, 6]
    assert caplog.text.count("takes stock's route") == 2
    assert ("There will be no snapshots" in caplog.text) == bool(master and kind == "ops")
    assert rtf.latest_checkpoint(typed, resilience=rtf.Options(root=options.root, run="another")) is None


def test_a_subclass_that_calls_the_stock_method_keeps_our_route(graph, master, run_dir, caplog):
    class Logging(tf.train.Saver):
        def save(self, sess, *args, **kwargs):
            return super().save(sess, *args, **kwargs)

    model()
    saver = Logging()
    with rtf.ResilientMonitoredSession(master) as sess:
        saver.save(sess, f"{run_dir}/model", 1)
    assert steps(run_dir) == [1] and "stock's route" not in caplog.text


def test_an_object_that_only_acts_like_a_saver_resumes(master, run_dir):
    class Pair:
        def __init__(self):
            inner = tf.train.Saver()
            self.save, self.restore = inner.save, inner.restore
            self.recover_last_checkpoints, self.saver_def = inner.recover_last_checkpoints, None

    began = []
    for _ in range(2):
        with tf.Graph().as_default():
            weight, train = model()
            saver = Pair()
            supervisor = rtf.Supervisor(logdir=run_dir, saver=saver, save_model_secs=0)
            with supervisor.managed_session(master) as sess:
                began.append(sess.run(weight))
                sess.run(train)
                saver.save(sess, f"{run_dir}/model")
    assert began == [0, 1]


def test_tables_that_share_a_key_are_named_before_the_first_step(master, run_dir, caplog):
    found = []
    for attempt in range(2):
        with tf.Graph().as_default():
            model()
            tables = [lookup_ops.MutableHashTable(tf.string, tf.int64, -1) for _ in range(2)]
            fill = [table.insert("key", tf.constant(number, tf.int64)) for number, table in enumerate(tables)]
            read = [table.lookup(tf.constant("key")) for table in tables]
            clear = [table.remove(tf.constant(["key"])) for table in tables]
            saver = tf.train.Saver()
            with rtf.ResilientMonitoredSession(
                master, True, run_dir, save_checkpoint_secs=None, **QUIET
            ) as sess:
                assert "Give each table a name" in caplog.text
                found.append(sess.run(read))
                if not attempt:
                    sess.run(fill)
                    saver.save(sess, f"{run_dir}/model")
                    sess.run(clear)
    # In one process they are out of our reach, so the result is stock's.
    assert found == [[-1, -1], [0, 1] if master else [-1, 1]]


def test_a_table_that_no_saver_holds_is_named(graph, run_dir, caplog):
    model()
    lookup_ops.MutableHashTable(tf.string, tf.int64, -1, name="seen_ids", checkpoint=False)
    rtf.ResilientMonitoredSession(checkpoint_dir=run_dir).close()
    assert "The checkpoints leave out seen_ids" in caplog.text


def events_of(open_session, folder):
    tf.summary.FileWriterCache.clear()
    with tf.Graph().as_default():
        weight, train = model()
        tf.summary.scalar("weight", weight)
        with open_session(checkpoint_dir=folder, save_checkpoint_steps=2, save_summaries_steps=1) as sess:
            for _ in range(4):
                sess.run(train)
    tf.summary.FileWriterCache.clear()
    (path,) = pathlib.Path(folder).glob("*tfevents*")
    return [
        (
            event.step,
            event.WhichOneof("what"),
            [value.tag for value in event.summary.value],
            str(event.session_log),
        )
        for event in tf.train.summary_iterator(str(path))
    ]


def test_stocks_events_come_as_stock_writes_them_and_ours_lie_beside_them(tmp_path, monkeypatch):
    found = []
    for side, open_session in enumerate([compat.stock_training_session, rtf.ResilientMonitoredSession]):
        (tmp_path / str(side)).mkdir()
        monkeypatch.chdir(tmp_path / str(side))
        found.append(events_of(open_session, "run"))
    assert found[0] == found[1]
    (ours,) = pathlib.Path("run", ".resilient_tf.summaries").iterdir()
    tags = {value.tag for event in tf.train.summary_iterator(str(ours)) for value in event.summary.value}
    assert "resilient_tf/recoveries" in tags


def test_a_new_name_hides_the_old_run_from_a_look_up_but_not_another_runs_weights(tmp_path, monkeypatch):
    def train(folder, init_fn=None):
        with tf.Graph().as_default():
            weight, step = model()
            scaffold = tf.train.Scaffold(init_fn=init_fn)
            with rtf.ResilientMonitoredSession(checkpoint_dir=tmp_path / folder, scaffold=scaffold) as sess:
                sess.run(step)
                return sess.run(weight)

    train("pretrained"), train("run")
    monkeypatch.setenv("RESILIENT_TF_RUN", "second")
    assert rtf.latest_checkpoint(tmp_path / "run") is None
    assert (
        train(
            "run",
            lambda scaffold, sess: scaffold.saver.restore(
                sess, rtf.latest_checkpoint(tmp_path / "pretrained")
            ),
        )
        == 2
    )
    assert os.listdir(tmp_path / "run" / "set-aside")


def test_a_relative_path_starts_from_the_current_directory_of_each_save(graph, tmp_path, monkeypatch):
    _, train = model()
    saver = tf.train.Saver()
    with rtf.ResilientMonitoredSession() as sess:
        for epoch in "123":
            (tmp_path / epoch).mkdir()
            monkeypatch.chdir(tmp_path / epoch)
            sess.run(train)
            saver.save(sess, "./model")
    assert [tf.train.load_variable(str(tmp_path / each / "model"), "weight") for each in "123"] == [1, 2, 3]


def test_a_prefix_that_ends_in_a_slash_is_resumed(graph, run_dir):
    weight, train = model()
    saver, prefix = tf.train.Saver(), f"{run_dir}/"
    for expected in (1, 2):
        with rtf.Supervisor(logdir=prefix, saver=saver, save_model_secs=0).managed_session() as sess:
            sess.run(train)
            assert sess.run(weight) == expected
            saver.save(sess, prefix)
        assert rtf.latest_checkpoint(run_dir) == prefix


def test_two_open_sessions_of_one_script_save_to_one_directory(run_dir):
    with contextlib.ExitStack() as stack:
        models = {}
        for name in ("actor", "critic"):
            with tf.Graph().as_default():
                model()
                models[name] = tf.train.Saver(), rtf.ResilientMonitoredSession()
            stack.callback(models[name][1].close)
        for step in (1, 2):
            for name, (saver, sess) in models.items():
                assert saver.save(sess, f"{run_dir}/{name}", step) == rtf.latest_checkpoint(run_dir)
    assert names_in(run_dir) == ["actor-1", "actor-2", "critic-1", "critic-2"]


def test_a_link_that_loops_and_a_path_as_latest_filename_are_no_obstacle(graph, run_dir):
    model()
    os.makedirs(run_dir, exist_ok=True)
    os.symlink("loop", f"{run_dir}/loop")
    rtf.ResilientMonitoredSession(checkpoint_dir=run_dir).close()
    assert rtf.latest_checkpoint(".", f"{run_dir}/checkpoint") == f"{run_dir}/model.ckpt-0"
