"""Whether a checkpoint travels through the chief, or the servers write it themselves."""

from __future__ import annotations

from typing import Any

from ..checkpoint.contents import Contents
from ..checkpoint.directory import RunDirectory
from ..cluster.disks import check_directory
from ..runtime.compat import tf
from ..snapshots.manifest import DIRECTORY, SPOOL
from ..snapshots.spool import free_bytes
from ..snapshots.store import SnapshotStore
from .job import Job
from .snapshotter import Snapshotter


class Routes:
    def __init__(self, job: Job, store: SnapshotStore, snapshotter: Snapshotter, contents: Contents) -> None:
        self._job, self._store, self._snapshotter, self._contents = job, store, snapshotter, contents
        self._through_servers: dict[tuple[Any, str], bool] = {}

    def is_through_servers(self, saver: Any, directory: RunDirectory) -> bool:
        """If there is no other way, it raises unless every server reaches the directory."""
        key = saver, directory.url
        if key not in self._through_servers:
            self._through_servers[key] = not self._job.in_process and self._decide(saver, directory)
        return self._through_servers[key]

    def _decide(self, saver: Any, directory: RunDirectory) -> bool:
        job, nbytes = self._job, self._contents.nbytes
        route = self._store.route() if self._snapshotter.enabled else SPOOL
        opaque, room = (
            self._opaque_value(saver),
            max(self._store.capacity(), self._room_beside(directory, route)),
        )
        reason = opaque
        if nbytes > room:
            reason = f"the model's {nbytes:,} bytes exceed the spool's {room:,} (spool_max_bytes, spool_dir)"
        if reason is None:
            return route == DIRECTORY and directory is job.plan.directory and self._is_sharded(saver)
        fix = f"The servers have to write the checkpoints themselves, because {reason}."
        check_directory(directory.url, job.plan.master, sorted(job.placement.stateful), job.topology, fix=fix)
        if opaque or route == SPOOL:
            self._snapshotter.disable(f"{fix} There will be no snapshots.")
        return True

    def _room_beside(self, directory: RunDirectory, route: str) -> int:
        """A limit on the spool holds for a checkpoint too, unless the servers keep the snapshots."""
        is_limited = self._job.options.spool_max_bytes is not None and route == SPOOL
        return 0 if is_limited else free_bytes(directory.local_path) // 2

    def _is_sharded(self, saver: Any) -> bool:
        return bool(self._contents.layout(saver).entries and saver.saver_def.sharded)

    def _opaque_value(self, saver: Any) -> str | None:
        job = self._job
        if not job.plan.graph.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS):
            return None
        for op in self._contents.layout(saver).native:
            task = job.placement.task_for(op.device)
            if task is None or task != job.topology.task:
                return f"{op.name} saves an iterator or another opaque value on {task or 'another task'}"
        return None
