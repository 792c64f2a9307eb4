"""Calls that share one of our own sessions."""

import pytest

from resilient_tf.calls import Call, ConnectionLost
from resilient_tf.runtime import compat
from resilient_tf.runtime.compat import tf
from resilient_tf.runtime.connection import Connection, side_config

from ..waiting import wait_until


class SharedSession:
    """One call waits in it for a value when another meets a fault."""

    def __init__(self, graph, connection, monkeypatch):
        begun, values = (tf.FIFOQueue(1, tf.int32, shared_name=name) for name in ("begun", "values"))
        with tf.control_dependencies([begun.enqueue(1)]):
            take = values.dequeue()
        self.put, self._cut, size = values.enqueue(7), tf.no_op(), begun.size()
        self._graph, self._connection = graph, connection
        self.used, self.closed = [], []
        real_run, real_close = compat.OwnSession.run, compat.OwnSession.close

        def run(session, fetch, *arguments):
            self.used.append(session)
            if fetch is self._cut:
                raise tf.errors.UnavailableError(None, None, "Socket closed")
            return real_run(session, fetch, *arguments)

        def close(session):
            self.closed.append(session)
            real_close(session)

        monkeypatch.setattr(compat.OwnSession, "run", run)
        monkeypatch.setattr(compat.OwnSession, "close", close)
        self.waiting = Call(lambda: connection.run_side(graph, take)).start()
        wait_until(lambda: connection.run_side(graph, size))

    def meet_a_fault(self):
        with pytest.raises(tf.errors.UnavailableError):
            self._connection.run_side(self._graph, self._cut)


def abandon(connection):
    connection.abandon(ConnectionLost("Given up"))
    assert connection.closed.wait(60)


def test_a_fault_of_one_call_leaves_the_others_alone(graph, server_master, monkeypatch):
    connection = Connection(server_master, None, side_config([]))
    shared = SharedSession(graph, connection, monkeypatch)
    shared.meet_a_fault()
    connection.run_side(graph, shared.put)
    assert shared.waiting.result(60) == 7
    first, second = shared.used[0], shared.used[-1]
    assert first is not second
    wait_until(lambda: first in shared.closed)
    assert second not in shared.closed
    abandon(connection)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_giving_up_closes_a_session_in_use_and_its_calls_learn_why(graph, master, monkeypatch, is_replaced):
    connection = Connection(master, None, side_config([]), in_process=not master)
    shared = SharedSession(graph, connection, monkeypatch)
    if is_replaced:
        shared.meet_a_fault()
    abandon(connection)
    assert shared.used[0] in shared.closed
    with pytest.raises(ConnectionLost, match="Given up"):
        shared.waiting.result(60)
    with pytest.raises(ConnectionLost, match="Given up"):
        connection.run_side(graph, shared.put)
