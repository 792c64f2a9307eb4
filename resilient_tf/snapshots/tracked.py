"""Which variables are snapshotted by their changed rows, and how those are cut into blocks."""

from __future__ import annotations

import dataclasses
import re
from typing import Callable

from ..checkpoint.bundle.tensors import volume
from ..checkpoint.contents import Contents
from ..runtime.compat import tf
from ..runtime.model import Model, Variable

LEAST_BYTES = 1 << 20
LEAST_TOTAL_BYTES = 32 << 20
"""Less than this is copied whole in next to no time."""
# A block's fingerprint takes 8 bytes of the server's memory.
_LEAST_BLOCK_BYTES = 128
_MOST_ROW_BYTES = 4 << 20
_TYPES = tf.float16, tf.float32, tf.float64, tf.int32, tf.int64
_SPARSE_UPDATE = re.compile(r"(Resource)?(Scatter|SparseApply|StridedSliceAssign)")


@dataclasses.dataclass(frozen=True, eq=False)
class Tracked:
    """A variable as a list of blocks: single rows, or a few short ones. Its last row pads the last block."""

    number: int
    variable: Variable
    shape: tuple[int, ...]
    task: str
    device: str
    is_dense: bool
    """Whether steps write all of it, so that a scan would be wasted."""
    is_copied_on_read: bool
    is_saved: bool

    @property
    def name(self) -> str:
        return self.variable.name

    @property
    def row_values(self) -> int:
        return volume(self.shape[1:])

    @property
    def block_rows(self) -> int:
        return -(-_LEAST_BLOCK_BYTES // (self.row_values * int(self.variable.dtype.size)))

    @property
    def block_values(self) -> int:
        return self.block_rows * self.row_values

    @property
    def block_bytes(self) -> int:
        return self.block_values * int(self.variable.dtype.size)

    @property
    def blocks(self) -> int:
        return -(-self.shape[0] // self.block_rows)

    @property
    def takes_rows(self) -> bool:
        """Writing a few rows of any other resource variable would make each of the script's reads a copy."""
        return self.is_copied_on_read or not self.variable.is_resource


def find_large(model: Model, contents: Contents, host_of: Callable[[str], str | None]) -> list[Tracked]:
    """The servers' large variables that a snapshot can keep apart from the rest."""
    layout, parts = contents.layout(contents.saver), contents.parts(contents.saver)
    restored_otherwise = {entry.key for part in parts if part.variable is None for entry in part.entries}
    plain = {entry.variable for entry in layout.entries} & {part.variable for part in parts}
    plain -= {entry.variable for entry in layout.entries if entry.key in restored_otherwise}
    plain -= {entry.variable for entries in layout.native.values() for entry in entries}
    dense = {each for op in model.updates if not _SPARSE_UPDATE.match(op.type) for each in model.writers[op]}
    found = []
    for number, each in enumerate(model.state):
        host, device = host_of(each.task), model.device_of(each.op)
        if (
            (each in plain or (each.trainable and each.op not in layout.covered))
            and each.shape
            and each.dtype in _TYPES
            and LEAST_BYTES <= each.nbytes <= _MOST_ROW_BYTES * each.shape[0]
            and host is not None
            and tf.DeviceSpec.from_string(device).device_type in (None, "CPU")
        ):
            facts = each.op in dense, each.op in model.copied_on_read, each in plain
            found.append(Tracked(number, each, each.shape, host, device, *facts))
    return found
