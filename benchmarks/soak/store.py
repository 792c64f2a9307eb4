"""An object store that only the chief can see, and that the soak can take down."""

from __future__ import annotations

import io
import os
import uuid
from typing import Any

import fsspec

URL = "soak:///run"
FOLDER = "store"
"""Holds the objects, on the disk of whichever task asks."""


class _Upload(io.BytesIO):
    def __init__(self, store: Store, path: str) -> None:
        super().__init__()
        self._store, self._path = store, path

    def close(self) -> None:
        if not self.closed:
            data = self.getvalue()
            super().close()
            target, draft = self._store.reach(self._path), f"upload-{uuid.uuid4().hex}"
            with open(draft, "wb") as file:
                file.write(data)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(draft, target)


class Store(fsspec.AbstractFileSystem):
    protocol = "soak"
    root_marker = "/"
    outage_file = ""

    def reach(self, path: str) -> str:
        if os.path.exists(self.outage_file):
            raise ConnectionResetError("The soak has taken the store down.")
        return FOLDER + self._strip_protocol(path)

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        real = self.reach(path)
        return {
            "name": path,
            "size": os.stat(real).st_size,
            "type": "directory" if os.path.isdir(real) else "file",
        }

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        entries = []
        for name in os.listdir(self.reach(path)):
            try:
                entries.append(self.info(f"{path}/{name}"))
            except FileNotFoundError:
                continue
        return entries if detail else [entry["name"] for entry in entries]

    def open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        real = self.reach(path)
        return open(real, "rb") if mode == "rb" else _Upload(self, path)

    def rm_file(self, path: str) -> None:
        os.remove(self.reach(path))


def register(outage_file: str) -> None:
    Store.outage_file = outage_file
    fsspec.register_implementation(Store.protocol, Store, clobber=True)
