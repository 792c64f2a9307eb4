"""A process that imports TensorFlow once and forks every task, which saves seconds on each start.

Unlike multiprocessing's, it ends its children when its client dies, and they exit as ordinary programs do.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection, wait
from typing import Mapping

from . import linux
from .journal import Journal
from .launch import Launch
from .results import ClusterError

_READ_AT_IMPORT = ("TF_", "CUDA_", "OMP_", "KMP_", "LD_", "MALLOC_", "PROTOCOL_BUFFERS_")
_READ_LATER = ("TF_CONFIG", "TF_GRPC_DEFAULT_OPTIONS")
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main(int(sys.argv[1]))"

# TensorFlow sets some variables as it loads, and a test process that imports it needs no second server.
_SET_BY_TENSORFLOW = {"TF_CPP_MIN_LOG_LEVEL": "1", "TF2_BEHAVIOR": "1"}


def import_path() -> list[str]:
    return [os.path.abspath(entry) if not entry or os.path.exists(entry) else entry for entry in sys.path]


class _Client:
    def __init__(self, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as output:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *import_path()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            theirs.close()
            self._connection = Connection(ours.detach())
            atexit.register(self.close)
            try:
                self._connection.send(["pytest"] if "pytest" in sys.modules else [])
                self._connection.recv()
            except (EOFError, OSError):
                output.seek(0)
                text = output.read().decode(errors="replace")
                raise ClusterError(f"The process that starts the tasks failed:\n{text}") from None

    def fork(self, launch: Launch) -> int:
        try:
            self._connection.send((launch.journal_path, pickle.dumps(launch)))
            return int(self._connection.recv())
        except BaseException:
            self.close()  # An answer that nobody read would be taken for the next one.
            raise

    def close(self) -> None:
        self._connection.close()
        self.process.wait()


_clients: dict[object, _Client] = {}
_clients_lock = threading.Lock()


def fork(launch: Launch) -> tuple[int, subprocess.Popen[bytes]]:
    """Starts a task. Returns its process id and the server, which writes the exit to the task's journal."""
    key = frozenset(
        (name, value)
        for name, value in launch.environment.items()
        if name.startswith(_READ_AT_IMPORT)
        and name not in _READ_LATER
        and _SET_BY_TENSORFLOW.get(name) != value
    )
    with _clients_lock:
        if key not in _clients or _clients[key].process.poll() is not None:
            _clients[key] = _Client(launch.environment)
        return _clients[key].fork(launch), _clients[key].process


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _record_exits(journals: dict[int, Journal]) -> None:
    for pid in list(journals):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _kill_group(pid)
            code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
            with contextlib.closing(journals.pop(pid)) as journal:
                journal.write("exit", (code, time.time()))


def _serve(connection: Connection) -> bytes:
    """Returns only in a new child, with its pickled launch."""
    journals: dict[int, Journal] = {}
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    with contextlib.suppress(EOFError, OSError), woken, wake, connection:
        while True:
            if woken in wait([connection, woken]):
                woken.recv(4096)
                _record_exits(journals)
                continue
            journal_path, launch = connection.recv()
            pid = os.fork()
            if pid == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for journal in journals.values():
                    journal.close()
                return bytes(launch)
            os.setpgid(pid, pid)
            journals[pid] = Journal(journal_path)
            connection.send(pid)
    for pid in journals:
        _kill_group(pid)
    for pid in journals:
        os.waitpid(pid, 0)
    os._exit(0)


def main(descriptor: int) -> None:
    connection = Connection(descriptor)
    for module in (*connection.recv(), f"{__package__}.observer"):
        importlib.import_module(module)
    gc.freeze()  # The collector would otherwise copy every page of TensorFlow's objects into each child.
    sys.stdout.flush()
    connection.send("ready")
    launch = _serve(connection)
    os.setpgid(0, 0)
    with contextlib.suppress(OSError):
        linux.die_with_parent()
    pickle.loads(launch).become_task()
