"""The `RESILIENT_TF_*` variables."""

from __future__ import annotations

import difflib
import os
from typing import Callable, TypeVar

from .log import logger

T = TypeVar("T")

PREFIX = "RESILIENT_TF_"
NAMES = (
    "COUPLED",
    "DISABLE",
    "GIVE_UP_AFTER_SECS",
    "KEEP_INPUT_POSITION",
    "MAX_SKIP_SECS",
    "MAX_UNSAVED_SECS",
    "PREEMPTION_GRACE_SECS",
    "PROMETHEUS_PORT",
    "PS_EXIT",
    "ROOT",
    "RUN",
    "SNAPSHOT_BUDGET",
    "SPOOL_DIR",
    "SPOOL_MAX_BYTES",
)

_reported: set[str] = set()


def boolean(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError(text)


_EXPECTED: dict[object, str] = {boolean: "1 or 0", int: "a whole number", float: "a number"}


def read(name: str, parse: Callable[[str], T], default: T) -> T:
    """The value of `RESILIENT_TF_<name>`. An empty variable counts as unset."""
    text = os.environ.get(PREFIX + name, "").strip()
    if not text:
        return default
    try:
        return parse(text)
    except ValueError:
        raise ValueError(f"{PREFIX}{name} is {text!r}. Set it to {_EXPECTED[parse]}, or unset it.") from None


def disabled() -> bool:
    return read("DISABLE", boolean, False)


def warn_of_misspellings() -> None:
    for variable in sorted(set(os.environ) - _reported):
        name = variable[len(PREFIX) :]
        if variable.upper().startswith(PREFIX) and not (variable.startswith(PREFIX) and name in NAMES):
            _reported.add(variable)
            (likely,) = difflib.get_close_matches(name.upper(), NAMES, n=1, cutoff=0)
            logger.warning(
                "%s is not a setting and has no effect. Did you mean %s%s?", variable, PREFIX, likely
            )
