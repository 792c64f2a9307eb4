"""Records a task's training steps with no help from its program, so that stock TensorFlow is measured alike.

A step is a call of `Session.run` that advances the global step or applies a gradient. The global step
rides along as one more fetch, so watching costs no round trip and adds nothing to the graph.
"""

from __future__ import annotations

import functools
import itertools
import time
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..runtime.compat import tf
from .journal import Gate, Journal

_INCREMENTS = ("AssignAdd", "AssignAddVariableOp")
_UPDATES = (
    "Apply",
    "SparseApply",
    "ScatterSub",
    "ResourceApply",
    "ResourceSparseApply",
    "ResourceScatterAdd",
)


class _Reading(NamedTuple):
    """The tensor that tells the global step, and what to add for its value before and after the step."""

    tensor_name: str | None
    before: int = 0
    after: int = 0


def _leaves(fetches: Any) -> list[Any]:
    """Like `nest.flatten`, which cannot sort the hooks that a monitored session uses as keys."""
    if isinstance(fetches, Mapping):
        fetches = list(fetches.values())
    if isinstance(fetches, (list, tuple)):
        return [leaf for each in fetches for leaf in _leaves(each)]
    return [fetches]


def _ancestors(op: Any) -> set[Any]:
    found, pending = {op}, [op]
    while pending:
        current = pending.pop()
        parents = {*(tensor.op for tensor in current.inputs), *current.control_inputs} - found
        found |= parents
        pending += parents
    return found


def _is_update(op: Any) -> bool:
    return bool(op.type.startswith(_UPDATES) or op.type.endswith("ApplyGradient"))


def _global_step(graph: Any) -> Any:
    named = [v for v in graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES) if v.name == "global_step:0"]
    return next(iter(graph.get_collection(tf.GraphKeys.GLOBAL_STEP) + named), None)


def _reading_for(fetched: Any) -> _Reading | None:
    """How to read the global step along with this op, or None if running it is not a step."""
    graph, ops = fetched.graph, _ancestors(fetched)
    if any("AccumulatorTakeGradient" in op.type for op in ops):
        return None  # SyncReplicasOptimizer's own thread, which applies what the workers' steps sent.
    increments = [op for op in ops if op.type in _INCREMENTS]
    updates = any(map(_is_update, ops))
    if not increments and not updates:
        return None
    variable = _global_step(graph)
    if variable is None:
        return _Reading(None) if updates else None
    plain = graph.as_graph_element(variable).name
    increment = next((op for op in increments if op.inputs[0].op is variable.op), None)
    if increment is None:
        return _Reading(plain) if updates else None
    if increment.outputs:
        return _Reading(increment.outputs[0].name, before=-1)
    for reader in increment.inputs[0].consumers():
        if reader.type == "ReadVariableOp" and reader.control_inputs == [increment]:
            return _Reading(reader.outputs[0].name, before=-1)
    # An increment that waits for the update comes after the plain read. Otherwise either may come first.
    return _Reading(plain, after=1 if any(map(_is_update, _ancestors(increment))) else 0)


class _Readings:
    """Remembers the answer for each op. It holds only names, so that graphs can be freed."""

    def __init__(self) -> None:
        self._known: Any = weakref.WeakKeyDictionary()

    def find(self, graph: Any, fetches: Any) -> _Reading | None:
        known = self._known.setdefault(graph, {})
        readings = []
        try:
            for fetch in _leaves(fetches):
                element = graph.as_graph_element(fetch) if isinstance(fetch, (str, tf.Variable)) else fetch
                op = getattr(element, "op", element)
                if isinstance(op, tf.Operation) and op.graph is graph:
                    if op.name not in known:
                        known[op.name] = _reading_for(op)
                    readings.append(known[op.name])
        except (KeyError, TypeError, ValueError):
            return None  # A bad fetch, which TensorFlow reports in its own words.
        return max(filter(None, readings), key=lambda each: each.after - each.before, default=None)


def watch_steps(journal: Journal, gate: Gate) -> None:
    plain_run, plain_make_callable = tf.Session.run, tf.Session.make_callable
    readings = _Readings()
    own_count = itertools.count(1)

    @functools.wraps(plain_run)
    def run(session: Any, fetches: Any, *args: Any, **kwargs: Any) -> Any:
        reading = readings.find(session.graph, fetches)
        if reading is None:
            return plain_run(session, fetches, *args, **kwargs)
        started = time.time()
        values, step = plain_run(session, (fetches, reading.tensor_name or ()), *args, **kwargs)
        if reading.tensor_name:
            before, after = int(step) + reading.before, int(step) + reading.after
        else:
            before, after = None, next(own_count)
        journal.write("step", (started, time.time(), before, after))
        gate.pass_with(after)
        return values

    @functools.wraps(plain_make_callable)
    def make_callable(session: Any, fetches: Any, feed_list: Any = None, accept_options: bool = False) -> Any:
        if readings.find(session.graph, fetches) is None:
            return plain_make_callable(session, fetches, feed_list, accept_options)
        return lambda *fed, **options: session.run(fetches, dict(zip(feed_list or (), fed)), **options)

    tf.Session.run, tf.Session.make_callable = run, make_callable
