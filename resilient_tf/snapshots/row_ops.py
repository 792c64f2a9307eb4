"""Finds, copies and puts back changed rows, with ops on the server that holds them.

Beside each variable the server keeps a fingerprint of every block, taken from the very copy that went into a
snapshot. Their sum is that snapshot's checksum. It shows which snapshot the fingerprints describe, whatever
has failed in between, and whether a restore has put back the right values.
"""

from __future__ import annotations

import collections
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from ..checkpoint import slices
from ..runtime import aliases, compat
from ..runtime.compat import tf
from ..runtime.connection import Connection
from .tracked import Tracked

SCAN_BYTES = 8 << 20
"""A scan works on this much at a time, which bounds its memory."""
_GROUP_SIZE = 32


class UnfitError(Exception):
    """The script has given a variable another shape than its graph says, or no value so far."""


class Scan(NamedTuple):
    changed: int
    """How many blocks differ from the snapshot."""
    unchanged_sum: int


class Span(NamedTuple):
    """Some of a variable's changed blocks or, with `is_whole`, of all its blocks."""

    first: int
    length: int
    is_whole: bool


class Taken(NamedTuple):
    blocks: Any
    values: Any
    checksum: Any
    is_finite: Any


def wrapped(total: int) -> int:
    """As the server's 64-bit sums overflow."""
    return (total + 2**63) % 2**64 - 2**63


def _ours(name: str, dtype: Any) -> Any:
    return tf.raw_ops.VariableV2(shape=None, dtype=dtype, container=aliases.CONTAINER, shared_name=name)


def _set(ref: Any, value: Any) -> Any:
    op = tf.raw_ops.Assign(ref=ref, value=value, validate_shape=False).op
    compat.let_take_over_buffer(op)
    return op


def _scatter(ref: Any, indices: Any, updates: Any) -> Any:
    return tf.raw_ops.ScatterUpdate(ref=ref, indices=indices, updates=updates, use_locking=False).op


def _after(ops: Iterable[Any], tensor: Any) -> Any:
    with tf.control_dependencies(list(ops)):
        return tf.identity(tensor)


def _fingerprints(blocks: Any, values: Any) -> Any:
    """Each depends on its block's place too, so that two rows that swap places change the sum."""
    return tf.bitcast(tf.fingerprint(values), tf.int64) * (2 * tf.cast(blocks, tf.int64) + 1)


def when(condition: Any, build: Callable[[], Sequence[Any]], otherwise: Sequence[Any]) -> list[Any]:
    """`tf.cond` with none of its functions. TensorFlow 1.15 dies on a fingerprint of nothing."""
    off, on = tf.raw_ops.Switch(data=condition, pred=condition)
    with tf.control_dependencies([tf.identity(on)]):
        results = [tf.identity(each) for each in build()]
    with tf.control_dependencies([tf.identity(off)]):
        defaults = [tf.constant(each, result.dtype) for each, result in zip(otherwise, results)]
    return [tf.raw_ops.Merge(inputs=list(pair))[0] for pair in zip(results, defaults)]


def _rows_of(blocks: Any, block_rows: Any, rows: Any) -> Any:
    starts = tf.cast(blocks, tf.int64)[:, None] * block_rows
    return tf.minimum(tf.reshape(starts + tf.range(block_rows, dtype=tf.int64), [-1]), rows - 1)


