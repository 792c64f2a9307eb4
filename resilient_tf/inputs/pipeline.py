"""What a cursor asks of the iterator or the queue that it moves."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple

from ..runtime.connection import Connection
from .recipe import Recipe


class Start(NamedTuple):
    """How a pass over the input begins."""

    initialiser: Any = None
    """`None` for a pipeline that starts by itself."""
    feeds: Any = None
    by_script: bool = False
    """Whether the script's own code ran it, and not a hook or `local_init_op`."""
    seed: int = 0
    """What its shuffles were fed, if anything."""


class Pipeline(abc.ABC):
    rewinds: bool
    """Whether it can go back within one session."""
    is_saved_by_script = False

    def __init__(self, op: Any, first: Start | None) -> None:
        self.op, self.name, self.first = op, str(op.name), first

    @abc.abstractmethod
    def why_not_kept(self, start: Start) -> str | None: ...

    @abc.abstractmethod
    def recipe(self, start: Start) -> Recipe: ...

    @abc.abstractmethod
    def take(self, connection: Connection, fetches: bool = False) -> list[Any]:
        """One batch. With `fetches`, it returns the parts that Python can hold."""

    @abc.abstractmethod
    def seed_for(self, start: Start, is_untouched: bool, connection: Connection) -> int:
        """That of a new pass, or 0. A pipeline that nothing has taken from may still be given one."""

    def restart(self, connection: Connection, start: Start, seed: int) -> None:
        raise NotImplementedError

    def read_state(self, connection: Connection) -> bytes:
        raise NotImplementedError

    def write_state(self, connection: Connection, state: bytes) -> None:
        raise NotImplementedError
