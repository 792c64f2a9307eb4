"""Stores on fsspec. They call only methods that take paths literally and do not swallow errors."""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import io
import os
import posixpath
import tempfile
from typing import IO, Any, Callable, Mapping

import fsspec

from .base import BLOCK_BYTES, Check, Entry, Listing, Store, TransferError, checksum_of
from .deadline import Deadline
from .late_changes import changes_to
from .local import LocalStore
from .resolver import join

# A transfer that is slower than this counts as stalled.
_SLOWEST_BYTES_PER_SEC = 256 * 2**10
_SLOWEST_COPY_BYTES_PER_SEC = 8 * 2**20
_MOST_PARTS = 9000
_SMALL_BYTES = 2**18

# Kept for good: signing in is slow, and one that is collected stalls every transfer while it closes.
_bucket_file_systems: dict[object, Any] = {}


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
        return sorted(map(_entry, inside), key=lambda entry: entry.name)

    def size(self, name: str) -> int:
        self._fs.invalidate_cache()
        return int(self._call("info", self._path(name))["size"])

    def read(self, name: str) -> bytes:
        fs, path = self._fs, self._path(name)

        def read_all() -> bytes:
            with fs.open(path, "rb") as stream:
                return bytes(stream.read())

        return self._deadline(_SMALL_BYTES).run(read_all)

    def open(self, name: str) -> IO[bytes]:
        stream = self._call("open", self._path(name), "rb")

        def next_block(_: int, count: int) -> bytes:
            return self._deadline(count).run(lambda: stream.read(count))

        return io.BufferedReader(_Blocks(next_block, stream.close), 2**20)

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
                self._deadline().run(lambda: fs.rm_file(path), changes.watch)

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


class BucketStore(FsspecStore):
    """Google Cloud Storage and S3. An object appears whole, and a call that runs out of time is cancelled."""

    def __init__(self, url: str, options: Mapping[str, Any], deadline_secs: float) -> None:
        fresh = {**options, "use_listings_cache": False, "skip_instance_cache": True}
        super().__init__(url, fresh, deadline_secs)

    def read(self, name: str) -> bytes:
        return bytes(self._await(self._deadline(_SMALL_BYTES), "cat_file", self._path(name)))

    def open(self, name: str) -> IO[bytes]:
        size = self.size(name)

        def next_block(start: int, count: int) -> bytes:
            end = min(start + count, size)
            if start >= end:
                return b""
            deadline = self._deadline(end - start)
            return bytes(self._await(deadline, "cat_file", self._path(name), start=start, end=end))

        return io.BufferedReader(_Blocks(next_block, lambda: None), 2**20)

    def entry(self, name: str) -> Entry | None:
        try:
            return _entry(self._call("info", self._path(name)))
        except FileNotFoundError:
            return None

    def tail(self, name: str, count: int) -> bytes:
        size = self.size(name)
        return bytes(self._call("cat_file", self._path(name), start=size - count, end=size))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("rm_file", self._path(name))

    def upload(self, source: str, name: str, check: Check = lambda: None) -> None:
        size = os.path.getsize(source)
        part_bytes = BLOCK_BYTES * (1 + size // (BLOCK_BYTES * _MOST_PARTS))
        is_google = self.url.startswith(("gs:", "gcs:"))
        # s3fs sends up to ten parts at once, and botocore adds a checksum to each.
        deadline = self._deadline(min(size, part_bytes * (1 if is_google else 10)), check)
        progress = fsspec.callbacks.Callback(hooks={"progress": lambda *_, **__: deadline.extend()})
        checks = {"consistency": "md5"} if is_google else {}
        try:
            self._await(
                deadline,
                "put_file",
                source,
                self._path(name),
                chunksize=part_bytes,
                callback=progress,
                **checks,
            )
        except Exception as error:
            if type(error).__name__ != "ChecksumError":
                raise
            # The bad object is in place by now. A stream replaces it by another route.
            super().upload(source, name, check)

    def copy(self, name: str, new_name: str) -> None:
        deadline = Deadline(self._deadline_secs + self.size(name) / _SLOWEST_COPY_BYTES_PER_SEC)
        self._await(deadline, "cp_file", self._path(name), self._path(new_name))

    def _open_file_system(self) -> tuple[Any, str]:
        scheme, _, path = self.url.partition("://")
        settings = (self._options, fsspec.config.conf, os.environ.get("STORAGE_EMULATOR_HOST"))
        key = (os.getpid(), scheme, repr(settings))
        if key not in _bucket_file_systems:
            _bucket_file_systems[key] = fsspec.filesystem(scheme, **self._options)
        return _bucket_file_systems[key], path

    def _make_folder(self, path: str) -> None:
        """There are no folders, and asking for one can create a bucket."""

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._await(self._deadline(), method, *args, **kwargs)

    def _await(self, deadline: Deadline, method: str, *args: Any, **kwargs: Any) -> Any:
        # fsspec names the coroutine behind each method with a leading underscore.
        coroutine = getattr(self._fs, "_" + method)(*args, **kwargs)
        return deadline.wait_for(asyncio.run_coroutine_threadsafe(_cancellable(coroutine), self._fs.loop))


async def _cancellable(coroutine: Any) -> Any:
    """On Python 3.7 libraries take a cancellation for an error and try again, so a stale write could land."""
    task = asyncio.ensure_future(coroutine)
    try:
        return await asyncio.shield(task)
    finally:
        while not task.done():
            task.cancel()
            await asyncio.wait([task], timeout=0.01)
        if not task.cancelled():
            task.exception()  # Or asyncio would log it as never seen.


class _Blocks(io.RawIOBase):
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


def _entry(info: Mapping[str, Any]) -> Entry:
    name = posixpath.basename(info["name"].rstrip("/"))
    when = info.get("mtime") or info.get("LastModified") or info.get("updated")
    if isinstance(when, str):
        with contextlib.suppress(ValueError):
            when = datetime.datetime.fromisoformat(when.replace("Z", "+00:00"))
    if isinstance(when, datetime.datetime):
        when = when.timestamp()
    modified = float(when) if isinstance(when, (int, float)) else None
    return Entry(name, int(info.get("size") or 0), info["type"] == "directory", modified, info.get("ETag"))
