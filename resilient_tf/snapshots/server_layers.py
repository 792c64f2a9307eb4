"""Layers that the servers write and read themselves, all at once. No row passes through the chief."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import shutil
import threading
from typing import Any, Callable, ContextManager, Iterator, Mapping, Sequence

from ..calls import ConnectionLost, in_parallel
from ..checkpoint import slices
from ..checkpoint.meter import Meter
from ..log import logger, one_line
from ..runtime.compat import tf
from ..runtime.connection import Connection
from .layers import DamagedLayersError, Layers, Write, Written, cut, keys_of, whole_bundles
from .manifest import DIRECTORY, Chain, Layer
from .row_ops import RowOps, Scan, Span
from .server_disk import (
    DEADLINE,
    ServerDisk,
    ServerDiskError,
    Window,
    explaining,
    read_layer,
    write_layer,
)
from .tracked import Tracked

# A fold holds this much of a variable at a time: a share of it, and at least so many slices.
_WINDOW_SHARE, _LEAST_WINDOW_SLICES = 1 / 16, 2


class _FileOps:
    """Added to the graph of a group of variables."""

    def __init__(self, ops: RowOps, disks: Sequence[ServerDisk]) -> None:
        keys = [key for each in ops.members for key in keys_of(each)]
        tensors = [tensor for each in ops.taken for tensor in (each.blocks, each.values)]
        saves, self.loads = [], {}
        with ops.graph.as_default():
            self.name, self.keys = tf.placeholder(tf.string, []), tf.placeholder(tf.string, [2])
            for disk in disks:
                with tf.device(disk.device):
                    prefix = tf.strings.join([disk.path(""), self.name])
                    saves.append(write_layer(prefix, keys, tensors))
                    layer = read_layer(prefix, self.keys, ops.dtype)
                with tf.device(ops.device):
                    self.loads[disk] = ops.stage_op(*layer)
        self.save = saves, [(each.checksum, each.is_finite) for each in ops.taken]


class ServerLayers(Layers):
    """One copy in a shared directory, or else one on the server's own disk and one on the next's."""

    def __init__(
        self,
        route: str,
        location: str,
        hosts: Sequence[str],
        connect: Callable[[], ContextManager[Connection]],
    ) -> None:
        self.route, self.location, self._connect = route, location, connect
        self.disks = [ServerDisk(task, location) for task in hosts]
        self._copies = 1 if route == DIRECTORY else 2
        self._ops: dict[Any, Any] = {}
        self._lock = threading.Lock()

    def disks_of(self, task: str) -> list[ServerDisk]:
        own = [each.task for each in self.disks].index(task)
        return [self.disks[(own + copy) % len(self.disks)] for copy in range(self._copies)]

    def complete(self, connection: Connection) -> set[str]:
        listed = in_parallel([functools.partial(each.files, connection) for each in self.disks])
        copies = collections.Counter(name for files in listed for name in whole_bundles(files))
        return {name for name, count in copies.items() if count >= self._copies}

    @contextlib.contextmanager
    def writing(self, connection: Connection, serial: int, meter: Meter) -> Iterator[Write]:
        in_parallel([functools.partial(each.create, connection) for each in self.disks])
        yield functools.partial(self._write, connection, serial)

    def restore(
        self,
        connection: Connection,
        ops: RowOps,
        chains: Mapping[Tracked, Chain],
        scans: Mapping[Tracked, Scan],
        before_write: Callable[[], None],
    ) -> None:
        """TensorFlow cannot read single rows of a file, so a survivor reads its own copy whole."""
        held = {disk: _readable_on(disk, connection) for disk in self.disks_of(ops.task)}
        for tracked, chain in chains.items():
            before_write()
            ops.begin_staging(connection, tracked)
            for layer in chain.layers:
                self._stage(
                    connection, ops, tracked, layer, [each for each in held if layer.name in held[each]]
                )
            before_write()
            if not ops.finish_staging(connection, tracked, chain.checksum):
                raise DamagedLayersError(f"{tracked.name} fails its checksum", [chain.layers[-1].name])

    def fold(self, connection: Connection, tracked: Tracked, chain: Chain, stem: str) -> tuple[Layer, ...]:
        piece = max(1, slices.SLICE_BYTES // tracked.block_bytes)
        length = piece * max(_LEAST_WINDOW_SLICES, int(tracked.blocks * _WINDOW_SHARE) // piece)
        base = tuple(
            Layer(f"{stem}-folded-{first}", first, min(first + piece, tracked.blocks))
            for first in range(0, tracked.blocks, piece)
        )
        for disk in self.disks_of(tracked.task):
            window = self._once(Window, disk, tracked.task, tracked.variable.dtype)
            for first in range(0, tracked.blocks, length):
                end = min(first + length, tracked.blocks)
                window.buffer.allocate(connection, (end - first, tracked.block_values))
                for layer in (each for each in chain.layers if each.first < end and first < each.end):
                    with _blaming(layer):
                        window.load(connection, layer.name, keys_of(tracked), first, end)
                for layer in (each for each in base if first <= each.first < end):
                    window.save(connection, layer.name, keys_of(tracked), first, layer.first, layer.end)
            window.buffer.release(connection)
        return base

    def remove(self, connection: Connection, is_kept: Callable[[str], bool]) -> None:
        def remove_from(disk: ServerDisk) -> None:
            disk.remove(
                connection, {each for each in disk.files(connection) if not is_kept(each.partition(".")[0])}
            )

        in_parallel([functools.partial(remove_from, each) for each in self.disks])

    def clear(self) -> None:
        if self.route == DIRECTORY:
            shutil.rmtree(self.location, ignore_errors=True)
            return
        try:
            with self._connect() as connection:
                self.remove(connection, lambda _: False)
        except (OSError, ConnectionLost, tf.errors.OpError) as error:
            logger.warning("The snapshots in %s stay on the servers (%s).", self.location, one_line(error))

    def _once(self, make: Any, *arguments: Any) -> Any:
        with self._lock:
            if arguments not in self._ops:
                self._ops[arguments] = make(*arguments)
            return self._ops[arguments]

    def _file_ops(self, ops: RowOps) -> Any:
        return self._once(_FileOps, ops, tuple(self.disks_of(ops.task)))

    def _write(
        self, connection: Connection, serial: int, ops: RowOps, spans: Mapping[Tracked, Span]
    ) -> dict[Tracked, Written]:
        files, written = self._file_ops(ops), dict.fromkeys(spans, Written())
        # Apart, so that no increment keeps alive a base that is no longer needed.
        kinds = [
            {each: span for each, span in spans.items() if span.is_whole is kind} for kind in (True, False)
        ]
        calls = itertools.chain.from_iterable(cut(each, lambda: slices.SLICE_BYTES) for each in kinds)
        for number, call in enumerate(calls):
            name = f"{serial}-{ops.members[0].number}-{number}"
            with explaining(self.disks_of(ops.task)):
                _, facts = connection.run_side(
                    ops.graph, files.save, {**ops.feeds_for(call), files.name: name}, DEADLINE
                )
            for each, (first, length, is_whole) in call.items():
                layer = Layer(name, first, first + length) if is_whole else Layer(name, 0, each.blocks)
                written[each] = written[each].plus(layer, *facts[ops.members.index(each)])
        return written

    def _stage(
        self, connection: Connection, ops: RowOps, tracked: Tracked, layer: Layer, disks: list[ServerDisk]
    ) -> None:
        files = self._file_ops(ops)
        feeds = {**ops.staging_feeds(tracked), files.name: layer.name, files.keys: keys_of(tracked)}
        failure = DamagedLayersError(f"no server has {layer.name} in {self.location}", [layer.name])
        for disk in disks:
            try:
                with _blaming(layer), explaining([disk]):
                    connection.run_side(ops.graph, files.loads[disk], feeds, DEADLINE)
                return
            except DamagedLayersError as error:
                logger.warning("A copy of a snapshot is damaged (%s).", error)
                failure = error
        raise failure


def _readable_on(disk: ServerDisk, connection: Connection) -> set[str]:
    try:
        return whole_bundles(disk.files(connection))
    except ServerDiskError as error:
        _raise_if_late(error)
        logger.warning("A copy of a snapshot cannot be listed (%s).", error)
        return set()


def _raise_if_late(error: ServerDiskError) -> None:
    if isinstance(error.__cause__, tf.errors.DeadlineExceededError):
        raise ConnectionLost(f"A snapshot did not arrive in time from {error}") from error


@contextlib.contextmanager
def _blaming(layer: Layer) -> Iterator[None]:
    try:
        yield
    except ServerDiskError as error:
        _raise_if_late(error)
        raise DamagedLayersError(f"{layer.name} on {error}", [layer.name]) from error
