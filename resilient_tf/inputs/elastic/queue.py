"""The queue's records, and the transactions that change them. docs/format.md describes the records.

No process serves the queue. Workers compare and swap its records on the first parameter server, where the
chief captures and loads them with the weights.
"""

from __future__ import annotations

import abc
import dataclasses
import json
import secrets
from typing import Any, Callable, Mapping, NamedTuple, Sequence, TypeVar

from ...errors import InputError
from ...log import logger
from ..position import Count
from .items import Items
from .ledger import Progress
from .share import Share

FORMAT_VERSION = 1
_LOAD = Count.LOAD.key()
_SUSPECT_LOSSES = 3
_T = TypeVar("_T")


class Store(abc.ABC):
    @abc.abstractmethod
    def read(self, keys: Sequence[int]) -> list[bytes]:
        """All at one moment. A missing record is empty."""

    @abc.abstractmethod
    def swap(self, expected: Mapping[int, bytes], written: Mapping[int, bytes]) -> bool:
        """Writes all if all is as expected, and otherwise nothing."""


class LeaseLost(Exception):
    """The worker's items have gone to others, or the weights have gone back."""


@dataclasses.dataclass
class Head:
    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    round: int = 0
    """Each time that the input runs out and the script starts it again, the queue has all epochs anew."""
    cuts: int = 0
    """So it has when the script starts the input again before its end, but then no round ends."""
    next: int = 0
    returned: int = 0
    """The height of the stack of items that were handed back."""
    set_aside: int = 0
    """That of the unreadable ones, which only the chief tries again."""


@dataclasses.dataclass
class Holder:
    token: str = ""
    """Empty while the worker is not in the queue."""
    load: str = ""
    beat: int = 0
    held: int = 0
    done: int = 0


class Membership(NamedTuple):
    token: str
    queue_id: str
    round: int


class Survey(NamedTuple):
    """The whole queue at one moment, but for the items themselves."""

    load: str
    head: Head
    holders: dict[str, Holder]


class _Transaction:
    def __init__(self, store: Store, keys: Sequence[int]) -> None:
        self._store, self.seen = store, dict(zip(keys, store.read(keys)))
        self.written: dict[int, bytes] = {}

    @property
    def load(self) -> str:
        return self.seen[_LOAD].decode()

    def get(self, key: int) -> Any:
        if key not in self.seen:
            (self.seen[key],) = self._store.read([key])
        stored = self.written.get(key, self.seen[key])
        version, value = json.loads(stored) if stored else (FORMAT_VERSION, None)
        if version != FORMAT_VERSION:
            raise InputError(
                f"The work queue has format {version}, and this release reads {FORMAT_VERSION}. "
                "Install the same release of resilient_tf on all tasks."
            )
        return value

    def put(self, key: int, value: Any) -> None:
        value = vars(value) if dataclasses.is_dataclass(value) else value
        self.written[key] = b"" if value is None else json.dumps([FORMAT_VERSION, value]).encode()


