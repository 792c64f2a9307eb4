"""What a task runs: a function or a script."""

from __future__ import annotations

import dataclasses
import json
import os
import pickle
import runpy
import sys
from multiprocessing import spawn
from typing import Any, Callable, Mapping, Sequence

from .journal import Journal


class Task:
    """The first argument of a function that runs on a `Cluster`.

    Attributes:
        name: Such as `worker:0`.
        job: Such as `worker`.
        index: The number within the job.
        is_chief: True for `chief:0` or `master:0` if there is one, else for `worker:0`.
        attempt: How often this task was restarted in this run.
        disk: The absolute path of the task's disk. It reads the same on every task.
        cluster: The `tf.train.ClusterSpec`.
        server: The running `tf.train.Server`. An evaluator has none.
        master: The server's target.
        device_setter: A `replica_device_setter` for this task.
    """

    def __init__(self, place: Place, journal: Journal) -> None:
        from ..runtime.compat import tf

        self._journal = journal
        self.name = f"{place.job}:{place.index}"
        self.job, self.index, self.is_chief = place.job, place.index, place.is_chief
        self.attempt, self.disk = place.attempt, place.disk
        self.cluster = tf.train.ClusterSpec(place.jobs)
        self.server: Any = None
        if self.job in place.jobs:
            self.server = tf.train.Server(self.cluster, job_name=self.job, task_index=self.index)
        self.master: str = self.server.target if self.server else ""
        self.device_setter = tf.train.replica_device_setter(
            cluster=self.cluster, worker_device=f"/job:{self.job}/task:{self.index}"
        )

    def report(self, value: Any = None, **fields: Any) -> None:
        """Hands a JSON-able value, or the keywords as a dict, to the test. It survives a kill."""
        self._journal.write("report", fields or value)


@dataclasses.dataclass(frozen=True)
class Place:
    """A task's position in the cluster, with the addresses as that task sees them."""

    job: str
    index: int
    is_chief: bool
    attempt: int
    disk: str
    jobs: dict[str, list[str]]


def serve(task: Task) -> None:
    task.server.join()


class Function:
    """A call to make in a task. It stays pickled until the task has its environment."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not callable(function):
            raise TypeError(f"The program is {function!r}. Give a function, or Script(path) for a file.")
        try:
            self._call = pickle.dumps((function, tuple(args), dict(kwargs)))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"{function!r} and its arguments cannot be sent to another process ({error}). "
                "Define the function at the top level of a module, and pass picklable values in args."
            ) from error
        self._main: Any = {}
        if b"__main__" in self._call:
            main = sys.modules["__main__"]
            if main.__spec__ and not main.__spec__.name.endswith("__main__"):
                self._main = {"init_main_from_name": main.__spec__.name}
            elif hasattr(main, "__file__"):
                self._main = {"init_main_from_path": os.path.abspath(str(main.__file__))}
            else:
                raise TypeError(f"A task cannot import {function!r}. Define it in a file.")

    def _run(self, place: Place, journal: Journal) -> None:
        from ..runtime.compat import tf

        tf.disable_eager_execution()
        spawn.prepare(self._main)
        function, args, kwargs = pickle.loads(self._call)
        journal.write("value", function(Task(place, journal), *args, **kwargs))


class Script:
    """A training script, which every task runs, the parameter servers too.

    Args:
        path: The file.
        args: Its arguments. `{job_name}`, `{task_index}`, `{ps_hosts}` and `{worker_hosts}` are filled in.
        protected: Run it under `resilient-tf run`. With False it gets stock TensorFlow.
        flags: Append those four as `--job_name=...` and so on, instead of setting `TF_CONFIG`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        args: Sequence[Any] = (),
        *,
        protected: bool = True,
        flags: bool = False,
    ) -> None:
        if not os.path.isfile(path):
            raise FileNotFoundError(f"The script {os.fspath(path)!r} is not a file. Check the path.")
        if isinstance(args, str):
            raise TypeError(f"args is the string {args!r}. Give a list, with one item for each argument.")
        self._path = os.path.abspath(path)
        self._args = [str(arg) for arg in args]
        self._protected = protected
        self._flags = flags

    def _run(self, place: Place, journal: Journal) -> None:
        fields = {
            "job_name": place.job,
            "task_index": str(place.index),
            "ps_hosts": ",".join(place.jobs.get("ps", [])),
            "worker_hosts": ",".join(place.jobs.get("worker", [])),
        }
        args = self._args
        for name, value in fields.items():
            args = [arg.replace(f"{{{name}}}", value) for arg in args]
        if self._flags:
            args += [f"--{name}={value}" for name, value in fields.items()]
        else:
            task = {"type": place.job, "index": place.index}
            os.environ["TF_CONFIG"] = json.dumps({"cluster": place.jobs, "task": task})
        if self._protected:
            sys.argv = ["resilient-tf", "run", self._path, *args]
            runpy.run_module("resilient_tf", run_name="__main__")
        else:
            sys.argv = [self._path, *args]
            sys.path.insert(0, os.path.dirname(self._path))
            runpy.run_path(self._path, run_name="__main__")
