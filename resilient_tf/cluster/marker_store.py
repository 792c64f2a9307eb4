"""Reads and writes markers and slots, in a small table on each parameter server.

The tables are in no collection and no checkpoint, and die with their server. That is the point.
"""

from __future__ import annotations

import hashlib
import json
import threading
from typing import Any, Collection, Mapping, Sequence

from ..runtime import aliases
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import Model, Variable
from .markers import Marker, Slot, View, decode, encode

# TensorFlow 1.15 has no table from strings to strings, so the keys are numbers.
_MARKER, _CONTRACT, _TERM = 0, 1, 2


def _key(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big", signed=True)


def _decode_slot(stored: bytes) -> tuple[str, Slot]:
    task, _, text = stored.partition(b"\n")
    return task.decode(), decode(Slot, text)


class _Table:
    def __init__(self, name: str, keys: Any, values: Any, term: Any) -> None:
        raw = tf.raw_ops
        handle = raw.MutableHashTableV2(
            key_dtype=tf.int64, value_dtype=tf.string, container=aliases.CONTAINER, shared_name=name
        )
        self.find = raw.LookupTableFindV2(table_handle=handle, keys=keys, default_value=tf.constant(""))
        self.insert = raw.LookupTableInsertV2(table_handle=handle, keys=keys, values=values)
        self.remove = raw.LookupTableRemoveV2(table_handle=handle, keys=keys)
        self.export = tuple(raw.LookupTableExportV2(table_handle=handle, Tkeys=tf.int64, Tvalues=tf.string))

        def held(key: int, default: str) -> Any:
            return raw.LookupTableFindV2(
                table_handle=handle, keys=tf.constant(key, tf.int64), default_value=tf.constant(default)
            )

        # The server judges a marker itself, since the write may have been long on its way. Its chief may
        # have been replaced meanwhile, or the server restarted.
        self.expected = tf.placeholder(tf.string, [])
        is_allowed = tf.logical_and(
            tf.strings.to_number(held(_TERM, "0"), tf.int64) <= term,
            raw.RegexFullMatch(input=held(_MARKER, ""), pattern=self.expected),
        )
        count = tf.size(keys) * tf.cast(is_allowed, tf.int32)
        insert = raw.LookupTableInsertV2(table_handle=handle, keys=keys[:count], values=values[:count])
        with tf.control_dependencies([insert]):
            self.insert_unless_stale = tf.identity(is_allowed)


class _Ops:
    def __init__(self, hosts: Sequence[str], step: Variable | None, step_device: str) -> None:
        self.graph = tf.Graph()
        with self.graph.as_default():
            # A server has to fetch a fed key from us, so each read also tests the connection that it opened.
            self.keys = tf.placeholder(tf.int64, [None])
            self.values = tf.placeholder(tf.string, [None])
            self.term = tf.placeholder(tf.int64, [])

            def table(host: str, name: str) -> _Table:
                with tf.device(f"{host}/device:CPU:0"):
                    return _Table(name, self.keys, self.values, self.term)

            self.notes = [table(host, "notes") for host in hosts]
            self.slots, self.events = table(hosts[0], "slots"), table(hosts[0], "mail")
            self.step = None
            if step is not None:
                with tf.device(step_device):
                    self.step = tf.identity(aliases.value_of(step, aliases.alias(step)))
        self.graph.finalize()


class MarkerStore:
    def __init__(self, hosts: Sequence[str], model: Model | None = None) -> None:
        self._hosts, self._model = hosts, model
        self._built: dict[str, _Ops] = {}
        self._lock = threading.Lock()

    def look(
        self,
        connection: Connection,
        *,
        everywhere: bool = True,
        slots: bool = True,
        step: bool = False,
        events: bool = False,
    ) -> View:
        """One round trip. Ask for the step only where it is known to be initialised."""
        ops = self._ops
        fetches: dict[str, Any] = {"markers": [each.find for each in ops.notes[: None if everywhere else 1]]}
        if slots:
            fetches["slots"] = ops.slots.export
        if events:
            fetches["events"] = ops.events.export
        if step and ops.step is not None:
            fetches["step"] = ops.step
        found = connection.run_side(ops.graph, fetches, {ops.keys: [_MARKER]})
        return View(
            {
                host: decode(Marker, text) if text else None
                for host, (text,) in zip(self._hosts, found["markers"])
            },
            dict(map(_decode_slot, found["slots"][1])) if slots else {},
            int(found["step"]) if "step" in found else None,
            dict(zip(*found.get("events", ((), ())))),
        )

    def write_marker(self, connection: Connection, marker: Marker, loaded: Collection[str] = ()) -> bool:
        """Returns whether every server took it.

        One that has heard from a newer chief does not, nor one of the `loaded` that lacks the marker's load.
        """
        ops = self._ops
        feeds = {
            ops.keys: [_MARKER, _TERM],
            ops.values: [encode(marker), str(marker.term)],
            ops.term: marker.term,
        }
        for host, notes in zip(self._hosts, ops.notes):
            feeds[notes.expected] = "(?s).*" + (f'"load": {marker.load},.*' if host in loaded else "")
        return all(connection.run_side(ops.graph, [each.insert_unless_stale for each in ops.notes], feeds))

    def write_slots(self, connection: Connection, slots: Mapping[str, Slot]) -> None:
        entries = {_key(task): f"{task}\n{encode(slot)}" for task, slot in slots.items()}
        self._write(connection, self._ops.slots, entries)

    def write_contract(self, connection: Connection, contract: Mapping[str, Any]) -> None:
        self._write(connection, self._ops.notes[0], {_CONTRACT: json.dumps(contract)})

    def read_contract(self, connection: Connection) -> dict[str, Any]:
        """What the chief's graph looks like, for workers to compare with their own."""
        ops = self._ops
        (text,) = connection.run_side(ops.graph, ops.notes[0].find, {ops.keys: [_CONTRACT]})
        return dict(json.loads(text or "{}"))

    def post_event(self, connection: Connection, event: str) -> None:
        """Leaves it for the chief."""
        self._write(connection, self._ops.events, {_key(event): event})

    def discard_events(self, connection: Connection, keys: Sequence[int]) -> None:
        ops = self._ops
        connection.run_side(ops.graph, ops.events.remove, {ops.keys: keys})

    @property
    def _ops(self) -> _Ops:
        """The step's device is known only once a session has told."""
        model = self._model
        step = model.step if model else None
        device = model.device_of(step.op) if model and step else ""
        with self._lock:
            if device not in self._built:
                self._built[device] = _Ops(self._hosts, step, device)
            return self._built[device]

    def _write(self, connection: Connection, table: _Table, entries: Mapping[int, str]) -> None:
        if entries:
            ops = self._ops
            connection.run_side(
                ops.graph, table.insert, {ops.keys: list(entries), ops.values: list(entries.values())}
            )
