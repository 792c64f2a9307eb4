"""Files that no Saver of this TensorFlow writes, but that it reads."""

import numpy as np
import pytest

from resilient_tf.checkpoint.bundle import BundleError, BundleWriter, open_checkpoint, reader, table
from resilient_tf.checkpoint.bundle.files import InputFile
from resilient_tf.runtime.compat import tf

from . import stock

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def assert_both_read(prefix, key="w"):
    np.testing.assert_array_equal(stock.restore(prefix, key, tf.float32), VALUES)
    with open_checkpoint(prefix) as ours:
        ours.verify(keys=[key])
        np.testing.assert_array_equal(ours.read(key), VALUES)


@pytest.fixture
def prefix(tmp_path):
    with BundleWriter(tmp_path / "m") as writer:
        writer.add("w", VALUES)
        writer.add("z", np.zeros(4))
        writer.finish()
    return tmp_path / "m"


@pytest.mark.parametrize("version", [1, 2])
def test_snappy_blocks(tmp_path, graph, version):
    variable = tf.Variable(VALUES, name="w")
    with tf.Session() as session:
        session.run(variable.initializer)
        prefix = tf.train.Saver(write_version=version).save(session, str(tmp_path / "m"))
    stock.compress(prefix + ".index" * (version == 2))
    assert_both_read(prefix)


def test_stray_bytes_in_the_footers_padding(prefix):
    index = prefix.with_suffix(".index")
    index.write_bytes(index.read_bytes()[:-10] + b"xy" + table.MAGIC)
    assert_both_read(prefix)


def test_a_lost_shard_spoils_only_its_own_tensors(tmp_path):
    stock.save(tmp_path / "m", *([(key, tf.float32, VALUES, None, None)] for key in ("w", "slot")))
    (tmp_path / "m.data-00001-of-00002").unlink()
    assert_both_read(tmp_path / "m")
    with open_checkpoint(tmp_path / "m") as ours, pytest.raises(BundleError, match="00001-of-00002"):
        ours.verify()


def test_what_our_reader_refuses_is_offered_to_tensorflows(prefix, monkeypatch):
    monkeypatch.setattr(reader, "BUNDLE_VERSION", -1)
    with pytest.raises(BundleError, match="needs a reader of format version"):
        reader.BundleReader(str(prefix))
    assert_both_read(prefix)


def test_what_both_refuse_is_damaged(prefix):
    index = prefix.with_suffix(".index")
    rows = dict(table.read_table(InputFile(str(index))))
    index.write_bytes(table.encode_table({**rows, b"": b"\xff"}.items()))
    with pytest.raises(BundleError, match="TensorFlow cannot read"):
        open_checkpoint(prefix)
