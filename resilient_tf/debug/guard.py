"""Cuts a run's watches down to what the disk can take. TensorFlow aborts the process if a dump fails."""

from __future__ import annotations

import os
import socket
from typing import Any, Sequence

from ..log import logger
from ..runtime import compat_debug
from .estimate import Dump, Estimate, estimate
from .remote import try_other_tasks
from .room import Room, measure_room, shortage

BYTE_LIMIT_VARIABLE = "TFDBG_DISK_BYTES_LIMIT"
_STOCK_BYTE_LIMIT = 100 << 30
_FILE_URL = "file://"
_WILDCARD = "*"
_WILDCARD_FACTOR = 2
"""The wildcard also watches the nodes that TensorFlow adds, such as each tensor received from a PS."""
_HEADROOM_FACTOR = 2
"""Other threads and tasks may be dumping to the same disk, so a run takes half of what is free at most."""
_METADATA_FILES = 4
_USUAL_BLOCK_BYTES = 4096
_DEVICE_FOLDER_CHARS = 100
_NAME_SLACK_CHARS = 16


def require_some_room(directory: str) -> None:
    """Raises `DebugDumpError` unless the few files that precede any dump will fit."""
    room = measure_room(directory, _METADATA_FILES, 1 << 16)
    _require(directory, room, _METADATA_FILES, _METADATA_FILES * room.block_bytes)


def _require(directory: str, room: Room, files: int, size: int) -> None:
    for needed, allowance, unit in ((files, room.files, "files"), (size, room.bytes, "bytes")):
        if needed * _HEADROOM_FACTOR > allowance.amount:
            detail = f"{allowance.amount:,} {unit} are left, and a run needs {needed * _HEADROOM_FACTOR:,}"
            raise shortage(directory, allowance.resource, detail)


