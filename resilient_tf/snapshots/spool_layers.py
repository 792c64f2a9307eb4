"""Layers on the chief's disk: one for each variable's base, and one for each capture's changes."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import time
from typing import Any, Callable, Iterator, Mapping

import numpy as np

from ..calls import in_parallel
from ..checkpoint import slices
from ..checkpoint.bundle import BundleError, BundleWriter, TensorSink
from ..checkpoint.bundle.reader import BundleReader
from ..checkpoint.meter import Meter
from ..runtime.compat import tf
from ..runtime.connection import Connection
from .layers import DamagedLayersError, Layers, Write, Written, cut, keys_of, spans_of, whole_bundles
from .manifest import SPOOL, Chain, Layer
from .row_ops import RowOps, Scan, Span, wrapped
from .tracked import Tracked

_OPEN_LAYERS = 64


class _ChainReader:
    """One variable as of one snapshot: its base, under its increments."""

    def __init__(self, open_layer: Callable[[str], BundleReader], tracked: Tracked, chain: Chain) -> None:
        self._open_layer, self._tracked, self._chain = open_layer, tracked, chain
        blocks_key, self._key = keys_of(tracked)
        self._increments: list[tuple[Layer, np.ndarray]] = []
        """Each with its block numbers, which rise."""
        for layer in chain.increments:
            with self._reading(layer) as reader:
                self._increments.append((layer, reader.read(blocks_key)))

    def span(self, first: int, length: int) -> np.ndarray:
        values = self._range(self._chain.base[0], first, first + length)
        for layer, blocks in self._increments:
            start, end = np.searchsorted(blocks, np.array([first, first + length], blocks.dtype))
            if start < end:
                values[blocks[start:end] - first] = self._range(layer, start, end)
        return values

    def blocks(self, wanted: np.ndarray) -> np.ndarray:
        tracked, left = self._tracked, np.arange(len(wanted))
        values = np.empty([len(wanted), tracked.block_values], tracked.variable.dtype.as_numpy_dtype)
        for layer, blocks in reversed(self._increments):
            places = np.minimum(np.searchsorted(blocks, wanted[left]), len(blocks) - 1)
            is_there = blocks[places] == wanted[left]
            self._pick(layer, places[is_there], values, left[is_there])
            left = left[~is_there]
        self._pick(self._chain.base[0], wanted[left], values, left)
        return values

    def verify(self) -> None:
        for layer in self._chain.layers:
            with self._reading(layer) as reader:
                reader.verify(keys=keys_of(self._tracked))

    def _range(self, layer: Layer, start: int, end: int) -> np.ndarray:
        with self._reading(layer) as reader:
            return reader.read(self._key, ((start, 0), (end - start, self._tracked.block_values)))

    def _pick(self, layer: Layer, places: np.ndarray, target: np.ndarray, positions: np.ndarray) -> None:
        size = self._tracked.block_bytes
        with self._reading(layer) as reader:
            reader.require([self._key])
            ((_, piece),) = reader.pieces[self._key]
            offsets = (places.astype(np.int64) * size + piece.offset).tolist()
            with piece.file as descriptor:
                data = b"".join([os.pread(descriptor, size, offset) for offset in offsets])
            target[positions] = np.frombuffer(data, target.dtype).reshape(len(places), target.shape[1])

    @contextlib.contextmanager
    def _reading(self, layer: Layer) -> Iterator[BundleReader]:
        try:
            yield self._open_layer(layer.name)
        except (BundleError, KeyError, ValueError, OSError) as error:
            raise DamagedLayersError(str(error), [layer.name]) from error


class SpoolLayers(Layers):
    route = SPOOL

    def __init__(self, folder: str) -> None:
        self.location = folder
        # Many variables share one layer, whose index is long. A reader closes with its last user.
        self._open = functools.lru_cache(_OPEN_LAYERS)(lambda name: BundleReader(os.path.join(folder, name)))

    def complete(self, connection: Connection) -> set[str]:
        return whole_bundles(self._files())

    @contextlib.contextmanager
    def writing(self, connection: Connection, serial: int, meter: Meter) -> Iterator[Write]:
        os.makedirs(self.location, exist_ok=True)
        changes = f"{serial}-changes"
        with BundleWriter(os.path.join(self.location, changes)) as writer:
            yield functools.partial(self._write, connection, serial, changes, writer, meter)
            writer.finish()

    def restore(
        self,
        connection: Connection,
        ops: RowOps,
        chains: Mapping[Tracked, Chain],
        scans: Mapping[Tracked, Scan],
        before_write: Callable[[], None],
    ) -> None:
        for tracked, chain in chains.items():
            reader, scan = _ChainReader(self._open, tracked, chain), scans.get(tracked)
            before_write()
            if scan is not None and tracked.takes_rows and 2 * scan.changed < tracked.blocks:
                is_right = self._undo(connection, ops, tracked, reader, scan) == chain.checksum
            else:
                self._stage(connection, ops, tracked, reader)
                before_write()
                is_right = ops.finish_staging(connection, tracked, chain.checksum)
            if not is_right:
                reader.verify()
                raise DamagedLayersError(f"{tracked.name} fails its checksum", [chain.layers[-1].name])

    def fold(self, connection: Connection, tracked: Tracked, chain: Chain, stem: str) -> tuple[Layer, ...]:
        with BundleWriter(os.path.join(self.location, stem)) as writer:
            sink = _begin(writer, tracked, tracked.blocks)
            for values in self._read(tracked, chain):
                sink.write(values)
            writer.finish()
        return (Layer(stem, 0, tracked.blocks),)

    def copy(self, tracked: Tracked, chain: Chain, sink: TensorSink) -> None:
        """The variable's own values, as a checkpoint holds them."""
        left = tracked.shape[0] * tracked.row_values
        for values in self._read(tracked, chain):
            sink.write(values.reshape(-1)[:left])
            left -= values.size

    def remove(self, connection: Connection, is_kept: Callable[[str], bool]) -> None:
        self._open.cache_clear()
        for filename in self._files():
            if not is_kept(filename.partition(".")[0]):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(self.location, filename))

    def clear(self) -> None:
        self._open.cache_clear()
        shutil.rmtree(self.location, ignore_errors=True)

    def _files(self) -> set[str]:
        with contextlib.suppress(FileNotFoundError):
            return set(os.listdir(self.location))
        return set()

    def _read(self, tracked: Tracked, chain: Chain) -> Iterator[np.ndarray]:
        reader = _ChainReader(self._open, tracked, chain)
        reader.verify()
        for first, length, _ in spans_of(tracked, tracked.blocks, is_whole=True):
            yield reader.span(first, length)

    def _write(
        self,
        connection: Connection,
        serial: int,
        changes: str,
        writer: BundleWriter,
        meter: Meter,
        ops: RowOps,
        spans: Mapping[Tracked, Span],
    ) -> dict[Tracked, Written]:
        def transfer(sinks: Mapping[Tracked, list[TensorSink]], name: str) -> None:
            for call in cut({each: spans[each] for each in sinks}, lambda: meter.call_bytes(ops.task)):
                began = time.monotonic()
                found = dict(zip(ops.members, connection.run_side(ops.graph, ops.taken, ops.feeds_for(call))))
                meter.note(ops.task, sum(each.values.nbytes for each in found.values()), began)
                for each in call:
                    blocks, values, *facts = found[each]
                    for sink, array in zip(sinks[each], (values, blocks)):
                        sink.write(array)
                    written[each] = written[each].plus(Layer(name, 0, each.blocks), *facts)

        written, sinks = dict.fromkeys(spans, Written()), {}
        for each, (_, length, is_whole) in spans.items():
            if not is_whole:
                sinks[each] = [
                    _begin(writer, each, length),
                    writer.begin(keys_of(each)[0], tf.int32, [length]),
                ]
        transfer(sinks, changes)
        for each in spans.keys() - sinks.keys():
            name = f"{serial}-{each.number}"
            with BundleWriter(os.path.join(self.location, name)) as base:
                transfer({each: [_begin(base, each, each.blocks)]}, name)
                base.finish()
        return written

    def _undo(
        self, connection: Connection, ops: RowOps, tracked: Tracked, reader: _ChainReader, scan: Scan
    ) -> int:
        total = scan.unchanged_sum
        for span in spans_of(tracked, scan.changed, is_whole=False):
            values = reader.blocks(ops.changed_blocks(connection, tracked, span))
            total += ops.undo(connection, tracked, span, values)
        return wrapped(total)

    def _stage(self, connection: Connection, ops: RowOps, tracked: Tracked, reader: _ChainReader) -> None:
        def stage_each(spans: list[Span]) -> None:
            for first, length, _ in spans:
                ops.stage(connection, tracked, first, reader.span(first, length))

        ops.begin_staging(connection, tracked)
        spans, writers = spans_of(tracked, tracked.blocks, is_whole=True), slices.WRITERS
        in_parallel([functools.partial(stage_each, spans[each::writers]) for each in range(writers)])


def _begin(writer: BundleWriter, tracked: Tracked, blocks: int) -> Any:
    return writer.begin(keys_of(tracked)[1], tracked.variable.dtype, [blocks, tracked.block_values])
