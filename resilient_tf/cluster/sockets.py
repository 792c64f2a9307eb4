"""The TCP connections of this process, which gRPC shares between sessions and never lets go of."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import ipaddress
import os
import socket
import stat
import struct
import sys
import termios
from typing import Callable, Iterator, NamedTuple

_LINUX = sys.platform.startswith("linux")
_SO_PEERNAME = 28
# Where Linux's struct tcp_info keeps bytes_acked and bytes_received.
_BYTE_COUNTS = struct.Struct("=120xQQ")

Endpoint = tuple


@dataclasses.dataclass(frozen=True)
class TcpConnection:
    local_port: int
    remote: Endpoint


class Traffic(NamedTuple):
    """A connection's bytes."""

    acknowledged: int
    received: int
    queued: int
    """Written, and not acknowledged yet."""

    @property
    def written(self) -> int:
        return self.acknowledged + self.queued


def endpoints(host: str, port: int) -> set[Endpoint]:
    with contextlib.suppress(OSError, UnicodeError):
        return {
            (_plain(str(each[4][0])), port)
            for each in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        }
    return set()


def traffic() -> dict[TcpConnection, Traffic]:
    """Empty where the system does not tell."""
    found = {}
    if _LINUX:
        for connection, handle in _connections():
            with contextlib.suppress(OSError, struct.error):
                info = handle.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNTS.size)
                acknowledged, received = _BYTE_COUNTS.unpack(info)
                queued = fcntl.ioctl(handle.fileno(), termios.TIOCOUTQ, bytes(4))
                found[connection] = Traffic(acknowledged, received, int.from_bytes(queued, sys.byteorder))
    return found


def bytes_moved() -> dict[TcpConnection, int]:
    return {connection: each.acknowledged + each.received for connection, each in traffic().items()}


def cut(chosen: Callable[[TcpConnection], bool]) -> None:
    """Ends the chosen connections, so that calls blocked on them fail and gRPC dials again."""
    for connection, handle in _connections():
        if chosen(connection):
            with contextlib.suppress(OSError):
                # An orderly close would queue behind the data that TCP is backing off on. A reset does not.
                handle.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                handle.shutdown(socket.SHUT_RDWR)


def keep_open(chosen: Callable[[TcpConnection], bool]) -> None:
    """Lifts gRPC's 20 s limit on unacknowledged data.

    A connection that times out in a silence cannot tell its peer, which then sits out its own back-off.
    One that is still open can be cut, audibly, once the link is back.
    """
    for connection, handle in _connections() if _LINUX else ():
        if chosen(connection):
            with contextlib.suppress(OSError):
                handle.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)


def _plain(host: str) -> str:
    address = ipaddress.ip_address(host.partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address)


def _connections() -> Iterator[tuple[TcpConnection, socket.socket]]:
    try:
        descriptors = [int(name) for name in os.listdir("/proc/self/fd" if _LINUX else "/dev/fd")]
    except OSError:
        return
    for descriptor in descriptors:
        try:
            # Closing a copy of a file's descriptor would drop the process's locks on that file.
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            handle = _copy(descriptor)
        except OSError:
            continue
        with handle:
            connection = _describe(handle)
            if connection is not None:
                yield connection, handle


def _copy(descriptor: int) -> socket.socket:
    copy = os.dup(descriptor)
    try:
        blocking = os.get_blocking(copy)
        handle = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    # Under socket.setdefaulttimeout(), wrapping changes a flag that the copy shares with its original.
    if os.get_blocking(copy) != blocking:
        os.set_blocking(copy, blocking)
    return handle


def _describe(handle: socket.socket) -> TcpConnection | None:
    if handle.family not in (socket.AF_INET, socket.AF_INET6) or handle.type != socket.SOCK_STREAM:
        return None
    try:
        if _LINUX:
            # Unlike getpeername(), this also answers for a connection that is still being dialled.
            size, where = (16, slice(4, 8)) if handle.family == socket.AF_INET else (28, slice(8, 24))
            raw = handle.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, size)
            host, port = socket.inet_ntop(handle.family, raw[where]), int.from_bytes(raw[2:4], "big")
        else:
            host, port = handle.getpeername()[:2]
        return TcpConnection(handle.getsockname()[1], (_plain(host), port))
    except OSError:
        return None
