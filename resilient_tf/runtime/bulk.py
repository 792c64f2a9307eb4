"""Graphs of ours with a few ops for each of very many variables."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np

from . import compat
from .compat import tf
from .connection import Connection
from .graph_copy import SCOPE
from .model import Variable


class BulkGraph:
    """Its nodes go straight to the native graph. Python's op objects would take a second for each 3,000.

    Add the nodes, call `finish`, and then `run` it.
    """

    def __init__(self) -> None:
        self._native, self._stand_ins = tf.Graph(), tf.Graph()
        self._nodes = tf.GraphDef(versions=self._native.graph_def_versions)
        self._constants: dict[Any, str] = {}

    def add(self, kind: str, device: str, inputs: Iterable[str] = (), **attributes: Any) -> str:
        """Returns the node's name. An attribute is a type, a whole number or a flag."""
        node = self._nodes.node.add(name=f"{SCOPE}/{len(self._nodes.node)}", op=kind, device=device)
        node.input.extend(inputs)
        for name, value in attributes.items():
            if isinstance(value, tf.DType):
                node.attr[name].type = value.as_datatype_enum
            else:
                setattr(node.attr[name], "b" if isinstance(value, bool) else "i", value)
        return str(node.name)

    def constant(self, value: Any, device: str) -> str:
        """A whole number, or a tuple of them."""
        if (value, device) not in self._constants:
            self._constants[value, device] = self.add("Const", device, dtype=tf.int32)
            self._nodes.node[-1].attr["value"].tensor.CopyFrom(tf.make_tensor_proto(np.int32(value)))
        return self._constants[value, device]

    def alias(self, variable: Variable, device: str) -> str:
        """It has the variable's name, for TensorFlow's messages."""
        node = self._nodes.node.add()
        node.CopyFrom(variable.op.node_def)
        node.device = device
        node.ClearField("input")
        node.attr.pop("_class", None)
        return variable.name

    def value(self, variable: Variable, device: str) -> str:
        handle = self.alias(variable, device)
        return (
            self.add("ReadVariableOp", device, [handle], dtype=variable.dtype)
            if variable.is_resource
            else handle
        )

    def flat(self, value: str, dtype: Any, device: str) -> str:
        return self.add("Reshape", device, [value, self.constant((-1,), device)], T=dtype)

    def joined(self, vectors: list[str], dtype: Any, device: str) -> str:
        if len(vectors) == 1:
            return vectors[0]
        return self.add("ConcatV2", device, [*vectors, self.constant(0, device)], T=dtype, N=len(vectors))

    def tensor(self, name: str, dtype: Any) -> Any:
        """For a feed or a fetch. A session goes by the name alone."""
        with self._stand_ins.as_default():
            return tf.placeholder(dtype, name=name)

    def finish(self) -> None:
        compat.import_natively(self._native, self._nodes, {})
        del self._nodes

    def run(self, connection: Connection, fetches: list[Any], feed_dict: Any = None) -> Any:
        return connection.run_side(self._native, fetches, feed_dict, by_name=True)
