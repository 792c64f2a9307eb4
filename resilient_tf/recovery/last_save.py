"""Saves that the script did not ask for: after SIGTERM, and when its own last one has failed."""

from __future__ import annotations

import threading
from concurrent import futures
from typing import Any, Callable

from ..calls import Call
from ..log import logger, one_line
from ..runtime import compat
from ..runtime.compat import tf
from ..runtime.link import Severed
from .connection import Connection
from .keeper import Keeper
from .plan import Schedule
from .saves import Save
from .snapshots import step_patience_secs

# The rest of the grace period is for the commit.
_CAPTURE_SHARE = 0.6


class LastSave:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._parts, self._job = keeper, keeper.parts, keeper.job
        self._can_commit = self._job.plan.directory is not None and self._parts.snapshots.saver is not None

    def now(self) -> None:
        step = self._keeper.call(lambda connection: self._parts.loader.read_step(connection.link))
        self._parts.saves.save(self._as_scheduled(step))

    def within(self, grace_secs: float) -> None:
        """Captures the live state if the servers answer, and else commits the newest snapshot."""
        connection, saves = self._keeper.current.ready, self._parts.saves
        commit = None
        if connection is not None and self._keeper.role.started:
            capture = Call(lambda: self._capture(connection, grace_secs)).start()
            try:
                commit = capture.result(min(_CAPTURE_SHARE * grace_secs, threading.TIMEOUT_MAX))
            except (futures.TimeoutError, Severed, OSError, tf.errors.OpError) as error:
                reason = (
                    "they did not answer in time"
                    if isinstance(error, futures.TimeoutError)
                    else one_line(error)
                )
                logger.warning("The servers' state could not be captured (%s).", reason)
        if commit is not None:
            commit()
        elif self._can_commit and self._parts.snapshots.run_id:
            saves.publish_newest_snapshot(self._as_scheduled)

    def _capture(self, connection: Connection, grace_secs: float) -> Callable[[], Any] | None:
        connection.gate.shut(grace_secs, step_patience_secs(self._job), connection.link.severed.is_set)
        if not self._can_commit:
            self._parts.snapshots.take(connection, patience_secs=0)
            return None
        save = self._as_scheduled(self._parts.loader.read_step(connection.link))
        return self._parts.saves.prepare(save, connection)

    def _as_scheduled(self, step: int | None) -> Save:
        plan = self._job.plan
        schedule = plan.schedule or Schedule(plan.saver)
        assert plan.directory is not None
        meta_graph = self._parts.saves.meta_graph(schedule.saver) if schedule.writes_meta_graph else None
        name = compat.checkpoint_name(schedule.saver, schedule.basename, step)
        return Save(schedule.saver, plan.directory, name, meta_graph)
