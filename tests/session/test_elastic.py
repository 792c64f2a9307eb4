"""An elastic dataset in one process gives what the same stages give on stock, and resumes where it was."""

import collections
import contextlib
import gzip
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import resilient_tf as rtf
from resilient_tf.inputs.elastic import cursor, ranges
from resilient_tf.runtime.compat import tf

FIXTURE = Path(__file__).parent / "fixtures" / "queue-1"
Dataset, experimental = tf.data.Dataset, tf.data.experimental
SIZES = [7, 0, 23, 1, 0, 0, 40, 12, 0]
ITEMS = list(zip(np.cumsum([0, *SIZES[:-1]]), np.cumsum(SIZES)))
RECORDS = sum(SIZES)
Pair = collections.namedtuple("Pair", "id text")

STAGES = {
    "none": lambda d: d,
    "shuffle, map, batch": lambda d: d.shuffle(20).map(lambda x: x + 0, 2).batch(4).prefetch(3),
    "batch, shuffle": lambda d: d.batch(3).shuffle(5).batch(1).repeat(1),
    "filter": lambda d: d.filter(lambda x: x % 3 > 0).shuffle(9).batch(4),
    "filter of batches": lambda d: d.batch(2).filter(lambda x: x[0] % 4 > 0),
    "tuples": lambda d: d.map(lambda x: [x, tf.as_string(x)]).batch(5).map(lambda x, _: x),
    "named tuples": lambda d: d.map(lambda x: Pair(x, "a")).batch(5).map(lambda pair: pair.id),
    "dicts and sparse": lambda d: (
        d.map(lambda x: {"a": tf.SparseTensor([[0]], [x], [1])}).batch(5).map(lambda x: x["a"].values)
    ),
    "padded": lambda d: d.shuffle(9).map(lambda x: x[None]).padded_batch(3, [None]).prefetch(2),
    "map and batch": lambda d: d.apply(experimental.map_and_batch(lambda x: x, 6)),
    "options": lambda d: d.with_options(tf.data.Options()).batch(4),
    "numbered": lambda d: d.batch(4).enumerate().map(lambda _, x: x),
    "unbatch": lambda d: d.batch(4).unbatch().shuffle(7).batch(3),
}


@pytest.fixture(autouse=True)
def _graph():
    with tf.Graph().as_default():
        yield


def shared(**settings):
    return rtf.data.elastic_dataset(ITEMS, lambda start, end: Dataset.range(start, end), **settings)


def values(dataset):
    batch, found = tf.data.make_one_shot_iterator(dataset).get_next(), []
    with tf.Session() as session, contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            found.append(session.run(batch))
    return found


class Stop(Exception):
    pass


def counting(ids):
    ids, step = tf.reshape(ids, [-1]), tf.train.get_or_create_global_step()
    seen = tf.get_variable("seen", [RECORDS], tf.int64, tf.zeros_initializer())
    return tf.group(tf.scatter_add(seen, ids, tf.ones_like(ids), True), step.assign_add(1, True)), seen


def train(master, run_dir, make, stop_after=None, threads=1, **settings):
    """Returns how often each record has been trained on."""
    with tf.Graph().as_default():
        train_op, seen = counting(tf.data.make_one_shot_iterator(make()).get_next())
        supervisor = rtf.Supervisor(logdir=run_dir, summary_op=None)

        def loop():
            with contextlib.suppress(tf.errors.OutOfRangeError):
                for _ in range(stop_after or RECORDS * 9):
                    session.run(train_op)

        with contextlib.suppress(Stop), supervisor.managed_session(master, **settings) as session:
            others = [threading.Thread(target=loop) for _ in range(threads - 1)]
            for each in others:
                each.start()
            loop()
            for each in others:
                each.join()
            counts = session.run(seen)
            if stop_after:
                # Stands for SIGTERM, which would end the test's process.
                session._tracker.elastic.hand_back(has_failed=False)
                supervisor.saver.save(session, supervisor.save_path)
                raise Stop
        return counts


def on_stock(stages):
    return np.bincount(
        np.concatenate([np.ravel(each) for each in values(stages(Dataset.range(RECORDS)))]), minlength=RECORDS
    )


@pytest.mark.parametrize("name", STAGES)
def test_it_gives_what_stock_gives(master, run_dir, name):
    assert train(master, run_dir, lambda: STAGES[name](shared())).tolist() == on_stock(STAGES[name]).tolist()


