"""Damage, misuse, threads and memory."""

import concurrent.futures
import errno
import os
import tracemalloc

import numpy as np
import pytest

from resilient_tf.checkpoint.bundle import BundleError, BundleWriter, MissingFileError, open_checkpoint
from resilient_tf.checkpoint.bundle.files import CHUNK_BYTES
from resilient_tf.checkpoint.bundle.tensors import view_of

from . import stock

INDEX, DATA = "m.index", "m.data-00000-of-00001"


@pytest.fixture
def prefix(tmp_path):
    with BundleWriter(tmp_path / "m") as writer:
        writer.add("numbers", np.arange(4.0))
        writer.add("strings", [b"one", b"", b"x" * 130])
        for column in (0, 1):
            writer.add("parts", np.ones((2, 1), np.int8), full_shape=(2, 2), box=((0, column), (2, 1)))
        writer.finish()
    return tmp_path / "m"


def verify(prefix):
    with open_checkpoint(prefix) as reader:
        reader.verify()


def read_all(prefix):
    with open_checkpoint(prefix) as reader:
        return {key: reader.read(key) for key in reader.tensors}


def assert_all_damage_is_found(path, action):
    good = path.read_bytes()
    # No reader looks at the zeros before an index's signature, and the last number may run on into them.
    padding = range(len(good[:-8].rstrip(b"\0")), len(good) - 8) if path.name == INDEX else range(0)
    for position in range(len(good)):
        bits = () if position in padding else (1,) if position == padding.start - 1 else (1, 128)
        flipped = [good[:position] + bytes([good[position] ^ bit]) + good[position + 1 :] for bit in bits]
        for damaged in [*flipped, good[:position]]:
            with open(path, "r+b") as file:
                file.write(damaged)
                file.truncate()
            with pytest.raises(BundleError, match=path.name):
                action(path.parent / "m")


@pytest.mark.parametrize("action", [verify, read_all])
@pytest.mark.parametrize("name", [INDEX, DATA])
def test_every_flip_and_truncation_is_found(prefix, name, action):
    assert_all_damage_is_found(prefix.parent / name, action)


def test_every_flip_in_a_saved_iterator_is_found(tmp_path):
    stock.save_iterator(tmp_path / "m")
    assert_all_damage_is_found(tmp_path / DATA, verify)


@pytest.mark.parametrize("name", [INDEX, DATA])
def test_a_missing_file_is_named(prefix, name):
    (prefix.parent / name).unlink()
    with pytest.raises(MissingFileError, match=name):
        verify(prefix)


def test_a_missing_partition_spoils_only_its_own_boxes(tmp_path):
    with BundleWriter(tmp_path / "m") as writer:
        writer.add("w", np.arange(2), full_shape=(4,), box=((0,), (2,)))
        writer.finish()
    with open_checkpoint(tmp_path / "m") as reader:
        assert reader.read("w", ((1,), (1,))).tolist() == [1]
        reader.verify()
        with pytest.raises(BundleError, match="lacks some partitions of 'w'"):
            reader.read("w")


def test_an_open_reader_outlives_its_files(prefix):
    with open_checkpoint(prefix) as reader:
        with BundleWriter(prefix) as unfinished:
            unfinished.add("numbers", np.zeros(40))
        assert os.listdir(prefix.parent) == []
        seen = []
        reader.verify(lambda done, total: seen.append((done, total)))
        assert seen == sorted(seen) and seen[-1][0] == seen[-1][1] > 0
        assert reader.read("numbers").tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="closed"):
        reader.read("numbers")


def test_bad_requests_to_a_reader(prefix):
    with open_checkpoint(prefix) as reader:
        with pytest.raises(BundleError, match="no tensor named 'absent'"):
            reader.read("absent")
        with pytest.raises(ValueError, match="not inside 'numbers'"):
            reader.read("numbers", ((3,), (2,)))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda writer: writer.add("w", np.zeros(2), full_shape=(4,), box=((0,), (2,))), "already in"),
        (lambda writer: writer.add("w", np.zeros(2), full_shape=(4,), box=((1,), (2,))), "overlap"),
        (lambda writer: writer.add("w", np.zeros(2), full_shape=(4,), box=((3,), (2,))), "do not fit"),
        (lambda writer: writer.add("", np.zeros(2)), "cannot name"),
        (lambda writer: writer.begin("v", np.int8, (2,)), "0 of its 2 bytes"),
        (lambda writer: writer.begin("v", np.int8, (2,)).write(np.zeros(3, np.int8)), "more than"),
        (lambda writer: writer.begin("v", np.int8, (2,)).write(np.zeros(2, np.uint8)), "given uint8"),
    ],
)
def test_a_misused_writer_leaves_nothing(tmp_path, misuse, message):
    with pytest.raises((TypeError, ValueError), match=message), BundleWriter(tmp_path / "m") as writer:
        writer.add("w", np.zeros(2), full_shape=(4,), box=((0,), (2,)))
        misuse(writer)
        writer.finish()
    assert os.listdir(tmp_path) == []


def test_a_full_disk_passes_through(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(OSError, match="No space"), BundleWriter(tmp_path / "m") as writer:
        writer.add("w", np.zeros(2))
    assert os.listdir(tmp_path) == []


def test_threads_share_a_writer_and_a_reader(tmp_path):
    prefix = tmp_path / "run [1] é*"
    tensors = {f"t{seed}": np.random.RandomState(seed).rand(64, 100) for seed in range(16)}

    def write(key):
        sink = writer.begin(key, np.float64, (64, 100))
        for row in tensors[key]:
            sink.write(row)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        with BundleWriter(prefix) as writer:
            list(pool.map(write, tensors))
            writer.finish()
        with open_checkpoint(prefix) as reader:
            np.testing.assert_array_equal(list(pool.map(reader.read, tensors)), list(tensors.values()))


@pytest.mark.parametrize(
    ("box", "overhead"),
    [
        (((1, 100, 0), (1, 50, 2048)), 1),
        (((0, 0, 8), (3, 600, 16)), 1),
        (((0, 1, 1), (3, 598, 2040)), 1.01),
    ],
)
def test_a_box_costs_its_own_bytes(tmp_path, monkeypatch, box, overhead):
    values = np.arange(3 * 600 * 2048, dtype=np.int32).reshape(3, 600, 2048)
    with BundleWriter(tmp_path / "m") as writer:
        writer.add("w", values)
        writer.finish()
    counts, preadv = [], os.preadv
    with open_checkpoint(tmp_path / "m") as reader:
        monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
        tracemalloc.start()
        try:
            result = reader.read("w", box)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert np.array_equal(result, view_of(values, box))
    assert result.nbytes <= sum(counts) <= overhead * result.nbytes
    assert peak < result.nbytes + 2 * CHUNK_BYTES
