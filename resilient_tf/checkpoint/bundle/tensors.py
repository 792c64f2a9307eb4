"""Tensors, boxes within them, and what a reader of either checkpoint format offers."""

from __future__ import annotations

import abc
import functools
import operator
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from ...runtime.compat import tf
from .files import BundleError

Shape = Tuple[int, ...]
Box = Tuple[Shape, Shape]
"""The start and the size on each axis."""
Progress = Callable[[int, int], None]


class TensorInfo(NamedTuple):
    dtype: Any
    """A `tf.DType`."""
    shape: Shape


def volume(shape: Sequence[int]) -> int:
    return functools.reduce(operator.mul, shape, 1)


def whole(shape: Shape) -> Box:
    return (0,) * len(shape), shape


def as_box(box: Box) -> Box:
    return tuple(map(int, box[0])), tuple(map(int, box[1]))


def fits(box: Box, shape: Shape) -> bool:
    return len(box[0]) == len(box[1]) == len(shape) and all(
        0 <= start <= start + size <= limit for start, size, limit in zip(*box, shape)
    )


def view_of(array: np.ndarray, box: Box) -> np.ndarray:
    # The ellipsis keeps a scalar an array.
    index: Any = (*(slice(start, start + size) for start, size in zip(*box)), ...)
    return array[index]


def bytes_of(array: np.ndarray) -> np.ndarray:
    """A flat view of a contiguous array's memory."""
    return array.reshape(-1).view(np.uint8)


@functools.lru_cache(maxsize=None)
def numpy_type(dtype: Any) -> np.dtype:
    """The type of the arrays that a session returns for `dtype`. Quantised values are plain integers."""
    if dtype in (tf.string, tf.variant, tf.resource):
        return np.dtype(object)
    declared = np.dtype(dtype.as_numpy_dtype)
    return declared[0] if declared.names else declared


class Partitions:
    """The boxes in which one tensor is stored."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        corners = np.array(boxes, np.int64).reshape(len(boxes), 2, len(boxes[0][0]))
        self._starts, self._ends = corners[:, 0], corners.sum(axis=1)

    def meeting(self, box: Box) -> list[tuple[int, Box]]:
        """The position of each partition that meets `box`, with the part that they share."""
        start, size = np.array(box, np.int64)
        starts = np.maximum(self._starts, start)
        sizes = np.minimum(self._ends, start + size) - starts
        return [(int(i), as_box((starts[i], sizes[i]))) for i in np.flatnonzero((sizes > 0).all(axis=1))]

    def overlap(self) -> bool:
        return any(len(self.meeting(box)) > 1 for box in zip(self._starts, self._ends - self._starts))


class Reader(abc.ABC):
    """An open checkpoint. Threads may share it, and it outlives the removal of its files."""

    prefix: str
    tensors: Mapping[str, TensorInfo]
    """A partitioned tensor appears once, under its full name and with its full shape."""

    def read(self, key: str, box: Box | None = None) -> np.ndarray:
        """A tensor, or a box of it. Strings come as an object array of bytes.

        A stored piece that is read whole is checked against its CRC. Part of one cannot be: call `verify`.
        """
        info = self.tensors.get(key)
        if info is None:
            raise BundleError(f"{self.prefix} has no tensor named {key!r}.")
        if info.dtype in (tf.variant, tf.resource):
            raise BundleError(f"{key!r} in {self.prefix} is a {info.dtype.name}, which only an op can read.")
        box = whole(info.shape) if box is None else as_box(box)
        if not fits(box, info.shape):
            raise ValueError(f"The box {box} is not inside {key!r}, whose shape is {info.shape}.")
        return self._read(key, box)

    @abc.abstractmethod
    def _read(self, key: str, box: Box) -> np.ndarray: ...

    @abc.abstractmethod
    def verify(self, progress: Progress | None = None, keys: Iterable[str] | None = None) -> None:
        """Checks every byte of those `keys` that it has, or of all. Calls `progress(done, total)`."""

    def covers(self, key: str, box: Box | None = None) -> bool:
        """A Saver may hold only some partitions of a tensor."""
        return True

    def _chosen(self, keys: Iterable[str] | None) -> list[str]:
        return sorted(self.tensors if keys is None else set(keys).intersection(self.tensors))

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self.close()
