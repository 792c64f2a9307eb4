"""Snapshots as pairs of checkpoints on the chief's disk."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile
from typing import Any, Callable, Iterator

from ..checkpoint.bundle import BundleError, BundleWriter, open_checkpoint
from ..checkpoint.capture import Capture
from ..checkpoint.contents import Contents
from ..checkpoint.layout import Assignment
from ..checkpoint.restore import is_in, restore
from ..checkpoint.stored.names import PRIVATE_PREFIX
from ..log import Warnings, logger, one_line
from ..runtime.connection import Connection
from ..runtime.model import Model
from .manifest import Snapshot
from .spool import Spool
from .store import Hold, SnapshotStore

_OUTSIDE_SPOOL = f"{PRIVATE_PREFIX}capture-"


class SpoolStore(SnapshotStore):
    def __init__(self, spool: Spool, model: Model, contents: Contents) -> None:
        self.location, self.committed_serial = spool.path, 0
        self._spool, self._contents = spool, contents
        self._step, self._signature = model.step, model.signature()
        self._run_id, self._discarded_up_to = "", 0
        self._has_kept = False
        self._warnings = Warnings()

    def begin_run(self, run_id: str, committed_serial: int) -> None:
        self._run_id, self.committed_serial = run_id, committed_serial

    def note_commit(self, serial: int) -> None:
        self.committed_serial = max(self.committed_serial, serial)

    def capacity(self) -> int:
        return self._spool.capacity()

    def capture(
        self, connection: Connection, saver: Any, hold: Hold, keep: bool, fallback: str | None
    ) -> Snapshot:
        def capture_in(folder: str) -> Snapshot:
            try:
                return self._capture(connection, saver, hold, keep, folder, optional=fallback is None)
            except BaseException:
                self._release(folder)
                raise

        needed = self._contents.nbytes * (1 if fallback else 2)
        try:
            if needed > self.capacity():
                raise OSError(f"{needed:,} bytes do not fit")
            if self._has_kept and not fallback and not self._spool.snapshots():
                self._warnings.once(
                    "deleted", f"The snapshots in {self.location} were deleted. Taking new ones."
                )
            return capture_in(self._spool.new_folder())
        except OSError as error:
            self._warnings.once(
                "spool",
                f"The spool {self.location} cannot be used ({one_line(error)}), so a lost parameter server "
                "costs all work since the last checkpoint. Make room there, or set spool_dir "
                "(RESILIENT_TF_SPOOL_DIR).",
            )
            if fallback is None:
                raise
        os.makedirs(fallback, exist_ok=True)
        return capture_in(tempfile.mkdtemp(prefix=_OUTSIDE_SPOOL, dir=fallback))

    def release(self, snapshot: Snapshot) -> None:
        self._release(snapshot.directory)

    @contextlib.contextmanager
    def newest(self, finite_only: bool = False) -> Iterator[Snapshot | None]:
        with self._spool.frozen() as found:
            valid = (
                each for each in found if self._is_valid(each) and (each.weights_finite or not finite_only)
            )
            yield next(filter(_is_sound, valid), None)

    def restore(
        self,
        connection: Connection,
        snapshot: Snapshot,
        wanted: Callable[[Assignment], bool],
        before_write: Callable[[], None],
    ) -> list[Assignment]:
        contents, restored = self._contents, []
        with open_checkpoint(snapshot.model) as model, open_checkpoint(snapshot.remainder) as remainder:
            saved = [
                part for part in contents.parts(contents.saver) if not part.private or is_in(part, model)
            ]
            for parts, reader in (
                (saved, model),
                (contents.remainder.assignments(remainder.tensors), remainder),
            ):
                parts = list(filter(wanted, parts))
                restore(connection, contents.slicer, parts, reader, before_write)
                restored += parts
        return restored

    def discard(self) -> None:
        ours = [each for each in self._spool.snapshots() if each.run_id == self._run_id]
        # One that is pinned stays on the disk.
        self._discarded_up_to = max([self._discarded_up_to, *(each.serial for each in ours)])
        self._spool.remove(each.directory for each in ours)
        self._has_kept = False

    def close(self) -> None:
        self._spool.close()

    def _is_valid(self, snapshot: Snapshot) -> bool:
        committed = self.committed_serial
        return (
            (snapshot.run_id, snapshot.signature) == (self._run_id, self._signature)
            and snapshot.serial > self._discarded_up_to
            # A directory that was put back from a backup has never seen the snapshot's parent.
            and (not committed or snapshot.parent <= committed <= snapshot.serial)
            and not self._contents.omissions.why_captures_fall_short
        )

    def _capture(
        self, connection: Connection, saver: Any, hold: Hold, keep: bool, folder: str, optional: bool
    ) -> Snapshot:
        contents, parent = self._contents, self.committed_serial
        layout, remainder = contents.layout(saver), contents.remainder if keep else None
        extra_entries = contents.extra_tables.entries if contents.is_like_ours(saver) else []
        capture: Capture
        writers: list[BundleWriter] = []

        def fetch() -> None:
            nonlocal capture
            files.close()
            capture = Capture(connection, contents.slicer, self._step, optional)
            writers[:] = [files.enter_context(BundleWriter(os.path.join(folder, "model")))]
            capture.save(layout, writers[0], folder)
            capture.fetch(extra_entries, writers[0])
            if remainder is not None:
                writers.append(files.enter_context(BundleWriter(os.path.join(folder, "remainder"))))
                capture.fetch(remainder.entries(connection), writers[1])

        with contextlib.ExitStack() as files:
            origin = hold(fetch)
            capture.finish()
            for writer in writers:
                writer.finish()
        if capture.nonfinite:
            self._warnings.once(
                "nan",
                f"{', '.join(capture.nonfinite[:5])} holds NaN or an infinity. Saving all the same; the "
                "last finite checkpoint is kept.",
            )
        snapshot = Snapshot(
            folder,
            self._run_id,
            origin.serial,
            self._signature,
            capture.step,
            finite=not capture.nonfinite,
            weights_finite=capture.weights_finite,
            trained=origin.warm_start_done,
            load=origin.load,
            parent=parent,
        )
        snapshot.write_positions(origin.positions)
        if keep:
            snapshot.seal()
            self._has_kept = self._has_kept or os.path.dirname(folder) == self.location
        return snapshot

    def _release(self, folder: str) -> None:
        self._spool.unpin(folder)
        if os.path.dirname(folder) != self.location:
            shutil.rmtree(folder, ignore_errors=True)
        elif self._has_kept:
            self._spool.trim(self._contents.nbytes)
        else:
            # The snapshots here may be those of a trainer on the same machine.
            self._spool.remove([folder])


def _is_sound(snapshot: Snapshot) -> bool:
    try:
        for prefix in (snapshot.model, snapshot.remainder):
            with open_checkpoint(prefix) as reader:
                reader.verify()
    except (BundleError, OSError) as error:
        logger.warning("The snapshot in %s is damaged (%s). Going further back.", snapshot.directory, error)
        return False
    return True


def clear_debris(fallback: str) -> None:
    """Removes the captures that a killed chief left outside its spool."""
    for folder in glob.glob(os.path.join(glob.escape(fallback), f"{_OUTSIDE_SPOOL}*")):
        shutil.rmtree(folder, ignore_errors=True)
