import contextlib
import socket
import socketserver
import threading
import time

import pytest

from resilient_tf.testing.network import HOST, Network, reserve_port


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            for data in iter(lambda: self.request.recv(65536), b""):
                self.request.sendall(data)
        self.server.closed.release()


class Link:
    def __init__(self, stack):
        self.stack = stack
        self.server = stack.enter_context(socketserver.ThreadingTCPServer((HOST, 0), Echo))
        self.server.closed = threading.Semaphore(0)
        threading.Thread(target=self.server.serve_forever, args=(0.01,)).start()
        stack.callback(self.server.shutdown)
        self.network = stack.enter_context(contextlib.closing(Network()))
        self.proxy = self.network.add_proxy(self.server.server_address[1])
        self.do("expect_target")

    def do(self, change, *args):
        self.network.apply(getattr(self.proxy, change), *args)

    def connect(self):
        return self.stack.enter_context(socket.create_connection((HOST, self.proxy.port), timeout=10))


@pytest.fixture
def link():
    with contextlib.ExitStack() as stack:
        yield Link(stack)


def echo(connection, data=b"ping"):
    sender = threading.Thread(target=connection.sendall, args=(data,))
    sender.start()
    with connection.makefile("rb") as stream:
        answer = stream.read(len(data))
    sender.join()
    return answer


def assert_mute(connection):
    connection.sendall(b"ping")
    connection.settimeout(0.1)
    with pytest.raises(socket.timeout):
        connection.recv(4)
    connection.settimeout(10)


def test_passes_data_unchanged(link):
    data = bytes(range(251)) * 40_000
    assert echo(link.connect(), data) == data


def test_reset_cuts_old_and_new_connections_until_healed(link):
    old = link.connect()
    assert echo(old) == b"ping"
    link.do("reset")
    with pytest.raises(ConnectionResetError):
        echo(old)
    with pytest.raises(ConnectionResetError):
        link.connect().recv(1)
    link.do("heal", "reset")
    assert echo(link.connect()) == b"ping"


def test_silence_delays_data_and_loses_none(link):
    old = link.connect()
    echo(old)
    link.do("silence", False)
    connections = [old, link.connect()]
    for connection in connections:
        assert_mute(connection)
    link.do("heal", "silence")
    assert [connection.recv(4) for connection in connections] == [b"ping", b"ping"]


def test_connections_can_stay_dead_after_a_silence(link):
    old = link.connect()
    echo(old)
    link.do("silence", True)
    link.do("heal", "silence")
    assert_mute(old)
    assert echo(link.connect()) == b"ping"
    old.close()
    assert link.server.closed.acquire(timeout=10)


def test_throttle_is_shared_by_connections(link):
    link.do("throttle", 1_000_000)
    started = time.monotonic()
    threads = [threading.Thread(target=echo, args=(link.connect(), bytes(200_000))) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert time.monotonic() - started > 0.3


def test_a_dead_task_refuses_unless_it_is_silent_too(link):
    link.do("lose_target")
    with pytest.raises(ConnectionRefusedError):
        link.connect()
    link.do("silence", False)
    assert_mute(link.connect())


def test_a_reserved_port_is_not_given_away():
    with reserve_port() as holder, socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(holder.getsockname())
