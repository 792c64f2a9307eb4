"""Pulls state from the cluster into checkpoint files on this machine."""

from __future__ import annotations

import collections
import functools
import os
import tempfile
import time
from typing import Any, Callable, Collection, Iterable, NamedTuple

import numpy as np

from ..calls import in_parallel
from ..runtime import graphs
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import Variable
from . import slices
from .bundle import BundleWriter, open_checkpoint
from .layout import Entry, SaveLayout
from .meter import Meter
from .packs import Packs
from .tables import TableTransfer, export_behind

# Up to this much is held in memory, so that training need not wait while it is written.
_HELD_BYTES = 64 << 20

before_fetch: list[Callable[[], None]] = []
"""For `testing.inject`, which cannot tell a capture's runs from a script's own reads."""


class Transfers(NamedTuple):
    """What moves state that is too large for one call, or too small for a call of its own."""

    slicer: slices.Slicer
    tables: TableTransfer
    packs: Packs


class Capture:
    """One capture. Fetch while the state stands still, and call `finish` once training has moved on."""

    def __init__(
        self,
        connection: Connection,
        transfers: Transfers,
        step: Variable | None,
        optional: bool = False,
        meter: Meter | None = None,
        left_out: Collection[Variable] = (),
    ) -> None:
        self.step: int | None = None
        self._step_variable = step
        self.nonfinite: list[str] = []
        """The variables that hold NaN, and the trainable ones that hold an infinity."""
        self.weights_finite = True
        self.table_bytes: dict[str, int] = {}
        self._connection, (self._slicer, self._tables, self._packs) = connection, transfers
        self._optional, self._meter, self._left_out = optional, meter or Meter(), left_out
        self._held: list[Callable[[], None]] = []
        self._fetched_bytes = 0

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
            if entry.variable is None:
                by_task[graphs.task_of(entry.tensor.device)].append(entry)
            elif entry.variable not in self._left_out:
                by_task[entry.variable.task].append(entry)
        in_parallel([functools.partial(self._fetch_task, *each, writer) for each in by_task.items()])

    def note_nonfinite(self, name: str, variable: Variable) -> None:
        if name not in self.nonfinite:
            self.nonfinite.append(name)
            self.weights_finite = self.weights_finite and not variable.trainable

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

    def _fetch_task(self, task: str, entries: list[Entry], writer: BundleWriter) -> None:
        small, shared, private = [], [], collections.defaultdict(list)
        for entry in entries:
            export = None if entry.variable else export_behind(entry)
            if slices.is_big(entry.variable):
                self._fetch_in_slices(entry, writer)
            elif export is None:
                small.append(entry)
            elif self._tables.can_read(entry) and not self._connection.in_process:
                shared.append(entry)
            else:
                # A table's keys and values must come from one export.
                private[export].append(entry)
        packs, small = ([], small) if self._connection.in_process else self._packs.divide(small)
        for batch in packs:
            self._fetch_batch(task, batch, writer, is_pack=True)
        for batch in [*slices.batches(small, lambda entry: entry.nbytes), *private.values()]:
            self._fetch_batch(task, batch, writer, is_pack=False)
        if shared:
            self._fetch_tables(task, shared, writer)

    def _fetch_batch(self, task: str, batch: list[Entry], writer: BundleWriter, is_pack: bool) -> None:
        began = time.monotonic()
        arrays = self._packs.read(self._connection, batch) if is_pack else None
        arrays = arrays or self._connection.run_on(batch[0].tensor.graph, [entry.tensor for entry in batch])
        nbytes = sum(getattr(array, "nbytes", 0) for array in arrays)
        self._meter.note(task, nbytes, began)
        store = functools.partial(self._store, batch, arrays, writer)
        self._fetched_bytes += nbytes
        if self._fetched_bytes <= _HELD_BYTES:
            self._held.append(store)
        else:
            store()

    def _fetch_tables(self, task: str, entries: list[Entry], writer: BundleWriter) -> None:
        for entry, shape, pieces in self._tables.read(self._connection, task, entries, self._meter):
            dtype = entry.tensor.dtype
            self.table_bytes[entry.key] = int(np.prod(shape, dtype=np.int64)) * slices.item_bytes(dtype)
            if dtype == tf.string:
                # The file gives the lengths of all strings before the first.
                self._store(
                    [entry], [np.concatenate([each.ravel() for each in pieces]).reshape(shape)], writer
                )
                continue
            sink = writer.begin(entry.key, dtype, shape, full_shape=entry.full_shape, box=entry.box)
            for values in pieces:
                sink.write(values)

    def _fetch_in_slices(self, entry: Entry, writer: BundleWriter) -> None:
        assert entry.variable is not None
        shape = self._slicer.shape_of(self._connection, entry.variable)
        sink = writer.begin(
            entry.key, entry.variable.dtype, shape, full_shape=entry.full_shape, box=entry.box
        )
        for values in self._slicer.read(self._connection, entry.variable, shape, self._meter):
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
            if bad:
                self.note_nonfinite(entry.key, entry.variable)
