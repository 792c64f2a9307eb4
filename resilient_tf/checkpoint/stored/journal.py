"""The note that holds our facts about a `checkpoint` file, and what a commit under way means to do."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from typing import Any, Mapping

from ...storage.base import Store
from .names import without_spare
from .notes import JOURNAL
from .state import State, decode

_MOST_IN_DOUBT = 16


@dataclasses.dataclass(frozen=True)
class Journal:
    state: State | None = None
    """As of the last commit."""
    next: State | None = None
    """As it will be once the commit under way has written `checkpoint`."""
    writing: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The size of the index of each checkpoint that is being written."""
    pruning: tuple[str, ...] = ()
    meta_suffix: str = "meta"
    in_doubt: tuple[str, ...] = ()
    """Digests of those texts of `checkpoint` whose write was given up, and so may land at any time."""

    @classmethod
    def read(cls, store: Store, state_file: str) -> Journal:
        fields = JOURNAL.read(store, state_file)
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            return cls(
                _state_from(fields["state"], store.url),
                _state_from(fields.get("next"), store.url),
                dict(fields.get("writing", {})),
                tuple(fields.get("pruning", ())),
                fields.get("meta_suffix", "meta"),
                tuple(fields.get("in_doubt", ())),
            )
        return cls()

    def write(self, store: Store, state_file: str) -> None:
        states = {"state": self.state and self.state.as_json(), "next": self.next and self.next.as_json()}
        JOURNAL.write(store, state_file, **{**vars(self), **states})

    def at_rest(self, state: State | None) -> Journal:
        return Journal(state, in_doubt=self.in_doubt)

    def doubting(self, state: State) -> Journal:
        digests = dict.fromkeys([*self.in_doubt, _digest(state.encode())])
        return dataclasses.replace(self, in_doubt=tuple(digests)[-_MOST_IN_DOUBT:])

    def is_late(self, text: bytes) -> bool:
        """Whether this text of `checkpoint` is an abandoned write that has landed on a newer one."""
        current = [each.encode() for each in (self.state, self.next) if each]
        return self.state is not None and _digest(text) in self.in_doubt and text not in current

    def commit_of(self, newest: str) -> State | None:
        """The commit that made the file name `newest`, if it is the last or the one under way."""
        if self.next and without_spare(newest) == self.next.newest:
            return dataclasses.replace(self.next, committed=newest)
        return self.state if self.state and self.state.newest == newest else None


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


def _state_from(stored: Any, where: str) -> State | None:
    if not stored:
        return None
    # Format 1 kept the text of the file.
    return decode(stored.encode(), where) if isinstance(stored, str) else State.from_json(stored)
