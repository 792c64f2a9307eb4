"""Splits large files into ranges of bytes. A record belongs to the range in which it starts."""

from __future__ import annotations

import os
import struct
from typing import Any, Callable, Iterable, NamedTuple

import google_crc32c
import numpy as np

from ...runtime import compat
from ...runtime.compat import tf
from .callbacks import call_python
from .items import files_matching, is_whole

READER_NAME = "resilient_tf_range"
_CHUNK_BYTES = 1 << 20
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_GZIP = b"\x1f\x8b\x08"
_UNKNOWN = -1

_Chunk = Callable[[Any, int, int, int], "tuple[list[bytes], int]"]


class FileRange(NamedTuple):
    path: str
    start: int
    end: int

    def __str__(self) -> str:
        return f"bytes {self.start:,} to {self.end:,} of {self.path}"


def file_ranges(files: Any, size: int = 64 << 20) -> list[FileRange]:
    """Items for `read_lines` or `read_tfrecords`, of at most `size` bytes each.

    `files` is a pattern or a list of uncompressed files.
    """
    if not is_whole(size) or size < 1:
        raise ValueError(f"size must be a whole number of bytes from 1, not {size!r}.")
    paths: Iterable[Any] = files_matching(files) if isinstance(files, (str, bytes, os.PathLike)) else files
    ranges = []
    for path in map(os.fsdecode, sorted(paths) if isinstance(paths, (set, frozenset)) else paths):
        length = tf.io.gfile.stat(path).length
        ranges += [FileRange(path, start, min(start + size, length)) for start in range(0, length, size)]
    return ranges


def read_lines(path: Any, start: Any, end: Any) -> Any:
    """A dataset of the lines that start in a range, as `tf.data.TextLineDataset` gives them."""
    return _records(_lines, path, start, end)


def read_tfrecords(path: Any, start: Any, end: Any) -> Any:
    """A dataset of the records that start in a range, as `tf.data.TFRecordDataset` gives them."""
    return _records(_tfrecords, path, start, end)


def _records(read_chunk: _Chunk, path: Any, start: Any, end: Any) -> Any:
    path, start, end = tf.convert_to_tensor(path), tf.cast(start, tf.int64), tf.cast(end, tf.int64)
    as_written = tf.autograph.experimental.do_not_convert()

    def read(name: Any, offset: int, chunk: int, last: int) -> tuple[np.ndarray, np.int64]:
        with tf.io.gfile.GFile(os.fsdecode(np.asarray(name, object).item()), "rb") as file:
            records, following = read_chunk(file, int(offset), int(chunk), int(last))
        return np.array(records, object), np.int64(following)

    @as_written
    def step(offset: Any, chunk: Any) -> Any:
        records, following = call_python(
            read, [path, offset, chunk, end], [tf.string, tf.int64], name=READER_NAME
        )
        return tf.reshape(following, []), tf.reshape(records, [-1])

    chunks = compat.scan(tf.data.Dataset.range(start, end, _CHUNK_BYTES), np.int64(_UNKNOWN), step)
    return chunks.flat_map(as_written(lambda records: tf.data.Dataset.from_tensor_slices(records)))


def _read_at(file: Any, offset: int, count: int) -> bytes:
    file.seek(offset)
    return bytes(file.read(count))


def _damaged(file: Any, how: str) -> Exception:
    return ValueError(f"{file.name} {how}.")


def _refuse_compressed(file: Any) -> None:
    if _read_at(file, 0, len(_GZIP)) == _GZIP:
        raise _damaged(file, "is compressed, so it has no ranges. Give whole files as items")


def _lines(file: Any, offset: int, chunk: int, last: int) -> tuple[list[bytes], int]:
    """`offset` is that of the next line, if an earlier chunk has found it."""
    stop = min(chunk + _CHUNK_BYTES, last)
    if offset >= stop:
        return [], offset
    if offset == _UNKNOWN:
        _refuse_compressed(file)
    # The byte before the range tells whether a line starts with it.
    is_inside = offset == _UNKNOWN and chunk > 0
    first = chunk - 1 if is_inside else max(offset, 0)
    parts = [_read_at(file, first, stop - first)]
    while parts[-1] and not parts[-1].endswith(b"\n"):
        line, end_of_line, _ = bytes(file.read(_CHUNK_BYTES >> 4)).partition(b"\n")
        parts.append(line + end_of_line)
    text = b"".join(parts)
    lines = text.replace(b"\r", b"").split(b"\n")
    return lines[is_inside : None if lines[-1] else -1], first + len(text)


def _masked_crc(data: bytes) -> int:
    crc = int(google_crc32c.value(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _length_at(data: bytes, at: int) -> int | None:
    if len(data) < at + _HEADER.size:
        return None
    length, crc = _HEADER.unpack_from(data, at)
    return int(length) if _masked_crc(data[at : at + 8]) == crc else None


def _first_record_from(file: Any, offset: int) -> int:
    """The format has no separator, but a length and its checksum give a record away."""
    size = file.size()
    for base in range(offset, size, _CHUNK_BYTES):
        data = _read_at(file, base, _CHUNK_BYTES + _HEADER.size)
        # The upper half of a length is zero, and its checksum follows.
        padded = np.frombuffer(data, np.uint8) == 0
        is_zero = padded[:-3] & padded[1:-2] & padded[2:-1] & padded[3:]
        for at in np.flatnonzero(is_zero[4:-4] & ~is_zero[8:]).tolist():
            length = _length_at(data, at)
            if length is not None and _record_at(file, base + at, length) is not None:
                return int(base + at)
    return int(size)


def _record_at(file: Any, offset: int, length: int) -> bytes | None:
    return _checked(_read_at(file, offset + _HEADER.size, length + _FOOTER.size), length)


def _checked(body: bytes, length: int) -> bytes | None:
    record = body[:length]
    return record if body[length:] == _FOOTER.pack(_masked_crc(record)) else None


def _tfrecords(file: Any, offset: int, chunk: int, last: int) -> tuple[list[bytes], int]:
    stop, records, at = min(chunk + _CHUNK_BYTES, last), [], 0
    if offset == _UNKNOWN:
        if _length_at(_read_at(file, 0, _HEADER.size), 0) is None:
            _refuse_compressed(file)
            raise _damaged(file, "is not a plain TFRecord file. Give compressed files whole, as items")
        offset = _first_record_from(file, chunk)
    data = _read_at(file, offset, stop - offset + _HEADER.size) if offset < stop else b""
    while offset + at < stop:
        length, record = _length_at(data, at), None
        if length is not None:
            following = at + _HEADER.size + length + _FOOTER.size
            is_here = following <= len(data)
            body = data[at + _HEADER.size : following]
            record = _checked(body, length) if is_here else _record_at(file, offset + at, length)
        if record is None:
            raise _damaged(file, f"has a damaged record at byte {offset + at:,}")
        records.append(record)
        at = following
    if stop == last and _first_record_from(file, last) != offset + at:
        raise _damaged(
            file, f"cannot be split at byte {last:,}: a record there is damaged, or holds TFRecords itself"
        )
    return records, offset + at