class _VariableOps:
    def __init__(self, tracked: Tracked) -> None:
        self._tracked, self._variable = tracked, tracked.variable
        self.handle = aliases.alias(tracked.variable)
        # They outlive the session, and the next model on this server may use the name for another size.
        name = f"{tracked.name}/{tracked.blocks}"
        self.fingerprints = _ours(f"fingerprints/{name}", tf.int64)
        self._changed = _ours(f"changed/{name}", tf.int32)
        self._replaced = _ours(f"replaced/{name}", tf.int64)

    def begin(self, fingerprints: Any) -> list[Any]:
        lists = [_set(ref, tf.zeros([0], ref.dtype.base_dtype)) for ref in (self._changed, self._replaced)]
        with tf.control_dependencies(lists):
            return [_set(self.fingerprints, fingerprints)]

    def fits(self) -> Any:
        actual, wanted = aliases.shape_of(self._variable, self.handle), self._tracked.shape
        padded = tf.concat([actual, tf.fill([len(wanted) + 1], tf.constant(-1, tf.int64))], 0)
        return tf.reduce_all(tf.equal(padded[: len(wanted) + 1], [*wanted, -1]))

    def scan(self, checksum: Any) -> list[Any]:
        """How many blocks have changed, or -1 if the fingerprints are another snapshot's, and their sum."""

        def describes(fingerprints: Any) -> Any:
            return tf.equal(tf.reduce_sum(fingerprints), checksum)

        def go_back() -> list[Any]:
            # A capture that was never sealed has replaced some.
            undo = _scatter(self.fingerprints, self._changed, self._replaced)
            return [describes(_after([undo], self.fingerprints))]

        def compare() -> list[Any]:
            changed = self._differing(tf.identity(self.fingerprints))
            replaced = tf.gather(self.fingerprints, changed)
            counts = tf.size(changed), tf.reduce_sum(replaced)
            with tf.control_dependencies(counts):
                kept = _set(self._changed, changed), _set(self._replaced, replaced)
            return [_after(kept, each) for each in counts]

        (is_known,) = when(tf.logical_not(describes(self.fingerprints)), go_back, [True])
        return when(is_known, compare, [-1, 0])

    def changed(self, first: Any, length: Any) -> Any:
        return tf.slice(self._changed, [first], [length])

    def take(self, first: Any, length: Any, is_whole: Any) -> list[Any]:
        listed = self.changed(first * (1 - is_whole), length * (1 - is_whole))
        blocks = tf.concat([listed, tf.range(first, first + length * is_whole)], 0)
        # A gather copies, so no step can write between the fingerprint and the transfer.
        values = self._gather(blocks)
        fingerprints = _fingerprints(blocks, values)
        checksum = _after([_scatter(self.fingerprints, blocks, fingerprints)], tf.reduce_sum(fingerprints))
        return [blocks, values, checksum, self._is_finite(values)]

    def put(self, blocks: Any, flat: Any) -> Any:
        tracked = self._tracked
        rows, values = self._rows(blocks), tf.reshape(flat, [-1, *tracked.shape[1:]])
        if self._variable.is_resource:
            write = tf.raw_ops.ResourceScatterUpdate(resource=self.handle, indices=rows, updates=values)
        else:
            write = _scatter(self.handle, rows, values)
        fingerprints = _fingerprints(blocks, tf.reshape(flat, [-1, tracked.block_values]))
        return _after([write], tf.reduce_sum(fingerprints))

    def _rows(self, blocks: Any) -> Any:
        tracked = self._tracked
        return blocks if tracked.block_rows == 1 else _rows_of(blocks, tracked.block_rows, tracked.shape[0])

    def _gather(self, blocks: Any, value: Any = None) -> Any:
        rows = self._rows(blocks)
        if self._tracked.is_copied_on_read:
            found = tf.raw_ops.ResourceGather(resource=self.handle, indices=rows, dtype=self._variable.dtype)
        else:
            found = tf.gather(aliases.value_of(self._variable, self.handle) if value is None else value, rows)
        return tf.reshape(found, [-1, self._tracked.block_values])

    def _differing(self, known: Any) -> Any:
        tracked = self._tracked
        # A multiple of 64 keeps slices aligned, and TensorFlow then does not copy them.
        step = max(1, SCAN_BYTES // tracked.block_bytes // 64) * 64 if tracked.block_bytes < 1 << 17 else 1
        last = (tracked.blocks - 1) // step * step
        value = None
        if not tracked.is_copied_on_read:
            value = tf.identity(aliases.value_of(self._variable, self.handle))

        def differing(first: Any, length: int, is_last: bool) -> Any:
            blocks = tf.range(first, first + length)
            if value is None or is_last:
                values = self._gather(blocks, value)
            else:
                start, size = tf.cast(first, tf.int64) * tracked.block_values, length * tracked.block_values
                values = tf.reshape(tf.reshape(value, [-1])[start : start + size], [length, -1])
            differs = tf.not_equal(_fingerprints(blocks, values), tf.slice(known, [first], [length]))
            return tf.cast(tf.reshape(tf.where(differs), [-1]), tf.int32) + first

        found = differing(last, tracked.blocks - last, is_last=True)
        if not last:
            return found
        _, earlier = tf.while_loop(
            lambda first, _: first < last,
            lambda first, so_far: (first + step, tf.concat([so_far, differing(first, step, False)], 0)),
            (tf.constant(0), tf.zeros([0], tf.int32)),
            (tf.TensorShape([]), tf.TensorShape([None])),
            parallel_iterations=1,
            back_prop=False,
        )
        return tf.concat([earlier, found], 0)

    def _is_finite(self, values: Any) -> Any:
        if not values.dtype.is_floating:
            return tf.constant(True)
        if self._variable.trainable:
            return tf.reduce_all(tf.is_finite(values))
        return tf.logical_not(tf.reduce_any(tf.is_nan(values)))


class RowOps:
    """For a group of variables with one type, on one device. Each call serves all of them."""

    def __init__(self, members: list[Tracked]) -> None:
        self.members, self.graph = members, tf.Graph()
        self.task, self.device, self.dtype = members[0].task, members[0].device, members[0].variable.dtype
        with self.graph.as_default(), tf.device(self.device):
            self._ops = [_VariableOps(each) for each in members]
            self._build_scan()
            self._build_transfers()
            self._build_staging()

    def is_live(self, connection: Connection) -> bool:
        """Whether all of the variables and their fingerprints are there."""
        return bool(connection.run_side(self.graph, self._is_live))

    def reset(self, connection: Connection) -> None:
        for each, has_value in zip(self.members, connection.run_side(self.graph, self._have_values)):
            if not has_value and not each.is_saved:
                raise UnfitError(each.name)
        connection.run_side(self.graph, self._reset)

    def scan(self, connection: Connection, checksums: Mapping[Tracked, int]) -> dict[Tracked, Scan]:
        """Lists the blocks that differ from a snapshot, for each variable whose fingerprints describe it."""
        asked = [[each in checksums, checksums.get(each, 0)] for each in self.members]
        found = connection.run_side(self.graph, self._scan, {self._asked: asked}).tolist()
        for each, (fits, _, _) in zip(self.members, found):
            if not fits:
                raise UnfitError(each.name)
        return {
            each: Scan(changed, wrapped(checksums[each] - replaced))
            for each, (_, changed, replaced) in zip(self.members, found)
            if changed >= 0
        }

    def feeds_for(self, spans: Mapping[Tracked, Span]) -> dict[Any, Any]:
        return {self._spans: [spans.get(each, (0, 0, 0)) for each in self.members]}

    def changed_blocks(self, connection: Connection, tracked: Tracked, span: Span) -> np.ndarray:
        return np.asarray(connection.run_side(self.graph, self._listed, self.feeds_for({tracked: span})))

    def undo(self, connection: Connection, tracked: Tracked, span: Span, values: np.ndarray) -> int:
        """Overwrites changed blocks. Returns the sum of the values' fingerprints."""
        feeds = {**self.feeds_for({tracked: span}), self._values: values}
        return int(connection.run_side(self.graph, self._undo, feeds))

    def begin_staging(self, connection: Connection, tracked: Tracked) -> None:
        """A whole variable is put together beside the live one, which nobody then sees half written."""
        self._buffer.allocate(connection, (tracked.shape[0], tracked.row_values))
        self._staged_fingerprints.allocate(connection, (tracked.blocks,))

    def staging_feeds(self, tracked: Tracked) -> dict[Any, Any]:
        return {self._geometry: [tracked.shape[0], tracked.row_values, tracked.block_rows]}

    def stage(self, connection: Connection, tracked: Tracked, first: int, values: np.ndarray) -> None:
        feeds = {**self.staging_feeds(tracked), self._first: first, self._values: values}
        connection.run_side(self.graph, self._stage, feeds)

    def stage_op(self, blocks: Any, values: Any) -> Any:
        """It needs `staging_feeds`."""
        rows, row_values, block_rows = tf.unstack(self._geometry)
        updates = tf.reshape(values, [tf.constant(-1, tf.int64), row_values])
        return tf.group(
            _scatter(self._buffer.ref, _rows_of(blocks, block_rows, rows), updates),
            _scatter(self._staged_fingerprints.ref, blocks, _fingerprints(blocks, values)),
        )

    def finish_staging(self, connection: Connection, tracked: Tracked, checksum: int) -> bool:
        """The variable takes the staged values over if they have that checksum. Returns whether they do."""
        feeds = {self._asked: [[each is tracked, checksum] for each in self.members]}
        return bool(connection.run_side(self.graph, self._finish, feeds))

    def _build_scan(self) -> None:
        live = [
            aliases.is_initialised(each.variable, ops.handle) for each, ops in zip(self.members, self._ops)
        ]
        self._have_values = tf.stack(live)
        live += [tf.raw_ops.IsVariableInitialized(ref=ops.fingerprints) for ops in self._ops]
        self._is_live = tf.reduce_all(live)
        self._reset = tf.group(
            [ops.begin(tf.zeros([each.blocks], tf.int64)) for each, ops in zip(self.members, self._ops)]
        )
        self._asked = tf.placeholder(tf.int64, [len(self.members), 2])
        self._wishes = [tf.unstack(each) for each in tf.unstack(self._asked)]
        results: list[Any] = []
        for each, ops, (is_asked, checksum) in zip(self.members, self._ops, self._wishes):
            # One at a time, which leaves the server's other cores to the steps.
            with tf.control_dependencies(results[-1:]):
                fits = ops.fits()
            found = [-1, 0]
            if not each.is_dense:
                found = when(fits & (is_asked > 0), lambda: ops.scan(checksum), found)  # noqa: B023
            results.append(tf.stack([tf.cast(value, tf.int64) for value in (fits, *found)]))
        self._scan = tf.stack(results)

    def _build_transfers(self) -> None:
        self._spans = tf.placeholder(tf.int32, [len(self.members), 3])
        self._values = tf.placeholder(self.dtype, [None, None])
        self.taken: list[Taken] = []
        """For each member, the blocks that `feeds_for` asks for. Taking them renews their fingerprints."""
        listed, sums = [], [tf.constant(0, tf.int64)]
        for each, ops, span in zip(self.members, self._ops, tf.unstack(self._spans)):
            first, length, is_whole = tf.unstack(span)
            is_asked, nothing = length > 0, np.zeros([0], np.int32)
            defaults = [nothing, np.zeros([0, each.block_values]).astype(self.dtype.as_numpy_dtype), 0, True]
            self.taken.append(Taken(*when(is_asked, lambda: ops.take(first, length, is_whole), defaults)))  # noqa: B023
            listed.append(ops.changed(first, length))
            if each.takes_rows and not each.is_dense:
                sums += when(is_asked, lambda: [ops.put(listed[-1], self._values)], [0])  # noqa: B023
        self._listed, self._undo = tf.concat(listed, 0), tf.add_n(sums)

    def _build_staging(self) -> None:
        name = self.members[0].name
        self._buffer = slices.Buffer(f"staged-rows/{name}", self.dtype)
        self._staged_fingerprints = slices.Buffer(f"staged-fingerprints/{name}", tf.int64)
        self._geometry, self._first = tf.placeholder(tf.int64, [3]), tf.placeholder(tf.int32, [])
        self._stage = self.stage_op(
            tf.range(self._first, self._first + tf.shape(self._values)[0]), self._values
        )

        values, fingerprints = self._buffer.taken, self._staged_fingerprints.taken
        total, done = tf.reduce_sum(fingerprints), []
        for each, ops, (is_asked, checksum) in zip(self.members, self._ops, self._wishes):

            def finish(each: Tracked = each, ops: _VariableOps = ops) -> list[Any]:
                write = slices.assign(each.variable, ops.handle, tf.reshape(values, each.shape))
                return [_after([write, *ops.begin(fingerprints)], True)]

            done += when((is_asked > 0) & tf.equal(total, checksum), finish, [False])
        self._finish = tf.reduce_any(done)


def group(tracked: Iterable[Tracked]) -> list[RowOps]:
    alike = collections.defaultdict(list)
    for each in tracked:
        alike[each.device, each.variable.dtype].append(each)
    return [
        RowOps(members[start : start + _GROUP_SIZE])
        for members in alike.values()
        for start in range(0, len(members), _GROUP_SIZE)
    ]
