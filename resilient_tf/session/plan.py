"""What a front end tells the session."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

from ..checkpoint.directory import RunDirectory
from ..log import logger, show_by_default
from ..options import Options
from ..runtime import compat
from ..runtime.compat import tf


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How the script saves by itself. A save after SIGTERM does the same."""

    saver: Any
    basename: str = "model.ckpt"
    writes_meta_graph: bool = True
    is_extra: bool = False
    """Whether such a save is outside the Saver's own history, because the script has no timer for it."""


@dataclasses.dataclass(frozen=True)
class Plan:
    graph: Any
    master: str
    config: Any
    is_chief: bool
    options: Options
    max_wait_secs: float
    local_init_op: Any = None
    local_init_feed_dict: Any = None
    local_init_run_options: Any = None
    ready_op: Any = None
    ready_for_local_init_op: Any = None
    global_step: Any = None
    init_op: Any = None
    init_feed_dict: Any = None
    init_fn: Callable[[Any], Any] | None = None
    saver: Any = None
    """Restores checkpoints."""
    directory: RunDirectory | None = None
    resumes: bool = True
    """False if the script only saves to the directory."""
    script_loads: bool = False
    """Whether the script initialises and restores by itself. Its directory is known at its first save."""
    wait_for_checkpoint: bool = False
    schedule: Schedule | None = None
    summary_writer: Callable[[], Any] = lambda: None
    is_stopping: Callable[[], bool] = lambda: False
    request_stop: Callable[[], None] = lambda: None
    recorded_error: Callable[[], BaseException | None] = lambda: None
    """The one that another thread has given to the coordinator."""


def why_unsupported(config: Any) -> str | None:
    """Why a session with this configuration has to be left to stock TensorFlow."""
    if compat.under_distribute_coordinator():
        return "a distribution strategy's coordinator manages it"
    if isinstance(config, tf.ConfigProto) and (config.isolate_session_state or config.cluster_def.job):
        return "isolate_session_state or cluster_def makes its variables die with the session"
    return None


def open_directory(path: Any, options: Options, is_chief: bool) -> RunDirectory | None:
    """Resolves the script's directory, and says where its checkpoints really go."""
    show_by_default()
    if not path:
        return None
    directory = RunDirectory(path, options)
    if is_chief:
        copy = (
            "" if directory.local_path == directory.url else f" The working copy is {directory.local_path}."
        )
        logger.info("Checkpoints are kept in %s.%s", directory.shown_url, copy)
    return directory
