"""What a session's Savers hold and leave out. Each answer is worked out once."""

from __future__ import annotations

import json
import threading
import zlib
from typing import Any, Callable, TypeVar

from ..runtime.model import Model
from .capture import Transfers
from .layout import Assignment, SaveLayout, assignments
from .omissions import Omissions
from .packs import Packs
from .remainder import Remainder, Tables
from .slices import Slicer
from .tables import TableTransfer

T = TypeVar("T")
_OMITTED = "resilient_tf/omitted/"


class Contents:
    def __init__(self, model: Model, saver: Any, in_process: bool, is_hosted: Callable[[str], bool]) -> None:
        self.saver = saver
        """The one whose checkpoints are the run's."""
        self.transfers = Transfers(Slicer(model), TableTransfer(model), Packs(model))
        self.table_bytes: dict[str, int] = {}
        """By checkpoint key, as the last capture found them."""
        self._variable_bytes = sum(variable.nbytes for variable in model.state)
        self._model, self._in_process, self._is_hosted = model, in_process, is_hosted
        self._known: dict[Any, Any] = {}
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        return self._variable_bytes + sum(self.table_bytes.copy().values())

    def signature(self, with_keys: bool) -> str:
        """Of the variables and, for a script that may have another Saver next time, of what that holds."""
        keys = sorted({entry.key for entry in self.layout(self.saver).entries}) if with_keys else None
        return self._model.signature() + (
            f"-{zlib.crc32(json.dumps(keys).encode()):08x}" if with_keys else ""
        )

    def layout(self, saver: Any) -> SaveLayout:
        return self._once(("layout", saver), lambda: SaveLayout(self._model, saver, self._in_process))

    def parts(self, saver: Any) -> list[Assignment]:
        """What its restore does, or nothing if we cannot do that in its place."""
        if saver is None or self.layout(saver).unknown is not None:
            return []
        op = self._model.graph.as_graph_element(saver.saver_def.restore_op_name)
        return self._once(("parts", saver), lambda: assignments(self._model, [op]))

    def is_like_ours(self, saver: Any) -> bool:
        """Scripts often save with a second Saver of the same variables. That is a snapshot too."""
        ours, theirs = self.layout(self.saver), self.layout(saver)
        return saver is self.saver or (bool(ours.contents) and ours.contents == theirs.contents)

    @property
    def omissions(self) -> Omissions:
        layout = self.layout(self.saver)
        return self._once("omissions", lambda: Omissions(self._model, self.saver, layout, self._in_process))

    @property
    def extra_tables(self) -> Tables:
        return self._once("tables", lambda: Tables(self._model, self.omissions.shadowed_tables, _OMITTED))

    @property
    def remainder(self) -> Remainder:
        covered = self.layout(self.saver).covered
        # The script may add variables and tables to its graph.
        key = "remainder", len(self._model.variables), len(self._model.tables)
        return self._once(key, lambda: Remainder(self._model, covered, self._is_hosted))

    def _once(self, key: Any, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._known:
                self._known[key] = make()
            value: T = self._known[key]
            return value
