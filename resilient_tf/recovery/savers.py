"""`Saver.save` and `Saver.restore`, when they are handed our session and only then."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import time
from typing import Any

from ..calls import ThreadFlag
from ..checkpoint.bundle import BundleError, MissingFileError, open_checkpoint
from ..checkpoint.directory import RunDirectory
from ..checkpoint.lookup import local_prefix
from ..checkpoint.restore import restore
from ..errors import CheckpointCorruptError
from ..log import logger
from ..runtime import compat
from ..runtime.compat import tf
from ..storage.resolver import is_url
from .keeper import Keeper
from .lifecycle import Lifecycle
from .saves import Save

_MOST_OPEN_DIRECTORIES = 8


def divert_calls_with(session_class: type) -> None:
    """Stock would write on the servers' disks, record absolute paths and prune by its own list."""
    if tf.train.Saver.save is not compat.stock_save:
        return

    def diverted(stock: Any, name: str) -> Any:
        @functools.wraps(stock)
        def method(self: Any, sess: Any, *args: Any, **kwargs: Any) -> Any:
            session = compat.unwrap(sess)
            if not isinstance(session, session_class) or not compat.saver_has_ops(self):
                return stock(self, sess, *args, **kwargs)
            call = inspect.signature(stock).bind(self, session, *args, **kwargs)
            call.apply_defaults()
            return getattr(session.savers, name)(*call.args)  # type: ignore[attr-defined]

        return method

    tf.train.Saver.save = diverted(compat.stock_save, "save")
    tf.train.Saver.restore = diverted(compat.stock_restore, "restore")


class SaverCalls:
    def __init__(self, keeper: Keeper, lifecycle: Lifecycle) -> None:
        self._keeper, self._parts, self._job = keeper, keeper.parts, keeper.job
        self._directories = lifecycle.other_directories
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
    ) -> str:
        saves = self._parts.saves
        folder, base = os.path.split(os.fsdecode(save_path))
        state_file = latest_filename or "checkpoint"
        is_odd = os.path.dirname(state_file) or (global_step is None and base in ("", state_file))
        if is_odd or (write_state and not self._job.plan.is_chief):
            # Stock knows what to do with odd names, and a worker must not take the directory from its chief.
            arguments = (
                global_step,
                latest_filename,
                meta_suffix,
                write_meta_graph,
                write_state,
                strip_default_attrs,
            )
            return str(compat.stock_save(saver, session, save_path, *arguments, *rest))
        if global_step is not None and not isinstance(global_step, tf.compat.integral_types):
            global_step = session.run(global_step)
        name = compat.checkpoint_name(saver, base, None if global_step is None else int(global_step))
        prefix = os.path.join(folder, name)
        meta_graph = saves.meta_graph(saver, strip_default_attrs) if write_meta_graph else None
        if not write_state and not is_url(folder):
            saves.export(saver, prefix)
            if meta_graph is not None:
                with open(f"{prefix}.{meta_suffix}", "wb") as file:
                    file.write(meta_graph())
            return prefix

        save = Save(saver, self._directory(folder, state_file), name, meta_graph, meta_suffix, write_state)
        if not self._is_scheduled(saver):
            committed = saves.save(save)
            prefix = committed if is_url(folder) else prefix
        elif not self._was_just_restored(save):
            saves.schedule(save)
        if write_state:
            earlier = [(each, time.time()) for each in saver.last_checkpoints if each != prefix]
            saver.set_last_checkpoints_with_time(
                [*earlier, (prefix, time.time())][-saver.saver_def.max_to_keep :]
            )
        return prefix

    def restore(self, saver: Any, session: Any, save_path: Any) -> None:
        loader, keeper = self._parts.loader, self._keeper
        path = None if save_path is None else os.fsdecode(save_path)
        if path is not None and self._would_undo_training(path):
            logger.warning("Skipping the script's restore of %s, which would undo the training since.", path)
            return
        prefix = path and (path if path == loader.verified else local_prefix(path, self._job.options))
        if not prefix:
            compat.stock_restore(saver, session, save_path)
            return
        try:
            with open_checkpoint(prefix) as reader:
                if compat.OBJECT_GRAPH_KEY in reader.tensors:
                    compat.stock_restore(saver, session, prefix)
                else:
                    if path != loader.verified:
                        reader.verify()
                    keeper.call(lambda now: restore(now.link, self._job.slicer, loader.parts(saver), reader))
        except MissingFileError:
            # The rest may be on the servers' own disks.
            compat.stock_restore(saver, session, prefix)
        except BundleError as error:
            raise CheckpointCorruptError(
                f"{self._job.where} cannot restore {path}: {error} Restore another checkpoint; "
                "`resilient-tf checkpoints --verify` shows which are good."
            ) from error
        if not keeper.is_building:
            keeper.call(self._note_restore)

    def _note_restore(self, connection: Any) -> None:
        """The snapshots so far hold weights that the script has just replaced."""
        self._parts.observer.step = self._parts.loader.read_step(connection.link)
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

    def _directory(self, folder: str, state_file: str) -> RunDirectory:
        main = self._job.plan.directory
        if main is not None and main.holds(folder) and state_file == "checkpoint":
            return main
        directory = self._directories.pop((folder, state_file), None)
        if directory is None:
            typed = main.url if main is not None and main.holds(folder) and is_url(main.url) else folder
            directory = RunDirectory(typed or ".", self._job.options, state_file)
        self._directories[folder, state_file] = directory
        # A script may export each step into a folder of its own, and an open one may keep a thread.
        for key in list(self._directories)[:-_MOST_OPEN_DIRECTORIES]:
            self._directories.pop(key).close()
        return directory

    def _is_scheduled(self, saver: Any) -> bool:
        if type(saver).save is not tf.train.Saver.save:
            return False  # A subclass may go on to use the files.
        return bool(self.scheduled) or isinstance(threading.current_thread(), compat.SupervisorSaverThread)

    def _was_just_restored(self, save: Save) -> bool:
        """Stock's hook and Supervisor save at once, over the checkpoint that they have just read."""
        parts = self._parts
        if save.name != parts.loader.restored_name or save.directory is not self._job.plan.directory:
            return False
        record = save.directory.record()
        ours = record.stamp is not None and record.stamp.run_id == parts.snapshots.run_id
        return ours and record.newest == save.name and not parts.observer.steps_made
