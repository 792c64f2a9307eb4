"""The state that the user's Saver leaves out. A snapshot holds it too."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from ..runtime import aliases
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import Model, Variable, is_shared
from .layout import Assignment, Entry


class Remainder:
    """Variables outside the Saver, local variables on a parameter server, and mutable tables."""

    def __init__(self, model: Model, covered: set[Any], is_hosted: Callable[[str], bool]) -> None:
        self._graph = tf.Graph()
        self._entries: dict[Variable, Entry] = {}
        self._initialised: dict[Variable, Any] = {}
        self._assignments: list[Assignment] = []
        with self._graph.as_default():
            for variable in model.variables.values():
                wanted = not variable.local or is_hosted(variable.task)
                if wanted and variable.op not in covered and variable.dtype != tf.variant:
                    with self._graph.device(model.device_of(variable.op)):
                        self._add_variable(variable)
        self._graph.finalize()
        self._tables = Tables(model, [table for table in model.tables if table not in covered], key_prefix="")

    def entries(self, connection: Connection) -> list[Entry]:
        """What there is to save. Variables that nobody has initialised yet are left out."""
        return [*(self._entries[variable] for variable in self._live(connection)), *self._tables.entries]

    def assignments(self, stored: Iterable[str]) -> list[Assignment]:
        keys = set(stored)
        parts = (*self._assignments, *self._tables.assignments)
        return [part for part in parts if all(entry.key in keys for entry in part.entries)]

    def _live(self, connection: Connection) -> list[Variable]:
        answers = (
            connection.run_side(self._graph, list(self._initialised.values())) if self._initialised else []
        )
        return [variable for variable, live in zip(self._initialised, answers) if live]

    def _add_variable(self, variable: Variable) -> None:
        handle, value = aliases.alias(variable), tf.placeholder(variable.dtype)
        if variable.is_resource:
            assign = tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        else:
            assign = tf.raw_ops.Assign(ref=handle, value=value, validate_shape=False).op
        self._entries[variable] = Entry(variable.name, aliases.value_of(variable, handle), variable)
        self._initialised[variable] = aliases.is_initialised(variable, handle)
        self._assignments.append(Assignment(assign, (Entry(variable.name, value, variable),), variable))


class Tables:
    """Ops of our own that save and restore mutable tables. One that dies with its session is out of reach."""

    def __init__(self, model: Model, tables: Iterable[Any], key_prefix: str) -> None:
        self.entries: list[Entry] = []
        self.assignments: list[Assignment] = []
        graph = tf.Graph()
        with graph.as_default():
            for table in filter(is_shared, tables):
                with graph.device(model.device_of(table)):
                    self._add(table, model.device_of(table), key_prefix + table.name)
        graph.finalize()

    def _add(self, table: Any, device: str, key: str) -> None:
        handle = aliases.alias_of_op(table, device)
        types = table.get_attr("key_dtype"), table.get_attr("value_dtype")
        names = f"{key}-keys", f"{key}-values"
        exported = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=types[0], Tvalues=types[1])
        self.entries += map(Entry, names, exported)
        keys, values = map(tf.placeholder, types)
        load = tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)
        self.assignments.append(Assignment(load, tuple(map(Entry, names, (keys, values)))))
