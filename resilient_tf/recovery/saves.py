"""Turns captures into committed checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from typing import Any, Callable

from .. import events
from ..checkpoint.bundle import BundleError, BundleWriter, open_checkpoint
from ..checkpoint.capture import Capture
from ..checkpoint.directory import Retention, RunDirectory, Stamp, SupersededError
from ..checkpoint.errands import Errand, Errands
from ..checkpoint.spool import Snapshot, free_bytes
from ..cluster.disks import check_directory
from ..errors import CheckpointDirUnreachableError
from ..log import logger, one_line
from ..runtime.compat import tf
from ..storage.resolver import is_url
from .connection import Connection
from .journal import Journal
from .plan import Job
from .snapshots import Snapshots

Call = Callable[..., Any]
_SURVIVABLE = (
    CheckpointDirUnreachableError,
    OSError,
    tf.errors.ResourceExhaustedError,
    tf.errors.CancelledError,
)


@dataclasses.dataclass(frozen=True)
class Save:
    """One checkpoint that is wanted."""

    saver: Any
    directory: RunDirectory
    name: str
    meta_graph: Callable[[], bytes] | None = None
    meta_suffix: str = "meta"
    write_state: bool = True


class Saves:
    def __init__(
        self, job: Job, snapshots: Snapshots, journal: Journal, call: Call, fail: Callable[[Exception], None]
    ) -> None:
        self.run_name = job.options.run
        self.committed_serial = 0
        self.last_failure: Exception | None = None
        """Why the last scheduled save failed, if no commit has followed."""
        self._job, self._snapshots, self._journal = job, snapshots, journal
        self._call, self._fail = call, fail
        self._errands = Errands()
        self._failed_serial = 0
        self._on_servers: dict[tuple[Any, str], bool] = {}
        self._meta_graphs: dict[Any, bytes] = {}
        self._committed_at = time.monotonic()

    def save(self, save: Save) -> str:
        """Returns the checkpoint's prefix, after its commit."""
        try:
            if self.goes_through_servers(save.saver, save.directory):
                return self._save_on_servers(save)
            return str(self._submit(save, self._capture(save), optional=False).outcome.result())
        except OSError as error:
            raise CheckpointDirUnreachableError(
                f"{self._job.where} has nowhere to put {save.name} on its way to {save.directory.shown_url} "
                f"({one_line(error)}). Make room in {self._snapshots.spool.path} or "
                f"{save.directory.local_path}."
            ) from error

    def schedule(self, save: Save) -> None:
        """Holds up training for the capture at most. A failure warns, until too much work is unsaved."""
        try:
            if self.goes_through_servers(save.saver, save.directory):
                self._save_on_servers(save)
                return
            errand = self._submit(
                save, None if self._snapshots.streams else self._capture(save), optional=True
            )
        except _SURVIVABLE as error:
            self._note_failure(save, error)
        else:
            errand.outcome.add_done_callback(lambda done: self._note_failure(save, done.exception()))
            if self._job.in_process and not is_url(save.directory.url):
                # Such scripts often read the files between two steps, with TensorFlow's own readers.
                self._errands.wait()

    def prepare(self, save: Save, connection: Connection) -> Callable[[], Any]:
        """Captures on this very connection, with no recovery, and returns the commit."""
        if self.goes_through_servers(save.saver, save.directory):
            return lambda: self._save_on_servers(save)
        snapshot = self._snapshots.capture(connection, save.saver, save.directory.local_path)
        return lambda: self._submit(save, snapshot, optional=False).outcome.result()

    def publish_newest_snapshot(self, describe: Callable[[int | None], Save]) -> None:
        """For when the servers are gone: commits the last snapshot, if no checkpoint is as new."""
        with self._snapshots.valid() as snapshots:
            for snapshot in snapshots:
                if snapshot.serial > self.committed_serial and _verifies(snapshot):
                    # Not as an errand: among those, a capture may be waiting for those servers.
                    self._commit(describe(snapshot.step), snapshot)
                    return

    def export(self, saver: Any, prefix: str) -> None:
        """Writes a bare bundle at a local prefix, as a SavedModel needs."""

        def write(connection: Connection) -> None:
            layout, folder = self._snapshots.layout(saver), os.path.dirname(prefix) or "."
            os.makedirs(folder, exist_ok=True)
            with BundleWriter(prefix) as writer:
                capture = Capture(connection.link, self._job.slicer, None, optional=False)
                capture.save(layout, writer, folder)
                capture.finish()
                writer.finish()

        self._call(write)

    def wait(self, timeout: float | None = None) -> bool:
        return self._errands.wait(timeout)

    def meta_graph(self, saver: Any, strip_default_attrs: bool = False) -> Callable[[], bytes]:
        """A finished graph is serialised once, behind training."""
        graph = self._job.plan.graph

        def serialise() -> bytes:
            key = saver, graph.version, strip_default_attrs
            if key not in self._meta_graphs or not graph.finalized:
                with graph.as_default():
                    exported = saver.export_meta_graph(strip_default_attrs=strip_default_attrs)
                self._meta_graphs = {key: exported.SerializeToString()}
            return self._meta_graphs[key]

        return serialise

    def goes_through_servers(self, saver: Any, directory: RunDirectory) -> bool:
        """Whether the second route is needed. If so, it raises unless every server reaches the directory."""
        job, key = self._job, (saver, directory.url)
        if key not in self._on_servers:
            reason = None if job.in_process else self._why_not_through_here(saver, directory)
            if reason is not None:
                fix = f"The servers have to write the checkpoints themselves, because {reason}."
                tasks = job.placement.stateful
                check_directory(directory.url, job.plan.master, sorted(tasks), job.topology, fix=fix)
                logger.warning("%s There will be no snapshots.", fix)
                self._snapshots.enabled = False
            self._on_servers[key] = reason is not None
        return self._on_servers[key]

    def _why_not_through_here(self, saver: Any, directory: RunDirectory) -> str | None:
        job, nbytes = self._job, self._snapshots.nbytes
        room = self._snapshots.spool.capacity()
        if job.options.spool_max_bytes is None:
            room = max(room, free_bytes(directory.local_path) // 2)
        if nbytes > room:
            return f"the model's {nbytes:,} bytes exceed the spool's {room:,} (spool_max_bytes, spool_dir)"
        if not job.plan.graph.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS):
            return None
        for op in self._snapshots.layout(saver).native:
            task = job.placement.task_for(op.device)
            if task is None or task != job.topology.task:
                return f"{op.name} saves an iterator or another opaque value on {task or 'another task'}"
        return None

    def _capture(self, save: Save, background: bool = False) -> Snapshot:
        snapshot: Snapshot = self._call(
            lambda connection: self._snapshots.capture(connection, save.saver, save.directory.local_path),
            background,
        )
        return snapshot

    def _submit(self, save: Save, captured: Snapshot | None, optional: bool) -> Errand:
        held = [captured] if captured else []

        def work() -> str:
            if not held:
                held.append(self._capture(save, background=True))
            return self._commit(save, held[0])

        def clean_up() -> None:
            for snapshot in held:
                self._snapshots.release(snapshot.directory)

        errand = Errand(save.name, work, optional, clean_up)
        self._errands.submit(errand)
        return errand

    def _commit(self, save: Save, snapshot: Snapshot) -> str:
        def commit(*arguments: Any, **details: Any) -> str:
            return save.directory.commit(snapshot.model, *arguments, finite=snapshot.finite, **details)

        return self._record(save, snapshot.serial, snapshot.step, commit)

    def _save_on_servers(self, save: Save) -> str:
        definition = save.saver.saver_def

        def write(prefix: str) -> None:
            feeds = {definition.filename_tensor_name: prefix}
            self._call(lambda connection: connection.link.run(definition.save_tensor_name, feeds))

        def commit(*arguments: Any, **details: Any) -> str:
            return save.directory.commit_in_place(write, *arguments, **details)

        self._errands.wait()
        return self._record(save, self._snapshots.next_serial(), None, commit)

    def _record(self, save: Save, serial: int, step: int | None, commit: Callable[..., str]) -> str:
        began, definition = time.monotonic(), save.saver.saver_def
        # A partial Saver's checkpoint does not supersede the snapshots.
        is_main = save.directory is self._job.plan.directory and self._snapshots.is_like_ours(save.saver)
        prefix = commit(
            save.name,
            Stamp(self._snapshots.run_id, self.run_name, serial if is_main else self.committed_serial),
            Retention(definition.max_to_keep or None, definition.keep_checkpoint_every_n_hours),
            meta_graph=save.meta_graph() if save.meta_graph else None,
            meta_suffix=save.meta_suffix,
            write_state=save.write_state,
        )
        if is_main:
            self.committed_serial = max(self.committed_serial, serial)
            self._snapshots.floor = max(self._snapshots.floor, serial)
        self._committed_at = time.monotonic()
        if serial > self._failed_serial:
            self.last_failure = None
        self._journal.emit(events.CHECKPOINT, step=step, where=save.name, seconds=self._committed_at - began)
        return prefix

    def _note_failure(self, save: Save, error: BaseException | None) -> None:
        if not isinstance(error, Exception):
            return
        if isinstance(error, SupersededError) or not isinstance(error, _SURVIVABLE):
            self._fail(error)
            return
        self.last_failure, self._failed_serial = error, self._snapshots.next_serial()
        self._journal.emit(events.SAVE_FAILED, where=save.name, cause=one_line(error))
        unsaved = time.monotonic() - self._committed_at
        if unsaved <= self._job.options.max_unsaved_secs:
            logger.warning(
                "%s was not saved. The last good checkpoint stays, and training goes on. %s", save.name, error
            )
            return
        fatal = CheckpointDirUnreachableError(
            f"{self._job.where} has committed nothing to {save.directory.shown_url} for {unsaved:.0f} s, "
            f"which is more than max_unsaved_secs. Mend the store and start again. The last error: {error}"
        )
        fatal.__cause__ = error
        self._fail(fatal)


def _verifies(snapshot: Snapshot) -> bool:
    with contextlib.suppress(BundleError), open_checkpoint(snapshot.model) as reader:
        reader.verify()
        return True
    return False
