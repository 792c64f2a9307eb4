"""Where a checkpoint directory really is. Nothing here touches a disk or a network."""

from __future__ import annotations

import os
import posixpath
import re
from typing import Union

from .. import environment
from ..log import logger
from .redaction import redact

PathLike = Union[str, bytes, "os.PathLike[str]"]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*)://(.*)", re.DOTALL)
_BUCKET_SCHEMES = ("gs", "gcs", "s3", "s3a")
_MISTYPED_URL = re.compile(r"\s*(gs|gcs|s3|s3a|hdfs|oss|az|abfs|file)(:|//)|[^/]*://", re.IGNORECASE)

TEMPORARY = "$TMPDIR"
"""Stands for any temporary directory in an origin."""

_warned_of: set[str] = set()


def resolve_checkpoint_dir(path: PathLike, root: PathLike | None = None) -> str:
    """Says where the checkpoints for `path` go.

    With a root, a temporary path (`/tmp/train`) or a relative one (`train`) becomes `ROOT/train`. URLs and
    other absolute paths stay. With no root every path stays, and a temporary one gets one warning.

    Args:
        path: The checkpoint directory as the script gives it.
        root: A URL or an absolute path. The default is `RESILIENT_TF_ROOT`.

    Raises:
        ValueError: A URL is malformed, or the path would leave the root.
    """
    root = environment.read("ROOT", str, "") if root is None else root
    resolved = resolve(path, root)
    if not root and _below_temporary(resolved) is not None and resolved not in _warned_of:
        _warned_of.add(resolved)
        logger.warning(
            "%s is a temporary directory, so its checkpoints go when this machine does. "
            "Set RESILIENT_TF_ROOT to a bucket or a durable directory to keep them.",
            resolved,
        )
    return resolved


def resolve(path: PathLike, root: PathLike | None) -> str:
    """`resolve_checkpoint_dir` with no warning and no default root."""
    place = normalise(path)
    if not root:
        return place
    base = normalise(root, "The checkpoint root")
    if not is_url(base) and not os.path.isabs(base):
        raise ValueError(
            f"The checkpoint root is {redact(base)!r}, which tasks in different directories would read "
            "differently. Give a URL such as gs://bucket/run, or an absolute path."
        )
    if is_url(place) or _below(place, as_local_path(base) or base) is not None:
        return place
    tail = _below_temporary(place) if os.path.isabs(place) else place
    climbs_out = tail is None and _below_temporary(os.fsdecode(path)) is not None
    if climbs_out or (tail or "").split("/")[0] == "..":
        raise ValueError(
            f"The checkpoint directory {os.fsdecode(path)!r} would lie outside the root {redact(base)}. "
            "Give a path without '..', or a full URL."
        )
    return place if tail is None else join(base, "" if tail == "." else tail)


def origin(path: str) -> str:
    """The form in which two local paths that resolve to one URL are compared."""
    tail = _below_temporary(path)
    return path if tail is None else join(TEMPORARY, tail)


def is_url(path: PathLike) -> bool:
    return _URL.match(os.fsdecode(path)) is not None


def scheme_of(url: str) -> str:
    return url.partition("://")[0]


def as_local_path(place: str) -> str | None:
    """The path that a plain path or a `file://` URL stands for. None for any other URL."""
    if not is_url(place):
        return place
    return place[len("file://") :] if scheme_of(place) == "file" else None


def join(place: str, name: str) -> str:
    return posixpath.join(place, name) if name else place


def path_from(folder: str, path: str) -> str:
    """Where `path` leads from `folder`. Either may be a URL."""
    if is_url(path):
        return as_local_path(path) or path
    if is_url(folder) and not os.path.isabs(path):
        scheme, _, rest = folder.partition("://")
        return f"{scheme}://{posixpath.normpath(posixpath.join(rest, path))}"
    joined = os.path.join(folder, path)
    # Out of a symbolic link, ".." leads elsewhere than it seems to.
    return os.path.realpath(joined) if ".." in path.split("/") else os.path.normpath(joined)


def normalise(path: PathLike, what: str = "The checkpoint directory") -> str:
    """One spelling for each place: a lower-case scheme, no doubled or trailing slash."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"{what} is a {type(path).__name__}. Give a path or a URL.")
    text = os.fsdecode(path)

    def malformed(fault: str) -> ValueError:
        return ValueError(f"{what} {redact(text)!r} {fault}. Give a path, or a URL such as gs://bucket/run.")

    if not text.strip():
        raise malformed("is empty")
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise malformed("holds a control character")
    url = _URL.match(text)
    if url is None:
        if _MISTYPED_URL.match(text):
            hint = " (pathlib drops a slash, so pass a string)" if isinstance(path, os.PathLike) else ""
            raise malformed(f"is a malformed URL{hint}")
        return re.sub("^//", "/", posixpath.normpath(text))

    scheme, (host, _, rest) = url.group(1).lower(), url.group(2).partition("/")
    parts = [part for part in rest.split("/") if part not in ("", ".")]
    if scheme in _BUCKET_SCHEMES and not re.fullmatch(r"\w[\w.:-]*", host):
        raise malformed("names no valid bucket")
    if scheme == "file" and host not in ("", "localhost"):
        raise malformed("needs three slashes after 'file:'")
    if not host and not parts:
        raise malformed("names no place")
    if ".." in (host, *parts) or "://" in url.group(2):
        raise malformed("holds '..' or a second scheme")
    return f"{scheme}://" + "/".join(["" if scheme == "file" else host, *parts])


def is_shared_folder(path: str) -> bool:
    """Whether the local folder holds much besides one run."""
    return _below_temporary(path) == "" or path in (os.getcwd(), os.path.expanduser("~"))


def _below_temporary(path: str) -> str | None:
    own = posixpath.normpath(os.environ.get("TMPDIR") or "/tmp")
    folders = {"/tmp", "/var/tmp", "/dev/shm"} | ({own} if os.path.isabs(own) and own != "/" else set())
    tails = [tail for tail in (_below(path, folder) for folder in folders) if tail is not None]
    return min(tails, key=len, default=None)


def _below(path: str, folder: str) -> str | None:
    return path[len(folder) + 1 :] if (path + "/").startswith(folder.rstrip("/") + "/") else None
