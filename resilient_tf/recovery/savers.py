"""`Saver.save` and `Saver.restore` on our session."""

from __future__ import annotations

import os
import threading
from typing import Any, Callable

from ..calls import ThreadFlag
from ..checkpoint.bundle import BundleError, MissingFileError, open_checkpoint
from ..checkpoint.lookup import local_prefix
from ..checkpoint.restore import damaged, keys_of, restore
from ..checkpoint.stored.names import DEFAULT_STATE_FILE, step_of
from ..errors import RecoveryFailedError
from ..log import logger
from ..runtime import compat
from ..runtime.compat import tf
from ..storage.resolver import is_url
from .checkpointer import Save
from .keeper import Keeper
from .lifecycle import Lifecycle


class SaverCalls:
    def __init__(self, keeper: Keeper, lifecycle: Lifecycle) -> None:
        self._keeper, self._parts, self._job = keeper, keeper.parts, keeper.job
        self._lifecycle, self._checkpointer = lifecycle, keeper.parts.checkpointer
        self._handled: dict[Any, object] = {}
        """For each Saver, a token of the last save that we made or committed for it."""
        self._warned_of: set[type] = set()
        self.scheduled = ThreadFlag()
        """Raised where saves belong to a schedule, and nobody waits to read them."""

    def save(
        self,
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
        if self._parts.snapshots.layout(saver).unknown is not None:
            return self.watch_save(saver, state_file, as_stock)
        self._handled[saver] = object()
        known = checkpointer.managers.find(folder, state_file)
        is_odd = os.path.dirname(state_file) or (global_step is None and base in ("", state_file))
        if is_odd or (not self._job.plan.is_chief and (write_state or (known and is_url(folder)))):
            # Stock knows what to do with odd names, and a worker must not take the directory from its chief.
            return as_stock()
        with self._lifecycle.watching_for_rollback():
            if global_step is not None and not isinstance(global_step, tf.compat.integral_types):
                global_step = session.run(global_step)
            step = None if global_step is None else int(global_step)
            meta_graph = checkpointer.meta_graph(saver, strip_default_attrs) if write_meta_graph else None
            if write_state or is_url(folder) or (known and known.is_claimed):
                directory = checkpointer.managers.open(folder, state_file)
                prefix = self._commit(
                    Save(saver, directory, base, folder, step, meta_graph, meta_suffix, write_state)
                )
            else:
                prefix = os.path.join(folder, checkpointer.export(saver, folder, base, step))
                if meta_graph is not None:
                    compat.write_atomically(f"{prefix}.{meta_suffix}", meta_graph())
        if os.path.basename(prefix) != compat.checkpoint_name(saver, base, step):
            self._lifecycle.note_unnoticed_rollback()
        self._lifecycle.confirm_finished()
        return prefix

    def watch_save(self, saver: Any, latest_filename: str | None, save: Callable[[], Any]) -> Any:
        """Runs `save`, which may write a checkpoint by stock's route. If it does, that is committed too."""
        main, undone = self._job.plan.directory, self._parts.observer.steps_undone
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

    def restore(self, saver: Any, session: Any, save_path: Any) -> None:
        loader, keeper = self._parts.loader, self._keeper
        path = None if save_path is None else os.fsdecode(save_path)
        if path is not None and self._would_undo_training(path):
            logger.warning("Skipping the script's restore of %s, which would undo the training since.", path)
            return
        if not keeper.is_building:
            self._checkpointer.wait_for_deferred_capture()
        prefix = path and (path if path == loader.verified else local_prefix(path, self._job.options))
        is_known = self._parts.snapshots.layout(saver).unknown is None
        if not (prefix and is_known and self._restore_through_here(saver, prefix)):
            compat.stock_restore(saver, session, prefix or save_path)
        if not keeper.is_building:
            keeper.call(self._note_restore)

    def _commit(self, save: Save) -> str:
        if not self._is_scheduled(save.saver):
            committed = self._checkpointer.save(save)
            return (
                committed if is_url(save.folder) else os.path.join(save.folder, os.path.basename(committed))
            )
        if not self._was_just_restored(save):
            self._checkpointer.schedule(save)
        return os.path.join(save.folder, save.name)

    def _commit_own_save(self, saver: Any, prefix: str, state_file: str, listed_before: list[str]) -> None:
        managers, (folder, name) = self._checkpointer.managers, os.path.split(prefix)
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
                self._parts.snapshots.layout(saver).unknown or "it overrides save",
            )

    def _refuse_untrue_name(self, prefix: str, undone_before: int) -> None:
        """Such a checkpoint cannot be renamed, since we do not know all of its parts."""
        observer, named = self._parts.observer, step_of(prefix)
        if observer.steps_undone != undone_before or not observer.names_truly(named, observer.step):
            raise RecoveryFailedError(
                f"A lost parameter server took the run back to step {observer.step}, so {prefix} holds an "
                "earlier state than the script meant to save. Start this task again, and it trains on from "
                "there."
            )

    def _restore_through_here(self, saver: Any, prefix: str) -> bool:
        """Returns whether it could."""
        loader = self._parts.loader
        parts = loader.parts(saver)
        try:
            with open_checkpoint(prefix) as reader:
                if compat.OBJECT_GRAPH_KEY in reader.tensors:
                    return False
                if prefix != loader.verified:
                    reader.verify(keys=keys_of(parts))
                self._keeper.call(lambda now: restore(now.link, self._job.slicer, parts, reader))
        except MissingFileError:
            return False  # The rest may be on the servers' own disks.
        except BundleError as error:
            raise damaged(prefix, error) from error
        return True

    def _note_restore(self, connection: Any) -> None:
        """The snapshots so far hold weights that the script has just replaced."""
        self._parts.observer.start_from(self._parts.loader.read_step(connection.link))
        self._parts.loader.restored_name = None
        if self._job.plan.is_chief:
            self._parts.snapshots.floor = self._parts.snapshots.next_serial()
            self._parts.snapshots.take(connection, patience_secs=0)

    def _would_undo_training(self, path: str) -> bool:
        keeper, directory = self._keeper, self._job.plan.directory
        if path == self._parts.loader.verified:
            return False
        if keeper.is_building:
            return bool(keeper.set_up.guard.applies)
        if not (keeper.first_outcome and keeper.first_outcome.continues) or self._parts.observer.steps_made:
            return False
        # Asking for an older checkpoint of this run is a choice. The newest, or a warm start, is a habit.
        folder, name = os.path.split(path)
        return directory is None or not directory.holds(folder) or name == directory.record().newest

    def _is_scheduled(self, saver: Any) -> bool:
        if compat.overrides(saver, "save"):
            return False  # It may go on to use the files.
        return bool(self.scheduled) or isinstance(threading.current_thread(), compat.SupervisorSaverThread)

    def _was_just_restored(self, save: Save) -> bool:
        """Stock's hook and Supervisor save at once, over the checkpoint that they have just read."""
        parts, plan = self._parts, self._job.plan
        if save.name != parts.loader.restored_name or (save.directory, save.saver) != (
            plan.directory,
            plan.saver,
        ):
            return False
        return not parts.observer.state_writes and self._checkpointer.is_committed_already(save)
