"""What every store offers."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
import posixpath
import shutil
import tempfile
import uuid
import zlib
from typing import IO, Callable, Iterator, List

from .resolver import join

BLOCK_BYTES = 16 * 2**20
PARTIAL_PREFIX = ".resilient_tf.partial-"


class TransferError(OSError):
    """What arrived is not what was sent."""


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    """The last part of the path."""
    size: int
    is_folder: bool = False
    modified: float | None = None
    """Seconds since the epoch, if the store tells."""
    tag: str | None = None
    """Changes with the content, on a store whose clock is too coarse to show that."""


Listing = List[Entry]
Check = Callable[[], None]


class Store(abc.ABC):
    """The files below one URL. Names are literal, relative to it, and use `/`.

    A missing file raises `FileNotFoundError`, and no other failure is ever taken for absence. Each call
    is one try.
    """

    def __init__(self, url: str) -> None:
        self.url = url

    @abc.abstractmethod
    def list(self, folder: str = "") -> Listing:
        """What is in the folder now, by name. A missing folder is empty."""

    @abc.abstractmethod
    def size(self, name: str) -> int: ...

    @abc.abstractmethod
    def open(self, name: str) -> IO[bytes]:
        """A stream to read from."""

    @abc.abstractmethod
    def upload(self, source: str, name: str, check: Check = lambda: None) -> None:
        """Stores a local file, which must never be changed in place afterwards.

        `check` is called as the transfer goes on, and ends it by raising.
        """

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Removes a file, if it is there."""

    def read(self, name: str) -> bytes:
        """The whole of a small file."""
        with self.open(name) as stream:
            return stream.read()

    def entry(self, name: str) -> Entry | None:
        """What `list` shows of one file."""
        folder, filename = posixpath.split(name)
        return next((each for each in self.list(folder) if each.name == filename), None)

    def tail(self, name: str, count: int) -> bytes:
        """The last bytes of a file that has so many."""
        last = b""
        with self.open(name) as stream:
            for block in iter(lambda: stream.read(BLOCK_BYTES), b""):
                last = (last + block)[-count:]
        return last

    def checksum(self, name: str) -> tuple[int, int]:
        with self.open(name) as stream:
            return checksum_of(stream)

    def write(self, name: str, data: bytes) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.write(data)
            file.flush()
            self.upload(file.name, name)

    def download(self, name: str, target: str) -> None:
        """Makes a local copy. A failure leaves `target` as it was."""
        with replacing(target) as partial, self.open(name) as stream, open(partial, "wb") as file:
            size = self.size(name)
            shutil.copyfileobj(stream, file, min(size + 1, BLOCK_BYTES))
            if file.tell() != size:
                raise TransferError(f"{file.tell()} bytes of {name} arrived instead of {size}")

    def copy(self, name: str, new_name: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.download(name, os.path.join(folder, "copy"))
            self.upload(os.path.join(folder, "copy"), new_name)

    def remove_folder(self, folder: str) -> None:
        for entry in self.list(folder):
            (self.remove_folder if entry.is_folder else self.remove)(posixpath.join(folder, entry.name))

    def locate(self, name: str) -> str:
        return join(self.url, name)

    @abc.abstractmethod
    def at(self, url: str) -> Store:
        """A store of this kind, with these settings, at another URL."""


def checksum_of(stream: IO[bytes], on_block: Check = lambda: None) -> tuple[int, int]:
    """Its size and its CRC."""
    size = crc = 0
    for block in iter(lambda: stream.read(2**20), b""):
        size, crc = size + len(block), zlib.crc32(block, crc)
        on_block()
    return size, crc


@contextlib.contextmanager
def replacing(target: str) -> Iterator[str]:
    """Yields a new local path, and renames it to `target` if the block succeeds."""
    folder = os.path.dirname(os.path.abspath(target))
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, PARTIAL_PREFIX + uuid.uuid4().hex)
    try:
        yield partial
        os.replace(partial, target)
    finally:
        # Also after success: renaming one hard link onto another of the same file leaves both.
        with contextlib.suppress(OSError):
            os.remove(partial)
