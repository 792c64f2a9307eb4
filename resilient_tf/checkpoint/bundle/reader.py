"""Reads V2 checkpoints."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np
from google.protobuf.message import DecodeError

from ...runtime.compat import tensor_bundle_pb2, tf
from .files import BundleError, InputFile, UnfamiliarError
from .format import BUNDLE_VERSION, HEADER_KEY, SLICE_KEY_PREFIX, WHOLE_AXIS, data_path, index_path, slice_key
from .pieces import Piece, piece_class
from .table import read_table
from .tensors import Box, Partitions, Progress, Reader, TensorInfo, fits, numpy_type, view_of, volume, whole


class BundleReader(Reader):
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.tensors: dict[str, TensorInfo] = {}
        self.pieces: dict[str, list[tuple[Box, Piece]]] = {}
        self._partitions: dict[str, Partitions] = {}
        self._faults: dict[str, BundleError] = {}
        """As in TensorFlow, a missing or short data file spoils only the tensors that it lacks."""
        self._shards: dict[int, InputFile] = {}
        index = InputFile(index_path(prefix))
        try:
            self._load(dict(read_table(index)))
        except BaseException:
            self.close()
            raise
        finally:
            index.close()

    def _garbled(self, how: str) -> BundleError:
        return UnfamiliarError(f"{index_path(self.prefix)} {how}.")

    def _parse(self, message: Any, rows: dict[bytes, bytes], key: bytes, what: str) -> Any:
        try:
            return message.FromString(rows[key])
        except (KeyError, DecodeError):
            raise self._garbled(f"has no readable entry for {what}") from None

    def _load(self, rows: dict[bytes, bytes]) -> None:
        header = self._parse(tensor_bundle_pb2.BundleHeaderProto, rows, HEADER_KEY, "its header")
        if header.endianness != header.LITTLE:
            raise self._garbled("comes from a big-endian machine")
        if header.version.min_consumer > BUNDLE_VERSION:
            raise self._garbled(f"needs a reader of format version {header.version.min_consumer}")
        self._shard_count = header.num_shards
        for key in rows:
            if key != HEADER_KEY and not key.startswith(SLICE_KEY_PREFIX):
                self._load_tensor(rows, key)

    def _load_tensor(self, rows: dict[bytes, bytes], key: bytes) -> None:
        name = key.decode(errors="surrogateescape")
        entry = self._parse(tensor_bundle_pb2.BundleEntryProto, rows, key, repr(name))
        try:
            dtype = tf.as_dtype(entry.dtype)
            numpy_type(dtype)
        except (TypeError, KeyError):
            raise self._garbled(f"gives {name!r} the unknown type {entry.dtype}") from None
        shape = tuple([dim.size for dim in entry.shape.dim])
        if shape and min(shape) < 0:
            raise self._garbled(f"gives {name!r} the shape {shape}")
        self.tensors[name] = TensorInfo(dtype, shape)
        try:
            self._load_pieces(rows, key, name, entry)
        except UnfamiliarError:
            raise
        except BundleError as fault:
            self._faults[name] = fault

    def _load_pieces(self, rows: dict[bytes, bytes], key: bytes, name: str, entry: Any) -> None:
        shape = self.tensors[name].shape
        if not entry.slices:
            self.pieces[name] = [(whole(shape), self._piece(name, entry, shape))]
            return
        self.pieces[name] = [self._partition(rows, key, name, stored.extent) for stored in entry.slices]
        self._partitions[name] = Partitions([box for box, _ in self.pieces[name]])
        if self._partitions[name].overlap():
            raise self._garbled(f"lists partitions of {name!r} that overlap")

    def _partition(self, rows: dict[bytes, bytes], key: bytes, name: str, axes: Any) -> tuple[Box, Piece]:
        shape = self.tensors[name].shape
        extents = [(axis.start, axis.length if axis.HasField("length") else WHOLE_AXIS) for axis in axes]
        size = tuple(full if length == WHOLE_AXIS else length for (_, length), full in zip(extents, shape))
        box = tuple(start for start, _ in extents), size
        if not fits(box, shape):
            raise self._garbled(f"lists a partition that lies outside {name!r}")
        what = f"a partition of {name!r}"
        entry = self._parse(tensor_bundle_pb2.BundleEntryProto, rows, slice_key(key, extents), what)
        return box, self._piece(name, entry, size)

    def _piece(self, name: str, entry: Any, shape: tuple[int, ...]) -> Piece:
        shard = entry.shard_id
        if shard not in self._shards:
            self._shards[shard] = InputFile(data_path(self.prefix, shard, self._shard_count))
        dtype = self.tensors[name].dtype
        return piece_class(dtype)(name, self._shards[shard], entry, dtype, shape)

    def require(self, keys: Iterable[str]) -> None:
        """Raises unless the files are long enough to hold these tensors."""
        for key in keys:
            if key in self._faults:
                raise self._faults[key]

    def _meeting(self, key: str, box: Box) -> list[tuple[int, Box]]:
        self.require([key])
        if key not in self._partitions:
            return [(0, box)] if volume(box[1]) else []
        return self._partitions[key].meeting(box)

    def covers(self, key: str, box: Box | None = None) -> bool:
        box = box or whole(self.tensors[key].shape)
        return sum(volume(size) for _, (_, size) in self._meeting(key, box)) == volume(box[1])

    def _read(self, key: str, box: Box) -> np.ndarray:
        if not self.covers(key, box):
            raise BundleError(f"{self.prefix} lacks some partitions of {key!r}.")
        result = np.empty(box[1], numpy_type(self.tensors[key].dtype))
        for position, part in self._meeting(key, box):
            stored, piece = self.pieces[key][position]
            piece.read_into(view_of(result, _relative(part, box)), _relative(part, stored))
        return result

    def verify(self, progress: Progress | None = None, keys: Iterable[str] | None = None) -> None:
        chosen = self._chosen(keys)
        self.require(chosen)
        pieces = [piece for key in chosen for _, piece in self.pieces[key]]
        done, total = 0, sum(piece.size for piece in pieces)
        for piece in sorted(pieces, key=lambda piece: (piece.file.path, piece.offset)):
            for count in piece.check():
                done += count
                if progress:
                    progress(done, total)

    def close(self) -> None:
        for file in self._shards.values():
            file.close()


def _relative(box: Box, outer: Box) -> Box:
    return tuple(start - origin for start, origin in zip(box[0], outer[0])), box[1]
