"""The `checkpoint` file: TensorFlow's fields, then one comment line of ours."""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import json
import re
from typing import Any, Mapping

from google.protobuf import text_format

from ...runtime.compat import CheckpointState
from .notes import FORMAT, check_format

MAX_BYTES = 16 * 2**20

_COMMENT = "# resilient_tf "


@dataclasses.dataclass(frozen=True)
class Stamp:
    """Which run made a commit, and which of its captures that was."""

    run_id: str
    run_name: str | None
    serial: int


@dataclasses.dataclass(frozen=True)
class State:
    newest: str = ""
    names: tuple[str, ...] = ()
    """Every listed checkpoint, oldest first. It includes `newest`."""
    stamp: Stamp | None = None
    committed: str | None = None
    """What `newest` was when we wrote the file."""
    times: Mapping[str, float] = dataclasses.field(default_factory=dict)
    non_finite: frozenset[str] = frozenset()
    preserved_at: float | None = None
    """The start of the current period of `keep_checkpoint_every_n_hours`."""

    @property
    def edited(self) -> bool:
        return self.committed is not None and self.committed != self.newest

    @property
    def history(self) -> tuple[str, ...]:
        """The listed names up to `newest`. Any after it are from a future that an edit gave up."""
        return self.names[: self.names.index(self.newest) + 1] if self.names else ()

    def renamed(self, old: str, new: str) -> State:
        def swap(name: Any) -> Any:
            return new if name == old else name

        return dataclasses.replace(
            self,
            newest=swap(self.newest),
            names=tuple(map(swap, self.names)),
            committed=swap(self.committed),
            times={swap(name): when for name, when in self.times.items()},
            non_finite=frozenset(map(swap, self.non_finite)),
        )

    def encode(self) -> bytes:
        fields = CheckpointState(model_checkpoint_path=self.newest, all_model_checkpoint_paths=self.names)
        text = text_format.MessageToString(fields)
        if self.committed is not None:
            comment = {
                "format": FORMAT,
                "stamp": dataclasses.asdict(self.stamp) if self.stamp else None,
                "newest": self.committed,
                "times": {name: self.times[name] for name in self.names if name in self.times},
                "non_finite": sorted(self.non_finite.intersection(self.names)),
                "preserved_at": self.preserved_at,
            }
            # Last, because scripts take the newest name from the first line.
            text += _COMMENT + json.dumps(comment) + "\n"
        return bytes(text.encode())


def decode(data: bytes, where: str) -> State | None:
    """None if the file is junk."""
    fields = CheckpointState()
    try:
        lines = [line.strip() for line in re.split(r"[\r\n]+", _as_text(data))]
        text_format.Merge("\n".join(lines), fields)
    except (ValueError, text_format.ParseError):
        return None
    newest = _last_part(fields.model_checkpoint_path)
    if not newest:
        return None
    listed = [*map(_last_part, fields.all_model_checkpoint_paths), newest]
    state = State(newest, tuple(dict.fromkeys(filter(None, listed))))
    for line in lines:
        if line.startswith(_COMMENT):
            # A mangled comment costs only what it held.
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
                return _with_comment(state, json.loads(line[len(_COMMENT) :]), where)
    return state


def _with_comment(state: State, comment: Mapping[str, Any], where: str) -> State:
    check_format(comment, where)
    stamp, preserved_at = comment["stamp"], comment["preserved_at"]
    return dataclasses.replace(
        state,
        stamp=Stamp(stamp["run_id"], stamp["run_name"], int(stamp["serial"])) if stamp else None,
        committed=str(comment["newest"]),
        times={name: float(when) for name, when in comment["times"].items()},
        non_finite=frozenset(comment["non_finite"]),
        preserved_at=None if preserved_at is None else float(preserved_at),
    )


def _as_text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _last_part(path: str) -> str:
    """Drops the directory: it may be another machine's, or that of the original of a copy."""
    name = re.split(r"[/\\]", path)[-1]
    return name if name not in (".", "..") and not re.search(r"[\x00-\x1f]", name) else ""
