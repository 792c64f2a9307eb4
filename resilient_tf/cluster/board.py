"""Reads and writes markers and slots, in a small table on each parameter server.

The tables are in no collection and no checkpoint, and die with their server. That is the point.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
from typing import Any, Mapping, Sequence

from ..runtime import mirror
from ..runtime.compat import tf
from ..runtime.link import Link
from ..runtime.model import Variable
from .markers import Marker, Slot, decode, encode

# TensorFlow 1.15 has no table from strings to strings, so the keys are numbers.
_MARKER, _CONTRACT = 0, 1


@dataclasses.dataclass(frozen=True)
class View:
    """What one look at the board showed."""

    markers: Mapping[str, Marker | None]
    slots: Mapping[str, Slot]
    step: int | None = None
    mail: Mapping[int, bytes] = dataclasses.field(default_factory=dict)

    @property
    def empty(self) -> list[str]:
        """The servers that hold no marker."""
        return [host for host, marker in self.markers.items() if marker is None]


def _key(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big", signed=True)


def _decode_slot(stored: bytes) -> tuple[str, Slot]:
    task, _, text = stored.partition(b"\n")
    return task.decode(), decode(Slot, text)


class _Table:
    def __init__(self, name: str, keys: Any, values: Any) -> None:
        handle = tf.raw_ops.MutableHashTableV2(
            key_dtype=tf.int64, value_dtype=tf.string, container=mirror.CONTAINER, shared_name=name
        )
        self.find = tf.raw_ops.LookupTableFindV2(
            table_handle=handle, keys=keys, default_value=tf.constant("")
        )
        self.insert = tf.raw_ops.LookupTableInsertV2(table_handle=handle, keys=keys, values=values)
        self.remove = tf.raw_ops.LookupTableRemoveV2(table_handle=handle, keys=keys)
        self.export = tuple(
            tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=tf.int64, Tvalues=tf.string)
        )


class Board:
    def __init__(self, hosts: Sequence[str], step: Variable | None = None) -> None:
        self._graph = tf.Graph()
        with self._graph.as_default():
            # A server has to fetch a fed key from us, so each read also tests the connection that it opened.
            self._keys = tf.placeholder(tf.int64, [None])
            self._values = tf.placeholder(tf.string, [None])
            self._notes = {}
            for host in hosts:
                with tf.device(f"{host}/device:CPU:0"):
                    self._notes[host] = _Table("notes", self._keys, self._values)
            self._first = hosts[0]
            with tf.device(f"{self._first}/device:CPU:0"):
                self._slots = _Table("slots", self._keys, self._values)
                self._mail = _Table("mail", self._keys, self._values)
            self._step = None
            if step is not None:
                with tf.device(step.op.device):
                    self._step = tf.identity(mirror.value_of(step, mirror.twin(step)))
        self._graph.finalize()

    def look(
        self,
        link: Link,
        *,
        everywhere: bool = True,
        slots: bool = True,
        step: bool = False,
        mail: bool = False,
    ) -> View:
        """One round trip. Ask for the step only where it is known to be initialised."""
        hosts = list(self._notes) if everywhere else [self._first]
        fetches: dict[str, Any] = {"markers": [self._notes[host].find for host in hosts]}
        if slots:
            fetches["slots"] = self._slots.export
        if mail:
            fetches["mail"] = self._mail.export
        if step and self._step is not None:
            fetches["step"] = self._step
        found = link.run_side(self._graph, fetches, {self._keys: [_MARKER]})
        return View(
            {host: decode(Marker, text) if text else None for host, (text,) in zip(hosts, found["markers"])},
            dict(map(_decode_slot, found["slots"][1])) if slots else {},
            int(found["step"]) if "step" in found else None,
            dict(zip(*found.get("mail", ((), ())))),
        )

    def write_marker(self, link: Link, marker: Marker) -> None:
        self._write(link, list(self._notes.values()), {_MARKER: encode(marker)})

    def write_slots(self, link: Link, slots: Mapping[str, Slot]) -> None:
        self._write(
            link, [self._slots], {_key(task): f"{task}\n{encode(slot)}" for task, slot in slots.items()}
        )

    def write_contract(self, link: Link, contract: Mapping[str, Any]) -> None:
        self._write(link, [self._notes[self._first]], {_CONTRACT: json.dumps(contract)})

    def read_contract(self, link: Link) -> dict[str, Any]:
        """What the chief's graph looks like, for workers to compare with their own."""
        (text,) = link.run_side(self._graph, self._notes[self._first].find, {self._keys: [_CONTRACT]})
        return dict(json.loads(text or "{}"))

    def post(self, link: Link, letter: str) -> None:
        """Leaves a letter for the chief."""
        self._write(link, [self._mail], {_key(letter): letter})

    def discard_mail(self, link: Link, keys: Sequence[int]) -> None:
        link.run_side(self._graph, self._mail.remove, {self._keys: keys})

    def _write(self, link: Link, tables: list[_Table], entries: Mapping[int, str]) -> None:
        if entries:
            feeds = {self._keys: list(entries), self._values: list(entries.values())}
            link.run_side(self._graph, [table.insert for table in tables], feeds)
