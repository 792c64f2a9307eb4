"""The private TensorFlow names that `debug` uses. Kept apart from `compat`, since tfdbg is slow to import."""

from __future__ import annotations

from typing import Any

from .compat import tf

# isort: split
from tensorflow.python.debug.wrappers import dumping_wrapper, framework, hooks, local_cli_wrapper

StockDumpingSession: Any = dumping_wrapper.DumpingDebugWrapperSession
StockCLISession: Any = local_cli_wrapper.LocalCLIDebugWrapperSession
StockDumpingHook: Any = hooks.DumpingDebugHook
StockCLIHook: Any = hooks.LocalCLIDebugHook


class WatchListener:
    """A mix-in for a tfdbg wrapper that sees each run's options once the wrapper has added its watches."""

    def _decorate_run_options_for_debug(self, run_options: Any, *args: Any, **kwargs: Any) -> None:
        super()._decorate_run_options_for_debug(run_options, *args, **kwargs)  # type: ignore[misc]
        self._on_watches(run_options)

    def _on_watches(self, run_options: Any) -> None:
        raise NotImplementedError


def forward_op(op: Any) -> Any:
    """The op whose gradient `op` helps to compute, or None."""
    return getattr(op, "_original_op", None)


def without_wrappers(session: Any) -> Any:
    while isinstance(session, framework.BaseDebugWrapperSession):
        session = session.session
    return session


def is_monitored(session: Any) -> bool:
    return isinstance(session, (tf.train.MonitoredSession, tf.train.SingularMonitoredSession))


def target_of(session: Any) -> str:
    """The master of a session, a monitored session or a wrapper around either."""
    session = without_wrappers(session)
    if is_monitored(session):
        session = without_wrappers(session._tf_sess())
    return str(tf.compat.as_str(getattr(session, "sess_str", "") or ""))
