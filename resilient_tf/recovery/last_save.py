"""Saves that the script did not ask for: after SIGTERM, and when the session gives up."""

from __future__ import annotations

import os
import threading
from concurrent import futures
from typing import Any, Callable

from ..calls import Call
from ..log import logger, one_line
from ..runtime.compat import tf
from ..runtime.link import Severed
from .checkpointer import Save
from .connection import Connection
from .keeper import Keeper
from .plan import Schedule
from .snapshots import step_patience_secs

# The rest of the grace period is for the commit.
_CAPTURE_SHARE = 0.6
# The store may be away for the same reason as the servers.
_GIVING_UP_SECS = 300.0


class LastSave:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._parts, self._job = keeper, keeper.parts, keeper.job
        self._can_commit = self._job.plan.directory is not None and self._parts.snapshots.saver is not None

    def within(self, grace_secs: float) -> None:
        """Captures the live state if the servers answer, and else commits the newest snapshot."""
        connection, commit = self._keeper.current.ready, None
        if connection is not None and self._keeper.role.started:
            capture = Call(lambda: self._capture(connection, grace_secs)).start()
            try:
                commit = capture.result(min(_CAPTURE_SHARE * grace_secs, threading.TIMEOUT_MAX))
            except (futures.TimeoutError, Severed, OSError, tf.errors.OpError) as error:
                reason = one_line(error) if capture.done() else "they did not answer in time"
                logger.warning("The servers' state could not be captured (%s).", reason)
        (commit or self._publish_newest_snapshot)()

    def after_giving_up(self) -> None:
        """The next chief may start on another machine, where the spool is out of reach."""
        try:
            prefix = Call(self._publish_newest_snapshot).start().result(_GIVING_UP_SECS)
        except Exception as error:
            spool = self._parts.snapshots.spool.path
            logger.error(
                "The newest snapshot was not published (%s). It stays in %s.", one_line(error), spool
            )
        else:
            if prefix is not None:
                logger.warning("Published the newest snapshot as %s.", os.path.basename(prefix))

    def _publish_newest_snapshot(self) -> str | None:
        if not (self._can_commit and self._parts.snapshots.run_id):
            return None
        return self._parts.checkpointer.publish_newest_snapshot(self._as_scheduled)

    def _capture(self, connection: Connection, grace_secs: float) -> Callable[[], Any] | None:
        connection.gate.shut(grace_secs, step_patience_secs(self._job), connection.link.severed.is_set)
        if not self._can_commit:
            self._parts.snapshots.take(connection, patience_secs=0)
            return None
        save = self._as_scheduled(self._parts.loader.read_step(connection.link))
        if self._parts.snapshots.omissions.why_captures_fall_short:
            path = os.path.join(save.folder, save.base)
            return lambda: save.saver.save(self._keeper.session, path, global_step=save.step)
        return self._parts.checkpointer.prepare_last(save, connection)

    def _as_scheduled(self, step: int | None) -> Save:
        plan = self._job.plan
        schedule = plan.schedule or Schedule(plan.saver)
        assert plan.directory is not None
        meta_graph = (
            self._parts.checkpointer.meta_graph(schedule.saver) if schedule.writes_meta_graph else None
        )
        folder, is_extra = plan.directory.script_path, plan.schedule is None
        return Save(
            schedule.saver, plan.directory, schedule.basename, folder, step, meta_graph, is_extra=is_extra
        )
