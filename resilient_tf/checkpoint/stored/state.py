"""The `checkpoint` file, and what we know besides about the checkpoints that it lists."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from typing import Any, Mapping

from google.protobuf import descriptor_pb2, message_factory, text_format

from .notes import check_format

MAX_BYTES = 16 * 2**20

# Format 1 kept our facts in the file itself, after this.
_COMMENT = "# resilient_tf "


def _message_class() -> Any:
    """The two fields that we use. TensorFlow's own class would cost a listing seconds of imports."""
    file = descriptor_pb2.FileDescriptorProto(name="resilient_tf.proto", package="resilient_tf")
    fields, kinds = file.message_type.add(name="CheckpointState").field, descriptor_pb2.FieldDescriptorProto
    fields.add(name="model_checkpoint_path", number=1, type=kinds.TYPE_STRING, label=kinds.LABEL_OPTIONAL)
    fields.add(
        name="all_model_checkpoint_paths", number=2, type=kinds.TYPE_STRING, label=kinds.LABEL_REPEATED
    )
    return message_factory.GetMessages([file])["resilient_tf.CheckpointState"]


CheckpointState = _message_class()


@dataclasses.dataclass(frozen=True)
class Stamp:
    """Which run made a commit, and which of its captures that was."""

    run_id: str
    run_name: str | None
    serial: int


def is_renamed(stamp: Stamp | None, run_name: str | None) -> bool:
    """Whether a run of this name starts afresh in a directory with this stamp."""
    return stamp is not None and run_name not in (None, stamp.run_name)


@dataclasses.dataclass(frozen=True)
class State:
    """A name with a slash is the whole path of a checkpoint in another directory."""

    newest: str = ""
    listed: tuple[str, ...] = ()
    """`all_model_checkpoint_paths`, oldest first. A file that was written by hand may leave `newest` out."""
    stamp: Stamp | None = None
    committed: str | None = None
    """What `newest` was when we wrote the file."""
    times: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """When each checkpoint that is still there was committed, listed or not."""
    non_finite: frozenset[str] = frozenset()
    preserved_at: float | None = None
    """The start of the current period of `keep_checkpoint_every_n_hours`."""
    extra: frozenset[str] = frozenset()
    """Checkpoints that stock would not have, which go once a later one takes their place."""
    abandoned: frozenset[str] = frozenset()
    """Checkpoints from a future that a rollback gave up."""

    @property
    def names(self) -> tuple[str, ...]:
        """Every checkpoint that the file mentions."""
        return self.listed if self.newest in (*self.listed, "") else (*self.listed, self.newest)

    @property
    def edited(self) -> bool:
        return self.committed is not None and self.committed != self.newest

    @property
    def history(self) -> tuple[str, ...]:
        """The names up to `newest`. Any after it are from a future that an edit gave up."""
        return self.names[: self.names.index(self.newest) + 1] if self.names else ()

    def with_facts_of(self, other: State) -> State:
        return dataclasses.replace(other, newest=self.newest, listed=self.listed)

    def naming(self, name: str, instead_of: str) -> State:
        listed = tuple(name if each == instead_of else each for each in self.listed)
        return State(name if self.newest == instead_of else self.newest, listed)

    def encode(self) -> bytes:
        """Stock's lines and no others, since scripts parse them."""
        fields = CheckpointState(
            model_checkpoint_path=self.newest or None, all_model_checkpoint_paths=self.listed
        )
        return bytes(text_format.MessageToString(fields).encode())

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return {
            key: sorted(value) if isinstance(value, frozenset) else value for key, value in fields.items()
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> State:
        stamp, committed, preserved_at = fields["stamp"], fields["committed"], fields["preserved_at"]
        return cls(
            str(fields["newest"]),
            tuple(fields.get("listed", ())),
            Stamp(stamp["run_id"], stamp["run_name"], int(stamp["serial"])) if stamp else None,
            None if committed is None else str(committed),
            {name: float(when) for name, when in fields["times"].items()},
            frozenset(fields["non_finite"]),
            None if preserved_at is None else float(preserved_at),
            frozenset(fields.get("extra", ())),
            frozenset(fields.get("abandoned", ())),
        )


def decode(data: bytes, where: str) -> State:
    """The paths come as the file spells them. Junk raises `ValueError`, which says what is wrong."""
    lines = [line.strip() for line in data.decode(json.detect_encoding(data)).splitlines()]
    try:
        fields = text_format.Merge("\n".join(lines), CheckpointState(), allow_unknown_field=True)
    except text_format.ParseError as error:
        raise ValueError(str(error)) from None
    if not fields.model_checkpoint_path:
        raise ValueError("it has no model_checkpoint_path")
    state = State(fields.model_checkpoint_path, tuple(fields.all_model_checkpoint_paths))
    for line in lines:
        if line.startswith(_COMMENT):
            # A mangled comment costs only what it held.
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
                comment = json.loads(line[len(_COMMENT) :])
                check_format(comment, where)
                return state.with_facts_of(State.from_json({**comment, "committed": comment["newest"]}))
    return state