class _Bill:
    """The files and bytes of a set of dumps, with their folders."""

    def __init__(self, plan: Estimate, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._folders: set[tuple[str, str]] = set()
        self.files = _METADATA_FILES + 2 * len(plan.tasks)
        self.bytes = self.files * block_bytes + plan.graph_bytes

    def _new_folders(self, dump: Dump) -> set[tuple[str, str]]:
        ends = [index for index, char in enumerate(dump.path) if char == "/"]
        return {(dump.task, dump.path[:end]) for end in ends} - self._folders

    def with_dump(self, dump: Dump) -> tuple[int, int]:
        folders = len(self._new_folders(dump))
        blocks = folders + dump.files * -(-dump.file_bytes // self._block_bytes)
        return self.files + folders + dump.files, self.bytes + blocks * self._block_bytes + dump.graph_bytes

    def add(self, dump: Dump) -> None:
        self.files, self.bytes = self.with_dump(dump)
        self._folders |= self._new_folders(dump)


def _total(plan: Estimate, dumps: Sequence[Dump], block_bytes: int) -> tuple[int, int]:
    bill = _Bill(plan, block_bytes)
    for dump in dumps:
        bill.add(dump)
    return bill.files, bill.bytes


def _lacking(room: Room, files: int, size: int) -> str | None:
    if files * _HEADROOM_FACTOR > room.files.amount:
        return room.files.resource
    return room.bytes.resource if size * _HEADROOM_FACTOR > room.bytes.amount else None


def _obstacle(directory: str, room: Room, dump: Dump) -> str | None:
    """What rules the dump out, however empty the disk."""
    path = os.fsencode(f"{directory}/{dump.path}")
    longest_name = max(map(len, dump.path.split("/"))) + _NAME_SLACK_CHARS
    if longest_name > room.longest_name or len(path) + _DEVICE_FOLDER_CHARS > room.longest_path:
        return "path length"
    return "file size allowance" if dump.file_bytes > room.file_bytes else None


class Guard:
    """Looks at the watched runs of one wrapper or hook."""

    def __init__(self) -> None:
        self._warned_of: set[str] = set()

    def fit(self, run_options: Any, session: Any, fetches: Any, feed_dict: Any) -> None:
        """Removes the watches that do not fit. Raises `DebugDumpError` if none does.

        `fetches` is None if they are not all known.
        """
        watches = run_options.debug_options.debug_tensor_watch_opts
        for url in sorted(
            {url for watch in watches for url in watch.debug_urls if url.startswith(_FILE_URL)}
        ):
            directory = url[len(_FILE_URL) :]
            ours = [watch for watch in watches if url in watch.debug_urls]
            plan = estimate(ours, session.graph, fetches, feed_dict)
            has_wildcard = any(watch.node_name == _WILDCARD for watch in ours)
            chosen = self._choose(directory, plan, has_wildcard)
            target = compat_debug.target_of(session)
            if target:
                dumps = plan.dumps if chosen is None else chosen
                sizes = {
                    task: _total(plan, [dump for dump in dumps if dump.task == task], _USUAL_BLOCK_BYTES)[1]
                    for task in plan.tasks
                }
                try_other_tasks(target, directory, sizes)
            if chosen is not None:
                kept = [watch for watch in watches if url not in watch.debug_urls] + [d.watch for d in chosen]
                copies = [type(watch).FromString(watch.SerializeToString()) for watch in kept]
                del watches[:]
                watches.extend(copies)

    def _choose(self, directory: str, plan: Estimate, has_wildcard: bool) -> list[Dump] | None:
        """The dumps to keep, or None for everything that was asked for."""
        files, size = _total(plan, plan.dumps, _USUAL_BLOCK_BYTES)
        if has_wildcard:
            files, size = files * _WILDCARD_FACTOR + plan.hidden_files, size * _WILDCARD_FACTOR
            size += plan.hidden_files * _USUAL_BLOCK_BYTES
        room = measure_room(directory, files * _HEADROOM_FACTOR, size * _HEADROOM_FACTOR)
        if plan.hidden_files or any(dump.is_guess for dump in plan.dumps):
            _limit_stock_bytes(room)

        bill = _Bill(plan, room.block_bytes)
        _require(directory, room, bill.files, bill.bytes)
        if plan.graph_bytes + sum(dump.graph_bytes for dump in plan.dumps) > room.file_bytes:
            raise shortage(directory, "file size allowance", f"a file may have {room.file_bytes:,} bytes")
        if len(os.fsencode(directory)) + 2 * _DEVICE_FOLDER_CHARS > room.longest_path:
            raise shortage(directory, "path length", f"a path may have {room.longest_path} characters")

        chosen, lacking = [], set()
        # Only floats can hold a NaN, and small ones show it as well as large ones.
        for dump in sorted(plan.dumps, key=lambda dump: (not dump.is_float, dump.files * dump.file_bytes)):
            resource = _obstacle(directory, room, dump) or _lacking(room, *bill.with_dump(dump))
            if resource:
                lacking.add(resource)
            else:
                bill.add(dump)
                chosen.append(dump)
        if lacking and not chosen:
            raise shortage(directory, min(lacking), "not one watched tensor fits")
        lacking.update(filter(None, [_lacking(room, files, size)]))
        if not lacking:
            return None
        if lacking - self._warned_of:
            self._warned_of |= lacking
            logger.warning(
                "tfdbg is short of %s in %s on %s (%s files and %s bytes are left). It dumps %d of the %d "
                "watched tensors, and none of TensorFlow's internal ones. Dump elsewhere, or watch less.",
                " and ".join(sorted(lacking)),
                directory,
                socket.gethostname(),
                f"{room.files.amount:,}" if room.files.amount < 2**62 else "any number of",
                f"{room.bytes.amount:,}",
                len(chosen),
                len(plan.dumps),
            )
        return chosen


def _limit_stock_bytes(room: Room) -> None:
    """Makes a tensor that is far larger than we guessed fail the step, rather than abort the process.

    TensorFlow reads this limit once, at the first dump in the process.
    """
    limit = room.bytes.amount * 3 // 4
    if 0 < limit < _STOCK_BYTE_LIMIT:
        os.environ.setdefault(BYTE_LIMIT_VARIABLE, str(limit))
