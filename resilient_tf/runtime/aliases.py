"""Reaching the user's variables from a graph of our own."""

from __future__ import annotations

import threading
from typing import Any, Callable, Iterable, Mapping

import numpy as np

from . import graphs
from .compat import tf
from .connection import Connection
from .model import Model, Variable

CONTAINER = "resilient-tf"
"""Where a server keeps resources of our own."""


def alias(variable: Variable) -> Any:
    """A reference or handle, in the default graph, to the memory of `variable`."""
    op = variable.op
    make = tf.raw_ops.VarHandleOp if variable.is_resource else tf.raw_ops.VariableV2
    return make(
        dtype=variable.dtype,
        shape=tf.TensorShape(op.get_attr("shape")),
        container=graphs.attribute(op, "container", ""),
        shared_name=graphs.attribute(op, "shared_name") or op.name,
    )


def alias_of_op(op: Any, device: str) -> Any:
    """The same shared queue, accumulator or table, in the default graph."""
    return copy_of(op, device).outputs[0]


def copy_of(op: Any, device: str, given: Mapping[Any, Any] | None = None) -> Any:
    """The op and all that it needs, in the default graph. `given` has stand-ins for some of its tensors."""
    stops = {tensor.op for tensor in given or ()}
    ops = [each for each in graphs.upstream([op], stop_at=stops.__contains__) if each not in stops]
    nodes = tf.GraphDef(node=[each.node_def for each in ops])
    for node in nodes.node:
        node.attr.pop("_class", None)
        node.device = device
        if "shared_name" in node.attr and not node.attr["shared_name"].s:
            node.attr["shared_name"].s = node.name.encode()
    stand_ins = {tensor.name: stand_in for tensor, stand_in in (given or {}).items()}
    return tf.import_graph_def(nodes, stand_ins, return_elements=[op.name])[0]


def shape_of(variable: Variable, handle: Any) -> Any:
    """The real one, which an assignment may have changed."""
    return (tf.raw_ops.VariableShape if variable.is_resource else tf.raw_ops.Shape)(
        input=handle, out_type=tf.int64
    )


def value_of(variable: Variable, handle: Any) -> Any:
    return (
        tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype) if variable.is_resource else handle
    )


def is_initialised(variable: Variable, handle: Any) -> Any:
    if variable.is_resource:
        return tf.raw_ops.VarIsInitializedOp(resource=handle)
    return tf.raw_ops.IsVariableInitialized(ref=handle)


def _total(variable: Variable, handle: Any) -> Any:
    # A sum is NaN if any term is, and needs no copy of the variable.
    return tf.reduce_sum(value_of(variable, handle))


class Inspector:
    """Asks the cluster about variables. Each question keeps its small graph for the next time."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._questions: dict[Any, tuple[Any, list[Any]]] = {}
        self._lock = threading.Lock()

    def live(self, connection: Connection, variables: Iterable[Variable]) -> set[Variable]:
        """Those that hold a value."""
        return {each for each, answer in self._ask(connection, variables, is_initialised).items() if answer}

    def with_nan(self, connection: Connection, variables: Iterable[Variable]) -> list[Variable]:
        floats = [each for each in variables if each.dtype.is_floating]
        return [
            each for each, total in self._ask(connection, floats, _total).items() if np.isnan(float(total))
        ]

    def values(self, connection: Connection, variables: Iterable[Variable]) -> dict[Variable, Any]:
        return self._ask(connection, variables, value_of)

    def _ask(
        self, connection: Connection, variables: Iterable[Variable], question: Callable[[Variable, Any], Any]
    ) -> dict[Variable, Any]:
        asked = tuple(sorted(set(variables), key=lambda variable: variable.name))
        if not asked:
            return {}
        with self._lock:
            if (asked, question) not in self._questions:
                graph, answers = tf.Graph(), []
                with graph.as_default():
                    for variable in asked:
                        with graph.device(self._model.device_of(variable.op)):
                            answers.append(question(variable, alias(variable)))
                self._questions[asked, question] = graph, answers
            graph, answers = self._questions[asked, question]
        return dict(zip(asked, connection.run_side(graph, answers)))
