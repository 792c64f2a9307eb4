"""Finds the iterators that read elastic datasets, and gives each its cursor."""

from __future__ import annotations

import time
from typing import Any, Callable

from .. import events
from ..calls import Call
from ..errors import InputError
from ..inputs.elastic import source as sources
from ..inputs.elastic.cursor import ElasticCursor, Setting
from ..inputs.elastic.leases import LEASE_SECS
from ..inputs.elastic.queue import Survey, WorkQueue
from ..inputs.elastic.route import find_route
from ..inputs.elastic.store import TableStore
from ..inputs.pipeline import Pipeline, Start
from ..log import logger, one_line
from ..recovery.state import SharedState
from ..runtime.connection import Connection
from .job import Job

_WORKERS_AT_FULL_RATE = 200
_HAND_BACK_SECS = 5.0
_REPORT_SECS = 30.0


class ElasticInputs:
    def __init__(self, job: Job, state: SharedState, emit: Callable[..., None]) -> None:
        self._job, self._state, self._emit = job, state, emit
        self._cursors: dict[tuple[Any, sources.Source], ElasticCursor] = {}
        self._active: dict[Any, ElasticCursor] = {}
        self._setting: Setting | None = None
        self._reported: dict[str, tuple[float, Any]] = {}

    @property
    def has_begun(self) -> bool:
        return any(each.has_begun for each in self._cursors.values())

    @property
    def has_run_out(self) -> bool:
        """If so, no worker has anything left to train."""
        return any(each.has_run_out for each in self._active.values())

    def is_active(self, iterator: Any) -> bool:
        return iterator in self._active

    def note_start(self, pipeline: Pipeline, start: Start, is_recovery: bool) -> bool:
        """Returns whether the iterator now reads an elastic dataset."""
        earlier = self._active.pop(pipeline.op, None)
        if earlier is not None:
            earlier.note_interruption()
        route = find_route(pipeline.recipe(start), pipeline.op.graph) if sources.any_exists() else None
        if route is None:
            return False
        if pipeline.is_saved_by_script:
            raise InputError(
                "An iterator over an elastic dataset cannot be saved, and need not be: the queue is. "
                "Remove make_saveable_from_iterator or CheckpointInputPipelineHook."
            )
        key = pipeline.op, route.source
        if key in self._cursors:
            self._cursors[key].note_start(start, route, is_recovery)
        else:
            self._cursors[key] = ElasticCursor(pipeline, start, route, self._shared_setting())
        self._active[pipeline.op] = self._cursors[key]
        return True

    def cursor_for(self, iterator: Any, take: Any) -> ElasticCursor | None:
        cursor = self._active.get(iterator)
        if cursor is None:
            return None
        cursor.take = take
        if not cursor.has_begun and any(
            each.has_begun and each.route.source is cursor.route.source for each in self._cursors.values()
        ):
            raise InputError(sources.TWO_ITERATORS)
        return cursor

    def rejoin(self, connection: Connection) -> None:
        if self._setting is not None:
            self._setting.store.connection = connection
        for cursor in self._cursors.values():
            cursor.note_interruption()

    def hand_back(self, has_failed: bool) -> None:
        """If the server does not answer, the leases run out by themselves."""
        for cursor in (each for each in self._cursors.values() if each.has_begun):
            try:
                Call(lambda cursor=cursor: cursor.hand_back(has_failed)).start().result(_HAND_BACK_SECS)  # type: ignore[misc]
            except Exception as error:
                logger.info("%s could not hand back its items (%s).", self._job.where, one_line(error))

    def close(self) -> None:
        for cursor in self._cursors.values():
            cursor.close()
            cursor.route.source.detach()

    def _shared_setting(self) -> Setting:
        job, host = self._job, self._job.placement.hosts[0]
        if self._setting is None:
            assert job.copy is not None
            store = TableStore(job.copy, host, None if job.in_process else job.topology.addresses[host])
            workers = max(len(job.topology.workers), 1)
            lease_secs = LEASE_SECS * max(1.0, workers / _WORKERS_AT_FULL_RATE)
            self._setting = Setting(
                job.name, job.plan.is_chief, workers, lease_secs, store, self._may_wait, self._report
            )
        return self._setting

    def _may_wait(self, waited_secs: float) -> bool:
        state, coupling = self._state.now, self._job.coupling
        if state.is_over or state.refusal:
            return False
        # Synchronous workers may need this one for their steps, so it stays only for a dead one's items.
        has_backups = not coupling.barriers and (coupling.gradients_needed or 0) < len(
            self._job.topology.workers
        )
        return not coupling.coupled or (has_backups and waited_secs < 2 * self._shared_setting().lease_secs)

    def _report(self, queue: WorkQueue, survey: Survey, own_round: int, is_last: bool) -> None:
        if not self._job.plan.is_chief or not survey.holders:
            return
        fields = {
            "items_done": {task: each.done for task, each in survey.holders.items()},
            "items_leased": {task: each.held for task, each in survey.holders.items()},
            "items_left": queue.left(survey.head, own_round),
        }
        at, last = self._reported.get(queue.name, (-_REPORT_SECS, None))
        if fields != last and (is_last or time.monotonic() - at >= _REPORT_SECS):
            self._reported[queue.name] = time.monotonic(), fields
            self._emit(events.QUEUE, **fields)
