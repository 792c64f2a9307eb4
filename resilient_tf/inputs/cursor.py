"""Counts the batches that are taken from one pipeline, and moves the pipeline to where the count says."""

from __future__ import annotations

import dataclasses
import threading
import time
from typing import Any, Callable, NamedTuple

from ..log import Reminder, logger, one_line
from ..runtime.compat import tf
from ..runtime.connection import Connection
from . import fingerprint
from .pipeline import Pipeline, Start
from .position import UNKNOWN, Count, Discrepancy, Position, Stage
from .recipe import Recipe
from .tables import PositionTables

STATE_SECS = 2.0
"""The least time between two serialised states. What was taken since the last one is read again."""
_STATE_BUDGET = 0.01
_DRAIN_SECS = 5.0
_MOST_PASSES = 4
_SAMPLING_SECS = 2.0
# One record's errors, which the script met too and went on from.
_BAD_RECORD = tf.errors.InvalidArgumentError, tf.errors.DataLossError
_NOT_SERIALISABLE = (
    *_BAD_RECORD,
    tf.errors.UnimplementedError,
    tf.errors.FailedPreconditionError,
    tf.errors.NotFoundError,
    tf.errors.InternalError,
    tf.errors.OutOfRangeError,
)


class Setting(NamedTuple):
    """What all cursors of a session share."""

    task: str
    session: int
    workers: int
    tables: PositionTables
    max_skip_secs: float
    max_state_bytes: int
    lost: Callable[[str, int | None], None]
    """Is told why a position could not be reached, and how many batches that repeats."""


@dataclasses.dataclass(eq=False)
class _Pass:
    start: Start
    recipe: Recipe
    position: Position
    is_resumable: bool
    """A loop that counts its own steps starts from its first, and would run out of input too soon."""
    began: float = dataclasses.field(default_factory=time.monotonic)
    state_due: float | None = None
    """`None` until a batch has shown how large the state is."""
    has_run_out: bool = False

    def is_fingerprint_due(self, now: float) -> bool:
        return self.is_resumable and not self.position.fingerprint and now > self.began + STATE_SECS

    def is_state_due(self, now: float) -> bool:
        return now >= (self.state_due or float("inf"))

    def update(self, **changes: Any) -> None:
        self.position = dataclasses.replace(self.position, **changes)