@pytest.mark.parametrize("name", ["shuffle, map, batch", "batch, shuffle", "filter", "padded", "unbatch"])
def test_a_stopped_run_goes_on_with_the_records_that_no_step_has_had(run_dir, name, caplog):
    def make():
        return STAGES[name](shared())

    before, expected = train("", run_dir, make, stop_after=6), on_stock(STAGES[name])
    after = train("", run_dir, make)
    assert 0 < before.sum() < expected.sum() and (after >= expected).all()
    if name == "unbatch":
        assert "UnbatchDataset hides which records" in caplog.text
    elif name == "padded":  # Single records are reported some at a time.
        assert (after - expected).sum() < before.sum()
    else:
        assert after.tolist() == expected.tolist()


def test_a_version_1_queue_goes_on(run_dir):
    shutil.copytree(FIXTURE, run_dir)
    before = tf.train.load_variable(run_dir, "seen")
    assert before.sum() == 24 and (np.diff(before) != 0).sum() > 4
    assert train("", run_dir, lambda: shared(seed=5).shuffle(20).batch(4)).tolist() == [1] * RECORDS


def test_another_list_starts_the_queue_over_with_a_warning(run_dir, caplog, monkeypatch):
    monkeypatch.setattr(cursor, "_earlier_digests", set())  # As in a new process.
    shutil.copytree(FIXTURE, run_dir)
    assert train("", run_dir, lambda: shared(seed=6).batch(4)).sum() == 24 + RECORDS
    assert "its queue starts over" in caplog.text


def test_threads_share_one_iterator(master, run_dir):
    counts = train(master, run_dir, lambda: shared(epochs=3, seed=1).shuffle(10).batch(2), threads=4)
    assert counts.tolist() == [3] * RECORDS


def test_a_session_with_one_thread_does_not_wait_for_itself(run_dir):
    config = tf.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
    assert train("", run_dir, lambda: shared().batch(5), config=config).tolist() == [1] * RECORDS


def test_a_stock_session_gets_every_item_in_the_seeds_order():
    def order(seed):
        return values(rtf.data.elastic_dataset(range(9), Dataset.from_tensors, epochs=2, seed=seed))

    assert order(None) == [*range(9)] * 2 and order(1) == order(1) != order(2)
    assert sorted(order(1)[:9]) == sorted(order(1)[9:]) == [*range(9)] and order(1)[:9] != order(1)[9:]


def test_an_iterator_that_turns_to_other_data_comes_back_to_its_place(master, run_dir):
    iterator = tf.data.Iterator.from_structure(tf.int64, [None])
    to_shared = iterator.make_initializer(shared().shuffle(10).batch(4).prefetch(2))
    to_other = iterator.make_initializer(Dataset.range(5).batch(5))
    batch = iterator.get_next()
    train_op, seen = counting(batch)
    with rtf.Supervisor(logdir=run_dir).managed_session(master) as session:
        for _ in range(3):
            session.run(to_shared)
            for _ in range(5):
                session.run(train_op)
            session.run(to_other)
            assert session.run(batch).tolist() == [*range(5)]
        assert np.bincount(session.run(seen)).tolist() == [RECORDS - 60, 60]


@pytest.mark.parametrize("steps", [RECORDS, RECORDS - 9])
def test_a_loop_over_epochs_that_counts_its_steps_never_runs_out(run_dir, steps):
    iterator = tf.data.make_initializable_iterator(shared().batch(1))
    train_op, seen = counting(iterator.get_next())
    with rtf.Supervisor(logdir=run_dir).prepare_or_wait_for_session(start_standard_services=False) as session:
        for _ in range(3):
            session.run(iterator.initializer)
            for _ in range(steps):
                session.run(train_op)
        assert session.run(seen).tolist() == np.bincount(np.arange(3 * steps) % RECORDS).tolist()


@pytest.mark.parametrize(
    ("stages", "said"),
    [
        (lambda d: d.repeat(), "Give epochs"),
        (lambda d: d.apply(experimental.shuffle_and_repeat(5, 2)), "Give epochs"),
        (lambda d: d.shard(2, 0), "the queue does the sharing"),
        (lambda d: d.cache(), "one worker's share"),
        (lambda d: d.batch(2).take(3), "would drop records"),
        (lambda d: d.concatenate(Dataset.range(3)), "combined with another"),
        (lambda d: d.concatenate(shared()), "two elastic datasets"),
    ],
)
def test_a_stage_that_would_lose_records_is_refused(run_dir, stages, said):
    with pytest.raises(rtf.errors.InputError, match=said):
        train("", run_dir, lambda: stages(shared()))


