"""A checkpoint directory as the script typed it, and the stores that stand behind it."""

from __future__ import annotations

import os
import threading

from ...options import Options
from ...policy import RetryPolicy
from ...storage.base import Store
from ...storage.local import LocalStore
from ...storage.patient import PatientStore
from ...storage.resolver import PathLike, as_local_path, is_url, normalise, origin, resolve, scheme_of
from ...storage.stores import DEADLINE_SECS, UnknownSchemeError, open_store
from .catalog import Catalog
from .mirror import Mirror, mirror_of
from .names import DEFAULT_STATE_FILE, check_plain
from .scratch import scratch_in
from .working_copy import WorkingCopy

# Enough for a store that is merely busy, when the policy's own patience is shorter.
_SHORTEST_DEADLINE_SECS = 3.0


def store_for(url: str, options: Options) -> Store:
    """`open_store`, falling back on TensorFlow's own file systems."""
    deadline_secs = min(DEADLINE_SECS, max(options.retry.give_up_after_secs, _SHORTEST_DEADLINE_SECS))
    try:
        return open_store(url, options.storage_options, deadline_secs)
    except UnknownSchemeError:
        from .gfile_store import GfileStore, tensorflow_knows  # Only now, since it imports TensorFlow.

        # TensorFlow's gs:// would ignore the storage options and every deadline, so that needs gcsfs.
        if scheme_of(url) in ("gs", "gcs", "s3") or not tensorflow_knows(url):
            raise
    return GfileStore(url, {}, deadline_secs)


class Place:
    """Validates and resolves. It writes nothing."""

    def __init__(self, path: PathLike, options: Options, latest_filename: str | None = None) -> None:
        self.options = options
        self.state_file = check_plain(latest_filename or DEFAULT_STATE_FILE, "latest_filename")
        self.typed = normalise(path)
        self.record = store_for(resolve(path, options.root), options)
        self.url = self.record.url
        self.scratch = scratch_in(options.spool_dir)
        own_path = absolute(self.typed)
        self.is_private = is_url(own_path)
        """Whether the working copy is one that we chose, since the script gave a URL."""
        self.local_path = self.scratch.path("work", self.url) if self.is_private else own_path
        self.has_copy = self.local_path != self.url
        self.origin = origin(self.typed) if self.has_copy and not self.is_private else None

    def store(
        self, cancelled: threading.Event | None = None, policy: RetryPolicy | None = None
    ) -> PatientStore:
        return PatientStore(self.record, policy or self.options.retry, cancelled)

    def local_store(self) -> PatientStore:
        return PatientStore(LocalStore(self.local_path), RetryPolicy(give_up_after_secs=2.0))

    def working_copy(self) -> WorkingCopy:
        if self.is_private:
            self.scratch.prepare()
        return WorkingCopy(self.local_store(), self.state_file, self.url, self.is_private)

    def mirror(self) -> Mirror:
        if self.is_private:
            self.scratch.prepare()
        return mirror_of(self.local_path, self.record, self.scratch)

    def catalog_for_reader(self, cancelled: threading.Event | None = None) -> Catalog:
        """The record if it holds checkpoints, else the path as typed, which may hold pretrained weights."""
        catalog = Catalog(self.store(cancelled), self.state_file)
        if catalog.candidates or self.origin is None:
            return catalog
        local = Catalog(self.local_store(), self.state_file)
        return local if local.candidates else catalog


def absolute(place: str) -> str:
    """A URL as it is, and a local place as an absolute path."""
    path = as_local_path(place)
    return place if path is None else os.path.abspath(path)