class Cursor:
    """A pass begins at the first step after the pipeline starts, so a validation pass is never one."""

    def __init__(self, pipeline: Pipeline, setting: Setting) -> None:
        self.pipeline, self.key = pipeline, Count.TAKEN.key(setting.task, pipeline.name)
        self.why_not_kept: str | None = None if pipeline.first else "its initialiser has not been seen to run"
        self._setting, self._tables = setting, setting.tables
        self._passes: list[_Pass] = []
        self._next = pipeline.first
        self._stored: Position | None = None
        """What an earlier process has left, for the first pass."""
        self._taken = self._before_rollback = 0
        self.start, self.will_end, self.passes_begun = Start(), False, 0
        self._uncounted: str | None = None
        self._connection: Connection | None = None
        self._open: _Pass | None = None
        """The pass that the real pipeline is in, if that is known, and `_offset` is how far."""
        self._offset = self._interrupted = self._in_flight = 0
        self._is_suspect = self._is_unpublished = self._has_serialised = False
        self._preparing, self._changed = threading.Lock(), threading.Condition()

    @property
    def is_training(self) -> bool:
        return bool(self._passes)

    @property
    def current(self) -> _Pass:
        return [self._passes[0], *(each for each in self._passes if each.position.start <= self._taken)][-1]

    def note_start(self, start: Start, is_recovery: bool) -> None:
        """An initialiser has run. After a fault, that only sets up again what was there."""
        with self._preparing:
            if not is_recovery:
                self._next, self._uncounted = start, None
                if self._open is not None:
                    del self._passes[self._passes.index(self._open) + 1 :]
                    self._before_rollback = 0
            self._open, self._offset = None, 0

    def note_uncounted(self, reason: str) -> None:
        """A run has taken batches in a way that cannot be counted, so this pass is left alone."""
        with self._preparing:
            self._uncounted = reason
            if self._next is None:
                self.why_not_kept, self._passes, self._open = reason, [], None

    def rejoin(
        self, connection: Connection, stored: Position | None, taken: int | None, doubt: int
    ) -> Discrepancy:
        """In a new session. `taken` is `None` if the weights have come without positions."""
        with self._preparing:
            doubt = max(doubt, self._interrupted)
            self._connection, self._stored = connection, stored
            self._before_rollback = max(self._before_rollback, self._taken) if self._passes else 0
            self._taken = self._taken if taken is None else taken
            self._open, self._offset, self._interrupted, self._is_suspect = None, 0, 0, False
            if not self._passes:
                return UNKNOWN if stored else Discrepancy()
            self._is_unpublished = True
            for each in self._passes:
                own = each.position
                if own.start + own.state_at > self._taken:
                    is_same = stored and (stored.ordinal, stored.start) == (own.ordinal, own.start)
                    each.update(state=b"", state_at=0)
                    if stored and is_same:
                        each.update(state=stored.state, state_at=stored.state_at)
            current = self.current
            is_sure = (
                current.recipe.is_exact and not current.recipe.may_be_stream and self._can_reach(current)
            )
            return Discrepancy(doubt, 0) if is_sure and taken is not None else UNKNOWN

    def cost_of_reset(self) -> Discrepancy:
        if not self.pipeline.rewinds:
            return UNKNOWN
        count = max(self._interrupted, self._in_flight)
        return Discrepancy(count, 0) if self._can_go_back_at_once() else Discrepancy(0, count)

    def begin(self, connection: Connection, is_step: bool, is_retry: bool) -> bool:
        """Moves the pipeline into place. Returns whether the run's batches count. Call `end` afterwards."""
        with self._preparing:
            if is_step and self._next is not None:
                self._drain()
                self._begin_pass(connection, self._next)
            counts = self._next is None and self.why_not_kept is None
            if counts and self._needs_work():
                self._drain()
                self._settle_interrupted(connection, is_retry)
                self._seek(connection)
                self._keep_state(connection)
            with self._changed:
                self._in_flight += 1
            return counts

    def end(self, connection: Connection, count: int, counts: bool, error: BaseException | None) -> None:
        with self._changed:
            self._in_flight -= 1
            self._changed.notify_all()
            if connection is not self._connection or isinstance(error, tf.errors.OutOfRangeError):
                return
            if error is None:
                self._offset += count
                self._taken += count * counts
                self._is_suspect = False
            elif counts and not isinstance(error, (TypeError, ValueError)):
                self._interrupted += count

    @property
    def wants_sample(self) -> bool:
        return self._open is not None and self._open.state_due is None and self.pipeline.rewinds

    def note_sample(self, batch: list[Any]) -> None:
        """The first batch that the next `end` counts."""
        current = self._open
        if current is None:
            return
        if current.recipe.may_be_stream and not current.position.sample:
            current.update(sample=fingerprint.of_values(batch), sample_at=self._offset)
            self._is_unpublished = True
        rows = min((len(each) for each in batch if getattr(each, "ndim", 0)), default=1)
        size = fingerprint.size_of(batch) * current.recipe.buffered_batches(max(rows, 1))
        may_serialise = current.recipe.may_serialise and size <= self._setting.max_state_bytes
        # A pass that is not on record may be over in a moment.
        delay = 0 if current.position.fingerprint else STATE_SECS
        current.state_due = time.monotonic() + delay if may_serialise else float("inf")

    def has_more(self, connection: Connection) -> bool:
        """After `OutOfRangeError`: whether it was not the end that the script should see."""
        with self._preparing:
            current = self._open
            if current is None:
                return False
            if self._is_suspect:
                # TensorFlow 2 ends an iterator for good if a run fails while it waits for that iterator.
                self._is_suspect, self._open = False, None
                return True
            if current is not self._passes[-1]:
                following = self._passes[self._passes.index(current) + 1]
                self._shift(following, self._taken - following.position.start)
                return True
            current.has_run_out = True
            if current.start.by_script:
                self._tables.write(connection, {Count.RAN_OUT.beside(self.key): self._taken + 1})
            return False

    def _drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._in_flight, _DRAIN_SECS)

    def _needs_work(self) -> bool:
        current, now = self.current, time.monotonic()
        is_in_place = current is self._open and self._offset == self._taken - current.position.start
        is_due = current.is_state_due(now) or current.is_fingerprint_due(now)
        return bool(not is_in_place or self._interrupted or self._is_unpublished or is_due)

    def _begin_pass(self, connection: Connection, start: Start) -> None:
        pipeline, last = self.pipeline, self._passes[-1] if self._passes else None
        self.why_not_kept = self._uncounted or pipeline.why_not_kept(start)
        self.start, self.will_end = start, not pipeline.recipe(start).is_endless
        if self.why_not_kept is not None:
            self._passes, self._next, self.passes_begun = [], None, self.passes_begun + 1
            return
        before = last.position if last else self._stored
        # After a rollback, the count is still in a pass that has to be finished first.
        begins_at = max(self._taken, self._before_rollback)
        position = Position(
            self._setting.session, ordinal=before.ordinal + 1 if before else 0, start=begins_at
        )
        is_resumable = not start.by_script or last is None or last.has_run_out
        new = _Pass(start, pipeline.recipe(start), position, is_resumable)
        is_hurried = last is not None and new.began < last.began + STATE_SECS
        if is_resumable and not is_hurried:
            new.update(fingerprint=self._fingerprint(new))
        if last is None and self._is_continued_by(connection, new):
            assert self._stored is not None
            new.position = dataclasses.replace(self._stored, session=self._setting.session)
            logger.info(
                "The input %s resumes after batch %d.",
                pipeline.name,
                self._taken - new.position.start,
            )
        else:
            new.update(seed=pipeline.seed_for(start, not self._offset, connection))
            if begins_at == self._taken:
                self._open, self._taken = new, self._taken + self._offset
        self._is_unpublished |= bool(
            last is None or self._offset or last.position.fingerprint or new.position.fingerprint
        )
        self._passes, self._next = [*self._passes[1 - _MOST_PASSES :], new], None
        self.passes_begun += 1

    def _is_continued_by(self, connection: Connection, new: _Pass) -> bool:
        stored, setting = self._stored, self._setting
        if stored is None or self._taken <= stored.start:
            return False
        keys = Count.RAN_OUT.beside(self.key), Count.STAGE.key(setting.task)
        ran_out, stage = self._tables.read(connection, *keys)
        if ran_out == self._taken + 1 and stage != Stage.CLOSING:
            return False  # The script was between two epochs.
        if stored.fingerprint != new.position.fingerprint:
            changed = "its graph, feeds or files, or the number of workers, have changed"
            reason = changed if stored.fingerprint else "the script initialises it again and again"
            setting.lost(f"{self.pipeline.name} starts over, because {reason}", None)
        return stored.fingerprint == new.position.fingerprint

    def _fingerprint(self, each: _Pass) -> str:
        feeds, recipe = fingerprint.parts_of(each.start.feeds or {}), each.recipe
        files = fingerprint.of_files([*recipe.strings(), *feeds]) if recipe.reads_files else ""
        return fingerprint.of_values([recipe.digest, files, self._setting.workers, *feeds])

    def _can_reach(self, each: _Pass) -> bool:
        position = each.position
        repeats = (position.seed or not each.recipe.unseeded) and not self.pipeline.is_saved_by_script
        return bool(
            self._taken >= position.start
            and (repeats or self._has_state(each) or self._taken == position.start)
        )

    def _has_state(self, each: _Pass) -> bool:
        return bool(each.position.state) and each.position.start + each.position.state_at <= self._taken

    def _can_go_back_at_once(self) -> bool:
        return bool(self._passes) and self._has_state(self.current) and not self.current.recipe.may_be_stream

    def _settle_interrupted(self, connection: Connection, is_retry: bool) -> None:
        """A run that failed has most likely taken its batch. Only the server knows if it trained on it."""
        if not self._interrupted:
            return
        if is_retry and self._can_go_back_at_once():
            (self._taken,) = self._tables.read(connection, self.key)
            self._open = None
        else:
            self._tables.write(connection, {self.key: self._taken + self._interrupted})
            self._taken, self._offset = self._taken + self._interrupted, self._offset + self._interrupted
            self._is_suspect = is_retry and self.pipeline.rewinds
        self._interrupted = 0

    def _seek(self, connection: Connection) -> None:
        current = self.current
        if current is not self._open:
            self._open, self._is_unpublished = None, True
            failure = self._rewind(connection, current) if self.pipeline.rewinds else None
            self._open = current
            if failure is not None:
                current.update(state=b"", state_at=0, sample="")
                current.state_due = None
                self._stop_short(current, failure, repeats=not current.recipe.may_be_stream)
        self._skip(connection, current)

    def _rewind(self, connection: Connection, current: _Pass) -> str | None:
        """Takes the pipeline to the nearest point before the position. Returns why not, if it cannot."""
        pipeline, position, wanted = self.pipeline, current.position, self._taken - current.position.start

        def restart() -> None:
            self._offset = 0
            pipeline.restart(connection, current.start, position.seed)

        if pipeline.is_saved_by_script and not self._has_state(current):
            self._offset = wanted  # The script's own restore has moved it.
            return None
        restart()
        if not self._can_reach(current):
            return "its earlier order cannot be made again"
        if current.recipe.may_be_stream and wanted:
            is_same = self._gives_the_same(connection, position)
            restart()
            if not is_same:
                return "it does not give the same batches again"
        if self._has_state(current):
            try:
                pipeline.write_state(connection, position.state)
                self._offset = position.state_at
            except _NOT_SERIALISABLE as error:
                current.update(state=b"", state_at=0)
                restart()
                return None if self._can_reach(current) else f"its state was refused ({one_line(error)})"
        return None

    def _gives_the_same(self, connection: Connection, position: Position) -> bool:
        try:
            batches = [self.pipeline.take(connection, fetches=True) for _ in range(position.sample_at + 1)]
        except tf.errors.OutOfRangeError:
            return False
        return fingerprint.of_values(batches[-1]) == position.sample

    def _skip(self, connection: Connection, current: _Pass) -> None:
        wanted, first, reminder = self._taken - current.position.start, self._offset, Reminder()
        # Reading one epoch again is always quicker than training on it again.
        limit = float("inf") if current.recipe.is_one_epoch else self._setting.max_skip_secs
        rate_since: tuple[float, int] | None = None
        while self._offset < wanted:
            try:
                self.pipeline.take(connection)
            except tf.errors.OutOfRangeError:
                break
            except _BAD_RECORD:
                pass
            self._offset += 1
            # The first batch also fills the buffers.
            since, offset = rate_since = rate_since or (time.monotonic(), self._offset)
            spent, left = time.monotonic() - since, wanted - self._offset
            if spent > min(_SAMPLING_SECS, limit) and spent * left > limit * (self._offset - offset):
                self._stop_short(
                    current, "reading up to it would take longer than max_skip_secs", repeats=True
                )
                return
            reminder.remind(f"{self.pipeline.name} to skip {left:,} more of {wanted - first:,} batches")
        self._shift(current, wanted - self._offset)

    def _stop_short(self, current: _Pass, reason: str, repeats: bool) -> None:
        short = self._taken - current.position.start - self._offset
        self._shift(current, short)
        repeated = short if repeats and short >= 0 else None
        self._setting.lost(
            f"{self.pipeline.name} does not get back to its position, because {reason}", repeated
        )

    def _shift(self, first: _Pass, by: int) -> None:
        """Makes the count stand for where the pipeline is."""
        for each in self._passes[self._passes.index(first) :] if by else ():
            each.update(start=each.position.start + by)
            self._is_unpublished = True

    def _keep_state(self, connection: Connection) -> None:
        current, began = self.current, time.monotonic()
        if current.is_fingerprint_due(began):
            current.update(fingerprint=self._fingerprint(current))
            self._is_unpublished = True
        # TensorFlow 1.15 hangs on a state from before the first batch.
        is_due = current.is_state_due(began) and self._offset and not self._in_flight
        if is_due:
            try:
                state = self.pipeline.read_state(connection)
            except _NOT_SERIALISABLE as error:
                logger.debug("%s cannot be serialised (%s).", self.pipeline.name, one_line(error))
                state = b""
            if 0 < len(state) <= self._setting.max_state_bytes:
                current.update(state=state, state_at=self._offset)
                self._is_unpublished = True
            else:
                current.state_due, is_due = float("inf"), False
        if self._is_unpublished:
            self._tables.publish(connection, self.key, current.position, self._taken)
            self._is_unpublished = False
        if is_due:
            now = time.monotonic()
            # The first one also pays for TensorFlow's preparing it.
            cost, self._has_serialised = (now - began) * self._has_serialised, True
            current.state_due = now + max(STATE_SECS, cost / _STATE_BUDGET)
