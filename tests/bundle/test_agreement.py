"""We read what stock writes, and stock reads what we write."""

import itertools
import os
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from resilient_tf.checkpoint.bundle import BundleError, BundleWriter, MissingFileError, open_checkpoint
from resilient_tf.checkpoint.bundle.tensors import numpy_type, view_of
from resilient_tf.runtime.compat import tf

from . import stock

# Stock can join partitions of these types only.
JOINABLE = [tf.float32, tf.float64, tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.bool, tf.complex64]
DTYPES = [
    *JOINABLE,
    tf.complex128,
    tf.half,
    tf.bfloat16,
    tf.uint16,
    tf.qint8,
    tf.quint8,
    tf.qint32,
    tf.string,
]

seeded = settings(
    max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def values_for(dtype, shape):
    numbers = np.random.RandomState(0).randint(0, 200, int(np.prod(shape)))
    if dtype == tf.string:
        return np.array([b"\xff\x00" * number for number in numbers], object).reshape(shape)
    if dtype == tf.bool:
        numbers %= 2
    return numbers.astype(np.float32 if dtype.is_floating else int).astype(numpy_type(dtype)).reshape(shape)


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype == object:
        assert actual.tolist() == expected.tolist()
    else:
        assert actual.tobytes() == expected.tobytes()


@st.composite
def cases(draw, dtypes):
    """A tensor, a grid of partitions that covers it, and a box to read."""
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 5, 9, 70]), min_size=1, max_size=3)))
    grid, wanted = [], []
    for size in shape:
        cuts = sorted({0, size, *draw(st.lists(st.integers(0, size), max_size=2))})
        grid.append([(low, high - low) for low, high in zip(cuts, cuts[1:])])
        start = draw(st.integers(0, size - 1))
        wanted.append((start, draw(st.integers(1, size - start))))
    dtype = draw(st.sampled_from(dtypes))
    boxes = [tuple(zip(*cell)) for cell in itertools.product(*grid)]
    return dtype, values_for(dtype, shape), draw(st.permutations(boxes)), tuple(zip(*wanted))


@seeded
@given(case=cases(DTYPES))
def test_we_read_any_box_of_stock_partitions(tmp_path_factory, case):
    dtype, values, boxes, wanted = case
    prefix = tmp_path_factory.mktemp("stock") / "model"
    items = [("w/é", dtype, view_of(values, box), values.shape, box) for box in boxes]
    stock.save(prefix, *filter(None, [items[::2], items[1::2]]))
    with open_checkpoint(prefix) as reader:
        reader.verify()
        assert reader.tensors == {"w/é": (dtype, values.shape)}
        assert_same(reader.read("w/é"), values)
        assert_same(reader.read("w/é", wanted), view_of(values, wanted))


@seeded
@given(case=cases(JOINABLE))
def test_stock_reads_any_box_of_our_partitions(tmp_path_factory, case):
    dtype, values, boxes, wanted = case
    prefix = tmp_path_factory.mktemp("ours") / "model"
    with BundleWriter(prefix) as writer:
        for box in boxes:
            writer.add("w/é", view_of(values, box), full_shape=values.shape, box=box)
        writer.finish()
    assert_same(tf.train.load_variable(str(prefix), "w/é"), values)
    assert_same(stock.restore(prefix, "w/é", dtype, values.shape, wanted), view_of(values, wanted))


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)
def test_whole_tensors_give_stocks_bytes(tmp_path, dtype):
    tensors = {f"t{i}": values_for(dtype, shape) for i, shape in enumerate([(), (0,), (3, 0), (4, 3)])}
    stock.save(tmp_path / "stock", [(key, dtype, values, None, None) for key, values in tensors.items()])
    with BundleWriter(tmp_path / "ours") as writer:
        for key, values in tensors.items():
            writer.add(key, values, dtype=dtype)
        size = writer.finish()
    assert size == sum(path.stat().st_size for path in tmp_path.glob("ours*"))
    ours, theirs = (tmp_path / f"{name}.data-00000-of-00001" for name in ("ours", "stock"))
    assert ours.read_bytes() == theirs.read_bytes()
    with open_checkpoint(tmp_path / "stock") as reader:
        reader.verify()
        for key, values in tensors.items():
            assert_same(reader.read(key), values)
            assert_same(stock.restore(tmp_path / "ours", key, dtype), values)


