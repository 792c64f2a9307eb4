"""The one routine that ends a session. `recovery/endings` says what each reason saves."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from typing import Callable, Iterator

from .. import events
from ..calls import Call
from ..checkpoint import run_names
from ..checkpoint.directory import RunDirectory
from ..checkpoint.managers import Managers
from ..cluster.peers import Peers
from ..cluster.ps_exit import announce_exit
from ..errors import RecoveryFailedError
from ..log import Reminder, logger, one_line
from ..recovery.endings import FAILED, FINISHED, GAVE_UP, INTERRUPTED, PREEMPTED, Ending, Saves
from ..recovery.event_queue import EventQueue
from ..recovery.roles import JobOver
from ..recovery.state import SharedState
from ..runtime import preemption
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.process import Task, process
from .checkpointer import Checkpointer
from .connector import CLOSE_SECS
from .departure import Departure
from .dispatcher import Dispatcher
from .elastic_inputs import ElasticInputs
from .job import Job
from .last_save import LastSave
from .loader import Loader
from .position_keeper import PositionKeeper
from .progress import Progress
from .reporter import Reporter


def ending_for(error: BaseException | None) -> Ending:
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
        FINISHED
        if error is None or isinstance(error, (tf.errors.OutOfRangeError, StopIteration, JobOver))
        else FAILED
    )


class Shutdown:
    def __init__(
        self,
        job: Job,
        state: SharedState,
        event_queue: EventQueue,
        dispatcher: Dispatcher,
        checkpointer: Checkpointer,
        managers: Managers,
        last_save: LastSave,
        loader: Loader,
        progress: Progress,
        reporter: Reporter,
        peers: Peers,
        keeper: PositionKeeper,
        departure: Departure | None,
        elastic: ElasticInputs,
        on_closed: Callable[[Ending], None],
    ) -> None:
        self.begun = threading.Event()
        self._job, self._state, self._event_queue, self._dispatcher = job, state, event_queue, dispatcher
        self._checkpointer, self._managers, self._last_save = checkpointer, managers, last_save
        self._loader, self._progress, self._reporter, self._peers = loader, progress, reporter, peers
        self._keeper, self._departure, self._elastic, self._on_closed = keeper, departure, elastic, on_closed
        self._ending: Ending | None = None
        self._has_finished = self._closed = False
        self._unnoticed_undone = 0

    @property
    def may_be_undone(self) -> bool:
        """Whether the script, if it ends now, does so on steps that a fault has undone."""
        is_unnoticed = self._progress.steps_undone == self._unnoticed_undone
        return self._job.owns_run and is_unnoticed and self._progress.undone_last_step is not None

    def register(self) -> None:
        """For the endings that the script does not ask for."""
        job, directory = self._job, self._job.plan.directory
        if job.profile.trains:
            process.open_masters[self] = job.plan.master
        process.at_end(self, self._close_at_end)
        preemption.register(self, self._on_sigterm, job.options.preemption_grace_secs)
        if job.owns_run and not job.plan.script_loads:
            self.note_directory(directory)

    def note_directory(self, directory: RunDirectory | None) -> None:
        run_names.session_opens(self, directory.shown_url if directory else "", self._job.options.run)

    def finish(self, error: BaseException | None) -> None:
        """Commits what is pending and tells the cluster. The session stays usable."""
        if self._ending is not None:
            return
        self._ending = ending = ending_for(error)
        run_names.session_ends(self)
        process.open_masters.pop(self, None)
        if ending is PREEMPTED or self._state.now.start is None:
            return
        failure = self._event_queue.failure
        if isinstance(failure, RecoveryFailedError):
            self._end(GAVE_UP, failure)
            if ending is FINISHED:
                raise failure
        else:
            self._end(ending, error)

    def close(self, error: BaseException | None) -> None:
        try:
            self.finish(error)
        finally:
            if not self._closed and not preemption.received():
                self._closed = True
                self.begun.set()
                self._elastic.close()
                process.cancel(self)
                preemption.unregister(self)
                self._event_queue.end(RuntimeError("Attempted to use a closed Session."))
                if self._state.now.connection is not None:
                    self._state.now.connection.closed.wait(CLOSE_SECS)
                self._close_directories()
                self._on_closed(self._ending or FAILED)

    @contextlib.contextmanager
    def watching_for_rollback(self) -> Iterator[None]:
        """Around a save or the hooks' end, during which the script has no way to notice one."""
        undone = self._progress.steps_undone
        try:
            yield
        finally:
            if self._progress.steps_undone != undone:
                self.note_unnoticed_rollback()

    def note_unnoticed_rollback(self) -> None:
        """The script acts on a step that a fault has undone. Unless it trains on, it has not finished."""
        self._unnoticed_undone = self._progress.steps_undone

    def confirm_finished(self) -> None:
        """After a save, which may follow the session's end."""
        if self._ending is FINISHED and self._has_finished:
            try:
                self._refuse_if_undone()
            except RecoveryFailedError as error:
                self._ending = FAILED
                self._record_end(FAILED, error)
                raise

    def wait_for_workers(self) -> bool:
        """Before the last save of a session that finishes. Returns whether that may lack their work."""
        if self._departure is None or self._event_queue.failure is not None:
            return False
        self._departure.begin_closing()
        return self._departure.wait_for_workers(self._last_save.unless_saved)

    def flush(self, limit_secs: float = float("inf")) -> None:
        reminder = Reminder()
        while not self._managers.wait(min(0.5, limit_secs)) and reminder.waited < limit_secs:
            reminder.remind("the last checkpoint to be committed")

    def _end(self, ending: Ending, error: BaseException | None) -> None:
        try:
            self._elastic.hand_back(has_failed=ending is FAILED)
            # Until `begun`, snapshots go on.
            if ending is FINISHED and self.wait_for_workers():
                self.flush()
                self._last_save.unless_saved()
            self.begun.set()
            self._save(ending)
        except BaseException as raised:
            ending, error = ending_for(raised), raised
            raise
        finally:
            self.begun.set()
            self._ending = ending
            self._tell_cluster(ending)
            if self._job.owns_run:
                self._record_end(ending, error)
            else:
                self._reporter.flush()
            self._has_finished = True

    def _save(self, ending: Ending) -> None:
        flush_secs, grace_secs = ending.flush_secs, self._job.options.preemption_grace_secs
        if ending.saves is Saves.NEWEST_SNAPSHOT and self._job.owns_run:
            self._last_save.after_giving_up()
        if ending.saves is Saves.LIVE_STATE and self._job.owns_run:
            logger.warning("SIGTERM: saving within %g s, then exiting.", grace_secs)
            deadline = time.monotonic() + grace_secs
            self._last_save.within(grace_secs)
            # The saves that it went ahead of share what is left with the other files.
            flush_secs = min((deadline - time.monotonic()) / 2, flush_secs)
        self.flush(flush_secs)
        if ending.saves is Saves.EVERYTHING:
            failure = self._event_queue.failure
            if failure is not None and not isinstance(failure, JobOver):
                raise failure
            self._checkpointer.retry_failed_saves(self._read_step)
            self._refuse_if_undone()
            self._leave_input()

    def _leave_input(self) -> None:
        directory, self._keeper.is_finished = self._job.plan.directory, True
        if self._departure is not None:
            self._departure.leave()
        if self._job.owns_run and directory is not None and directory.is_claimed:
            directory.discard_positions()

    def _read_step(self) -> int | None:
        return self._dispatcher.call(self._loader.read_step)

    def _refuse_if_undone(self) -> None:
        reached = self._progress.undone_last_step
        if not self.may_be_undone or reached is None:
            return
        step = self._read_step()
        if step is None or step < reached:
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

    def _on_sigterm(self) -> None:
        self._end(PREEMPTED, None)
        self._close_directories()

    def _tell_cluster(self, ending: Ending) -> None:
        job = self._job
        if not ending.goodbye_secs or self._event_queue.failure is not None or job.in_process:
            return

        def tell(connection: Connection) -> None:
            if self._departure is not None:
                self._departure.confirm_closing()
            if self._state.now.marker is not None:
                self._reporter.exchange(connection)
            if job.owns_run:
                self._keeper.offer_snapshots(connection, False)
            self._event_queue.request(
                lambda role: role.leave(self._state.now.connection, ending.action)
            ).result()

        leave = Call(lambda: self._dispatcher.call(tell)).start()
        try:
            leave.result(ending.goodbye_secs)
        except Exception as error:
            if ending is FINISHED:
                reason = one_line(error) if leave.done() else "it did not answer"
                logger.warning("The cluster was not told that %s has finished (%s).", job.task, reason)
        marker = self._state.now.marker
        if job.owns_run and marker is not None and ending is FINISHED:
            closed = self._state.now.connection.closed
            announce = functools.partial(
                announce_exit, job.plan.master, job.placement, self._peers, marker, closed
            )
            process.at_end(job.plan.master, _if_clean(announce))

    def _record_end(self, ending: Ending, error: BaseException | None) -> None:
        directory = self._job.plan.directory
        cause = one_line(error) if error and ending.action == FAILED.action else ""
        self._reporter.emit(events.END, step=self._progress.step, action=ending.action, cause=cause)
        self._reporter.flush()
        if directory is None or ending is PREEMPTED:
            return
        self._flush_summaries()
        directory.sync()
        if ending is not FINISHED:
            process.cancel(("finished", directory.url))
            directory.withdraw_finished()
        elif directory.is_claimed and process.is_under_run:
            # The script may open another session, and its evaluators should wait for that.
            process.at_end(("finished", directory.url), _if_clean(directory.mark_finished))
        elif directory.is_claimed:
            directory.mark_finished()

    def _flush_summaries(self) -> None:
        writer = self._job.plan.summary_writer()
        if writer is not None:
            writer.flush()

    def _close_directories(self) -> None:
        self._flush_summaries()
        for directory in (manager.directory for manager in self._managers):
            directory.close()
            # Scripts export into their directory after the session, and closing again sends that too.
            process.at_end(("sync", directory.url, directory.state_file), _always(directory.close))


def _always(work: Callable[[], None]) -> Task:
    return lambda _: work()


def _if_clean(work: Callable[[], None]) -> Task:
    return lambda error: work() if ending_for(error) is FINISHED else None
