"""System calls that the standard library lacks. Each raises `OSError` where the system does not offer it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import signal
import struct
import sys
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_CLONE_NEWNS = 0x20000
_CLONE_NEWUTS = 0x4000000
_CLONE_NEWNET = 0x40000000
_CLONE_NEWUSER = 0x10000000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000
_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_LANDLOCK_CHANGES = 0x1FF2  # Writing to a file, and making or removing any kind of entry.
_LANDLOCK_MOVE = 0x2000
_LANDLOCK_TRUNCATE = 0x4000


def _call(name: str, *args: Any) -> int:
    if not sys.platform.startswith("linux"):
        raise OSError(errno.ENOSYS, f"{name} needs Linux")
    words = [ctypes.c_ulong(arg) if isinstance(arg, int) else arg for arg in args]
    result = int(getattr(ctypes.CDLL(None, use_errno=True), name)(*words))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def die_with_parent() -> None:
    _call("prctl", _PR_SET_PDEATHSIG, int(signal.SIGKILL))


def adopt_orphans() -> None:
    """Makes this process the parent of each descendant that loses its own."""
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1)


def children() -> set[int]:
    found = set()
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if b"\nPPid:\t%d\n" % os.getpid() in status.read_bytes():
                found.add(int(status.parent.name))
    return found


def join_network(pid: int, host_name: str) -> None:
    """Moves this process into another's network namespace, under a host name of its own."""
    with open(f"/proc/{pid}/ns/net") as namespace:
        _call("setns", namespace.fileno(), _CLONE_NEWNET)
    _call("unshare", _CLONE_NEWUTS)
    _call("sethostname", host_name.encode(), len(host_name))


def mount_privately(source: str, target: str) -> None:
    """Shows `source` at `target`, to this process and its children alone. It must have one thread."""
    try:
        _call("unshare", _CLONE_NEWNS)
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    _call("mount", os.fsencode(source), os.fsencode(target), None, _MS_BIND, None)


def landlock_version() -> int:
    try:
        return _call("syscall", _LANDLOCK_CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def write_only_beneath(*directories: str) -> None:
    """Denies this thread, and all that it starts, any change to files elsewhere."""
    version = landlock_version()
    changes = _LANDLOCK_CHANGES | (_LANDLOCK_MOVE if version >= 2 else 0)
    changes |= _LANDLOCK_TRUNCATE if version >= 3 else 0
    with contextlib.ExitStack() as stack:
        rules = _call("syscall", _LANDLOCK_CREATE_RULESET, struct.pack("=Q", changes), 8, 0)
        stack.callback(os.close, rules)
        for directory in directories:
            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            _call("syscall", _LANDLOCK_ADD_RULE, rules, 1, struct.pack("=Qi", changes, descriptor), 0)
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _call("syscall", _LANDLOCK_RESTRICT_SELF, rules, 0)
