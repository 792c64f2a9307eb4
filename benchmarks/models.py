"""The models. Each builds its variables under the caller's device scope."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from resilient_tf.cli.drill.job import spiral_loss
from resilient_tf.runtime.compat import tf

from .job import Job

_ROW_FLOATS = 256
_ROWS_PER_MIB = 1024
# Two workers with steps of 30 ms change about 15,000 a second.
SPARSE_ROWS = 224


class Model(NamedTuple):
    loss: Any = None
    """What the optimizer minimises. With None, a step only adds `increment` to the global step."""
    increment: Any = 1
    accuracy: Any = None


def _choose(job: Job, count: int, among: int) -> Any:
    if not job.from_dataset:
        return tf.random.uniform([count], maxval=among, dtype=tf.int32)
    rows = np.random.default_rng(0).integers(among, size=(256, count), dtype=np.int32)
    batches = tf.data.Dataset.from_tensor_slices(rows).shuffle(len(rows)).repeat().prefetch(2)
    return tf.data.make_one_shot_iterator(batches).get_next()


def small(job: Job) -> Model:
    return Model(spiral_loss())


def empty(job: Job) -> Model:
    return Model()


def tables(job: Job) -> Model:
    """`job.mib` in `job.variables` tables. Like an embedding model, a step touches only a few rows."""
    rows = max(1, int(job.mib * _ROWS_PER_MIB / job.variables))
    # Thousands of resource variables take minutes to build, on stock too.
    resource = False if job.variables >= 100 else None
    initial = tf.random_uniform_initializer()
    made = [
        tf.get_variable(f"table_{n}", [rows, _ROW_FLOATS], initializer=initial, use_resource=resource)
        for n in range(job.variables)
    ]
    chosen = tf.random.uniform([8], maxval=rows, dtype=tf.int32)
    return Model(tf.add_n([tf.reduce_mean(tf.nn.embedding_lookup(table, chosen) ** 2) for table in made[:2]]))


def sparse(job: Job) -> Model:
    """`job.mib` in `job.variables` tables with rows of 256 bytes. A step changes `SPARSE_ROWS` of them."""
    rows, total = int(job.mib * 4096 / job.variables), 0
    initial = tf.random_uniform_initializer()
    for number in range(job.variables):
        table = tf.get_variable(f"table_{number}", [rows, 64], initializer=initial)
        chosen = tf.random.uniform([SPARSE_ROWS // job.variables], maxval=rows, dtype=tf.int32)
        total += tf.reduce_mean(tf.nn.embedding_lookup(table, chosen) ** 2)
    return Model(total)


def dense(job: Job) -> Model:
    """Like `tables`, but no snapshot can go by rows: the graph may update each table as a whole."""
    model = tables(job)
    for table in tf.trainable_variables():
        table.assign_sub(0.01 * table)
    return model


def download(job: Job) -> Model:
    """Each step pulls `job.mib` from the parameter server, and sends next to nothing back."""
    for number in range(job.ballast_mib // 16):
        ballast = tf.get_variable(f"ballast_{number}", [16 * _ROWS_PER_MIB, _ROW_FLOATS])
        # No step runs it, but a snapshot has to take such a variable whole.
        ballast.assign_sub(0.01 * ballast)
    payload = tf.get_variable("payload", [int(job.mib * _ROWS_PER_MIB), _ROW_FLOATS])
    # Always 1. TensorFlow would prune a transfer whose result went unused.
    return Model(increment=tf.cast(tf.is_finite(tf.reduce_sum(payload * tf.random.uniform([]))), tf.int64))


def embeddings(job: Job) -> Model:
    """Matrix factorisation of 100,000 users and items, each table in four partitions."""
    users, items = (
        tf.get_variable(name, [100_000, 32], partitioner=tf.fixed_size_partitioner(4))
        for name in ("users", "items")
    )
    user, item = (_choose(job, 512, 100_000) for _ in range(2))
    scores = tf.reduce_sum(tf.nn.embedding_lookup(users, user) * tf.nn.embedding_lookup(items, item), axis=1)
    liked = tf.cast(tf.equal(user % 7, item % 7), tf.float32)
    return Model(tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=liked, logits=scores)))


def convnet(job: Job) -> Model:
    """Two convolutions on scikit-learn's 8x8 digits. Every fifth image is held out."""
    images, labels = job.data
    images = (images / 16).reshape(-1, 8, 8, 1).astype("float32")
    trained = [n for n in range(len(labels)) if n % 5]
    kernels = [tf.get_variable("first", [3, 3, 1, 16]), tf.get_variable("second", [3, 3, 16, 32])]
    output = tf.get_variable("output", [8 * 8 * 32, 10])

    def logits(batch: Any) -> Any:
        for kernel in kernels:
            batch = tf.nn.relu(tf.nn.conv2d(batch, kernel, [1, 1, 1, 1], "SAME"))
        return tf.reshape(batch, [-1, 8 * 8 * 32]) @ output

    chosen = _choose(job, 64, len(trained))
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
        labels=tf.gather(labels[trained], chosen), logits=logits(tf.gather(images[trained], chosen))
    )
    right = tf.equal(tf.argmax(logits(images[::5]), axis=1), labels[::5])
    return Model(tf.reduce_mean(losses), accuracy=tf.reduce_mean(tf.cast(right, tf.float32)))


MODELS = {
    build.__name__: build for build in (small, empty, tables, sparse, dense, download, embeddings, convnet)
}
