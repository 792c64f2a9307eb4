"""Finds checkpoints for evaluators, exports and warm starts, at any URL."""

from __future__ import annotations

import dataclasses
import os
import posixpath
import time
from typing import Callable, Iterator

from ..errors import CheckpointCorruptError
from ..log import Reminder, logger
from ..options import Options, options_from
from ..policy import check_duration
from ..storage.redaction import redact
from ..storage.resolver import PathLike, is_url, normalise, resolve
from . import run_names, sharing
from .directory import newest_of_writer
from .manager import wait_for_commits_to
from .stored.catalog import Catalog
from .stored.fetch import Checkpoint, examine_once, good_checkpoints, literal
from .stored.names import is_elsewhere, step_of, without_spare
from .stored.place import Place
from .stored.scratch import scratch_in

__all__ = [
    "checkpoints_iterator",
    "latest_checkpoint",
    "listed_in_record",
    "literal_prefix",
    "local_prefix",
    "place_of",
]

_POLL_SECS = 1.0
# Scripts may save once more just after their session has ended.
_GRACE_SECS = 2.0
_SPARE_WAIT_SECS = 2.0
_PENDING_SECS = 30.0
_PLACES_KEPT = 32

_places: dict[object, Place] = {}


def latest_checkpoint(
    checkpoint_dir: PathLike, latest_filename: str | None = None, *, resilience: Options | None = None
) -> str | None:
    """`tf.train.latest_checkpoint` for any URL: the local prefix of the newest checkpoint that verifies.

    It reads the resolved directory if that holds checkpoints, else the path as typed. A download lasts
    until this process has made three newer ones from the same directory, or ends.

    Returns:
        None if there is no checkpoint, or if `RESILIENT_TF_RUN` names another run than the directory holds.

    Raises:
        CheckpointCorruptError: There are checkpoints, and none is good.
        CheckpointDirUnreachableError: The directory cannot be read.
    """
    if latest_filename and os.path.dirname(latest_filename):
        checkpoint_dir, latest_filename = os.path.split(
            os.path.join(os.fsdecode(checkpoint_dir), latest_filename)
        )
    place = place_of(checkpoint_dir, options_from(resilience), latest_filename)
    if os.path.isfile(place.local_path):
        return None
    wait_for_commits_to(place.url, _PENDING_SECS)
    prefix = newest_of_writer(place)
    if prefix is None:
        checkpoint = _newest(place, place.catalog_for_reader())
        if checkpoint is None:
            return None
        prefix = checkpoint.prefix
    return _as_stock_spells_it(prefix, checkpoint_dir, place)


def checkpoints_iterator(
    checkpoint_dir: PathLike,
    min_interval_secs: float = 0,
    timeout: float | None = None,
    timeout_fn: Callable[[], bool] | None = None,
    *,
    resilience: Options | None = None,
) -> Iterator[str]:
    """`tf.train.checkpoints_iterator` for any URL. It also ends after the last checkpoint of a finished run.

    Args:
        checkpoint_dir: As for `latest_checkpoint`.
        min_interval_secs: The least time between two checkpoints.
        timeout: How long to wait for a new checkpoint. None waits for ever.
        timeout_fn: Called at each time-out. The iterator ends if it returns true.
        resilience: The root, the storage options and the retry policy.
    """
    check_duration("min_interval_secs", min_interval_secs)
    if timeout is not None:
        check_duration("timeout", timeout)
    place = place_of(checkpoint_dir, options_from(resilience))

    def poll() -> Iterator[str]:
        last = None
        while True:
            checkpoint, finished = _wait_for_another(place, last, timeout)
            if checkpoint is None:
                if finished or timeout_fn is None or timeout_fn():
                    return
                continue
            last, due = without_spare(checkpoint.name), time.monotonic() + min_interval_secs
            yield _as_stock_spells_it(checkpoint.prefix, checkpoint_dir, place)
            time.sleep(max(0.0, due - time.monotonic()))

    return poll()


def has_finished(checkpoint_dir: PathLike, options: Options) -> bool:
    place = place_of(checkpoint_dir, options)

    def is_marked() -> bool:
        catalog = place.catalog_for_reader()
        return catalog.is_finished and not _is_withheld(place, catalog)

    if not is_marked():
        return False
    time.sleep(_GRACE_SECS)
    return is_marked()


def local_prefix(prefix: PathLike, options: Options) -> str | None:
    """A local copy of one checkpoint, from where it was typed or else from where that resolves to.

    Its tensors are not verified, since the caller may need only some.

    Returns:
        None if it is in neither place.

    Raises:
        CheckpointCorruptError: It is there, and does not open.
    """
    folder, name = posixpath.split(normalise(prefix, "The checkpoint"))
    if folder.endswith(":") or os.fsdecode(prefix).endswith("/"):
        return None
    place = place_of(folder, options)
    wait_for_commits_to(place.url, _PENDING_SECS)
    faults = []
    for catalog in _catalogs_that_may_hold(place, name):
        if catalog.tensor_files(name):
            verdict = examine_once(catalog, name, place.scratch, verifies=False)
            if verdict.fault is None:
                is_copied = place.origin and catalog.store.url == place.url
                copy = is_copied and sharing.share_checkpoint(place, catalog, name, verdict.prefix, False)
                return copy or verdict.prefix
            faults.append(f"The checkpoint {redact(catalog.store.locate(name))} is damaged: {verdict.fault}")
    if faults:
        raise CheckpointCorruptError(f"{faults[-1]}\nUse another one, or put back a good copy.")
    return None


