"""An item as the queue holds it: its number, and which of its records have been trained."""

from __future__ import annotations

import base64
import dataclasses
import zlib
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Trained:
    """A set of indices of records. Shuffles leave a ragged edge behind a solid run."""

    below: int = 0
    """All records before this one."""
    bits: bytes = b""
    """One for each record from there on."""

    def __bool__(self) -> bool:
        return bool(self.below or self.bits)

    @property
    def mask(self) -> np.ndarray:
        return np.unpackbits(np.frombuffer(self.bits, np.uint8)).astype(bool)

    def including(self, indices: np.ndarray) -> Trained:
        old, new = self.mask, indices[indices >= self.below] - self.below
        mask = np.zeros(max(len(old), int(new.max(initial=0)) + 1) + 1, bool)
        mask[: len(old)] = old
        mask[new] = True
        solid = int(mask.argmin())
        return Trained(self.below + solid, np.packbits(mask[solid:]).tobytes().rstrip(b"\0"))

    def missing_before(self, index: int) -> int:
        return index - self.below - int(self.mask[: index - self.below].sum())


@dataclasses.dataclass(frozen=True)
class Share:
    number: int
    trained: Trained = Trained()
    losses: int = 0
    """How many workers have died with it."""
    is_unreadable: bool = False

    def encode(self) -> list[Any]:
        bits = self.trained.bits and base64.b64encode(zlib.compress(self.trained.bits))
        return [self.number, self.trained.below, bits.decode(), self.losses, self.is_unreadable]

    @classmethod
    def decode(cls, stored: list[Any]) -> Share:
        number, below, bits, losses, is_unreadable = stored
        trained = Trained(below, zlib.decompress(base64.b64decode(bits)) if bits else b"")
        return cls(number, trained, losses, is_unreadable)
