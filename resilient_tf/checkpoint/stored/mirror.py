"""Keeps a working copy's other files in line with the record, in the background. One for each folder."""

from __future__ import annotations

import os
import threading
import time

from ...calls import spawn
from ...log import logger, one_line
from ...policy import RetryPolicy
from ...storage.base import Store
from ...storage.deadline import Deadline
from ...storage.patient import PatientStore
from ...storage.redaction import fit_to_show, redact
from ...storage.verdicts import will_pass
from .catalog import Catalog
from .scratch import Scratch
from .sync import Fetching, Sync

INTERVAL_SECS = {Fetching.NOTHING: 15.0, Fetching.SMALL_FILES: 30.0, Fetching.EVERYTHING: 5.0}
READER = "reader"
"""The user of a mirror that only looks checkpoints up. A session knows better what its task needs."""

_FIRST_INTERVAL_SECS = 1.0
# Whole files are sent again as they grow, so passes are spaced to take a tenth of the time at most.
_REST_PER_PASS = 9
_TRIES = 3
_LAST_PASS_SECS = 60.0


class Mirror:
    """It runs for as long as it has users."""

    def __init__(self, folder: str, record: Store, scratch: Scratch) -> None:
        self._folder, self._shown_url = folder, redact(record.url)
        self._sync = Sync(folder, record, scratch, _committed)
        self._users: dict[object, Fetching] = {}
        self._users_lock, self._pass_lock = threading.Lock(), threading.Lock()
        self._stopped = threading.Event()
        self._failing = False

    def join(self, user: object, fetching: Fetching) -> bool:
        """Returns whether the user is new."""
        with self._users_lock:
            if not self._users:
                self._stopped = stopped = threading.Event()
                spawn("mirror", lambda: self._run(stopped))
            is_new = user not in self._users
            self._users = {**self._users, user: fetching}
            return is_new

    def leave(self, user: object) -> None:
        with self._users_lock:
            self._users = {each: fetching for each, fetching in self._users.items() if each != user}
            if not self._users:
                self._stopped.set()

    def sync(self, fetching: Fetching | None = None, checkpoints: bool = True) -> Exception | None:
        """One pass. A failure is logged and returned. What it missed is due in the next."""
        with self._pass_lock:
            failure = None
            for _ in range(_TRIES):
                try:
                    self._sync.run(self._fetching if fetching is None else fetching, checkpoints)
                    failure = None
                except Exception as error:
                    failure = error
                if failure is None or isinstance(failure, TimeoutError) or will_pass(failure) is False:
                    break
            if failure is not None and not self._failing:
                self._warn(one_line(fit_to_show(failure)))
            self._failing = failure is not None
            return failure

    def last_sync(self, fetching: Fetching) -> None:
        """Sends and deletes, and fetches nothing large, for a task that is about to end."""
        try:
            Deadline(_LAST_PASS_SECS).run(lambda: self.sync(min(fetching, Fetching.SMALL_FILES)))
        except TimeoutError as error:
            self._warn(str(error))

    @property
    def _fetching(self) -> Fetching:
        users = self._users
        of_sessions = [fetching for user, fetching in users.items() if user != READER]
        return max(of_sessions or users.values(), default=Fetching.NOTHING)

    def _run(self, stopped: threading.Event) -> None:
        # Sooner at first, so that a run which dies young still leaves its graph.
        rest = interval = min(_FIRST_INTERVAL_SECS, *INTERVAL_SECS.values())
        while not stopped.wait(rest):
            began = time.monotonic()
            self.sync()
            interval = min(2 * interval, INTERVAL_SECS[self._fetching])
            rest = max(interval, 0 if self._failing else (time.monotonic() - began) * _REST_PER_PASS)

    def _warn(self, cause: str) -> None:
        logger.warning("Not every file in %s is in line with %s (%s).", self._folder, self._shown_url, cause)


def _committed(record: Store, state_file: str) -> set[str]:
    state = Catalog(PatientStore(record, RetryPolicy(give_up_after_secs=0)), state_file).state
    return {*state.names, *state.times} if state else set()


_mirrors: dict[tuple[int, str, str], Mirror] = {}


def mirror_of(folder: str, record: Store, scratch: Scratch) -> Mirror:
    return _mirrors.setdefault((os.getpid(), folder, record.url), Mirror(folder, record, scratch))
