"""What checkpoints and their files are called."""

from __future__ import annotations

import posixpath
import re
import time
import uuid

DEFAULT_STATE_FILE = "checkpoint"
INDEX = ".index"
META = ".meta"
PRIVATE_PREFIX = ".resilient_tf."
SET_ASIDE = "set-aside"

_SPARE = ".spare"
_STEP = re.compile(r"-([0-9]+)(?:-\?{5}-of-[0-9]{5})?$")
_BUNDLE_FILE = re.compile(r"(.*?)(?:\.index|\.data-[0-9]{5,}-of-[0-9]{5,})")
_V1_SHARD = re.compile(r"-[0-9]{5}(?=-of-[0-9]{5}$)")


def check_plain(name: str, what: str) -> str:
    if not isinstance(name, str) or name in ("", ".", "..") or re.search(r"[/\\\x00-\x1f]", name):
        raise ValueError(f"{what} is {name!r}. Give a file name with no directory part.")
    return name


def step_of(name: str) -> int | None:
    match = _STEP.search(name)
    return int(match.group(1)) if match else None


def _split_step(name: str) -> tuple[str, str]:
    match = _STEP.search(name)
    return (name[: match.start()], match.group(0)) if match else (name, "")


def spare_for(name: str) -> str:
    """A second name with the same step, used while `name` is being replaced."""
    base, step = _split_step(name)
    return base + _SPARE + step


def without_spare(name: str) -> str:
    base, step = _split_step(name)
    return base[: -len(_SPARE)] + step if base.endswith(_SPARE) else name


def prefix_of(name: str) -> str:
    """The name without its step, as the script gave it to `Saver.save`."""
    return _split_step(without_spare(name))[0]


def is_elsewhere(name: str) -> bool:
    return "/" in name


def new_set_aside_folder() -> str:
    when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    return posixpath.join(SET_ASIDE, f"{when}-{uuid.uuid4().hex[:6]}")


def bundle_of(filename: str) -> str | None:
    """The checkpoint whose index or data this file is. A prefix that ends in a slash leaves it no name."""
    match = _BUNDLE_FILE.fullmatch(filename)
    return match.group(1) if match else None


def shard_count(filename: str) -> int:
    """How many data files the checkpoint of this one has. 0 for any other file."""
    match = re.search(r"\.data-[0-9]{5,}-of-([0-9]{5,})$", filename)
    return int(match.group(1)) if match else 0


def owner_of(filename: str) -> str:
    """The checkpoint that the file would belong to. One in the V1 format is named by a file or a pattern."""
    if filename.endswith(META):
        return filename[: -len(META)]
    bundle = bundle_of(filename)
    return _V1_SHARD.sub("-?????", filename) if bundle is None else bundle
