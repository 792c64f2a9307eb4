"""What the parameter servers remember about a run, apart from its weights."""

from __future__ import annotations

import dataclasses
import json
from typing import Any, Mapping, TypeVar

from ..errors import ResilientError

FORMAT_VERSION = 1

LOADING = "loading"
REGROUPING = "regrouping"
READY = "ready"
FINISHED = "finished"
INTERRUPTED = "interrupted"

R = TypeVar("R", "Marker", "Slot")


@dataclasses.dataclass(frozen=True)
class Marker:
    """One on each parameter server. Only the chief writes it."""

    state: str
    run_id: str
    load: int
    """Names the restore or initialisation that the weights descend from."""
    generation: int
    """Rises whenever every worker has to set up again."""
    term: int
    """Rises with each chief session, so that an older one knows that it was replaced."""
    first_generation: int = 1
    """Slots from before this generation belong to an earlier job on the same servers."""
    was_ready: bool = False
    """Whether this run has ever been ready to train."""
    loaded_step: int | None = None
    load_continues: bool = False
    """Whether what was loaded holds training that the script's own start-up must not overwrite."""
    honoured_edit: str | None = None
    """The checkpoint that an edit of the `checkpoint` file named, if this run began there."""
    absent: tuple[str, ...] = ()
    """The workers that may still have been in a step when the tokens were last drained."""
    directory: str = ""
    run_name: str | None = None
    signature: str = ""
    coupled: bool = False
    chief: str = ""
    chief_incarnation: str = ""
    follows: str = ""
    """The id of the finished run that this one replaced."""
    chief_exited: bool = False
    warm_start_done: bool | None = None
    """Whether the chief is past all that its script writes before training. Older releases leave it out."""
    restoring: bool = False
    """Whether the script's own restore or a redo is under way. The servers may hold parts of two models."""
    committed: int = 0
    """The serial of a commit that the directory has held."""


@dataclasses.dataclass(frozen=True)
class Slot:
    """One for each worker, on the first parameter server. Only that worker writes it."""

    joined: int = 0
    """The generation whose set-up it last began."""
    wants: int = 0
    """The generation that it waits for, having left its step. Above the marker's, it asks for a regroup."""
    left: bool = False
    incarnation: str = ""
    """That of its process, if it joined while the run's chief was alive."""


@dataclasses.dataclass(frozen=True)
class View:
    """What one look at the servers showed."""

    markers: Mapping[str, Marker | None]
    slots: Mapping[str, Slot]
    step: int | None = None
    events: Mapping[int, bytes] = dataclasses.field(default_factory=dict)
    """The workers' events, on their way to the chief."""

    @property
    def empty(self) -> list[str]:
        """The servers that hold no marker."""
        return [host for host, marker in self.markers.items() if marker is None]


def members(slots: Mapping[str, Slot], marker: Marker) -> dict[str, Slot]:
    """The workers that have taken part in this job."""
    return {task: slot for task, slot in slots.items() if slot.joined >= marker.first_generation}


def encode(record: Marker | Slot) -> str:
    return json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(record)})


def decode(kind: type[R], text: bytes) -> R:
    fields: dict[str, Any] = json.loads(text)
    if fields["version"] > FORMAT_VERSION:
        raise ResilientError(
            f"The parameter servers hold a run in marker format {fields['version']}, and this task reads "
            f"{FORMAT_VERSION}. Install the same release of resilient_tf on every task."
        )
    fields = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
    return kind(
        **{field.name: fields[field.name] for field in dataclasses.fields(kind) if field.name in fields}
    )
