"""The tasks' disks: one for all, or one each that appears at the same path."""

from __future__ import annotations

import dataclasses
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import linux

_OWN_DIRECTORY = "/proc/self/cwd"


@functools.lru_cache(maxsize=None)
def can_mount() -> bool:
    trial = "import runpy, sys; runpy.run_path(sys.argv[1])['mount_privately'](sys.argv[2], sys.argv[2])"
    command = [sys.executable, "-IS", "-c", trial, linux.__file__, tempfile.gettempdir()]
    return subprocess.run(command, stderr=subprocess.DEVNULL).returncode == 0


@dataclasses.dataclass(frozen=True)
class Disk:
    """Holds a task's working directory and, in `tmp`, its temporary directory."""

    real: Path
    seen_as: str

    def prepare(self) -> None:
        (self.real / "tmp").mkdir(parents=True, exist_ok=True)

    def wipe(self) -> None:
        # The directory itself stays, because a running task stands in it.
        for entry in self.real.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        self.prepare()

    def enter(self) -> None:
        if self.seen_as in (_OWN_DIRECTORY, str(self.real)):
            os.chdir(self.real)
        else:
            linux.mount_privately(str(self.real), self.seen_as)
            os.chdir(self.seen_as)
        os.environ["TMPDIR"] = os.path.join(self.seen_as, "tmp")
        tempfile.tempdir = None


def make_disk(directory: Path, owner: str, private: bool) -> Disk:
    common = directory / "disk"
    common.mkdir(exist_ok=True)
    if private:
        disk = Disk(directory / "disks" / owner, str(common) if can_mount() else _OWN_DIRECTORY)
    else:
        disk = Disk(common, str(common))
    disk.prepare()
    return disk
