"""Where the large variables of snapshots are kept.

A layer is a checkpoint in TensorFlow's format with some blocks of some variables. Its name begins with a
serial. It never changes, and snapshots share it.
"""

from __future__ import annotations

import abc
from typing import Callable, Collection, ContextManager, Iterator, Mapping, NamedTuple

from ..checkpoint import slices
from ..checkpoint.meter import Meter
from ..checkpoint.stored.names import INDEX, bundle_of
from ..runtime.connection import Connection
from .manifest import Chain, Layer
from .row_ops import RowOps, Scan, Span
from .tracked import Tracked


class DamagedLayersError(Exception):
    def __init__(self, what: str, names: Collection[str]) -> None:
        super().__init__(what)
        self.names = names


class Written(NamedTuple):
    """What a capture has stored of one variable."""

    layers: tuple[Layer, ...] = ()
    checksum: int = 0
    is_finite: bool = True

    def plus(self, layer: Layer, checksum: int, is_finite: bool) -> Written:
        layers = self.layers if layer in self.layers[-1:] else (*self.layers, layer)
        return Written(layers, self.checksum + int(checksum), self.is_finite and bool(is_finite))


Write = Callable[[RowOps, Mapping[Tracked, Span]], Mapping[Tracked, Written]]
"""Stores these spans. One thread for each server calls it."""


class Layers(abc.ABC):
    route: str
    location: str

    @abc.abstractmethod
    def complete(self, connection: Connection) -> set[str]:
        """The names of those of which every copy is there."""

    @abc.abstractmethod
    def writing(self, connection: Connection, serial: int, meter: Meter) -> ContextManager[Write]: ...

    @abc.abstractmethod
    def restore(
        self,
        connection: Connection,
        ops: RowOps,
        chains: Mapping[Tracked, Chain],
        scans: Mapping[Tracked, Scan],
        before_write: Callable[[], None],
    ) -> None:
        """`scans` are those of the variables that have survived. Raises `DamagedLayersError`."""

    @abc.abstractmethod
    def fold(self, connection: Connection, tracked: Tracked, chain: Chain, stem: str) -> tuple[Layer, ...]:
        """Writes a base that holds the whole chain, under names that begin with `stem`."""

    @abc.abstractmethod
    def remove(self, connection: Connection, is_kept: Callable[[str], bool]) -> None: ...

    @abc.abstractmethod
    def clear(self) -> None:
        """Removes them all, and needs no session."""


def cut(spans: Mapping[Tracked, Span], call_bytes: Callable[[], int]) -> Iterator[dict[Tracked, Span]]:
    """Shares the spans out among calls of a bounded size."""
    call: dict[Tracked, Span] = {}
    room = 0
    for tracked, (first, length, is_whole) in spans.items():
        end = first + length
        while first < end:
            room = room if call else min(call_bytes(), slices.SLICE_BYTES)
            count = min(end - first, max(1, room // tracked.block_bytes))
            call[tracked] = Span(first, count, is_whole)
            first, room = first + count, room - count * tracked.block_bytes
            if room < tracked.block_bytes:
                yield call
                call = {}
    if call:
        yield call


def spans_of(tracked: Tracked, length: int, is_whole: bool) -> list[Span]:
    return [call[tracked] for call in cut({tracked: Span(0, length, is_whole)}, lambda: slices.SLICE_BYTES)]


def keys_of(tracked: Tracked) -> tuple[str, str]:
    """Those of its block numbers and its values, in a layer."""
    return f"{tracked.name}/blocks", f"{tracked.name}/values"


def whole_bundles(filenames: set[str]) -> set[str]:
    with_data = {bundle_of(each) for each in filenames if not each.endswith(INDEX)}
    return {name for name in with_data if name and name + INDEX in filenames}