def test_an_axis_that_stock_left_uncut(tmp_path):
    values = values_for(tf.float32, (4, 3))
    halves = [(values[:2], "4 3 0,2:-"), (values[2:], "4 3 2,2:-")]
    stock.save(tmp_path / "m", [("w", tf.float32, half, None, spec) for half, spec in halves])
    with open_checkpoint(tmp_path / "m") as reader:
        assert_same(reader.read("w"), values)


@pytest.mark.parametrize("start", [63, 64, 8191, 8192, 2**20, 2**27, 2**34, 2**55])
def test_partitions_far_into_a_tensor(tmp_path, start):
    shape, box, values = (2**56,), ((start,), (2,)), np.array([1, 2], np.int8)
    with BundleWriter(tmp_path / "m") as writer:
        writer.add("w", values, full_shape=shape, box=box)
        writer.finish()
    assert_same(stock.restore(tmp_path / "m", "w", tf.int8, shape, box), values)


def test_a_saver_restores_with_another_partitioning(tmp_path):
    values = values_for(tf.float32, (10, 4))
    with BundleWriter(tmp_path / "m") as writer:
        for start in (0, 5):
            sink = writer.begin("w", tf.float32, (5, 4), full_shape=(10, 4), box=((start, 0), (5, 4)))
            sink.write(values[start : start + 2])
            sink.write(values[start + 2 : start + 5])
        writer.finish()
    with tf.Graph().as_default(), tf.Session() as session:
        variable = tf.get_variable("w", (10, 4), partitioner=tf.fixed_size_partitioner(3))
        tf.train.Saver().restore(session, str(tmp_path / "m"))
        assert_same(session.run(tf.convert_to_tensor(variable)), values)


def test_stock_finds_each_of_many_keys(tmp_path):
    with BundleWriter(tmp_path / "m") as writer:
        for number in range(3000):
            writer.add(f"layer_{number}/kernel", np.int32(number))
        writer.finish()
    reader = tf.train.NewCheckpointReader(str(tmp_path / "m"))
    assert [reader.get_tensor(f"layer_{number}/kernel") for number in range(3000)] == list(range(3000))


def test_a_saved_iterator_is_verified_and_copied(tmp_path):
    next_after_restoring = stock.save_iterator(tmp_path / "iterator")
    with BundleWriter(tmp_path / "m") as writer:
        writer.add("text", b"ends in zero\x00")
        writer.copy_from(tmp_path / "iterator")
        writer.finish()
    with open_checkpoint(tmp_path / "m") as reader:
        reader.verify()
        assert reader.read("text").item() == b"ends in zero\x00"
        (key,) = set(reader.tensors) - {"text"}
        with pytest.raises(BundleError, match="variant"):
            reader.read(key)
    assert next_after_restoring(tmp_path / "m") == 3


def save_v1(directory, sharded):
    with tf.Graph().as_default(), tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as session:
        with tf.device("/cpu:0"):
            tf.get_variable("text", initializer=[b"a", b"b\x00"])
        with tf.device("/cpu:1"):
            start = tf.constant_initializer(3)
            tf.get_variable("w", (6, 2), initializer=start, partitioner=tf.fixed_size_partitioner(2))
        session.run(tf.global_variables_initializer())
        saver = tf.train.Saver(write_version=tf.train.SaverDef.V1, sharded=sharded)
        return os.path.basename(saver.save(session, str(directory / "m"), write_meta_graph=False))


@pytest.mark.parametrize("sharded", [False, True])
def test_v1_checkpoints_at_a_literal_path(tmp_path, sharded):
    (tmp_path / "plain").mkdir()
    name = save_v1(tmp_path / "plain", sharded)
    directory = tmp_path / "run [1] é*"
    (tmp_path / "plain").rename(directory)
    with open_checkpoint(directory / name) as reader, open_checkpoint(directory / "m") as by_stem:
        shutil.rmtree(directory)
        reader.verify()
        assert reader.tensors == by_stem.tensors == {"text": (tf.string, (2,)), "w": (tf.float32, (6, 2))}
        assert reader.read("text").tolist() == [b"a", b"b\x00"]
        assert reader.read("w", ((2, 1), (2, 1))).tolist() == [[3], [3]]


def test_damaged_v1_checkpoints(tmp_path):
    name = save_v1(tmp_path, sharded=True)
    shard = tmp_path / "m-00001-of-00002"
    shard.write_bytes(b"\x7f" + shard.read_bytes()[1:])
    with pytest.raises(BundleError, match="checksum"):
        open_checkpoint(tmp_path / name)
    shard.unlink()
    with pytest.raises(MissingFileError, match="m-00001-of-00002"):
        open_checkpoint(tmp_path / name)
