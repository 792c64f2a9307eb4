"""Finds checkpoints for evaluators, exports and warm starts, at any URL."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import posixpath
import time
from typing import Callable, Iterator

from ..errors import CheckpointCorruptError, CheckpointDirUnreachableError
from ..log import Reminder, logger
from ..options import Options, options_from
from ..policy import check_duration
from ..storage.redaction import redact
from ..storage.resolver import PathLike, is_url, normalise, resolve
from .directory import newest_of_writer
from .errands import wait_for_pending_commits
from .stored.catalog import Catalog
from .stored.fetch import Checkpoint, examine_once, good_checkpoints, literal
from .stored.names import without_spare
from .stored.notes import OWNER
from .stored.place import Place
from .stored.scratch import scratch_in
from .stored.working_copy import files_at

__all__ = ["checkpoints_iterator", "latest_checkpoint", "literal_prefix", "local_prefix"]

_POLL_SECS = 1.0
# Scripts may save once more just after their session has ended.
_GRACE_SECS = 2.0
_SPARE_WAIT_SECS = 2.0
_PENDING_SECS = 30.0
_PLACES_KEPT = 32

_places: dict[object, Place] = {}
_offered: dict[str, str] = {}


def latest_checkpoint(
    checkpoint_dir: PathLike, latest_filename: str | None = None, *, resilience: Options | None = None
) -> str | None:
    """`tf.train.latest_checkpoint` for any URL: the local prefix of the newest checkpoint that verifies.

    It reads the resolved directory if that holds checkpoints, else the path as typed. A download lasts
    until this process has made three newer ones from the same directory, or ends.

    Returns:
        None if there is no checkpoint.

    Raises:
        CheckpointCorruptError: There are checkpoints, and none is good.
        CheckpointDirUnreachableError: The directory cannot be read.
    """
    place = _place("." if checkpoint_dir == "" else checkpoint_dir, options_from(resilience), latest_filename)
    if os.path.isfile(place.local_path):
        return None
    wait_for_pending_commits(_PENDING_SECS)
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
    place = _place(checkpoint_dir, options_from(resilience))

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


def local_prefix(prefix: PathLike, options: Options) -> str | None:
    """A verified local copy of one checkpoint, from where it was typed or else from where that resolves to.

    Returns:
        None if it is in neither place.

    Raises:
        CheckpointCorruptError: It is there, and damaged.
    """
    folder, name = posixpath.split(normalise(prefix, "The checkpoint"))
    if folder.endswith(":"):
        return None
    place = _place(folder or ".", options)
    wait_for_pending_commits(_PENDING_SECS)
    stores = [place.local_store()] if place.origin else []
    fault = None
    for store in [*stores, place.store()]:
        catalog = Catalog(store)
        if catalog.tensor_files(name):
            verdict = examine_once(catalog, name, place.scratch)
            if verdict.fault is None:
                return verdict.prefix
            fault = f"The checkpoint {redact(store.locate(name))} is damaged: {verdict.fault}"
    if fault is not None:
        raise CheckpointCorruptError(f"{fault}\nUse another one, or put back a good copy.")
    return None


def literal_prefix(prefix: str) -> str:
    """A prefix that TensorFlow's readers can open although the path holds `[`, `*` or `?`."""
    return literal(prefix, scratch_in(None))


def _place(path: PathLike, options: Options, latest_filename: str | None = None) -> Place:
    """Remembered, because opening a bucket means signing in."""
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
    # Stock TensorFlow leaves the chief only the `checkpoint` file when the PS has a disk of its own.
    all_elsewhere = catalog.state is not None and catalog.state.stamp is None and not catalog.bundles
    found = good_checkpoints(
        catalog, place.scratch, remember=True, readable_elsewhere=lambda _: all_elsewhere
    )
    checkpoint = next(found, None)
    if checkpoint is not None and place.origin and catalog.store.url == place.url:
        _fill_working_copy(place, catalog, checkpoint)
    return checkpoint


def _names_a_passing_spare(catalog: Catalog) -> bool:
    """A spare in a plain directory is about to go, unless its chief was killed."""
    newest = catalog.state.newest if catalog.state else ""
    if is_url(catalog.store.url) or without_spare(newest) == newest:
        return False
    return bool(catalog.journal().get("writing"))


def _fill_working_copy(place: Place, record: Catalog, checkpoint: Checkpoint) -> None:
    """Lets TensorFlow's own readers find the run at the script's path, before any session exists."""
    if _offered.get(place.local_path) != checkpoint.prefix and not checkpoint.on_ps_only:
        _offered[place.local_path] = checkpoint.prefix
        with contextlib.suppress(CheckpointDirUnreachableError, OSError):
            directory_id = OWNER.read(record.store, place.state_file).get("directory_id")
            place.working_copy().offer(checkpoint.name, files_at(checkpoint.prefix), record, directory_id)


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
        finished_at = (finished_at or time.monotonic()) if catalog.is_finished else None
        if finished_at is not None and time.monotonic() - finished_at >= _GRACE_SECS:
            logger.info("The run in %s has finished.", redact(place.url))
            return None, True
        left = float("inf") if timeout is None else timeout - reminder.waited
        if left <= 0:
            return None, False
        reminder.remind(f"a new checkpoint in {redact(place.url)}")
        time.sleep(min(_POLL_SECS, left))
