"""Finds where a graph makes workers wait for one another."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

import numpy as np

from ..runtime import graphs
from ..runtime.compat import tf
from ..runtime.model import Model

_QUEUES = ("FIFOQueueV2", "PaddingFIFOQueueV2", "RandomShuffleQueueV2")
_ACCUMULATORS = ("ConditionalAccumulator", "SparseConditionalAccumulator", "ResourceConditionalAccumulator")


@dataclasses.dataclass(frozen=True, eq=False)
class SharedQueue:
    op: Any
    enqueues: list[Any]
    dequeues: list[Any]
    closes: list[Any]

    @property
    def name(self) -> str:
        return str(graphs.attribute(self.op, "shared_name"))


class Coupling:
    """The token queues and accumulators of SyncReplicasOptimizer, and barriers made of shared queues."""

    def __init__(self, model: Model, override: bool | None = None) -> None:
        self.accumulators = [
            op for op in model.ops_of_type(*_ACCUMULATORS) if graphs.attribute(op, "shared_name")
        ]
        takes = self._users_of_accumulators(model, r"(Sparse|Resource)?AccumulatorTakeGradient")
        # What needs the gradients of several workers: the chief's update, and the tokens that follow it.
        self.aggregating = graphs.downstream(takes)
        queues = _shared_queues(model)
        self.token_queues = [each for each in queues if self.aggregating.intersection(each.enqueues)]
        self.barriers = _barriers([each for each in queues if each not in self.token_queues], bool(override))
        self.gradients_needed = max((int(graphs.constant(op.inputs[1]) or 1) for op in takes), default=0)
        applies = self._users_of_accumulators(model, r"(Sparse|Resource)?AccumulatorApplyGradient")
        self.local_steps = {model.variable_behind(op.inputs[1]) for op in applies} - {None}
        if override is False:
            self.accumulators, self.token_queues, self.barriers = [], [], []
            self.aggregating, self.local_steps = set(), set()
        self.queues = [*self.token_queues, *self.barriers]
        self.coupled = bool(self.queues) if override is None else override

    def _users_of_accumulators(self, model: Model, pattern: str) -> list[Any]:
        shared = set(self.accumulators)
        return [op for op in model.ops_matching(pattern) if graphs.source_of(op.inputs[0]) in shared]

    def describe(self) -> dict[str, Any]:
        """What all workers of a job must agree on."""
        return {
            "replicas_to_aggregate": self.gradients_needed if self.token_queues else 0,
            "barrier queues": sorted({each.name for each in self.barriers}),
        }


def _shared_queues(model: Model) -> list[SharedQueue]:
    queues = {
        op: SharedQueue(op, [], [], [])
        for op in model.ops_of_type(*_QUEUES)
        if graphs.attribute(op, "shared_name")
    }
    for op in model.ops_matching(r"Queue(Enqueue|Dequeue|Close)") if queues else ():
        queue = queues.get(graphs.source_of(op.inputs[0]))
        if queue is not None:
            users = (
                queue.enqueues
                if "Enqueue" in op.type
                else queue.dequeues
                if "Dequeue" in op.type
                else queue.closes
            )
            users.append(op)
    return list(queues.values())


def _barriers(queues: list[SharedQueue], known_coupled: bool) -> list[SharedQueue]:
    """A barrier is a family of like queues that carry no information: we wait on one and signal another."""
    families = collections.defaultdict(list)
    for queue in queues:
        if _carries_nothing(queue):
            likeness = [queue.op.get_attr(name) for name in ("component_types", "shapes", "capacity")]
            families[str(likeness)].append(queue)

    def is_barrier(family: list[SharedQueue]) -> bool:
        waited_on = [queue for queue in family if queue.dequeues]
        signalled = [queue for queue in family if queue.enqueues]
        if known_coupled:
            return bool(waited_on)
        return any(ours.name != theirs.name for ours in waited_on for theirs in signalled)

    return [queue for family in families.values() if is_barrier(family) for queue in family]


def _carries_nothing(queue: SharedQueue) -> bool:
    def is_token(tensor: Any) -> bool:
        value = graphs.constant(tensor.op.inputs[1] if tensor.op.type == "Fill" else tensor)
        return value is not None and len(np.unique(value)) <= 1

    def is_used(tensor: Any) -> bool:
        return any(op.type != "Identity" or is_used(op.outputs[0]) for op in tensor.consumers())

    if tf.string in queue.op.get_attr("component_types") and not queue.enqueues:
        return False
    return all(is_token(tensor) for op in queue.enqueues for tensor in op.inputs[1:]) and not any(
        is_used(tensor) for op in queue.dequeues for tensor in op.outputs
    )
