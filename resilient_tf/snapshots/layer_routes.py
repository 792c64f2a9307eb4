"""Where the layers go: to the chief's spool, a shared directory or the servers' own disks. It measures."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import time
from concurrent import futures
from typing import Any, Callable, Iterator

from ..calls import Call, ConnectionLost, in_parallel
from ..checkpoint.stored.names import PRIVATE_PREFIX
from ..cluster.disks import check_directory
from ..cluster.identity import Topology
from ..cluster.placement import Placement
from ..errors import CheckpointDirUnreachableError
from ..log import logger, one_line
from ..runtime.compat import tf
from ..runtime.connection import Connection, side_config
from .layers import Layers
from .manifest import DIRECTORY, PEERS, SPOOL
from .server_disk import explaining, write_layer
from .server_layers import ServerLayers
from .spool import Spool
from .spool_layers import SpoolLayers

_PROBE_BYTES = 8 << 20
_PATIENCE_SECS = 20.0
# In the spool, snapshots also make checkpoints cheap and outlive all servers.
_LEAST_GAIN = 2.0
# Fewer could not gain that much, since each writes two copies.
_LEAST_PEERS_TO_GAIN = 5
_WORDS = {
    SPOOL: "through the chief, to",
    DIRECTORY: "from each server straight to",
    PEERS: "to each server's own disk and the next one's, in",
}


class LayerRoutes:
    def __init__(
        self, spool: Spool, directory: str | None, master: str, placement: Placement, topology: Topology
    ) -> None:
        """`directory` is the checkpoint directory, if that is a plain path."""
        self._spool, self._directory = spool, directory
        self._master, self._placement, self._topology = master, placement, topology
        self.layers = functools.lru_cache(maxsize=None)(self._layers)

    def choose(self, spool_has_room: bool) -> str | None:
        """The quickest that works. A fault raises."""
        rates, failures = {}, []
        for route in (SPOOL, DIRECTORY, PEERS):
            may_gain = DIRECTORY not in rates and (
                len(self._placement.hosts) >= (_LEAST_PEERS_TO_GAIN if spool_has_room else 2)
            )
            if {SPOOL: spool_has_room, DIRECTORY: True, PEERS: may_gain}[route] and self.layers(route):
                try:
                    rates[route] = self._rate(route)
                except (OSError, CheckpointDirUnreachableError) as error:
                    failures.append(f"{route}: {one_line(error, 150)}")
        logger.debug("Routes for snapshots that do not work: %s", failures)
        best = max(rates, key=lambda each: rates[each] * (_LEAST_GAIN if each == SPOOL else 1), default=None)
        if best is not None:
            measured = ", ".join(f"{route} {rate / 2**20:,.0f} MiB/s" for route, rate in rates.items())
            where = f"{_WORDS[best]} {self.layers(best).location}"
            logger.info("Snapshots of large variables go %s. Measured: %s.", where, measured)
        return best

    def _layers(self, route: str) -> Any:
        """`None` if this job has no such place."""
        if route == SPOOL:
            return SpoolLayers(self._spool.layers_path)
        hosts, location = self._placement.hosts, f"{self._spool.path}-layers"
        if route == DIRECTORY and self._directory is not None:
            location = os.path.join(self._directory, f"{PRIVATE_PREFIX}snapshots")
        elif route != PEERS or len(hosts) < 2:
            return None
        # TensorFlow takes such a path for a pattern.
        return (
            ServerLayers(route, location, hosts, self._connect) if glob.escape(location) == location else None
        )

    @contextlib.contextmanager
    def _connect(self) -> Iterator[Connection]:
        """One whose calls all end in time, whichever task is away."""
        connection = Connection(self._master, None, side_config(list(self._placement.side_filters)))
        late = ConnectionLost("The servers did not answer in time")

        def watch() -> None:
            while not connection.abandoned.wait(1.0):
                if connection.busy_secs() > _PATIENCE_SECS:
                    connection.abandon(late)

        watcher = Call(watch).start()
        try:
            yield connection
        except ConnectionLost as error:
            raise TimeoutError(late.cause) if error is late else error from None
        finally:
            connection.abandon(ConnectionLost("The work is done"))
            futures.wait([watcher])

    def _rate(self, route: str) -> float:
        """Of all servers together."""
        layers: Layers = self.layers(route)
        hosts = self._placement.hosts
        if route == DIRECTORY:
            assert self._directory is not None
            check_directory(self._directory, self._master, hosts, self._topology, _PATIENCE_SECS)
        with self._connect() as connection:
            probes = [_probe(connection, task, layers) for task in hosts]
            # The first time, TensorFlow also connects and prepares.
            in_parallel(probes)
            began = time.monotonic()
            in_parallel(probes)
            seconds = time.monotonic() - began
            if route != SPOOL:
                layers.remove(connection, lambda name: not name.startswith("probe-"))
        return _PROBE_BYTES * len(hosts) / seconds


def _probe(connection: Connection, task: str, layers: Layers) -> Callable[[], Any]:
    graph, disks = tf.Graph(), layers.disks_of(task) if isinstance(layers, ServerLayers) else []
    with graph.as_default():
        with tf.device(f"{task}/device:CPU:0"):
            data = tf.fill([_PROBE_BYTES // 4], 1.0)
        saves = []
        for copy, disk in enumerate(disks):
            disk.create(connection)
            with tf.device(disk.device):
                saves.append(write_layer(disk.path(f"probe-{copy}"), ["probe"], [data]))

    def run() -> None:
        with explaining(disks) if disks else contextlib.nullcontext():
            connection.run_side(graph, saves or data)

    return run
