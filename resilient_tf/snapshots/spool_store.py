"""Snapshots whose manifests and small state are on the chief's disk. Their large variables are in layers."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import os
import shutil
import tempfile
from typing import Any, Callable, Iterator

from ..calls import ConnectionLost
from ..checkpoint.bundle import BundleError, BundleWriter, open_checkpoint
from ..checkpoint.capture import Capture
from ..checkpoint.contents import Contents
from ..checkpoint.layout import Assignment
from ..checkpoint.meter import Meter
from ..checkpoint.restore import is_in, restore
from ..checkpoint.stored.names import PRIVATE_PREFIX
from ..log import Warnings, logger, one_line
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import Variable
from .chains import Chains
from .large_variables import LargeVariables, bytes_of
from .layers import DamagedLayersError
from .manifest import SPOOL, Chain, Snapshot, serial_of
from .row_ops import UnfitError
from .server_disk import ServerDiskError
from .spool import Spool
from .spool_layers import SpoolLayers
from .store import DamagedSnapshotError, Hold, SnapshotStore

_OUTSIDE_SPOOL = f"{PRIVATE_PREFIX}capture-"
_COPY_BYTES_PER_SEC, _SCAN_BYTES_PER_SEC = 500e6, 10e9


class SpoolStore(SnapshotStore):
    def __init__(
        self, spool: Spool, step: Variable | None, signature: str, contents: Contents, large: LargeVariables
    ) -> None:
        self.location, self.committed_serial = spool.path, 0
        self._spool, self._contents, self._large = spool, contents, large
        self._step, self._signature = step, signature
        self._run_id, self._discarded_up_to = "", 0
        self._has_kept, self._chained_bytes = False, 0
        self._in_use: list[Snapshot] = []
        """As their users know them. A fold changes a manifest, and the old layers have to stay."""
        self._warnings = Warnings()

    def begin_run(self, run_id: str, committed_serial: int) -> None:
        self._run_id, self.committed_serial = run_id, committed_serial

    def note_commit(self, serial: int) -> None:
        self.committed_serial = max(self.committed_serial, serial)

    def capacity(self) -> int:
        return self._spool.capacity()

    def route(self) -> str:
        chains = self._large.chains()
        return chains.layers.route if chains else SPOOL

    def copy_secs(self) -> float:
        chains = self._large.chains()
        scanned = bytes_of(each for each in chains.tracked.values() if not each.is_dense) if chains else 0
        return (self._contents.nbytes - scanned) / _COPY_BYTES_PER_SEC + scanned / _SCAN_BYTES_PER_SEC

    def capture(
        self, connection: Connection, saver: Any, hold: Hold, meter: Meter, keep: bool, fallback: str | None
    ) -> Snapshot:
        def capture_in(folder: str, chains: Chains | None) -> Snapshot:
            try:
                snapshot = self._capture(
                    connection, saver, hold, meter, keep, folder, chains, fallback is None
                )
            except BaseException:
                self._release(folder)
                raise
            self._in_use.append(snapshot)
            return snapshot

        chains = self._large.chains() if keep else None
        needed = (self._contents.nbytes - (bytes_of(chains.tracked.values()) if chains else 0)) * (
            1 if fallback else 2
        )
        try:
            if needed > self.capacity():
                raise OSError(f"{needed:,} bytes do not fit")
            if self._has_kept and not fallback and not self._spool.snapshots():
                self._warnings.once(
                    "deleted", f"The snapshots in {self.location} were deleted. Taking new ones."
                )
            return capture_in(self._spool.new_folder(), chains)
        except UnfitError as error:
            self._large.leave_out(str(error))
            return self.capture(connection, saver, hold, meter, keep, fallback)
        except ServerDiskError as error:
            self._large.give_up_on_servers(str(error))
            return self.capture(connection, saver, hold, meter, keep, fallback)
        except OSError as error:
            if keep or self.route() == SPOOL:
                self._warnings.once(
                    "spool",
                    f"The spool {self.location} cannot be used ({one_line(error)}), so a lost parameter "
                    "server costs all work since the last checkpoint. Make room there, or set spool_dir "
                    "(RESILIENT_TF_SPOOL_DIR).",
                )
            if fallback is None:
                raise
        os.makedirs(fallback, exist_ok=True)
        return capture_in(tempfile.mkdtemp(prefix=_OUTSIDE_SPOOL, dir=fallback), None)

    def release(self, snapshot: Snapshot) -> None:
        self._in_use.remove(snapshot)
        self._release(snapshot.directory)

    @contextlib.contextmanager
    def as_checkpoint(self, snapshot: Snapshot, fallback: str) -> Iterator[str]:
        if not snapshot.chains:
            yield snapshot.model
            return
        chains, layout = self._large.chains_of(snapshot), self._contents.layout(self._contents.saver)
        assert chains is not None and isinstance(chains.layers, SpoolLayers)
        os.makedirs(fallback, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_OUTSIDE_SPOOL, dir=fallback) as folder:
            prefix = os.path.join(folder, "model")
            with BundleWriter(prefix) as writer, _reporting_damage(snapshot), chains.noting_damage():
                writer.copy_from(snapshot.model)
                for entry in layout.entries:
                    tracked = chains.tracked.get(entry.variable.name) if entry.variable else None
                    if tracked is not None:
                        dtype = tracked.variable.dtype
                        sink = writer.begin(
                            entry.key, dtype, tracked.shape, full_shape=entry.full_shape, box=entry.box
                        )
                        chains.layers.copy(tracked, snapshot.chains[tracked.name], sink)
                writer.finish()
            yield prefix

    @contextlib.contextmanager
    def newest(self, finite_only: bool = False) -> Iterator[Snapshot | None]:
        with self._spool.frozen() as found:
            valid = (
                each for each in found if self._is_valid(each) and (each.weights_finite or not finite_only)
            )
            chosen = list(filter(None, [next(filter(self._is_sound, valid), None)]))
            self._in_use += chosen
            try:
                yield chosen[0] if chosen else None
            finally:
                for each in chosen:
                    self._in_use.remove(each)

    def restore(
        self,
        connection: Connection,
        snapshot: Snapshot,
        wanted: Callable[[Assignment], bool],
        before_write: Callable[[], None],
    ) -> list[Assignment]:
        contents = self._contents

        def is_chained(part: Assignment) -> bool:
            return part.variable is not None and part.variable.name in snapshot.chains

        with open_checkpoint(snapshot.model) as model, open_checkpoint(snapshot.remainder) as remainder:
            saved = [
                part for part in contents.parts(contents.saver) if not part.private or is_in(part, model)
            ]
            others = contents.remainder.assignments([*remainder.tensors, *snapshot.chains])
            saved, others = list(filter(wanted, saved)), list(filter(wanted, others))
            names = {part.variable.name for part in (*saved, *others) if part.variable and is_chained(part)}
            chains = self._large.chains_of(snapshot) if names else None
            if chains is not None:
                with _reporting_damage(snapshot):
                    chains.restore(connection, {name: snapshot.chains[name] for name in names}, before_write)
            for parts, reader in ((saved, model), (others, remainder)):
                rest = [part for part in parts if not is_chained(part)]
                restore(connection, contents.transfers, rest, reader, before_write)
        return [*saved, *others]

    def discard(self) -> None:
        ours = [each for each in self._spool.snapshots() if each.run_id == self._run_id]
        # One that is pinned stays on the disk.
        self._discarded_up_to = max([self._discarded_up_to, *(each.serial for each in ours)])
        self._spool.remove(each.directory for each in ours)
        self._has_kept = False

    def close(self) -> None:
        for chains in self._large.all_chains:
            chains.close()
            route = chains.layers.route
            if not any(
                each.chains and each.route == route and self._is_ours(each)
                for each in self._spool.snapshots()
            ):
                chains.layers.clear()
        self._spool.close()

    def _is_ours(self, snapshot: Snapshot) -> bool:
        is_alike = (snapshot.run_id, snapshot.signature) == (self._run_id, self._signature)
        return is_alike and snapshot.serial > self._discarded_up_to

    def _is_valid(self, snapshot: Snapshot) -> bool:
        committed = self.committed_serial
        return (
            self._is_ours(snapshot)
            # A directory that was put back from a backup has never seen the snapshot's parent.
            and (not committed or snapshot.parent <= committed <= snapshot.serial)
            and not self._contents.omissions.why_captures_fall_short
        )

    def _is_sound(self, snapshot: Snapshot) -> bool:
        """Layers are checked as they are read."""
        if snapshot.chains:
            chains = self._large.chains_of(snapshot)
            if chains is None or not chains.is_sound(snapshot.chains):
                return False
        try:
            with _reporting_damage(snapshot):
                for prefix in (snapshot.model, snapshot.remainder):
                    with open_checkpoint(prefix) as reader:
                        reader.verify()
        except DamagedSnapshotError:
            return False
        except OSError as error:
            logger.warning("The snapshot in %s cannot be read (%s).", snapshot.directory, error)
            return False
        return True

    def _capture(
        self,
        connection: Connection,
        saver: Any,
        hold: Hold,
        meter: Meter,
        keep: bool,
        folder: str,
        chains: Chains | None,
        optional: bool,
    ) -> Snapshot:
        contents, parent = self._contents, self.committed_serial
        layout, remainder = contents.layout(saver), contents.remainder if keep else None
        extra_entries = contents.extra_tables.entries if contents.is_like_ours(saver) else []
        tracked = list(chains.tracked.values()) if chains else []
        capture: Capture
        found: dict[str, Chain] = {}
        writers: list[BundleWriter] = []

        def fetch(serial: int) -> None:
            nonlocal capture, found
            files.close()
            left_out = {each.variable for each in tracked}
            capture = Capture(connection, contents.transfers, self._step, optional, meter, left_out)
            writers[:] = [files.enter_context(BundleWriter(os.path.join(folder, "model")))]
            capture.save(layout, writers[0], folder)
            capture.fetch(extra_entries, writers[0])
            if remainder is not None:
                writers.append(files.enter_context(BundleWriter(os.path.join(folder, "remainder"))))
                capture.fetch(remainder.entries(connection), writers[1])
            if chains is not None:
                files.push(lambda kind, *_: self._remove_unused(connection) if kind else None)
                found = chains.capture(connection, self._parents(chains), serial, meter)

        with contextlib.ExitStack() as files:
            origin = hold(fetch)
            capture.finish()
            for writer in writers:
                writer.finish()
        for each in tracked:
            if not found[each.name].finite:
                capture.note_nonfinite(each.name, each.variable)
        if capture.nonfinite:
            self._warnings.once(
                "nan",
                f"{', '.join(capture.nonfinite[:5])} holds NaN or an infinity. Saving all the same; the "
                "last finite checkpoint is kept.",
            )
        contents.table_bytes.update(capture.table_bytes)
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
            route=chains.layers.route if chains else SPOOL,
            chains=found,
        )
        snapshot.write_positions(origin.positions)
        if keep:
            snapshot.seal()
        if keep and os.path.dirname(folder) == self.location:
            self._has_kept, self._chained_bytes = True, bytes_of(tracked)
            self._tidy(connection, snapshot, chains)
        return snapshot

    def _parents(self, chains: Chains) -> dict[str, Chain]:
        newest = next(filter(self._is_ours, self._spool.snapshots()), None)
        return dict(newest.chains) if newest and newest.route == chains.layers.route else {}

    def _tidy(self, connection: Connection, snapshot: Snapshot, chains: Chains | None) -> None:
        """While no other capture reads the servers, so that no layer is under way."""
        if self._large.all_chains:
            self._trim()
            self._remove_unused(connection)
        if chains is None or not chains.is_fold_due(snapshot.chains):
            return

        def done() -> None:
            with contextlib.suppress(OSError):
                dataclasses.replace(snapshot, chains=chains.on_new_bases(snapshot.chains)).seal()
            self.release(snapshot)

        self._spool.pin(snapshot.directory)
        self._in_use.append(snapshot)
        chains.fold(connection, snapshot.chains, snapshot.serial, done)

    def _remove_unused(self, connection: Connection) -> None:
        used = {name for each in (*self._spool.snapshots(), *self._in_use) for name in each.layer_names}
        all_chains = self._large.all_chains
        serials = {each.fold_serial() for each in all_chains}
        for layers in {each.layers for each in all_chains}:
            # The next capture tries again.
            with contextlib.suppress(OSError, ConnectionLost, tf.errors.OpError):
                layers.remove(connection, lambda name: name in used or serial_of(name) in serials)

    def _trim(self) -> None:
        self._spool.trim(self._contents.nbytes - self._chained_bytes, self._chained_bytes)

    def _release(self, folder: str) -> None:
        self._spool.unpin(folder)
        if os.path.dirname(folder) != self.location:
            shutil.rmtree(folder, ignore_errors=True)
        elif self._has_kept:
            self._trim()
        else:
            # The snapshots here may be those of a trainer on the same machine.
            self._spool.remove([folder])


@contextlib.contextmanager
def _reporting_damage(snapshot: Snapshot) -> Iterator[None]:
    try:
        yield
    except (BundleError, DamagedLayersError) as error:
        logger.warning("The snapshot in %s is damaged (%s). Going further back.", snapshot.directory, error)
        raise DamagedSnapshotError(f"the snapshot that it was made of is damaged ({error})") from error


def clear_debris(fallback: str) -> None:
    """Removes the captures that a killed chief left outside its spool."""
    for folder in glob.glob(os.path.join(glob.escape(fallback), f"{_OUTSIDE_SPOOL}*")):
        shutil.rmtree(folder, ignore_errors=True)
