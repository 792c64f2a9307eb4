"""`SessionManager`, used directly, on the recovering session."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

from ..options import Options
from ..runtime import compat
from ..runtime.compat import tf
from ..runtime.model import Model
from ..runtime.process import process
from ..session.plan import Plan, open_directory, why_unsupported
from ..session.session import ResilientSession
from . import saver_calls
from .queue_runners import Runners
from .stock import is_left_to_stock, stock_sessions


def is_worth_protecting(graph: Any, master: Any, config: Any, is_chief: bool, directory: Any) -> bool:
    """Sessions that evaluate, predict or export use the same classes as those that train."""
    if is_left_to_stock() or not (master or directory):
        return False
    model = Model(graph)
    trains = model.trains or bool(master and model.is_assigned_weights)
    reason = why_unsupported(config)
    if reason is not None and trains:
        process.say_unprotected(reason)
    return reason is None and bool(trains or (master and (directory or not is_chief)))


def starting_from(saver: Any, path: Any) -> dict[str, Any]:
    """For a `Plan`: one fixed checkpoint takes the place of the initialisers."""

    def restore(session: Any) -> None:
        session.run(session.graph.get_collection(compat.SAVED_MODEL_INITIALIZERS))
        saver.restore(session, path)

    return {"init_op": None, "init_feed_dict": None, "init_fn": restore}


def protect() -> None:
    manager = tf.train.SessionManager
    manager.prepare_session = _protected(manager.prepare_session, is_chief=True)
    manager.wait_for_session = _protected(manager.wait_for_session, is_chief=False)


def _protected(stock: Any, is_chief: bool) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(manager: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(manager, *args, **kwargs)
        call.apply_defaults()
        session = _open(manager, is_chief, **dict(list(call.arguments.items())[1:]))
        if session is not None:
            return session
        with stock_sessions():
            return stock(manager, *args, **kwargs)

    return method


def _open(
    manager: Any,
    is_chief: bool,
    master: Any,
    config: Any,
    max_wait_secs: float | None,
    saver: Any = None,
    checkpoint_dir: Any = None,
    checkpoint_filename_with_path: Any = None,
    **start: Any,
) -> ResilientSession | None:
    graph, saver = compat.graph_of(manager), saver if compat.saver_has_ops(saver) else None
    is_ambiguous = checkpoint_dir and checkpoint_filename_with_path
    if is_ambiguous or not is_worth_protecting(graph, master, config, is_chief, saver and checkpoint_dir):
        return None
    if saver and checkpoint_filename_with_path:
        start.update(starting_from(saver, checkpoint_filename_with_path), wait_for_checkpoint=False)
    saver_calls.divert()
    options, runners = Options(), Runners()
    session = ResilientSession(
        Plan(
            graph,
            tf.compat.as_str(master or ""),
            config,
            is_chief,
            options,
            float("inf") if max_wait_secs is None else max_wait_secs,
            saver=saver,
            directory=open_directory(saver and checkpoint_dir, options, is_chief),
            is_stopping=runners.is_stopping,
            recorded_error=runners.recorded_error,
            **start,
            **compat.manager_settings(manager),
        )
    )
    runners.follow(session)
    with session.first_set_up(lambda: runners.restart(session)):
        pass
    return session
