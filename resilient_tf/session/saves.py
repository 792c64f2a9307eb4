"""`Saver.save` on our session."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Callable

from ..checkpoint.contents import Contents
from ..checkpoint.managers import Managers
from ..checkpoint.stored.names import DEFAULT_STATE_FILE, step_of
from ..checkpoint.stored.state import is_renamed
from ..errors import RecoveryFailedError
from ..log import logger
from ..recovery.state import SharedState
from ..runtime import compat
from ..runtime.compat import tf
from ..storage.resolver import is_url
from .caller import Caller
from .checkpointer import Checkpointer, Save
from .job import Job
from .plan import Schedule
from .progress import Progress
from .reporter import Reporter
from .shutdown import Shutdown


class Saves:
    def __init__(
        self,
        job: Job,
        state: SharedState,
        checkpointer: Checkpointer,
        managers: Managers,
        contents: Contents,
        progress: Progress,
        shutdown: Shutdown,
        reporter: Reporter,
    ) -> None:
        self._reporter = reporter
        self._job, self._state, self._checkpointer, self._managers = job, state, checkpointer, managers
        self._contents, self._progress, self._shutdown = contents, progress, shutdown
        self._handled: dict[Any, object] = {}
        """For each Saver, a token of the last save that we made or committed for it."""
        self._warned_of: set[type] = set()

    def save(
        self,
        caller: Caller,
        is_scheduled: bool,
        saver: Any,
        session: Any,
        save_path: Any,
        global_step: Any,
        latest_filename: str | None,
        meta_suffix: str,
        write_meta_graph: bool,
        write_state: bool,
        strip_default_attrs: bool,
        *rest: Any,
    ) -> Any:
        def as_stock() -> Any:
            arguments = global_step, latest_filename, meta_suffix, write_meta_graph, write_state
            return compat.stock_save(saver, session, save_path, *arguments, strip_default_attrs, *rest)

        checkpointer, (folder, base) = self._checkpointer, os.path.split(os.fsdecode(save_path))
        state_file = latest_filename or DEFAULT_STATE_FILE
        if self._contents.layout(saver).unknown is not None:
            return self.watch_save(saver, state_file, as_stock)
        self._handled[saver] = object()
        known = self._managers.find(folder, state_file)
        is_odd = os.path.dirname(state_file) or (global_step is None and base in ("", state_file))
        if is_odd or (not self._job.plan.is_chief and (write_state or (known and is_url(folder)))):
            # Stock knows what to do with odd names, and a worker must not take the directory from its chief.
            return as_stock()
        with self._shutdown.watching_for_rollback():
            if global_step is not None and not isinstance(global_step, tf.compat.integral_types):
                global_step = session.run(global_step)
            step = None if global_step is None else int(global_step)
            meta_graph = checkpointer.meta_graph(saver, strip_default_attrs) if write_meta_graph else None
            if write_state or is_url(folder) or (known and known.is_claimed):
                directory = self._managers.open(folder, state_file)
                save = Save(saver, directory, base, folder, step, meta_graph, meta_suffix, write_state)
                if write_state and self._job.plan.script_loads:
                    self._learn_from(save)
                prefix = self._commit(save, caller, is_scheduled)
            else:
                prefix = os.path.join(folder, checkpointer.export(saver, folder, base, step, caller))
                if meta_graph is not None:
                    compat.write_atomically(f"{prefix}.{meta_suffix}", meta_graph())
        if os.path.basename(prefix) != compat.checkpoint_name(saver, base, step):
            self._shutdown.note_unnoticed_rollback()
        self._shutdown.confirm_finished()
        return prefix

    def watch_save(self, saver: Any, latest_filename: str | None, save: Callable[[], Any]) -> Any:
        """Runs `save`, which may write a checkpoint by stock's route. If it does, that is committed too."""
        main, undone = self._job.plan.directory, self._progress.steps_undone
        token, listed = self._handled.get(saver), saver.last_checkpoints
        if main is not None:
            main.expect_own_save()
        try:
            result = save()
        except tf.errors.OpError:
            if self._handled.get(saver) is token:
                self._warn_of_own_saves(saver)
            raise
        prefix = result if isinstance(result, str) else (saver.last_checkpoints or [None])[-1]
        if self._handled.get(saver) is not token or prefix is None:
            return result
        self._handled[saver] = object()
        self._warn_of_own_saves(saver)
        self._refuse_untrue_name(prefix, undone)
        if self._job.plan.is_chief:
            self._commit_own_save(saver, prefix, latest_filename or DEFAULT_STATE_FILE, listed)
        return result

    def _learn_from(self, save: Save) -> None:
        """A plain script's directory is the first that it saves all of its weights to."""
        job, directory, step = self._job, save.directory, self._progress.step
        is_whole = job.model.weights <= self._contents.layout(save.saver).covered
        if not is_whole or job.plan.directory not in (None, directory):
            return
        if job.plan.directory is None:
            self._shutdown.note_directory(directory)
            directory.open_for_writing()
            if is_renamed(directory.record().stamp, job.options.run):
                directory.start_afresh()
            self._managers.keep_open(directory)
            self._reporter.begin_log(directory)
        # A script may read an epoch from the name, so a save of ours needs names that hold the step.
        holds_step = step is not None and (save.step is None or 0.9 * step - 2 <= save.step <= step + 2)
        schedule = Schedule(save.saver, save.base, save.meta_graph is not None, is_extra=True)
        job.plan = dataclasses.replace(
            job.plan, directory=directory, saver=save.saver, schedule=schedule if holds_step else None
        )

    def _commit(self, save: Save, caller: Caller, is_scheduled: bool) -> str:
        if not is_scheduled:
            committed = self._checkpointer.save(save, caller)
            return (
                committed if is_url(save.folder) else os.path.join(save.folder, os.path.basename(committed))
            )
        if not self._was_just_restored(save):
            self._checkpointer.schedule(save, caller)
        return os.path.join(save.folder, save.name)

    def _commit_own_save(self, saver: Any, prefix: str, state_file: str, listed_before: list[str]) -> None:
        managers, (folder, name) = self._managers, os.path.split(prefix)
        # With write_state=False there is nothing to commit, and the files go as any others do.
        if not compat.is_named_newest(prefix, state_file) or (
            is_url(folder) and not managers.find(folder, state_file)
        ):
            return
        directory = managers.open(folder, state_file)
        left = map(os.path.split, set(listed_before).difference(saver.last_checkpoints))
        left_list = [each for where, each in left if directory.holds(where)]
        self._checkpointer.commit_own_save(Save(saver, directory, name, folder, None, None), left_list)

    def _warn_of_own_saves(self, saver: Any) -> None:
        if type(saver) not in self._warned_of:
            self._warned_of.add(type(saver))
            logger.warning(
                "%s saves in a way of its own (%s), so it takes stock's route: training waits for each save, "
                "and every parameter server needs the checkpoint directory.",
                type(saver).__name__,
                self._contents.layout(saver).unknown or "it overrides save",
            )

    def _refuse_untrue_name(self, prefix: str, undone_before: int) -> None:
        """Such a checkpoint cannot be renamed, since we do not know all of its parts."""
        progress, named = self._progress, step_of(prefix)
        if progress.steps_undone != undone_before or not progress.names_truly(named, progress.step):
            raise RecoveryFailedError(
                f"A lost parameter server took the run back to step {progress.step}, so {prefix} holds an "
                "earlier state than the script meant to save. Start this task again, and it trains on from "
                "there."
            )

    def _was_just_restored(self, save: Save) -> bool:
        """Stock's hook and Supervisor save at once, over the checkpoint that they have just read."""
        plan = self._job.plan
        is_same = (save.name, save.directory, save.saver) == (
            self._state.now.load.checkpoint,
            plan.directory,
            plan.saver,
        )
        return is_same and not self._progress.state_writes and self._checkpointer.is_committed_already(save)
