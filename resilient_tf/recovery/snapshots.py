"""Captures the run's state into the spool, as often as the budget pays for."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile
import threading
import time
from typing import Any, Callable, Iterator

from ..checkpoint.bundle import BundleWriter
from ..checkpoint.capture import Capture, SlowLinkError
from ..checkpoint.layout import SaveLayout
from ..checkpoint.omissions import Omissions
from ..checkpoint.remainder import Remainder
from ..checkpoint.spool import Snapshot, Spool
from ..checkpoint.stored.names import PRIVATE_PREFIX
from ..log import logger, one_line
from ..runtime.link import Link
from .connection import Connection
from .gate import STEP_PATIENCE_SECS
from .observer import Observer
from .pace import Moment, Pace
from .plan import Job

_RETRY_SECS = 5.0
_OUTSIDE_SPOOL = f"{PRIVATE_PREFIX}capture-"
_TYPICAL_BYTES_PER_SEC = 500e6


def step_patience_secs(job: Job) -> float:
    # A synchronous chief's update is always in flight, and may be waiting for the very thread that saves.
    return 0.1 if job.coupling.aggregating else STEP_PATIENCE_SECS


class Snapshots:
    def __init__(self, job: Job, observer: Observer, confirm: Callable[[Link], None], saver: Any) -> None:
        self.run_id = ""
        self.floor = 0
        """Snapshots before this serial are superseded, by a commit or by a load."""
        self.others_are_stepping = False
        self.untrained_step: int | None = None
        """The step at which the state holds no more than the start-up loaded."""
        self._job, self._observer = job, observer
        self._confirm = confirm
        self.saver = saver
        self._layouts: dict[Any, SaveLayout] = {}
        directory, options = job.plan.directory, job.options
        key = directory.url if directory else " ".join(map(job.topology.describe, job.placement.hosts))
        self.spool = Spool(
            options.spool_dir, f"{job.task if not directory else ''}{key}", options.spool_max_bytes
        )
        self.nbytes = sum(variable.nbytes for variable in job.model.state)
        self.enabled = options.snapshot_budget > 0 and not job.in_process and not job.only_restores
        self._remainder: Remainder | None = None
        self._omissions: Omissions | None = None
        self._serial = 0
        self._lock = threading.RLock()
        self._pace = Pace(options.snapshot_budget)
        self._being_captured: set[str] = set()
        self._warm_link: Link | None = None
        self._taken_at: float | None = None
        self._not_before = 0.0
        self._writes_seen = -1
        self._warned: set[str] = set()

    @property
    def streams(self) -> bool:
        """Whether a capture goes on beside training, because no pause would give one instant."""
        return self.others_are_stepping and not self._job.coupling.coupled

    @property
    def omissions(self) -> Omissions:
        with self._lock:
            if self._omissions is None:
                job = self._job
                self._omissions = Omissions(job.model, self.saver, self.layout(self.saver), job.in_process)
            return self._omissions

    def check_saver(self) -> None:
        """Says what the checkpoints leave out, and takes no snapshots if they would leave out more."""
        reason = self.omissions.why_captures_fall_short
        if reason is not None and self.enabled:
            self.enabled = False
            logger.warning(
                "There will be no snapshots, so a lost parameter server costs all work since the last "
                "checkpoint. Only %s itself can save all that it restores: %s.",
                type(self.saver).__name__,
                reason,
            )
        for warning in self.omissions.warnings() if self._job.plan.directory else ():
            logger.warning("%s", warning)

    def layout(self, saver: Any) -> SaveLayout:
        with self._lock:
            if saver not in self._layouts:
                self._layouts[saver] = SaveLayout(self._job.model, saver, self._job.in_process)
            return self._layouts[saver]

    def is_like_ours(self, saver: Any) -> bool:
        """Scripts often save with a second Saver of the same variables. That is a snapshot too."""
        ours, theirs = self.layout(self.saver), self.layout(saver)
        return saver is self.saver or (bool(ours.contents) and ours.contents == theirs.contents)

    def remainder(self) -> Remainder:
        with self._lock:
            if self._remainder is None:
                covered = self.layout(self.saver).covered
                self._remainder = Remainder(self._job.model, covered, self._job.is_hosted)
            return self._remainder

    def next_serial(self, above: int = 0) -> int:
        """Follows the clock, so that captures by chiefs on different machines can be ordered too."""
        with self._lock:
            self._serial = max(self._serial + 1, above + 1, time.time_ns() // 1000)
            return self._serial

    def age_secs(self) -> float | None:
        return None if self._taken_at is None else time.monotonic() - self._taken_at

    @contextlib.contextmanager
    def valid(self) -> Iterator[list[Snapshot]]:
        """The snapshots that may be restored, newest first."""
        with self.spool.frozen() as found:
            yield [
                each
                for each in found
                if (each.run_id, each.signature) == (self.run_id, self._job.signature)
                and each.serial >= self.floor
                and not self.omissions.why_captures_fall_short
            ]

    def is_due(self) -> bool:
        changed = self.others_are_stepping or self._observer.writes != self._writes_seen
        if not (self.enabled and changed) or self._being_captured or time.monotonic() < self._not_before:
            return False
        age = self.age_secs()
        with self._lock:
            return age is None or age >= self._pace.interval_secs(self.streams)

    def postpone(self, seconds: float) -> None:
        self._not_before = time.monotonic() + seconds

    def take(self, connection: Connection, patience_secs: float = float("inf")) -> None:
        """Takes a snapshot. Trouble with the spool or a slow link only warns."""
        if not self.enabled:
            return
        writes = self._observer.writes
        self.postpone(_RETRY_SECS)
        try:
            if 2 * self.nbytes > self.spool.capacity():
                raise OSError(f"two copies of {self.nbytes:,} bytes do not fit")
            if self._taken_at is not None and not self.spool.snapshots():
                self._warn_once(
                    "deleted", f"The snapshots in {self.spool.path} were deleted. Taking new ones."
                )
            folder = self.spool.new_folder()
            try:
                self._capture(connection, self.saver, folder, patience_secs, optional=True)
            finally:
                self.release(folder)
            self._writes_seen = writes
        except OSError as error:
            self._warn_of_spool(error)
        except SlowLinkError as error:
            self.postpone(_RETRY_SECS / self._job.options.snapshot_budget)
            self._warn_once("slow", f"The link is slow ({error}), so snapshots give way to training.")

    def capture(self, connection: Connection, saver: Any, fallback: str) -> Snapshot:
        """Captures for a checkpoint: in the spool, or else under `fallback`. Call `release` afterwards."""
        patience = step_patience_secs(self._job)

        def capture_in(folder: str) -> Snapshot:
            self._being_captured.add(folder)
            try:
                return self._capture(connection, saver, folder, patience, optional=False)
            except BaseException:
                self.release(folder)
                raise
            finally:
                self._being_captured.discard(folder)

        try:
            if self.nbytes > self.spool.capacity():
                raise OSError(f"{self.nbytes:,} bytes do not fit")
            return capture_in(self.spool.new_folder())
        except OSError as error:
            self._warn_of_spool(error)
        os.makedirs(fallback, exist_ok=True)
        return capture_in(tempfile.mkdtemp(prefix=_OUTSIDE_SPOOL, dir=fallback))

    def release(self, folder: str) -> None:
        if os.path.dirname(folder) != self.spool.path:
            shutil.rmtree(folder, ignore_errors=True)
        self.spool.unpin(folder)
        self.spool.trim(self.nbytes)

    def clear_debris(self, fallback: str) -> None:
        """Removes the captures that a killed chief left outside its spool."""
        for folder in glob.glob(os.path.join(glob.escape(fallback), f"{_OUTSIDE_SPOOL}*")):
            shutil.rmtree(folder, ignore_errors=True)

    def discard(self, run_is_over: bool) -> None:
        """A session that takes no snapshots leaves another's where they are."""
        if (run_is_over and self.enabled) or not self.spool.snapshots():
            self.spool.remove()

    def _capture(
        self, connection: Connection, saver: Any, folder: str, patience: float, optional: bool
    ) -> Snapshot:
        is_snapshot = self.enabled and self.is_like_ours(saver)
        layout, remainder = self.layout(saver), self.remainder() if is_snapshot else None
        extra_entries = self.omissions.extra_tables.entries if self.is_like_ours(saver) else []
        link, gate = connection.link, connection.gate
        streams = self.streams
        with contextlib.ExitStack() as files:
            with contextlib.ExitStack() as pause:
                if not streams:
                    pause.enter_context(gate.closed(patience, link.severed.is_set))
                began, serial = self._now(), self.next_serial()
                # With the gate closed, only a step that was already in flight can end meanwhile.
                for _ in range(2):
                    passed, state_writes = gate.passed, self._observer.state_writes
                    files.close()
                    capture = Capture(link, self._job.slicer, self._job.model.step, optional)
                    writers = [files.enter_context(BundleWriter(os.path.join(folder, "model")))]
                    capture.save(layout, writers[0], folder)
                    capture.fetch(extra_entries, writers[0])
                    if remainder is not None:
                        writers.append(files.enter_context(BundleWriter(os.path.join(folder, "remainder"))))
                        capture.fetch(remainder.entries(link), writers[1])
                    if streams or gate.passed == passed:
                        break
            capture.finish()
            for writer in writers:
                writer.finish()
        if capture.nonfinite:
            self._warn_once(
                "nan",
                f"{', '.join(capture.nonfinite[:5])} holds NaN or an infinity. Saving all the same; the "
                "last finite checkpoint is kept.",
            )
        step = capture.step
        finite, trained = not capture.nonfinite, step is None or step != self.untrained_step
        snapshot = Snapshot(
            folder, self.run_id, serial, self._job.signature, step, finite, capture.weights_finite, trained
        )
        self._confirm(link)
        if is_snapshot:
            snapshot.seal()
            self._observer.state_writes_captured = state_writes
            self._record(link, began, streams)
        return snapshot

    def _now(self) -> Moment:
        return Moment(time.monotonic(), self._observer.steps_made)

    def _record(self, link: Link, began: Moment, streamed: bool) -> None:
        # The first capture in a session also pays for TensorFlow's preparing it.
        most_secs = float("inf") if link is self._warm_link else self.nbytes / _TYPICAL_BYTES_PER_SEC
        with self._lock:
            self._pace.record(began, self._now(), streamed, most_secs)
        self._warm_link, self._taken_at, self._not_before = link, began.time, 0.0

    def _warn_of_spool(self, error: OSError) -> None:
        self._warn_once(
            "spool",
            f"The spool {self.spool.path} cannot be used ({one_line(error)}), so a lost parameter server "
            "costs all work since the last checkpoint. Make room there, or set spool_dir "
            "(RESILIENT_TF_SPOOL_DIR).",
        )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", message)
