"""Reads a ready op, which gives the names of what is missing or fails on the first."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..runtime import compat, graphs
from ..runtime.aliases import Inspector
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import Model, Variable

_FLAGS = "IsVariableInitialized", "VarIsInitializedOp"
# From here on, TensorFlow takes longer to prepare stock's ready op than we take to ask in its place.
_MANY = 100


class Readiness:
    def __init__(self, model: Model, inspector: Inspector) -> None:
        self._model, self._inspector = model, inspector
        self._asked_by = functools.lru_cache(maxsize=None)(self._find_asked)

    def missing(self, connection: Connection, ready_op: Any) -> list[str]:
        if ready_op is None or self._is_surely_ready(connection, ready_op):
            return []
        try:
            names = connection.run(ready_op)
        except tf.errors.FailedPreconditionError as error:
            if "uninitialized" not in error.message:
                raise
            return [error.message.splitlines()[0]]
        if names is None or np.asarray(names).dtype.kind not in "OS":
            return []
        return [name.decode() for name in np.ravel(names)]

    def _is_surely_ready(self, connection: Connection, ready_op: Any) -> bool:
        if connection.in_process or len(self._model.variables) < _MANY or not isinstance(ready_op, tf.Tensor):
            return False
        asked = self._asked_by(ready_op.op)
        return len(asked) >= _MANY and self._inspector.live(connection, asked) == asked

    def _find_asked(self, op: Any) -> set[Variable]:
        """The variables, if the op depends on nothing but whether they hold a value."""
        model, ops = self._model, graphs.upstream([op], stop_at=lambda each: each.type in _FLAGS)
        kinds = {each.type for each in ops}.difference(_FLAGS)
        asked = [model.variable_behind(each.inputs[0]) for each in ops if each.type in _FLAGS]
        if None in asked or any(compat.definition_of(model.graph, kind).is_stateful for kind in kinds):
            return set()
        return set(filter(None, asked))
