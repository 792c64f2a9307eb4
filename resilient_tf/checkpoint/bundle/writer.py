"""Writes V2 checkpoints."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, Sequence

import numpy as np

from ...runtime.compat import tensor_bundle_pb2, tf
from .files import OutputFile
from .format import (
    BUNDLE_VERSION,
    HEADER_KEY,
    SLICE_KEY_PREFIX,
    data_path,
    extend_crc,
    index_path,
    mask_crc,
    slice_key,
)
from .pieces import encode_strings
from .reader import BundleReader
from .table import Row, encode_table
from .tensors import Box, Partitions, Shape, TensorInfo, as_box, bytes_of, fits, numpy_type, volume, whole


class TensorSink:
    """The place reserved for one tensor or partition. One thread at a time writes to it."""

    def __init__(self, file: OutputFile, key: str, dtype: Any, offset: int, size: int) -> None:
        self._file, self._key, self._dtype, self._offset, self._size = file, key, dtype, offset, size
        self._written = 0
        self._crc = 0
        self._masked_crc = mask_crc(0)

    def write(self, array: Any) -> None:
        """Appends the next values, in row-major order."""
        array, wanted = np.asarray(array), numpy_type(self._dtype)
        if (array.dtype[0] if array.dtype.names else array.dtype) != wanted:
            raise TypeError(f"{self._key!r} holds {self._dtype.name}, and was given {array.dtype}.")
        data = bytes_of(np.ascontiguousarray(array))
        self._append(data)
        self._crc = extend_crc(self._crc, data)
        self._masked_crc = mask_crc(self._crc)

    def _append(self, data: bytes | np.ndarray) -> None:
        if self._written + len(data) > self._size:
            raise ValueError(f"{self._key!r} was given more than its {self._size} bytes.")
        self._file.write(data, self._offset + self._written)
        self._written += len(data)

    def _entry(self, shape: Shape) -> bytes:
        if self._written != self._size:
            raise ValueError(f"{self._key!r} was given {self._written} of its {self._size} bytes.")
        entry = _describe(self._dtype, shape)
        entry.offset, entry.size, entry.crc32c = self._offset, self._size, self._masked_crc
        return bytes(entry.SerializeToString())


def _describe(dtype: Any, shape: Shape) -> Any:
    entry = tensor_bundle_pb2.BundleEntryProto(dtype=dtype.as_datatype_enum)
    entry.shape.SetInParent()
    for size in shape:
        entry.shape.dim.add(size=size)
    return entry


class BundleWriter:
    """Writes one index and one data file, in place of any at `prefix`. Threads may share it.

    As a context manager it removes its files unless `finish` has returned. It does not sync them.
    """

    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        self._prefix = os.fspath(prefix)
        self._lock = threading.Lock()
        self._tensors: dict[str, tuple[TensorInfo, dict[Box, TensorSink]]] = {}
        self._reserved = 0
        self._finished = False
        self._draft_index = index_path(self._prefix) + ".partial"
        # Unlinking leaves the old files whole for whoever has them open or linked.
        self._remove_files()
        self._data = OutputFile(data_path(self._prefix, 0, 1))

    def add(
        self,
        key: str,
        array: Any,
        *,
        dtype: Any = None,
        full_shape: Sequence[int] | None = None,
        box: Box | None = None,
    ) -> None:
        """Stores a tensor or, with `full_shape` and `box`, one partition of it."""
        # NumPy's own string types would drop trailing zero bytes.
        array = np.asarray(array, None if isinstance(array, (np.ndarray, np.number)) else _plain_type(array))
        if dtype is None:
            dtype = tf.string if array.dtype.kind in "OSU" else array.dtype
        dtype = tf.as_dtype(dtype).base_dtype
        if dtype != tf.string:
            self.begin(key, dtype, array.shape, full_shape=full_shape, box=box).write(array)
            return
        data, crc = encode_strings([tf.compat.as_bytes(string) for string in array.ravel().tolist()])
        sink = self._reserve(key, dtype, array.shape, full_shape, box, len(data))
        sink._append(data)
        sink._masked_crc = mask_crc(crc)

    def begin(
        self,
        key: str,
        dtype: Any,
        shape: Sequence[int],
        *,
        full_shape: Sequence[int] | None = None,
        box: Box | None = None,
    ) -> TensorSink:
        """Like `add`, for numbers that arrive in pieces."""
        dtype, shape = tf.as_dtype(dtype).base_dtype, tuple(map(int, shape))
        if numpy_type(dtype).hasobject:
            raise TypeError(f"{key!r} holds {dtype.name}, and only numbers can be written in pieces.")
        return self._reserve(key, dtype, shape, full_shape, box, volume(shape) * numpy_type(dtype).itemsize)

    def copy_from(self, prefix: str | os.PathLike[str]) -> None:
        """Copies all of another V2 checkpoint, with its CRCs, so damage there stays detectable here."""
        source = BundleReader(os.fspath(prefix))
        with source:
            source.require(source.tensors)
            for key, (dtype, shape) in source.tensors.items():
                for box, piece in source.pieces[key]:
                    sink = self._reserve(key, dtype, piece.shape, shape, box, piece.size)
                    for chunk in piece.file.chunks(piece.offset, piece.size):
                        sink._append(chunk)
                    sink._masked_crc = piece.masked_crc

    def _reserve(
        self, key: str, dtype: Any, shape: Shape, full_shape: Sequence[int] | None, box: Box | None, size: int
    ) -> TensorSink:
        if not key or _encode(key).startswith(SLICE_KEY_PREFIX):
            raise ValueError(f"{key!r} cannot name a tensor.")
        if (full_shape is None) != (box is None):
            raise ValueError(f"A partition of {key!r} needs both full_shape and box.")
        info = TensorInfo(dtype, shape if full_shape is None else tuple(map(int, full_shape)))
        box = whole(shape) if box is None else as_box(box)
        if box[1] != shape or not fits(box, info.shape):
            raise ValueError(f"Values of shape {shape} do not fit the box {box} of {key!r} {info.shape}.")
        with self._lock, self._data:
            known, sinks = self._tensors.setdefault(key, (info, {}))
            if known != info or box in sinks:
                raise ValueError(
                    f"{key!r} is already in the checkpoint, as {known.dtype.name} {known.shape}."
                )
            sink = sinks[box] = TensorSink(self._data, key, dtype, self._reserved, size)
            self._reserved += size
        return sink

    def finish(self) -> int:
        """Writes the index, which makes the checkpoint readable. Returns the size of both files."""
        with self._lock, self._data:
            header = tensor_bundle_pb2.BundleHeaderProto(num_shards=1)
            header.version.producer = BUNDLE_VERSION
            rows = [(HEADER_KEY, header.SerializeToString())]
            for key, (info, sinks) in self._tensors.items():
                rows += _rows(key, info, sinks)
            self._data.close()
        table = encode_table(rows)
        with open(self._draft_index, "wb") as file:
            file.write(table)
        os.replace(self._draft_index, index_path(self._prefix))
        self._finished = True
        return self._reserved + len(table)

    def _remove_files(self) -> None:
        for path in (index_path(self._prefix), self._draft_index, data_path(self._prefix, 0, 1)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def __enter__(self) -> BundleWriter:
        return self

    def __exit__(self, *exc_info: Any) -> None:
        if not self._finished:
            with contextlib.suppress(OSError):  # The error that brought us here matters more.
                self._remove_files()
            self._data.close()


def _plain_type(value: Any) -> Any:
    return object if np.asarray(value).dtype.kind in "SU" else None


def _encode(key: str) -> bytes:
    return key.encode(errors="surrogateescape")


def _rows(key: str, info: TensorInfo, sinks: dict[Box, TensorSink]) -> list[Row]:
    """The index rows of one tensor. As in stock, a partition that is the whole tensor is stored plainly."""
    name, everything = _encode(key), whole(info.shape)
    if list(sinks) == [everything]:
        return [(name, sinks[everything]._entry(info.shape))]
    if Partitions(list(sinks)).overlap():
        raise ValueError(f"The partitions of {key!r} overlap.")
    listing, rows = _describe(*info), []
    for box in sorted(sinks):
        extents = listing.slices.add().extent
        for start, length in zip(*box):
            extents.add(start=start, length=length)
        rows.append((slice_key(name, zip(*box)), sinks[box]._entry(box[1])))
    return [*rows, (name, listing.SerializeToString())]
