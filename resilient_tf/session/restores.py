"""`Saver.restore` on our session. The script's own is a recorded load."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from typing import Any, Callable, Iterator

from ..checkpoint.bundle import BundleError, MissingFileError, open_checkpoint
from ..checkpoint.contents import Contents
from ..checkpoint.layout import Assignment
from ..checkpoint.lookup import local_prefix
from ..checkpoint.restore import damaged, keys_of, restore
from ..log import Warnings
from ..recovery.state import SharedState
from ..runtime import compat
from ..runtime.connection import Connection
from .caller import Callbacks, Caller, Kind
from .dispatcher import Dispatcher
from .job import Job
from .loader import Loader
from .progress import Progress
from .redo_log import RedoLog
from .snapshotter import Snapshotter


def restore_file(
    prefix: str,
    parts: list[Assignment],
    contents: Contents,
    call: Callable[[Callable[[Connection], None]], None],
    confirm: Callable[[Connection], None],
    is_verified: bool = False,
) -> bool:
    """Returns whether it could. `call` finds a connection for the work."""

    def write(connection: Connection) -> None:
        restore(connection, contents.transfers, parts, reader, lambda: confirm(connection))

    try:
        with open_checkpoint(prefix) as reader:
            if compat.OBJECT_GRAPH_KEY in reader.tensors:
                return False
            if not is_verified:
                reader.verify(keys=keys_of(parts))
            call(write)
    except MissingFileError:
        return False  # The rest may be on the servers' own disks.
    except BundleError as error:
        raise damaged(prefix, error) from error
    return True


class Restores:
    def __init__(
        self,
        job: Job,
        state: SharedState,
        dispatcher: Dispatcher,
        loader: Loader,
        snapshotter: Snapshotter,
        contents: Contents,
        progress: Progress,
        redo_log: RedoLog,
        callbacks: Callbacks,
        confirm: Callable[[Connection], None],
    ) -> None:
        self._job, self._dispatcher, self._loader, self._snapshotter = job, dispatcher, loader, snapshotter
        self._state, self._contents, self._progress, self._redo_log = state, contents, progress, redo_log
        self._callbacks, self._confirm, self._warnings = callbacks, confirm, Warnings()

    def restore(self, caller: Caller, saver: Any, session: Any, save_path: Any) -> None:
        if save_path is None:
            compat.stock_restore(saver, session, save_path)  # For its error.
        path, model = os.fsdecode(save_path), self._job.model
        caller, parts = self._spare_training(caller, saver, path)
        if parts == []:
            return
        written = {each for part in parts or () for each in model.writers.get(part.op, ())}
        changes_run = parts is None or any(map(self._job.goes_back, written))
        is_recorded = changes_run and caller.kind is not Kind.LOAD
        is_live = changes_run and caller.connection is None

        def write(writer: Caller) -> None:
            self._write(writer, saver, session, path, parts)

        def load_id() -> int:
            return self._dispatcher.call(lambda _: self._state.now.load.id, caller)

        with self._recorded(caller) if is_recorded else contextlib.nullcontext():
            # A rollback may overtake the write before the redo log has it.
            load = None
            while load != load_id():
                load = load_id()
                write(caller)
                if is_live and self._job.plan.is_chief and not self._job.in_process:
                    is_local = parts is not None and written <= model.locals
                    self._redo_log.add(saver, write, 0, is_local)
        if is_live:
            self._dispatcher.call(self._note_restore, caller)

    def _spare_training(
        self, caller: Caller, saver: Any, path: str
    ) -> tuple[Caller, list[Assignment] | None]:
        """The parts that may be restored, or `None` if only the Saver knows them."""
        parts, guard, directory = self._contents.parts(saver) or None, caller.guard, self._job.plan.directory
        folder, name = os.path.split(path)
        if guard is None:
            return caller, parts
        is_habit = False
        if caller.connection is None and directory is not None and directory.holds(folder):
            # Asking for an older checkpoint of this run is a choice. The newest is a habit.
            is_habit = name == directory.record().newest
            if not is_habit:
                return dataclasses.replace(caller, guard=None), parts
        ops = [part.op for part in parts or ()]
        if is_habit:
            kept = {op for op in ops if any(map(self._job.goes_back, self._job.model.writers.get(op, [op])))}
        else:
            kept = set(self._dispatcher.call(lambda connection: guard.forbidden(connection, ops), caller))
        if parts is None or any(
            part.op in kept and not (part.variable and part.variable.local) for part in parts
        ):
            self._warnings.once(
                path, f"Skipping the script's restore of {path}, where it would undo the training since."
            )
        return caller, [part for part in parts or () if part.op not in kept]

    @contextlib.contextmanager
    def _recorded(self, caller: Caller) -> Iterator[None]:
        """A chief that dies inside leaves parts of two models, which its successor must not adopt."""
        self._progress.restores += 1
        try:
            self._dispatcher.record(caller, restoring=True)
            try:
                yield
            except Exception:
                with contextlib.suppress(Exception):
                    self._dispatcher.record(caller, restoring=False)
                raise
            self._dispatcher.record(caller, restoring=False)
        finally:
            self._progress.restores += 1

    def _write(
        self, caller: Caller, saver: Any, session: Any, path: str, parts: list[Assignment] | None
    ) -> None:
        prefix = path if path == caller.verified else local_prefix(path, self._job.options)
        if (
            not prefix
            or not parts
            or not restore_file(
                prefix,
                parts,
                self._contents,
                lambda write: self._dispatcher.call(write, caller),
                self._confirm,
                prefix == caller.verified,
            )
        ):
            with self._callbacks.made_as(dataclasses.replace(caller, kind=Kind.LOAD)):
                compat.stock_restore(saver, session, prefix or path)

    def _note_restore(self, connection: Connection) -> None:
        self._progress.start_from(self._loader.read_step(connection))
        self._progress.writes += 1
        self._progress.state_writes += 1
        # The file may be pruned, and a successor would not know to restore it again.
        self._snapshotter.take(connection, patience_secs=0)
