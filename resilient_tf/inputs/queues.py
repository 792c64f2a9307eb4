"""Pipelines of queues and queue runners. TensorFlow cannot serialise them, so they are read again."""

from __future__ import annotations

import re
import zlib
from typing import Any

import numpy as np

from ..runtime import graphs
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.graph_copy import GraphCopy
from ..runtime.model import Model, is_shared
from .iterators import is_random, with_local_values
from .pipeline import Pipeline, Start
from .recipe import Recipe

_COUNTERS = ("CountUpTo", "ResourceCountUpTo")
_TAKES = re.compile(r"QueueDequeue|ReaderRead")
_FROM_PYTHON = ("Placeholder", "PyFunc", "EagerPyFunc")


class Producer:
    """Runs the enqueue of `string_input_producer` and its like, so that each epoch's order repeats."""

    def __init__(self, enqueue: Any) -> None:
        self._enqueue, items = enqueue, enqueue.inputs[1]
        counters = [op for op in items.op.control_inputs if op.type in _COUNTERS]
        is_counted = items.op.type == "Identity" and len(counters) == len(items.op.control_inputs) == 1
        self._counter = counters[0] if is_counted else None
        self.limit = None if self._counter is None else int(self._counter.get_attr("limit"))
        items = items.op.inputs[0] if self._counter is not None else items
        self._shuffles = items.op.type == "RandomShuffle" and is_random(items.op)
        self._items = items.op.inputs[0] if self._shuffles else items
        self.is_random = any(map(is_random, graphs.upstream([self._items.op])))
        self.is_plain = self._counter is None and not self._shuffles
        """Whether it repeats itself with no help."""
        self._session: Any = None
        self._epochs = self._counted = 0

    @staticmethod
    def is_one(enqueue: Any) -> bool:
        return (
            enqueue.type == "QueueEnqueueManyV2"
            and len(enqueue.inputs) == 2
            and enqueue.graph.is_feedable(enqueue.inputs[1])
            and not is_shared(graphs.source_of(enqueue.inputs[0]))
            and not any(
                _TAKES.match(op.type) or op.type in _FROM_PYTHON or "GetNext" in op.type
                for op in graphs.upstream([enqueue])
            )
        )

    def run(self, session: Any, seed: int) -> None:
        if session is not self._session:
            self._session, self._epochs, self._counted = session, 0, 0
        self._count_epoch(session)
        items = session.run(self._items)
        if self._shuffles:
            seeds = [*divmod(seed, 1 << 32), zlib.crc32(self._enqueue.name.encode()), self._epochs]
            items = np.random.RandomState(seeds).permutation(items)
        session.run(self._enqueue, {self._enqueue.inputs[1]: items})
        self._epochs += session is self._session

    def _count_epoch(self, session: Any) -> None:
        """Under a device setter all workers share the counter, and each one's set-up resets it.

        Two that set up at once would leave one with no epoch, or with one too many.
        """
        if self.limit is not None and self._epochs >= self.limit:
            raise tf.errors.OutOfRangeError(None, self._counter, f"Reached limit of {self.limit}")
        if self._counter is not None and self._counted == self._epochs:
            try:
                session.run(self._counter)
            except tf.errors.OutOfRangeError:
                if self._epochs:
                    raise
            self._counted += 1


class QueuePipeline(Pipeline):
    rewinds = False

    def __init__(self, op: Any, model: Model, copy: GraphCopy, runners: QueueRunners) -> None:
        super().__init__(op, Start())
        self._model, self._copy, self._runners = model, copy, runners
        self._recipe: Recipe | None = None
        self.dequeue: Any = None
        """The op by which steps take from it."""

    def why_not_kept(self, start: Start) -> str | None:
        ops = self._ops()
        if any(op.type.endswith("QueueV2") and is_shared(op) for op in ops):
            return "it takes from a queue that tasks share"
        if any(op in self._runners.enqueues and not self._runners.enqueues[op] for op in ops):
            return "the script fills it"
        for op in ops:
            is_source = (
                not any(_TAKES.match(each.type) for each in graphs.upstream([op]))
                if op.type in _FROM_PYTHON
                else False
            )
            if op.type == "Placeholder" or is_source or "GetNext" in op.type:
                return f"it takes from {op.name}"
        producers = self._producers()
        if any(each.is_random for each in producers):
            return "its list of files or items is drawn at random"
        return None if producers else "it starts from no list of files or items"

    def recipe(self, start: Start) -> Recipe:
        if self._recipe is None:
            recipe = Recipe([op.node_def for op in self._ops()], self.name, self._copy.functions)
            limits = {each.limit for each in self._producers()}
            recipe.is_endless, recipe.is_one_epoch = None in limits or not limits, limits == {1}
            recipe.is_exact = recipe.may_be_stream = recipe.may_serialise = False
            self._recipe = recipe
        return self._recipe

    def take(self, connection: Connection, fetches: bool = False) -> list[Any]:
        connection.run(self.dequeue)
        return []

    def seed_for(self, start: Start, is_untouched: bool, connection: Connection) -> int:
        return self._runners.seed

    def _producers(self) -> list[Producer]:
        return [self._runners.producers[op] for op in self._ops() if op in self._runners.producers]

    def _ops(self) -> list[Any]:
        ops = [self.op]
        while True:
            enqueues = [each for op in ops for each in self._runners.enqueues.get(op, ())]
            found = with_local_values(self._model, [self.op, *enqueues])
            if len(found) == len(ops):
                return found
            ops = found


class QueueRunners:
    """What fills the graph's queues."""

    def __init__(self, model: Model, seed: int) -> None:
        self.seed = seed
        """Of the producers' shuffles. It is settled before any of them runs."""
        self.enqueues: dict[Any, list[Any]] = {
            op: [] for op in model.ops_matching(r"\w+QueueV2$") if not op.inputs
        }
        """For each queue, the ops that runners fill it with."""
        for runner in model.graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS):
            queue = graphs.source_of(runner.queue.queue_ref)
            self.enqueues.setdefault(queue, []).extend(map(graphs.op_of, runner.enqueue_ops))
        self.producers = {
            op: Producer(op)
            for ops in self.enqueues.values()
            for op in ops
            if len(ops) == 1 and Producer.is_one(op)
        }
