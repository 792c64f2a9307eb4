"""Runs set-up without writing what is still there."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from ..log import Warnings
from ..runtime import compat, graphs
from ..runtime.aliases import Inspector
from ..runtime.connection import Connection
from ..runtime.model import ASSIGNMENTS, Model, is_shared


class Guard:
    """For one pass of set-up. What it has once found empty may be written for the rest of the pass."""

    def __init__(
        self,
        model: Model,
        inspector: Inspector,
        keeps: Callable[[Any, Any], bool],
        warnings: Warnings,
        empty: set[Any] | None = None,
    ) -> None:
        """`keeps(writer, holder)` says whether a variable or table that has a value is kept from that op."""
        self._model, self._inspector, self._keeps, self._warnings = model, inspector, keeps, warnings
        self._empty = set() if empty is None else empty

    def narrowed(self, keeps: Callable[[Any], bool]) -> Guard:
        def both(writer: Any, holder: Any) -> bool:
            return keeps(holder) and self._keeps(writer, holder)

        return Guard(self._model, self._inspector, both, self._warnings, self._empty)

    def forbidden(self, connection: Connection, writers: Iterable[Any]) -> dict[Any, Any]:
        """Those that must not run, each with what it would overwrite."""
        model = self._model
        pairs = [(op, each) for op in writers for each in model.writers.get(op, ()) if self._keeps(op, each)]
        variables = {model.variables[each] for _, each in pairs if each in model.variables}
        self._empty |= {each.op for each in variables - self._inspector.live(connection, variables)}
        return {
            op: each
            for op, each in pairs
            if each not in self._empty
            and (each in model.variables or (each in model.tables and is_shared(each)))
        }

    def run(
        self,
        connection: Connection,
        fetches: compat.Fetches,
        forbidden: dict[Any, Any],
        feed_dict: Any,
        *rest: Any,
    ) -> Any:
        """Like `connection.run`, less the forbidden ops. A skipped assignment gives the variable's value."""
        model = self._model
        self._report(forbidden)
        variables = {op: model.variables.get(holder) for op, holder in forbidden.items()}
        tainted = graphs.downstream(forbidden)
        asked = [*fetches.targets, *(tensor.op for tensor in fetches.tensors)]

        # A barrier that follows the reset of a local variable has to run, so the reset is made to do nothing.
        resets = {
            op: each for op, each in variables.items() if each and each.local and op.type in ASSIGNMENTS
        }
        impossible = graphs.downstream(set(forbidden) - set(resets))
        parts = [op for op in graphs.ungroup(asked) if op not in forbidden and op not in impossible]
        needed = set(graphs.upstream(tainted.intersection(parts), stop_at=lambda op: op not in tainted))
        kept = {op.inputs[1]: variable for op, variable in resets.items() if op in needed}
        assigned = {
            each.name: variables.get(each.op) or model.variable_behind(each)
            for each in fetches.tensors
            if each.op in forbidden or each.op in impossible
        }
        values = self._inspector.values(connection, filter(None, [*kept.values(), *assigned.values()]))

        feeds = {**(feed_dict or {}), **{tensor: values[variable] for tensor, variable in kept.items()}}
        safe = {each.name: each for each in fetches.tensors if each.name not in assigned}
        results, _ = connection.run([safe, parts], feeds, *rest)
        results.update({name: values[variable] for name, variable in assigned.items() if variable})
        return fetches.pack(connection.session, [results.get(each.name) for each in fetches.tensors])

    def _report(self, forbidden: dict[Any, Any]) -> None:
        names = [op.name for op, holder in forbidden.items() if holder not in self._model.locals]
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            self._warnings.once(
                names[0], f"Skipping {names[0]}{more}: set-up must not overwrite what has been trained."
            )
