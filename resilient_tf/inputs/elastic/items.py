"""The list that all workers agree on, and the order in which it is handed out."""

from __future__ import annotations

import functools
import glob
import hashlib
import operator
import os
from typing import Any

import numpy as np

from ...runtime.compat import tf


class Items:
    """The queue deals in numbers. Number `n` is an item of epoch `n // len(items)`."""

    def __init__(self, items: Any, epochs: int | None, seed: int | None) -> None:
        if epochs is not None and (not is_whole(epochs) or epochs < 1):
            raise ValueError(f"epochs must be a whole number from 1, or None for no end, not {epochs!r}.")
        if seed is not None and not is_whole(seed):
            raise ValueError(f"seed must be a whole number, or None for the list's order, not {seed!r}.")
        self.values = _listed(items)
        self.per_round = None if epochs is None else int(epochs) * len(self.values)
        self._seed = None if seed is None else operator.index(seed) % 2**32
        self._fields = [_fields_of(each) for each in self.values]
        self.dtypes, self.shapes = self._describe_fields()
        digest = hashlib.sha256(repr((self._seed, len(self.values))).encode())
        for fields in self._fields:
            digest.update(repr([each.tolist() for each in fields]).encode())
        self.digest = digest.hexdigest()
        self._order = functools.lru_cache(maxsize=4)(self._order_of)

    def __len__(self) -> int:
        return len(self.values)

    def fields(self, number: int) -> list[np.ndarray]:
        return self._fields[self._index(number)]

    def name(self, number: int) -> str:
        value = self.values[self._index(number)]
        return os.fsdecode(value) if isinstance(value, (str, bytes, os.PathLike)) else str(value)

    def _index(self, number: int) -> int:
        epoch, index = divmod(number, len(self))
        return index if self._seed is None else int(self._order(epoch)[index])

    def _order_of(self, epoch: int) -> np.ndarray:
        # NumPy promises that RandomState gives the same in every release.
        return np.random.RandomState([self._seed or 0, epoch]).permutation(len(self))

    def _describe_fields(self) -> tuple[list[Any], list[Any]]:
        first = self._fields[0]
        shapes = [list(each.shape) for each in first]
        for value, fields in zip(self.values, self._fields):
            if [(each.dtype, each.ndim) for each in fields] != [(each.dtype, each.ndim) for each in first]:
                raise ValueError(
                    f"The items {self.values[0]!r} and {value!r} differ in type. "
                    "Give items that one `read` function takes."
                )
            for shape, each in zip(shapes, fields):
                shape[:] = [size if size == other else None for size, other in zip(shape, each.shape)]
        return [tf.string if each.dtype == object else tf.as_dtype(each.dtype) for each in first], shapes


def files_matching(pattern: Any) -> list[str]:
    pattern = os.fsdecode(pattern)
    if tf.io.gfile.isdir(pattern):
        raise ValueError(
            f"{pattern!r} is a directory. Give a pattern, such as {os.path.join(pattern, '*')!r}."
        )
    try:
        files = sorted(tf.io.gfile.glob(pattern))
    except tf.errors.NotFoundError:
        files = []
    if not files:
        is_name = glob.has_magic(pattern) and tf.io.gfile.exists(pattern)
        fix = "Put a name that has *, ? or [ in a list." if is_name else "Check the path on this machine."
        raise ValueError(f"No file matches {pattern!r}. {fix}")
    return files


def is_whole(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def _listed(items: Any) -> list[Any]:
    if isinstance(items, (str, bytes, os.PathLike)):
        return list(files_matching(items))
    if tf.is_tensor(items) or hasattr(items, "element_spec") or not hasattr(items, "__iter__"):
        raise TypeError(f"items must be a pattern or a Python list, not a {type(items).__name__}.")
    # The order of a set differs from one process to the next.
    values = sorted(items) if isinstance(items, (set, frozenset)) else list(items)
    if not values:
        raise ValueError("There are no items. Check the pattern or the code that made the list.")
    return values


def _fields_of(item: Any) -> list[np.ndarray]:
    fields = []
    for value in item if isinstance(item, tuple) else (item,):
        if isinstance(value, (str, bytes, os.PathLike)):
            fields.append(np.array(os.fsencode(value), object))
            continue
        array = np.asarray(value)
        if array.dtype.kind in "SU":
            array = np.array([os.fsencode(each) for each in array.flat], object).reshape(array.shape)
        elif array.dtype.kind not in "biuf":
            raise TypeError(f"The item {item!r} is not text, a number, an array or a tuple of those.")
        fields.append(array)
    return fields
