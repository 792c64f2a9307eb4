"""What a look-up answers when `RESILIENT_TF_RUN` names another run than the directory holds.

The session will set that run aside if it opens there, so the script must not plan on resuming it. But until a
session opens, nothing tells the run's own directory from one that holds weights to start from.
"""

from __future__ import annotations

from ..errors import ResilientError
from ..log import logger
from ..runtime.process import process
from .stored.state import Stamp, is_renamed

_open: dict[object, str] = {}
_withheld: dict[str, str] = {}

_FIX = "To read its weights instead, give the checkpoint's own path, or unset RESILIENT_TF_RUN."


def withholds(shown_url: str, stamp: Stamp | None, run_name: str | None) -> bool:
    """Whether the directory is to read as empty."""
    if not is_renamed(stamp, run_name) or (_open and shown_url not in _open.values()):
        return False
    assert run_name is not None
    if _withheld.get(shown_url) != run_name:
        _withheld[shown_url] = run_name
        logger.warning("%s holds another run than %r, so it reads as empty. %s", shown_url, run_name, _FIX)
    return True


def session_opens(session: object, shown_url: str, run_name: str | None) -> None:
    """For a chief that is going to train. A look-up that was answered wrongly may have cost a warm start."""
    wrongly = [url for url, name in _withheld.items() if name == run_name and url != shown_url]
    _withheld.clear()
    if wrongly:
        message = (
            f"{', '.join(wrongly)} read as empty because of the run's name {run_name!r}, but the run is in "
            f"{shown_url or 'no directory'}. {_FIX}"
        )
        if process.is_under_run:
            raise ResilientError(message)
        logger.error("%s", message)
    _open[session] = shown_url


def session_ends(session: object) -> None:
    _open.pop(session, None)
