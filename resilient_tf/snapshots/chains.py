"""Keeps each large variable as a base and a chain of increments: what to take, put back, fold and remove."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import threading
from concurrent import futures
from typing import Any, Callable, Iterator, Mapping

from ..calls import Call, ConnectionLost, in_parallel
from ..checkpoint.meter import Meter
from ..log import Warnings, logger, one_line
from ..runtime.compat import tf
from ..runtime.connection import Connection
from . import row_ops
from .layers import DamagedLayersError, Layers, Write, Written
from .manifest import Chain, Layer, names_in, serial_of
from .row_ops import RowOps, Scan, Span, UnfitError, wrapped
from .tracked import Tracked

MOST_INCREMENTS = 32
# A variable that changed for the most part goes whole, with no scan, this many times.
_UNSCANNED_CAPTURES = 7


class Chains:
    """One capture or restore at a time. A fold goes on beside them."""

    def __init__(self, tracked: list[Tracked], layers: Layers) -> None:
        self.tracked, self.layers = {each.name: each for each in tracked}, layers
        self.damaged: set[str] = set()
        """The layers that nothing may be restored from or built on."""
        self._by_task: dict[str, list[RowOps]] = collections.defaultdict(list)
        for ops in row_ops.group(tracked):
            self._by_task[ops.task].append(ops)
        self._unscanned: dict[Tracked, int] = {}
        self._folded: dict[str, tuple[Chain, tuple[Layer, ...]]] = {}
        """For a variable, a chain and the base that can take its place."""
        self._folding: futures.Future[None] | None = None
        self._fold_serial, self._has_taken_up_fold = 0, False
        self._closed, self._warnings = threading.Event(), Warnings()

    def capture(
        self, connection: Connection, parents: Mapping[str, Chain], serial: int, meter: Meter
    ) -> dict[str, Chain]:
        """Stores what differs from `parents`."""
        is_folded = self._folding is not None and self._folding.done()
        parents = self._usable(connection, parents)
        with self.layers.writing(connection, serial, meter) as write:
            found = self._on_each_server(lambda ops: self._capture(connection, ops, parents, write))
        self._has_taken_up_fold = is_folded
        return {name: chain for chains in found for name, chain in chains.items()}

    def restore(
        self, connection: Connection, chains: Mapping[str, Chain], before_write: Callable[[], None]
    ) -> None:
        """A server that has survived gets only what has changed there. Raises `DamagedLayersError`."""

        def restore(ops: RowOps) -> None:
            wanted = {each: chains[each.name] for each in ops.members if each.name in chains}
            scans: dict[Tracked, Scan] = {}
            if ops.is_live(connection):
                with contextlib.suppress(UnfitError):
                    scans = ops.scan(connection, {each: chain.checksum for each, chain in wanted.items()})
            differing = {
                each: chain for each, chain in wanted.items() if each not in scans or scans[each].changed
            }
            self.layers.restore(connection, ops, differing, scans, before_write)

        with self.noting_damage():
            self._on_each_server(restore)

    def is_sound(self, chains: Mapping[str, Chain]) -> bool:
        """As far as is known."""
        return self.damaged.isdisjoint(names_in(chains.values()))

    @contextlib.contextmanager
    def noting_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedLayersError as error:
            self.damaged.update(error.names)
            raise

    def fold_serial(self) -> int:
        """That of the layers which a fold is making, or 0 once a capture has taken them up."""
        if self._has_taken_up_fold:
            self._folding, self._fold_serial, self._has_taken_up_fold = None, 0, False
        return self._fold_serial

    def is_fold_due(self, chains: Mapping[str, Chain]) -> bool:
        grown = {self.tracked[name]: chain for name, chain in chains.items() if chain.increments}
        captures = {serial_of(layer.name) for chain in grown.values() for layer in chain.increments}
        added = sum(chain.added * each.block_bytes for each, chain in grown.items())
        is_long = len(captures) >= MOST_INCREMENTS or 2 * added > sum(each.variable.nbytes for each in grown)
        return is_long and self._folding is None

    def fold(
        self, connection: Connection, chains: Mapping[str, Chain], serial: int, done: Callable[[], None]
    ) -> None:
        """Makes new bases in the background. The next capture builds on those that are ready."""

        def fold_each(ops: RowOps) -> None:
            for each in ops.members:
                chain = chains[each.name]
                if chain.increments and not self._closed.is_set():
                    base = self.layers.fold(connection, each, chain, f"{serial}-{each.number}")
                    self._folded[each.name] = chain, base

        def fold_all() -> None:
            try:
                with self.noting_damage():
                    self._on_each_server(fold_each)
            except DamagedLayersError as error:
                logger.warning("A snapshot is damaged (%s), so the next one takes that part whole.", error)
            except OSError as error:
                self._warnings.once("fold", f"Snapshots cannot be folded together ({one_line(error)}).")
                # Otherwise the chains would grow without end.
                self._unscanned.update({self.tracked[name]: 1 for name in chains if chains[name].increments})
            except (ConnectionLost, tf.errors.OpError) as error:
                logger.debug("A fault has interrupted a fold (%s).", one_line(error))
            finally:
                done()

        self._folded, self._fold_serial = {}, serial
        self._folding = Call(fold_all).start()

    def on_new_bases(self, chains: Mapping[str, Chain]) -> dict[str, Chain]:
        """The same values, from what the last fold has made."""
        return {name: self._on_new_base(name, chain) for name, chain in chains.items()}

    def close(self) -> None:
        self._closed.set()
        futures.wait([self._folding] if self._folding else [])

    def _on_each_server(self, work: Callable[[RowOps], Any]) -> list[Any]:
        def in_turn(groups: list[RowOps]) -> list[Any]:
            return [work(ops) for ops in groups]

        results = in_parallel([functools.partial(in_turn, groups) for groups in self._by_task.values()])
        return [result for each in results for result in each]

    def _usable(self, connection: Connection, parents: Mapping[str, Chain]) -> dict[str, Chain]:
        rebased = self.on_new_bases(parents)
        sound = (self.layers.complete(connection) if parents else set()) - self.damaged
        # A NaN may have been overwritten, which only a look at all of the values shows.
        return {name: chain for name, chain in rebased.items() if chain.finite and names_in([chain]) <= sound}

    def _on_new_base(self, name: str, chain: Chain) -> Chain:
        old, base = self._folded.get(name, (None, ()))
        if old is None or chain.layers[: len(old.layers)] != old.layers:
            return chain
        later = chain.layers[len(old.layers) :]
        return dataclasses.replace(chain, base=base, increments=later, added=chain.added - old.added)

    def _capture(
        self, connection: Connection, ops: RowOps, parents: Mapping[str, Chain], write: Write
    ) -> dict[str, Chain]:
        if not ops.is_live(connection):
            ops.reset(connection)
        scanned = [each for each in ops.members if each.name in parents and not self._unscanned.get(each)]
        scans, spans = ops.scan(connection, {each: parents[each.name].checksum for each in scanned}), {}
        for each in ops.members:
            self._unscanned[each] = max(0, self._unscanned.get(each, 0) - 1)
            if each in scans and 2 * scans[each].changed > each.blocks:
                self._unscanned[each] = _UNSCANNED_CAPTURES
                del scans[each]
            if each not in scans:
                spans[each] = Span(0, each.blocks, is_whole=True)
            elif scans[each].changed:
                spans[each] = Span(0, scans[each].changed, is_whole=False)
        written = write(ops, spans)
        return {
            each.name: _extended(parents.get(each.name), scans.get(each), written.get(each, Written()))
            for each in ops.members
        }


def _extended(parent: Chain | None, scan: Scan | None, written: Written) -> Chain:
    if parent is None or scan is None:
        return Chain(written.layers, (), 0, wrapped(written.checksum), written.is_finite)
    checksum = wrapped(scan.unchanged_sum + written.checksum)
    increments = (*parent.increments, *written.layers)
    return Chain(parent.base, increments, parent.added + scan.changed, checksum, written.is_finite)
