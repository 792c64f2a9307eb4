"""Pulls state from the cluster into checkpoint files on this machine."""

from __future__ import annotations

import collections
import functools
import os
import tempfile
import time
from typing import Any, Callable, Iterable

import numpy as np

from ..calls import in_parallel
from ..runtime import graphs
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import Variable
from . import slices
from .bundle import BundleWriter, open_checkpoint
from .layout import Entry, SaveLayout, is_export

# Up to this much is held in memory, so that training need not wait while it is written.
_HELD_BYTES = 64 << 20
_SLOW_BYTES_PER_SEC = 1 << 20
_SLOW_AFTER_SECS = 5.0

before_fetch: list[Callable[[], None]] = []
"""For `testing.inject`, which cannot tell a capture's runs from a script's own reads."""


class SlowLinkError(Exception):
    """A snapshot was dropped, to leave a slow link to the steps."""


def batches(items: Iterable[Any], size_of: Callable[[Any], int]) -> list[list[Any]]:
    """Always the same groups for the same items, because TensorFlow prepares each new set of fetches."""
    groups: list[list[Any]] = []
    room = -1
    for item in items:
        if size_of(item) > room:
            groups.append([])
            room = 2 * slices.SLICE_BYTES
        groups[-1].append(item)
        room -= size_of(item)
    return groups


class Capture:
    """One capture. Fetch while the state stands still, and call `finish` once training has moved on."""

    def __init__(
        self, connection: Connection, slicer: slices.Slicer, step: Variable | None, optional: bool
    ) -> None:
        self.step: int | None = None
        self._step_variable = step
        self.nonfinite: list[str] = []
        """The variables that hold NaN, and the trainable ones that hold an infinity."""
        self.weights_finite = True
        self._connection = connection
        self._slicer = slicer
        self._optional = optional
        self._held: list[Callable[[], None]] = []
        self._fetched_bytes = 0
        self._started = time.monotonic()

    def save(self, layout: SaveLayout, writer: BundleWriter, scratch: str) -> None:
        """Fetches all that a Saver holds."""
        self.fetch(layout.entries, writer)
        for op, entries in layout.native.items():
            try:
                self._run_native(op, entries, writer, scratch)
            except tf.errors.FailedPreconditionError:
                # An iterator that has yet to be initialised has no state to lose.
                if not self._optional or any(entry.variable for entry in entries):
                    raise

    def fetch(self, entries: Iterable[Entry], writer: BundleWriter) -> None:
        """Streams from all tasks at once."""
        for callback in list(before_fetch):
            callback()
        by_task = collections.defaultdict(list)
        for entry in entries:
            by_task[entry.variable.task if entry.variable else graphs.task_of(entry.tensor.device)].append(
                entry
            )
        in_parallel([functools.partial(self._fetch_task, each, writer) for each in by_task.values()])

    def _run_native(self, save_op: Any, entries: list[Entry], writer: BundleWriter, scratch: str) -> None:
        """Has a save op on this machine write its own file, and copies that in."""
        with tempfile.TemporaryDirectory(dir=scratch, prefix=".native-") as directory:
            prefix = os.path.join(directory, "part")
            self._connection.run_on(save_op.graph, save_op, {save_op.inputs[0]: prefix})
            writer.copy_from(prefix)
            with open_checkpoint(prefix) as reader:
                for entry in entries:
                    if entry.variable is not None and entry.nbytes:
                        shape = entry.variable.shape or ()
                        for box in (
                            slices.boxes(shape, lambda: slices.SLICE_BYTES // 8) if shape else [((), ())]
                        ):
                            self._check(entry, reader.read(entry.key, entry.within(box)))

    def finish(self) -> None:
        while self._held:
            self._held.pop()()

    def _fetch_task(self, entries: list[Entry], writer: BundleWriter) -> None:
        small, tables = [], collections.defaultdict(list)
        for entry in entries:
            source = graphs.source_of(entry.tensor)
            if slices.is_big(entry.variable):
                self._fetch_in_slices(entry, writer)
            elif is_export(source):
                # A table's keys and values must come from one export.
                tables[source].append(entry)
            else:
                small.append(entry)
        for batch in [*batches(small, lambda entry: entry.nbytes), *tables.values()]:
            arrays = self._connection.run_on(batch[0].tensor.graph, [entry.tensor for entry in batch])
            self._count(sum(getattr(array, "nbytes", 0) for array in arrays))
            store = functools.partial(self._store, batch, arrays, writer)
            if self._fetched_bytes <= _HELD_BYTES:
                self._held.append(store)
            else:
                store()

    def _fetch_in_slices(self, entry: Entry, writer: BundleWriter) -> None:
        assert entry.variable is not None
        shape = self._slicer.shape_of(self._connection, entry.variable)
        sink = writer.begin(
            entry.key, entry.variable.dtype, shape, full_shape=entry.full_shape, box=entry.box
        )
        for values in self._slicer.read(self._connection, entry.variable, shape):
            self._count(values.nbytes)
            self._check(entry, values)
            sink.write(values)

    def _store(self, entries: list[Entry], arrays: list[Any], writer: BundleWriter) -> None:
        for entry, array in zip(entries, arrays):
            self._check(entry, array)
            writer.add(entry.key, array, dtype=entry.tensor.dtype, full_shape=entry.full_shape, box=entry.box)

    def _check(self, entry: Entry, values: Any) -> None:
        if entry.variable is not None and entry.variable is self._step_variable:
            self.step = int(values)
        if entry.variable is not None and entry.variable.dtype.is_floating and values.size:
            trainable = entry.variable.trainable
            with np.errstate(invalid="ignore"):
                bad = not np.isfinite(values).all() if trainable else np.isnan(values).any()
            if bad and entry.key not in self.nonfinite:
                self.nonfinite.append(entry.key)
                self.weights_finite = self.weights_finite and not trainable

    def _count(self, nbytes: int) -> None:
        self._fetched_bytes += nbytes
        elapsed = time.monotonic() - self._started
        moves_bulk = nbytes >= _SLOW_BYTES_PER_SEC // 2
        rate = self._fetched_bytes / max(elapsed, 1e-6)
        if self._optional and moves_bulk and elapsed > _SLOW_AFTER_SECS and rate < _SLOW_BYTES_PER_SEC:
            raise SlowLinkError(f"{rate / 1024:.0f} KiB/s")
