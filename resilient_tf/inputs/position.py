"""Positions, as the first parameter server and the files beside snapshots and checkpoints hold them."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import io
import json
import zipfile
import zlib
from typing import Mapping, NamedTuple, TypeVar

FORMAT_VERSION = 1
_INDEX = "positions.json"
_KINDS = 16
_T = TypeVar("_T")


class Count(enum.IntEnum):
    """What a number on the server tells."""

    TAKEN = 0
    """Of an input: the batches that steps have trained on. Each step adds to it."""
    DOUBT = 1
    """Of an input: how many more than that the last load may hold, whole or in part."""
    RAN_OUT = 2
    """Of an input that the script initialises: one more than `TAKEN` was when it ran out."""
    WRITES = 3
    """Of a task: its writes that were not steps."""
    REQUESTED = 4
    """Of a task: it waits for a snapshot, until `SECURED` has this value."""
    SECURED = 5
    STAGE = 6
    """Of a task: a `Stage`."""
    HOLD = 7
    """Of the run: while it is not 0, workers wait between two steps for a capture."""
    SECURES = 8
    """Of the run: whether the chief answers requests for snapshots."""
    UNKNOWN = 9
    """Of the run: the last load came with no positions."""
    PASSES = 10
    """Of a task: how many it has begun, or not many fewer."""
    QUEUE = 11
    """Among the records: those of work queues."""
    LOAD = 12
    """Among the records: a token that each load renews, which ends all leases from before."""

    def key(self, task: str = "", name: str = "") -> int:
        digest = hashlib.sha256(f"{task}\n{name}".encode()).digest()
        return int.from_bytes(digest[:7], "big") * _KINDS + self

    def beside(self, key: int) -> int:
        """The key of this count for the input or task that `key` belongs to."""
        return key - key % _KINDS + self

    def among(self, counts: Mapping[int, _T]) -> dict[int, _T]:
        return {key: value for key, value in counts.items() if key % _KINDS == self}


class Stage(enum.IntEnum):
    UNSEEN = 0
    TRAINING = 1
    """On input that will run out."""
    UNBOUNDED = 2
    """On input whose end we cannot see."""
    RAN_OUT = 3
    CLOSING = 4


@dataclasses.dataclass(frozen=True)
class Position:
    """Tells what `Count.TAKEN` means for one input: which pass it is in, and how to get there."""

    session: int
    seed: int = 0
    """That of its shuffles, if we chose it."""
    fingerprint: str = ""
    """Of its graph, feeds and files. Empty for a pass that must not be resumed."""
    ordinal: int = 0
    """How many passes came before."""
    start: int = 0
    """`TAKEN` when the pass began."""
    sample: str = ""
    """A digest of the batch at `sample_at`, which shows whether Python gives the same again."""
    sample_at: int = 0
    state_at: int = 0
    """How many batches of the pass had been taken when TensorFlow serialised the iterator."""
    state: bytes = dataclasses.field(default=b"", repr=False)

    def encode(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if name != "state"}
        return json.dumps({"version": FORMAT_VERSION, **fields}).encode() + b"\n" + self.state

    @classmethod
    def decode(cls, stored: bytes) -> Position | None:
        """`None` for nothing, and for what a later release wrote."""
        header, _, state = stored.partition(b"\n")
        fields = json.loads(header or "{}")
        return cls(**fields, state=state) if fields.pop("version", None) == FORMAT_VERSION else None


class Positions(NamedTuple):
    """Those of all tasks, at the moment of a capture."""

    counts: Mapping[int, int]
    records: Mapping[int, bytes]
    """Each an encoded `Position`, under the key of its `TAKEN`, or a record of a work queue."""

    def encode(self) -> bytes:
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w") as archive:
            archive.writestr(_INDEX, json.dumps({"version": FORMAT_VERSION, "counts": self.counts}))
            for key, record in self.records.items():
                archive.writestr(str(key), record)
        return stream.getvalue()

    @classmethod
    def decode(cls, stored: bytes) -> Positions:
        """Raises `ValueError`, with the reason."""
        try:
            with zipfile.ZipFile(io.BytesIO(stored)) as archive:
                index = json.loads(archive.read(_INDEX))
                if index["version"] != FORMAT_VERSION:
                    raise ValueError(
                        f"it has format {index['version']}, and this release reads {FORMAT_VERSION}"
                    )
                return cls(
                    {int(key): int(value) for key, value in index["counts"].items()},
                    {int(name): archive.read(name) for name in archive.namelist() if name != _INDEX},
                )
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError) as error:
            raise ValueError("it is damaged") from error


class Discrepancy(NamedTuple):
    """At most how many batches a fault has cost. `None` is an unknown number."""

    repeated: int | None = 0
    skipped: int | None = 0

    def worse(self, other: Discrepancy) -> Discrepancy:
        return Discrepancy(*(None if a is None or b is None else max(a, b) for a, b in zip(self, other)))

    def describe(self) -> str:
        if self.repeated is None and self.skipped is None:
            return "an unknown number of batches repeated or skipped"
        parts = [f"{_batches(count)} {verb}" for verb, count in self._asdict().items() if count != 0]
        return " and ".join(parts) or "no batch repeated or skipped"


UNKNOWN = Discrepancy(None, None)


def _batches(count: int | None) -> str:
    if count is None:
        return "an unknown number of batches"
    return f"at most {count:,} {'batch' if count == 1 else 'batches'}"
