"""Works out which records of a worker's items have been trained, and which items are done.

Each record goes through the pipeline with a tag: its lease, its index in the item, and its ordinal among
all records of the pass. The ordinals of two items' first records tell how many the earlier one has.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
from typing import Dict, Optional

import numpy as np

from .share import Share, Trained

INDEX_BITS = 36
"""A tag's place is its lease, shifted by this, plus its index."""

Progress = Dict[int, Optional[Share]]
"""By the item's number. `None` says that it is done."""


@dataclasses.dataclass
class _Lease:
    share: Share | None
    skipped: Trained
    """What earlier holders have trained, which this pass leaves out."""
    count: int = 0


class Ledger:
    """For one pass. Steps only append, and `settle` does the sums."""

    def __init__(self, resumes: bool) -> None:
        """`resumes` says that an item gives the same records each time that it is read."""
        self._resumes = resumes
        # Lease 0 stands before the first, which may be of an empty item.
        self._open, self._first_ordinals, self._last_lease = {0: _Lease(None, Trained())}, {0: 0}, 0
        self._delivered: collections.deque[tuple[np.ndarray, bool]] = collections.deque()
        self._dropped: collections.deque[np.ndarray] = collections.deque()
        self._elements_settled = 0
        self._progress: Progress = {}
        self._lock = threading.Lock()

    @property
    def shares(self) -> list[Share]:
        with self._lock:
            return [each.share for each in self._open.values() if each.share]

    def open(self, share: Share) -> tuple[int, Trained]:
        """Returns the lease, and the records to leave out."""
        with self._lock:
            self._last_lease += 1
            skipped = share.trained if self._resumes else Trained()
            self._open[self._last_lease] = _Lease(share, skipped)
            return self._last_lease, skipped

    def note_delivered(self, tags: np.ndarray, is_one_element: bool) -> None:
        """In the order in which steps get them. Each row is a place and an ordinal."""
        self._delivered.append((tags, is_one_element))

    def note_dropped(self, tags: np.ndarray) -> None:
        self._dropped.append(tags)

    def note_unreadable(self, number: int) -> None:
        with self._lock:
            for lease in self._open.values():
                if lease.share and lease.share.number == number:
                    lease.share = dataclasses.replace(lease.share, is_unreadable=True)
                    self._progress[number] = lease.share

    def note_drained(self) -> None:
        """Steps have had all that the pass will ever give."""
        with self._lock:
            for lease in list(self._open):
                self._close(lease)

    def settle(self, elements_trained: int) -> Progress:
        """Returns what has changed since the last call."""
        with self._lock:
            parts = [self._dropped.popleft() for _ in range(len(self._dropped))]
            while self._delivered and self._elements_settled < elements_trained:
                tags, is_one_element = self._delivered.popleft()
                due = elements_trained - self._elements_settled
                if not is_one_element and len(tags) > due:
                    self._delivered.appendleft((tags[due:], False))
                    tags = tags[:due]
                self._elements_settled += 1 if is_one_element else len(tags)
                parts.append(tags)
            if parts:
                self._note_trained(np.concatenate(parts))
                self._close_complete()
            progress, self._progress = self._progress, {}
            return progress

    def _note_trained(self, tags: np.ndarray) -> None:
        tags = tags[np.argsort(tags[:, 0])]
        leases, starts = np.unique(tags[:, 0] >> INDEX_BITS, return_index=True)
        for number, own in zip(leases.tolist(), np.split(tags, starts[1:])):
            lease, indices = self._open.get(number), own[:, 0] & ((1 << INDEX_BITS) - 1)
            if lease is None or lease.share is None:
                continue
            lease.count += len(own)
            if number not in self._first_ordinals:
                self._first_ordinals[number] = int(own[0, 1]) - lease.skipped.missing_before(int(indices[0]))
            if self._resumes:
                lease.share = dataclasses.replace(lease.share, trained=lease.share.trained.including(indices))
                self._progress[lease.share.number] = lease.share

    def _close_complete(self) -> None:
        firsts = self._first_ordinals
        for number in [each for each in self._open if each in firsts]:
            following = number + 1
            while following in self._open and following not in firsts:
                following += 1
            # If the sum comes out, the items in between were empty.
            if following in firsts and self._open[number].count == firsts[following] - firsts[number]:
                for each in range(number, following):
                    self._close(each)

    def _close(self, number: int) -> None:
        share = self._open.pop(number).share
        if share is not None:
            self._progress[share.number] = None
        for each in (number, number + 1):
            if each not in self._open and each - 1 not in self._open:
                self._first_ordinals.pop(each, None)
