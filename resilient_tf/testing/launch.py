"""What a newly forked process does to become a task."""

from __future__ import annotations

import dataclasses
import faulthandler
import functools
import io
import os
import signal
import sys
from typing import Callable

from .. import events, telemetry
from ..log import one_line
from .disks import Disk
from .hosts import Host
from .journal import Gate, Journal
from .programs import Function, Place, Script

SHOW_STACKS = signal.SIGUSR2


@dataclasses.dataclass(frozen=True)
class Launch:
    program: Function | Script
    place: Place
    disk: Disk
    environment: dict[str, str]
    import_path: list[str]
    log_path: str
    journal_path: str
    gate_path: str | None
    """None leaves the steps unwatched."""
    setup: Callable[[], None] | None
    host: Host | None

    def become_task(self) -> None:
        self._redirect_output()
        faulthandler.enable()
        faulthandler.register(SHOW_STACKS)
        # A test runner that was started in the background hands down an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.environ.clear()
        os.environ.update(self.environment)
        _reread_fsspec_settings()
        sys.path[:] = self.import_path
        sys.modules["numpy"].random.seed()
        if self.host:
            self.host.enter()
        self.disk.enter()
        journal = Journal(self.journal_path)
        telemetry.process_sinks.append(functools.partial(self._note_batches, journal))
        if self.gate_path:
            from .observer import watch_steps

            watch_steps(journal, Gate(self.gate_path))
        try:
            if self.setup:
                self.setup()
            self.program._run(self.place, journal)
        except (Exception, KeyboardInterrupt) as error:
            journal.write("error", one_line(error, limit=2000))
            raise

    def _note_batches(self, journal: Journal, event: events.Event) -> None:
        # The chief also gets the workers' events.
        is_forwarded = (
            event.task.startswith("/job:") and event.task != f"/job:{self.place.job}/task:{self.place.index}"
        )
        if event.kind in (events.START, events.RECOVERY, events.INPUT) and not is_forwarded:
            journal.write("batches", (event.batches_repeated, event.batches_skipped))

    def _redirect_output(self) -> None:
        with open(self.log_path, "ab") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
                if isinstance(stream, io.TextIOWrapper):
                    stream.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")


def _reread_fsspec_settings() -> None:
    """fsspec reads them when it is imported, which may have been before this task had its environment."""
    config = sys.modules.get("fsspec.config")
    if config is not None:
        config.conf.clear()
        config.set_conf_files(os.environ.get("FSSPEC_CONFIG_DIR", config.default_conf_dir), config.conf)
        config.set_conf_env(config.conf, os.environ)
