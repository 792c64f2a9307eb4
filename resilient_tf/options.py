"""The settings of a session."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Callable, Mapping

from . import environment
from .events import Event
from .policy import RetryPolicy, check_duration


def _from_variable(name: str, parse: Callable[[str], Any], default: Any = None) -> Any:
    return dataclasses.field(default_factory=lambda: environment.read(name, parse, default))


@dataclasses.dataclass(frozen=True)
class Options:
    """Passed as `resilience=`. A scalar field that you leave out comes from `RESILIENT_TF_<FIELD>`.

    Args:
        retry: What is retried, the waits, and when to give up.
        root: Where temporary and relative checkpoint directories really go.
        run: A name for the run. A new name starts afresh and sets the old checkpoints aside.
        cluster: This task's cluster, if neither its `Server` nor `TF_CONFIG` tells: a `ClusterSpec`, a dict
            of jobs, or a dict shaped like `TF_CONFIG`.
        coupled: Whether workers wait for one another. `None` reads it from the graph.
        snapshot_budget: The share of training time that snapshots may cost. 0 turns them off.
        spool_dir: Where the chief keeps snapshots. The default is in the temporary directory.
        spool_max_bytes: The most that snapshots may occupy. The default is half of the free space.
        max_unsaved_secs: How long saves may keep failing before training stops.
        preemption_grace_secs: How long the save after SIGTERM may take.
        storage_options: Arguments for the fsspec file system of the checkpoint directory.
        prometheus_port: Serves the run's metrics on this port.
        on_recover: Called with the session after each recovery, to renew your own set-up.
        on_event: Called with each event.
        keep_input_position: Whether each worker's input goes on from where the weights are after a fault.
        max_skip_secs: How long an input of several epochs may be read again to get there.
    """

    retry: RetryPolicy = dataclasses.field(default_factory=RetryPolicy)
    root: str | None = _from_variable("ROOT", str)
    run: str | None = _from_variable("RUN", str)
    cluster: Any = None
    coupled: bool | None = _from_variable("COUPLED", environment.boolean)
    snapshot_budget: float = _from_variable("SNAPSHOT_BUDGET", float, 0.03)
    spool_dir: str | None = _from_variable("SPOOL_DIR", str)
    spool_max_bytes: int | None = _from_variable("SPOOL_MAX_BYTES", int)
    max_unsaved_secs: float = _from_variable("MAX_UNSAVED_SECS", float, 3600.0)
    preemption_grace_secs: float = _from_variable("PREEMPTION_GRACE_SECS", float, 25.0)
    # Kept out of repr(), because it may hold credentials.
    storage_options: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    prometheus_port: int | None = _from_variable("PROMETHEUS_PORT", int)
    on_recover: Callable[[Any], None] | None = None
    on_event: Callable[[Event], None] | None = None
    keep_input_position: bool = _from_variable("KEEP_INPUT_POSITION", environment.boolean, True)
    max_skip_secs: float = _from_variable("MAX_SKIP_SECS", float, 120.0)

    def __post_init__(self) -> None:
        environment.warn_of_misspellings()
        for name in ("root", "spool_dir"):
            if isinstance(getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(getattr(self, name)))
        for name in ("max_unsaved_secs", "preemption_grace_secs", "max_skip_secs"):
            check_duration(name, getattr(self, name))
        self._require("retry", RetryPolicy, "a RetryPolicy", optional=False)
        self._require("root", str, "a path or a URL")
        self._require("run", str, "a name")
        self._require("coupled", bool, "True, False or None")
        self._require("keep_input_position", bool, "True or False", optional=False)
        self._require("snapshot_budget", (int, float), "a share from 0 to 1", lambda x: 0 <= x <= 1, False)
        self._require("spool_dir", str, "a local path", lambda path: "://" not in path)
        object.__setattr__(self, "spool_dir", self.spool_dir and os.path.expanduser(self.spool_dir))
        self._require("spool_max_bytes", int, "zero or more bytes", lambda size: size >= 0)
        self._require("storage_options", Mapping, "a dict")
        self._require("prometheus_port", int, "a port from 1 to 65535", lambda port: 0 < port < 65536)
        self._require("on_recover", object, "a function of the session", callable)
        self._require("on_event", object, "a function of the event", callable)

    def _require(
        self,
        name: str,
        kind: Any,
        wanted: str,
        valid: Callable[[Any], bool] | None = None,
        optional: bool = True,
    ) -> None:
        value = getattr(self, name)
        if value is None and optional:
            return
        if not isinstance(value, kind):
            raise TypeError(f"{name} is a {type(value).__name__}. Give {wanted}.")
        if valid is not None and not valid(value):
            raise ValueError(f"{name} is {value!r}. Give {wanted}.")


def options_from(resilience: Options | None) -> Options:
    if resilience is not None and not isinstance(resilience, Options):
        raise TypeError(f"resilience is a {type(resilience).__name__}. Give a resilient_tf.Options.")
    return resilience or Options()
