"""Which variables a run's snapshots keep as chains, and by which route."""

from __future__ import annotations

import threading
import time
from typing import Callable, Iterable

from ..checkpoint.contents import Contents
from ..log import Warnings
from . import tracked
from .chains import Chains
from .layer_routes import LayerRoutes
from .manifest import SPOOL, Snapshot
from .tracked import Tracked

# Below this, the chief's link is no bottleneck worth a measurement.
LEAST_MEASURED_BYTES = 256 << 20
# A base, its increments, and the base that a fold makes of them.
_CHAIN_COPIES = 2.5
_RETRY_SECS = 600.0


def bytes_of(variables: Iterable[Tracked]) -> int:
    return sum(each.variable.nbytes for each in variables)


class LargeVariables:
    def __init__(
        self,
        find: Callable[[], list[Tracked]],
        contents: Contents,
        routes: LayerRoutes,
        capacity: Callable[[], int],
    ) -> None:
        self._find, self._contents, self._routes, self._capacity = find, contents, routes, capacity
        self._made: dict[tuple[str, frozenset[str]], Chains] = {}
        self._chosen: Chains | None = None
        self._choose_at = 0.0
        self._left_out: set[str] = set()
        self._lock, self._warnings = threading.RLock(), Warnings()

    @property
    def all_chains(self) -> list[Chains]:
        return list(self._made.values())

    def chains(self) -> Chains | None:
        """For the next snapshot. `None` if it takes everything whole."""
        with self._lock:
            if time.monotonic() >= self._choose_at:
                self._chosen, self._choose_at = self._choose(), float("inf")
            return self._chosen

    def chains_of(self, snapshot: Snapshot) -> Chains | None:
        """`None` if this job cannot reach its layers."""
        with self._lock:
            variables = [each for each in self._find() if each.name in snapshot.chains]
            is_known = len(variables) == len(snapshot.chains) and self._routes.layers(snapshot.route)
            return self._chains(snapshot.route, variables) if is_known else None

    def leave_out(self, name: str) -> None:
        """That variable goes whole from now on."""
        with self._lock:
            self._left_out.add(name)
            self._choose_at = 0.0

    def give_up_on_servers(self, reason: str) -> None:
        with self._lock:
            self._chosen, self._choose_at = self._in_spool(), time.monotonic() + _RETRY_SECS
        self._warnings.once(
            "servers",
            f"A parameter server cannot keep snapshots ({reason}), so they go through the chief, if its "
            "spool has room. Make room on that server, or set spool_dir (RESILIENT_TF_SPOOL_DIR).",
        )

    def _large(self) -> list[Tracked]:
        return [each for each in self._find() if each.name not in self._left_out]

    def _choose(self) -> Chains | None:
        large, nbytes, capacity = self._large(), self._contents.nbytes, self._capacity()
        has_room, is_rest_small = 2 * nbytes <= capacity, 2 * (nbytes - bytes_of(large)) <= capacity
        if large and is_rest_small and (bytes_of(large) >= LEAST_MEASURED_BYTES or not has_room):
            route = self._routes.choose(has_room)
            if route not in (None, SPOOL):
                return self._chains(str(route), large)
        return self._in_spool()

    def _in_spool(self) -> Chains | None:
        sparse = [each for each in self._large() if not each.is_dense]
        needed = 2 * self._contents.nbytes + (_CHAIN_COPIES - 2) * bytes_of(sparse)
        is_worth_it = sparse and bytes_of(sparse) >= tracked.LEAST_TOTAL_BYTES and needed <= self._capacity()
        return self._chains(SPOOL, sparse) if is_worth_it else None

    def _chains(self, route: str, variables: list[Tracked]) -> Chains:
        key = route, frozenset(each.name for each in variables)
        if key not in self._made:
            self._made[key] = Chains(variables, self._routes.layers(route))
        return self._made[key]
