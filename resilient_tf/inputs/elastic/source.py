"""The Python end of an elastic dataset, which TensorFlow's threads call."""

from __future__ import annotations

import contextlib
import itertools
import re
import time
import weakref
from typing import Any, Callable

import numpy as np

from ...calls import ConnectionLost
from ...errors import InputError
from ...runtime.compat import tf
from .items import Items
from .leases import Lessee
from .ledger import Ledger
from .share import Trained

NO_LEASE = -1
ORDINAL_BITS = 40
"""A tag's ordinal starts at the id of its pass, shifted by this."""
TWO_ITERATORS = (
    "Two iterators read one elastic dataset, or its iterator is not on the worker's own device. "
    "Call elastic_dataset once for each iterator, under a device of the worker's own task."
)
_FIRST_MARK = 1 << 62
_REPORT_SECS = 0.02
_MOST_UNREPORTED = 512
_ALONE = 0
_marks = itertools.count(_FIRST_MARK)
_sources: weakref.WeakValueDictionary[int, Source] = weakref.WeakValueDictionary()


def any_exists() -> bool:
    return bool(_sources)


def marked(mark: int | None, graph: Any) -> Source | None:
    source = _sources.get(mark or 0)
    return source if source is not None and source.graph is graph else None


class Source:
    """Until a session attaches a lessee, an iterator gets all items, as one worker alone would."""

    def __init__(self, items: Items, read: Callable[..., Any], graph: Any) -> None:
        self.items, self.read, self.graph = items, read, graph
        earlier = [each.items.digest for each in _sources.values() if each.graph is graph]
        self.slot, self.name = len(earlier), f"{earlier.count(items.digest)} {items.digest}"
        self.mark = next(_marks)
        """A number in the pipeline's ops, by which a session finds this object."""
        self.is_repeatable = False
        """Whether `read` gives the same records in the same order each time."""
        self._pass = self._opened = _ALONE
        self._lessees: dict[int, Lessee] = {}
        self._reported_at: dict[bool, float] = {}
        _sources[self.mark] = self

    def attach(self, lessee: Lessee) -> None:
        """For the next iterator that starts."""
        self._pass += 1
        self._lessees = {self._pass: lessee}

    def detach(self) -> None:
        self._lessees = {}

    def open(self) -> np.int64:
        if self._lessees and self._opened != self._pass:
            self._opened = self._pass
            return np.int64(self._pass)
        if self._lessees:
            raise InputError(TWO_ITERATORS)
        if any(re.search(r"/job:(?!localhost)", each.device) for each in self._variables()):
            raise InputError(
                "No session shares out this elastic dataset, so every worker would train all of it. "
                "Make its iterator before a session of resilient_tf opens, leave keep_input_position on, "
                "and take batches with get_next, outside any loop, queue runner or prefetch_to_device."
            )
        return np.int64(_ALONE)

    def next(self, pass_id: int, ordinal: int) -> list[Any]:
        """The lease, the records to leave out, and the item's fields."""
        taken, lessee = None, self._lessees.get(pass_id)
        if pass_id == _ALONE and ordinal < (self.items.per_round or ordinal + 1):
            taken = 0, int(ordinal), Trained()
        elif lessee is not None:
            # The lessee is broken then, and the next step finds the fault.
            with contextlib.suppress(ConnectionLost, tf.errors.OpError, RuntimeError):
                taken = lessee.take()
        lease, number, skipped = taken or (NO_LEASE, 0, Trained())
        return [np.int64(lease), np.int64(skipped.below), skipped.mask, *self.items.fields(number)]

    def note_batch(self, places: np.ndarray, ordinals: np.ndarray) -> bool:
        ledger, tags = self._ledger_for(np.stack([places.ravel(), ordinals.ravel()], axis=1))
        if ledger is not None:
            ledger.note_delivered(tags, True)
        return True

    def note_records(self, tags: np.ndarray, stride: int, are_dropped: bool) -> np.int64:
        """Returns after how many elements to report again."""
        ledger, tags = self._ledger_for(tags)
        if ledger is not None and are_dropped:
            ledger.note_dropped(tags)
        elif ledger is not None:
            ledger.note_delivered(tags, False)
        now = time.monotonic()
        is_soon = now < self._reported_at.get(bool(are_dropped), 0.0) + _REPORT_SECS
        self._reported_at[bool(are_dropped)] = now
        return np.int64(min(stride * 2, _MOST_UNREPORTED) if is_soon else max(stride * 3 // 4, 1))

    def _ledger_for(self, tags: np.ndarray) -> tuple[Ledger | None, np.ndarray]:
        """An iterator's threads may outlive its pass by a moment."""
        pass_id = int(tags[0, 1]) >> ORDINAL_BITS if len(tags) else _ALONE
        lessee = self._lessees.get(pass_id)
        return lessee.ledger if lessee else None, tags - (0, pass_id << ORDINAL_BITS)

    def _variables(self) -> list[Any]:
        return list(self.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES))
