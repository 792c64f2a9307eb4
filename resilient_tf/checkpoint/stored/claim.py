"""Which chief may write to a directory. No store offers a lock, so the last to claim it wins."""

from __future__ import annotations

import os
import socket
import uuid
from typing import Any

from ...errors import CheckpointDirUnreachableError
from ...storage.base import Store
from ...storage.redaction import redact
from ...storage.resolver import origin
from .notes import OWNER

# The sessions of one process are one script, whose commits take turns.
_tokens_here: set[str] = set()
os.register_at_fork(after_in_child=_tokens_here.clear)


class SupersededError(CheckpointDirUnreachableError):
    """A newer chief has taken the directory."""


class Claim:
    """`typed` is the local path that was resolved to this directory, if there was one."""

    def __init__(self, state_file: str, typed: str | None) -> None:
        self._state_file = state_file
        self._typed, self._origin = typed, typed and origin(typed)
        self._token = uuid.uuid4().hex
        self.directory_id = uuid.uuid4().hex
        """Lasts through every run in the directory, until the directory is wiped."""

    def prepare(self, store: Store) -> bool:
        """Learns what the last owner knew, and returns whether there was one.

        It refuses a directory that another path resolves to.
        """
        last = OWNER.read(store, self._state_file)
        if self._origin and last.get("origin") not in (None, self._origin):
            raise CheckpointDirUnreachableError(
                f"{self._origin!r} and {last['origin']!r} both resolve to {redact(store.url)}, and the "
                "second has used it. Choose another directory name or another root. If both mean the same "
                "run, give the URL itself as the directory."
            )
        self._typed, self._origin = self._typed or last.get("typed"), self._origin or last.get("origin")
        self.directory_id = last.get("directory_id", self.directory_id)
        return "directory_id" in last

    def take(self, store: Store) -> None:
        _tokens_here.add(self._token)
        OWNER.write(
            store,
            self._state_file,
            chief=self._token,
            host=socket.gethostname(),
            pid=os.getpid(),
            origin=self._origin,
            typed=self._typed,
            directory_id=self.directory_id,
        )

    def check(self, store: Store) -> None:
        owner: dict[str, Any] = OWNER.read(store, self._state_file)
        if owner.get("chief") == self._token:
            return
        if owner and owner.get("chief") not in _tokens_here:
            raise SupersededError(
                f"A newer chief (process {owner.get('pid')} on {owner.get('host')}) has taken over "
                f"{redact(store.url)}, so this one (process {os.getpid()} on {socket.gethostname()}) saves "
                "no more. Run one chief for each directory."
            )
        self.take(store)
