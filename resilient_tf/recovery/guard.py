"""Runs set-up again without writing what training has built."""

from __future__ import annotations

from typing import Any

from ..calls import ThreadFlag
from ..log import logger
from ..runtime import graphs
from ..runtime.compat import tf
from ..runtime.link import Link
from ..runtime.model import ASSIGNMENTS, Variable, is_shared
from .plan import Job


class Guard:
    """Protects live variables, the live local variables on the servers, and shared tables."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._reported: set[Any] = set()
        self.applies = ThreadFlag()
        """Raised where what the script runs on the session is set-up."""

    def run(self, link: Link, fetches: Any, feed_dict: Any = None, *rest: Any) -> Any:
        """Like `link.run`. A skipped assignment gives the variable's value."""
        graph = self._job.model.graph
        ops = graphs.flat_ops(graph, fetches)
        forbidden = self._forbidden(link, ops)
        if not forbidden:
            return link.run(fetches, feed_dict, *rest)
        self._report(forbidden)
        tainted = graphs.downstream(forbidden)
        parts = [op for op in graphs.ungroup(ops) if op not in forbidden]

        # A barrier that follows the reset of a local variable has to run, so the reset is made to do nothing.
        resets = {
            op: each for op, each in forbidden.items() if each and each.local and op.type in ASSIGNMENTS
        }
        impossible = graphs.downstream(set(forbidden) - set(resets))
        parts = [op for op in parts if op not in impossible]
        needed = set(graphs.upstream(tainted.intersection(parts), stop_at=lambda op: op not in tainted))
        kept = {op.inputs[1]: variable for op, variable in resets.items() if op in needed}
        asked = [graph.as_graph_element(each) for each in tf.nest.flatten(fetches)]
        tensors = [each for each in asked if not isinstance(each, tf.Operation)]
        model = self._job.model
        assigned = {
            each.name: forbidden.get(each.op) or model.variable_behind(each)
            for each in tensors
            if each.op in forbidden or each.op in impossible
        }
        values = self._job.inspector.values(link, filter(None, [*kept.values(), *assigned.values()]))

        feeds = {**(feed_dict or {}), **{tensor: values[variable] for tensor, variable in kept.items()}}
        safe = {each.name: each for each in tensors if each.name not in assigned}
        results, _ = link.run([safe, parts], feeds, *rest)
        results.update({name: values[variable] for name, variable in assigned.items() if variable})
        return tf.nest.pack_sequence_as(fetches, [results.get(each.name) for each in asked])

    def _forbidden(self, link: Link, ops: list[Any]) -> dict[Any, Variable | None]:
        """The writers among what `ops` need that would touch protected state, each with its variable."""
        model = self._job.model
        needed = graphs.upstream(model.writing.intersection(ops), stop_at=lambda op: op not in model.writing)
        targets = {op: model.writers[op] for op in needed if op in model.writers}
        variables = {op: model.variables.get(target) for op, target in targets.items()}
        shared = [
            each for each in variables.values() if each and (not each.local or self._job.is_hosted(each.task))
        ]
        live = self._job.inspector.live(link, shared)
        return {
            op: variable
            for op, variable in variables.items()
            if (variable in live if variable else is_shared(targets[op]))
        }

    def _report(self, forbidden: dict[Any, Variable | None]) -> None:
        new = [op for op, each in forbidden.items() if not (each and each.local) and op not in self._reported]
        self._reported.update(new)
        if new:
            more = f" and {len(new) - 1} more" if len(new) > 1 else ""
            logger.warning(
                "Skipping %s%s: set-up must not overwrite what has been trained.", new[0].name, more
            )
