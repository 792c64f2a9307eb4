"""Stores on fsspec. They call only methods that take paths literally and do not swallow errors."""

from __future__ import annotations

import contextlib
import datetime
import io
import os
import posixpath
import tempfile
import uuid
from typing import IO, Any, Callable, Mapping

import fsspec

from .base import BLOCK_BYTES, PARTIAL_PREFIX, Check, Entry, Listing, Store, TransferError, checksum_of
from .deadline import Deadline
from .late_changes import changes_to
from .local import LocalStore
from .resolver import join

# A transfer that is slower than this counts as stalled.
_SLOWEST_BYTES_PER_SEC = 256 * 2**10
SMALL_BYTES = 2**18


class FsspecStore(Store):
    """Needs only `info`, `ls`, `open` and `rm_file`. It checks an upload by reading it back."""

    def __init__(self, url: str, options: Mapping[str, Any], deadline_secs: float) -> None:
        super().__init__(url)
        self._options = dict(options)
        self._deadline_secs = deadline_secs
        self._connection: tuple[int, Any, str] | None = None

    def list(self, folder: str = "") -> Listing:
        path = self._path(folder)
        self._fs.invalidate_cache()
        try:
            found = self._call("ls", path, detail=True)
        except FileNotFoundError:
            return []
        # Object stores list a folder's own placeholder.
        inside = [info for info in found if info["name"].strip("/") != path.strip("/")]
        return sorted(map(entry_from, inside), key=lambda entry: entry.name)

    def size(self, name: str) -> int:
        self._fs.invalidate_cache()
        return int(self._call("info", self._path(name))["size"])

    def read(self, name: str) -> bytes:
        fs, path = self._fs, self._path(name)

        def read_all() -> bytes:
            with fs.open(path, "rb") as stream:
                return bytes(stream.read())

        return self._deadline(SMALL_BYTES).run(read_all)

    def open(self, name: str) -> IO[bytes]:
        stream = self._call("open", self._path(name), "rb")

        def next_block(_: int, count: int) -> bytes:
            return self._deadline(count).run(lambda: stream.read(count))

        return io.BufferedReader(Blocks(next_block, stream.close), 2**20)

    def upload(self, source: str, name: str, check: Check = lambda: None) -> None:
        def keep_source() -> Callable[[], None]:
            folder = tempfile.TemporaryDirectory()  # It goes with the function that refers to it.
            LocalStore(folder.name).upload(source, "kept")
            return lambda: self._upload(os.path.join(folder.name, "kept"), name, lambda: None)

        changes = changes_to(self.locate(name))
        with changes.lock:
            self._upload(source, name, check)
            changes.made(keep_source)

    def remove(self, name: str) -> None:
        changes = changes_to(self.locate(name))

        def remove() -> None:
            fs, path = self._fs, self._path(name)
            with contextlib.suppress(FileNotFoundError):
                try:
                    self._deadline().run(lambda: fs.rm_file(path), changes.watch)
                except (TimeoutError, FileNotFoundError):
                    raise
                except Exception:
                    self.size(name)  # libhdfs reports a missing file as an I/O error.
                    raise

        with changes.lock:
            remove()
            changes.made(lambda: remove)

    def at(self, url: str) -> Store:
        return type(self)(url, self._options, self._deadline_secs)

    def _upload(self, source: str, name: str, check: Check) -> None:
        self._make_folder(posixpath.dirname(self._path(name)))
        deadline = self._deadline(min(os.path.getsize(source), BLOCK_BYTES), check)

        def send() -> None:
            with open(source, "rb") as file, self._fs.open(self._path(name), "wb") as stream:
                for block in iter(lambda: file.read(BLOCK_BYTES), b""):
                    deadline.extend()
                    stream.write(block)

        deadline.run(send, changes_to(self.locate(name)).watch)
        with open(source, "rb") as sent:
            expected = checksum_of(sent)

        def read_back() -> tuple[int, int]:
            with self._fs.open(self._path(name), "rb") as arrived:
                return checksum_of(arrived, deadline.extend)

        deadline.extend()
        if deadline.run(read_back) != expected:
            raise TransferError(f"{name} reads back differently from how it was sent")

    def _make_folder(self, path: str) -> None:
        with contextlib.suppress(NotImplementedError, FileExistsError):
            self._call("makedirs", path, exist_ok=True)

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        function = getattr(self._fs, method)
        return self._deadline().run(lambda: function(*args, **kwargs))

    def _deadline(self, bytes_in_flight: int = 0, check: Check = lambda: None) -> Deadline:
        return Deadline(self._deadline_secs + bytes_in_flight / _SLOWEST_BYTES_PER_SEC, check)

    def _path(self, name: str) -> str:
        return join(self._connect()[2], name)

    @property
    def _fs(self) -> Any:
        return self._connect()[1]

    def _connect(self) -> tuple[int, Any, str]:
        # Late, because constructors look for credentials on the network; again after a fork.
        if self._connection is None or self._connection[0] != os.getpid():
            # Finding credentials can take longer than a request may.
            deadline = Deadline(max(self._deadline_secs, 30.0))
            fs, path = deadline.run(self._open_file_system)
            self._connection = (os.getpid(), fs, path)
        return self._connection

    def _open_file_system(self) -> tuple[Any, str]:
        return fsspec.core.url_to_fs(self.url, **self._options)


class HdfsStore(FsspecStore):
    """HDFS writes in place, and readers see what is there so far. A rename is quick."""

    def _upload(self, source: str, name: str, check: Check) -> None:
        partial = posixpath.join(posixpath.dirname(name), PARTIAL_PREFIX + uuid.uuid4().hex)
        super()._upload(source, partial, check)
        fs, paths = self._fs, (self._path(partial), self._path(name))
        self._deadline().run(lambda: fs.mv(*paths), changes_to(self.locate(name)).watch)


class Blocks(io.RawIOBase):
    """A stream over a function from an offset and a count to bytes."""

    def __init__(self, next_block: Callable[[int, int], bytes], close: Callable[[], None]) -> None:
        self._next_block = next_block
        self._close = close
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._next_block(self._offset, min(len(buffer), BLOCK_BYTES))
        buffer[: len(block)] = block
        self._offset += len(block)
        return len(block)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(2**20), b""))

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._close()


def entry_from(info: Mapping[str, Any]) -> Entry:
    name = posixpath.basename(info["name"].rstrip("/"))
    when = info.get("mtime") or info.get("LastModified") or info.get("updated")
    if isinstance(when, str):
        with contextlib.suppress(ValueError):
            when = datetime.datetime.fromisoformat(when.replace("Z", "+00:00"))
    if isinstance(when, datetime.datetime):
        when = when.timestamp()
    modified = float(when) if isinstance(when, (int, float)) else None
    return Entry(name, int(info.get("size") or 0), info["type"] == "directory", modified, info.get("ETag"))
