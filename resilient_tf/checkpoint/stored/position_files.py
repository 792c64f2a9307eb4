"""The file of input positions beside a checkpoint. Its first line ties it to that checkpoint's index."""

from __future__ import annotations

import hashlib

from ...storage.base import Store
from .names import INDEX, PRIVATE_PREFIX

_SUFFIX = ".positions"


def filename(name: str) -> str:
    return PRIVATE_PREFIX + name + _SUFFIX


def write(store: Store, name: str, positions: bytes) -> None:
    store.write(filename(name), _first_line(store, name) + positions)


def read(store: Store, name: str) -> bytes | None:
    """Raises `ValueError`, with the reason, for one that is not this checkpoint's."""
    try:
        stored, expected = store.read(filename(name)), _first_line(store, name)
    except FileNotFoundError:
        return None
    if not stored.startswith(expected):
        raise ValueError(f"{filename(name)} is damaged, or belongs to another checkpoint")
    return stored[len(expected) :]


def remove_all(store: Store) -> None:
    for entry in store.list():
        if entry.name.startswith(PRIVATE_PREFIX) and entry.name.endswith(_SUFFIX):
            store.remove(entry.name)


def _first_line(store: Store, name: str) -> bytes:
    return hashlib.sha256(store.read(name + INDEX)).hexdigest().encode() + b"\n"
