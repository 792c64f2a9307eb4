"""Google Cloud Storage and S3."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import io
import os
import time
from typing import IO, Any, Callable, Mapping

import fsspec

from .base import BLOCK_BYTES, Check, Entry
from .deadline import Deadline
from .remote import SMALL_BYTES, Blocks, FsspecStore, entry_from
from .verdicts import is_denied

_SLOWEST_COPY_BYTES_PER_SEC = 8 * 2**20
_MOST_PARTS = 9000
_SIGN_IN_SECS, _SIGN_IN_POLL_SECS = 10.0, 0.5
_CLEAN_UP_SECS = 3.0

# Kept for good: signing in is slow, and one that is collected stalls every transfer while it closes.
_file_systems: dict[object, Any] = {}


class BucketStore(FsspecStore):
    """An object appears whole, and a call that runs out of time is cancelled."""

    def __init__(self, url: str, options: Mapping[str, Any], deadline_secs: float) -> None:
        fresh = {**options, "use_listings_cache": False, "skip_instance_cache": True}
        super().__init__(url, fresh, deadline_secs)

    def read(self, name: str) -> bytes:
        return bytes(self._await(self._deadline(SMALL_BYTES), "cat_file", self._path(name)))

    def open(self, name: str) -> IO[bytes]:
        size = self.size(name)

        def next_block(start: int, count: int) -> bytes:
            end = min(start + count, size)
            if start >= end:
                return b""
            deadline = self._deadline(end - start)
            return bytes(self._await(deadline, "cat_file", self._path(name), start=start, end=end))

        return io.BufferedReader(Blocks(next_block, lambda: None), 2**20)

    def entry(self, name: str) -> Entry | None:
        try:
            return entry_from(self._call("info", self._path(name)))
        except FileNotFoundError:
            return None

    def tail(self, name: str, count: int) -> bytes:
        size = self.size(name)
        return bytes(self._call("cat_file", self._path(name), start=size - count, end=size))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("rm_file", self._path(name))

    def _put(self, source: str, name: str, check: Check, parts_at_once: int, **more: Any) -> None:
        size = os.path.getsize(source)
        part_bytes = BLOCK_BYTES * (1 + size // (BLOCK_BYTES * _MOST_PARTS))
        deadline = self._deadline(min(size, part_bytes * parts_at_once), check)
        progress = fsspec.callbacks.Callback(hooks={"progress": lambda *_, **__: deadline.extend()})
        self._await(
            deadline, "put_file", source, self._path(name), chunksize=part_bytes, callback=progress, **more
        )

    def copy(self, name: str, new_name: str) -> None:
        deadline = Deadline(self._deadline_secs + self.size(name) / _SLOWEST_COPY_BYTES_PER_SEC)
        try:
            self._await(deadline, "cp_file", self._path(name), self._path(new_name))
        except NotImplementedError:  # Zonal buckets.
            super().copy(name, new_name)

    def _open_file_system(self) -> tuple[Any, str]:
        scheme, _, path = self.url.partition("://")
        options = self._connection_options()
        key = (
            os.getpid(),
            scheme,
            repr((options, fsspec.config.conf, os.environ.get("STORAGE_EMULATOR_HOST"))),
        )
        if key not in _file_systems:
            _file_systems[key] = self._new_file_system(scheme, options)
        return _file_systems[key], path

    def _connection_options(self) -> dict[str, Any]:
        return self._options

    def _new_file_system(self, scheme: str, options: Mapping[str, Any]) -> Any:
        return fsspec.filesystem(scheme, **options)

    def _make_folder(self, path: str) -> None:
        """There are no folders, and asking for one can create a bucket."""

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._await(self._deadline(), method, *args, **kwargs)

    def _await(self, deadline: Deadline, method: str, *args: Any, **kwargs: Any) -> Any:
        # fsspec names the coroutine behind each method with a leading underscore.
        coroutine = getattr(self._fs, "_" + method)(*args, **kwargs)
        return deadline.wait_for(asyncio.run_coroutine_threadsafe(_cancellable(coroutine), self._fs.loop))


class _GoogleClients:
    """gcsfs's default class first asks over gRPC, which some networks drop, and waits a minute for that.

    So until either has answered, it takes turns with the plain class, which zonal buckets do not serve.
    """

    def __init__(self, default: Any, options: Mapping[str, Any]) -> None:
        plain: Any = next(each for each in type(default).__mro__ if each.__module__ == "gcsfs.core")
        make_plain = functools.lru_cache(maxsize=None)(lambda: plain(**options))
        self._makers: list[Callable[[], Any]] = [
            lambda: default,
            *([] if type(default) is plain else [make_plain]),
        ]
        self.has_answered = False
        self.sign_in_until: float | None = None

    @property
    def current(self) -> Any:
        return self._makers[0]()

    def note_silence(self) -> None:
        if not self.has_answered:
            self._makers.reverse()


class GcsStore(BucketStore):
    def upload(self, source: str, name: str, check: Check = lambda: None) -> None:
        try:
            self._put(source, name, check, 1, consistency="md5")
        except Exception as error:
            if type(error).__name__ != "ChecksumError":
                raise
            # The bad object is in place by now. A stream replaces it by another route.
            super().upload(source, name, check)

    @property
    def _fs(self) -> Any:
        return self._connect()[1].current

    def _new_file_system(self, scheme: str, options: Mapping[str, Any]) -> Any:
        return _GoogleClients(fsspec.filesystem(scheme, **options), options)

    def _await(self, deadline: Deadline, method: str, *args: Any, **kwargs: Any) -> Any:
        clients = self._connect()[1]
        try:
            result = super()._await(deadline, method, *args, **kwargs)
        except TimeoutError:
            clients.note_silence()
            raise
        except Exception as error:
            if not (is_denied(error) and self._signs_in(clients)):
                raise
            deadline.extend()
            result = super()._await(deadline, method, *args, **kwargs)
        clients.has_answered = True
        return result

    def _signs_in(self, clients: _GoogleClients) -> bool:
        """gcsfs turns anonymous for good if it finds no credentials, and a new pod may get them late."""
        fs = clients.current
        if fs.credentials.method != "anon" or fs.storage_options.get("token") is not None:
            return False
        clients.sign_in_until = clients.sign_in_until or time.monotonic() + _SIGN_IN_SECS
        while True:
            Deadline(self._deadline_secs + _SIGN_IN_SECS).run(lambda: fs.credentials.connect(None))
            if fs.credentials.method != "anon" or time.monotonic() > clients.sign_in_until:
                return bool(fs.credentials.method != "anon")
            time.sleep(_SIGN_IN_POLL_SECS)


class S3Store(BucketStore):
    def __init__(self, url: str, options: Mapping[str, Any], deadline_secs: float) -> None:
        super().__init__(url, options, deadline_secs)
        self._unfinished: set[str] = set()

    def upload(self, source: str, name: str, check: Check = lambda: None) -> None:
        try:
            # s3fs sends up to ten parts at once, and botocore adds a checksum to each.
            self._put(source, name, check, 10)
        except BaseException:
            if os.path.exists(source) and os.path.getsize(source) > BLOCK_BYTES:
                self._unfinished.add(name)
            raise
        finally:
            if name in self._unfinished:
                self._drop_parts(name)

    def _drop_parts(self, name: str) -> None:
        """S3 keeps the parts of an upload that was cut short, and bills for them."""
        bucket, _, key = self._path(name).partition("/")

        def ask(request: str, **fields: Any) -> Any:
            return self._await(Deadline(_CLEAN_UP_SECS), "call_s3", request, Bucket=bucket, **fields)

        with contextlib.suppress(Exception):  # The store may still be away, or the account lack the right.
            for each in ask("list_multipart_uploads", Prefix=key).get("Uploads", ()):
                if each["Key"] == key:
                    ask("abort_multipart_upload", Key=key, UploadId=each["UploadId"])
            self._unfinished.discard(name)

    def _connection_options(self) -> dict[str, Any]:
        """TensorFlow's variables count unless fsspec was told otherwise, or a job on MinIO would call AWS."""
        given = {**fsspec.config.conf.get("s3a", {}), **fsspec.config.conf.get("s3", {}), **self._options}
        client, variable = dict(given.get("client_kwargs") or {}), os.environ.get
        endpoint, region = variable("S3_ENDPOINT"), variable("AWS_REGION") or variable("S3_REGION")
        if endpoint and not given.get("endpoint_url"):
            scheme = "http" if variable("S3_USE_HTTPS") == "0" else "https"
            client.setdefault("endpoint_url", endpoint if "://" in endpoint else f"{scheme}://{endpoint}")
        if region:
            client.setdefault("region_name", region)
        if variable("S3_VERIFY_SSL") == "0":
            client.setdefault("verify", False)
        return {**self._options, "client_kwargs": client}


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
