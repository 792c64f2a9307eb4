"""The queue's records on the first parameter server, in the table that holds the positions."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ...runtime.compat import tf
from ...runtime.connection import Connection, Master, side_config
from ...runtime.graph_copy import GraphCopy
from .. import tables
from .queue import Store


class TableStore(Store):
    """A pipeline calls it from inside a step, so it must not need a thread of this process's pool."""

    def __init__(self, copy: GraphCopy, host: str, address: str | None) -> None:
        """With no address, the tables are in this process."""
        self.connection: Connection | None = None
        self._master = Master(f"grpc://{address}", side_config([host])) if address else None
        self._graph = tf.Graph() if address else None
        with self._graph.as_default() if self._graph else copy.adding(), tf.device(f"{host}/device:CPU:0"):
            table = tables.records_table()
            self._keys, self._written_keys = (tf.placeholder(tf.int64, [None]) for _ in range(2))
            self._expected, self._written = (tf.placeholder(tf.string, [None]) for _ in range(2))
            self._found = tables.find(table, self._keys, "")
            self._swapped = tables.exclusively(lambda: self._swap_in(table))

    def read(self, keys: Sequence[int]) -> list[bytes]:
        return list(self._run(self._found, {self._keys: list(keys)}))

    def swap(self, expected: Mapping[int, bytes], written: Mapping[int, bytes]) -> bool:
        feeds = {
            self._keys: list(expected),
            self._expected: list(expected.values()),
            self._written_keys: list(written),
            self._written: list(written.values()),
        }
        return bool(self._run(self._swapped, feeds)[0])

    def _swap_in(self, table: Any) -> list[Any]:
        is_same = tf.reduce_all(tf.equal(tables.find(table, self._keys, ""), self._expected))
        count = tf.size(self._written_keys) * tf.cast(is_same, tf.int32)
        keys, values = self._written_keys[:count], self._written[:count]
        return [is_same, tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=keys, values=values)]

    def _run(self, fetches: Any, feeds: Any) -> Any:
        assert self.connection is not None
        if self._master is None:
            return self.connection.run_added(fetches, feeds, on_this_thread=True)
        return self.connection.run_side(self._graph, fetches, feeds, master=self._master)
