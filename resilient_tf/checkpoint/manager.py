"""Commits the saves to one directory, one at a time and in the order of their captures."""

from __future__ import annotations

import collections
import dataclasses
import enum
import os
import threading
import time
import weakref
from concurrent import futures
from typing import Any, Callable

from ..calls import Call, spawn
from ..errors import CheckpointDirUnreachableError
from ..log import logger
from .directory import RunDirectory

# A save that follows another this closely waits for it, as it would in stock.
_BRIEF_SECS = 2.0


class Urgency(enum.Enum):
    SCHEDULED = enum.auto()
    """Nobody waits for it, and a later save of its series may take its place."""
    AWAITED = enum.auto()
    LAST = enum.auto()
    """The process is about to end. It calls off the saves of its series, and the others wait for it."""


class SkippedError(CheckpointDirUnreachableError):
    """A later save has taken this one's place."""


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    name: str
    serial: int
    """Orders the captures."""
    series: Any
    """Equal for the saves of one Saver under one prefix."""
    urgency: Urgency
    is_whole: bool
    """Whether it holds all that the run restores. No older capture may follow it as the newest."""
    write: Callable[[bool], str]
    """Commits, and returns the prefix. It is told whether the `checkpoint` file may name it as the newest."""


class CheckpointManager:
    """Owns the queue, the last commit and the failures. Only its writer thread commits."""

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.last_commit: Request | None = None
        self._committed_at = time.monotonic()
        self._failed: dict[Any, int] = {}
        self._changed = threading.Condition()
        self._waiting: collections.deque[tuple[Request, Call]] = collections.deque()
        self._writing: Request | None = None
        self._interrupter: tuple[Request, Call] | None = None
        """The last save, if it has interrupted the commit that is under way."""
        self._busy_since: float | None = None
        self._expected: set[futures.Future[Any]] = set()
        _all.add(self)

    @property
    def unsaved_secs(self) -> float:
        return time.monotonic() - self._committed_at

    @property
    def failed_series(self) -> list[Any]:
        """Those whose last scheduled save failed, with no commit of theirs since."""
        with self._changed:
            return list(self._failed)

    def save(self, request: Request) -> futures.Future[str]:
        """The future gives the prefix after the commit. A slow store holds up the caller only briefly."""
        call = Call(lambda: self._commit(request))
        with self._changed:
            if request.urgency is Urgency.SCHEDULED:
                self._wait_briefly()
            skipped = [each for each in self._waiting if _takes_the_place_of(request, each[0])]
            for each in skipped:
                self._waiting.remove(each)
            if request.urgency is Urgency.LAST:
                self._waiting.appendleft((request, call))
                self._interrupt_commit(request, call)
            else:
                self._waiting.append((request, call))
            if self._busy_since is None:
                self._busy_since = time.monotonic()
                spawn("checkpoints", self._work)
        if request.urgency is Urgency.LAST:
            # The other `checkpoint` files of the directory take turns with this one.
            for other in (each for each in _managers_of(self.directory.url) if each is not self):
                other._interrupt_commit(request, call)
        for stale, outcome in skipped:
            logger.warning(
                "Skipping %s for %s: the save before it is still going on.", stale.name, request.name
            )
            outcome.abort(_skipped(stale, request))
        return call

    def expect(self, capture: futures.Future[Any]) -> None:
        """Makes `wait` cover a capture that ends by calling `save`."""

        def forget(_: object) -> None:
            with self._changed:
                self._expected.discard(capture)
                self._changed.notify_all()

        with self._changed:
            self._expected.add(capture)
        capture.add_done_callback(forget)

    def note_failure(self, series: Any, serial: int) -> None:
        """For a scheduled save. A later capture of its series makes up for it."""
        with self._changed:
            self._failed[series] = serial

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether nothing is left to do."""
        with self._changed:
            return self._changed.wait_for(lambda: self._busy_since is None and not self._expected, timeout)

    def _wait_briefly(self) -> None:
        while self._waiting and self._busy_since is not None:
            remaining = self._busy_since + _BRIEF_SECS - time.monotonic()
            if remaining <= 0:
                return
            self._changed.wait(remaining)

    def _interrupt_commit(self, last: Request, call: Call) -> None:
        """Not one of the same name, whose upload could still land on the last save's."""
        with self._changed:
            writing = self._writing
            if writing and writing.name != last.name and writing.urgency is not Urgency.LAST:
                self._interrupter = last, call
                self.directory.interrupt()

    def _give_way(self, last: Request, call: Call) -> None:
        with self._changed:
            self._interrupter, is_ours = None, (last, call) in self._waiting
            if is_ours:
                self._waiting.remove((last, call))
        futures.wait([call.run() if is_ours else call])

    def _work(self) -> None:
        while True:
            with self._changed:
                self._busy_since = time.monotonic() if self._waiting else None
                self._writing = self._interrupter = None
                self._changed.notify_all()
                if not self._waiting:
                    return
                self._writing, call = self._waiting.popleft()
            call.run()

    def _commit(self, request: Request) -> str:
        last = self.last_commit
        is_newest = last is None or request.serial > last.serial or (request.is_whole and not last.is_whole)
        if last and not is_newest and (request.urgency is not Urgency.AWAITED or request.name == last.name):
            raise _skipped(request, last)
        try:
            prefix = request.write(is_newest)
        except CheckpointDirUnreachableError as error:
            if self._interrupter is None:
                raise
            if _takes_the_place_of(self._interrupter[0], request):
                raise _skipped(request, self._interrupter[0]) from error
            self._give_way(*self._interrupter)
            return self._commit(request)
        with self._changed:
            self._committed_at = time.monotonic()
            if is_newest and (request.is_whole or last is None or not last.is_whole):
                self.last_commit = request
            if request.serial > self._failed.get(request.series, request.serial):
                del self._failed[request.series]
        return prefix


def _takes_the_place_of(new: Request, old: Request) -> bool:
    if new.urgency is Urgency.LAST:
        return old.serial <= new.serial and (old.series == new.series or old.urgency is Urgency.SCHEDULED)
    return old.series == new.series and old.urgency is Urgency.SCHEDULED and new.urgency is Urgency.SCHEDULED


def _skipped(stale: Request, successor: Request) -> SkippedError:
    return SkippedError(f"{stale.name} was not saved, because the later {successor.name} took its place.")


_all: weakref.WeakSet[CheckpointManager] = weakref.WeakSet()
os.register_at_fork(after_in_child=_all.clear)


def _managers_of(url: str) -> list[CheckpointManager]:
    return [each for each in list(_all) if each.directory.url == url]


def wait_for_commits_to(url: str, timeout: float) -> None:
    """A script that looks for its own newest checkpoint expects a scheduled save to be there, as in stock."""
    for manager in _managers_of(url):
        manager.wait(timeout)
