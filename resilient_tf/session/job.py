"""The facts about one session's graph and cluster."""

from __future__ import annotations

import socket
from typing import Any

from google.protobuf import message

from ..cluster.coupling import Coupling
from ..cluster.identity import Topology, discover
from ..cluster.placement import place
from ..log import logger, one_line
from ..recovery.state import Profile
from ..runtime import compat, graphs
from ..runtime.compat import tf
from ..runtime.graph_copy import GraphCopy
from ..runtime.model import Model
from .plan import Plan

_UNCROWDED_WORKERS = 200


class Job:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.options = plan, plan.options
        self.in_process = not plan.master
        self.model = model = Model(plan.graph, plan.global_step)
        self.topology = Topology() if self.in_process else discover(plan.master, plan.options.cluster)
        self.task = self.topology.task or plan.master or "This process"
        self.where = f"{self.task} on {socket.gethostname()}"
        self.config = tf.ConfigProto()
        self.config.CopyFrom(compat.default_config() if plan.config is None else plan.config)
        self.placement = place(model, self.topology, self.config)
        self.config.device_filters[:] = self.placement.filters
        self.coupling = Coupling(model, False if self.in_process else plan.options.coupled)
        # On shared servers, a session that may be training is a trainer.
        may_train = model.trains or (not self.in_process and model.is_assigned_weights)
        self.only_restores = plan.directory is not None and plan.schedule is None and not may_train
        self.owns_run = plan.is_chief and not self.only_restores
        self.profile = self._profile(self.owns_run if plan.is_chief else may_train)
        self.name = self.topology.task or ("" if plan.is_chief else f"{socket.gethostname()} {plan.master}")
        """The task, as its positions are filed."""
        is_resumable = plan.directory is not None or not self.in_process
        keeps_positions = plan.options.keep_input_position and is_resumable and (may_train or self.owns_run)
        self.copy = _copy_of(plan.graph) if keeps_positions else None

    def is_hosted(self, task: str) -> bool:
        """Whether what lives on `task` is shared state that outlives this process."""
        return self.placement.task_for(task) != (self.topology.task or "") and self.placement.is_hosted(task)

    def host_of(self, task: str) -> str | None:
        """The parameter server that `task` stands for, if it is one."""
        return (self.placement.task_for(task) or task) if self.is_hosted(task) else None

    def goes_back(self, holder: Any) -> bool:
        """Whether a rollback concerns this variable or table: all but a task's own local variables."""
        return holder not in self.model.locals or self.is_hosted(graphs.task_of(holder.device))

    def _profile(self, trains: bool) -> Profile:
        plan, workers = self.plan, self.topology.workers
        contract = {
            "variables": self.model.manifest(),
            "locals": sorted(op.name for op in self.model.locals if self.goes_back(op)),
            "workers": len(workers),
            **self.coupling.describe(),
        }
        return Profile(
            self.task,
            self.where,
            self.placement.hosts,
            self.placement.stateful,
            tuple(workers),
            self.topology.addresses,
            directory=plan.directory.shown_url if plan.directory else None,
            run_name=self.options.run,
            signature=self.model.signature(),
            contract=contract,
            coupled=self.coupling.coupled,
            has_barriers=bool(self.coupling.barriers),
            trains=trains,
            resumes=plan.resumes,
            give_up_after_secs=self.options.retry.give_up_after_secs,
            max_wait_secs=plan.max_wait_secs,
            crowding=1.0 if plan.is_chief else max(1.0, len(workers) / _UNCROWDED_WORKERS),
        )


def _copy_of(graph: Any) -> GraphCopy | None:
    try:
        return GraphCopy(graph)
    except (ValueError, tf.errors.OpError, message.Error) as error:
        logger.warning(
            "Input positions are not kept, because the graph cannot be copied (%s).", one_line(error)
        )
        return None
