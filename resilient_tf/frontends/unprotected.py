"""Under `resilient-tf run`, says so when training begins in a way that we do not protect."""

from __future__ import annotations

import functools
import re
import weakref
from typing import Any

from ..options import Options
from ..runtime import compat, graphs
from ..runtime.compat import tf
from ..runtime.process import process
from ..session.classify import Meaning, classify
from .plain import why_stock

_UPDATE = re.compile(r"(Resource)?((Sparse)?Apply|ScatterSub|AssignSub)")
_EAGER = "it runs eagerly, and only graph-mode sessions are covered"
_STRATEGY = (
    "it uses ParameterServerStrategy. If a lost server ends the script, it exits with status 138, so that "
    "the scheduler restarts it and BackupAndRestore or its own checkpoint resumes the run"
)
# What a server says that has come back without the coordinator's state.
_RESTARTED = re.compile(r"find a context_id|relevant tensor remote_handle|Resource \S+ does not exist")
_strategies: list[bool] = []


def watch() -> None:
    compat.after_stock_session_opens(_watch_session)
    _before_init(tf.GradientTape, _note_tape)
    if compat.parameter_server_strategy() is not None:
        _before_init(compat.parameter_server_strategy(), _note_strategy)


def has_lost_its_cluster(error: BaseException | None) -> bool:
    """Whether this has ended a `ParameterServerStrategy`'s coordinator, and a restart would mend it."""
    seen = []
    while _strategies and error is not None and error not in seen:
        if classify(error, Options().retry) in (Meaning.TRANSPORT, Meaning.PROBABLY_TRANSPORT) or (
            isinstance(error, tf.errors.OpError) and _RESTARTED.search(error.message)
        ):
            return True
        seen.append(error)
        error = getattr(error, "original_exception", None) or error.__cause__
    return False


def _before_init(kind: Any, note: Any) -> None:
    stock = kind.__init__

    @functools.wraps(stock)
    def initialise(*args: Any, **kwargs: Any) -> None:
        note()
        stock(*args, **kwargs)

    kind.__init__ = initialise


def _note_tape() -> None:
    if not process.has_said_anything and compat.is_eager_outside_functions():
        process.say_unprotected(_EAGER)


def _note_strategy() -> None:
    _strategies.append(True)
    process.say_unprotected(_STRATEGY)


def _watch_session(session: Any, target: Any, config: Any) -> None:
    """Until something has been said, it looks at each new set of fetches."""
    reason = why_stock(target, config, Options()) or f"{type(session).__name__} opens it in a way of its own"
    ours, seen = weakref.proxy(session), set()
    run, make = type(session).run, type(session)._make_callable_from_options

    def look(fetches: Any) -> None:
        key = None if process.has_said_anything else compat.key_of(fetches)
        if key is not None and key not in seen:
            seen.add(key)
            parsed = compat.Fetches(ours.graph, fetches)
            ops = graphs.upstream([*parsed.targets, *(each.op for each in parsed.tensors)])
            if any(_UPDATE.match(op.type) for op in ops):
                process.say_unprotected(reason)

    def watched_run(fetches: Any, *args: Any, **kwargs: Any) -> Any:
        values = run(held(), fetches, *args, **kwargs)
        look(fetches)
        return values

    def watched_make(options: Any) -> Any:
        made = make(held(), options)
        look([*options.fetch, *options.target])
        return made

    held = weakref.ref(session)
    session.run, session._make_callable_from_options = watched_run, watched_make
