"""Opens the store behind a path or a URL."""

from __future__ import annotations

import importlib
import os
from typing import Any, Mapping

from ..installation import install_command
from .base import Entry, Store
from .local import LocalStore
from .redaction import redact, remember_secrets
from .resolver import PathLike, as_local_path, normalise, scheme_of

__all__ = ["DEADLINE_SECS", "Entry", "Store", "UnknownSchemeError", "open_store", "redact"]

DEADLINE_SECS = 20.0

_BUCKET_PACKAGES = {"gs": "gcsfs", "gcs": "gcsfs", "s3": "s3fs", "s3a": "s3fs"}


class UnknownSchemeError(ValueError):
    """No installed fsspec back end serves the URL."""


def open_store(
    url: PathLike, storage_options: Mapping[str, Any] | None = None, deadline_secs: float = DEADLINE_SECS
) -> Store:
    """Checks the URL and makes no request. A remote call that is silent for `deadline_secs` is ended."""
    place = normalise(url)
    path = as_local_path(place)
    if path is not None:
        return LocalStore(os.path.abspath(path))

    # fsspec reads its configuration on import, and plain directories do without it.
    import fsspec

    from .buckets import GcsStore, S3Store
    from .remote import FsspecStore, HdfsStore

    scheme = scheme_of(place)
    for options in (storage_options, fsspec.config.conf):
        remember_secrets(options or {})
    try:
        back_end = fsspec.get_filesystem_class(scheme)
        if back_end.__module__.endswith(".arrow"):
            importlib.import_module(
                "pyarrow"
            )  # Recent releases of fsspec would miss it only at the first call.
    except (ImportError, ValueError) as error:
        raise UnknownSchemeError(f"Cannot open {redact(place)}. {_how_to_install(scheme, error)}") from error
    kind: type[FsspecStore] = HdfsStore if scheme in ("hdfs", "arrow_hdfs") else FsspecStore
    if scheme in _BUCKET_PACKAGES and back_end.async_impl:
        kind = GcsStore if _BUCKET_PACKAGES[scheme] == "gcsfs" else S3Store
    return kind(place, storage_options or {}, deadline_secs)


def _how_to_install(scheme: str, error: Exception) -> str:
    if scheme in _BUCKET_PACKAGES:
        package = _BUCKET_PACKAGES[scheme]
        return (
            f"{scheme}:// needs the package {package}. "
            f"To add it and leave TensorFlow as it is, run: {install_command(package)}"
        )
    if isinstance(error, ImportError):
        return f"The fsspec back end for {scheme}:// is not installed: {error}"
    return (
        f"The scheme {scheme}:// is unknown. Check its spelling, or install the package that gives it an "
        "fsspec back end (gcsfs for gs://, s3fs for s3://, adlfs for az://)."
    )
