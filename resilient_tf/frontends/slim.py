"""`slim.learning.train`, on the recovering session. Slim itself is not a dependency."""

from __future__ import annotations

import importlib
import inspect
import sys
import types
from typing import Any

from .. import environment
from ..checkpoint.directory import RunDirectory
from ..options import Options, options_from
from ..runtime import compat
from ..storage.resolver import is_url
from .supervisor import Supervisor

_USE_DEFAULT = 0
_stock_trains: dict[str, Any] = {}


def _learning_module() -> Any:
    """The slim that the script uses, or else the first that is installed."""
    loaded = [name for name in compat.SLIM_MODULES if name in sys.modules]
    for name in (*loaded, *compat.SLIM_MODULES):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError:
            continue
    raise ModuleNotFoundError("resilient_tf.slim needs slim. Run: pip install tf-slim", name="tf_slim")


def _stock_train(learning: Any) -> Any:
    """Remembered, since `install()` puts ours in its place."""
    if learning.train is not train:
        _stock_trains[learning.__name__] = learning.train
    return _stock_trains[learning.__name__]


def train(
    train_op: Any,
    logdir: Any,
    train_step_fn: Any = None,
    train_step_kwargs: Any = _USE_DEFAULT,
    log_every_n_steps: int = 1,
    graph: Any = None,
    master: Any = "",
    is_chief: bool = True,
    global_step: Any = None,
    number_of_steps: int | None = None,
    init_op: Any = _USE_DEFAULT,
    init_feed_dict: Any = None,
    local_init_op: Any = _USE_DEFAULT,
    init_fn: Any = None,
    ready_op: Any = _USE_DEFAULT,
    summary_op: Any = _USE_DEFAULT,
    save_summaries_secs: Any = 600,
    summary_writer: Any = _USE_DEFAULT,
    startup_delay_steps: int = 0,
    saver: Any = None,
    save_interval_secs: Any = 600,
    sync_optimizer: Any = None,
    session_config: Any = None,
    session_wrapper: Any = None,
    trace_every_n_steps: int | None = None,
    ignore_live_threads: bool = False,
    *,
    resilience: Options | None = None,
) -> Any:
    """Runs slim's own training loop with our Supervisor, and returns the last loss.

    It takes slim's arguments, in slim's order. `train_step_fn=None` means slim's `train_step`.
    """
    arguments = dict(locals())
    stock = _stock_train(_learning_module())
    arguments = {name: arguments[name] for name in inspect.signature(stock).parameters}
    if train_step_fn is None:
        del arguments["train_step_fn"]
    if environment.disabled():
        return stock(**arguments)
    options = options_from(resilience)
    if graph is None:
        compat.require_graph_mode("slim.train")
    if logdir is not None and trace_every_n_steps is not None and is_url(logdir):
        # Slim writes trace files itself, and may not know the scheme.
        arguments["logdir"] = RunDirectory(logdir, options).local_path

    def supervise(**settings: Any) -> Supervisor:
        with settings["graph"].as_default():
            return Supervisor(**{**settings, "logdir": logdir}, resilience=options)

    supervise.USE_DEFAULT = Supervisor.USE_DEFAULT  # type: ignore[attr-defined]
    return compat.with_globals(stock, supervisor=types.SimpleNamespace(Supervisor=supervise))(**arguments)
