"""`tf.Session`, on the recovering session."""

from __future__ import annotations

from typing import Any

from .. import environment, log
from ..cluster.identity import Topology, discover
from ..options import Options, options_from
from ..runtime import compat, graphs
from ..runtime.compat import tf
from ..session.plan import Plan, why_unsupported
from ..session.scripted import ScriptedSession
from . import saver_calls
from .queue_runners import Runners
from .stock import is_left_to_stock


class Session(ScriptedSession):
    """Takes the arguments of `tf.Session`, and `resilience=Options(...)`.

    The script initialises, restores and saves by itself, and may add to its graph. The chief is the task
    named `chief` or `master`, or else the first worker. A session in one process is a stock one.
    """

    def __new__(
        cls, target: Any = "", graph: Any = None, config: Any = None, *, resilience: Options | None = None
    ) -> Any:
        if why_stock(target, config, options_from(resilience)) is None:
            return object.__new__(cls)
        return compat.stock_session(target, graph, config)

    def __init__(
        self, target: Any = "", graph: Any = None, config: Any = None, *, resilience: Options | None = None
    ) -> None:
        if graph is not None and not isinstance(graph, tf.Graph):
            raise TypeError(f"graph is a {type(graph).__name__}. Give a tf.Graph.")
        log.show_by_default()
        saver_calls.divert()
        master, options, runners = tf.compat.as_str(target), options_from(resilience), Runners()
        plan = Plan(
            graph or tf.get_default_graph(),
            master,
            config,
            _is_chief(discover(master, options.cluster), master, config),
            options,
            float("inf"),
            resumes=False,
            script_loads=True,
            is_stopping=runners.is_stopping,
            recorded_error=runners.recorded_error,
        )
        super().__init__(plan, runners.restart)
        runners.follow(self)


def why_stock(target: Any, config: Any, options: Options) -> str | None:
    """Why a session with these arguments is left to stock TensorFlow, if it is."""
    if environment.disabled() or is_left_to_stock():
        return "it is left to stock TensorFlow"
    if not isinstance(target, (str, bytes)) or not tf.compat.as_str(target).startswith("grpc"):
        return "a plain session in one process has no cluster that could keep its state"
    if config is not None and not isinstance(config, tf.ConfigProto):
        return "its config is no ConfigProto"
    topology = discover(tf.compat.as_str(target), options.cluster)
    if len(topology.addresses) == 1:
        return "a cluster of one task has no other that could keep its state"
    if topology.task is not None and topology.task not in topology.workers:
        return f"{topology.task} is no worker"
    return why_unsupported(config)


def _is_chief(topology: Topology, master: str, config: Any) -> bool:
    task, workers = topology.task, topology.workers
    if task is None:
        # A client outside the cluster stands for its master, whose devices are listed first.
        with compat.OwnSession(master, tf.Graph(), config) as session:
            listed = list(dict.fromkeys(graphs.task_of(each.name) for each in session.list_devices()))
        task, workers = listed[0], Topology(dict.fromkeys(listed, "")).workers

    def rank(worker: str) -> tuple[bool, str, int]:
        spec = tf.DeviceSpec.from_string(worker)
        return spec.job not in ("chief", "master"), spec.job, spec.task

    return task not in workers or task == min(workers, key=rank)
