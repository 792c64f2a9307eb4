"""Keeps this task's input in step with the weights."""

from __future__ import annotations

import contextlib
import copy
import functools
import time
from typing import Any, Callable, Iterator, Mapping, Union

import numpy as np

from ..inputs import fingerprint, iterators
from ..inputs.cursor import Cursor, Setting
from ..inputs.elastic.cursor import ElasticCursor
from ..inputs.pipeline import Pipeline, Start
from ..inputs.position import UNKNOWN, Count, Discrepancy, Stage
from ..inputs.queues import QueuePipeline, QueueRunners
from ..inputs.tables import PositionTables
from ..inputs.takes import Takes, find_takes
from ..log import logger
from ..recovery.state import Outcome
from ..runtime import graphs
from ..runtime.connection import Connection
from .effects import Effects
from .elastic_inputs import ElasticInputs
from .job import Job
from .position_keeper import HOLD_SECS

AnyCursor = Union[Cursor, ElasticCursor]

_FEEDS = "feeds"
_MOST_COPIED_BYTES = 256 << 20
# Up to this many, each pass is told. A script may begin one at every step.
_PASSES_TOLD_EACH = 16
_HOLD_POLL_SECS = 0.004
_MOST_STATE_BYTES = 256 << 20
_MOST_STATE_BYTES_OF_JOB = 1 << 30
# The sessions of this process that have ended by the script's choice. Its next one starts its input over.
_ended: set[int] = set()


class Taking:
    """One run that takes input or is counted, through all of its tries."""

    def __init__(self, tracker: InputTracker, takes: Takes, is_step: bool, others: Mapping[int, int]) -> None:
        self._tracker, self._takes, self._is_step, self._others = tracker, takes, is_step, others
        self._begun: dict[AnyCursor, bool] = {}
        self._amounts: dict[int, int] = {}
        self._sampled: dict[Cursor, list[Any]] = {}
        self._is_retry = False

    @property
    def is_kept(self) -> bool:
        return any(self._begun.values())

    @contextlib.contextmanager
    def on(self, connection: Connection) -> Iterator[list[Any]]:
        """Around one try. It gives the tensors that have to ride along."""
        has_begun, failure = False, None
        try:
            riders = self._begin(connection)
            has_begun = True
            yield riders
        except BaseException as error:
            failure = error
            for cursor in self._begun:
                named = cursor.explain(error) if isinstance(cursor, ElasticCursor) else error
                if named is not error:
                    raise named from None
            raise
        finally:
            for cursor, counts in self._begun.items():
                count = len(self._takes.by_source[cursor.pipeline.op]) * has_begun
                cursor.end(connection, count, counts, failure)

    def note_values(self, connection: Connection, ridden: list[Any] | None) -> None:
        """Those of the riders, unless the run was of a kind that takes none along."""
        if not self._amounts:
            return
        if ridden is None:
            ridden = [connection.run_added(self._tracker.counter(tuple(self._amounts.items()), ()))]
        values = iter(ridden[1:])
        for cursor, tensors in self._sampled.items():
            cursor.note_sample([value for _, value in zip(tensors, values)])
        self._tracker.note_counts(self._amounts, ridden[0])

    def _begin(self, connection: Connection) -> list[Any]:
        tracker, is_retry, self._is_retry = self._tracker, self._is_retry, True
        self._begun, self._amounts, self._sampled = {}, dict(self._others), {}
        tracker.wait_for_capture(connection)
        tracker.note_uncounted(self._takes)
        for source, ops in self._takes.by_source.items():
            cursor = tracker.cursor_for(source, ops[0])
            if cursor is not None:
                self._begun[cursor] = counts = cursor.begin(connection, self._is_step, is_retry)
                if isinstance(cursor, ElasticCursor):
                    continue
                if counts:
                    self._amounts[cursor.key] = len(ops)
                if counts and cursor.wants_sample:
                    self._sampled[cursor] = iterators.fetchable(ops[0].outputs)
        if self._is_step:
            tracker.note_step(connection, self._takes, self._begun)
        if not self._amounts:
            return []
        counter = tracker.counter(tuple(self._amounts.items()), tuple(self._takes.ends))
        return [counter, *(tensor for each in self._sampled.values() for tensor in each)]

    def note_end_of_run(self) -> None:
        """An initialiser in the same run has just begun a pass, whose first batches were not counted."""
        self._tracker.note_uncounted(self._takes)

    def has_more(self, connection: Connection) -> bool:
        """After `OutOfRangeError`: whether the run should simply be made again."""
        answers = [cursor.has_more(connection) for cursor, counts in self._begun.items() if counts]
        return any(answers)

    @property
    def may_start_again(self) -> bool:
        """Whether the script itself has initialised the input, and so may again."""
        return any(cursor.start.by_script for cursor in self._begun)


