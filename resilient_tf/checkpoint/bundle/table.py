"""The sorted table, in LevelDB's layout, that holds a checkpoint's index.

A table is data blocks, an empty meta block, a block that lists the data blocks, and a footer. Each block is
followed by its compression type and its CRC.
"""

from __future__ import annotations

import contextlib
import struct
from typing import Iterable, Iterator, Tuple

import cramjam

from ..magic import MAGIC
from .files import BundleError, InputFile, UnfamiliarError
from .format import crc_bytes, decode_varint, encode_varint, extend_crc

Row = Tuple[bytes, bytes]
_Handle = Tuple[int, int]

_HANDLES_BYTES = 40
_UNCOMPRESSED, _SNAPPY = b"\x00", b"\x01"
_BLOCK_BYTES = 16 << 10


def read_table(file: InputFile) -> Iterator[Row]:
    for handle in _data_blocks(file):
        yield from _rows(file, handle)


def check_table(file: InputFile) -> None:
    """Checks every block against its CRC, without holding any in memory."""
    for offset, size in _data_blocks(file):
        _check_block(file, (offset, size), file.chunks(offset, size))


def _data_blocks(file: InputFile) -> list[_Handle]:
    footer_bytes = _HANDLES_BYTES + len(MAGIC)
    footer = file.read(max(file.size - footer_bytes, 0), footer_bytes).tobytes()
    if not footer.endswith(MAGIC):
        raise BundleError(f"{file.path} is cut short or is not a checkpoint: it lacks the closing signature.")
    try:
        meta, position = _decode_handle(footer, 0)
        listing, position = _decode_handle(footer, position)
        _rows(file, meta)
        return [_decode_handle(value, 0)[0] for _, value in _rows(file, listing)]
    except IndexError:
        raise BundleError(f"{file.path} has a garbled footer.") from None


def _check_block(file: InputFile, handle: _Handle, pieces: Iterable) -> bytes:
    """Returns its compression type."""
    offset, size = handle
    crc = 0
    for piece in pieces:
        crc = extend_crc(crc, piece)
    trailer = file.read(offset + size, 5).tobytes()
    if trailer[1:] != crc_bytes(extend_crc(crc, trailer[:1])):
        raise BundleError(f"{file.path} fails its checksum in the block at byte {offset}.")
    return trailer[:1]


def _read_block(file: InputFile, handle: _Handle) -> bytes:
    block = file.read(*handle).tobytes()
    compression = _check_block(file, handle, [block])
    if compression == _UNCOMPRESSED:
        return block
    if compression == _SNAPPY:
        with contextlib.suppress(cramjam.DecompressionError):
            return bytes(cramjam.snappy.decompress_raw(block))
    raise UnfamiliarError(
        f"{file.path} has a block at byte {handle[0]} that is compressed in an unknown way."
    )


def _rows(file: InputFile, handle: _Handle) -> list[Row]:
    block = _read_block(file, handle)
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    rows, key, position = [], b"", 0
    try:
        while position < end:
            shared, position = decode_varint(block, position)
            fresh, position = decode_varint(block, position)
            length, position = decode_varint(block, position)
            key = key[:shared] + block[position : position + fresh]
            position += fresh + length
            rows.append((key, block[position - length : position]))
    except IndexError:
        position = len(block)
    if position != end:
        raise BundleError(f"{file.path} has a garbled block at byte {handle[0]}.")
    return rows


def _decode_handle(data: bytes, position: int) -> tuple[_Handle, int]:
    offset, position = decode_varint(data, position)
    size, position = decode_varint(data, position)
    return (offset, size), position


def _encode_handle(handle: _Handle) -> bytes:
    return b"".join(map(encode_varint, handle))


def _footer(meta: _Handle, listing: _Handle) -> bytes:
    return (_encode_handle(meta) + _encode_handle(listing)).ljust(_HANDLES_BYTES, b"\x00") + MAGIC


def encode_table(rows: Iterable[Row]) -> bytes:
    table = bytearray()

    def append(block_rows: list[Row]) -> _Handle:
        block = _encode_block(block_rows)
        handle = len(table), len(block)
        block += _UNCOMPRESSED
        table.extend(block + crc_bytes(extend_crc(0, block)))
        return handle

    listing = [(group[-1][0], _encode_handle(append(group))) for group in _grouped(sorted(rows))]
    footer = _footer(append([]), append(listing))
    return bytes(table) + footer


def _grouped(rows: list[Row]) -> Iterator[list[Row]]:
    first = size = 0
    for count, (key, value) in enumerate(rows, 1):
        size += len(key) + len(value)
        if size >= _BLOCK_BYTES or count == len(rows):
            yield rows[first:count]
            first, size = count, 0


def _encode_block(rows: list[Row]) -> bytes:
    """No key shares a prefix with the one before it, so each row is a point where a search can start."""
    block, starts = bytearray(), []
    for key, value in rows:
        starts.append(len(block))
        block += b"\x00" + encode_varint(len(key)) + encode_varint(len(value)) + key + value
    starts = starts or [0]
    return bytes(block) + struct.pack(f"<{len(starts) + 1}I", *starts, len(starts))
