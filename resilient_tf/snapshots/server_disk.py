"""A folder on a parameter server, which runs nothing of ours. TensorFlow's own file ops do the work."""

from __future__ import annotations

import contextlib
import posixpath
import re
from typing import Any, Iterator, Sequence

from ..checkpoint import slices
from ..checkpoint.stored.names import bundle_of
from ..log import one_line
from ..runtime.compat import tf
from ..runtime.connection import Connection
from .layers import whole_bundles

# Heartbeats do not cover the links between servers, or their disks.
DEADLINE = tf.RunOptions(timeout_in_ms=60_000)
_IN_USE, _TRASH = "in-use", "trash"


class ServerDiskError(OSError):
    """A server cannot write or read a file, or does not get it in time."""


class ServerDisk:
    def __init__(self, task: str, parent: str) -> None:
        self.task, self.device = task, f"{task}/device:CPU:0"
        self.folder = posixpath.join(parent, re.sub(r"\W+", "-", task).strip("-") or "server")
        self._graph, self._emptied = tf.Graph(), {_IN_USE}
        with self._graph.as_default(), tf.device(self.device):
            self._path = tf.placeholder(tf.string, [])
            self._empty = tf.io.write_file(self._path, "")
            self._list = tf.io.matching_files(self.path("*"))
            # No op deletes a file. This one moves a checkpoint over another.
            self._discard = tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=[self._path], destination_prefix=self.path(_TRASH), delete_old_dirs=False
            )

    def path(self, name: str) -> str:
        return posixpath.join(self.folder, name)

    def create(self, connection: Connection) -> None:
        self._run(connection, self._empty, _IN_USE)

    def files(self, connection: Connection) -> set[str]:
        try:
            paths = self._run(connection, self._list, "")
        except ServerDiskError as error:
            # Older TensorFlow does not list a folder that is not there, as on a new disk.
            if isinstance(error.__cause__, tf.errors.NotFoundError):
                return set()
            raise
        return {posixpath.basename(each.decode()) for each in paths}

    def remove(self, connection: Connection, filenames: set[str]) -> None:
        """What is no whole checkpoint can only be emptied."""
        filenames = {each for each in filenames - self._emptied if bundle_of(each) != _TRASH}
        for name in whole_bundles(filenames):
            with contextlib.suppress(ServerDiskError):
                self._run(connection, self._discard, name)
                filenames = {each for each in filenames if bundle_of(each) != name}
                self._run(connection, self._empty, f"{_TRASH}.data-00000-of-00001")
        for filename in filenames:
            self._run(connection, self._empty, filename)
            self._emptied.add(filename)

    def _run(self, connection: Connection, fetch: Any, name: str) -> Any:
        with explaining([self]):
            return connection.run_side(self._graph, fetch, {self._path: self.path(name)}, DEADLINE)


class Window:
    """Some of a variable's blocks in the memory of a server that has its layers. A fold goes through it."""

    def __init__(self, disk: ServerDisk, owner: str, dtype: Any) -> None:
        self._disk, self._graph = disk, tf.Graph()
        with self._graph.as_default(), tf.device(disk.device):
            self.buffer = slices.Buffer(f"fold/{owner}", dtype)
            self._prefix, self._keys = tf.placeholder(tf.string, []), tf.placeholder(tf.string, [2])
            self._bounds = tf.placeholder(tf.int32, [3])
            origin, first, end = tf.unstack(self._bounds)
            blocks, values = read_layer(self._prefix, self._keys, dtype)
            inside = tf.reshape(tf.where((blocks >= first) & (blocks < end)), [-1])
            self._load = tf.raw_ops.ScatterUpdate(
                ref=self.buffer.ref,
                indices=tf.gather(blocks, inside) - origin,
                updates=tf.gather(values, inside),
            ).op
            tensors = tf.range(first, end), self.buffer.ref[first - origin : end - origin]
            self._save = write_layer(self._prefix, self._keys, tensors)

    def load(self, connection: Connection, name: str, keys: Sequence[str], first: int, end: int) -> None:
        self._run(connection, self._load, name, keys, [first, first, end])

    def save(self, connection: Connection, name: str, keys: Sequence[str], *bounds: int) -> None:
        """The bounds are the window's first block, and the first and the end of those to save."""
        self._run(connection, self._save, name, keys, bounds)

    def _run(self, connection: Connection, op: Any, name: str, keys: Sequence[str], bounds: Any) -> None:
        feeds = {self._prefix: self._disk.path(name), self._keys: keys, self._bounds: bounds}
        with explaining([self._disk]):
            connection.run_side(self._graph, op, feeds, DEADLINE)


def read_layer(prefix: Any, keys: Any, dtype: Any) -> list[Any]:
    dtypes = [tf.int32, dtype]
    return list(
        tf.raw_ops.RestoreV2(prefix=prefix, tensor_names=keys, shape_and_slices=["", ""], dtypes=dtypes)
    )


def write_layer(prefix: Any, keys: Any, tensors: Sequence[Any]) -> Any:
    specs = [""] * len(tensors)
    return tf.raw_ops.SaveV2(prefix=prefix, tensor_names=keys, shape_and_slices=specs, tensors=list(tensors))


@contextlib.contextmanager
def explaining(disks: Sequence[ServerDisk]) -> Iterator[None]:
    """Tells trouble with these folders from a lost task."""
    errors = tf.errors
    try:
        yield
    except (errors.UnavailableError, errors.AbortedError, errors.CancelledError):
        raise
    except errors.OpError as error:
        named = [each for each in disks if each.folder in error.message]
        kinds = errors.DataLossError, errors.OutOfRangeError, errors.DeadlineExceededError
        if not (named or isinstance(error, kinds) or disks[0].folder.rpartition("/")[0] in error.message):
            raise
        raise ServerDiskError(f"{(named or disks)[0].task}: {one_line(error)}") from error
