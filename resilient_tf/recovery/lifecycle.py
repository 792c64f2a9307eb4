"""A session from its first log line to its last: background snapshots, SIGTERM, and how it ends."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from typing import Any, Callable, Iterator, cast

from .. import events, log
from ..calls import Call, spawn
from ..checkpoint import run_names
from ..checkpoint.directory import RunDirectory
from ..checkpoint.stored.retention import SaverRetention
from ..cluster.markers import FINISHED, INTERRUPTED
from ..cluster.ps_exit import announce_exit
from ..errors import RecoveryFailedError
from ..log import Reminder, logger, one_line
from ..options import Options
from ..runtime import preemption
from ..runtime.compat import tf
from ..runtime.process import Task, process
from .chief import Chief
from .classify import Meaning, classify
from .journal import Outcome
from .keeper import Keeper
from .last_save import LastSave
from .pace import LEAST_INTERVAL_SECS
from .worker import Worker

FAILED, PREEMPTED = "failed", "preempted"
_TICK_SECS = 0.1
_GOODBYE_SECS = 5.0
_FLUSH_SECS = 30.0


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
        logger.info("Checkpoints are kept in %s.%s", directory.shown_url, copy)
    return directory


def ending_for(error: BaseException | None) -> str:
    """How a session ends, given the exception that is in flight or was recorded."""
    if preemption.received():
        return PREEMPTED
    if preemption.was_signalled():
        return FAILED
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
        self._owns_run = self._job.plan.is_chief and not self._job.only_restores
        self._last_save = LastSave(keeper)
        self._ending: str | None = None
        self._stopped = threading.Event()
        self._has_finished = self._closed = False
        self._unnoticed_undone = 0

    def start(self) -> None:
        job, plan, began = self._job, self._job.plan, time.monotonic()
        process.sessions_opened += 1
        process.at_end(self, self._close_at_end)
        preemption.register(self, self._on_sigterm, job.options.preemption_grace_secs)
        try:
            if self._owns_run:
                run_names.session_opens(
                    self, plan.directory.shown_url if plan.directory else "", job.options.run
                )
                self._parts.snapshots.check_saver()
            outcome = self._keeper.start()
            self._take_up_directory(outcome)
            if plan.is_chief and plan.directory is not None and plan.schedule is not None:
                if self._parts.snapshots.omissions.why_captures_fall_short is None:
                    self._parts.checkpointer.routes.is_through_servers(plan.schedule.saver, plan.directory)
                if job.model.trains:
                    self._parts.snapshots.clear_debris(plan.directory.local_path)
        except BaseException:
            self._ending = FAILED
            self.close(None)
            raise
        self._announce(outcome, time.monotonic() - began)
        if self._owns_run:
            spawn("snapshots", self._tend)

    def finish(self, error: BaseException | None) -> None:
        """Commits what is pending and tells the cluster. The session stays usable."""
        if self._ending is not None:
            return
        self._ending = ending = ending_for(error)
        self._stopped.set()
        run_names.session_ends(self)
        if ending == PREEMPTED:
            return
        try:
            if self._owns_run and isinstance(self._keeper.current.failure, RecoveryFailedError):
                self._last_save.after_giving_up()
            self.flush({FINISHED: float("inf"), INTERRUPTED: _GOODBYE_SECS}.get(ending, _FLUSH_SECS))
            if ending == FINISHED and ending_for(self._keeper.current.failure) != FINISHED:
                raise cast(BaseException, self._keeper.current.failure)
            if ending == FINISHED:
                self._parts.checkpointer.retry_failed_saves(self._read_step)
                self._refuse_if_undone()
        except BaseException as raised:
            self._ending, error = ending_for(raised), raised
            raise
        finally:
            self._tell_cluster(self._ending)
            if self._owns_run:
                self._record_end(self._ending, error)
            self._has_finished = True

    @contextlib.contextmanager
    def watching_for_rollback(self) -> Iterator[None]:
        """Around a save or the hooks' end, during which the script has no way to notice one."""
        undone = self._parts.observer.steps_undone
        try:
            yield
        finally:
            if self._parts.observer.steps_undone != undone:
                self.note_unnoticed_rollback()

    def note_unnoticed_rollback(self) -> None:
        """The script acts on a step that a fault has undone. Unless it trains on, it has not finished."""
        self._unnoticed_undone = self._parts.observer.steps_undone

    def confirm_finished(self) -> None:
        """After a save, which may follow the session's end."""
        if self._ending == FINISHED and self._has_finished:
            try:
                self._refuse_if_undone()
            except RecoveryFailedError as error:
                self._ending = FAILED
                self._record_end(FAILED, error)
                raise

    def flush(self, limit_secs: float = float("inf")) -> None:
        reminder = Reminder()
        while not self._parts.checkpointer.managers.wait(0.5) and reminder.waited < limit_secs:
            reminder.remind("the last checkpoint to be committed")

    def close(self, error: BaseException | None) -> None:
        try:
            self.finish(error)
        finally:
            if not self._closed and not preemption.received():
                self._closed = True
                self._stopped.set()
                run_names.session_ends(self)
                process.cancel(self)
                preemption.unregister(self)
                self._keeper.close()
                self._close_directories()
                if self._owns_run:
                    self._parts.snapshots.discard(run_is_over=self._ending == FINISHED)

    def _take_up_directory(self, outcome: Outcome) -> None:
        plan = self._job.plan
        directory, saver = plan.directory, plan.saver
        if directory is None:
            return
        if not self._owns_run:
            directory.join(plan.is_chief)
        has_resumed = plan.is_chief and plan.resumes and outcome.action != "initialise"
        if has_resumed and isinstance(saver, tf.train.Saver):
            SaverRetention(saver, directory.script_path, directory.holds).inherit(directory.listed())

    def _read_step(self) -> int | None:
        return self._keeper.call(lambda connection: self._parts.loader.read_step(connection.link))

    def _refuse_if_undone(self) -> None:
        observer = self._parts.observer
        if not self._owns_run or observer.steps_undone != self._unnoticed_undone:
            return
        reached = observer.undone_last_step
        step = None if reached is None else self._read_step()
        if observer.is_last_update_undone or (reached is not None and step is not None and step < reached):
            how_far = "" if step is None else f" from step {reached} to {step}"
            raise RecoveryFailedError(
                f"A lost parameter server took the run back{how_far} after the last step of "
                f"{self._job.where}, so the run has not finished. Start this task again, and it trains on "
                "from there."
            )

    def _close_at_end(self, error: BaseException | None) -> None:
        # Python does not tell an exit handler about sys.exit(1).
        if error is None and not (process.is_under_run or self._job.plan.is_stopping()):
            error = RuntimeError("The process ended with the session open.")
        self.close(error)

    def _announce(self, outcome: Outcome, seconds: float) -> None:
        role, step = self._keeper.role, "" if outcome.step is None else f" at step {outcome.step}"
        afresh = "To start afresh instead, set RESILIENT_TF_RUN to a new name."
        if outcome.action == "adopt":
            logger.warning("Adopted the live state of the parameter servers%s. %s", step, afresh)
        elif outcome.action == "restore" and self._owns_run:
            logger.info("Resuming from %s%s. %s", outcome.source, step, afresh)
        cause = "The worker was restarted" if isinstance(role, Worker) and role.is_restart else ""
        self._parts.journal.emit(
            events.START, step=outcome.step, action=outcome.action, cause=cause, seconds=seconds
        )

    def _tend(self) -> None:
        snapshots, observer = self._parts.snapshots, self._parts.observer
        reported = False
        # Scripts save as soon as their session is open, and that capture is a snapshot too.
        snapshots.postpone(LEAST_INTERVAL_SECS)
        while not self._stopped.wait(_TICK_SECS) and self._keeper.current.failure is None:
            connection = self._keeper.current.ready
            if connection is None:
                continue
            self._parts.journal.progress(observer.step, snapshots.age_secs())
            try:
                if snapshots.is_due():
                    snapshots.take(connection)
            except Exception as error:
                # The watchdog or the next step meets the same fault.
                if not reported and classify(error, self._job.options.retry) is Meaning.BUG:
                    reported = True
                    logger.warning("A snapshot failed (%s). Training goes on.", one_line(error))

    def _on_sigterm(self) -> None:
        self._stopped.set()
        if self._owns_run:
            grace_secs = self._job.options.preemption_grace_secs
            logger.warning("SIGTERM: saving within %g s, then exiting.", grace_secs)
            began = time.monotonic()
            self._last_save.within(grace_secs)
            # The saves that it went ahead of share what is left with the other files.
            self._parts.checkpointer.managers.wait(
                min((began + grace_secs - time.monotonic()) / 2, _FLUSH_SECS)
            )
            self._parts.journal.emit(events.END, step=self._parts.observer.step, action=PREEMPTED)
        self._close_directories()

    def _tell_cluster(self, ending: str) -> None:
        keeper, role = self._keeper, self._keeper.role
        if not role.started or keeper.current.failure is not None or self._job.in_process:
            return
        leave = Call(lambda: keeper.call(lambda connection: role.leave(connection.link, ending))).start()
        try:
            leave.result(_GOODBYE_SECS if ending == FINISHED else _GOODBYE_SECS / 5)
        except Exception as error:
            if ending == FINISHED:
                reason = one_line(error) if leave.done() else "it did not answer"
                logger.warning("The cluster was not told that %s has finished (%s).", self._job.task, reason)
        if isinstance(role, Chief) and role.marker is not None and role.marker.state == FINISHED:
            job = self._job
            announce = functools.partial(
                announce_exit, job.plan.master, job.placement, job.peers, role.marker
            )
            process.at_end(job.plan.master, _if_clean(announce))

    def _record_end(self, ending: str, error: BaseException | None) -> None:
        plan, cause = self._job.plan, one_line(error) if error and ending == FAILED else ""
        self._parts.journal.emit(events.END, step=self._parts.observer.step, action=ending, cause=cause)
        if plan.directory is None:
            return
        self._flush_summaries()
        plan.directory.sync()
        if ending != FINISHED:
            process.cancel(("finished", plan.directory.url))
            plan.directory.withdraw_finished()
        elif plan.directory.is_claimed:
            if process.is_under_run:
                # The script may open another session, and its evaluators should wait for that.
                process.at_end(("finished", plan.directory.url), _if_clean(plan.directory.mark_finished))
            else:
                plan.directory.mark_finished()

    def _flush_summaries(self) -> None:
        writer = self._job.plan.summary_writer()
        if writer is not None:
            writer.flush()

    def _close_directories(self) -> None:
        self._flush_summaries()
        for directory in (manager.directory for manager in self._parts.checkpointer.managers):
            directory.close()
            # Scripts export into their directory after the session, and closing again sends that too.
            process.at_end(("sync", directory.url, directory.state_file), _always(directory.close))


def _always(work: Callable[[], None]) -> Task:
    return lambda _: work()


def _if_clean(work: Callable[[], None]) -> Task:
    return lambda error: work() if ending_for(error) == FINISHED else None
