"""Reads V1 checkpoints through TensorFlow, one whole tensor at a time."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import threading
from typing import Any, Iterator, Sequence

import numpy as np

from ...runtime.compat import tf
from .files import BundleError, InputFile
from .table import check_table
from .tensors import Box, Progress, Reader, TensorInfo, numpy_type, view_of


def legacy_shards(prefix: str) -> list[str]:
    """The files of a V1 checkpoint: `prefix` itself, or its shards. Savers name shards with `?????`."""
    if os.path.isfile(prefix):
        return [prefix]
    pattern = re.fullmatch(r"(.*)-\?{5}-of-(\d{5}|\?{5})", prefix, re.DOTALL)
    stem, count = pattern.groups() if pattern else (prefix, "")
    if not count.isdigit():
        directory, name = os.path.split(stem)
        try:
            siblings = os.listdir(directory or ".")
        except (FileNotFoundError, NotADirectoryError):
            return []
        shard = re.compile(re.escape(name) + r"-\d{5}-of-\d{5}")
        count = max((sibling[-5:] for sibling in siblings if shard.fullmatch(sibling)), default="0")
    return [f"{stem}-{index:05d}-of-{count}" for index in range(int(count))]


class LegacyReader(Reader):
    def __init__(self, prefix: str, shards: Sequence[str]) -> None:
        self.prefix = prefix
        self._lock = threading.Lock()
        self._last: tuple[str, np.ndarray] | None = None
        self._files: list[InputFile] = []
        self._stock: Any = None
        try:
            for path in shards:
                self._files.append(InputFile(path))
                # TensorFlow does not check this format's CRCs, and some damage makes it abort.
                check_table(self._files[-1])
            with self._as_pattern() as pattern:
                self._stock = tf.train.NewCheckpointReader(pattern)
        except BaseException:
            self.close()
            raise
        dtypes = self._stock.get_variable_to_dtype_map()
        shapes = self._stock.get_variable_to_shape_map()
        self.tensors = {key: TensorInfo(dtypes[key], tuple(shapes[key])) for key in sorted(shapes)}

    @contextlib.contextmanager
    def _as_pattern(self) -> Iterator[str]:
        """Names the open files by a pattern that is safe to glob, and translates TensorFlow's errors."""
        with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
            for index, file in enumerate(self._files):
                os.symlink(f"/dev/fd/{stack.enter_context(file)}", os.path.join(directory, f"{index:05d}"))
            try:
                yield os.path.join(directory, "?????")
            except (tf.errors.OpError, RuntimeError) as error:
                raise BundleError(f"TensorFlow cannot read {self.prefix}: {error}") from error

    def _load(self, key: str) -> np.ndarray:
        dtype = self.tensors[key].dtype
        try:
            value = self._stock.get_tensor(key)
        except (tf.errors.OpError, RuntimeError):
            # The op knows more types than the reader does, and joins partitions.
            with self._as_pattern() as pattern, tf.Graph().as_default(), tf.Session() as session:
                (value,) = session.run(
                    tf.raw_ops.RestoreV2(
                        prefix=pattern, tensor_names=[key], shape_and_slices=[""], dtypes=[dtype]
                    )
                )
        return np.asarray(value, numpy_type(dtype))

    def _read(self, key: str, box: Box) -> np.ndarray:
        with self._lock:
            if self._last is None or self._last[0] != key:
                self._last = None  # Frees one tensor before the next is loaded.
                self._last = key, self._load(key)
            return view_of(self._last[1], box).copy()

    def verify(self, progress: Progress | None = None) -> None:
        total = sum(file.size for file in self._files)
        for file in self._files:
            check_table(file)
        for done, key in enumerate(self.tensors, 1):
            with self._lock:
                self._load(key)
            if progress:
                progress(total * done // len(self.tensors), total)

    def close(self) -> None:
        self._stock = self._last = None
        for file in self._files:
            file.close()
