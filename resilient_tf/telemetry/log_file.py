"""The run log: one JSON object a line, in files whose names sort by time."""

from __future__ import annotations

import dataclasses
import json
import os
import posixpath
import time
import uuid
from typing import IO, Any, Iterator

from ..events import Event
from ..storage.stores import Store, redact

VERSION = 1
_PREFIX, _SUFFIX = "resilient_tf.events.", ".jsonl"
# A file that has grown is uploaded again whole, so none may grow large.
_FILE_BYTES = 1 << 20
_LINE_BYTES = 1 << 16
_TEXT_CHARS = 1000
_LAST_TIME = 2.0**37  # Any later, and a date could not be printed.

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Event)}
_TEXTS = ("kind", "task", "run_id", "action", "cause", "where")
_COUNTS = ("step", "steps_lost", "batches_repeated", "batches_skipped", "items_left")
_COUNTS_BY_TASK = ("items_done", "items_leased")


class LogWriter:
    """A sink with files of its own, opened for each event so that nothing is left to flush."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._path: str | None = None
        self._torn = False

    def __repr__(self) -> str:
        return f"<run log in {self._directory}>"

    def __call__(self, event: Event) -> None:
        # A file that was deleted here may be whole elsewhere, so its name is not used again.
        if self._path is None or not os.path.exists(self._path):
            now = time.time()
            stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(now)) + f".{int(now % 1 * 1e6):06d}Z"
            self._path = os.path.join(self._directory, f"{_PREFIX}{stamp}.{uuid.uuid4().hex[:8]}{_SUFFIX}")
        line = ("\n" if self._torn else "") + _encode(event) + "\n"
        os.makedirs(self._directory, exist_ok=True)
        with open(self._path, "ab") as file:
            self._torn = True
            file.write(line.encode())
            file.flush()
            self._torn = False
            if file.tell() >= _FILE_BYTES:
                self._path = None


def _encode(event: Event) -> str:
    record: dict[str, Any] = {"version": VERSION}
    for name, default in _DEFAULTS.items():
        value = getattr(event, name)
        if value == default:
            continue
        # The conversions also turn NumPy's scalars into Python's.
        if name in _TEXTS:
            record[name] = redact(value)[:_TEXT_CHARS]
        elif name in _COUNTS_BY_TASK:
            record[name] = dict(value)
        else:
            record[name] = int(value) if name in _COUNTS else round(float(value), 3)
    return json.dumps(record, separators=(",", ":"))


class LogReader:
    """Iterates over the events of every log file in a run's directory, oldest file first."""

    def __init__(self, store: Store, folder: str = "") -> None:
        self._store = store
        self.files = sorted(
            posixpath.join(folder, entry.name)
            for entry in store.list(folder)
            if entry.name.startswith(_PREFIX) and entry.name.endswith(_SUFFIX) and not entry.is_folder
        )
        self.garbled_lines = 0
        self.newer_lines = 0
        """Lines in a format version that this release does not know."""

    def __iter__(self) -> Iterator[Event]:
        for name in self.files:
            with self._store.open(name) as stream:
                for line in _lines(stream):
                    event = self._decode(line)
                    if event is not None:
                        yield event

    def _decode(self, line: bytes) -> Event | None:
        try:
            record = json.loads(line.decode())
            if record["version"] > VERSION:
                self.newer_lines += 1
                return None
            fields = {name: value for name, value in record.items() if name in _DEFAULTS}
            if "time" in fields and all(map(_is_valid, fields, fields.values())):
                return Event(**fields)
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        self.garbled_lines += 1
        return None


def _is_valid(name: str, value: Any) -> bool:
    if name in _TEXTS:
        return type(value) is str and len(value) <= _TEXT_CHARS
    if value is None:
        return _DEFAULTS[name] is None
    if name in _COUNTS_BY_TASK:
        return type(value) is dict and all(_is_valid("steps_lost", each) for each in value.values())
    if name in _COUNTS:
        return type(value) is int and abs(value) < 2**63
    return type(value) in (int, float) and 0 <= value < _LAST_TIME


def _lines(stream: IO[bytes]) -> Iterator[bytes]:
    """Lines that are not blank. An endless one is cut short, so that it cannot fill the memory."""
    rest = b""
    for block in iter(lambda: stream.read(_LINE_BYTES), b""):
        *lines, rest = (rest + block).split(b"\n")
        rest = rest[:_LINE_BYTES]
        yield from filter(bytes.strip, lines)
    if rest.strip():
        yield rest
