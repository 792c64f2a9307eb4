"""A position is applied where it is meant, and nowhere else."""

import contextlib
import itertools
import logging
import shutil
import time
from pathlib import Path

import pytest

import resilient_tf as rtf
from resilient_tf.inputs import cursor
from resilient_tf.inputs.position import Position, Positions, Stage
from resilient_tf.runtime.compat import tf
from resilient_tf.session.input_tracker import InputTracker
from resilient_tf.testing import inject

FIXTURE = Path(__file__).parent / "fixtures" / "positions-1"
Dataset, one_shot = tf.data.Dataset, tf.data.make_one_shot_iterator


class Crash(Exception):
    pass


@pytest.fixture(autouse=True)
def _fresh_graph(graph, caplog):
    caplog.set_level(logging.INFO, "resilient_tf")


@contextlib.contextmanager
def crashing(run_dir, master="", hooks=(), **options):
    """A session that has saved after each of its steps, and does not finish."""
    settings = {"hooks": hooks, "save_checkpoint_steps": 1, "resilience": rtf.Options(**options)}
    with pytest.raises(Crash), rtf.ResilientMonitoredSession(master, True, run_dir, **settings) as sess:
        yield sess
        raise Crash


def step_on(batch):
    advance = tf.train.get_or_create_global_step().assign_add(tf.minimum(batch + 1, 1))
    with tf.control_dependencies([advance]):
        return tf.identity(batch)


def take(run_dir, make_dataset, count, master="", **options):
    with tf.Graph().as_default():
        step = step_on(one_shot(make_dataset()).get_next())
        with crashing(run_dir, master, **options) as sess:
            taken = [sess.run(step).tolist() for _ in range(count)]
    return taken


def test_an_unseeded_shuffle_of_several_epochs_goes_on_where_it_was(master, run_dir):
    def epochs():
        return Dataset.range(10).shuffle(10).repeat(3)

    taken = [each for count in (4, 13, 13) for each in take(run_dir, epochs, count, master)]
    orders = [taken[start : start + 10] for start in (0, 10, 20)]
    assert [sorted(each) for each in orders] == [list(range(10))] * 3
    assert orders[0] != orders[1] != orders[2]


def test_two_runs_still_shuffle_differently(tmp_path):
    first, second = (take(str(tmp_path / name), lambda: Dataset.range(99).shuffle(99), 9) for name in "ab")
    assert first != second


def test_other_data_starts_at_its_beginning(run_dir, caplog):
    take(run_dir, lambda: Dataset.range(9), 3)
    assert take(run_dir, lambda: Dataset.range(10, 19), 2) == [10, 11]
    assert "starts over, because" in caplog.text


@pytest.mark.parametrize(("second", "expected"), [(0, [3, 4]), (50, [50, 51])])
def test_a_generator_is_resumed_only_if_it_repeats_itself(run_dir, second, expected):
    def numbers(first):
        return lambda: Dataset.from_generator(lambda: itertools.count(first), tf.int64, [])

    take(run_dir, numbers(0), 3)
    assert take(run_dir, numbers(second), 2) == expected


def test_resuming_reads_only_what_followed_the_last_state(run_dir, monkeypatch):
    def costly():
        return Dataset.range(99).map(lambda each: tf.gather(tf.range(99, dtype=tf.int64), each))

    monkeypatch.setattr(cursor, "STATE_SECS", 0.0)
    monkeypatch.setattr(cursor, "_STATE_BUDGET", float("inf"))
    take(run_dir, costly, 30)
    skipped, skip = [], cursor.Cursor._skip
    monkeypatch.setattr(
        cursor.Cursor, "_skip", lambda self, *rest: (skipped.append(self._offset), skip(self, *rest))
    )
    assert take(run_dir, costly, 1) == [30] and skipped[0] == 29


def test_an_endless_input_is_not_read_again_for_long(run_dir, caplog):
    delay = [0.0]

    def slow():
        def numbers():
            for each in itertools.count():
                time.sleep(delay[0])
                yield each

        return Dataset.from_generator(numbers, tf.int64, [])

    take(run_dir, slow, 20)
    delay[0] = 0.05
    (first,) = take(run_dir, slow, 1, max_skip_secs=0.1)
    assert first < 20 and f"max_skip_secs: at most {20 - first} batches repeated" in caplog.text


