"""Asks a TensorFlow server whether it is there, over a new connection.

This speaks the few bytes of HTTP/2 that one `GetStatus` call takes. A gRPC channel would share a stuck
connection and its back-off, could not tell a refusal from silence, and is not safe in scripts that fork.
"""

from __future__ import annotations

import dataclasses
import enum
import errno
import hashlib
import socket
import struct
import time

_DATA, _HEADERS, _RESET, _SETTINGS, _GOAWAY = 0, 1, 3, 4, 7
_END_STREAM, _END_HEADERS = 1, 4
_OUR_OWN_TROUBLE = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


class Status(enum.Enum):
    SERVING = "answers"
    BUSY = "is connected but busy"
    SILENT = "is silent"
    DOWN = "refuses connections"


@dataclasses.dataclass(frozen=True)
class Probe:
    status: Status
    seconds: float
    """The time until its first byte."""
    incarnation: str = ""
    """Differs for each process that has served the address. Known only if it is serving."""

    @property
    def present(self) -> bool:
        return self.status in (Status.SERVING, Status.BUSY)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]") or "localhost", int(port)


def probe(address: str, timeout: float) -> Probe:
    """Never raises. A name that does not resolve counts as silence, since the task may be fine."""
    started = time.monotonic()
    greeted_after = None
    try:
        with socket.create_connection(split_address(address), timeout) as connection:
            # Closing with a reset leaves no TIME_WAIT entry behind for each probe.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.sendall(_request(address))
            while True:
                kind, flags, stream, payload = _read_frame(connection)
                if greeted_after is None:
                    greeted_after = time.monotonic() - started
                if kind == _DATA:
                    return Probe(Status.SERVING, greeted_after, hashlib.sha256(payload).hexdigest()[:16])
                if kind in (_RESET, _GOAWAY) or (stream and kind == _HEADERS and flags & _END_STREAM):
                    return Probe(Status.BUSY, greeted_after)
    except ConnectionError:
        status = Status.DOWN
    except (OSError, UnicodeError) as error:
        unsure = greeted_after is not None or getattr(error, "errno", None) in _OUR_OWN_TROUBLE
        status = Status.BUSY if unsure else Status.SILENT
    return Probe(status, time.monotonic() - started if greeted_after is None else greeted_after)


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def _request(address: str) -> bytes:
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/tensorflow.WorkerService/GetStatus",
        ":authority": address[-120:],
        "content-type": "application/grpc",
        "te": "trailers",
    }
    headers = b"".join(
        b"\0" + b"".join(bytes([len(text)]) + text.encode("ascii", "replace") for text in field)
        for field in fields.items()
    )
    return (
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        + _frame(_SETTINGS, 0, 0)
        + _frame(_HEADERS, _END_HEADERS, 1, headers)
        + _frame(_DATA, _END_STREAM, 1, bytes(5))
    )


def _read_frame(connection: socket.socket) -> tuple[int, int, int, bytes]:
    header = _read(connection, 9)
    kind, flags, stream = struct.unpack(">BBI", header[3:])
    return kind, flags, stream, _read(connection, int.from_bytes(header[:3], "big"))


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        piece = connection.recv(size - len(data))
        if not piece:
            raise ConnectionResetError("closed by the peer")
        data += piece
    return data
