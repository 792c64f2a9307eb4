"""What a Saver saves and restores, read from its ops.

Reading the graph, not the Saver object, covers subclasses, imported meta graphs, custom saveables and
`init_from_checkpoint` alike.
"""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Iterable, Mapping

from ..runtime import graphs
from ..runtime.compat import tf
from ..runtime.model import ASSIGNMENTS, Model, Variable, is_shared
from .bundle import Box
from .slices import is_big

_SAVE_OPS = ("SaveV2", "SaveSlices")
_FILE_OPS = (*_SAVE_OPS, "RestoreV2")
# All that a stock Saver puts around those, to name and merge its shards.
_NAMING_OPS = {
    "Const",
    "Identity",
    "MergeV2Checkpoints",
    "NoOp",
    "Pack",
    "PlaceholderWithDefault",
    "Select",
    "SelectV2",
    "ShardedFilename",
    "ShardedFilespec",
    "StaticRegexFullMatch",
    "StringJoin",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """A tensor, and its place in a checkpoint."""

    key: str
    tensor: Any
    variable: Variable | None = None
    """The variable whose whole value it is, if it is one."""
    full_shape: tuple[int, ...] | None = None
    box: Box | None = None
    """Which part of `full_shape` it is, for a partitioned variable."""

    @property
    def nbytes(self) -> int:
        return self.variable.nbytes if self.variable else 0

    def within(self, box: Box) -> Box:
        """Where a box of this tensor lies in the stored one."""
        if self.box is None:
            return box
        return tuple(offset + index for offset, index in zip(self.box[0], box[0])), box[1]


@dataclasses.dataclass(frozen=True, eq=False)
class Assignment:
    """An op that restores something, given values for the tensors of `entries`."""

    op: Any
    entries: tuple[Entry, ...]
    variable: Variable | None = None
    """Set if all that it does is copy its one entry into this variable."""
    private: bool = False
    """Whether what it restores dies with the session, as an iterator does."""

    @property
    def needs_files(self) -> bool:
        """Variants cannot be fed, so TensorFlow has to read them itself."""
        return any(entry.tensor.dtype == tf.variant for entry in self.entries)


def _strings(tensor: Any) -> list[str]:
    return [os.fsdecode(text) for text in graphs.constant(tensor).ravel()]


def _entry(key: str, spec: str, tensor: Any, variable: Variable | None) -> Entry:
    """Reads a slice specification such as `10 4 5,5:-`: the full shape, then an extent for each axis."""
    if not spec:
        return Entry(key, tensor, variable)
    *lengths, extents = spec.split(" ")
    shape = tuple(map(int, lengths))
    pairs = [
        (0, length) if extent == "-" else tuple(map(int, extent.split(",")))
        for extent, length in zip(extents.split(":"), shape)
    ]
    return Entry(key, tensor, variable, shape, (tuple(p[0] for p in pairs), tuple(p[1] for p in pairs)))


class SaveLayout:
    def __init__(self, model: Model, saver: Any = None, in_process: bool = False) -> None:
        self._in_process = in_process
        self.entries: list[Entry] = []
        self.native: dict[Any, list[Entry]] = {}
        """Save ops that have to run: variants cannot be fetched, nor private variables sliced."""
        self.covered: set[Any] = set()
        """The variable and table ops whose state is saved."""
        self.contents: set[Any] = set()
        """Equal for two Savers that store the same things under the same names."""
        self.unknown = None if saver is None else _unknown_part(model.graph, saver)
        """What the Saver does that we cannot do in its place, if anything. The rest is then empty."""
        if saver is not None and self.unknown is None:
            for op in _saving_ops(model.graph, saver.saver_def):
                if op.type in _SAVE_OPS:
                    self._add(model, op)

    def _add(self, model: Model, op: Any) -> None:
        _, keys, specs, *tensors = op.inputs
        entries = [
            _entry(key, spec, tensor, model.variable_behind(tensor))
            for key, spec, tensor in zip(_strings(keys), _strings(specs), tensors)
        ]
        self.covered.update(entry.variable.op for entry in entries if entry.variable)
        self.contents.update((entry.key, entry.box, entry.variable) for entry in entries)
        exports = [graphs.source_of(tensor) for tensor in tensors]
        self.covered.update(graphs.source_of(each.inputs[0]) for each in exports if is_export(each))
        if any(
            each.tensor.dtype == tf.variant or (self._in_process and is_big(each.variable))
            for each in entries
        ):
            self.native[op] = entries
        else:
            self.entries += entries


def _saving_ops(graph: Any, definition: Any) -> list[Any]:
    end = graph.as_graph_element(definition.save_tensor_name).op
    return graphs.upstream([end], stop_at=lambda op: op.type in _SAVE_OPS)


def _unknown_part(graph: Any, saver: Any) -> str | None:
    definition = getattr(saver, "saver_def", None)
    if definition is None:
        return "it has no saver_def"
    saving = _saving_ops(graph, definition)
    filename = graph.as_graph_element(definition.filename_tensor_name)
    for op in [*saving, *graphs.consumers([filename.op], stop_at=lambda op: op.type in _FILE_OPS)]:
        if op.type in _FILE_OPS:
            if any(graphs.constant(tensor) is None for tensor in op.inputs[1:3]):
                return f"{op.name} computes the names of its tensors"
            if any(tensor.dtype == tf.resource for tensor in (*op.inputs, *op.outputs)):
                return f"{op.name} takes a resource, and not its value"
            if op.type in _SAVE_OPS and op.control_inputs:
                return f"it runs {op.control_inputs[0].name} first"
        elif op.type not in _NAMING_OPS and op is not filename.op:
            return f"it runs {op.name}, which is a {op.type}"
    return None if any(op.type in _SAVE_OPS for op in saving) else "it has no save op"


def is_export(op: Any) -> bool:
    return bool(op.type == "LookupTableExportV2")


def assignments(model: Model, ops: Iterable[Any]) -> list[Assignment]:
    """Splits a restore op or an init op into its parts, each with the checkpoint entries that it reads."""
    places: dict[Any, list[tuple[str, str]]] = {}

    def entry(tensor: Any, variable: Variable | None) -> Entry:
        if tensor.op not in places:
            places[tensor.op] = list(zip(_strings(tensor.op.inputs[1]), _strings(tensor.op.inputs[2])))
        key, spec = places[tensor.op][tensor.value_index]
        return _entry(key, spec, tensor, variable)

    found = []
    for op in graphs.ungroup(ops):
        needed = graphs.upstream([op], stop_at=_reads_checkpoint)
        inputs = [tensor for each in needed if not _reads_checkpoint(each) for tensor in each.inputs]
        read = {tensor.name: tensor for tensor in inputs if _reads_checkpoint(tensor.op)}
        variable = None
        if op.type in ASSIGNMENTS and _reads_checkpoint(graphs.source_of(op.inputs[1])) and len(read) == 1:
            variable = model.variable_behind(op.inputs[0])
        entries = tuple(entry(tensor, variable) for tensor in read.values())
        private = any(each.tensor.dtype == tf.variant for each in entries) or (
            op.type == "LookupTableImportV2" and not is_shared(graphs.source_of(op.inputs[0]))
        )
        found.append(Assignment(op, entries, variable, private))
    return found


def _reads_checkpoint(op: Any) -> bool:
    return bool(op.type == "RestoreV2")


def built_in_prefixes(parts: Iterable[Assignment]) -> Mapping[Any, str]:
    """The checkpoint that each restore op reads, where the graph fixes it."""
    readers = {entry.tensor.op for part in parts for entry in part.entries}
    return {op: _strings(op.inputs[0])[0] for op in readers if graphs.constant(op.inputs[0]) is not None}
