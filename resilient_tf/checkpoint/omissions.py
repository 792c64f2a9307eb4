"""The state that a Saver's ops leave out, although nothing in the script says so."""

from __future__ import annotations

import collections
from typing import Any

from ..runtime import compat, graphs
from ..runtime.compat import tf
from ..runtime.model import Model
from .layout import SaveLayout, assignments


class Omissions:
    """A variable that is left out fails the restore. A table comes back empty, in silence."""

    def __init__(self, model: Model, saver: Any, layout: SaveLayout, in_process: bool) -> None:
        self._saver, self._layout, self._in_process = saver, layout, in_process
        is_known = saver is not None and layout.unknown is None
        self._tables = [each for each in model.tables if is_known and each not in layout.covered]
        self._resources = _unrestored(model, saver) if is_known else []
        self._shadowed = _shadowed(model, self._tables, layout.covered)
        self.shadowed_tables = [] if in_process else list(self._shadowed)
        """The tables that the Saver was meant to hold. Our checkpoints have them under keys of their own."""

    @property
    def why_captures_fall_short(self) -> str | None:
        """Why only the Saver itself can save all that it restores."""
        if self._layout.unknown is None and self._resources and compat.overrides(self._saver, "restore"):
            return f"its own code restores {self._resources[0].name}"
        return self._layout.unknown

    def warnings(self) -> list[str]:
        found = []
        for table, key in self._shadowed.items():
            result = "It is empty after a restart" if self._in_process else "Only resilient_tf restores it"
            found.append(
                f"Several tables have the checkpoint key {key!r}, so TensorFlow's Saver leaves out "
                f"{table.name}. {result}. Give each table a name of its own."
            )
        resources = [] if self.why_captures_fall_short else self._resources
        others = [each.name for each in (*self._tables, *resources) if each not in self._shadowed]
        if others:
            found.append(
                f"The checkpoints leave out {', '.join(others[:5])}, so what training puts there is gone "
                "after a restart. If that matters, create it with checkpoint=True, and let the Saver hold it."
            )
        return found


def _shadowed(model: Model, tables: list[Any], covered: set[Any]) -> dict[Any, str]:
    """A Saver takes one saveable for each name, and drops the others."""
    by_name = collections.defaultdict(set)
    for saveable in model.graph.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS) if tables else ():
        handle = getattr(getattr(saveable, "op", None), "resource_handle", None)
        if isinstance(handle, tf.Tensor):
            by_name[saveable.name].add(graphs.source_of(handle))
    return {table: name for name, ops in by_name.items() if ops & covered for table in tables if table in ops}


def _unrestored(model: Model, saver: Any) -> list[Any]:
    resources = model.custom_resources
    if not resources:
        return []
    parts = assignments(model, [model.graph.as_graph_element(saver.saver_def.restore_op_name)])
    restored = {graphs.source_of(tensor) for part in parts if part.entries for tensor in part.op.inputs}
    return [each for each in resources if each not in restored]
