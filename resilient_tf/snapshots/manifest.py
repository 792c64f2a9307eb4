"""What is known of a snapshot without reading it."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import pathlib
from typing import Any, Iterable, Mapping, NamedTuple

FORMAT_VERSION = 3
SPOOL, DIRECTORY, PEERS = "spool", "directory", "peers"
"""The routes: where the layers are."""
_FILE, _POSITIONS = "snapshot.json", "positions"


class Layer(NamedTuple):
    name: str
    first: int
    end: int
    """The variable's blocks in it lie from `first` to before `end`."""


def serial_of(layer_name: str) -> int | None:
    serial = layer_name.partition("-")[0]
    return int(serial) if serial.isdigit() else None


@dataclasses.dataclass(frozen=True)
class Chain:
    """One large variable: a base with every block, and then the changed ones, oldest first."""

    base: tuple[Layer, ...]
    increments: tuple[Layer, ...]
    added: int
    """How many blocks the increments hold."""
    checksum: int
    finite: bool

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.base + self.increments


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
    route: str = SPOOL
    chains: Mapping[str, Chain] = dataclasses.field(default_factory=dict)
    """By name, the variables that are in layers, and so in neither of its own checkpoints."""

    @property
    def model(self) -> str:
        """The prefix of what the user's Saver holds. With no chains, it is a whole checkpoint."""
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
        fields = {"version": FORMAT_VERSION, **vars(self), "chains": dict(self.chains)}
        del fields["directory"]
        draft = pathlib.Path(self.directory, f"{_FILE}.partial")
        draft.write_text(json.dumps(fields, default=vars))
        draft.replace(os.path.join(self.directory, _FILE))

    @property
    def layer_names(self) -> set[str]:
        return names_in(self.chains.values())


def names_in(chains: Iterable[Chain]) -> set[str]:
    return {layer.name for chain in chains for layer in chain.layers}


def _chain(base: list[Any], increments: list[Any], **facts: Any) -> Chain:
    return Chain(tuple(map(Layer._make, base)), tuple(map(Layer._make, increments)), **facts)


def read(folder: str) -> Snapshot | None:
    try:
        return _decode(folder, pathlib.Path(folder, _FILE).read_bytes())
    except OSError:
        return None


@functools.lru_cache(maxsize=64)
def _decode(folder: str, stored: bytes) -> Snapshot | None:
    try:
        fields = json.loads(stored)
        if 1 <= fields.pop("version") <= FORMAT_VERSION and isinstance(fields["serial"], int):
            chains = {name: _chain(**each) for name, each in fields.pop("chains", {}).items()}
            return Snapshot(folder, **fields, chains=chains)
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    return None
