"""Fills the cluster from the newest good source: a snapshot, a checkpoint, or the initialisers."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

from ..checkpoint.bundle import BundleError, Reader, open_checkpoint
from ..checkpoint.layout import Assignment, assignments
from ..checkpoint.restore import keys_of, restore, run_initialiser
from ..checkpoint.spool import Snapshot
from ..log import Reminder, logger
from ..runtime import compat
from ..runtime.compat import tf
from ..runtime.link import Link
from ..runtime.model import Variable
from .journal import Outcome
from .plan import Job
from .snapshots import Snapshots

SNAPSHOT = "a snapshot"


class Loader:
    def __init__(self, job: Job, snapshots: Snapshots, session: Any, saver: Any) -> None:
        self.verified: str | None = None
        """The prefix that is being restored now, and needs no second check."""
        self.restored_name: str | None = None
        self._job, self._plan = job, job.plan
        self._snapshots = snapshots
        self._session = session
        self._snapshot_saver = saver
        self._parts: dict[Any, list[Assignment]] = {}

    def parts(self, saver: Any) -> list[Assignment]:
        if saver is None or self._snapshots.layout(saver).unknown is not None:
            return []
        if saver not in self._parts:
            op = self._plan.graph.as_graph_element(saver.saver_def.restore_op_name)
            self._parts[saver] = assignments(self._job.model, [op])
        return self._parts[saver]

    def from_snapshot(self, link: Link, finite_only: bool = False) -> Outcome | None:
        with self._sound_snapshot(finite_only) as found:
            if found is None:
                return None
            snapshot, model, remainder = found
            self._run_saved_model_initialisers(link)
            self._load_snapshot(link, model, remainder, lambda part: True)
        return Outcome("restore", snapshot.step, SNAPSHOT, continues=snapshot.trained)

    def from_checkpoint(self, link: Link) -> Outcome | None:
        directory, saver = self._plan.directory, self._plan.saver
        if directory is None or saver is None:
            return None
        is_own = compat.overrides(saver, "restore") or not self.parts(saver)
        keys = None if is_own else keys_of([*self.parts(saver), *self._extra_tables])
        for checkpoint in directory.checkpoints(lambda prefix: self._restore_on_servers(link, prefix), keys):
            if not checkpoint.on_ps_only:
                if is_own:
                    directory.fetch_other_files()
                self._run_saved_model_initialisers(link)
                self.verified = checkpoint.prefix
                try:
                    # By way of the Saver, whose class may have more to restore.
                    saver.restore(self._session, checkpoint.prefix)
                finally:
                    self.verified = None
                self._restore_extra_tables(link, checkpoint.prefix)
            self.restored_name = checkpoint.name
            return Outcome("restore", self.read_step(link), f"checkpoint {checkpoint.name}")
        return None

    def wait_for_checkpoint(self, link: Link) -> None:
        directory, reminder = self._plan.directory, Reminder()
        while (
            directory
            and not directory.record().has_checkpoints
            and reminder.waited < self._plan.max_wait_secs
        ):
            reminder.remind(f"a checkpoint in {directory.shown_url}")
            link.pause(1.0)

    def initialise(self, link: Link) -> Outcome:
        plan = self._plan
        if plan.init_op is None and not plan.init_fn and plan.local_init_op is None:
            raise RuntimeError(
                "There is no checkpoint, and no init_op, init_fn or local_init_op to start from."
            )
        if plan.init_op is not None:
            self._run_initialiser(link, plan.init_op)
        if plan.init_fn:
            plan.init_fn(self._session)
        return Outcome("initialise", self.read_step(link))

    def is_worth_adopting(self, link: Link) -> bool:
        job = self._job
        hosted = job.hosted_state
        live = job.inspector.live(link, hosted)
        broken = job.inspector.with_nan(link, [each for each in live if each.trainable])
        if broken:
            logger.warning("%s holds NaN on the servers, so their state is not adopted.", broken[0].name)
        # The last chief may have failed because its set-up left variables out.
        declared = {each.op for each in job.plan.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)}
        return not broken and all(each in live for each in hosted if each.op in declared)

    def revive(self, link: Link) -> None:
        """Brings back what died with this task's process or session, while the servers' state lives on."""
        job = self._job
        unhosted = [each for each in job.model.state if not job.placement.is_hosted(each.task)]
        dead = set(unhosted) - job.inspector.live(link, unhosted)
        if dead:
            self._load_some(link, lambda part: part.variable in dead)
            self._initialise_some(link, dead - job.inspector.live(link, unhosted))

    def resume_inputs(self, link: Link) -> None:
        """Restores saved iterators and private tables, which a new session has lost."""
        has_saveables = self._plan.graph.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS)
        if has_saveables and any(part.private for part in self.parts(self._plan.saver)):
            self._load_some(link, lambda part: part.private)

    def read_step(self, link: Link) -> int | None:
        tensor = self._job.model.step_tensor
        # A graph may leave its global step to local_init_op.
        with contextlib.suppress(tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            return None if tensor is None else int(link.run_on(tensor.graph, tensor))
        return None

    @property
    def _extra_tables(self) -> list[Assignment]:
        return self._snapshots.omissions.extra_tables.assignments

    def _restore_extra_tables(self, link: Link, prefix: str) -> None:
        if self._extra_tables:
            with open_checkpoint(prefix) as reader:
                parts = [part for part in self._extra_tables if _is_in(part, reader)]
                restore(link, self._job.slicer, parts, reader)

    def _load_some(self, link: Link, wanted: Callable[[Assignment], bool]) -> None:
        with self._sound_snapshot(finite_only=False) as found:
            if found is not None:
                self._load_snapshot(link, found[1], found[2], wanted)
                return
        directory = self._plan.directory
        for checkpoint in directory.checkpoints() if directory and self._plan.resumes else ():
            with open_checkpoint(checkpoint.prefix) as reader:
                parts = [
                    part for part in self.parts(self._plan.saver) if wanted(part) and _is_in(part, reader)
                ]
                restore(link, self._job.slicer, parts, reader)
            return

    def _load_snapshot(
        self, link: Link, model: Reader, remainder: Reader, wanted: Callable[[Assignment], bool]
    ) -> None:
        saved = [part for part in self.parts(self._snapshot_saver) if not part.private or _is_in(part, model)]
        left_out = self._snapshots.remainder().assignments(link, remainder.tensors)
        for parts, reader in ((saved, model), (left_out, remainder)):
            restore(link, self._job.slicer, list(filter(wanted, parts)), reader)

    @contextlib.contextmanager
    def _sound_snapshot(self, finite_only: bool) -> Iterator[tuple[Snapshot, Reader, Reader] | None]:
        with self._snapshots.valid() as snapshots, contextlib.ExitStack() as stack:
            found = None
            for snapshot in snapshots:
                if finite_only and not snapshot.weights_finite:
                    continue
                try:
                    model = stack.enter_context(open_checkpoint(snapshot.model))
                    remainder = stack.enter_context(open_checkpoint(snapshot.remainder))
                    model.verify()
                    remainder.verify()
                except (BundleError, OSError) as error:
                    logger.warning(
                        "The snapshot in %s is damaged (%s). Going further back.", snapshot.directory, error
                    )
                else:
                    found = snapshot, model, remainder
                    break
            yield found

    def _initialise_some(self, link: Link, variables: set[Variable]) -> None:
        ops = {variable.op for variable in variables}
        declared = self._plan.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
        chosen = [each for each in declared if each.op in ops]
        if chosen:
            logger.warning(
                "%s lived on this task and was never saved, so it is initialised again.",
                ", ".join(each.op.name for each in chosen[:5]),
            )
            self._run_initialiser(link, [each.initializer for each in chosen])

    def _run_initialiser(self, link: Link, init_op: Any) -> None:
        def run(ops: Any, feeds: Any) -> None:
            link.run(ops, {**(self._plan.init_feed_dict or {}), **feeds})

        run_initialiser(link, self._job.slicer, self._job.model, init_op, self._job.options, run)

    def _run_saved_model_initialisers(self, link: Link) -> None:
        link.run(self._plan.graph.get_collection(compat.SAVED_MODEL_INITIALIZERS))

    def _restore_on_servers(self, link: Link, prefix: str) -> bool:
        """Stock may have left the shards on the servers' own disks."""
        definition = getattr(self._plan.saver, "saver_def", None)
        if self._job.in_process or definition is None:
            return False
        try:
            link.run(definition.restore_op_name, {definition.filename_tensor_name: prefix})
        except (tf.errors.NotFoundError, tf.errors.DataLossError, tf.errors.OutOfRangeError):
            return False
        return True


def _is_in(part: Assignment, reader: Reader) -> bool:
    return all(entry.key in reader.tensors for entry in part.entries)
