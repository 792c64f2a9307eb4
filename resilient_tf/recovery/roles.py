"""What a task does to come by a usable state. This module has the roles that keep no markers."""

from __future__ import annotations

import abc
import dataclasses
import uuid
from typing import TYPE_CHECKING, Any

from ..calls import ConnectionLost
from ..clock import Clock
from ..cluster.markers import FINISHED, INTERRUPTED, Marker, View, members
from ..errors import ResilientError
from ..log import Reminder, logger
from . import protocol
from .state import INITIALISERS, Load, Outcome, Phase, Profile, Run, SharedState

if TYPE_CHECKING:
    from .interfaces import Connection, Loader, Markers, Peers


class JobOver(Exception):
    """The job has finished without this task, which should end cleanly."""


def confirm(markers: Markers, connection: Connection, joined: Marker | None) -> None:
    """Raises unless the servers still hold what the connection has joined, or is loading."""
    found = markers.look(connection, slots=False).markers
    if joined is not None and not protocol.is_current(found, joined):
        raise ConnectionLost("The servers' state changed", needs_new_session=True)


class Role(abc.ABC):
    """Its methods run on the controller's thread."""

    def __init__(
        self,
        profile: Profile,
        state: SharedState,
        markers: Markers,
        loader: Loader,
        peers: Peers,
        clock: Clock,
    ) -> None:
        self.profile = profile
        self._state, self._markers, self._loader = state, markers, loader
        self._peers, self._clock = peers, clock

    @abc.abstractmethod
    def establish(self, connection: Connection) -> Outcome:
        """Returns once the shared state is usable and this task may run its local set-up."""

    def confirm(self, connection: Connection) -> None:
        """It only reads, so any thread may call it."""
        confirm(self._markers, connection, self._state.now.marker)

    def resume(self, connection: Connection) -> None:  # noqa: B027
        """After a fault that has left the servers and the session as they were."""

    @property
    def must_regroup(self) -> bool:
        """The tokens of a broken step are lost or spare, and only closing its session cancels its wait."""
        return self.profile.coupled

    def set_up_done(self) -> None:  # noqa: B027
        """The outcome of `establish` has been acted on."""

    def react(self, connection: Connection, view: View) -> None:  # noqa: B027
        """Acts on a heartbeat. Raises `ConnectionLost` if this task has to set up again."""

    def miss(self, away: list[str], view: View) -> None:  # noqa: B027
        """The tasks that are away while a step waits for the other workers."""

    def note_open(self) -> None:  # noqa: B027
        """The script's hooks have run, and it has the session."""

    def record(self, **facts: Any) -> None:
        """Keeps `warm_start_done`, or `restoring`, where a successor will look for it."""
        if facts.get("warm_start_done"):
            self._state.update(load=dataclasses.replace(self._state.now.load, warm_start_done=True))

    def leave(self, connection: Connection, ending: str) -> None:  # noqa: B027
        """Tells the cluster how this session ended."""

    @property
    def _has_started(self) -> bool:
        return self._state.now.start is not None

    def _reminder(self, first_secs: float = 5.0) -> Reminder:
        return Reminder(first_secs, self._clock.now)

    def _take_run(self, run_id: str | None, run_name: str | None) -> Run:
        self._state.update(run=Run(run_id or uuid.uuid4().hex[:12], self.profile.run_name or run_name))
        self._loader.begin_run()
        return self._state.now.run

    def _load_as_stock_does(self, connection: Connection) -> Outcome:
        self._state.update(phase=Phase.LOADING)
        self._state.update(load=self._loader.as_stock_does(connection))
        return outcome_of(self._state.now.load)


def outcome_of(load: Load) -> Outcome:
    return Outcome(
        "initialise" if load.source == INITIALISERS else "restore", load.step, load.warm_start_done
    )


class Standalone(Role):
    """An in-process session. It holds the variables itself, so it is set up once and never replaced."""

    def establish(self, connection: Connection) -> Outcome:
        profile, record = self.profile, self._loader.read_directory()
        if record.stamp and profile.run_name not in (None, record.stamp.run_name) and profile.trains:
            self._loader.start_afresh()
            record = self._loader.read_directory()
        stamp = record.stamp
        kept = stamp.run_id if stamp and not record.edited and profile.resumes else None
        self._take_run(kept, stamp.run_name if stamp else None)
        return self._load_as_stock_does(connection)

    def confirm(self, connection: Connection) -> None:
        pass


class Evaluator(Role):
    """A chief that evaluates or exports. It loads a checkpoint, and leaves any live run alone."""

    def establish(self, connection: Connection) -> Outcome:
        view = self._markers.look(connection)
        marker = protocol.newest(view.markers.values())
        if marker is not None:
            self._refuse_if_training(marker, view)
        if marker is not None and marker.state not in (FINISHED, INTERRUPTED):
            logger.warning("Loading a checkpoint over the live state that a stopped run left on the servers.")
            # A chief that comes back must not take what is loaded here for its own live state.
            self._markers.write_marker(connection, dataclasses.replace(marker, state=INTERRUPTED, load=0))
        if self._has_started and self._loader.is_initialised(connection):
            return Outcome("rejoin", self._loader.read_step(connection), continues=True)
        return self._load_as_stock_does(connection)

    def _refuse_if_training(self, marker: Marker, view: View) -> None:
        workers = [task for task, slot in members(view.slots, marker).items() if not slot.left]
        probes, us = self._peers.probe([marker.chief, *workers]), self.profile.task
        active = [task for task in workers if task not in probes or (probes[task].present and task != us)]
        chief = probes.get(marker.chief)
        # The chief's address may be served by another process by now: this one, for instance.
        is_there = chief is None or (chief.present and chief.incarnation in ("", marker.chief_incarnation))
        if is_there and marker.state not in (FINISHED, INTERRUPTED):
            active.insert(0, marker.chief)
        if active:
            raise ResilientError(
                f"{self.profile.where} only restores, and would overwrite the run that {', '.join(active)} "
                "is training on these parameter servers. Evaluate in a session of its own (master=''), or "
                "end the training first."
            )
