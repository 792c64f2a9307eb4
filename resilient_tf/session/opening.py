"""A plain session before it trains. The script fills the servers itself, on a graph that is still growing.

Its calls go straight to one connection, which the recovering session then takes over.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from concurrent import futures
from typing import Any, Callable, Iterator, TypeVar

from ..calls import Call, ConnectionLost
from ..checkpoint.contents import Contents
from ..checkpoint.directory import RunDirectory
from ..checkpoint.lookup import local_prefix
from ..clock import Clock
from ..cluster import terms
from ..cluster.health import HealthCheck
from ..cluster.marker_store import MarkerStore
from ..cluster.markers import Marker, members
from ..cluster.peers import Peers
from ..errors import CheckpointDirUnreachableError, InitTimeoutError, ResilientError
from ..inputs.iterators import IteratorPipeline, new_seed
from ..log import Warnings, logger
from ..policy import retry
from ..recovery import contract, protocol
from ..recovery.protocol import Start
from ..recovery.state import Load
from ..runtime import compat, graphs, writes
from ..runtime.aliases import Inspector
from ..runtime.compat import tf
from ..runtime.connection import Connection
from .caller import Caller, Kind
from .classify import Meaning, classify, fault_from
from .effects import Analyser, Effects, is_iterator_handle
from .guard import Guard
from .handover import Handover, SetUpRun
from .job import Job
from .local_setup import pipeline_locals
from .plan import Plan
from .redo_log import RedoLog, kept_feeds, key_for
from .restores import restore_file

T = TypeVar("T")

_BUSY_SECS = 0.5
_QUIET_SECS = 1.0
_LATE_TASK_SECS = 5.0


class _Reading:
    """What follows from one version of the graph."""

    def __init__(self, job: Job) -> None:
        self.job, self.parse, self.inspector = job, Analyser(job).parse, Inspector(job.model)
        self.contents = Contents(job.model, None, False, job.is_hosted)


class Opening:
    def __init__(self, plan: Plan) -> None:
        self.is_over = threading.Event()
        self._plan, self._read = plan, _Reading(Job(plan))
        self._log, self._facts, self._warnings = RedoLog(self.job.where, Clock()), Handover(), Warnings()
        self._markers = functools.lru_cache(maxsize=None)(MarkerStore)
        self._connection: Connection | None = None
        self._checks: dict[tuple[str, ...], HealthCheck] = {}
        self._may_resume = self._has_tried_to_write = self._is_restart = self._has_restored = False
        self._writes_in_flight, self._changed_at = 0, time.monotonic()
        self._lock = threading.RLock()

    @property
    def job(self) -> Job:
        return self._read.job

    @property
    def may_train(self) -> bool:
        return self._reading().job.model.trains

    def is_ended_by(self, nest: Any) -> bool:
        """Whether a run of these fetches is training, or needs what only training sets up."""
        effects, job = self._reading().parse(nest)[1], self.job
        # A script that sets the same weights a second time computes its updates itself.
        sets_weights = effects.assigns_whole and not effects.written.isdisjoint(job.model.weights)
        if effects.steps or (sets_weights and not effects.initialises and effects in self._facts.runs):
            return True
        puts_tokens = any("Queue" in op.type for op in effects.set_up)
        is_input = (effects.takes_input and effects.may_block) or effects.puts or puts_tokens
        # What the script reads now should be what training goes on from, which is a snapshot.
        is_early_read = self._may_resume and not effects.writers and not effects.set_up
        return bool(is_input or is_early_read) and job.model.trains

    def run(self, nest: Any, feed_dict: Any, options: Any, metadata: Any) -> Any:
        fetches, effects = self._reading().parse(nest)
        seed = new_seed()

        def go(connection: Connection, feeds: Any, guard: Guard | None) -> Any:
            feeds = {**self._seed_feeds(effects, seed), **(feeds or {})} if effects.starts else feeds
            forbidden = guard.forbidden(connection, effects.writers) if guard else {}
            self._note_write(effects.writers, forbidden)
            if guard and forbidden:
                return guard.run(connection, fetches, forbidden, feeds, options, metadata)
            return connection.run(nest, feeds, options, metadata)

        if not (effects.only_overwrites or effects.set_up):
            values = self.call(lambda connection: go(connection, feed_dict, None))
        else:
            feeds, nbytes = kept_feeds(feed_dict, effects)
            values = self._write(effects, lambda each, guard: go(each, feed_dict, guard))
            redo = None if feeds is None else self._redo(effects, lambda each, guard: go(each, feeds, guard))
            self._log.add(key_for(effects), redo, nbytes, is_local=True)
            self._facts.runs.pop(effects, None)
            self._facts.runs[effects] = SetUpRun(effects, feed_dict, seed)
        for tensor in filter(is_iterator_handle, effects.tensors):
            self._facts.handles[self.call(functools.partial(Connection.run, fetches=tensor))] = tensor
        return values

    def restore(self, saver: Any, session: Any, path: str) -> None:
        """`session` is the script's own, for a checkpoint that only TensorFlow can read."""
        read, prefix = self._reading(), local_prefix(path, self._plan.options)
        parts = read.contents.parts(saver)
        effects = read.parse([part.op for part in parts])[1]

        def go(connection: Connection, guard: Guard | None) -> bool:
            if guard is not None and self._is_rollback(connection, path):
                self._facts.rolls_back, guard = True, None
            kept = guard.forbidden(connection, effects.writers) if guard else {}
            self._note_write(effects.writers, kept)
            if kept:
                self._warnings.once(
                    path, f"Skipping the script's restore of {path}, where it would undo the training since."
                )
            rest = [part for part in parts if part.op not in kept]
            is_done = not rest or restore_file(
                str(prefix), rest, read.contents, lambda write: write(connection), lambda _: None
            )
            if is_done and not kept and read.job.model.weights <= effects.written:
                self._facts.restored = path
            return is_done

        if prefix and parts and self._write(effects, go):
            self._log.add(saver, self._redo(effects, go), 0, is_local=True)
        else:
            compat.stock_restore(saver, session, prefix or path)
        self._has_restored |= read.job.model.weights <= effects.written

    def call(self, work: Callable[[Connection], T]) -> T:
        """After a fault it starts over on a new connection, unless the session only reads."""
        job = self._reading().job

        def attempt() -> T:
            used[:] = [self._connect()]
            return work(used[0])

        def should_retry(error: BaseException) -> bool:
            meaning = classify(error, job.options.retry, frozenset(job.placement.visible))
            if meaning is not Meaning.TRANSPORT or self.is_over.is_set() or not self._recovers:
                return False
            fault = fault_from(error, job.task)
            self._warnings.once(fault.cause, f"{job.task} repeats its set-up after a fault ({fault.cause}).")
            if used:
                used.pop().abandon(fault)
            return True

        used: list[Connection] = []
        return retry(job.options.retry, attempt, should_retry, what=f"the set-up of {job.where}")

    def is_awaited(self) -> bool:
        """Sends a heartbeat. Returns whether the script has come to rest while others want to train."""
        connection, read = self._connection, self._read
        is_quiet = (
            not self._writes_in_flight
            and time.monotonic() > self._changed_at + _QUIET_SECS
            and read.job.graph_version == self._plan.graph.version
        )
        may_lead = is_quiet and self._plan.is_chief and read.job.model.trains
        if connection is None or not (may_lead or (self._recovers and connection.busy_secs() > _BUSY_SECS)):
            return False
        markers = self._markers(read.job.placement.hosts)
        try:
            view = self._check().beat(connection, lambda: markers.look(connection), (), lambda: None)
        except (ConnectionLost, ResilientError, tf.errors.OpError) as error:
            if not self.is_over.is_set():
                connection.abandon(fault_from(error, read.job.task))
            return may_lead
        return may_lead and (self._may_resume or any(not slot.left for slot in view.slots.values()))

    def hand_over(self) -> Handover:
        with self._lock:
            facts, job = self._facts, self._reading().job
            facts.job, facts.connection, facts.load = job, self.call(lambda each: each), self._load
            self.is_over.set()
            return facts

    def is_initialised(self, variables: set[Any]) -> bool:
        return self.call(lambda connection: self._read.inspector.live(connection, variables)) == variables

    def close(self) -> None:
        self.is_over.set()
        if self._connection is not None:
            self._connection.abandon(ConnectionLost("The session was closed"))

    @property
    def _recovers(self) -> bool:
        return bool(self.job.model.trains or self._has_tried_to_write)

    def _reading(self) -> _Reading:
        with self._lock:
            if self.job.graph_version != self._plan.graph.version:
                self._read, self._changed_at = _Reading(Job(self._plan, self.job)), time.monotonic()
            return self._read

    def _check(self) -> HealthCheck:
        job, visible = self.job, self.job.placement.visible
        if visible not in self._checks:
            peers = Peers(job.topology, visible, self._plan.master)
            self._checks[visible] = HealthCheck(peers, job.task, job.options.retry.give_up_after_secs)
        return self._checks[visible]

    def _connect(self) -> Connection:
        with self._lock:
            job, old = self.job, self._connection
            if old is not None and not old.fault and job.extend(old):
                return old
            if self.is_over.is_set():
                raise ConnectionLost("The session has moved on")
            if old is not None and not old.fault:
                logger.warning("The graph has grown onto a task that was away, so its set-up is repeated.")
                old.abandon(ConnectionLost("The graph has grown"))
            if self._recovers:
                limit = job.options.retry.give_up_after_secs
                self._check().wait_for_peers(limit, InitTimeoutError, time.sleep)
            self._connection = connection = self._connect_to_those_present(_LATE_TASK_SECS * (old is None))
            try:
                self._redo_all(connection, spares_training=True)
            except BaseException:
                connection.abandon(ConnectionLost("The set-up was not repeated"))
                raise
            return connection

    def _connect_to_those_present(self, patience_secs: float) -> Connection:
        """Stock waits for every task, for ever. The graph may yet use any, but one may have finished."""
        job, deadline = self.job, time.monotonic() + patience_secs
        has_own_filters = job.placement.filters and not (
            self._plan.config and self._plan.config.device_filters
        )
        others = [task for task in job.topology.workers if task not in job.placement.used and has_own_filters]
        peers = Peers(job.topology, others, self._plan.master)

        def present() -> set[str]:
            return {task for task, each in peers.probe(others).items() if each.present}

        while True:
            spare = present()
            if len(spare) < len(others) and time.monotonic() < deadline:
                time.sleep(0.05)
                continue
            connection = job.connect(spare)
            opening = Call(connection.register_graph).start()
            while not futures.wait([opening], 1.0).done and spare <= present():
                pass
            if opening.done() and opening.exception() is None:
                return connection
            connection.abandon(ConnectionLost("A task went away while the session opened"))
            if opening.done() and not isinstance(opening.exception(), ConnectionLost):
                opening.result()

    def _load(self, connection: Connection) -> None:
        if connection is self._facts.connection and not self._facts.has_skipped:
            # It fails if a server has been restarted since the first write, which also looked.
            self._markers(self.job.placement.hosts).look(connection, slots=False)
        else:
            self._redo_all(connection, spares_training=False)

    def _redo_all(self, connection: Connection, spares_training: bool) -> None:
        self._log.redo(Load(), Caller(Kind.SET_UP if spares_training else Kind.LOAD, connection))

    def _redo(
        self, effects: Effects, go: Callable[[Connection, Guard | None], Any]
    ) -> Callable[[Caller], Any]:
        def redo(caller: Caller) -> None:
            assert caller.connection is not None
            spares = caller.kind is Kind.SET_UP and effects.written
            go(caller.connection, self._guard(caller.connection) if spares else None)

        return redo

    def _write(self, effects: Effects, go: Callable[[Connection, Guard | None], T]) -> T:
        self._has_tried_to_write |= not effects.written <= self.job.model.locals
        with self._writing():
            return self.call(lambda each: go(each, self._guard(each) if effects.written else None))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self._writes_in_flight += 1
        try:
            yield
        finally:
            self._writes_in_flight, self._changed_at = self._writes_in_flight - 1, time.monotonic()

    def _note_write(self, writers: list[Any], skipped: dict[Any, Any]) -> None:
        model = self.job.model
        self._facts.has_skipped |= bool(skipped)
        written = {each for op in writers if op not in skipped for each in model.writers[op]}
        self._facts.has_written |= not written <= model.locals
        if not model.weights.isdisjoint(written):
            self._facts.restored = None

    def _seed_feeds(self, effects: Effects, seed: int) -> dict[Any, int]:
        job, feeds = self.job, {}
        for op in effects.starts if job.keeps_positions else ():
            assert job.copy is not None
            feeds.update(
                IteratorPipeline(graphs.source_of(op.inputs[1]), job.model, job.copy).seed_feeds(op, seed)
            )
        return feeds

    def _guard(self, connection: Connection) -> Guard | None:
        """For the script's writes, if the servers hold a run that it is going to continue."""
        job, model = self.job, self.job.model
        if self._facts.rolls_back or not self._live_run(connection):
            return None
        lost = pipeline_locals(model)

        def keeps(writer: Any, holder: Any) -> bool:
            is_start = writer in model.initialisers or writes.is_restore(writer)
            is_shared = job.is_hosted(graphs.task_of(holder.device)) and holder not in lost
            # Until it has restored, a restarted script takes the run for a new one, and sets all for that.
            is_stale = self._is_restart and (holder in model.trained or not self._has_restored)
            return is_shared and (is_start or (is_stale and holder not in model.locals))

        return Guard(model, self._read.inspector, keeps, self._warnings)

    def _live_run(self, connection: Connection) -> Marker | None:
        job, is_chief = self.job, self._plan.is_chief
        store = self._markers(job.placement.hosts)
        view = store.look(connection)
        markers, last = view.markers, protocol.newest(view.markers.values())
        if last is None or last.term in terms.own | terms.joined:
            return None
        is_alike = contract.is_same_model(job.profile.contract, store.read_contract(connection))
        # A worker may also come to a run whose chief has a monitored session.
        signature = ("" if is_chief else last.signature) if is_alike else contract.ANOTHER_MODEL
        intent = protocol.Intent("" if is_chief else last.directory, signature, job.options.run)
        start = protocol.chief_at_start(markers, job.placement.stateful, intent)
        self._is_restart = is_chief or last.load_continues or job.task in members(view.slots, last)
        self._may_resume = is_chief and start is Start.RESUME
        is_live = (
            start is Start.ADOPT and last.warm_start_done
            if is_chief
            else start in (Start.ADOPT, Start.RESUME)
        )
        return last if is_live else None

    def _is_rollback(self, connection: Connection, path: str) -> bool:
        """Asking for an older checkpoint of this run is a choice. The newest is a habit."""
        (folder, name), live = os.path.split(path), self._live_run(connection)
        try:
            record = RunDirectory(folder or ".", self._plan.options).record()
        except (ValueError, CheckpointDirUnreachableError) as error:
            logger.debug("%s is taken for another run's (%s).", path, error)
            return False
        is_ours = live is not None and record.stamp is not None and record.stamp.run_id == live.run_id
        return is_ours and (record.edited or name != record.newest)
