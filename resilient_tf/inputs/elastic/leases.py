"""The two sides of a lease: the worker that renews it, and the others that watch it."""

from __future__ import annotations

import contextlib
import threading
from typing import Callable, Iterator

from ...log import logger
from .ledger import Ledger, Progress
from .queue import Holder, LeaseLost, Membership, Survey, WorkQueue
from .share import Trained

LEASE_SECS = 10.0
"""How long others watch a silent worker before they take its items."""


class Lessee:
    """A worker's hold on items, from its joining the queue until it leaves or loses them."""

    def __init__(
        self,
        queue: WorkQueue,
        join: Callable[[], Membership],
        resumes: bool,
        lease_secs: float,
        now: Callable[[], float],
    ) -> None:
        self.queue, self.ledger = queue, Ledger(resumes)
        self.elements_trained = 0
        self.is_broken = False
        """Its pipeline no longer matches its ledger, so it can only hand back."""
        self.is_exhausted = False
        """The queue had no more for it."""
        self.has_left = threading.Event()
        self._lease_secs, self._now, self._confirmed_at = lease_secs, now, now()
        self._unsent: Progress = {}
        self._lock = threading.Lock()
        self.membership = join()

    def take(self) -> tuple[int, int, Trained] | None:
        """The lease, the item's number, and the records to leave out."""
        if self.is_broken or self.is_exhausted:
            return None
        is_known = False
        try:
            # No progress is sent meanwhile, which might be that of an earlier lease of the same item.
            with self._lock, self._talking():
                share = self.queue.take(self.membership)
                is_known, self.is_exhausted = True, share is None
                if share is not None:
                    lease, skipped = self.ledger.open(share)
                    return lease, share.number, skipped
        finally:
            self.is_broken |= not is_known
        return None

    def may_train(self) -> bool:
        """After a long sleep, it asks first."""
        if not self.is_broken and self._now() - self._confirmed_at > self._lease_secs / 2:
            self.renew()
        return not self.is_broken

    def renew(self) -> None:
        with self._sending() as progress:
            began = self._now()
            if not self.has_left.is_set():
                self.queue.renew(self.membership, progress)
                self._confirmed_at = began

    def leave(self, has_failed: bool = False) -> None:
        self.is_broken = True
        with self._sending() as progress:
            if not self.has_left.is_set():
                self.queue.leave(self.membership, progress, has_failed)
                self.has_left.set()

    @contextlib.contextmanager
    def _sending(self) -> Iterator[Progress]:
        with self._lock, self._talking():
            self._unsent.update(self.ledger.settle(self.elements_trained))
            yield self._unsent
            self._unsent = {}

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except LeaseLost:
            self.is_broken = True
            self.has_left.set()


class Watch:
    """Goes by the watcher's own clock alone, so the machines' clocks need not agree."""

    def __init__(self, queue: WorkQueue, lease_secs: float, now: Callable[[], float]) -> None:
        self._queue, self._lease_secs, self._now = queue, lease_secs, now
        self._silences: dict[str, tuple[Holder, float]] = {}
        self._looked_at = now()
        self._lock = threading.Lock()

    def look(self) -> Survey:
        """Hands back the items of workers that are gone."""
        with self._lock:
            began = self._now()
            survey, earlier = self._queue.survey(), self._silences
            # A long gap may be one in which nobody could reach the server.
            waited = min(max(began - self._looked_at, 0.0), self._lease_secs / 4)
            self._looked_at, self._silences = self._now(), {}
            gone = {}
            for task, holder in survey.holders.items():
                seen, silence = earlier.get(task, (None, 0.0))
                silence = silence + waited if seen == holder else 0.0
                self._silences[task] = holder, silence
                if holder.held and (holder.load != survey.load or silence >= self._lease_secs):
                    gone[task] = holder
            for task, holder in gone.items():
                if self._queue.reclaim(task, holder) and holder.load == survey.load:
                    logger.warning(
                        "%s has been silent for %.0f s, so the %d items that it held go to the others.",
                        task,
                        self._lease_secs,
                        holder.held,
                    )
            return self._queue.survey() if gone else survey
