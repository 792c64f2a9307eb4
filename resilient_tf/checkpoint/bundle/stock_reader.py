"""Reads through TensorFlow, one whole tensor at a time: the V1 format, and what our reader refuses."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import threading
from typing import Any, Iterable, Iterator, Mapping

import numpy as np

from ...runtime import compat
from ...runtime.compat import tf
from .files import BundleError, InputFile
from .table import check_table
from .tensors import Box, Progress, Reader, TensorInfo, numpy_type, view_of


def _siblings(prefix: str, pattern: str) -> list[str]:
    """What follows the prefix, in the names of those files beside it where that matches."""
    directory, name = os.path.split(prefix)
    try:
        found = os.listdir(directory or ".")
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(each[len(name) :] for each in found if re.fullmatch(re.escape(name) + pattern, each))


def open_v1(prefix: str) -> Reader | None:
    """`prefix` is the file itself, or names its shards, which Savers do with `?????`."""
    shards = [prefix]
    if not os.path.isfile(prefix):
        pattern = re.fullmatch(r"(.*)-\?{5}-of-(\d{5}|\?{5})", prefix, re.DOTALL)
        stem, count = pattern.groups() if pattern else (prefix, "")
        if not count.isdigit():
            count = max((suffix[-5:] for suffix in _siblings(stem, r"-\d{5}-of-\d{5}")), default="0")
        shards = [f"{stem}-{index:05d}-of-{count}" for index in range(int(count))]
    files = {f"{index:05d}": path for index, path in enumerate(shards)}
    return _StockReader(prefix, files, "?????") if files else None


def open_v2(prefix: str) -> Reader:
    files = {"v2" + suffix: prefix + suffix for suffix in _siblings(prefix, r"\.(index|data-\d+-of-\d+)")}
    return _StockReader(prefix, files, "v2")


class _StockReader(Reader):
    """TensorFlow globs its paths, so it is shown `files` under their keys, and asked for `alias`."""

    def __init__(self, prefix: str, files: Mapping[str, str], alias: str) -> None:
        self.prefix = prefix
        self._alias = alias
        self._lock = threading.Lock()
        self._last: tuple[str, np.ndarray] | None = None
        self._files: dict[str, InputFile] = {}
        try:
            for name, path in files.items():
                self._files[name] = InputFile(path)
            self._check_tables()
            with self._aliased() as path:
                stock = compat.stock_checkpoint_reader(path)
                dtypes, shapes = stock.get_variable_to_dtype_map(), stock.get_variable_to_shape_map()
        except BaseException:
            self.close()
            raise
        self.tensors = {key: TensorInfo(dtypes[key], tuple(shapes[key])) for key in sorted(shapes)}
        self._stock: Any = stock

    def _check_tables(self) -> None:
        """TensorFlow does not check their CRCs, and some damage makes it abort."""
        for name, file in self._files.items():
            if ".data-" not in name:
                check_table(file)

    @contextlib.contextmanager
    def _aliased(self) -> Iterator[str]:
        """Also translates TensorFlow's errors."""
        with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
            for name, file in self._files.items():
                os.symlink(f"/dev/fd/{stack.enter_context(file)}", os.path.join(directory, name))
            try:
                yield os.path.join(directory, self._alias)
            except (tf.errors.OpError, RuntimeError, TypeError, KeyError) as error:
                raise BundleError(f"TensorFlow cannot read {self.prefix}: {error}") from error

    def _load(self, key: str) -> np.ndarray:
        dtype = self.tensors[key].dtype
        try:
            value = self._stock.get_tensor(key)
        except (tf.errors.OpError, RuntimeError):
            # The op knows more types than the reader does, and joins partitions.
            with self._aliased() as path, tf.Graph().as_default(), tf.Session() as session:
                (value,) = session.run(
                    tf.raw_ops.RestoreV2(
                        prefix=path, tensor_names=[key], shape_and_slices=[""], dtypes=[dtype]
                    )
                )
        return np.asarray(value, numpy_type(dtype))

    def _read(self, key: str, box: Box) -> np.ndarray:
        with self._lock:
            if self._last is None or self._last[0] != key:
                self._last = None  # Frees one tensor before the next is loaded.
                self._last = key, self._load(key)
            return view_of(self._last[1], box).copy()

    def verify(self, progress: Progress | None = None, keys: Iterable[str] | None = None) -> None:
        self._check_tables()
        total = sum(file.size for file in self._files.values())
        chosen = [
            key for key in self._chosen(keys) if self.tensors[key].dtype not in (tf.variant, tf.resource)
        ]
        for done, key in enumerate(chosen, 1):
            with self._lock:
                self._load(key)
            if progress:
                progress(total * done // len(chosen), total)

    def close(self) -> None:
        self._stock = self._last = None
        for file in self._files.values():
            file.close()
