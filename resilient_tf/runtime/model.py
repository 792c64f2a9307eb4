"""The state that a graph holds, and the ops that write it."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import json
import re
from typing import Any

from . import compat, graphs, writes
from .compat import tf

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_TABLES = ("MutableHashTableV2", "MutableHashTableOfTensorsV2", "MutableDenseHashTableV2")
ASSIGNMENTS = ("Assign", "AssignVariableOp")


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    op: Any
    dtype: Any
    shape: tuple[int, ...] | None
    """`None` if it is not fully known."""
    local: bool
    trainable: bool

    @property
    def name(self) -> str:
        return str(self.op.name)

    @property
    def task(self) -> str:
        return graphs.task_of(self.op.device)

    @property
    def is_resource(self) -> bool:
        return bool(self.op.type == "VarHandleOp")

    @property
    def nbytes(self) -> int:
        """0 where the graph does not tell: unknown shapes and strings."""
        if self.shape is None or self.dtype in (tf.string, tf.variant):
            return 0
        size = int(self.dtype.size)
        for length in self.shape:
            size *= length
        return size

    def describe(self) -> str:
        shape = "of any shape" if self.shape is None else list(self.shape)
        return f"{self.dtype.name} {shape} on {self.task or 'the default device'}"


class Model:
    """What a graph holds. Reading it takes time linear in the graph."""

    def __init__(self, graph: Any, global_step: Any = None) -> None:
        self.graph = graph
        self._ops_by_type: dict[str, list[Any]] = collections.defaultdict(list)
        self._ops_read = 0
        self.devices: set[str] = set()
        self.variables: dict[Any, Variable] = {}
        self._read_new_ops()
        self._read_holders()
        self.step_tensor = self._find_step(global_step)
        self.step = None if self.step_tensor is None else self.variable_behind(self.step_tensor)
        self.assigned_devices: dict[str, str] = {}
        """By op name, once a session has told."""
        self._read_writers()

    def catch_up(self) -> None:
        """Takes in the ops that the script has added. Each attribute is replaced whole."""
        if any(compat.is_handle(each) for op in self._read_new_ops() for each in (*op.inputs, *op.outputs)):
            self._read_holders()
            self._read_writers()

    def _read_new_ops(self) -> list[Any]:
        new, by_type = self.graph.get_operations()[self._ops_read :], self._ops_by_type.copy()
        for op in new:
            by_type[op.type].append(op)
        self._ops_by_type, self._ops_read = by_type, self._ops_read + len(new)
        self.devices = self.devices | {op.device for op in new}
        return list(new)

    def _read_holders(self) -> None:
        self.variables = {**self._read_variables(), **self.variables}
        self.tables = self.ops_of_type(*_TABLES)

    def _read_writers(self) -> None:
        graph = self.graph
        self.writers = writes.find_writers(graph, [*self.variables, *self.tables, *self.custom_resources])
        """For each op that may write a variable or a table, the ops of those."""
        declared = [
            *graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES),
            *graph.get_collection(tf.GraphKeys.LOCAL_VARIABLES),
        ]
        self.initialisers = {getattr(each, "initializer", None) for each in declared}
        self.updates = {
            op
            for op, targets in self.writers.items()
            if op not in self.initialisers and writes.is_update(op, targets)
        }
        """The writers that build on the old value or take input. The others overwrite."""
        self.locals = {op for op, variable in self.variables.items() if variable.local}
        self.weights = {op for op, each in self.variables.items() if each.trainable or each is self.step}
        self.trained = self.weights | {target for op in self.updates for target in self.writers[op]}
        """The variables and tables that training may have changed."""
        sparse_uses = self.ops_matching(r"Resource(Gather|Scatter|SparseApply)")
        self.copied_on_read = {graphs.source_of(op.inputs[0]) for op in sparse_uses}
        """Once a resource variable has been used sparsely, each dense read copies all of it."""

    def device_of(self, op: Any) -> str:
        return self.assigned_devices.get(op.name, str(op.device))

    def ops_of_type(self, *types: str) -> list[Any]:
        return [op for name in types for op in self._ops_by_type.get(name, ())]

    def ops_matching(self, pattern: Any) -> list[Any]:
        return self.ops_of_type(*(name for name in self._ops_by_type if re.match(pattern, name)))

    @property
    def custom_resources(self) -> list[Any]:
        """Those that a library's own ops make. They may hold anything."""
        ops = self.ops_of_type(*(name for name in self._ops_by_type if not hasattr(tf.raw_ops, name)))
        return [op for op in ops if not op.inputs and any(each.dtype == tf.resource for each in op.outputs)]

    def variable_behind(self, tensor: Any) -> Variable | None:
        """The variable that `tensor` is, reads or is the handle of."""
        op = graphs.source_of(tensor)
        if op.type == "ReadVariableOp":
            op = graphs.source_of(op.inputs[0])
        return self.variables.get(op)

    @property
    def state(self) -> list[Variable]:
        """The variables that training builds up: all but the local ones."""
        return [variable for variable in self.variables.values() if not variable.local]

    @property
    def trains(self) -> bool:
        has_train_op = self.graph.get_collection(tf.GraphKeys.TRAIN_OP)
        return bool(has_train_op or self.updates.intersection(self.writers_of_state()))

    @property
    def is_assigned_weights(self) -> bool:
        """Whether the script can set a weight to a value of its own, as an optimizer in Python would."""
        return any(
            op not in self.initialisers and self.weights.intersection(targets) and not writes.is_restore(op)
            for op, targets in self.writers.items()
        )

    def manifest(self) -> dict[str, str]:
        return {variable.name: variable.describe() for variable in self.state}

    def signature(self) -> str:
        return hashlib.sha256(json.dumps(self.manifest(), sort_keys=True).encode()).hexdigest()[:16]

    def writers_of_state(self) -> list[Any]:
        return [writer for writer, targets in self.writers.items() if not self.locals.issuperset(targets)]

    def _read_variables(self) -> dict[Any, Variable]:
        def collected(key: str) -> set[Any]:
            return {getattr(each, "op", None) for each in self.graph.get_collection(key)}

        local = collected(tf.GraphKeys.LOCAL_VARIABLES) - collected(tf.GraphKeys.GLOBAL_VARIABLES)
        trainable = collected(tf.GraphKeys.TRAINABLE_VARIABLES)
        variables = {}
        for op in self.ops_of_type(*_VARIABLES):
            shape = tf.TensorShape(op.get_attr("shape"))
            known = tuple(shape.as_list()) if shape.is_fully_defined() else None
            variables[op] = Variable(op, op.get_attr("dtype"), known, op in local, op in trainable)
        return variables

    def _find_step(self, given: Any) -> Any:
        step = tf.train.get_global_step(self.graph) if given is None else given
        return None if step is None else self.graph.as_graph_element(step)


def is_shared(table: Any) -> bool:
    """Whether a table or a queue outlives the session that made it."""
    return bool(graphs.attribute(table, "shared_name") or graphs.attribute(table, "use_node_name_sharing"))
