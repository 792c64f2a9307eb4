"""What a task does to come by a usable state. This module has the roles that need no markers."""

from __future__ import annotations

import abc
import dataclasses
import uuid
from typing import Any, Callable

from ..checkpoint.directory import Record
from ..checkpoint.stored.state import is_renamed
from ..cluster.board import View
from ..cluster.markers import FINISHED, INTERRUPTED, Marker, members
from ..errors import ResilientError
from ..log import logger
from ..runtime.link import Link, Severed
from . import protocol
from .checkpointer import Checkpointer
from .connection import Connection
from .journal import Journal, Outcome
from .loading import Loader
from .observer import Observer
from .plan import Job
from .snapshots import Snapshots

_EMPTY = Record(stamp=None, newest=None, edited=False, has_checkpoints=False)


class JobOver(Exception):
    """The job has finished without this task, which should end cleanly."""


@dataclasses.dataclass(frozen=True)
class Parts:
    job: Job
    observer: Observer
    journal: Journal
    snapshots: Snapshots
    checkpointer: Checkpointer
    loader: Loader
    end_loop: Callable[[], None]
    """Makes the script's `should_stop()` true."""


class Role(abc.ABC):
    def __init__(self, parts: Parts) -> None:
        self.joined: Marker | None = None
        """The marker that the current connection has set up for."""
        self.started = False
        self.parts = parts
        self.job = parts.job

    @abc.abstractmethod
    def establish(self, connection: Connection) -> Outcome:
        """Returns once the shared state is usable and this task may run its local set-up."""

    def confirm(self, link: Link) -> None:
        """Raises unless the servers still hold what this link set up for."""
        if not self.job.in_process:
            joined = self.joined
            markers = self.job.board.look(link, slots=False).markers
            if joined is not None and not protocol.is_current(markers, joined):
                raise Severed("The servers' state changed")

    def set_up_done(self) -> None:  # noqa: B027
        """The outcome of `establish` has been reported."""

    def look(self, link: Link) -> View:
        """The watchdog's heartbeat."""
        return self.job.board.look(link, slots=False)

    def react(self, link: Link, view: View) -> None:  # noqa: B027
        """Acts on a heartbeat. Raises `Severed` if this task has to set up again."""

    def leave(self, link: Link, ending: str) -> None:  # noqa: B027
        """Tells the cluster how this session ended."""

    def wait_until_ready(self, link: Link, check: Callable[[], list[str]]) -> None:
        """`check` names the variables that are not initialised. Nobody but a chief would change that."""
        missing = check()
        if missing:
            raise RuntimeError(
                f"Init operations did not make model ready on {self.job.where}. Variables not initialized: "
                f"{', '.join(missing)}. Add them to the Saver or to an init op."
            )

    def _record(self) -> Record:
        directory = self.job.plan.directory
        return directory.record() if directory is not None else _EMPTY

    def _take_run(self, run_id: str | None, run_name: str | None) -> str:
        parts = self.parts
        parts.snapshots.run_id = parts.journal.run_id = run_id or uuid.uuid4().hex[:12]
        parts.checkpointer.run_name = self.job.options.run or run_name
        return parts.snapshots.run_id

    def _load_as_stock_does(self, link: Link) -> Outcome:
        loader, plan = self.parts.loader, self.job.plan
        if plan.wait_for_checkpoint and plan.saver is not None:
            loader.wait_for_checkpoint(link)
        return (loader.from_checkpoint(link) if plan.resumes else None) or loader.initialise(link)


class Alone(Role):
    """An in-process session. It holds the variables itself, so it is set up once and never replaced."""

    def establish(self, connection: Connection) -> Outcome:
        record, directory = self._record(), self.job.plan.directory
        renamed = is_renamed(record.stamp, self.job.options.run)
        if directory is not None and renamed and not self.job.only_restores:
            directory.start_afresh()
            record = _EMPTY
        stamp = record.stamp
        kept = stamp.run_id if stamp and not record.edited and self.job.plan.resumes else None
        self._take_run(kept, stamp.run_name if stamp else None)
        self.parts.snapshots.next_serial(above=stamp.serial if stamp else 0)
        return self._load_as_stock_does(connection.link)


class Restorer(Role):
    """A chief that evaluates or exports. It loads a checkpoint, and leaves any live run alone."""

    def establish(self, connection: Connection) -> Outcome:
        link, job = connection.link, self.job
        view = job.board.look(link)
        marker = protocol.newest(view.markers.values())
        if marker is not None:
            self._refuse_if_training(marker, view)
        if marker is not None and marker.state not in (FINISHED, INTERRUPTED):
            logger.warning("Loading a checkpoint over the state that a stopped run left on the servers.")
            # A chief that comes back must not take what is loaded here for its own live state.
            job.board.write_marker(link, dataclasses.replace(marker, state=INTERRUPTED, load=0))
        hosted = job.hosted_state
        if self.started and len(job.inspector.live(link, hosted)) == len(hosted):
            return Outcome("rejoin", self.parts.loader.read_step(link), continues=True)
        return self._load_as_stock_does(link)

    def _refuse_if_training(self, marker: Marker, view: View) -> None:
        job = self.job
        workers = [task for task, slot in members(view.slots, marker).items() if not slot.left]
        probes = job.peers.probe([marker.chief, *workers])
        active = [
            task for task in workers if task not in probes or (probes[task].present and task != job.task)
        ]
        chief: Any = probes.get(marker.chief)
        # The chief's address may be served by another process by now: this one, for instance.
        is_there = chief is None or (chief.present and chief.incarnation in ("", marker.chief_incarnation))
        if is_there and marker.state not in (FINISHED, INTERRUPTED):
            active.insert(0, marker.chief)
        if active:
            raise ResilientError(
                f"{job.where} only restores, and would overwrite the run that {', '.join(active)} is "
                "training on these parameter servers. Evaluate in a session of its own (master=''), or end "
                "the training first."
            )
