"""Loopback ports, and a TCP proxy that resets, silences or throttles the connections to one of them."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import struct
import threading
from typing import Any, Callable

HOST = "127.0.0.1"
_CHUNK_BYTES = 1 << 18
_THROTTLED_CHUNK_SECS = 0.02
# The first bytes may belong to a call whose failure TensorFlow ignores. By then a step's call is waiting too.
_RESET_DELAY_SECS = 0.15


def reserve_port() -> socket.socket:
    """A bound socket that keeps its port from other programs, and lets a server of ours listen on it."""
    holder = socket.socket()
    holder.bind((HOST, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


class _End(asyncio.BufferedProtocol):
    """One of the two sockets of a proxied connection. It passes what it reads to the other."""

    def __init__(self, proxy: Proxy, other: _End | None = None) -> None:
        self._proxy = proxy
        self._inbound = other is None
        self.other = other
        self.transport: Any = None
        self.forgotten = False
        self._holds: set[str] = set()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._proxy.ends.add(self)
        # Before Python 3.11, a transport starts reading even if it was paused in this call.
        asyncio.get_event_loop().call_soon(self.hold, "connecting", True)
        if self._inbound:
            self._connecting = asyncio.ensure_future(self._connect())

    async def _connect(self) -> None:
        await self._proxy.audible.wait()
        if self._proxy.resetting:
            return self.reset()
        try:
            _, other = await asyncio.get_event_loop().create_connection(
                lambda: _End(self._proxy, self), HOST, self._proxy.target_port
            )
        except OSError:
            return self.reset()
        if self.transport.is_closing():
            return other.reset()
        self.other, other.forgotten = other, self.forgotten
        for end in (self, other):
            end.hold("silence", not self._proxy.audible.is_set())
            end.hold("connecting", False)

    def hold(self, reason: str, held: bool) -> None:
        (self._holds.add if held else self._holds.discard)(reason)
        (self.transport.pause_reading if self._holds else self.transport.resume_reading)()

    def get_buffer(self, sizehint: int) -> memoryview:
        rate = self._proxy.bytes_per_sec
        return self._proxy.buffer[: max(1, int(rate * _THROTTLED_CHUNK_SECS))] if rate else self._proxy.buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self.other is None or self.forgotten:
            return
        if self._proxy.resetting:
            asyncio.get_event_loop().call_later(_RESET_DELAY_SECS, self.reset)
            return
        self.other.transport.write(bytes(self._proxy.buffer[:nbytes]))
        if self._proxy.bytes_per_sec:
            self.hold("throttle", True)
            free_at = self._proxy.occupy(self._inbound, nbytes)
            asyncio.get_event_loop().call_at(free_at, self.hold, "throttle", False)

    def pause_writing(self) -> None:
        if self.other:
            self.other.hold("backlog", True)

    def resume_writing(self) -> None:
        if self.other:
            self.other.hold("backlog", False)

    def connection_lost(self, exc: Exception | None) -> None:
        self._proxy.ends.discard(self)
        if self._inbound:
            self._connecting.cancel()
        if self.other and (exc or self.forgotten or self._proxy.resetting):
            self.other.reset()
        elif self.other:
            self.other.transport.close()

    def reset(self) -> None:
        if self in self._proxy.ends:
            with contextlib.suppress(OSError):
                no_linger = struct.pack("ii", 1, 0)
                self.transport.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, no_linger
                )
            self.transport.abort()


class Proxy:
    """The state of one address. Use it through `Network.apply`, which runs on the network's thread."""

    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self._holder = reserve_port()
        self.port: int = self._holder.getsockname()[1]
        self._listener: socket.socket | None = None
        self._target_listens = False
        self._watching: Any = None
        self.ends: set[_End] = set()
        self.buffer = memoryview(bytearray(_CHUNK_BYTES))
        self.audible = asyncio.Event()
        self.audible.set()
        self.resetting = False
        self.bytes_per_sec = 0.0
        self._forgetful = False
        self._free_at = {True: 0.0, False: 0.0}

    def expect_target(self) -> None:
        """Goes on refusing connections until the target accepts them."""
        with socket.socket() as probe:
            self._target_listens = probe.connect_ex((HOST, self.target_port)) == 0
        if not self._target_listens:
            self._watching = asyncio.get_event_loop().call_later(0.005, self.expect_target)
        self._listen_or_refuse()

    def lose_target(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._target_listens = False
        self._listen_or_refuse()

    def _listen_or_refuse(self) -> None:
        # A silent address gives nothing away, not even that its task is dead.
        wanted = self._target_listens or not self.audible.is_set()
        if wanted and self._listener is None:
            self._listener = socket.socket()
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._listener.setblocking(False)
            self._listener.bind((HOST, self.port))
            self._listener.listen(socket.SOMAXCONN)
            asyncio.get_event_loop().add_reader(self._listener, self._accept, self._listener)
        elif not wanted and self._listener is not None:
            asyncio.get_event_loop().remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            connection, _ = listener.accept()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            loop: Any = asyncio.get_event_loop()
            asyncio.run_coroutine_threadsafe(
                loop.connect_accepted_socket(lambda: _End(self), connection), loop
            )

    def occupy(self, inbound: bool, nbytes: int) -> float:
        """Books the link, which all connections share, and returns when it is free in that direction."""
        # A late timer may catch up by one chunk, or the link would carry less than its rate.
        start = max(self._free_at[inbound], asyncio.get_event_loop().time() - _THROTTLED_CHUNK_SECS)
        self._free_at[inbound] = start + nbytes / self.bytes_per_sec
        return self._free_at[inbound]

    def reset(self) -> None:
        """Strikes each connection with a call on it, since gRPC may redial an idle one unnoticed."""
        self.resetting = True

    def _reset_all(self) -> None:
        for end in list(self.ends):
            end.reset()

    def silence(self, forgetful: bool) -> None:
        self._forgetful |= forgetful
        self.audible.clear()
        self._listen_or_refuse()
        for end in self.ends:
            end.hold("silence", True)

    def throttle(self, bytes_per_sec: float) -> None:
        self.bytes_per_sec = bytes_per_sec

    def heal(self, kind: str) -> None:
        if kind == "reset":
            if self.resetting:
                self._reset_all()
            self.resetting = False
        elif kind == "throttle":
            self.bytes_per_sec = 0.0
        else:
            for end in self.ends:
                end.forgotten |= self._forgetful
                end.hold("silence", False)
            self._forgetful = False
            self.audible.set()
            self._listen_or_refuse()

    def close(self) -> None:
        self.heal("silence")
        self.lose_target()
        self._holder.close()
        self.reset()
        self._reset_all()


class Network:
    """Runs any number of proxies on one thread."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._proxies: list[Proxy] = []
        self._thread = threading.Thread(target=self._loop.run_forever, name="cluster-network", daemon=True)
        self._thread.start()

    def add_proxy(self, target_port: int) -> Proxy:
        async def create() -> Proxy:
            return Proxy(target_port)

        self._proxies.append(asyncio.run_coroutine_threadsafe(create(), self._loop).result())
        return self._proxies[-1]

    def apply(self, change: Callable[..., None], *args: Any) -> None:
        async def call() -> None:
            change(*args)
            # Closing a socket, and ending the tasks that wait on it, takes the loop a few turns.
            for _ in range(6):
                await asyncio.sleep(0)

        asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def close(self) -> None:
        for proxy in self._proxies:
            self.apply(proxy.close)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
