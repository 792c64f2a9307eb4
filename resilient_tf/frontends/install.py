"""Puts our wrappers in the place of TensorFlow's, for this process."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import os
import sys
import types
from typing import Any, Mapping

from .. import environment, log
from ..runtime.process import process

# Read by TensorFlow 2 when a server starts: find a task again soon after it returns, also at a new address.
_GRPC_OPTIONS = (
    "grpc.initial_reconnect_backoff_ms=100,grpc.max_reconnect_backoff_ms=300,"
    "grpc.dns_min_time_between_resolutions_ms=500"
)

_ESTIMATOR = "tensorflow_estimator.python.estimator.training"
_PACKAGE = __name__.partition(".")[0]

servers: list[Any] = []
"""Those made since `install()`. A session learns its task from one, even if the script dropped it."""


def install() -> None:
    """Protects TensorFlow's graph-mode sessions and the loops around them, however they are imported.

    It also replaces `latest_checkpoint`, `checkpoints_iterator` and the tfdbg wrappers, and lets TensorFlow's
    other readers see a root. Modules that are not imported yet are patched when they are. With
    `RESILIENT_TF_DISABLE=1` it does nothing.
    """
    if environment.disabled() or any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    log.show_by_default()
    environment.warn_of_misspellings()
    os.environ.setdefault("TF_GRPC_DEFAULT_OPTIONS", _GRPC_OPTIONS)
    sys.meta_path.insert(0, _Finder())
    for name in sorted(filter(_is_patched, list(sys.modules)), key=len):
        _patch(name)


def _is_patched(name: str) -> bool:
    return name in ("tensorflow", "tensorflow.python.debug", _ESTIMATOR) or name.endswith("slim.learning")


class _Finder(importlib.abc.MetaPathFinder):
    """Waits for the script's own import, before which it may set variables that TensorFlow reads."""

    def __init__(self) -> None:
        self._finding: set[str] = set()
        self._loading = 0
        self._pending: list[str] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in self._finding or not (_is_patched(name) or name.startswith(f"{_PACKAGE}.")):
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader.exec_module = functools.partial(self._execute, name, spec.loader.exec_module)
        return spec

    def _execute(self, name: str, execute: Any, module: Any) -> None:
        self._loading += 1
        try:
            execute(module)
        finally:
            self._loading -= 1
        if _is_patched(name):
            self._pending.append(name)
        # Patching imports our modules and TensorFlow's, so none of them may be half loaded.
        while self._pending and not self._loading:
            _patch(self._pending.pop())


def _patch(name: str) -> None:
    from . import slim

    if name == "tensorflow":
        _patch_tensorflow()
    elif name == "tensorflow.python.debug":
        from .. import debug

        _replace({stock.__name__: (stock, ours) for stock, ours in debug._replacements().items()})
    elif name == _ESTIMATOR:
        from .evaluator import end_with_the_run

        end_with_the_run(sys.modules[name])
    else:
        _replace({"train": (slim._stock_train(sys.modules[name]), slim.train)})


def _patch_tensorflow() -> None:
    from ..checkpoint.lookup import checkpoints_iterator, latest_checkpoint
    from ..cluster.keepalive import keep_alive
    from ..cluster.moves import watch_for_moves
    from ..cluster.placement import WORKER_JOBS
    from ..cluster.ps_exit import join_until_finished
    from ..runtime.compat import tf
    from . import readers
    from .monitored import ResilientMonitoredSession
    from .supervisor import Supervisor

    ours = {
        "MonitoredTrainingSession": ResilientMonitoredSession,
        "Supervisor": Supervisor,
        "latest_checkpoint": latest_checkpoint,
        "checkpoints_iterator": checkpoints_iterator,
    }
    _replace({name: (getattr(tf.train, name), replacement) for name, replacement in ours.items()})
    _replace(readers.replacements())
    _protect_classes()
    create, join = tf.train.Server.__init__, tf.train.Server.join

    @functools.wraps(create)
    def create_and_remember(server: Any, *args: Any, **kwargs: Any) -> None:
        create(server, *args, **kwargs)
        servers.append(server)
        watch_for_moves(each for job in server.server_def.cluster.job for each in job.tasks.values())
        # Some wait on a queue and never join. A task that trains has its session's heartbeat instead.
        if server.server_def.job_name not in WORKER_JOBS:
            keep_alive(server)

    @functools.wraps(join)
    def join_while_wanted(server: Any) -> None:
        if process.is_under_run:
            task = f"/job:{server.server_def.job_name}/task:{server.server_def.task_index}"
            process.say(f"{task} only serves. What it holds is protected if the chief's session is.")
        keep_alive(server)
        (join_until_finished if environment.read("PS_EXIT", environment.boolean, False) else join)(server)

    tf.train.Server.__init__, tf.train.Server.join = create_and_remember, join_while_wanted


def _protect_classes() -> None:
    """They stay in their places, and make instances of ours. So `isinstance` and `super` still work."""
    from ..options import Options
    from ..runtime.compat import tf
    from . import managers, monitored, plain, unprotected

    def new_session(
        cls: Any, target: Any = "", graph: Any = None, config: Any = None, *_: Any, **__: Any
    ) -> Any:
        is_ours = cls is tf.Session and plain.why_stock(target, config, Options()) is None
        return object.__new__(plain.Session if is_ours else cls)

    def new_monitored_session(cls: Any, *_: Any, **__: Any) -> Any:
        return object.__new__(monitored.protected_class(cls))

    for kind, new in ((tf.Session, new_session), (tf.train.MonitoredSession, new_monitored_session)):
        kind.__new__ = staticmethod(functools.wraps(kind.__init__)(new))
    managers.protect()
    if process.is_under_run:
        unprotected.watch()


def _replace(replacements: Mapping[str, tuple[Any, Any]]) -> None:
    """Rebinds each name in every module that holds the stock object under it, the script's included."""
    for module_name, module in list(sys.modules.items()):
        # Not isinstance(), which believes the stand-ins of cffi and others that they are modules.
        if module_name.partition(".")[0] == _PACKAGE or not issubclass(type(module), types.ModuleType):
            continue
        # Not getattr(), which would make lazy modules load.
        namespace = object.__getattribute__(module, "__dict__")
        for name, (stock, ours) in replacements.items():
            if namespace.get(name) is stock:
                setattr(module, name, ours)
