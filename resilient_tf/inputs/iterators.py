"""tf.data iterators."""

from __future__ import annotations

import random
import re
import zlib
from typing import Any

from ..runtime import compat, graphs
from ..runtime.compat import tf
from ..runtime.connection import Connection, Owner
from ..runtime.graph_copy import GraphCopy
from ..runtime.model import Model
from .pipeline import Pipeline, Start
from .recipe import Recipe

TYPES = ("OneShotIterator", "Iterator", "IteratorV2")
_TAKES_ELSEWHERE = re.compile(r"Dequeue|Unstage|GetNext|ReaderRead")
_SEED_BITS = 62


def new_seed() -> int:
    """The script may have seeded Python's own generator."""
    return random.SystemRandom().getrandbits(_SEED_BITS) + 1


def is_random(op: Any) -> bool:
    return bool(op.type.startswith("Random") and graphs.attribute(op, "seed2") == 0)


class _Ops:
    def __init__(self, copy: GraphCopy, iterator: Any) -> None:
        raw, types = tf.raw_ops, {name: iterator.get_attr(name) for name in ("output_types", "output_shapes")}
        with copy.adding(beside=iterator) as stand_ins:
            handle = stand_ins.tensor(iterator.outputs[0])
            batch = raw.IteratorGetNext(iterator=handle, **types)
            self.take, self.batch = batch[0].op, fetchable(batch)
            self.state = raw.SerializeTensor(tensor=compat.serialise_iterator(handle))
            self.given = tf.placeholder(tf.string, [])
            parsed = raw.ParseTensor(serialized=self.given, out_type=tf.variant)
            self.restore = raw.DeserializeIterator(resource_handle=handle, serialized=parsed)


def fetchable(tensors: Any) -> list[Any]:
    return [each for each in tensors if each.dtype not in (tf.variant, tf.resource)]


class IteratorPipeline(Pipeline):
    rewinds = True

    def __init__(self, op: Any, model: Model, copy: GraphCopy) -> None:
        super().__init__(op, Start() if op.type == "OneShotIterator" else None)
        self.is_saved_by_script = any(
            each.type == "DeserializeIterator" for each in op.outputs[0].consumers()
        )
        self._model, self._copy = model, copy
        self._built: _Ops | None = None
        self._recipes: dict[Any, Recipe] = {}
        self._remakes: dict[int, Any] = {}

    def why_not_kept(self, start: Start) -> str | None:
        if start.initialiser is not None and compat.is_in_control_flow(start.initialiser):
            return "it is initialised in a loop or a branch"
        ops = self._ops_behind(start)
        variables = filter(None, map(self._model.variables.get, ops))
        cursor = next((each for each in variables if each.dtype.is_integer), None)
        if cursor is not None:
            return f"it starts from {cursor.name}, so the script keeps the position"
        if any(map(_TAKES_ELSEWHERE.search, self.recipe(start).types)):
            return "it takes from another queue or iterator"
        for op in ops:
            if is_random(op) or op in self._model.updates or op.type in ("PyFunc", "EagerPyFunc"):
                return f"{op.name} may give another result each time"
        return None

    def recipe(self, start: Start) -> Recipe:
        op = start.initialiser
        if op not in self._recipes:
            if op is None:
                (result,) = self._factory.ret.values()
                nodes, end = self._factory.node_def, result.partition(":")[0]
            else:
                nodes, end = [each.node_def for each in self._ops_behind(start)], op.inputs[0].op.name
            self._recipes[op] = Recipe(nodes, end, self._copy.functions)
        return self._recipes[op]

    def take(self, connection: Connection, fetches: bool = False) -> list[Any]:
        ops = self._ops
        return list(connection.run_added([ops.take, *(ops.batch if fetches else ())], owner=Owner.SCRIPT)[1:])

    def seed_for(self, start: Start, is_untouched: bool, connection: Connection) -> int:
        if start.initialiser is not None or not (is_untouched and self._takes_seeds(start)):
            return start.seed
        seed = new_seed()
        self.restart(connection, start, seed)
        return seed

    def seed_feeds(self, initialiser: Any, seed: int) -> dict[Any, int]:
        """For the run of an initialiser. Running it a second time might give other data."""
        start, graph = Start(initialiser), self.op.graph
        if not (seed and self._takes_seeds(start)):
            return {}
        tensors = [graph.get_tensor_by_name(f"{name}:0") for name in self.recipe(start).unseeded]
        if not all(map(graph.is_feedable, tensors)):
            return {}
        return {each: seed + zlib.crc32(each.name.encode()) for each in tensors}

    def restart(self, connection: Connection, start: Start, seed: int) -> None:
        if start.initialiser is None:
            connection.run_added(self._remake(seed), owner=Owner.SCRIPT)
        else:
            connection.run(
                start.initialiser, {**self.seed_feeds(start.initialiser, seed), **(start.feeds or {})}
            )

    def read_state(self, connection: Connection) -> bytes:
        return bytes(connection.run_added(self._ops.state, owner=Owner.SCRIPT))

    def write_state(self, connection: Connection, state: bytes) -> None:
        connection.run_added(self._ops.restore, {self._ops.given: state}, Owner.SCRIPT)

    @property
    def _ops(self) -> _Ops:
        self._built = self._built or _Ops(self._copy, self.op)
        return self._built

    @property
    def _factory(self) -> Any:
        return self._copy.functions[self.op.get_attr("dataset_factory").name]

    def _ops_behind(self, start: Start) -> list[Any]:
        return (
            []
            if start.initialiser is None
            else with_local_values(self._model, [start.initialiser.inputs[0].op])
        )

    def _takes_seeds(self, start: Start) -> bool:
        return (
            bool(self.recipe(start).unseeded) and not self.is_saved_by_script and not self.why_not_kept(start)
        )

    def _remake(self, seed: int) -> Any:
        """A one-shot iterator has no initialiser, but it can be given a dataset as any other can."""
        if seed not in self._remakes:
            function = type(self._factory)()
            function.CopyFrom(self._factory)
            function.signature.name += f"_{seed}"
            nodes = {node.name: node for node in function.node_def}
            for index, name in enumerate(self.recipe(Start()).unseeded if seed else ()):
                nodes[name].attr["value"].tensor.CopyFrom(tf.make_tensor_proto(seed + index, tf.int64))
            with self._copy.adding(beside=self.op, functions=[function]) as stand_ins:
                name = tf.NameAttrList(name=function.signature.name)
                (dataset,) = tf.raw_ops.StatefulPartitionedCall(args=[], Tout=[tf.variant], f=name)
                handle = stand_ins.tensor(self.op.outputs[0])
                self._remakes[seed] = tf.raw_ops.MakeIterator(dataset=dataset, iterator=handle)
        return self._remakes[seed]


def with_local_values(model: Model, ops: list[Any]) -> list[Any]:
    """All that the ops need, and what initialises the local variables among that, such as a list of files."""
    needed = graphs.upstream(ops)
    read = model.locals.intersection(needed)
    declared = model.graph.get_collection(tf.GraphKeys.LOCAL_VARIABLES)
    return graphs.upstream([*ops, *(each.initializer.inputs[1].op for each in declared if each.op in read)])
