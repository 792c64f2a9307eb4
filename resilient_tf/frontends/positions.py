"""For loops that feed from Python."""

from __future__ import annotations

from typing import Any

from ..runtime import compat
from ..session.protected import ProtectedSession


def input_position(session: Any) -> int | None:
    """How many of this task's training steps the weights hold. It costs no round trip.

    Steps are counted from the first call on, so call it before each one, and feed the batch of that number.
    It goes back with the weights, and a restarted task finds it as it was.

    Returns:
        `None` if positions are off, or the session is stock's.
    """
    session = compat.unwrap(session)
    return session.input_position() if isinstance(session, ProtectedSession) else None
