"""Saves that the script did not ask for: after SIGTERM, on giving up, and for the other workers' input."""

from __future__ import annotations

import os
import threading
from concurrent import futures
from typing import Any, Callable

from ..calls import Call, ConnectionLost
from ..checkpoint.contents import Contents
from ..checkpoint.stored.names import step_of
from ..log import logger, one_line
from ..recovery.state import Phase, SharedState
from ..runtime.compat import tf
from ..runtime.connection import Connection
from .checkpointer import Checkpointer, Save
from .dispatcher import Dispatcher
from .job import Job
from .loader import Loader
from .plan import Schedule
from .progress import Progress
from .snapshotter import Snapshotter

# The rest of the grace period is for the commit.
_CAPTURE_SHARE = 0.6
# The store may be away for the same reason as the servers.
_GIVING_UP_SECS = 300.0


class LastSave:
    def __init__(
        self,
        job: Job,
        state: SharedState,
        session: Any,
        dispatcher: Dispatcher,
        checkpointer: Checkpointer,
        snapshotter: Snapshotter,
        loader: Loader,
        contents: Contents,
        progress: Progress,
    ) -> None:
        self._job, self._state, self._session, self._checkpointer = job, state, session, checkpointer
        self._snapshotter, self._loader, self._contents = snapshotter, loader, contents
        self._dispatcher, self._progress = dispatcher, progress

    def within(self, grace_secs: float) -> None:
        """Captures the live state if the servers answer, and else commits the newest snapshot."""
        state, commit = self._state.now, None
        if state.phase is Phase.RUNNING:
            capture = Call(lambda: self._capture(state.connection, grace_secs)).start()
            try:
                commit = capture.result(min(_CAPTURE_SHARE * grace_secs, threading.TIMEOUT_MAX))
            except (futures.TimeoutError, ConnectionLost, OSError, tf.errors.OpError) as error:
                reason = one_line(error) if capture.done() else "they did not answer in time"
                logger.warning("The servers' state could not be captured (%s).", reason)
        (commit or self._publish_newest_snapshot)()

    def unless_saved(self) -> None:
        """For what other workers have trained since the script's last save."""
        directory = self._job.plan.directory
        if directory is None or not directory.is_claimed or not self._can_commit:
            return
        save = self._as_scheduled(self._dispatcher.call(self._loader.read_step))
        if save.step is None or save.step != step_of(directory.record().newest or ""):
            if self._contents.omissions.why_captures_fall_short:
                self._save_by_saver(save)
            else:
                self._checkpointer.save(save)

    def after_giving_up(self) -> None:
        """The next chief may start on another machine, where the spool is out of reach."""
        try:
            prefix = Call(self._publish_newest_snapshot).start().result(_GIVING_UP_SECS)
        except Exception as error:
            logger.error(
                "The newest snapshot was not published (%s). It stays in the spool.", one_line(error)
            )
        else:
            if prefix is not None:
                logger.warning("Published the newest snapshot as %s.", os.path.basename(prefix))

    @property
    def _can_commit(self) -> bool:
        """A session that neither saves nor has trained may be an evaluator, and must commit nothing."""
        plan, state = self._job.plan, self._state.now
        has_trained = self._progress.steps_made or state.load.warm_start_done or state.workers
        return bool(
            plan.directory and (plan.schedule or (plan.saver and has_trained and not plan.script_loads))
        )

    def _publish_newest_snapshot(self) -> str | None:
        schedule = self._job.plan.schedule
        is_held = schedule is None or self._contents.is_like_ours(schedule.saver)
        if not (self._can_commit and is_held and self._state.now.run.id):
            return None
        return self._checkpointer.publish_newest_snapshot(self._as_scheduled)

    def _capture(self, connection: Connection, grace_secs: float) -> Callable[[], Any] | None:
        self._snapshotter.stop_steps(connection, grace_secs)
        if not self._can_commit:
            self._snapshotter.take(connection, patience_secs=0)
            return None
        save = self._as_scheduled(self._loader.read_step(connection))
        if self._contents.omissions.why_captures_fall_short:
            return lambda: self._save_by_saver(save)
        return self._checkpointer.prepare_last(save, connection)

    def _save_by_saver(self, save: Save) -> None:
        save.saver.save(self._session, os.path.join(save.folder, save.base), global_step=save.step)

    def _as_scheduled(self, step: int | None) -> Save:
        plan = self._job.plan
        schedule = plan.schedule or Schedule(plan.saver, is_extra=True)
        assert plan.directory is not None
        meta_graph = self._checkpointer.meta_graph(schedule.saver) if schedule.writes_meta_graph else None
        folder, is_extra = plan.directory.script_path, schedule.is_extra
        return Save(
            schedule.saver, plan.directory, schedule.basename, folder, step, meta_graph, is_extra=is_extra
        )
