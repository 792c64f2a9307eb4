"""Which ops change trained state, or have another effect that a look at a step must not have."""

from __future__ import annotations

import re
from typing import Any, Iterable

from ..runtime.graphs import source_of

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_CHANGES_VARIABLE = re.compile(
    r"Assign|(Resource)?(Sparse)?Apply|ResourceScatter|Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)$"
    r"|(Resource)?(CountUpTo|StridedSliceAssign)|DestroyResource"
)
_CHANGES_OTHER_STATE = re.compile(
    r"LookupTable(Insert|Remove|Import)|InitializeTable|Queue(Enqueue|Close)|Barrier|\w*Accumulator(Apply|Take|Set)"
    r"|\w*Stage$|Save|MergeV2Checkpoints|Write(File|\w*Summary)|MakeIterator|Collective"
)


def ops_with_effects(graph: Any, ops: Iterable[Any]) -> list[Any]:
    functions: dict[str, Any] = {}

    def calls_for_effect(node: Any, seen: set[str]) -> bool:
        called = {each.name for attr in node.attr.values() for each in (attr.func, *attr.list.func)} - seen
        if called and not functions:
            functions.update((each.signature.name, each) for each in graph.as_graph_def().library.function)
        seen |= called
        return any(
            _CHANGES_VARIABLE.match(inner.op)
            or _CHANGES_OTHER_STATE.match(inner.op)
            or calls_for_effect(inner, seen)
            for name in called & functions.keys()
            for inner in functions[name].node_def
        )

    def has_effect(op: Any) -> bool:
        if _CHANGES_VARIABLE.match(op.type):
            return bool(source_of(op.inputs[0]).type != "TemporaryVariable")
        # An op of the user's own that takes a variable by reference is there to change it.
        by_reference = any(argument.is_ref for argument in op.op_def.input_arg)
        if by_reference and not op.type.startswith(("Ref", "IsVariable")):
            return any(source_of(tensor).type in VARIABLES for tensor in op.inputs) or _changes_other(op)
        return _changes_other(op) or calls_for_effect(op.node_def, {""})

    return [op for op in ops if has_effect(op)]


def _changes_other(op: Any) -> bool:
    return bool(_CHANGES_OTHER_STATE.match(op.type))
