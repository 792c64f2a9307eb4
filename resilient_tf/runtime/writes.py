"""Which ops write state, read from what they are given. An op that we do not know counts as a writer."""

from __future__ import annotations

import collections
import functools
import re
from typing import Any, Collection, Iterable

from . import compat, graphs
from .compat import tf

_READS = re.compile(
    r"(_?ReadVariables?Op|ResourceGather(Nd)?|VarIsInitializedOp|IsVariableInitialized|VariableShape"
    r"|DisableCopyOnRead|.*Table(Find|Size|Export)\w*)$"
)
_OVERWRITES = re.compile(
    r"(Assign|AssignVariableOp|(Resource)?(Scatter(Nd)?Update|StridedSliceAssign)|.*Table(Import|Insert)\w*)$"
)
_FORWARDS = re.compile(r"(Ref)?(IdentityN?|Switch|Merge|Enter|Exit|NextIteration)$")
# In a function's body, these take a resource that is no variable and no table.
_OTHER_RESOURCES = re.compile(r".*(Iterator|Queue|TensorArray|Stack|Summary|Dataset)")
# Stateful ops that take no input away when they run twice.
_REPEATABLE = re.compile(
    r"Var|.*Random|.*Normal|Restore|(Eager)?PyFunc|Assert|Print|.*Table|If|While|Case|.*PartitionedCall|Assign"
)


def find_writers(graph: Any, holders: Iterable[Any]) -> dict[Any, list[Any]]:
    """Maps each op that may write one of the holders, which are variable or table ops, to those."""
    writers, functions = collections.defaultdict(list), _Functions(graph)
    # One save op takes every variable.
    handles_of = functools.lru_cache(maxsize=None)(compat.handles_taken_by)
    for holder in holders:
        pending = [holder.outputs[0]]
        seen: set[Any] = set()
        while pending:
            handle = pending.pop()
            for op in set(handle.consumers()) - seen:
                seen.add(op)
                if _FORWARDS.match(op.type):
                    pending += [each for each in op.outputs if compat.is_handle(each)]
                elif not _READS.match(op.type) and handle.name in handles_of(op) and functions.may_write(op):
                    writers[op].append(holder)
    return dict(writers)


def is_update(writer: Any, targets: Collection[Any]) -> bool:
    """Whether running it twice differs from running it once: it builds on the old value, or takes input."""
    if not _OVERWRITES.match(writer.type):
        return True
    pending = collections.deque(tensor.op for tensor in list(writer.inputs)[1:])
    seen = set(pending)
    while pending:
        op = pending.popleft()
        is_repeatable = _REPEATABLE.match(op.type) or _READS.match(op.type)
        if op in targets or (not is_repeatable and compat.definition_of(op.graph, op.type).is_stateful):
            return True
        sources = {tensor.op for tensor in op.inputs} - seen
        seen |= sources
        pending += sources
    return False


def is_restore(writer: Any) -> bool:
    return any(graphs.source_of(tensor).type.startswith("Restore") for tensor in writer.inputs)


class _Functions:
    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._bodies: dict[str, Any] | None = None

    def may_write(self, op: Any) -> bool:
        """True unless the op only calls functions, all of which we can read and none of which writes."""
        definition = compat.definition_of(self._graph, op.type)
        if not any("func" in each.type for each in definition.attr):
            return True
        if self._bodies is None:
            library = self._graph.as_graph_def().library
            self._bodies = {each.signature.name: each.node_def for each in library.function}
        pending, seen = list(compat.function_names(op.node_def)), set()
        while pending:
            name = pending.pop()
            if name not in self._bodies:
                return True
            for node in () if name in seen else self._bodies[name]:
                if node.op in self._bodies:
                    pending.append(node.op)
                elif self._writes(node.op):
                    return True
                pending += compat.function_names(node)
            seen.add(name)
        return False

    def _writes(self, op_type: str) -> bool:
        arguments = compat.definition_of(self._graph, op_type).input_arg
        takes_resource = any(each.type == tf.resource.as_datatype_enum for each in arguments)
        return takes_resource and not (_READS.match(op_type) or _OTHER_RESOURCES.match(op_type))
