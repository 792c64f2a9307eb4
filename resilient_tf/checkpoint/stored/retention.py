"""Which checkpoints stay after a commit."""

from __future__ import annotations

import dataclasses
from typing import Callable, Collection, Iterable, NamedTuple

from .state import State


class Decision(NamedTuple):
    listed: list[str]
    expired: list[str]
    preserved_at: float | None


class Retention:
    """For a checkpoint that no Saver asked for. It joins the list, and pushes out nothing of theirs."""

    is_extra = True

    def decide(self, before: State, name: str, now: float) -> Decision:
        listed = [each for each in before.history if each != name]
        return Decision([*listed, name], [], before.preserved_at)

    def settle(self, before: State, name: str, now: float, decision: Decision) -> None:
        """The commit has happened."""


class ListedRetention(Retention):
    """For a Saver that has saved, listed and pruned by itself."""

    is_extra = False

    def __init__(self, listed: Iterable[str], deleted: Iterable[str]) -> None:
        self._listed, self._deleted = list(listed), list(deleted)

    def decide(self, before: State, name: str, now: float) -> Decision:
        listed = [each for each in self._listed if each != name]
        return Decision([*listed, name], self._deleted, before.preserved_at)


def with_exceptions(
    after: State, decision: Decision, protected: Collection[str], replaces_extra: Callable[[str], bool]
) -> tuple[State, list[str]]:
    """Lists and prunes as decided, but for `protected` and the last finite checkpoint.

    Returns:
        The new state, and the checkpoints to delete.
    """
    name, extra = after.newest, set(after.extra)
    doomed = [each for each in decision.expired if each not in protected]
    replaced = set() if name in after.non_finite else set(filter(replaces_extra, extra - {name}))
    doomed += sorted(replaced.difference(protected))
    listed = tuple(each for each in decision.listed if each not in replaced)
    if after.non_finite.issuperset(listed):
        for spared in [each for each in doomed if each not in after.non_finite][-1:]:
            doomed.remove(spared)
            extra.add(spared)
    after = dataclasses.replace(
        after, listed=listed, extra=frozenset(extra - replaced), preserved_at=decision.preserved_at
    )
    return after, doomed
