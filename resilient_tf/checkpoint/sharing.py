"""Lets a task that only reads a directory see it as a shared disk, although the root has moved it."""

from __future__ import annotations

import contextlib
import os

from ..errors import CheckpointDirUnreachableError
from ..runtime import preemption
from ..runtime.process import process
from .stored.catalog import Catalog
from .stored.mirror import READER, Mirror
from .stored.notes import OWNER
from .stored.place import Place
from .stored.sync import Fetching
from .stored.working_copy import files_at

_MOST_MIRRORS = 8

_readers_mirrors: dict[Mirror, None] = {}
os.register_at_fork(after_in_child=_readers_mirrors.clear)


def admits(place: Place, record: Catalog) -> bool:
    """Whether the script's path stands for the record, and holds no other run or pretrained weights."""
    if place.origin is None or not record.entries:
        return False
    owner = OWNER.read(record.store, place.state_file)
    is_a_run = bool(owner or record.candidates) and owner.get("origin") in (None, place.origin)
    return is_a_run and place.working_copy().belongs_to(record, owner.get("directory_id"))


def share_other_files(place: Place, record: Catalog) -> None:
    """Goes on until the process ends, since an evaluator writes its results after it has looked."""
    if place.origin is None or place.mirror() in _readers_mirrors or not admits(place, record):
        return
    mirror = place.mirror()
    _readers_mirrors[mirror] = None
    mirror.join(READER, Fetching.EVERYTHING)
    mirror.sync()
    process.at_end(READER, lambda _: stop_sharing_all())
    if process.is_under_run:
        preemption.register(READER, stop_sharing_all, place.options.preemption_grace_secs)
    for oldest in list(_readers_mirrors)[:-_MOST_MIRRORS]:
        _stop_sharing(oldest)


def stop_sharing_all() -> None:
    for mirror in list(_readers_mirrors):
        _stop_sharing(mirror)


def _stop_sharing(mirror: Mirror) -> None:
    _readers_mirrors.pop(mirror, None)
    mirror.leave(READER)
    mirror.last_sync(Fetching.EVERYTHING)


def share_checkpoint(place: Place, record: Catalog, name: str, prefix: str, is_newest: bool) -> str | None:
    """Puts a copy of the local checkpoint at `prefix` where TensorFlow's own readers look, if it may."""
    with contextlib.suppress(CheckpointDirUnreachableError, OSError):
        is_new = not place.working_copy().has_current(name, record)
        directory_id = OWNER.read(record.store, place.state_file).get("directory_id")
        copy = place.working_copy().offer(name, files_at(prefix), record, directory_id, is_newest)
        if copy and is_new and place.mirror() in _readers_mirrors:
            place.mirror().sync()  # A Saver may keep more of the checkpoint in a folder beside it.
        return copy
    return None
