"""A session from its first log line to its last: background snapshots, SIGTERM, and how it ends."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import queue
import sys
import threading
import time
from typing import Any

from .. import events, log
from ..checkpoint.directory import RunDirectory
from ..cluster.markers import FINISHED, INTERRUPTED
from ..log import Reminder, logger, one_line
from ..options import Options
from ..runtime import compat
from ..runtime.calls import Call, spawn
from ..runtime.compat import tf
from ..runtime.link import Link, Severed, side_config
from ..storage.redaction import redact
from . import preemption
from .chief import Chief
from .journal import Outcome
from .keeper import Keeper
from .plan import Schedule
from .saves import Save
from .worker import Worker

FAILED, PREEMPTED = "failed", "preempted"
_TICK_SECS = 0.05
_GOODBYE_SECS = 5.0
_FLUSH_SECS = 30.0

opened = 0
"""How many protected sessions this process has opened."""
exit_error: BaseException | None = None
"""What ended the script, where `resilient-tf run` saw it."""
_closed_directories: dict[str, RunDirectory] = {}
_open: dict[Lifecycle, None] = {}
_last_finished_chief: list[Chief] = []


def open_directory(path: Any, options: Options, is_chief: bool) -> RunDirectory | None:
    """Resolves the script's directory, and says where its checkpoints really go."""
    log.show_by_default()
    if not path:
        return None
    directory = RunDirectory(path, options)
    if is_chief:
        copy = (
            "" if directory.local_path == directory.url else f" The working copy is {directory.local_path}."
        )
        logger.info("Checkpoints are kept in %s.%s", redact(directory.url), copy)
    return directory


def ending_for(error: BaseException | None) -> str:
    """How a session ends, given the exception that is in flight or was recorded."""
    if preemption.received():
        return PREEMPTED
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    if isinstance(error, SystemExit):
        return FAILED if error.code else FINISHED
    return (
        FINISHED if error is None or isinstance(error, (tf.errors.OutOfRangeError, StopIteration)) else FAILED
    )


