"""The small encodings that a checkpoint is made of: file names, checksums, integers and slice keys."""

from __future__ import annotations

from typing import Iterable

import google_crc32c
import numpy as np

HEADER_KEY = b""
SLICE_KEY_PREFIX = b"\x00"
BUNDLE_VERSION = 1
WHOLE_AXIS = -1
"""The length that a slice key gives to an axis that is not cut."""


def index_path(prefix: str) -> str:
    return f"{prefix}.index"


def data_path(prefix: str, shard: int, shards: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{shards:05d}"


def extend_crc(crc: int, data: bytes | np.ndarray) -> int:
    # The C extension takes bytes and contiguous arrays without a copy, but no memoryview.
    return int(google_crc32c.extend(crc, data)) if len(data) else crc


def mask_crc(crc: int) -> int:
    """A CRC as it is stored: rotated and offset, so that data holding CRCs still checks well."""
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def crc_bytes(crc: int) -> bytes:
    return mask_crc(crc).to_bytes(4, "little")


def encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def decode_varint(data: bytes, position: int) -> tuple[int, int]:
    """The number at `position` and the position after it. Raises `IndexError` if it has no end."""
    number = 0
    for shift in range(0, 64, 7):
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise IndexError("a number has no end")


def slice_key(name: bytes, extents: Iterable[tuple[int, int]]) -> bytes:
    """The index key of one partition, given its (start, length) on each axis."""
    numbers = [_ordered_signed(number) for extent in extents for number in extent]
    escaped = b"\x00\xff".join(part.replace(b"\xff", b"\xff\x00") for part in name.split(b"\x00"))
    rank = len(numbers) // 2
    return b"".join([SLICE_KEY_PREFIX, escaped, b"\x00\x01", bytes([1, rank] if rank else [0]), *numbers])


def _ordered_signed(number: int) -> bytes:
    """Two's complement in n bytes with the top n bits flipped, which sorts as the numbers do."""
    length = (~number if number < 0 else number).bit_length() // 7 + 1
    flipped = ((1 << length) - 1) << (7 * length)
    return ((number % (1 << 8 * length)) ^ flipped).to_bytes(length, "big")
