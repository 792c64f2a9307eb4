"""How much may be written to a local directory, and what would run out first."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import resource
import socket
import tempfile
from typing import NamedTuple

from ..errors import DebugDumpError

_TRIAL_FILES = 256
_OTHER_ROOT = "Dump to another directory"
_FIXES = {
    "bytes": f"{_OTHER_ROOT}, or remove old dumps",
    "inodes": f"{_OTHER_ROOT}, or remove old dumps (`df -i` shows the free inodes)",
    "bytes or inodes": f"{_OTHER_ROOT}, or remove old dumps there (see `df` and `df -i`)",
    "quota": f"{_OTHER_ROOT}, or remove files that count against your quota",
    "file descriptors": "Raise the limit with `ulimit -n`",
    "path length": "Dump to a directory with a shorter path",
    "file size allowance": "Raise the limit with `ulimit -f`",
    "permission": "Dump to a directory that this user may write to",
}
_RESOURCES = {
    errno.EDQUOT: "quota",
    errno.EMFILE: "file descriptors",
    errno.ENFILE: "file descriptors",
    errno.ENAMETOOLONG: "path length",
}


class Allowance(NamedTuple):
    amount: int
    resource: str
    """The name of what sets the limit."""


@dataclasses.dataclass(frozen=True)
class Room:
    bytes: Allowance
    files: Allowance
    block_bytes: int
    file_bytes: float
    longest_name: int
    longest_path: int


def shortage(directory: str, resource: str, detail: str, host: str | None = None) -> DebugDumpError:
    return DebugDumpError(
        f"tfdbg cannot dump to {directory} on {host or socket.gethostname()}: it lacks {resource} "
        f"({detail}). {_FIXES[resource]}. resilient_tf.debug.find_nonfinite finds a NaN without dumping."
    )


def measure_room(directory: str, files: int, size: int) -> Room:
    """The room in `directory`, which need not exist yet. Raises `DebugDumpError` if there is none at all.

    A quota shows only when it is hit, so this also tries to take `files` files and `size` bytes.
    """
    place = os.path.abspath(directory)
    while not os.path.isdir(place):
        place = os.path.dirname(place)
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.stat(directory)  # Fails if the path is too long or lies behind a closed door.
        _try_descriptors()
        disk = os.statvfs(place)
        file_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        file_bytes = float("inf") if file_limit == resource.RLIM_INFINITY else file_limit
        # A file system that makes inodes on demand reports none.
        free_files = Allowance(disk.f_favail if disk.f_files else 2**62, "inodes")
        free_bytes = Allowance(disk.f_bavail * disk.f_frsize, "bytes")
        # Taking all that is free, even for a moment, would make other writers fail.
        files = min(files, free_files.amount // 2, _TRIAL_FILES)
        size = int(min(size, free_bytes.amount // 2, file_bytes))
        free_files = _try_files(place, files) or free_files
        if free_files.amount:
            free_bytes = _try_bytes(place, size) or free_bytes
        limits = os.pathconf(place, "PC_NAME_MAX"), os.pathconf(place, "PC_PATH_MAX") - 1
    except OSError as error:
        resource_name = _RESOURCES.get(
            error.errno or 0, "bytes" if error.errno == errno.ENOSPC else "permission"
        )
        raise shortage(directory, resource_name, error.strerror or str(error)) from error
    return Room(free_bytes, free_files, disk.f_frsize, file_bytes, *limits)


def _try_descriptors() -> None:
    """Each of TensorFlow's threads can have one dump file open."""
    with contextlib.ExitStack() as stack:
        for _ in range((os.cpu_count() or 1) + 4):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def _refusal(error: OSError, resource_name: str) -> str:
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        raise error
    return _RESOURCES.get(error.errno, resource_name)


def _try_files(place: str, count: int) -> Allowance | None:
    made = 0
    try:
        with tempfile.TemporaryDirectory(prefix=".resilient_tf-", dir=place) as folder:
            while made < count:
                os.close(os.open(os.path.join(folder, str(made)), os.O_CREAT | os.O_WRONLY))
                made += 1
    except OSError as error:
        # On most disks a new directory needs a block too.
        return Allowance(made, _refusal(error, "inodes" if os.statvfs(place).f_bavail else "bytes"))
    return None


def _try_bytes(place: str, size: int) -> Allowance | None:
    refused_by = None
    while size and hasattr(os, "posix_fallocate"):
        try:
            with tempfile.TemporaryFile(dir=place) as file:
                os.posix_fallocate(file.fileno(), 0, size)
            break
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.EOPNOTSUPP, errno.EFBIG):
                break
            refused_by, size = _refusal(error, "bytes"), size // 2
    return Allowance(size, refused_by) if refused_by else None
