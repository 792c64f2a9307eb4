"""What is known of a snapshot without reading it."""

from __future__ import annotations

import dataclasses
import json
import os
import pathlib

FORMAT_VERSION = 2
_FILE, _POSITIONS = "snapshot.json", "positions"


@dataclasses.dataclass(frozen=True)
class Snapshot:
    directory: str
    run_id: str
    serial: int
    signature: str
    step: int | None
    finite: bool
    weights_finite: bool
    trained: bool = True
    """False if the script's warm start may still be to come."""
    load: int = 0
    """The id of the load that it descends from."""
    parent: int = 0
    """The serial of the last commit before it."""

    @property
    def model(self) -> str:
        """The prefix of what the user's Saver holds. Published, it is a checkpoint."""
        return os.path.join(self.directory, "model")

    @property
    def remainder(self) -> str:
        return os.path.join(self.directory, "remainder")

    def read_positions(self) -> bytes | None:
        path = pathlib.Path(self.directory, _POSITIONS)
        return path.read_bytes() if path.exists() else None

    def write_positions(self, positions: bytes | None) -> None:
        if positions is not None:
            pathlib.Path(self.directory, _POSITIONS).write_bytes(positions)

    def seal(self) -> None:
        """Written last: a directory without it is debris."""
        fields = dataclasses.asdict(self)
        del fields["directory"]
        with open(os.path.join(self.directory, _FILE), "w") as file:
            json.dump({"version": FORMAT_VERSION, **fields}, file)


def read(folder: str) -> Snapshot | None:
    try:
        with open(os.path.join(folder, _FILE)) as file:
            fields = json.load(file)
        if 1 <= fields.pop("version") <= FORMAT_VERSION and isinstance(fields["serial"], int):
            return Snapshot(folder, **fields)
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        pass
    return None
