"""A directory on a local or mounted disk."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from typing import IO

from .base import Check, Entry, Listing, Store, replacing


class LocalStore(Store):
    """Each file appears whole, and is on the disk before the call returns."""

    def list(self, folder: str = "") -> Listing:
        try:
            names = sorted(os.listdir(self.locate(folder)))
        except FileNotFoundError:
            return []
        return list(filter(None, (self.entry(os.path.join(folder, name)) for name in names)))

    def entry(self, name: str) -> Entry | None:
        try:
            facts = os.stat(self.locate(name))
        except OSError as error:
            # A symbolic link that leads to itself leads nowhere.
            if error.errno not in (errno.ENOENT, errno.ELOOP):
                raise
            return None
        return Entry(os.path.basename(name), facts.st_size, stat.S_ISDIR(facts.st_mode), facts.st_mtime)

    def size(self, name: str) -> int:
        return os.path.getsize(self.locate(name))

    def open(self, name: str) -> IO[bytes]:
        return open(self.locate(name), "rb")

    def tail(self, name: str, count: int) -> bytes:
        with self.open(name) as file:
            file.seek(-count, os.SEEK_END)
            return file.read()

    def write(self, name: str, data: bytes) -> None:
        with replacing(self.locate(name)) as partial:
            with open(partial, "wb") as file:
                file.write(data)
            _flush(partial)
        _flush(os.path.dirname(self.locate(name)))

    def upload(self, source: str, name: str, check: Check = lambda: None) -> None:
        with replacing(self.locate(name)) as partial:
            _link_or_copy(source, partial)
            _flush(partial)
            check()
        _flush(os.path.dirname(self.locate(name)))

    def download(self, name: str, target: str) -> None:
        with replacing(target) as partial:
            _link_or_copy(self.locate(name), partial)

    def copy(self, name: str, new_name: str) -> None:
        self.upload(self.locate(name), new_name)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(self.locate(name))

    def remove_folder(self, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.locate(folder))

    def at(self, url: str) -> Store:
        return LocalStore(url)


def _link_or_copy(source: str, target: str) -> None:
    try:
        # A link to a relative symbolic link would dangle.
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copyfile(source, target)


def _flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems have no fsync for directories.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)