class WorkQueue:
    """One task's access to it."""

    def __init__(self, store: Store, items: Items, slot: int, name: str, task: str, is_chief: bool) -> None:
        """Workers that give one `name` share a queue. Those that give one `slot` must agree on the list."""
        self.items, self.task, self.name = items, task, name
        self._store, self._is_chief = store, is_chief
        self._latest = Count.QUEUE.key(str(slot), "latest")
        self._head, self._roster = self._key("head"), self._key("roster")
        self._known_tasks: list[str] = []

    def join(self, round_for: Callable[[Head], int], earlier_digests: set[str], cuts: int = 0) -> Membership:
        """What this task held before, in this process or another, goes back first."""
        token = secrets.token_hex(8)

        def change(step: _Transaction) -> tuple[Membership, bool]:
            has_changed = self._agree(step, earlier_digests)
            roster = step.get(self._roster) or []
            if self.task not in roster:
                step.put(self._roster, [*roster, self.task])
            holder = self._release(step, self.task, has_died=True)
            step.put(self._key("holder", self.task), dataclasses.replace(holder, token=token, load=step.load))
            head = self._head_in(step)
            own_round = round_for(head)
            step.put(
                self._head,
                dataclasses.replace(head, round=max(head.round, own_round), cuts=max(head.cuts, cuts)),
            )
            return Membership(token, head.id, own_round), has_changed

        membership, has_changed = self._transact(change, self._latest, self._roster, self._head)
        if has_changed:
            logger.warning(
                "The items or the seed of the elastic dataset differ from those that the weights were "
                "saved with, so its queue starts over."
            )
        return membership

    def take(self, membership: Membership) -> Share | None:
        def change(step: _Transaction) -> Share | None:
            holder, shares = self._own(step, membership, {})
            head = self._head_in(step)
            if not self.has_work(head, membership.round):
                return None
            if head.returned:
                head.returned -= 1
                share = self._pop(step, self._key("returned", head.returned))
            elif self._has_new(head, membership.round):
                share, head.next = Share(head.next), head.next + 1
            else:
                head.set_aside -= 1
                share = self._pop(step, self._key("set_aside", head.set_aside))
            step.put(self._head, head)
            self._hold(step, self.task, holder, {**shares, share.number: share})
            return share

        share = self._transact(change, self._head)
        if share is not None and share.losses >= _SUSPECT_LOSSES:
            logger.warning(
                "%d workers have died while they held %s. If this one does too, look at that item.",
                share.losses,
                self.items.name(share.number),
            )
        return share

    def renew(self, membership: Membership, progress: Progress) -> None:
        self._transact(lambda step: self._hold(step, self.task, *self._own(step, membership, progress)))

    def leave(self, membership: Membership, progress: Progress, has_failed: bool = False) -> None:
        def change(step: _Transaction) -> None:
            self._hold(step, self.task, *self._own(step, membership, progress))
            self._release(step, self.task, has_failed)

        self._transact(change, self._head)

    def reclaim(self, task: str, seen: Holder) -> bool:
        """Hands back another worker's items, unless it has given a sign of life since `seen`."""

        def change(step: _Transaction) -> bool:
            is_same = self._holder_in(step, task) == seen
            if is_same:
                self._release(step, task, has_died=True)
            return is_same

        return self._transact(change, self._head, task=task)

    def survey(self) -> Survey:
        while True:
            tasks = self._known_tasks
            keys = [_LOAD, self._head, self._roster, *(self._key("holder", task) for task in tasks)]
            step = _Transaction(self._store, keys)
            self._known_tasks = step.get(self._roster) or []
            if self._known_tasks == tasks:
                return Survey(
                    step.load, self._head_in(step), {task: self._holder_in(step, task) for task in tasks}
                )

    def has_work(self, head: Head, own_round: int) -> bool:
        is_left = head.returned or self._has_new(head, own_round) or (self._is_chief and head.set_aside)
        return bool(is_left) and head.round <= own_round

    def left(self, head: Head, own_round: int) -> int | None:
        """How many items wait for a worker, unless they have no end."""
        if self.items.per_round is None:
            return None
        return (
            (max(head.round, own_round) + head.cuts + 1) * self.items.per_round
            - head.next
            + head.returned
            + head.set_aside
        )

    def _has_new(self, head: Head, own_round: int) -> bool:
        return self.items.per_round is None or head.next < (own_round + head.cuts + 1) * self.items.per_round

    def _key(self, kind: str, which: object = "") -> int:
        return Count.QUEUE.key(self.name, f"{kind} {which}")

    def _transact(self, change: Callable[[_Transaction], _T], *keys: int, task: str | None = None) -> _T:
        task = self.task if task is None else task
        keys = _LOAD, self._key("holder", task), self._key("holdings", task), *keys
        while True:
            step = _Transaction(self._store, keys)
            result = change(step)
            if not step.written or self._store.swap(step.seen, step.written):
                return result

    def _head_in(self, step: _Transaction) -> Head:
        return Head(**step.get(self._head) or {})

    def _holder_in(self, step: _Transaction, task: str) -> Holder:
        return Holder(**step.get(self._key("holder", task)) or {})

    def _shares_in(self, step: _Transaction, task: str) -> dict[int, Share]:
        shares = map(Share.decode, step.get(self._key("holdings", task)) or ())
        return {each.number: each for each in shares}

    def _own(
        self, step: _Transaction, membership: Membership, progress: Progress
    ) -> tuple[Holder, dict[int, Share]]:
        """With the progress applied, which does no harm if it has been before."""
        holder, shares = self._holder_in(step, self.task), self._shares_in(step, self.task)
        if (holder.token, holder.load) != (membership.token, step.load):
            raise LeaseLost
        updated = (progress.get(number, share) for number, share in shares.items())
        left = {share.number: share for share in updated if share is not None}
        holder.done += len(shares) - len(left)
        return holder, left

    def _hold(self, step: _Transaction, task: str, holder: Holder, shares: Mapping[int, Share]) -> None:
        holder.beat, holder.held = holder.beat + 1, len(shares)
        step.put(self._key("holder", task), holder)
        step.put(self._key("holdings", task), [each.encode() for each in shares.values()] or None)

    def _release(self, step: _Transaction, task: str, has_died: bool) -> Holder:
        holder, head = self._holder_in(step, task), self._head_in(step)
        # After a load, nobody has died: the record is from before.
        is_loss = has_died and holder.load == step.load
        for share in reversed(list(self._shares_in(step, task).values())):
            if share.is_unreadable:
                key, head.set_aside = self._key("set_aside", head.set_aside), head.set_aside + 1
            else:
                key, head.returned = self._key("returned", head.returned), head.returned + 1
            step.put(key, dataclasses.replace(share, losses=share.losses + is_loss).encode())
        step.put(self._head, head)
        holder.token = ""
        self._hold(step, task, holder, {})
        return holder

    def _pop(self, step: _Transaction, key: int) -> Share:
        stored = step.get(key)
        step.put(key, None)
        # If another worker was quicker, the swap fails.
        return Share.decode(stored) if stored else Share(-1)

    def _agree(self, step: _Transaction, earlier_digests: set[str]) -> bool:
        """Returns whether the weights were loaded with another list, which this process has never had."""
        items, latest = self.items, step.get(self._latest)
        own = {"digest": items.digest, "load": step.load, "task": self.task, "count": len(items)}
        own["per_round"] = items.per_round
        is_foreign = latest is not None and latest["digest"] not in {items.digest, *earlier_digests}
        if latest is not None and latest["load"] == step.load:
            is_same_list = latest["digest"] == items.digest
            if is_foreign or (
                is_same_list and latest["per_round"] != items.per_round and not earlier_digests
            ):
                how = "other items, in another order or with another seed" if is_foreign else "other epochs"
                raise InputError(
                    f"{self.task or 'This process'} and {latest['task'] or 'another'} disagree about the "
                    f"elastic dataset: they have {how} "
                    f"({len(items):,} items here, {latest['count']:,} there). "
                    "Give every worker the same whole list, with no shard or shuffle of its own. "
                    "To change the list on purpose, restart the parameter servers too."
                )
        step.put(self._latest, own)
        return is_foreign