class InputTracker:
    def __init__(
        self,
        job: Job,
        tables: PositionTables,
        elastic: ElasticInputs,
        lost: Callable[[str, int | None], None],
    ) -> None:
        assert job.copy is not None
        self.elastic = elastic
        self._job, self._tables, self._session = job, tables, iterators.new_seed()
        self.runners = QueueRunners(job.model, iterators.new_seed())
        self.stage = Stage.UNSEEN
        self.counter = functools.lru_cache(maxsize=None)(
            lambda amounts, ends: tables.counter(dict(amounts), ends)
        )
        workers = len(job.topology.workers)
        most_bytes = min(_MOST_STATE_BYTES, _MOST_STATE_BYTES_OF_JOB // max(workers, 1))
        setting = Setting(
            job.name, self._session, workers, tables, job.options.max_skip_secs, most_bytes, lost
        )
        pipelines: list[Pipeline] = [
            *(
                iterators.IteratorPipeline(op, job.model, job.copy)
                for op in job.model.ops_of_type(*iterators.TYPES)
            ),
            *(QueuePipeline(op, job.model, job.copy, self.runners) for op in self.runners.enqueues),
        ]
        self._cursors = {each.op: Cursor(each, setting) for each in pipelines}
        for each in pipelines:
            if isinstance(each, iterators.IteratorPipeline) and each.first is not None:
                elastic.note_start(each, each.first, is_recovery=False)
        self._takes: dict[Any, Takes] = {}
        self._feeds_key, self._fed_steps, self._counts_feeds = Count.TAKEN.key(job.name, _FEEDS), 0, False
        self._is_fed = self._has_unkept = self._is_inexact = self._takes_between_steps = False
        self._passes_told = 0
        self._described: set[int] = set()
        self._cost = Discrepancy()
        self._hold = self._waited_for_hold = 0

    def position(self) -> int:
        self._counts_feeds = True
        return self._fed_steps

    def taking(
        self,
        effects: Effects,
        feed_dict: Any,
        is_step: bool,
        handles: Mapping[bytes, Any],
        others: dict[int, int],
    ) -> Taking | None:
        """`others` are counts that the run adds to, apart from its input's."""
        if is_step and self._counts_feeds:
            others[self._feeds_key] = 1
        if effects.accumulates and effects.takes_input:
            # What has been added up and not yet applied is in no position.
            is_step = self._is_inexact = True
        self._takes_between_steps |= effects.takes_input and not is_step and self.stage is not Stage.UNSEEN
        if not (effects.takes_input or others or (is_step and self.stage is Stage.UNSEEN)):
            return None
        graph = self._job.model.graph
        fed = graphs.fed_values(graph, feed_dict) if feed_dict else {}
        fed_handles = {
            name: handles.get(np.asarray(fed[name], object).item()) for name in effects.handles if name in fed
        }

        def iterator_behind(tensor: Any) -> Any:
            handle = fed_handles.get(tensor.name, tensor)
            if handle is None or handle.op.type != "IteratorToStringHandle":
                return None
            return handle.op.inputs[0].op

        key = effects, tuple(fed), tuple(map(id, fed_handles.values()))
        if key not in self._takes:
            asked = [*effects.targets, *(each.op for each in effects.tensors if each.name not in fed)]
            takes = find_takes(asked, fed, set(effects.writers), iterator_behind)
            for queue in self._job.coupling.queues:
                takes.by_source.pop(queue.op, None)
            self._takes[key] = takes
        self._is_fed |= is_step and bool(fed) and not self._takes[key].by_source
        return Taking(self, self._takes[key], is_step, others)

    def cursor_for(self, source: Any, take: Any) -> AnyCursor | None:
        cursor = self.elastic.cursor_for(source, take) or self._cursors.get(source)
        if cursor is not None and isinstance(cursor.pipeline, QueuePipeline):
            cursor.pipeline.dequeue = take
        return cursor

    def seed_feeds(self, initialisers: list[Any], seed: int) -> dict[Any, int]:
        pipelines = [(op, self._cursors.get(graphs.source_of(op.inputs[1]))) for op in initialisers]
        feeds = {}
        for op, cursor in pipelines:
            if cursor is not None and isinstance(cursor.pipeline, iterators.IteratorPipeline):
                feeds.update(cursor.pipeline.seed_feeds(op, seed))
        return feeds

    def note_start(
        self, initialiser: Any, feed_dict: Any, seed: int, by_script: bool, is_recovery: bool
    ) -> None:
        cursor, feeds = self._cursors.get(graphs.source_of(initialiser.inputs[1])), dict(feed_dict or {})
        if cursor is None:
            return
        if fingerprint.size_of(fingerprint.parts_of(feeds)) <= _MOST_COPIED_BYTES:
            # The script may fill its arrays anew.
            feeds = {key: copy.deepcopy(value) for key, value in feeds.items()}
        seed = seed if self.seed_feeds([initialiser], seed) else 0
        start = Start(initialiser, feeds, by_script, seed)
        if not self.elastic.note_start(cursor.pipeline, start, is_recovery):
            cursor.note_start(start, is_recovery)

    def note_uncounted(self, takes: Takes) -> None:
        for source, reason in takes.uncounted.items():
            for op, cursor in self._cursors.items():
                if op is source or (source is None and cursor.pipeline.rewinds):
                    cursor.note_uncounted(reason)

    def note_step(self, connection: Connection, takes: Takes, cursors: Mapping[AnyCursor, bool]) -> None:
        if self.stage not in (Stage.TRAINING, Stage.UNBOUNDED, Stage.CLOSING):
            self.set_stage(
                connection, Stage.TRAINING if any(each.will_end for each in cursors) else Stage.UNBOUNDED
            )
        passes = max((each.passes_begun for each in cursors), default=0)
        if passes > self._passes_told + self._passes_told // _PASSES_TOLD_EACH:
            self._tables.write(connection, {Count.PASSES.key(self._job.name): passes})
            self._passes_told = passes
        if id(takes) not in self._described:
            self._described.add(id(takes))
            self._say_what_is_not_kept(takes, cursors)

    def note_counts(self, amounts: Mapping[int, int], values: Any) -> None:
        self._hold = int(values[0])
        if self._feeds_key in amounts:
            self._fed_steps = int(values[1 + list(amounts).index(self._feeds_key)])

    def wait_for_capture(self, connection: Connection) -> None:
        """If the last step has found the chief capturing. A chief that dies costs one wait."""
        hold = self._hold
        if hold not in (0, self._waited_for_hold):
            self._waited_for_hold, deadline = hold, time.monotonic() + HOLD_SECS
            while time.monotonic() < deadline and self._tables.read(connection, Count.HOLD.key()) == [hold]:
                connection.pause(
                    _HOLD_POLL_SECS * self._job.profile.crowding
                    + (time.monotonic() - deadline + HOLD_SECS) / 10
                )

    def set_stage(self, connection: Connection, stage: Stage) -> None:
        self._tables.write(connection, {Count.STAGE.key(self._job.name): stage})
        self.stage = stage

    def note_end(self) -> None:
        _ended.add(self._session)

    def rejoin(self, connection: Connection, outcome: Outcome) -> None:
        """In each new session, before anything takes input."""
        self.elastic.rejoin(connection)
        cursors = [each for op, each in self._cursors.items() if not self.elastic.is_active(op)]
        tables = self._tables
        keys = [self._feeds_key, *(each.key for each in cursors)]
        asked = [Count.UNKNOWN.key(), *keys, *map(Count.DOUBT.beside, keys)]
        counts = dict(zip(asked, tables.read(connection, *asked)))
        is_unknown = counts[Count.UNKNOWN.key()] and outcome.has_loaded
        self._cost, self._fed_steps = Discrepancy(), counts[self._feeds_key]
        for cursor, stored in zip(cursors, tables.positions(connection, keys[1:]) if cursors else ()):
            stored = None if stored is None or stored.session in _ended else stored
            doubt = counts[Count.DOUBT.beside(cursor.key)] if outcome.has_loaded else 0
            cost = cursor.rejoin(connection, stored, None if is_unknown else counts[cursor.key], doubt)
            self._cost = self._cost.worse(cost)
            if stored is not None and not cursor.pipeline.rewinds:
                self.runners.seed = stored.seed
        if self.elastic.has_begun:
            self._cost = self._cost.worse(Discrepancy(None, 0))
        is_in_sight = self.elastic.has_begun or any(each.is_training for each in cursors)
        is_out_of_sight = self._takes_between_steps and not is_in_sight
        if (
            self._has_unkept
            or is_out_of_sight
            or (outcome.has_loaded and self._is_inexact)
            or (outcome.has_loaded and self._is_fed and (is_unknown or not self._counts_feeds))
        ):
            self._cost = UNKNOWN
        elif outcome.has_loaded and self._counts_feeds:
            # The step that met the fault runs again with its old feeds, in the place of another.
            self._cost = self._cost.worse(Discrepancy(counts[Count.DOUBT.beside(self._feeds_key)] + 1, 1))
        if self.stage is not Stage.UNSEEN:
            self.set_stage(connection, self.stage)

    def cost(self, is_new_session: bool, repeats_step: bool) -> Discrepancy:
        """Of the recovery that has just ended."""
        cost = self._cost if is_new_session else Discrepancy(0, int(repeats_step and self._has_unkept))
        for cursor in () if is_new_session else self._cursors.values():
            cost = cost.worse(cursor.cost_of_reset()) if cursor.is_training else cost
        if self.elastic.has_begun and repeats_step:
            cost = cost.worse(Discrepancy(None, 0))
        return cost.worse(Discrepancy(int(repeats_step and self._is_fed), 0))

    def _say_what_is_not_kept(self, takes: Takes, cursors: Mapping[AnyCursor, bool]) -> None:
        reasons = [
            *takes.uncounted.values(),
            *(
                f"{each.name} was made after the session"
                for each in takes.by_source
                if each not in self._cursors
            ),
            *(f"for {each.pipeline.name}, {each.why_not_kept}" for each in cursors if each.why_not_kept),
        ]
        if reasons and not self._has_unkept:
            logger.info(
                "The position of %s's input is not kept through a fault: %s.", self._job.task, reasons[0]
            )
        elif self._is_fed and not self._counts_feeds and len(self._described) == 1:
            logger.info(
                "%s is fed from Python, so its input does not go back with the weights. "
                "resilient_tf.input_position(session) tells where to go on.",
                self._job.task,
            )
        self._has_unkept |= bool(reasons)
