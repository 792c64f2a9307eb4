"""What running a set of fetches does, worked out once from the graph."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from ..cluster.coupling import SharedQueue
from ..runtime import compat, graphs
from ..runtime.compat import tf
from ..runtime.model import ASSIGNMENTS
from .job import Job

_SET_UP = re.compile(r"MakeIterator|MultiDeviceIteratorInit|InitializeTable|LookupTableImport")
_TAKES = re.compile(r"QueueDequeue\w*V2|Unstage$")
_INPUTS = re.compile(r"QueueDequeue|Unstage$|IteratorGetNext|Iterator(V2)?$|OneShotIterator")
_PUTS = re.compile(r"QueueEnqueue|Stage$")
_MAY_BLOCK = re.compile(r".*(Dequeue|Unstage|Peek|GetNext|TakeMany|TakeGradient|MutexLock|ReaderRead|Recv)")
_MOST_NESTS = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Effects:
    targets: list[Any]
    tensors: list[Any]
    writers: list[Any]
    written: set[Any]
    """The variables and tables that it writes and that a rollback concerns."""
    only_overwrites: bool
    """Whether it writes, and a second run would change nothing more."""
    assigns_whole: bool
    initialises: bool
    """Whether it writes, and only by the variables' own initialisers."""
    steps: bool
    """Whether it is a training step."""
    advances: bool
    excludes_captures: bool
    waits_on: list[SharedQueue]
    """Where it waits for other workers."""
    takes: list[Any]
    puts: list[Any]
    may_block: list[Any]
    set_up: list[Any]
    """The ops that fill an iterator, a table or a token queue, which a new session may lack."""
    takes_input: bool
    accumulates: bool
    """Whether it adds to something that a later step applies, as gradients over several batches are."""
    handles: list[str]
    """The tensors that say which iterator it takes from."""
    starts: list[Any]
    """The ops that initialise an iterator."""
    watched: list[Any]
    """The fetches that tell the global step or an iterator's handle."""


class Analyser:
    def __init__(self, job: Job) -> None:
        self._job, self._model, self._coupling = job, job.model, job.coupling
        self._by_nest: dict[Any, tuple[compat.Fetches, Effects]] = {}
        self._by_ops: dict[tuple[int, ...], Effects] = {}
        self.catch_up()

    def catch_up(self) -> None:
        """After the model has. What was worked out for earlier fetches still holds."""
        job, model, graph = self._job, self._model, self._model.graph
        self._applied: set[Any] | None = None
        # What training builds up, in a graph whose variables say nothing of it.
        is_plain = any(model.weights.intersection(model.writers[op]) for op in model.updates)
        trained = (model.weights | {*model.tables, *model.custom_resources}) if is_plain else model.trained
        self._trained = trained - model.locals
        self._token_puts = {op for queue in job.coupling.token_queues for op in queue.enqueues}
        self._initialisers = set(graph.get_collection(tf.GraphKeys.TABLE_INITIALIZERS))
        self._step_reads = {tensor.name for tensor in graph.get_collection(compat.GLOBAL_STEP_READ_KEY)}

    def parse(self, nest: Any) -> tuple[compat.Fetches, Effects]:
        key = compat.key_of(nest)
        known = self._by_nest.get(key)
        if known is None:
            fetches = compat.Fetches(self._model.graph, nest)
            ids = (*map(id, fetches.targets), *map(id, fetches.tensors))
            if ids not in self._by_ops:
                self._by_ops[ids] = self._analyse(fetches.targets, fetches.tensors)
            known = fetches, self._by_ops[ids]
            if len(self._by_nest) >= _MOST_NESTS:
                self._by_nest.clear()
            if key is not None:
                self._by_nest[key] = known
        return known

    def _analyse(self, targets: list[Any], tensors: list[Any]) -> Effects:
        model, coupling = self._model, self._coupling
        asked = [*targets, *(tensor.op for tensor in tensors)]
        ops = graphs.upstream(asked)
        needed, typed = set(ops), [(op, op.type) for op in ops]
        writers = [op for op in ops if op in model.writers]
        written = {each for op in writers for each in model.writers[op] if self._job.goes_back(each)}
        updated = {each for op in writers if op in model.updates for each in model.writers[op]}
        waits_on = [queue for queue in coupling.queues if not needed.isdisjoint(queue.dequeues)]
        coupled = {op for queue in coupling.queues for op in (*queue.enqueues, *queue.dequeues)}
        puts = [op for op, kind in typed if _PUTS.match(kind) and op not in coupled]
        steps = bool(waits_on) or not updated.isdisjoint(self._trained)
        if coupling.aggregating:
            excludes_captures = not needed.isdisjoint(coupling.aggregating)
        else:
            # A queue runner may wait in its enqueue for ever, so it cannot be waited for.
            excludes_captures = bool(written) and (steps or not puts)
        return Effects(
            targets,
            tensors,
            writers,
            written,
            only_overwrites=bool(writers) and not updated and not waits_on,
            assigns_whole=all(op.type in ASSIGNMENTS for op in writers),
            initialises=bool(writers) and model.initialisers.issuperset(writers),
            steps=steps,
            advances=model.step is not None and model.step.op in updated,
            excludes_captures=excludes_captures,
            waits_on=waits_on,
            takes=[op for op, kind in typed if _TAKES.match(kind) and op not in coupled],
            puts=puts,
            may_block=[op for op, kind in typed if _MAY_BLOCK.match(kind)],
            set_up=[op for op in graphs.ungroup(asked) if self._sets_up(op)],
            takes_input=any(_INPUTS.match(kind) and op not in coupled for op, kind in typed),
            accumulates=not steps and bool(updated) and not updated.isdisjoint(self._read_by_steps()),
            handles=[op.inputs[0].name for op, kind in typed if kind.startswith("IteratorFromStringHandle")],
            starts=[op for op, kind in typed if kind == "MakeIterator"],
            watched=[each for each in tensors if self._reads_step(each) or is_iterator_handle(each)],
        )

    def _read_by_steps(self) -> set[Any]:
        if self._applied is None:
            model = self._model
            updates = [op for op in model.updates if not model.weights.isdisjoint(model.writers[op])]
            self._applied = model.locals.intersection(
                graphs.reach(updates, lambda op: [each.op for each in op.inputs])
            )
        return self._applied

    def _sets_up(self, op: Any) -> bool:
        if op in self._token_puts:
            return op not in self._coupling.aggregating
        # Snapshots bring back what a mutable table holds.
        return bool(_SET_UP.match(op.type) or op in self._initialisers) and op not in self._model.writers

    def _reads_step(self, tensor: Any) -> bool:
        step = self._model.step
        return step is not None and (
            tensor.name in self._step_reads or self._model.variable_behind(tensor) is step
        )


def is_iterator_handle(tensor: Any) -> bool:
    return bool(tensor.op.type == "IteratorToStringHandle")
