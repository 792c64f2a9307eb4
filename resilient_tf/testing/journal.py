"""How a task and its test talk: through files, which stay usable whenever either is killed."""

from __future__ import annotations

import json
import os
import struct
import time
from typing import Any

_OPEN = 2**62


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(
        f"A task can return or report JSON values and NumPy arrays, not a {type(value).__name__}."
    )


class Journal:
    """One process's entries, a JSON line each."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._offset = 0
        self._unfinished = b""

    def write(self, kind: str, value: Any) -> None:
        # The leading newline ends whatever a killed writer left unfinished.
        os.write(self._descriptor, f"\n{json.dumps([kind, value], default=_plain)}\n".encode())

    def read_new(self) -> list[tuple[str, Any]]:
        data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size - self._offset, self._offset)
        self._offset += len(data)
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        entries = []
        for line in filter(None, lines):
            try:
                kind, value = json.loads(line)
            except ValueError:
                continue
            entries.append((kind, value))
        return entries

    def close(self) -> None:
        os.close(self._descriptor)


class Gate:
    """Holds the workers at the step of the next fault, so that a fast job cannot outrun its schedule."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def hold_at(self, step: int | None) -> None:
        os.pwrite(self._descriptor, struct.pack("q", _OPEN if step is None else step), 0)

    def pass_with(self, step: int) -> None:
        while step >= struct.unpack("q", os.pread(self._descriptor, 8, 0))[0]:
            time.sleep(0.001)

    def close(self) -> None:
        os.close(self._descriptor)
