"""What a wrapper tells the recovering session, and what the session's parts share."""

from __future__ import annotations

import dataclasses
import socket
from typing import Any, Callable

from ..checkpoint.directory import RunDirectory
from ..checkpoint.slices import Slicer
from ..cluster.board import Board
from ..cluster.coupling import Coupling
from ..cluster.identity import Topology, discover
from ..cluster.peers import Peers
from ..cluster.placement import place
from ..cluster.tokens import Tokens
from ..options import Options
from ..runtime import compat
from ..runtime.compat import tf
from ..runtime.mirror import Inspector
from ..runtime.model import Model, Variable

_UNCROWDED_WORKERS = 200


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How the script saves by itself. A save after SIGTERM does the same."""

    saver: Any
    basename: str = "model.ckpt"
    writes_meta_graph: bool = True


@dataclasses.dataclass(frozen=True)
class Plan:
    graph: Any
    master: str
    config: Any
    is_chief: bool
    options: Options
    max_wait_secs: float
    local_init_op: Any = None
    local_init_feed_dict: Any = None
    local_init_run_options: Any = None
    ready_op: Any = None
    ready_for_local_init_op: Any = None
    global_step: Any = None
    init_op: Any = None
    init_feed_dict: Any = None
    init_fn: Callable[[Any], Any] | None = None
    saver: Any = None
    """Restores checkpoints."""
    directory: RunDirectory | None = None
    resumes: bool = True
    """False if the script only saves to the directory."""
    wait_for_checkpoint: bool = False
    schedule: Schedule | None = None
    summary_writer: Callable[[], Any] = lambda: None
    is_stopping: Callable[[], bool] = lambda: False
    request_stop: Callable[[], None] = lambda: None


def why_unsupported(config: Any) -> str | None:
    """Why a session with this configuration has to be left to stock TensorFlow."""
    if compat.under_distribute_coordinator():
        return "a distribution strategy's coordinator manages it"
    if isinstance(config, tf.ConfigProto) and (config.isolate_session_state or config.cluster_def.job):
        return "isolate_session_state or cluster_def makes its variables die with the session"
    return None


class Job:
    """The facts about one session's graph and cluster."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.options = plan, plan.options
        self.in_process = not plan.master
        self.model = Model(plan.graph, plan.global_step)
        self.topology = Topology() if self.in_process else discover(plan.master, plan.options.cluster)
        self.task = self.topology.task or plan.master or "This process"
        self.config = tf.ConfigProto()
        self.config.CopyFrom(compat.default_config() if plan.config is None else plan.config)
        self.placement = place(self.model, self.topology, self.config)
        self.config.device_filters[:] = self.placement.filters
        self.coupling = Coupling(self.model, False if self.in_process else plan.options.coupled)
        self.peers = Peers(self.topology, self.placement.visible, plan.master)
        self.board = Board(self.placement.hosts, self.model.step)
        self.tokens = Tokens(self.coupling)
        self.inspector = Inspector()
        self.slicer = Slicer(self.model)
        self.signature = self.model.signature()

    @property
    def where(self) -> str:
        return f"{self.task} on {socket.gethostname()}"

    def is_hosted(self, task: str) -> bool:
        """Whether what lives on `task` is shared state that outlives this process."""
        return self.placement.task_for(task) != (self.topology.task or "") and self.placement.is_hosted(task)

    @property
    def crowding(self) -> float:
        """How much less often a worker polls, so that the first server's load stops growing with the job."""
        return 1.0 if self.plan.is_chief else max(1.0, len(self.topology.workers) / _UNCROWDED_WORKERS)

    @property
    def hosted_state(self) -> list[Variable]:
        return [each for each in self.model.state if self.placement.is_hosted(each.task)]

    @property
    def only_restores(self) -> bool:
        return self.plan.directory is not None and self.plan.schedule is None and not self.model.trains
