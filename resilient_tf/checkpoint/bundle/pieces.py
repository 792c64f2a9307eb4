"""The bytes of one stored tensor or partition: numbers, strings or variants."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import numpy as np

from ...runtime.compat import tf
from .files import CHUNK_BYTES, BundleError, InputFile
from .format import crc_bytes, decode_varint, encode_varint, extend_crc, mask_crc
from .tensors import Box, Shape, bytes_of, numpy_type, view_of, volume

_PAGE_BYTES = 4096
_LONGEST_VARINT = 10


class Piece:
    """A range of a data file. This base holds numbers, in row-major order."""

    def __init__(self, name: str, file: InputFile, entry: Any, dtype: Any, shape: Shape) -> None:
        self.name, self.file, self.dtype, self.shape = name, file, dtype, shape
        self.offset: int = entry.offset
        self.size: int = entry.size
        self.masked_crc: int = entry.crc32c
        file.require(self.offset, self.size)
        if not self._size_is_plausible():
            raise self._damaged(f"has {self.size} bytes, which does not suit its shape {shape}")

    def _size_is_plausible(self) -> bool:
        return self.size == volume(self.shape) * numpy_type(self.dtype).itemsize

    def _damaged(self, how: str) -> BundleError:
        return BundleError(f"{self.name!r} in {self.file.path} {how}.")

    def _expect(self, crc: int) -> None:
        if mask_crc(crc) != self.masked_crc:
            raise self._damaged("fails its checksum")

    def _check_rest(self, crc: int, skipped: int) -> Iterator[int]:
        for chunk in self.file.chunks(self.offset + skipped, self.size - skipped):
            crc = extend_crc(crc, chunk)
            yield len(chunk)
        self._expect(crc)

    def check(self) -> Iterator[int]:
        """Checks the piece against its CRC, and yields the size of each stretch that it has read."""
        return self._check_rest(0, 0)

    def read_into(self, target: np.ndarray, box: Box) -> None:
        if box[1] == self.shape and target.flags.c_contiguous:
            data = bytes_of(target)
            self.file.read_into(data, self.offset)
            self._expect(extend_crc(0, data))
        elif box[1] == self.shape:
            self._gather(target, self.offset, self._strides())
            self._expect(_crc_of_view(0, target))
        else:
            strides = self._strides()
            self._gather(target, self.offset + sum(a * b for a, b in zip(box[0], strides)), strides)

    def _strides(self) -> list[int]:
        itemsize = numpy_type(self.dtype).itemsize
        return [itemsize * volume(self.shape[axis + 1 :]) for axis in range(len(self.shape))]

    def _gather(self, target: np.ndarray, offset: int, strides: Sequence[int]) -> None:
        """Fills `target` from strided bytes. A gap under a page is cheaper to read than to skip."""
        span = target.itemsize + sum((size - 1) * stride for size, stride in zip(target.shape, strides))
        if span == target.nbytes and target.flags.c_contiguous:
            self.file.read_into(bytes_of(target), offset)
            return
        rows, stride = len(target), strides[0]
        gap = rows * stride - span
        rows_at_once = CHUNK_BYTES // stride
        if rows == 1 or gap > _PAGE_BYTES or not rows_at_once:
            for row in range(rows):
                self._gather(target[row, ...], offset + row * stride, strides[1:])
            return
        for row in range(0, rows, rows_at_once):
            part = target[row : row + rows_at_once]
            data = self.file.read(offset + row * stride, len(part) * stride - gap)
            part[...] = np.ndarray(part.shape, part.dtype, data, strides=strides)


def _crc_of_view(crc: int, view: np.ndarray) -> int:
    if view.nbytes <= CHUNK_BYTES:
        return extend_crc(crc, bytes_of(np.ascontiguousarray(view)))
    for half in np.array_split(view, 2) if len(view) > 1 else view:
        crc = _crc_of_view(crc, half)
    return crc


class StringPiece(Piece):
    """Every length as a varint, the CRC of the lengths, then the strings end to end."""

    _layout: tuple[np.ndarray, int] | None = None

    def _size_is_plausible(self) -> bool:
        return self.size >= volume(self.shape) + 4

    def _read_layout(self) -> tuple[np.ndarray, int]:
        """Where each string starts and the last one ends, and the CRC of what precedes them."""
        count = volume(self.shape)
        head = self.file.read(self.offset, min(self.size, count * _LONGEST_VARINT + 4)).tobytes()
        lengths, position = [], 0
        try:
            for _ in range(count):
                length, position = decode_varint(head, position)
                lengths.append(length)
        except IndexError:
            raise self._damaged("has garbled string lengths") from None
        if position + 4 + sum(lengths) != self.size:
            raise self._damaged("has string lengths that do not add up")
        crc = _crc_of_lengths(lengths)
        if head[position : position + 4] != crc_bytes(crc):
            raise self._damaged("fails the checksum of its string lengths")
        return np.cumsum([position + 4, *lengths]), extend_crc(crc, crc_bytes(crc))

    def check(self) -> Iterator[int]:
        bounds, crc = self._read_layout()
        yield int(bounds[0])
        yield from self._check_rest(crc, int(bounds[0]))

    def read_into(self, target: np.ndarray, box: Box) -> None:
        bounds, crc = layout = self._layout or self._read_layout()
        starts = view_of(bounds[:-1].reshape(self.shape), box).ravel().tolist()
        ends = view_of(bounds[1:].reshape(self.shape), box).ravel().tolist()
        first = starts[0]
        data = self.file.read(self.offset + first, ends[-1] - first)
        if box[1] == self.shape:
            self._expect(extend_crc(crc, data))
        else:
            self._layout = layout  # The other boxes are likely to follow.
        text = data.data
        strings = np.empty(len(starts), object)
        strings[:] = [bytes(text[start - first : end - first]) for start, end in zip(starts, ends)]
        target[...] = strings.reshape(target.shape)


def _crc_of_lengths(lengths: Sequence[int]) -> int:
    return extend_crc(
        0, b"".join([length.to_bytes(8 if length >> 32 else 4, "little") for length in lengths])
    )


def encode_strings(strings: Sequence[bytes]) -> tuple[bytes, int]:
    """The bytes of a `StringPiece`, and its CRC."""
    lengths = [len(string) for string in strings]
    head = b"".join(map(encode_varint, lengths))
    crc = _crc_of_lengths(lengths)
    data = b"".join([head, crc_bytes(crc), *strings])
    return data, extend_crc(crc, np.frombuffer(data, np.uint8)[len(head) :])


class VariantPiece(Piece):
    """For each element: its length as a varint, its bytes, and the CRC so far."""

    def _size_is_plausible(self) -> bool:
        return self.size >= volume(self.shape) * 5

    def check(self) -> Iterator[int]:
        crc, position, end = 0, self.offset, self.offset + self.size
        for _ in range(volume(self.shape)):
            head = self.file.read(position, min(end - position, _LONGEST_VARINT)).tobytes()
            try:
                length, skipped = decode_varint(head, 0)
            except IndexError:
                raise self._damaged("has a garbled length") from None
            if position + skipped + length + 4 > end:
                raise self._damaged("has a length that does not fit")
            crc = extend_crc(crc, length.to_bytes(8, "little"))
            for chunk in self.file.chunks(position + skipped, length):
                crc = extend_crc(crc, chunk)
                yield len(chunk)
            position += skipped + length + 4
            if self.file.read(position - 4, 4).tobytes() != crc_bytes(crc):
                raise self._damaged("fails its checksum")
            crc = extend_crc(crc, crc_bytes(crc))
            yield skipped + 4
        self._expect(crc)


_KINDS = {tf.string: StringPiece, tf.variant: VariantPiece}


def piece_class(dtype: Any) -> type[Piece]:
    return _KINDS.get(dtype, Piece)
