"""Brings checkpoint files on this machine into the cluster. No server needs a disk."""

from __future__ import annotations

import collections
import contextlib
import functools
import socket
from typing import Any, Callable, Iterable, Mapping

from ..calls import in_parallel
from ..errors import CheckpointCorruptError
from ..options import Options
from ..runtime import graphs
from ..runtime.compat import tf
from ..runtime.connection import Connection
from ..runtime.model import Model
from ..storage.redaction import redact
from . import slices
from .bundle import Box, BundleError, MissingFileError, Reader, open_checkpoint
from .bundle.tensors import volume
from .capture import Transfers
from .direct_reads import read_on_server
from .layout import Assignment, Entry, assignments, built_in_prefixes
from .lookup import literal_prefix, local_prefix


def check_fit(parts: Iterable[Assignment], reader: Reader) -> None:
    """Raises what stock raises if the checkpoint does not fit the graph, but before anything is written."""
    for entry in (entry for part in parts for entry in part.entries):
        stored = reader.tensors.get(entry.key)
        if stored is None:
            raise tf.errors.NotFoundError(
                None,
                None,
                f"Key {entry.key} not found in checkpoint {reader.prefix}. The graph has changed since it "
                "was written: restore with a Saver of the old variables, or train in another directory.",
            )
        shape = entry.full_shape or (entry.variable.shape if entry.variable else None)
        dtype = entry.tensor.dtype.base_dtype
        if stored.dtype != dtype or shape not in (None, stored.shape):
            raise tf.errors.InvalidArgumentError(
                None,
                None,
                f"{entry.key} is {stored.dtype.name} {list(stored.shape)} in checkpoint {reader.prefix}, "
                f"but {dtype.name} {list(stored.shape if shape is None else shape)} in the graph. Restore "
                "into the graph that wrote it, or train in another directory.",
            )
        if not reader.covers(entry.key, entry.box):
            raise tf.errors.InvalidArgumentError(
                None,
                None,
                f"Checkpoint {reader.prefix} holds only some partitions of {entry.key}, and not all that the "
                "graph asks for. Restore with the partitioner that wrote it.",
            )


def is_in(part: Assignment, reader: Reader) -> bool:
    return all(entry.key in reader.tensors for entry in part.entries)


def keys_of(parts: Iterable[Assignment]) -> set[str]:
    return {entry.key for part in parts for entry in part.entries}


def damaged(prefix: str, error: BundleError) -> CheckpointCorruptError:
    return CheckpointCorruptError(
        f"{socket.gethostname()} cannot restore {redact(prefix)}: {error} Restore another checkpoint; "
        "`resilient-tf checkpoints --verify` shows which are good."
    )


def restore(
    connection: Connection,
    transfers: Transfers,
    parts: list[Assignment],
    reader: Reader,
    before_write: Callable[[], None] = lambda: None,
) -> None:
    """`before_write` may call off what is left, by raising."""
    check_fit(parts, reader)
    by_task = collections.defaultdict(list)
    native = [part for part in parts if part.needs_files or connection.in_process]
    for part in parts:
        if not (part.needs_files or connection.in_process):
            by_task[graphs.task_of(part.op.device), part.op.graph].append(part)
    if native:
        prefix = literal_prefix(reader.prefix)
        feeds = {entry.tensor.op.inputs[0]: prefix for part in native for entry in part.entries}
        connection.run_on(native[0].op.graph, [part.op for part in native], feeds)
    in_parallel(
        [
            functools.partial(_restore_task, connection, transfers, task, each, reader, before_write)
            for (task, _), each in by_task.items()
        ]
    )


def _restore_task(
    connection: Connection,
    transfers: Transfers,
    task: str,
    parts: list[Assignment],
    reader: Reader,
    before_write: Callable[[], None],
) -> None:
    def stored_bytes(part: Assignment) -> int:
        if part.variable is not None:
            return part.variable.nbytes
        stored = [reader.tensors[entry.key] for entry in part.entries]
        return sum(volume(shape) * slices.item_bytes(dtype) for dtype, shape in stored)

    small = []
    for part in read_on_server(connection, task, parts, reader.prefix, before_write):
        if part.variable is not None and slices.is_big(part.variable):
            read = functools.partial(_read_within, reader, part.entries[0])
            transfers.slicer.write(connection, part.variable, read, before_write)
        elif stored_bytes(part) > slices.SLICE_BYTES and transfers.tables.can_write(part):
            transfers.tables.write(connection, part, reader, before_write)
        else:
            small.append(part)
    packs, small = transfers.packs.divide(small)
    for pack in packs:
        arrays = [reader.read(part.entries[0].key, part.entries[0].box) for part in pack]
        before_write()
        transfers.packs.write(connection, pack, arrays)
    for batch in slices.batches(small, stored_bytes):
        feeds = {entry.tensor: reader.read(entry.key, entry.box) for part in batch for entry in part.entries}
        before_write()
        connection.run_on(batch[0].op.graph, [part.op for part in batch], feeds)


def _read_within(reader: Reader, entry: Entry, box: Box) -> Any:
    return reader.read(entry.key, entry.within(box))


def run_initialiser(
    connection: Connection,
    transfers: Transfers,
    model: Model,
    init_op: Any,
    options: Options,
    run: Callable[[Any, Mapping[Any, Any]], Any],
) -> None:
    """Runs an init op through `run(ops, feeds)`, relaying what `init_from_checkpoint` would read on a PS.

    A checkpoint that this machine cannot find is left to the servers, which may have it.
    """
    if all(op.inputs[0].op.type != "Const" for op in model.ops_of_type("RestoreV2")):
        run(init_op, {})
        return
    parts = assignments(model, graphs.flat_ops(model.graph, init_op))
    with contextlib.ExitStack() as stack:
        prefixes = built_in_prefixes(parts)
        readers = {}
        for prefix in set(prefixes.values()):
            local = local_prefix(prefix, options)
            if local is not None:
                keys = {
                    each.key
                    for part in parts
                    for each in part.entries
                    if prefixes.get(each.tensor.op) == prefix
                }
                try:
                    reader = stack.enter_context(open_checkpoint(local))
                    reader.verify(keys=keys)
                except MissingFileError:
                    continue
                except BundleError as error:
                    raise damaged(prefix, error) from error
                readers[prefix] = reader

        def reader_of(entry: Entry) -> Reader | None:
            return readers.get(prefixes.get(entry.tensor.op, ""))

        copies = [part for part in parts if part.variable and reader_of(part.entries[0])]
        for reader in readers.values():
            restore(
                connection,
                transfers,
                [part for part in copies if reader_of(part.entries[0]) is reader],
                reader,
            )
        # The rest runs as one, so that initial values which depend on one another agree.
        copied = set(copies)
        rest = [part for part in parts if part not in copied]
        wanted = [(entry, reader_of(entry)) for part in rest for entry in part.entries]
        feeds = {entry.tensor: reader.read(entry.key, entry.box) for entry, reader in wanted if reader}
        run([part.op for part in rest], feeds)
