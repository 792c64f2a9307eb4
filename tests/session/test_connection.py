"""Calls that share one of our own sessions, which the first to meet a fault closes."""

import pytest

from resilient_tf.calls import Call, ConnectionLost
from resilient_tf.runtime import compat
from resilient_tf.runtime.compat import tf
from resilient_tf.runtime.connection import Connection, side_config

from ..waiting import wait_until


@pytest.fixture
def connection(server_master):
    made = Connection(server_master, None, side_config([]))
    yield made
    made.abandon(ConnectionLost("The test is over"))
    assert made.closed.wait(60)


def replace_runs(monkeypatch, replacements):
    real = compat.OwnSession.run

    def run(session, fetch, *arguments):
        return replacements[fetch]() if fetch in replacements else real(session, fetch, *arguments)

    monkeypatch.setattr(compat.OwnSession, "run", run)


def be_cut():
    raise tf.errors.UnavailableError(None, None, "Socket closed")


def test_a_call_in_flight_on_a_closed_session_has_lost_its_connection(graph, connection, monkeypatch):
    begun, never, cut = tf.FIFOQueue(1, tf.int32), tf.FIFOQueue(1, tf.int32), tf.no_op()
    with tf.control_dependencies([begun.enqueue(1)]):
        blocked = never.dequeue()
    size = begun.size()
    replace_runs(monkeypatch, {cut: be_cut})
    call = Call(lambda: connection.run_side(graph, blocked)).start()
    wait_until(lambda: connection.run_side(graph, size))

    with pytest.raises(tf.errors.UnavailableError):
        connection.run_side(graph, cut)
    with pytest.raises(ConnectionLost) as caught:
        call.result(60)
    assert isinstance(caught.value.__cause__, tf.errors.CancelledError)
    assert not caught.value.needs_new_session


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Attempted to use a closed Session."),
        tf.errors.FailedPreconditionError(None, None, "Session is closed."),
        tf.errors.CancelledError(None, None, "Session has been closed."),
    ],
    ids=["from Python", "from the master", "from its client"],
)
def test_an_error_is_a_fault_only_if_the_session_was_closed_under_it(graph, connection, monkeypatch, error):
    failing, overtaken, cut, one = tf.no_op(), tf.no_op(), tf.no_op(), tf.constant(1)

    def fail():
        raise error

    def be_overtaken():
        with pytest.raises(tf.errors.UnavailableError):
            connection.run_side(graph, cut)
        raise error

    replace_runs(monkeypatch, {failing: fail, overtaken: be_overtaken, cut: be_cut})
    with pytest.raises(type(error)):
        connection.run_side(graph, failing)
    with pytest.raises(ConnectionLost):
        connection.run_side(graph, overtaken)
    assert connection.run_side(graph, one) == 1
