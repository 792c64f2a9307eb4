"""Files that several threads read or write by offset."""

from __future__ import annotations

import os
import stat
import threading
from typing import Any, Iterator

import numpy as np

CHUNK_BYTES = 4 << 20


class BundleError(Exception):
    """A checkpoint is damaged, or lacks what was asked of it."""


class MissingFileError(BundleError):
    """One of a checkpoint's files is not there."""


class UnfamiliarError(BundleError):
    """An index that passes its checksums says something that this reader does not know."""


class SharedFile:
    """A descriptor that stays open until the last call on it has returned.

    Closing it sooner would let a straggling thread write to whichever file got its number next.
    """

    def __init__(self, path: str, flags: int) -> None:
        self.path = path
        self._closed = True
        self._lock = threading.Lock()
        self._users = 0
        self._descriptor = os.open(path, flags, 0o666)
        self._closed = False

    def __enter__(self) -> int:
        with self._lock:
            if self._closed:
                raise ValueError(f"{self.path} is closed.")
            self._users += 1
        return self._descriptor

    def __exit__(self, *exc_info: Any) -> None:
        with self._lock:
            self._users -= 1
            if self._closed and not self._users:
                os.close(self._descriptor)

    def close(self) -> None:
        with self._lock:
            was_open, self._closed = not self._closed, True
            if was_open and not self._users:
                os.close(self._descriptor)

    def __del__(self) -> None:
        self.close()


class InputFile(SharedFile):
    def __init__(self, path: str) -> None:
        try:
            # Without O_NONBLOCK, a named pipe in the file's place would block for ever.
            super().__init__(path, os.O_RDONLY | os.O_NONBLOCK)
        except (FileNotFoundError, NotADirectoryError):
            raise MissingFileError(f"{path} is missing.") from None
        status = os.fstat(self._descriptor)
        self.size = status.st_size
        if not stat.S_ISREG(status.st_mode):
            self.close()
            raise BundleError(f"{path} is not a regular file.")

    def require(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise BundleError(
                f"{self.path} is cut short: it has {self.size} bytes and needs {offset + size}."
            )

    def read_into(self, target: np.ndarray, offset: int) -> None:
        """Fills a flat array of bytes."""
        with self as descriptor:
            while len(target):
                count = os.preadv(descriptor, [target.data], offset)
                if not count:
                    raise BundleError(f"{self.path} is cut short: it ends before byte {offset + 1}.")
                target, offset = target[count:], offset + count

    def read(self, offset: int, size: int) -> np.ndarray:
        self.require(offset, size)
        data = np.empty(size, np.uint8)
        self.read_into(data, offset)
        return data

    def chunks(self, offset: int, size: int) -> Iterator[np.ndarray]:
        """The range in pieces. Each piece is overwritten by the next."""
        self.require(offset, size)
        scratch = np.empty(min(size, CHUNK_BYTES), np.uint8)
        for done in range(0, size, CHUNK_BYTES):
            chunk = scratch[: size - done]
            self.read_into(chunk, offset + done)
            yield chunk


class OutputFile(SharedFile):
    def __init__(self, path: str) -> None:
        super().__init__(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)

    def write(self, data: bytes | np.ndarray, offset: int) -> None:
        rest = memoryview(data if isinstance(data, bytes) else data.data)
        with self as descriptor:
            while len(rest):
                count = os.pwrite(descriptor, rest, offset)
                rest, offset = rest[count:], offset + count
