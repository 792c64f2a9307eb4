"""The two small tables on the first parameter server that hold the positions."""

from __future__ import annotations

import collections
from typing import Any, Callable, Iterable, Mapping, Sequence

from ..runtime import aliases
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.graph_copy import GraphCopy
from .position import Count, Position, Positions


def _table(name: str, dtype: Any) -> Any:
    return tf.raw_ops.MutableHashTableV2(
        key_dtype=tf.int64, value_dtype=dtype, container=aliases.CONTAINER, shared_name=name
    )


def find(table: Any, keys: Any, default: Any) -> Any:
    return tf.raw_ops.LookupTableFindV2(table_handle=table, keys=keys, default_value=default)


def records_table() -> Any:
    return _table("positions", tf.string)


def exclusively(build: Callable[[], list[Any]]) -> list[Any]:
    """The ops that `build` makes, for a run that no other such run overlaps."""
    raw = tf.raw_ops
    lock = raw.MutexLock(mutex=raw.MutexV2(container=aliases.CONTAINER, shared_name="positions_lock"))
    with tf.control_dependencies([lock]):
        made = build()
    with tf.control_dependencies(made):
        return [*made, raw.ConsumeMutexLock(mutex_lock=lock)]


class _Ops:
    def __init__(self, table: Any, default: Any) -> None:
        raw = tf.raw_ops
        self.keys, self.values = tf.placeholder(tf.int64, [None]), tf.placeholder(default.dtype, [None])
        self.find = find(table, self.keys, default)
        self.insert = raw.LookupTableInsertV2(table_handle=table, keys=self.keys, values=self.values)
        self.replace = lambda: raw.LookupTableImportV2(table_handle=table, keys=self.keys, values=self.values)
        self.export = list(raw.LookupTableExportV2(table_handle=table, Tkeys=tf.int64, Tvalues=default.dtype))

    def feeds(self, entries: Mapping[int, Any]) -> dict[Any, Any]:
        return {self.keys: list(entries), self.values: list(entries.values())}


class PositionTables:
    def __init__(self, copy: GraphCopy, host: str, in_process: bool) -> None:
        self._copy, self._device = copy, f"{host}/device:CPU:0"
        # TensorFlow prepares each new run of the user's graph in time that grows with the graph.
        self._graph = None if in_process else tf.Graph()
        with self._graph.as_default() if self._graph else copy.adding(), tf.device(self._device):
            self._counts = _Ops(_table("counts", tf.int64), tf.constant(0, tf.int64))
            self._records = _Ops(records_table(), tf.constant(""))
            self._replace = exclusively(lambda: [self._counts.replace(), self._records.replace()])

    def read(self, connection: Connection, *keys: int) -> list[int]:
        return list(self._run(connection, self._counts.find, {self._counts.keys: keys}).tolist())

    def write(self, connection: Connection, counts: Mapping[int, int]) -> None:
        self._run(connection, self._counts.insert, self._counts.feeds(counts))

    def all_counts(self, connection: Connection) -> dict[int, int]:
        keys, values = self._run(connection, self._counts.export)
        return dict(zip(keys.tolist(), values.tolist()))

    def all_records(self, connection: Connection) -> dict[int, bytes]:
        keys, values = self._run(connection, self._records.export)
        return dict(zip(keys.tolist(), values))

    def positions(self, connection: Connection, keys: Sequence[int]) -> list[Position | None]:
        return list(
            map(Position.decode, self._run(connection, self._records.find, {self._records.keys: keys}))
        )

    def publish(self, connection: Connection, key: int, position: Position, taken: int) -> None:
        feeds = {**self._records.feeds({key: position.encode()}), **self._counts.feeds({key: taken})}
        self._run(connection, [self._records.insert, self._counts.insert], feeds)

    def replace(self, connection: Connection, positions: Positions) -> None:
        feeds = {**self._counts.feeds(positions.counts), **self._records.feeds(positions.records)}
        self._run(connection, self._replace, feeds)

    def _run(self, connection: Connection, fetches: Any, feeds: Any = None) -> Any:
        if self._graph is None:
            return connection.run_added(fetches, feeds)
        return connection.run_side(self._graph, fetches, feeds)

    def counter(self, amounts: Mapping[int, int], after: Iterable[Any]) -> Any:
        """A tensor that adds to these counts once the user's ops `after` have run.

        Its value is `Count.HOLD`, and then the new counts.
        """
        by_device = collections.defaultdict(list)
        with self._copy.adding() as stand_ins:
            for op in after:
                by_device[op.device].append(stand_ins.op(op))
            # One signal from each device, and not one from each op.
            signals = []
            for device, ops in by_device.items():
                with tf.device(device), tf.control_dependencies(ops):
                    signals.append(tf.no_op())
            with tf.device(self._device):
                table, zero = _table("counts", tf.int64), tf.constant(0, tf.int64)
                keys = tf.constant(list(amounts), tf.int64)
                with_hold = tf.constant([Count.HOLD.key(), *amounts], tf.int64)
                added = tf.constant(list(amounts.values()), tf.int64)
                with tf.control_dependencies(signals):
                    counts = find(table, keys, zero) + added
                insert = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=keys, values=counts)
                with tf.control_dependencies([insert]):
                    return find(table, with_hold, zero)