def _catalogs_that_may_hold(place: Place, name: str) -> Iterator[Catalog]:
    """The record is not asked about the user's own files, but it may have replaced a copy."""
    if place.origin and not place.working_copy().is_copy(name):
        yield place.working_copy().catalog()
    record = Catalog(place.store())
    if place.origin and place.working_copy().has_current(name, record):
        yield place.working_copy().catalog()
    yield record


def listed_in_record(place: Place) -> list[str] | None:
    """Brings the working copy up to date, and returns the names that the record lists.

    Returns:
        No names if the local `checkpoint` file is all there is to go by, and None if it is to read as absent.
    """
    wait_for_commits_to(place.url, _PENDING_SECS)
    if place.origin is None and place.options.run is None:
        return []
    catalog = Catalog(place.store(), place.state_file)
    if _is_withheld(place, catalog):
        return None
    if not (catalog.state and sharing.admits(place, catalog) and _newest(place, catalog)):
        return []
    return list(catalog.state.listed)


def literal_prefix(prefix: str) -> str:
    """A prefix that TensorFlow's readers can open although the path holds `[`, `*` or `?`."""
    return literal(prefix, scratch_in(None))


def place_of(path: PathLike, options: Options, latest_filename: str | None = None) -> Place:
    """Remembered, because opening a bucket means signing in."""
    path = "." if path == "" else path
    typed = normalise(path)
    resolve("/", options.root)  # A bad root is an error, but a path outside a good one can still be read.
    try:
        resolve(path, options.root)
    except ValueError:
        options = dataclasses.replace(options, root=None)
    storage = repr(options.storage_options)
    key = (os.getpid(), typed, os.path.abspath(typed), latest_filename, repr(options), storage)
    place = _places.get(key)
    if place is None:
        if len(_places) >= _PLACES_KEPT:
            _places.clear()
        place = _places[key] = Place(path, options, latest_filename)
    return place


def _as_stock_spells_it(prefix: str, typed: PathLike, place: Place) -> str:
    """Scripts compare the result with paths that they have built from their own directory."""
    folder, name = os.path.split(prefix)
    if folder == place.local_path and not is_url(typed):
        prefix = os.path.join(os.fsdecode(typed), name)
    return literal(prefix, place.scratch)


def _newest(place: Place, catalog: Catalog) -> Checkpoint | None:
    deadline = time.monotonic() + _SPARE_WAIT_SECS
    while _names_a_passing_spare(catalog) and time.monotonic() < deadline:
        time.sleep(0.02)
        catalog = catalog.again()
    if _is_withheld(place, catalog):
        return None
    is_record = place.origin is not None and catalog.store.url == place.url
    if is_record:
        sharing.share_other_files(place, catalog)
    try:
        checkpoint = next(good_checkpoints(catalog, place.scratch, remember=True), None)
    except CheckpointCorruptError:
        if not any(holder.tensor_files(name) for holder, name in map(catalog.holder, catalog.candidates)):
            return None  # As in stock: they were deleted, or are on the servers' own disks.
        checkpoint = _readable_in_part(place, catalog) if catalog.stamp is None else None
        if checkpoint is None:
            raise
    if checkpoint is not None and is_record and not is_elsewhere(checkpoint.name):
        copy = sharing.share_checkpoint(place, catalog, checkpoint.name, checkpoint.prefix, is_newest=True)
        return dataclasses.replace(checkpoint, prefix=copy or checkpoint.prefix)
    return checkpoint


def _is_withheld(place: Place, catalog: Catalog) -> bool:
    return run_names.withholds(redact(place.url), catalog.stamp, place.options.run)


def _readable_in_part(place: Place, catalog: Catalog) -> Checkpoint | None:
    """People publish weights without the shard that holds the optimizer's slots."""
    name = catalog.candidates[0]
    if not examine_once(catalog, name, place.scratch).is_missing:
        return None
    verdict = examine_once(catalog, name, place.scratch, verifies=False)
    return None if verdict.fault else Checkpoint(name, step_of(name), verdict.prefix)


def _names_a_passing_spare(catalog: Catalog) -> bool:
    """A spare in a plain directory is about to go, unless its chief was killed."""
    newest = catalog.state.newest if catalog.state else ""
    if is_url(catalog.store.url) or without_spare(newest) == newest:
        return False
    return bool(catalog.journal.writing)


def _wait_for_another(
    place: Place, last: str | None, timeout: float | None
) -> tuple[Checkpoint | None, bool]:
    """A checkpoint other than `last` if one comes in time, and whether the run has finished."""
    reminder = Reminder(first_secs=600.0)
    finished_at = None
    while True:
        catalog = place.catalog_for_reader()
        checkpoint = _newest(place, catalog)
        if checkpoint is not None and without_spare(checkpoint.name) != last:
            return checkpoint, False
        is_finished = catalog.is_finished and not _is_withheld(place, catalog)
        finished_at = (finished_at or time.monotonic()) if is_finished else None
        if finished_at is not None and time.monotonic() - finished_at >= _GRACE_SECS:
            logger.info("The run in %s has finished.", redact(place.url))
            return None, True
        left = float("inf") if timeout is None else timeout - reminder.waited
        if left <= 0:
            return None, False
        reminder.remind(f"a new checkpoint in {redact(place.url)}")
        time.sleep(min(_POLL_SECS, left))
