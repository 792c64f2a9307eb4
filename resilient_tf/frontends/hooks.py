"""Hooks for a stock `MonitoredTrainingSession`."""

from __future__ import annotations

import os
import time
from typing import Any

from .. import environment, log
from ..calls import spawn
from ..cluster.disks import check_directory
from ..cluster.health import HealthCheck
from ..cluster.identity import Topology, discover
from ..cluster.peers import Peers
from ..cluster.placement import place
from ..errors import InitTimeoutError
from ..options import Options, options_from
from ..policy import check_duration
from ..runtime import compat, preemption
from ..runtime.compat import tf
from ..runtime.model import Model
from ..runtime.step_lock import STEP_PATIENCE_SECS, StepLock
from ..session.protected import ProtectedSession
from ..storage.resolver import normalise


class CheckpointDirCheckHook(tf.train.SessionRunHook):
    """Tests, before the first save or restore, that the chief and every parameter server share `path`.

    It raises `CheckpointDirUnreachableError`, naming the task that does not. Pass it in `chief_only_hooks`.
    """

    def __init__(self, path: Any, master: Any = "", *, resilience: Options | None = None) -> None:
        self._path = normalise(path)
        self._master = tf.compat.as_str(master or "")
        self._options = options_from(resilience)

    def begin(self) -> None:
        if environment.disabled():
            return
        log.show_by_default()
        topology = Topology()
        hosts: tuple[str, ...] = ()
        if self._master:
            topology = discover(self._master, self._options.cluster)
            hosts = place(Model(tf.get_default_graph()), topology, tf.ConfigProto()).hosts
            limit = self._options.retry.give_up_after_secs
            health = HealthCheck(Peers(topology, hosts, self._master), topology.task or "The chief", limit)
            health.wait_for_peers(limit, InitTimeoutError, time.sleep)
        check_directory(self._path, self._master, hosts, topology)


class PreemptionHook(tf.train.SessionRunHook):
    """After SIGTERM, saves between two steps within `preemption_grace_secs`, then exits with status 143.

    Pass it in `chief_only_hooks`. `saver` defaults to the graph's own.
    """

    def __init__(self, checkpoint_dir: Any, saver: Any = None, *, resilience: Options | None = None) -> None:
        self._prefix = os.path.join(normalise(checkpoint_dir), "model.ckpt")
        self._saver = saver
        self._grace_secs = options_from(resilience).preemption_grace_secs
        self._step_lock = StepLock()
        self._in_step = False

    def after_create_session(self, session: Any, coord: Any) -> None:
        # Our own sessions need no help.
        if environment.disabled() or isinstance(session, ProtectedSession):
            return
        log.show_by_default()
        savers = [self._saver] if self._saver else session.graph.get_collection(tf.GraphKeys.SAVERS)
        if len(savers) != 1:
            raise ValueError(
                f"The graph's collection holds {len(savers)} savers. Pass saver= to PreemptionHook."
            )
        self._leave_step()
        preemption.register(self, lambda: self._save(session, savers[0]), self._grace_secs)

    def before_run(self, run_context: Any) -> None:
        self._leave_step()  # A step that raised had no after_run.
        self._step_lock.enter()
        self._in_step = True

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._leave_step()

    def end(self, session: Any) -> None:
        preemption.unregister(self)

    def _leave_step(self) -> None:
        if self._in_step:
            self._in_step = False
            self._step_lock.leave()

    def _save(self, session: Any, saver: Any) -> None:
        self._step_lock.shut(self._grace_secs, STEP_PATIENCE_SECS, lambda: False)
        with session.graph.as_default():
            saved = saver.save(session, self._prefix, global_step=tf.train.get_global_step())
        log.logger.warning("SIGTERM: saved %s.", saved)


class StallHook(tf.train.SessionRunHook):
    """When a step takes longer than `after_secs`, warns which task is dead or silent, or that none is.

    It only explains. The step goes on.
    """

    def __init__(self, after_secs: float = 10.0, *, resilience: Options | None = None) -> None:
        check_duration("after_secs", after_secs)
        self._after_secs = after_secs
        self._options = options_from(resilience)
        self._step: log.Reminder | None = None

    def after_create_session(self, session: Any, coord: Any) -> None:
        master = tf.compat.as_str(compat.unwrap(session).sess_str or "")
        if environment.disabled():
            return
        log.show_by_default()
        topology = discover(master, self._options.cluster) if master else Topology()
        peers = Peers(topology, topology.addresses, master)
        spawn("stall", lambda: self._watch(peers, coord))

    def before_run(self, run_context: Any) -> None:
        self._step = log.Reminder(self._after_secs)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._step = None

    def _watch(self, peers: Peers, coord: Any) -> None:
        while not coord.wait_for_stop(min(max(self._after_secs / 4, 0.05), 1.0)):
            step = self._step
            if step is not None and step.is_due:
                away = peers.describe(peers.away(peers.probe()))
                step.remind(away or "a slow step, though every known task answers")
