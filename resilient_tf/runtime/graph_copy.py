"""The graph that a session really runs: the user's, and ops of ours that nothing ever saves."""

from __future__ import annotations

import contextlib
import itertools
import threading
from typing import Any, Iterable, Iterator

from . import compat
from .compat import tf

SCOPE = "resilient_tf_"


class StandIns:
    """Lets ops that are built in a graph of their own refer to the user's."""

    def __init__(self) -> None:
        self.originals: dict[tuple[str, int], Any] = {}

    def tensor(self, original: Any) -> Any:
        stand_in = tf.placeholder(original.dtype)
        self.originals[stand_in.op.name, 0] = original
        return stand_in

    def op(self, original: Any) -> Any:
        stand_in = tf.no_op()
        self.originals[stand_in.name, compat.CONTROL_SLOT] = original
        return stand_in


class GraphCopy:
    """A session finds ops by name, so the script's own fetches and feeds serve for the copy too.

    Raises:
        ValueError: TensorFlow cannot copy the graph.
    """

    def __init__(self, graph: Any) -> None:
        self.native = tf.Graph()
        """It has no Python objects for its ops, which would take seconds to make."""
        self.functions: dict[str, Any] = {}
        self._graph, self._version = graph, -1
        self._names: set[str] = set()
        self._scopes, self._lock = itertools.count(), threading.Lock()
        self.catch_up()

    def catch_up(self) -> None:
        """Before a run of the script's own. At any other time, its newest ops may be half built."""
        if self._graph.version == self._version:
            return
        with self._lock, compat.while_unchanged(self._graph):
            version, whole = self._graph.version, self._graph.as_graph_def()
            new = whole
            if self._names:
                nodes = [node for node in whole.node if node.name not in self._names]
                new = tf.GraphDef(node=nodes, versions=whole.versions)
                functions = whole.library.function
                new.library.function.extend(f for f in functions if f.signature.name not in self.functions)
            inputs = {each for node in new.node for each in node.input} if self._names else ()
            known = {slot: self._at(*slot) for slot in map(_slot, inputs) if slot[0] in self._names}
            compat.import_natively(self.native, new, known)
            self._names.update(node.name for node in new.node)
            for function in new.library.function:
                self.functions[function.signature.name] = type(function).FromString(
                    function.SerializeToString()
                )
            self._version = version

    @contextlib.contextmanager
    def adding(self, beside: Any = None, functions: Iterable[Any] = ()) -> Iterator[StandIns]:
        """Adds what the block builds, on the device of the op `beside`. `Connection.run_added` runs it."""
        graph, stand_ins = tf.Graph(), StandIns()
        with graph.as_default(), tf.name_scope(f"{SCOPE}{next(self._scopes)}"):
            yield stand_ins
        whole, left_out = graph.as_graph_def(), {name for name, _ in stand_ins.originals}
        new = tf.GraphDef(
            node=[node for node in whole.node if node.name not in left_out], versions=whole.versions
        )
        new.library.function.extend(functions)
        for node in new.node if beside is not None else ():
            node.device = beside.device
            node.attr["_class"].list.s[:] = beside.colocation_groups()
        with self._lock:
            compat.import_natively(self.native, new, stand_ins.originals)

    def _at(self, name: str, index: int) -> Any:
        op = self._graph.get_operation_by_name(name)
        return op if index == compat.CONTROL_SLOT else op.outputs[index]


def _slot(node_input: str) -> tuple[str, int]:
    if node_input.startswith("^"):
        return node_input[1:], compat.CONTROL_SLOT
    name, _, index = node_input.partition(":")
    return name, int(index or 0)
