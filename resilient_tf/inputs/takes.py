"""Which pipelines a run takes its batches from, and after which ops it has trained on them."""

from __future__ import annotations

import collections
from typing import Any, Callable, Collection, NamedTuple

from ..runtime import compat, graphs
from .iterators import TYPES

_TAKES = ("IteratorGetNext", "QueueDequeue")
_ITERATOR_CHORES = ("MakeIterator", "IteratorToStringHandle", "SerializeIterator", "DeserializeIterator")


class Takes(NamedTuple):
    by_source: dict[Any, list[Any]]
    """For each iterator or queue, the ops that take one batch each."""
    uncounted: dict[Any, str]
    """Why other input cannot be counted, by its op. `None` is an iterator that cannot be told."""
    ends: list[Any]


def find_takes(
    asked: list[Any], fed: Collection[str], writers: Collection[Any], iterator_behind: Callable[[Any], Any]
) -> Takes:
    """`fed` names tensors. `iterator_behind` is given one that holds a string handle, and may not know."""
    ops = graphs.reach(
        asked, lambda op: [*(each.op for each in op.inputs if each.name not in fed), *op.control_inputs]
    )
    by_source: dict[Any, list[Any]] = collections.defaultdict(list)
    uncounted: dict[Any, str] = {}
    for op in ops:
        source = graphs.source_of(op.inputs[0]) if op.type.startswith(_TAKES) else op
        if source is not op and source.type.startswith("IteratorFromStringHandle"):
            source = iterator_behind(source.inputs[0])
        hidden = f"{op.name} takes batches in a loop, a branch or a function"
        if op.type == "Unstage":
            uncounted[op] = f"what {op.name} holds is not recorded"
        elif source is op:
            if op.type not in _ITERATOR_CHORES:
                uncounted.update((each.op, hidden) for each in op.inputs if each.op.type in TYPES)
        elif source is None:
            uncounted[None] = f"{op.name} is fed a handle that this session did not fetch"
        elif compat.is_in_control_flow(op):
            uncounted[source] = hidden
        else:
            by_source[source].append(op)
    for op in ops:
        if op.type == "MakeIterator" and op.inputs[1].op in by_source:
            uncounted[op.inputs[1].op] = f"{op.name} runs together with a take"
    return Takes(dict(by_source), uncounted, _ends(asked, ops, writers))


def _ends(asked: list[Any], ops: list[Any], writers: Collection[Any]) -> list[Any]:
    """The last writes. What is asked for may lie on the worker, a round trip later."""
    writing = [op for op in ops if op in writers or op.type.startswith(_TAKES)]
    before = [each for op in writing for each in (*(tensor.op for tensor in op.inputs), *op.control_inputs)]
    earlier = set(graphs.upstream(before))
    last = [op for op in writing if op not in earlier]
    return asked if not last or any(map(compat.is_in_control_flow, last)) else last