def _train_and_validate(run_dir, steps):
    with tf.Graph().as_default():
        iterator = tf.data.Iterator.from_structure(tf.int64, [])
        training, validation = map(iterator.make_initializer, (Dataset.range(9), Dataset.range(100, 109)))
        batch = iterator.get_next()
        step = step_on(batch)
        with crashing(run_dir) as sess:
            sess.run(validation)
            taken = [sess.run(batch), sess.run(batch)]
            sess.run(training)
            taken += [sess.run(step) for _ in range(steps)]
    return taken


def test_a_validation_pass_is_never_moved(run_dir):
    assert _train_and_validate(run_dir, 3) == [100, 101, 0, 1, 2]
    assert _train_and_validate(run_dir, 2) == [100, 101, 3, 4]


def _counted_epochs(run_dir, *lengths):
    with tf.Graph().as_default():
        iterator = tf.data.make_initializable_iterator(Dataset.range(4))
        step, taken = step_on(iterator.get_next()), []
        with crashing(run_dir) as sess:
            for length in lengths:
                sess.run(iterator.initializer)
                taken += [sess.run(step) for _ in range(length)]
    return taken


def test_a_loop_that_counts_the_steps_of_each_epoch_gets_whole_epochs(run_dir):
    assert _counted_epochs(run_dir, 4, 2) == [0, 1, 2, 3, 0, 1]
    assert _counted_epochs(run_dir, 4) == [0, 1, 2, 3]


def test_only_the_first_pass_after_a_restart_is_moved(run_dir):
    assert _counted_epochs(run_dir, 2) == [0, 1]
    assert _counted_epochs(run_dir, 2, 3) == [2, 3, 0, 1, 2]


def test_a_batch_whose_step_failed_is_trained_on_after_all(server_master, run_dir):
    step = step_on(one_shot(Dataset.range(9)).get_next())
    with crashing(run_dir, server_master) as sess, inject(at_step=3):
        assert [sess.run(step) for _ in range(6)] == list(range(6))


def test_a_fed_batch_is_not_counted_as_taken(run_dir):
    batch = one_shot(Dataset.range(9)).get_next()
    step = step_on(batch)
    with crashing(run_dir) as sess:
        assert [sess.run(step), sess.run(step, {batch: 77}), sess.run(step)] == [0, 77, 1]
    assert take(run_dir, lambda: Dataset.range(9), 1) == [2]


def test_input_that_is_not_kept_is_named_once(run_dir, caplog):
    fed = tf.placeholder(tf.int64, [])
    step = step_on(fed)
    with crashing(run_dir) as sess:
        assert [sess.run(step, {fed: each}) for each in range(3)] == [0, 1, 2]
    assert caplog.text.count("is fed from Python") == 1


def test_the_position_of_a_fed_loop_is_found_again(master, run_dir, caplog):
    positions = []
    for _ in range(2):
        with tf.Graph().as_default():
            fed = tf.placeholder(tf.int64, [])
            step = step_on(fed)
            with crashing(run_dir, master) as sess:
                positions += [sess.run(step, {fed: rtf.input_position(sess)}) for _ in range(3)]
    assert positions == list(range(6)) and "is fed from Python" not in caplog.text
    with tf.Session() as stock:
        assert rtf.input_position(stock) is None


def test_the_users_graph_gets_none_of_our_ops_and_may_still_grow(graph, master, run_dir):
    step = step_on(one_shot(Dataset.range(9).shuffle(1)).get_next())
    with rtf.Supervisor(logdir=run_dir).managed_session(master, start_standard_services=False) as sess:
        before = graph.as_graph_def()
        assert [sess.run(step), sess.run(step)] == [0, 1] and graph.as_graph_def() == before
        graph._unsafe_unfinalize()
        with tf.control_dependencies([step]):
            later = tf.data.experimental.get_single_element(Dataset.range(1).map(lambda each: each + 7))
        assert sess.run(later + step) == 9


