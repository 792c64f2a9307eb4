"""Streaming access to TensorFlow's checkpoint files.

TensorFlow's reader loads a whole tensor for each slice and globs its paths, and its writer needs whole
tensors. These work on any box of a tensor, in bounded memory, and take paths literally.
"""

from __future__ import annotations

import os

from .files import BundleError, MissingFileError, UnfamiliarError
from .format import index_path
from .reader import BundleReader
from .stock_reader import open_v1, open_v2
from .tensors import Box, Reader, TensorInfo
from .writer import BundleWriter, TensorSink

__all__ = [
    "Box",
    "BundleError",
    "BundleWriter",
    "MissingFileError",
    "Reader",
    "TensorInfo",
    "TensorSink",
    "open_checkpoint",
]


def open_checkpoint(prefix: str | os.PathLike[str]) -> Reader:
    """Opens a local checkpoint of either format.

    Damage raises `BundleError`, here or when the tensor is read. An `OSError` says nothing about the
    checkpoint: no permission, say.
    """
    prefix = os.fspath(prefix)
    if not os.path.exists(index_path(prefix)):
        return open_v1(prefix) or BundleReader(prefix)
    try:
        return BundleReader(prefix)
    except UnfamiliarError:
        return open_v2(prefix)