@pytest.mark.parametrize(
    ("arguments", "error", "said"),
    [
        ({"items": []}, ValueError, "no items"),
        ({"items": "/nowhere/*.txt"}, ValueError, r"No file matches '/nowhere/\*.txt'"),
        ({"items": "."}, ValueError, "is a directory"),
        ({"items": ["a", 1]}, ValueError, "differ in type"),
        ({"items": [{"a": 1}]}, TypeError, "not text, a number"),
        ({"items": 5}, TypeError, "a pattern or a Python list"),
        ({"epochs": 0}, ValueError, "epochs must be"),
        ({"seed": "1"}, ValueError, "seed must be"),
        ({"read": "lines"}, TypeError, "read must be a function"),
        ({"read": lambda name: name}, TypeError, "must return a tf.data.Dataset"),
        ({"items": [ranges.FileRange("a", 0, 1)]}, TypeError, "read_lines"),
    ],
)
def test_bad_arguments_raise_at_once(arguments, error, said):
    with pytest.raises(error, match=said):
        rtf.data.elastic_dataset(**{"items": ["a"], "read": tf.data.TextLineDataset, **arguments})


def write_records(path, records):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for each in records:
            writer.write(each)


def test_a_damaged_file_and_a_bad_record_raise_with_the_items_name(tmp_path, run_dir):
    for name in "abc":
        write_records(tmp_path / f"{name}.rec", [b"1", b"2", b"x" if name == "c" else b"3"])
    (tmp_path / "b.rec").write_bytes((tmp_path / "b.rec").read_bytes()[:-3])

    def make(pattern):
        records = rtf.data.elastic_dataset(tmp_path / pattern, tf.data.TFRecordDataset)
        return records.map(lambda text: tf.strings.to_number(text, tf.int64)).batch(1)

    with pytest.raises(tf.errors.DataLossError, match=r"Cannot read the item \S+/b\.rec\. "):
        train("", run_dir, lambda: make("[ab].rec"))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"failed on a record of .*/c\.rec\. "):
        train("", run_dir + "2", lambda: make("[ac].rec"))


def in_ranges(path, size, read):
    return values(rtf.data.elastic_dataset(rtf.data.file_ranges([path], size), read))


@pytest.mark.parametrize("size", [1, 7, 64, 1000])
def test_ranges_give_each_record_once_as_stock_reads_it(tmp_path, monkeypatch, size):
    monkeypatch.setattr(ranges, "_CHUNK_BYTES", 32)
    texts = [b"a\nbb\r\n\n" + b"c" * 90 + b"\n\n\xef\xbb\xbfd\0\n", b"\xef\xbb\xbfone\r\ntwo", b"\n"]
    for number, text in enumerate(texts):
        path = tmp_path / f"{number} [x].txt"
        path.write_bytes(text)
        assert in_ranges(path, size, rtf.data.read_lines) == values(tf.data.TextLineDataset(str(path)))
    records = [b"", b"\0" * 50, b"a", bytes(range(100)), b"", b"end\0"]
    write_records(tmp_path / "records", records)
    assert in_ranges(tmp_path / "records", size, rtf.data.read_tfrecords) == records


def test_a_file_that_cannot_be_split_says_why(tmp_path):
    inner, outer, packed, cut = (tmp_path / name for name in ("inner", "outer", "packed", "cut"))
    write_records(inner, [b"record"] * 9)
    write_records(outer, [inner.read_bytes()] * 2)
    packed.write_bytes(gzip.compress(inner.read_bytes()))
    cut.write_bytes(inner.read_bytes()[:-2])
    for path, read, said in [
        (outer, rtf.data.read_tfrecords, "holds TFRecords itself"),
        (packed, rtf.data.read_tfrecords, "is compressed"),
        (packed, rtf.data.read_lines, "is compressed"),
        (cut, rtf.data.read_tfrecords, "damaged"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"{path.name} .*{said}"):
            in_ranges(path, 50, read)
