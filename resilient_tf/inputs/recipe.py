"""What the ops of an input pipeline tell of it. They may lie in a graph or in a function."""

from __future__ import annotations

import hashlib
import re
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from ..runtime import compat
from ..runtime.compat import tf

# Where the two seeds are among the inputs.
_SEEDS = {r"Shuffle\w*Dataset": 2, r"(Experimental)?RandomDataset": 0, r"SamplingDataset": 2}
_PYTHON = re.compile(r"PyFunc|EagerPyFunc")
_MAPS = re.compile(r"(Parallel|Experimental)?Map")
_FILES = re.compile(r"TFRecord|TextLine|FixedLength|CSV|ReaderRead|ReadFile|MatchingFiles")
BATCHES = re.compile(r"(Padded|Parallel|MapAnd|ExperimentalMapAnd)?BatchDataset")
# Serialising these writes files, or takes all the data along.
_NOT_TO_SERIALISE = re.compile(r"Cache|Snapshot|DataService")
# They differ between two builds of the same pipeline.
_NAMING_ATTRIBUTES = ("metadata", "token", "shared_name")


class Recipe:
    def __init__(self, nodes: Sequence[Any], end: str, functions: Mapping[str, Any]) -> None:
        """`end` names the node that gives the batches, and `functions` has all that the nodes call."""
        self._nodes = {node.name: node for node in nodes}
        self.end = self._nodes[end]
        called = list(_bodies(nodes, functions, set()))
        self.types = {node.op for each in (nodes, *called) for node in each}
        self.digest = _digest(node for each in (nodes, *called) for node in each)
        self.reads_files = any(map(_FILES.search, self.types))
        self.unseeded = [node.name for node in _unseeded(nodes)]
        """The constants that leave a shuffle to chance. Given values, they fix it."""
        choosing = _bodies([node for node in nodes if not _MAPS.match(node.op)], functions, set())
        self.is_exact = not (
            any(map(_unseeded, called))
            or any(map(compat.is_sloppy, nodes))
            or "RandomShuffle" in self.types
            or any(node.op.startswith(("Random", "Multinomial")) for body in choosing for node in body)
        )
        """Whether, once seeded, it gives its records in one order."""
        has_records = self.reads_files or "TensorSliceDataset" in self.types
        has_foreign_source = any("Dataset" in each and not hasattr(tf.raw_ops, each) for each in self.types)
        self.may_be_stream = (
            "GeneratorDataset" in self.types
            or has_foreign_source
            or (any(map(_PYTHON.match, self.types)) and not has_records)
        )
        """Whether only trying tells if it gives the same again."""
        self.may_serialise = not any(map(_NOT_TO_SERIALISE.search, self.types))
        self.is_endless = self.is_endless_at(self.end)
        self.is_one_epoch = not self.may_be_stream and all(self.epochs(node) in (1, None) for node in nodes)

    @property
    def has_sloppy_options(self) -> bool:
        return any(map(compat.turns_order_off, self._nodes.values()))

    def constant(self, node: Any, index: int) -> int | None:
        """The value of one of the node's inputs, unless it is fed or computed."""
        return _constant(self._nodes, node, index)

    def strings(self) -> list[np.ndarray]:
        """Its constant texts, among which are the names of its files."""
        constants = [node.attr["value"].tensor for node in self._nodes.values() if node.op == "Const"]
        return [tf.make_ndarray(each) for each in constants if each.dtype == tf.string.as_datatype_enum]

    def buffered_batches(self, rows: int) -> float:
        """How much its shuffles hold, for batches of this many rows."""
        shuffles = [node for node in self._nodes.values() if node.op.startswith("Shuffle")]
        return sum(
            (_constant(self._nodes, node, 1) or 0) / (1 if self._is_batched(node) else rows)
            for node in shuffles
        )

    def datasets_into(self, node: Any) -> list[Any]:
        sources = (self._nodes.get(_node_name(each)) for each in node.input if not each.startswith("^"))
        return [
            each for each in sources if each is not None and ("Dataset" in each.op or each.op == "Identity")
        ]

    def _is_batched(self, node: Any) -> bool:
        return bool(BATCHES.match(node.op)) or any(map(self._is_batched, self.datasets_into(node)))

    def epochs(self, node: Any) -> int | None:
        """For a repeat. A count that is fed may be any."""
        index = {"RepeatDataset": 1, "ShuffleAndRepeatDataset": 4, "ShuffleAndRepeatDatasetV2": 4}.get(
            node.op
        )
        return None if index is None else _constant(self._nodes, node, index) or 0

    def is_endless_at(self, node: Any) -> bool:
        if (self.epochs(node) or 0) < 0:
            return True
        if node.op == "TakeDataset" and (_constant(self._nodes, node, 1) or 0) >= 0:
            return False
        return (all if node.op == "ZipDataset" else any)(map(self.is_endless_at, self.datasets_into(node)))


def _node_name(node_input: str) -> str:
    return node_input.lstrip("^").partition(":")[0]


def _constant(nodes: Mapping[str, Any], node: Any, index: int) -> int | None:
    source = nodes.get(_node_name(node.input[index]))
    return int(tf.make_ndarray(source.attr["value"].tensor)) if source and source.op == "Const" else None


def _bodies(nodes: Sequence[Any], functions: Mapping[str, Any], seen: set[str]) -> Iterator[Sequence[Any]]:
    for node in nodes:
        for name in (node.op, *compat.function_names(node)):
            if name in functions and name not in seen:
                seen.add(name)
                yield functions[name].node_def
                yield from _bodies(functions[name].node_def, functions, seen)


def _unseeded(nodes: Sequence[Any]) -> list[Any]:
    by_name = {node.name: node for node in nodes}
    return [
        by_name[_node_name(node.input[index + 1])]
        for node in nodes
        for pattern, index in _SEEDS.items()
        if re.match(pattern, node.op)
        and _constant(by_name, node, index) == _constant(by_name, node, index + 1) == 0
    ]


def _digest(nodes: Iterator[Any]) -> str:
    digest = hashlib.sha256()
    for node in nodes:
        digest.update(node.op.encode() if hasattr(tf.raw_ops, node.op) else b"?")
        for name in sorted(node.attr):
            value = node.attr[name]
            names_functions = value.HasField("func") or (value.HasField("list") and value.list.func)
            if not (names_functions or name.startswith("_") or name in _NAMING_ATTRIBUTES):
                digest.update(name.encode() + value.SerializeToString())
    return digest.hexdigest()
