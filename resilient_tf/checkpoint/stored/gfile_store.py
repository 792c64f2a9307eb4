"""A store for the schemes that only TensorFlow knows."""

from __future__ import annotations

import contextlib
import errno
import posixpath
import uuid
from typing import Any, ContextManager, Iterator

from ...log import one_line
from ...runtime.compat import tf
from ...storage.base import PARTIAL_PREFIX
from ...storage.remote import FsspecStore
from ...storage.resolver import scheme_of


def tensorflow_knows(url: str) -> bool:
    if hasattr(tf.io.gfile, "get_registered_schemes"):
        return scheme_of(url) in tf.io.gfile.get_registered_schemes()
    try:
        tf.io.gfile.exists(url)
    except tf.errors.OpError as error:
        return not isinstance(error, tf.errors.UnimplementedError)
    return True


class GfileStore(FsspecStore):
    def _open_file_system(self) -> tuple[Any, str]:
        return _GfileSystem(), self.url


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, one_line(error)) from error
    except (tf.errors.PermissionDeniedError, tf.errors.UnauthenticatedError) as error:
        raise PermissionError(errno.EACCES, one_line(error)) from error
    except tf.errors.ResourceExhaustedError as error:
        raise OSError(errno.ENOSPC, one_line(error)) from error
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.DeadlineExceededError) as error:
        raise ConnectionError(one_line(error)) from error


class _GfileSystem:
    """The little of fsspec's interface that `FsspecStore` uses."""

    def invalidate_cache(self) -> None:
        """There is none of ours."""

    @_as_os_errors()
    def info(self, path: str) -> dict[str, Any]:
        facts = tf.io.gfile.stat(path)
        kind = "directory" if facts.is_directory else "file"
        return {"name": path, "size": facts.length, "type": kind, "mtime": facts.mtime_nsec / 1e9}

    @_as_os_errors()
    def ls(self, path: str, detail: bool) -> list[dict[str, Any]]:
        found = []
        # Some file systems list everything below the path.
        for name in {name.strip("/").split("/")[0] for name in tf.io.gfile.listdir(path)} - {""}:
            with contextlib.suppress(FileNotFoundError):
                found.append(self.info(posixpath.join(path, name)))
        return found

    @_as_os_errors()
    def open(self, path: str, mode: str) -> ContextManager[_Stream]:
        if mode == "rb":
            self.info(path)  # GFile opens nothing until the first read.
        elif tf.io.gfile.exists(path):
            return _replacing(path)
        return _Stream(path, mode)

    @_as_os_errors()
    def rm_file(self, path: str) -> None:
        tf.io.gfile.remove(path)

    @_as_os_errors()
    def makedirs(self, path: str, exist_ok: bool) -> None:
        tf.io.gfile.makedirs(path)


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[_Stream]:
    """Some of these file systems write in place, and some do not even truncate."""
    partial = posixpath.join(posixpath.dirname(path), PARTIAL_PREFIX + uuid.uuid4().hex)
    with _Stream(partial, "wb") as stream:
        yield stream
    with _as_os_errors():
        tf.io.gfile.rename(partial, path, overwrite=True)


class _Stream(contextlib.AbstractContextManager):
    def __init__(self, path: str, mode: str) -> None:
        file = tf.io.gfile.GFile(path, mode)
        self.read = _as_os_errors()(file.read)
        self.write = _as_os_errors()(file.write)
        self.close = _as_os_errors()(file.close)
        if mode == "wb":
            self.write(b"")  # Creates the file, even if it stays empty.

    def __exit__(self, *_: object) -> None:
        self.close()
