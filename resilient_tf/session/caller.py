"""What kind of call this is. The session works it out once, and hands it down as an argument."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import enum
from typing import Iterator

from ..runtime.connection import Connection
from .guard import Guard


class Kind(enum.Enum):
    SCRIPT = enum.auto()
    BACKGROUND = enum.auto()
    """A queue runner's, or a save's that nobody waits for."""
    SET_UP = enum.auto()
    LOAD = enum.auto()
    """From `init_fn`, or from a Saver that is restoring for the session."""


@dataclasses.dataclass(frozen=True)
class Caller:
    kind: Kind
    connection: Connection | None = None
    """Set for a call that is part of opening this connection. It neither waits nor is tried again."""
    guard: Guard | None = None
    verified: str | None = None
    """The prefix that is being restored, and needs no second check."""
    hooked_on: Connection | None = None
    """For a monitored session's own run: the connection on which its hooks' `before_run` began."""


class HooksMissedRecovery(BaseException):
    """There is a new session, so `before_run` is due again, as on stock. No `also_retry` may catch it."""


SCRIPT, BACKGROUND = Caller(Kind.SCRIPT), Caller(Kind.BACKGROUND)


class Callbacks:
    """Carries the argument through the user's code, which calls the session back and cannot pass it on."""

    def __init__(self) -> None:
        self._caller: contextvars.ContextVar[Caller | None] = contextvars.ContextVar("caller", default=None)
        self.caller = self._caller.get

    @contextlib.contextmanager
    def made_as(self, caller: Caller) -> Iterator[None]:
        token = self._caller.set(caller)
        try:
            yield
        finally:
            self._caller.reset(token)