class Lifecycle:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._parts, self._job = keeper, keeper.parts, keeper.job
        self._ending: str | None = None
        self._stopped = threading.Event()
        self.other_directories: dict[Any, RunDirectory] = {}

    def start(self) -> None:
        global opened
        job, plan, began = self._job, self._job.plan, time.monotonic()
        opened += 1
        _open[self] = None
        _last_finished_chief.clear()
        atexit.unregister(at_exit)
        atexit.register(at_exit)
        preemption.register(self, self._save_for_sigterm, job.options.preemption_grace_secs)
        try:
            outcome = self._keeper.start()
            if plan.is_chief and plan.directory is not None and plan.schedule is not None:
                self._parts.saves.goes_through_servers(plan.schedule.saver, plan.directory)
        except BaseException:
            self._ending = FAILED
            self.close()
            raise
        self._announce(outcome, time.monotonic() - began)
        if plan.is_chief and not job.only_restores:
            spawn("snapshots", self._tend)

    def finish(self, ending: str) -> None:
        """Commits what is pending and tells the cluster. The session stays usable."""
        if self._ending is not None:
            return
        self._ending = ending
        self._stopped.set()
        if ending == PREEMPTED:
            return
        try:
            self.flush(patient=ending == FINISHED)
            if ending == FINISHED and self._parts.saves.last_failure is not None:
                self._save_now()
            failure = self._keeper.failure
            if ending == FINISHED and failure is not None and ending_for(failure) != FINISHED:
                raise failure
        except BaseException as error:
            self._ending = ending_for(error)
            raise
        finally:
            self._say_goodbye(self._ending)

    def flush(self, patient: bool = True) -> None:
        reminder = Reminder()
        limit = _GOODBYE_SECS if self._ending == INTERRUPTED else _FLUSH_SECS
        while not self._parts.saves.wait(0.5) and (patient or reminder.waited < limit):
            reminder.remind("the last checkpoint to be committed")

    def close(self, ending: str = FAILED) -> None:
        try:
            self.finish(ending)
        finally:
            if self in _open and not preemption.received():
                del _open[self]
                self._stopped.set()
                preemption.unregister(self)
                self._keeper.close()
                self._close_directories()
                if self._job.plan.is_chief and (
                    self._ending == FINISHED or not self._parts.snapshots.enabled
                ):
                    self._parts.snapshots.discard()

    def _announce(self, outcome: Outcome, seconds: float) -> None:
        role, step = self._keeper.role, "" if outcome.step is None else f" at step {outcome.step}"
        afresh = "To start afresh instead, set RESILIENT_TF_RUN to a new name."
        if outcome.action == "adopt":
            logger.warning(
                "Adopted the live state of the parameter servers%s, 0 steps lost. %s", step, afresh
            )
        elif outcome.action == "restore" and not self._job.only_restores:
            logger.info("Resuming from %s%s. %s", outcome.source, step, afresh)
        cause = "The worker was restarted" if isinstance(role, Worker) and role.is_restart else ""
        self._parts.journal.emit(
            events.START, step=outcome.step, action=outcome.action, cause=cause, seconds=seconds
        )

    def _tend(self) -> None:
        snapshots, observer = self._parts.snapshots, self._parts.observer
        reported = False
        while not self._stopped.wait(_TICK_SECS) and self._keeper.failure is None:
            connection = self._keeper.ready
            if connection is None:
                continue
            self._parts.journal.progress(observer.step, snapshots.age_secs())
            try:
                if snapshots.is_due(observer.writes):
                    snapshots.take(connection, observer.writes)
            except (Severed, tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError):
                pass  # The watchdog or the next step meets the same fault.
            except Exception as error:
                if not reported and connection.link.fault is None:
                    reported = True
                    logger.warning("A snapshot failed (%s). Training goes on.", one_line(error))

    def _usual_save(self, step: int | None) -> Save:
        plan = self._job.plan
        schedule = plan.schedule or Schedule(plan.saver)
        assert plan.directory is not None
        meta_graph = self._parts.saves.meta_graph(schedule.saver) if schedule.writes_meta_graph else None
        name = compat.checkpoint_name(schedule.saver, schedule.basename, step)
        return Save(schedule.saver, plan.directory, name, meta_graph)

    def _save_now(self) -> None:
        step = self._keeper.call(lambda connection: self._parts.loader.read_step(connection.link))
        self._parts.saves.save(self._usual_save(step))

    def _save_for_sigterm(self) -> None:
        keeper, job, parts = self._keeper, self._job, self._parts
        connection, grace_secs = keeper.ready, job.options.preemption_grace_secs
        self._stopped.set()
        if not job.plan.is_chief or job.only_restores or self._ending == FINISHED:
            return
        logger.warning("SIGTERM: saving within %g s, then exiting.", grace_secs)
        saves = job.plan.directory is not None and parts.snapshots.saver is not None
        captured = None
        if connection is not None and keeper.role.started:
            # It stays closed: a step after the capture would be lost.
            connection.gate.close()

            def capture() -> Any:
                patience = min(grace_secs / 4, 0.1 if job.coupling.coupled else 5.0)
                with connection.gate.closed(patience, connection.link.severed.is_set):
                    if not saves:
                        return parts.snapshots.take(connection, patience_secs=0)
                    step = parts.loader.read_step(connection.link)
                    return parts.saves.prepare(self._usual_save(step), connection)

            try:
                captured = Call(capture).start().result(min(0.6 * grace_secs, threading.TIMEOUT_MAX))
            except (queue.Empty, Severed, OSError, tf.errors.OpError) as error:
                logger.warning("The servers' state could not be captured (%s).", one_line(error))
        if captured is not None:
            captured()
        elif saves and parts.snapshots.run_id:
            parts.saves.publish_newest_snapshot(self._usual_save)
            parts.saves.wait()
        parts.journal.emit(events.END, step=parts.observer.step, action=PREEMPTED)
        self._close_directories()

    def _say_goodbye(self, ending: str) -> None:
        keeper, plan = self._keeper, self._job.plan
        if keeper.role.started and keeper.failure is None and not self._job.in_process:
            leave = Call(lambda: keeper.call(lambda connection: keeper.role.leave(connection.link, ending)))
            try:
                leave.start().result(_GOODBYE_SECS if ending == FINISHED else _GOODBYE_SECS / 5)
            except Exception as error:
                if ending == FINISHED:
                    logger.warning(
                        "The cluster was not told that %s has finished (%s).", self._job.task, one_line(error)
                    )
        if plan.is_chief and not self._job.only_restores:
            self._parts.journal.emit(events.END, step=self._parts.observer.step, action=ending)
            if plan.directory is not None:
                self._flush_summaries()
                plan.directory.sync()
                if ending == FINISHED and (plan.schedule is not None or self._parts.saves.committed_serial):
                    plan.directory.mark_finished()
        if isinstance(keeper.role, Chief) and ending == FINISHED:
            _last_finished_chief[:] = [keeper.role]

    def _flush_summaries(self) -> None:
        writer = self._job.plan.summary_writer()
        if writer is not None:
            writer.flush()

    def _close_directories(self) -> None:
        self._flush_summaries()
        for directory in (self._job.plan.directory, *self.other_directories.values()):
            if directory is not None:
                directory.close()
                _closed_directories[directory.url] = directory


def at_exit() -> None:
    """Closes what the script left open, and lets the servers know if the chief's process ends cleanly."""
    if preemption.received():
        return
    ending = ending_for(exit_error or getattr(sys, "last_value", None))
    for lifecycle in list(_open):
        try:
            lifecycle.close(ending)
        except Exception as failure:
            logger.error("%s", failure)
    # Scripts export into their directory after the session.
    while _closed_directories:
        _closed_directories.popitem()[1].close()
    while _last_finished_chief:
        chief = _last_finished_chief.pop()
        if ending == FINISHED and chief.marker is not None and chief.marker.state == FINISHED:
            _announce_exit(chief)


def _announce_exit(chief: Chief) -> None:
    job, ours = chief.job, chief.marker
    assert ours is not None
    hosts = [host for host in job.placement.hosts if host != job.topology.task]
    if not hosts or not all(each.present for each in job.peers.probe().values()):
        return
    link = Link(job.plan.master, None, side_config(list(job.placement.filters)))

    def announce() -> None:
        if set(job.board.look(link, slots=False).markers.values()) == {ours}:
            job.board.write_marker(link, dataclasses.replace(ours, chief_exited=True))

    with contextlib.suppress(queue.Empty, tf.errors.OpError, RuntimeError):
        Call(announce).start().result(_GOODBYE_SECS)
        link.sever(Severed("The process is ending"))
        link.closed.wait(1.0)
