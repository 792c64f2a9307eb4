"""`resilient-tf run`: runs an unchanged script under protection."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import threading
import traceback

from .. import environment
from ..errors import GraphMismatchError, InitTimeoutError, RecoveryFailedError
from ..frontends import install
from ..log import logger
from ..options import Options
from ..runtime import exit_handlers, preemption
from ..runtime.process import process
from ..storage.patient import OutageError
from ..storage.resolver import resolve
from . import interpreter
from .restarts import GAVE_UP, Restarter

_PACKAGE = __name__.partition(".")[0]
_OUR_FRAMES = __name__, interpreter.__name__, "runpy"
_GIVING_UP = (RecoveryFailedError, InitTimeoutError, OutageError)
_EXIT_SECS = 10.0
_FETCH_SECS = 60.0
# Only saves time: a parameter server that is not recognised gets files that it does not need.
_IS_SERVER = re.compile(r'job_name[= ]ps\b|"type": *"ps"')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="SCRIPT names a module, as in python -m"
    )
    parser.add_argument(
        "--restarts",
        type=int,
        default=0,
        metavar="N",
        help="start the script again, up to N times, after a crash, a kill or giving up on a fault",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]")
    parser.set_defaults(refuse=parser.error)


def main(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        args.refuse("give the script to run, such as: resilient-tf run train.py --steps=100")
    if args.restarts < 0:
        args.refuse("--restarts must be 0 or more.")
    if args.restarts:
        command = [*interpreter.command_for(_PACKAGE), "run", *["-m"] * args.is_module, "--", *words]
        return Restarter(command, args.restarts).run()
    script = words[0]
    sys.argv[:] = words
    sys.path[0] = os.getcwd() if args.is_module else os.path.dirname(os.path.realpath(script))
    try:
        protected = _check_set_up(script, args.is_module)
    except ValueError as error:
        args.refuse(str(error))
    if protected:
        process.is_under_run = True
        install.install()
        # As PID 1, a process without a handler would ignore SIGTERM.
        preemption.listen(for_good=True)
        exit_handlers.record()
        _fill_working_copies(words)
    try:
        interpreter.run_as_main(script, args.is_module)
    except BaseException as error:
        failure = _wind_up(error, protected) or error
        if not isinstance(failure, Exception):
            raise
        return _report(failure)
    late = _wind_up(None, protected)
    return 0 if late is None else _report(late)


def _check_set_up(script: str, is_module: bool) -> bool:
    """Returns whether the script is to be protected."""
    if is_module and not _is_installed(script.partition(".")[0]):
        raise ValueError(
            f"there is no module {script!r}. Install it, or run from the directory that holds it."
        )
    if not is_module and not os.path.exists(script):
        raise ValueError(
            f"there is no script {script!r} in {os.getcwd()}. Give its path, or -m for a module."
        )
    if environment.disabled():
        return False
    resolve("checkpoints", Options().root)
    if not _is_installed("tensorflow"):
        importlib.import_module("..runtime.compat", __package__)  # For its error, which names the fix.
    return True


def _fill_working_copies(words: list[str]) -> None:
    """A script may read or append to its own files before it first looks for a checkpoint."""
    command = " ".join([*words, os.environ.get("TF_CONFIG", "")])
    if Options().root is None or _IS_SERVER.search(command):
        return
    program = [*interpreter.command_for(f"{_PACKAGE}.checkpoint.stored.first_fetch"), *words]
    try:
        ended = subprocess.run(program, stdin=subprocess.DEVNULL, capture_output=True, timeout=_FETCH_SECS)
        cause = ended.returncode and os.fsdecode(ended.stderr).strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired:
        cause = f"no answer in {_FETCH_SECS:g} s"
    if cause:
        logger.warning("The script starts without the root's files (%s).", cause)


def _is_installed(name: str) -> bool:
    return name in sys.modules or (bool(name) and importlib.util.find_spec(name) is not None)


def _wind_up(error: BaseException | None, protected: bool) -> Exception | None:
    """Returns what has failed after a script that ended well."""
    process.error = error
    others = [
        each for each in threading.enumerate() if not each.daemon and each is not threading.current_thread()
    ]
    if others and not _wants_restart(error):
        return None  # The script goes on in its threads.
    # Here, not at exit, where uploads no longer work.
    if not preemption.received():
        exit_handlers.run()
    failure = process.end()
    ended_well = error is None or (isinstance(error, SystemExit) and not error.code)
    if protected and ended_well and not process.has_said_anything:
        _explain_lack_of_protection()
    return failure if ended_well else None


def _wants_restart(error: BaseException | None) -> bool:
    if isinstance(error, _GIVING_UP):
        return not isinstance(error, GraphMismatchError)
    if error is None or "tensorflow" not in sys.modules or not process.is_under_run:
        return False
    from ..frontends.unprotected import has_lost_its_cluster

    return has_lost_its_cluster(error)


def _explain_lack_of_protection() -> None:
    if any(server.server_def.job_name == "ps" for server in install.servers):
        return
    reason = "it made no training step in a graph-mode session"
    if "tensorflow" not in sys.modules:
        reason = "it never imported TensorFlow. If it starts other processes, put `resilient-tf run` on those"
    logger.warning("%s ended with nothing protected: %s.", sys.argv[0], reason)


def _report(error: Exception) -> int:
    """Prints the traceback as Python would have, without our own frames."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in _OUR_FRAMES:
        frames = frames.tb_next
    try:
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    except Exception:
        traceback.print_exc()
    if not _wants_restart(error):
        return 1
    # One of the script's threads may be waiting for a task that will never come.
    backstop = threading.Timer(_EXIT_SECS, os._exit, [GAVE_UP])
    backstop.daemon = True
    backstop.start()
    return GAVE_UP
