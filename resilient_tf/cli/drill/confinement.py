"""Keeps a user's script away from their real checkpoints while it is drilled.

The calls that name a run's directory are led into the drill's own. Where Linux has Landlock, the kernel
refuses whatever else would change a file outside it.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import re
import shutil
from typing import Any, Callable

from ...testing import linux


@dataclasses.dataclass(frozen=True)
class Confinement:
    directory: str
    """The cluster's directory, the only one that may change."""
    stand_ins: str
    """Holds a stand-in for each path or URL outside."""
    working_directory: str
    protected: bool

    def __call__(self) -> None:
        self._link_inputs()
        for owner, name, parameters in self._calls_that_write():
            setattr(owner, name, self._redirected(getattr(owner, name), parameters))
        if linux.landlock_version():
            linux.write_only_beneath(self.directory, "/dev", "/proc")

    def stand_in_for(self, path: Any) -> Any:
        if not isinstance(path, (str, bytes, os.PathLike)) or not path:
            return path
        text = os.fsdecode(path)
        if re.match(r"\w[\w+.-]*://", text):
            text = os.path.normpath("/" + text.replace("://", "/", 1))
        else:
            text = os.path.realpath(text)
            if os.path.commonpath([text, self.directory]) == self.directory:
                return path
        return self.stand_ins + text

    def _link_inputs(self) -> None:
        """The task works on its own disk, from where the script's relative paths must still be readable."""
        for name in os.listdir(self.working_directory):
            target = os.path.join(self.working_directory, name)
            if os.path.commonpath([target, self.directory]) != target:
                try:
                    os.symlink(target, name)
                except FileExistsError:
                    continue

    def _calls_that_write(self) -> list[tuple[Any, str, tuple[str, ...]]]:
        from ...frontends.install import install
        from ...frontends.monitored import ResilientMonitoredSession
        from ...frontends.supervisor import Supervisor
        from ...runtime.compat import tensorflow, tf

        stock_supervisor = tf.train.Supervisor
        if self.protected:
            install()
        calls: list[tuple[Any, str, tuple[str, ...]]] = [
            (ResilientMonitoredSession, "__init__", ("checkpoint_dir", "summary_dir")),
            (Supervisor, "__init__", ("logdir",)),
            (stock_supervisor, "__init__", ("logdir",)),
            (tf.train.ChiefSessionCreator, "__init__", ("checkpoint_dir",)),
            (tf.train.CheckpointSaverHook, "__init__", ("checkpoint_dir",)),
            (tf.train.Saver, "save", ("save_path",)),
            (tf.train, "write_graph", ("logdir",)),
            (tf.summary.FileWriter, "__init__", ("logdir",)),
            (tf.saved_model.Builder, "__init__", ("export_dir",)),
            (tf.gfile, "MakeDirs", ("dirname",)),
            (tf.gfile, "MkDir", ("dirname",)),
            (tf.gfile, "DeleteRecursively", ("dirname",)),
            (tf.gfile, "Remove", ("filename",)),
            (tf.gfile, "Copy", ("newpath",)),
            (tf.gfile, "Rename", ("oldname", "newname")),
            (os, "makedirs", ("name",)),
            (shutil, "rmtree", ("path",)),
        ]
        for gfile in {tf.io.gfile, tensorflow.io.gfile}:
            calls += [(gfile, name, ("path",)) for name in ("makedirs", "mkdir", "rmtree", "remove")]
            calls += [(gfile, "copy", ("dst",)), (gfile, "rename", ("src", "dst"))]
        if hasattr(tf, "estimator"):
            calls += [
                (owner, "__init__", ("model_dir",))
                for owner in (tf.estimator.RunConfig, tf.estimator.Estimator)
            ]
        return calls

    def _redirected(self, function: Callable[..., Any], parameters: tuple[str, ...]) -> Callable[..., Any]:
        signature = inspect.signature(function)
        removes_a_tree = function.__name__.startswith(("rmtree", "delete_recursively"))

        @functools.wraps(function)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            for name in set(parameters) & set(call.arguments):
                given = call.arguments[name]
                call.arguments[name] = stand_in = self.stand_in_for(given)
                if stand_in is not given:
                    # The script may have seen the real path, and takes it that the stand-in is there too.
                    os.makedirs(stand_in if removes_a_tree else os.path.dirname(stand_in), exist_ok=True)
            return function(*call.args, **call.kwargs)

        return redirected
