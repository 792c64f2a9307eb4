"""Tells one input from another, so that a position is applied only to the input that it came from."""

from __future__ import annotations

import hashlib
import sys
from concurrent import futures
from typing import Any, Iterable, Mapping, Sequence, TypeVar

import numpy as np

from ..runtime.compat import tf

T = TypeVar("T")

# A job may have a million files on a store, so an even sample stands for all.
_MOST_PATTERNS = 256
_MOST_READ = 64
_END_BYTES = 4096
_THREADS = 16


def parts_of(feed_dict: Mapping[Any, Any]) -> list[Any]:
    """The arrays. A key may be a nest of tensors, or a sparse or a ragged one."""
    parts: list[Any] = []
    for key, value in feed_dict.items():
        is_plain = isinstance(key, (tf.Tensor, str))
        parts += [value] if is_plain else tf.nest.flatten(value, expand_composites=True)
    return parts


def of_values(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in map(np.asarray, values):
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.hexdigest()


def size_of(values: Iterable[Any]) -> int:
    arrays = map(np.asarray, values)
    return sum(sum(map(sys.getsizeof, each.flat)) if each.dtype == object else each.nbytes for each in arrays)


def of_files(values: Iterable[Any]) -> str:
    """Of the files that the texts among `values` name or match: their names, lengths and two ends."""
    arrays = [each for each in map(np.asarray, values) if each.dtype.kind in "OSU"]
    texts = _sample([text for each in arrays for text in each.flat], _MOST_PATTERNS)
    with futures.ThreadPoolExecutor(_THREADS) as pool:
        paths = sorted({path for found in pool.map(_matches, texts) for path in found})
        return of_values([paths, *pool.map(_ends, _sample(paths, _MOST_READ))])


def _sample(items: Sequence[T], most: int) -> Sequence[T]:
    return items[:: len(items) // most + 1]


def _matches(text: Any) -> list[str]:
    try:
        return list(tf.io.gfile.glob(tf.compat.as_str(text))) if text else []
    except (tf.errors.OpError, ValueError, TypeError):
        return []  # Most texts are no paths.


def _ends(path: str) -> bytes:
    try:
        # Reading a pipe, which has no length, would take its records.
        length = tf.io.gfile.stat(path).length
        if not length:
            return b""
        with tf.io.gfile.GFile(path, "rb") as file:
            head = file.read(_END_BYTES)
            file.seek(max(0, length - _END_BYTES))
            return bytes(b"%d" % length + head + file.read(_END_BYTES))
    except tf.errors.OpError:
        return b""