def test_a_stored_file_of_format_1_is_applied(run_dir, caplog):
    shutil.copytree(FIXTURE, run_dir)
    fed = tf.placeholder(tf.int64, [])
    step_on(fed)
    with crashing(run_dir) as sess:
        assert rtf.input_position(sess) == 3
    stored = (FIXTURE / ".resilient_tf.model.ckpt-3.positions").read_bytes().partition(b"\n")[2]
    (record,) = map(Position.decode, Positions.decode(stored).records.values())
    assert (record.ordinal, record.start, record.state_at) == (0, 0, 1) and record.state


def test_two_producers_shuffle_each_in_its_own_order(run_dir):
    first, second = (tf.train.range_input_producer(50).dequeue() for _ in range(2))
    step = step_on(tf.cast(first, tf.int64))
    with crashing(run_dir) as sess:
        ours, theirs = zip(*(sess.run([step, second]) for _ in range(9)))
    assert ours != theirs


def test_threads_that_share_an_epoch_limit_keep_to_it(run_dir):
    items = tf.train.limit_epochs(tf.range(10, dtype=tf.int64), 2)
    step, count = step_on(tf.train.batch([items], 1, num_threads=4, enqueue_many=True)[0]), 0
    with rtf.ResilientMonitoredSession(checkpoint_dir=run_dir) as sess:
        while not sess.should_stop():
            sess.run(step)
            count += 1
    assert count == 20


def test_an_initialiser_runs_once_and_its_feeds_are_remembered_as_they_were(server_master, run_dir):
    fed = tf.placeholder(tf.int64, [None]), tf.sparse_placeholder(tf.int64)
    iterator = tf.data.make_initializable_iterator(Dataset.from_tensor_slices(fed[0]).shuffle(9))
    step, values = step_on(iterator.get_next()), [1, 2, 3, 4]
    with crashing(run_dir, server_master) as sess, inject(at_step=2):
        sess.run(iterator.initializer, {fed[0]: values, fed[1]: tf.SparseTensorValue([[0, 0]], [1], [1, 1])})
        values.clear()
        assert sorted(sess.run(step) for _ in range(4)) == [1, 2, 3, 4]


def test_batches_that_a_loop_has_taken_are_not_taken_again(run_dir, caplog):
    iterator = one_shot(Dataset.range(9).shuffle(1))
    skip = tf.while_loop(lambda last: last < 3, lambda _: iterator.get_next(), [tf.constant(0, tf.int64)])
    step = step_on(iterator.get_next())
    with crashing(run_dir) as sess:
        sess.run(skip)
        assert sess.run(step) == 4
    assert "is not kept" in caplog.text


def test_runs_that_only_add_up_gradients_move_the_position(run_dir):
    taken = []
    for _ in range(2):
        with tf.Graph().as_default():
            batch, total = (
                one_shot(Dataset.range(9)).get_next(),
                tf.Variable(0, collections=["local_variables"], dtype=tf.int64),
            )
            add, apply = total.assign_add(batch), tf.train.get_or_create_global_step().assign_add(total)
            with crashing(run_dir) as sess:
                taken += [sess.run([batch, add])[0] for _ in range(2)]
                sess.run(apply)
                sess.run(apply)
    assert taken == [0, 1, 2, 3]


def test_an_error_that_a_session_repeats_at_once_is_one_recovery(server_master, run_dir, caplog):
    step = step_on(tf.constant(1, tf.int64))
    with crashing(run_dir, server_master) as sess, inject(times=3):
        assert sess.run(step) == 1
    assert caplog.text.count("recovered in") == 1


def test_a_task_that_finishes_tells_the_servers_before_it_closes(server_master, monkeypatch):
    """A chief whose input has run out would wait for one that had not."""
    set_stage, stages = InputTracker.set_stage, []

    def over_a_slow_link(self, connection, stage):
        connection.pause(0.5 if stage is Stage.CLOSING else 0)
        set_stage(self, connection, stage)
        stages.append(stage)

    monkeypatch.setattr(InputTracker, "set_stage", over_a_slow_link)
    step = step_on(one_shot(Dataset.range(10)).get_next())
    with rtf.ResilientMonitoredSession(server_master) as sess:
        sess.run(step)
    assert stages == [Stage.TRAINING, Stage.CLOSING]
