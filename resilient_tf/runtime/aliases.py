"""Reaching the user's variables from a graph of our own."""

from __future__ import annotations

import collections
import threading
from typing import Any, Callable, Iterable, Mapping

import numpy as np

from . import graphs
from .bulk import BulkGraph
from .compat import tf
from .connection import Connection
from .model import Model, Variable

CONTAINER = "resilient-tf"
"""Where a server keeps resources of our own."""
_Question = Callable[[BulkGraph, Variable, str], str]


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


class Inspector:
    """Asks the cluster about variables. Each question keeps its graph for the next time."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._questions: dict[Any, tuple[BulkGraph, list[Any], list[Variable]]] = {}
        self._lock = threading.Lock()

    def live(self, connection: Connection, variables: Iterable[Variable]) -> set[Variable]:
        """Those that hold a value."""
        answers = self._ask(connection, variables, _is_live, tf.bool)
        return {each for each, answer in answers.items() if answer}

    def with_nan(self, connection: Connection, variables: Iterable[Variable]) -> list[Variable]:
        floats = [each for each in variables if each.dtype.is_floating]
        return [
            each
            for each, total in self._ask(connection, floats, _total, tf.float32).items()
            if np.isnan(total)
        ]

    def values(self, connection: Connection, variables: Iterable[Variable]) -> dict[Variable, Any]:
        return self._ask(connection, variables, BulkGraph.value, None)

    def _ask(
        self, connection: Connection, variables: Iterable[Variable], question: _Question, scalar_type: Any
    ) -> dict[Variable, Any]:
        """Answers that are scalars of one type come in one tensor from each device."""
        asked = frozenset(variables)
        if not asked:
            return {}
        with self._lock:
            if (asked, question) not in self._questions:
                self._questions[asked, question] = self._build(asked, question, scalar_type)
            graph, fetches, order = self._questions[asked, question]
        answers = graph.run(connection, fetches)
        return dict(zip(order, answers if scalar_type is None else np.concatenate(answers)))

    def _build(
        self, asked: Iterable[Variable], question: _Question, scalar_type: Any
    ) -> tuple[BulkGraph, list[Any], list[Variable]]:
        graph, fetches, by_device = BulkGraph(), [], collections.defaultdict(list)
        for each in sorted(asked, key=lambda variable: variable.name):
            by_device[self._model.device_of(each.op)].append(each)
        for device, members in by_device.items():
            answers = [question(graph, each, device) for each in members]
            if scalar_type is None:
                fetches += [graph.tensor(name, each.dtype) for name, each in zip(answers, members)]
            else:
                stacked = graph.add("Pack", device, answers, T=scalar_type, N=len(answers))
                fetches.append(graph.tensor(stacked, scalar_type))
        graph.finish()
        return graph, fetches, [each for members in by_device.values() for each in members]


def _is_live(graph: BulkGraph, variable: Variable, device: str) -> str:
    handle = graph.alias(variable, device)
    if variable.is_resource:
        return graph.add("VarIsInitializedOp", device, [handle])
    return graph.add("IsVariableInitialized", device, [handle], dtype=variable.dtype)


def _total(graph: BulkGraph, variable: Variable, device: str) -> str:
    # A sum is NaN if any term is, and needs no copy of the variable.
    values = graph.flat(graph.value(variable, device), variable.dtype, device)
    total = graph.add("Sum", device, [values, graph.constant(0, device)], T=variable.dtype)
    return graph.add("Cast", device, [total], SrcT=variable.dtype, DstT=tf.float32)
