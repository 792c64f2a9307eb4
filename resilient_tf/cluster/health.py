"""Tells a dead peer from a slow step.

A small heartbeat travels the same connections as the steps, in both directions. While it returns,
nothing is wrong, however long a step takes. When it is late, probes over new connections say why.
"""

from __future__ import annotations

import socket
import time
from concurrent import futures
from typing import Callable, Collection, Mapping, TypeVar

from ..calls import Call, ConnectionLost
from ..errors import RecoveryFailedError, ResilientError
from ..log import Reminder
from ..runtime.connection import Connection
from .patience import Patience
from .peers import Peers
from .probe import Probe, Status

T = TypeVar("T")

_LATE_SECS = 0.5
_CATCH_UP_SECS = 0.25
_LEAST_PATIENCE_SECS = 5.0
_LONGEST_UNTOLD_SECS = 30.0
_BULK_BYTES = 16 << 10
_MOST_EXCUSES = 12


class Stall:
    """How long a late heartbeat has had no excuse.

    It may be queued behind bulk data. Small calls prove little: another thread may be making them over a
    sound connection while the one that steps need is stuck. So they only stop the clock, and not for ever.
    """

    def __init__(self, now: float) -> None:
        self._began = self._looked = now
        self._quiet_secs = 0.0

    def look(self, now: float, flow_bytes: int) -> None:
        if flow_bytes >= _BULK_BYTES:
            self._quiet_secs = 0.0
        elif not flow_bytes:
            self._quiet_secs += now - self._looked
        self._looked = now

    def exceeds(self, patience_secs: float) -> bool:
        return max(self._quiet_secs, (self._looked - self._began) / _MOST_EXCUSES) > patience_secs


class HealthCheck:
    """Used by the health monitor's thread, and by the controller's while that one waits."""

    def __init__(
        self,
        peers: Peers,
        task: str,
        give_up_after_secs: float,
        on_away: Callable[[Mapping[str, Probe], float], None] = lambda away, waited: None,
        steps_made: Callable[[], int] = lambda: 0,
    ) -> None:
        """`on_away` gets the tasks that this one waits for, and for how long it has, again and again."""
        self._on_away = on_away
        self._steps_made, self._steps_at_cut = steps_made, 0
        self._peers = peers
        self._task = task
        self._give_up_after_secs = give_up_after_secs
        self._patience = Patience(_LEAST_PATIENCE_SECS)
        self._silenced: set[str] = set()

    def wait_for_peers(
        self,
        limit_secs: float,
        error_class: type[ResilientError],
        pause: Callable[[float], None],
        unused: Collection[str] = (),
    ) -> str:
        """Returns once a new session can open, with the tasks that it had to wait for.

        Opening one earlier would leave a thread blocked in TensorFlow at each try.
        """
        reminder, missed = Reminder(3.0), set()
        away: dict[str, Probe] = {}
        while True:
            _, away = self._look(unused, away)
            if not away:
                break
            missed |= set(away)
            self._silenced |= {task for task, result in away.items() if result.status is Status.SILENT}
            reminder.remind(self._peers.describe(away))
            self._on_away(away, reminder.waited)
            if reminder.waited >= limit_secs:
                raise self._gave_up(error_class, self._peers.describe(away), reminder.waited)
            pause(min(0.05 + reminder.waited / 100, 0.5))
        if self._silenced:
            self._peers.cut(self._silenced)
            self._silenced = set()
        return ", ".join(sorted(missed))

    def beat(
        self,
        connection: Connection,
        heartbeat: Callable[[], T],
        unused: Collection[str],
        meanwhile: Callable[[], None],
    ) -> T:
        """Returns the heartbeat's result. Raises `ConnectionLost` if the connection is in doubt.

        An open session does not miss the `unused` tasks, which may well have finished.
        """
        # One step may have been on its way back. More show that steps get through, and a slow one has
        # earned its patience by then.
        if self._steps_made() > self._steps_at_cut + 1:
            self._patience.undo_doubling()
        call = Call(heartbeat).start()
        reminder = Reminder(3.0)
        wait, stall = _LATE_SECS, Stall(call.started)
        healthy: Stall | None = None  # The part of it in which every task has answered.
        silent: set[str] = set()
        away: dict[str, Probe] = {}
        while True:
            try:
                result = call.result(wait)
            except futures.TimeoutError:
                meanwhile()
            else:
                if not silent:
                    self._patience.learn(reminder.waited)
                return result
            if silent and healthy is not None:
                # Recorded first, as the cause of the errors that the cut brings.
                fault = connection.suspend(
                    ConnectionLost("No answer", ", ".join(sorted(silent)), call.started)
                )
                self._peers.cut(silent)
                raise fault

            probes, away = self._look(unused, away)
            down = [task for task, each in away.items() if each.status is Status.DOWN]
            if down:
                self._silenced |= silent
                raise ConnectionLost("Connection refused", ", ".join(down), call.started)
            silent.update(away)
            if away:
                self._on_away(away, reminder.waited)
            now = time.monotonic()
            stall.look(now, self._peers.flow_bytes)
            if away or not (silent or all(each.status is Status.SERVING for each in probes.values())):
                healthy = None
            else:
                healthy = healthy or Stall(now)
                healthy.look(now, self._peers.flow_bytes)
            if healthy is not None and healthy.exceeds(self._patience.secs):
                # Doubling keeps a congested link from being cut again and again.
                self._patience.double()
                self._steps_at_cut = self._steps_made()
                cause = "A connection is stuck, though every task answers"
                fault = connection.suspend(ConnectionLost(cause, "", call.started))
                self._peers.cut()
                raise fault
            self._remind(reminder, self._peers.describe(away), stall)
            wait = _CATCH_UP_SECS if healthy is not None and silent else 0.05 if away else _LATE_SECS

    def _look(
        self, unused: Collection[str], were_away: Collection[str]
    ) -> tuple[dict[str, Probe], dict[str, Probe]]:
        """The probes, and those that failed. While some tasks are away, the others are left in peace."""
        needed = [task for task in self._peers.needed if task not in unused]
        probes = self._peers.probe(were_away or needed)
        away = self._peers.away(probes)
        if were_away and not away:
            probes.update(self._peers.probe(task for task in needed if task not in were_away))
            unheard = {
                task: each for task, each in probes.items() if task not in were_away and not each.present
            }
            away = self._peers.away(unheard) if unheard else {}
        return probes, away

    def _remind(self, reminder: Reminder, away: str, stall: Stall) -> None:
        if away:
            reminder.remind(away)
            if reminder.waited >= self._give_up_after_secs:
                raise self._gave_up(RecoveryFailedError, away, reminder.waited)
        elif stall.exceeds(min(self._patience.secs, _LONGEST_UNTOLD_SECS)):
            reminder.remind("the cluster: its tasks are busy, or one whose address is unknown here is away")

    def _gave_up(self, error_class: type[ResilientError], away: str, waited: float) -> ResilientError:
        return error_class(
            f"{self._task} on {socket.gethostname()} waited {waited:.0f} s for {away}. Start that task or "
            "mend the network, or raise give_up_after_secs (RESILIENT_TF_GIVE_UP_AFTER_SECS)."
        )
