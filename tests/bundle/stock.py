"""TensorFlow's own save and restore ops, as the reference for the format."""

import cramjam
import numpy as np

from resilient_tf.checkpoint.bundle import format as bundle_format
from resilient_tf.checkpoint.bundle import table
from resilient_tf.checkpoint.bundle.files import InputFile
from resilient_tf.runtime.compat import tf


def _spec(shape, box):
    if box is None:
        return ""
    if isinstance(box, str):
        return box
    return " ".join(map(str, shape)) + " " + ":".join(f"{start},{size}" for start, size in zip(*box))


def save(prefix, *shards):
    """Each shard is a list of (key, dtype, values, full shape, box)."""
    with tf.Graph().as_default(), tf.Session() as session:
        parts = [f"{prefix}_part{index}" for index in range(len(shards))]
        for part, items in zip(parts, shards):
            session.run(
                tf.raw_ops.SaveV2(
                    prefix=part,
                    tensor_names=[key for key, *_ in items],
                    shape_and_slices=[_spec(shape, box) for *_, shape, box in items],
                    tensors=[_constant(values, dtype) for _, dtype, values, _, _ in items],
                )
            )
        session.run(
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=parts, destination_prefix=str(prefix), delete_old_dirs=False
            )
        )


def _constant(values, dtype):
    if dtype.is_quantized:
        return tf.bitcast(tf.constant(values), dtype)
    return tf.constant(values, dtype, values.shape)


def restore(prefix, key, dtype, shape=None, box=None):
    with tf.Graph().as_default(), tf.Session() as session:
        (value,) = tf.raw_ops.RestoreV2(
            prefix=str(prefix), tensor_names=[key], shape_and_slices=[_spec(shape, box)], dtypes=[dtype]
        )
        return np.asarray(session.run(value), object if dtype == tf.string else None)


def compress(path):
    """Rewrites an index or a V1 file with Snappy blocks, as some builds of TensorFlow write them."""
    rows, output = list(table.read_table(InputFile(str(path)))), bytearray()

    def append(block_rows):
        block = bytes(cramjam.snappy.compress_raw(table._encode_block(block_rows)))
        handle = len(output), len(block)
        output.extend(block + b"\1" + bundle_format.crc_bytes(bundle_format.extend_crc(0, block + b"\1")))
        return handle

    listing = [(rows[-1][0], table._encode_handle(append(rows)))]
    footer = table._footer(append([]), append(listing))
    with open(path, "wb") as file:
        file.write(output + footer)


def save_iterator(prefix):
    """Saves an iterator that has given 0, 1 and 2. Returns a function that reads on from a checkpoint."""
    graph = tf.Graph()
    with graph.as_default():
        iterator = tf.data.make_one_shot_iterator(tf.data.Dataset.range(10))
        element = iterator.get_next()
        saver = tf.train.Saver([tf.data.experimental.make_saveable_from_iterator(iterator)])
        with tf.Session() as session:
            for _ in range(3):
                session.run(element)
            saver.save(session, str(prefix), write_meta_graph=False, write_state=False)

    def next_after_restoring(path):
        with graph.as_default(), tf.Session() as session:
            saver.restore(session, str(path))
            return session.run(element)

    return next_after_restoring
