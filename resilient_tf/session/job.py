"""The facts about one session's graph and cluster."""

from __future__ import annotations

import dataclasses
import socket
from typing import Any, Iterable

from google.protobuf import message

from ..cluster.coupling import Coupling
from ..cluster.identity import Topology, discover
from ..cluster.placement import place
from ..log import logger, one_line
from ..recovery.state import Profile
from ..runtime import compat, graphs
from ..runtime.compat import tf
from ..runtime.connection import Connection, side_config
from ..runtime.graph_copy import GraphCopy
from ..runtime.model import Model
from .plan import Plan

_UNCROWDED_WORKERS = 200


class Job:
    def __init__(self, plan: Plan, earlier: Job | None = None, rolls_back: bool = False) -> None:
        """`earlier` is the same session's, from before its graph grew."""
        self.plan, self.options = plan, plan.options
        self.in_process = not plan.master
        self.graph_version = plan.graph.version
        self.model = model = Model(plan.graph, plan.global_step)
        self.topology: Topology = (
            Topology()
            if self.in_process
            else (earlier.topology if earlier else discover(plan.master, plan.options.cluster))
        )
        self.task = self.topology.task or plan.master or "This process"
        self.where = f"{self.task} on {socket.gethostname()}"
        self._own_config = compat.default_config() if plan.config is None else plan.config
        self.placement = place(model, self.topology, self._own_config, plan.script_loads)
        self.coupling = Coupling(model, False if self.in_process else plan.options.coupled)
        # On shared servers, a session that may be training is a trainer.
        may_train = model.trains or plan.script_loads or (not self.in_process and model.is_assigned_weights)
        self.only_restores = plan.directory is not None and plan.schedule is None and not may_train
        self.owns_run = plan.is_chief and not self.only_restores
        self.profile = self._profile(self.owns_run if plan.is_chief else may_train, rolls_back)
        self.name = self.topology.task or ("" if plan.is_chief else f"{socket.gethostname()} {plan.master}")
        """The task, as its positions are filed."""
        is_resumable = plan.directory is not None or not self.in_process
        wants_positions = plan.options.keep_input_position and is_resumable and (may_train or self.owns_run)
        self.copy: GraphCopy | None = earlier.copy if earlier else None
        if earlier is None and (wants_positions or plan.script_loads):
            self.copy = _copy_of(plan.graph)
        if self.copy is not None:
            self.copy.catch_up()
        self.keeps_positions = wants_positions and self.copy is not None

    @property
    def config(self) -> Any:
        config = tf.ConfigProto()
        config.CopyFrom(self._own_config)
        config.device_filters[:] = self.placement.filters
        return config

    def connect(self, spare: Iterable[str] = ()) -> Connection:
        """The session also sees the `spare` tasks, onto which the graph may grow."""
        plan, config = self.plan, self.config
        if config.device_filters and not self._own_config.device_filters:
            config.device_filters.extend(spare)
        session = compat.CachingSession(plan.master, plan.graph, config, self.copy)
        return Connection(plan.master, session, self._side_config(), self.in_process)

    def extend(self, connection: Connection) -> bool:
        """Returns whether the connection serves for the graph as it is now."""
        connection.side_config, seen = self._side_config(), connection.session.device_filters
        return not seen or bool(self.placement.filters and seen.issuperset(self.placement.filters))

    def catch_up(self) -> None:
        """Takes in what the script has added to its graph."""
        version, layout, old = self.plan.graph.version, self._layout(), self.placement
        if self.copy is not None:
            self.copy.catch_up()
        self.model.catch_up()
        if self._layout() != layout:
            new = place(self.model, self.topology, self._own_config, self.plan.script_loads)
            stateful = old.stateful | new.stateful.intersection(old.hosts)
            self.placement = dataclasses.replace(new, hosts=old.hosts, stateful=stateful)
        self.graph_version = version

    def is_hosted(self, task: str) -> bool:
        """Whether what lives on `task` is shared state that outlives this process."""
        return self.placement.task_for(task) != (self.topology.task or "") and self.placement.is_hosted(task)

    def host_of(self, task: str) -> str | None:
        """The parameter server that `task` stands for, if it is one."""
        return (self.placement.task_for(task) or task) if self.is_hosted(task) else None

    def goes_back(self, holder: Any) -> bool:
        """Whether a rollback concerns this variable or table: all but a task's own local variables."""
        return holder not in self.model.locals or self.is_hosted(graphs.task_of(holder.device))

    def _layout(self) -> object:
        """Changes whenever the placement may have."""
        model = self.model
        return model.devices, len(model.variables), len(model.tables), len(model.custom_resources)

    def _side_config(self) -> Any:
        return side_config(list(self.placement.side_filters))

    def _profile(self, trains: bool, rolls_back: bool) -> Profile:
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
            tuple(workers),
            self.topology.addresses,
            directory=plan.directory.shown_url if plan.directory else None,
            run_name=self.options.run,
            # A graph that grows is compared by its contract.
            signature="" if plan.script_loads else self.model.signature(),
            contract=contract,
            coupled=self.coupling.coupled,
            has_barriers=bool(self.coupling.barriers),
            trains=trains,
            resumes=plan.resumes,
            script_loads=plan.script_loads,
            rolls_back=rolls_back,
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
