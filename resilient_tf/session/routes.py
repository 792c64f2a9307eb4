"""Whether a checkpoint travels through the chief, or the servers write it themselves."""

from __future__ import annotations

from typing import Any

from ..checkpoint.contents import Contents
from ..checkpoint.directory import RunDirectory
from ..cluster.disks import check_directory
from ..runtime.compat import tf
from ..snapshots.spool import free_bytes
from ..snapshots.store import SnapshotStore
from .job import Job
from .snapshotter import Snapshotter


class Routes:
    def __init__(self, job: Job, store: SnapshotStore, snapshotter: Snapshotter, contents: Contents) -> None:
        self._job, self._store, self._snapshotter, self._contents = job, store, snapshotter, contents
        self._through_servers: dict[tuple[Any, str], bool] = {}

    def is_through_servers(self, saver: Any, directory: RunDirectory) -> bool:
        """If so, it raises unless every server reaches the directory."""
        job, key = self._job, (saver, directory.url)
        if key not in self._through_servers:
            reason = None if job.in_process else self._why_not_through_here(saver, directory)
            if reason is not None:
                fix = f"The servers have to write the checkpoints themselves, because {reason}."
                tasks = job.placement.stateful
                check_directory(directory.url, job.plan.master, sorted(tasks), job.topology, fix=fix)
                self._snapshotter.disable(f"{fix} There will be no snapshots.")
            self._through_servers[key] = reason is not None
        return self._through_servers[key]

    def _why_not_through_here(self, saver: Any, directory: RunDirectory) -> str | None:
        job, nbytes = self._job, self._contents.nbytes
        room = self._store.capacity()
        if job.options.spool_max_bytes is None:
            room = max(room, free_bytes(directory.local_path) // 2)
        if nbytes > room:
            return f"the model's {nbytes:,} bytes exceed the spool's {room:,} (spool_max_bytes, spool_dir)"
        if not job.plan.graph.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS):
            return None
        for op in self._contents.layout(saver).native:
            task = job.placement.task_for(op.device)
            if task is None or task != job.topology.task:
                return f"{op.name} saves an iterator or another opaque value on {task or 'another task'}"
        return None
