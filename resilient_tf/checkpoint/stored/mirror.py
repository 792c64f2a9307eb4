"""Carries the rest of a working copy to the record: event files, the graph, the script's own files."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
import stat
import threading
import time
import uuid
from typing import Iterator

from ...log import logger, one_line
from ...storage.base import Entry, Store
from ...storage.local import LocalStore
from ...storage.patient import will_pass
from ...storage.redaction import fit_to_show, redact
from ...storage.resolver import is_shared_folder
from .names import DEFAULT_STATE_FILE, PRIVATE_PREFIX, SET_ASIDE, bundle_of, owner_of
from .notes import COPY
from .scratch import Scratch

INTERVAL_SECS = 15.0

# Whole files are sent again as they grow, so passes are spaced to take a tenth of the time at most.
_REST_PER_PASS = 9
_TRIES = 3
_TENSORFLOW_OUTPUT = re.compile(r"events\.out\.tfevents\.|graph\.pbtxt$")
_TENSORFLOW_TEMPORARY = re.compile(r"\.tmp[0-9a-f]{32}$|\.tempstate[0-9]+$|_temp(_[0-9a-f]{32})?$")


class Mirror:
    """Only adds and replaces files, and never those of a checkpoint that the record has."""

    def __init__(self, folder: str, record: Store, scratch: Scratch) -> None:
        self._local = LocalStore(folder)
        self._record = record
        self._scratch = scratch
        self._started = time.time()
        self._sent: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._failing = False

    def start(self) -> None:
        self._stopped = threading.Event()
        threading.Thread(
            target=self._run, args=(self._stopped,), name="resilient_tf-mirror", daemon=True
        ).start()

    def stop(self) -> None:
        self._stopped.set()

    def sync(self) -> None:
        """One pass. It warns instead of raising, and what it missed is due in the next."""
        with self._lock:
            failure = None
            for _ in range(_TRIES):
                failure = self._pass()
                if failure is None or isinstance(failure, TimeoutError) or will_pass(failure) is False:
                    break
            if failure is not None and not self._failing:
                logger.warning(
                    "Not every file in %s has reached %s (%s).",
                    self._local.url,
                    redact(self._record.url),
                    one_line(fit_to_show(failure)),
                )
            self._failing = failure is not None

    def _run(self, stopped: threading.Event) -> None:
        # Sooner at first, so that a run which dies young still leaves its graph.
        rest = interval = INTERVAL_SECS / 16
        while not stopped.wait(rest):
            began = time.monotonic()
            self.sync()
            interval = min(2 * interval, INTERVAL_SECS)
            rest = max(interval, 0 if self._failing else (time.monotonic() - began) * _REST_PER_PASS)

    def _pass(self) -> Exception | None:
        failure = None
        listings: dict[str, dict[str, Entry]] = {}
        try:
            for name in self._files():
                try:
                    self._send_if_changed(name, listings)
                except Exception as error:
                    if will_pass(error):
                        raise
                    # One bad file must not hold back the others.
                    if os.path.exists(self._local.locate(name)):
                        failure = error
        except Exception as error:
            return error
        return failure

    def _files(self) -> Iterator[str]:
        top = self._local.list()
        state_files = {DEFAULT_STATE_FILE, *COPY.state_files(top)}
        copies = {name for each in state_files for name in COPY.read(self._local, each).get("copies", ())}
        if is_shared_folder(self._local.url):
            yield from (entry.name for entry in top if _TENSORFLOW_OUTPUT.match(entry.name))
            return
        yield from self._walk(
            "",
            [
                entry
                for entry in top
                if entry.name not in (*state_files, SET_ASIDE)
                and not {owner_of(entry.name), entry.name.rpartition(".")[0]} & copies
            ],
        )

    def _walk(self, folder: str, entries: list[Entry]) -> Iterator[str]:
        # An index or a `checkpoint` file follows what it refers to.
        for entry in sorted(entries, key=lambda each: (each.name == DEFAULT_STATE_FILE, each.name)):
            name = posixpath.join(folder, entry.name)
            path = self._local.locate(name)
            if entry.name.startswith(PRIVATE_PREFIX) or _TENSORFLOW_TEMPORARY.search(entry.name):
                continue
            if not entry.is_folder:
                yield name
            elif not os.path.islink(path) and path != self._record.url and os.access(path, os.R_OK):
                inside = self._local.list(name)
                if not COPY.state_files(inside):  # Another run's working copy has its own mirror.
                    yield from self._walk(name, inside)

    def _send_if_changed(self, name: str, listings: dict[str, dict[str, Entry]]) -> None:
        path = self._local.locate(name)
        facts = os.stat(path)
        version = (facts.st_size, facts.st_mtime_ns)
        if not stat.S_ISREG(facts.st_mode) or self._sent.get(name) == version:
            return
        folder, filename = posixpath.split(name)
        is_checkpoint = not folder and (bundle_of(filename) or filename.endswith(".meta"))
        if is_checkpoint or (name not in self._sent and facts.st_mtime < self._started):
            if folder not in listings:
                listings[folder] = {entry.name: entry for entry in self._record.list(folder)}
            there = listings[folder].get(filename)
            if there and name not in self._sent and (is_checkpoint or _is_as_new(there, filename, facts)):
                if not is_checkpoint:
                    self._sent[name] = version
                return
        # A copy holds still while it is sent and checksummed.
        self._scratch.prepare()
        still = self._scratch.path("mirror", uuid.uuid4())
        try:
            shutil.copyfile(path, still)
            self._record.upload(still, name)
        finally:
            LocalStore(os.path.dirname(still)).remove(os.path.basename(still))
        self._sent[name] = version


def _is_as_new(there: Entry, filename: str, here: os.stat_result) -> bool:
    """For a file that an earlier process left here, and that another machine may have replaced since."""
    if "tfevents" in filename:
        return there.size >= here.st_size
    return there.modified is not None and there.modified >= here.st_mtime
