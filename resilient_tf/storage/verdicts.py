"""What a store's error means: whether waiting helps, and what to do if not."""

from __future__ import annotations

import asyncio
import errno
import re
import socket

from .base import TransferError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LASTING = (*_FULL, errno.EROFS, errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP)
_PASSING = (errno.EBUSY, errno.EAGAIN, errno.ESTALE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
_WRONG_KIND = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
# By name, since the libraries behind the back ends are optional.
_PASSING_CLASSES = re.compile(
    r"Connect|Timeout|Transport|Proxy|Payload|Checksum|HTTPClientError|IncompleteRead|Disconnected"
)
# S3 gives these a status from 400 to 409.
_PASSING_CODES = "RequestTimeout", "BadDigest", "OperationAborted"
# 410 is what GCS says of a resumable upload that it has lost.
_PASSING_STATUSES = 408, 410, 429


def _status(error: BaseException) -> int | None:
    """The HTTP status, wherever gcsfs, aiohttp or botocore keeps it."""
    for each in (error, error.__cause__):
        response = getattr(each, "response", None)
        if isinstance(response, dict):
            if response.get("Error", {}).get("Code") in _PASSING_CODES:
                return 408
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        for name in ("status", "code"):
            if isinstance(vars(each).get(name) if each else None, int):
                return int(getattr(each, name))
    return None


def is_denied(error: BaseException) -> bool:
    return (
        isinstance(error, PermissionError)
        or str(error).startswith("Forbidden")
        or _status(error) in (401, 403)
    )


def will_pass(error: BaseException) -> bool | None:
    """Whether waiting helps. None if the error does not tell."""
    status = _status(error)
    if status is not None and status >= 400:
        return status in _PASSING_STATUSES or (status >= 500 and status != 501)
    if is_denied(error) or isinstance(error, _WRONG_KIND) or getattr(error, "errno", None) in _LASTING:
        return False
    if (
        isinstance(error, (TransferError, asyncio.TimeoutError, socket.timeout, socket.gaierror))
        or getattr(error, "errno", None) in _PASSING
        or any(_PASSING_CLASSES.search(kind.__name__) for kind in type(error).__mro__)
    ):
        return True
    return False if isinstance(error, (ValueError, TypeError, NotImplementedError, ImportError)) else None


def advice(error: BaseException) -> str:
    if is_denied(error):
        return "Access is denied: give this task's account the right to read, write and delete there."
    if getattr(error, "errno", None) in _FULL:
        return "The disk is full: free some space, or keep fewer checkpoints."
    if isinstance(error, TypeError):
        return "Check the storage options against the installed back end."
    if will_pass(error):
        return "Check the store and the network, or raise RESILIENT_TF_GIVE_UP_AFTER_SECS."
    return (
        "Check that the bucket or disk exists and can be written, or set RESILIENT_TF_ROOT to one that can."
    )
