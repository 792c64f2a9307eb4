"""When a late heartbeat counts as stuck, and which tasks and links are tested."""

import itertools
import threading
import types

import pytest

from resilient_tf.calls import ConnectionLost
from resilient_tf.cluster import health, peers
from resilient_tf.cluster.health import HealthCheck, Stall
from resilient_tf.cluster.links import Link, links_in
from resilient_tf.cluster.patience import Patience
from resilient_tf.cluster.placement import Placement
from resilient_tf.cluster.probe import Probe, Status
from resilient_tf.runtime.compat import tf


@pytest.mark.parametrize(
    ("flows", "seconds"),
    [([0], 5.5), ([0, 400], 10.5), ([400], 60.5), ([0, 0, 0, 65536], 60.5)],
    ids=["none", "a call a second", "constant chatter", "bulk in bursts"],
)
def test_traffic_puts_off_the_verdict_but_not_for_ever(flows, seconds):
    stall = Stall(0.0)
    for look, flow in zip(range(1, 1000), itertools.cycle(flows)):
        stall.look(look / 2, flow)
        if stall.exceeds(5.0):
            break
    assert look / 2 == seconds


class StuckCluster:
    """Every task answers its probes, and a heartbeat comes back only when its connection is cut."""

    needed, flow_bytes = ["/job:ps/task:0"], 0

    def __init__(self):
        self.is_cut = threading.Event()

    def probe(self, tasks):
        return dict.fromkeys(tasks, Probe(Status.SERVING, 0.0))

    def away(self, probes):
        return {}

    def describe(self, probes):
        return ""

    def cut(self):
        self.is_cut.set()

    def wait_for_the_cut(self, check):
        self.is_cut = threading.Event()
        connection = types.SimpleNamespace(suspend=lambda fault: fault)
        with pytest.raises(ConnectionLost, match="stuck"):
            check.beat(connection, self.is_cut.wait, (), lambda: None)


@pytest.mark.parametrize(("steps", "expected"), [(0, [1, 2, 4]), (1, [1, 2, 4]), (2, [1, 1, 1])])
def test_patience_stays_doubled_only_while_no_steps_get_through(monkeypatch, steps, expected):
    least, waits, double = 1 / 64, [], Patience.double
    monkeypatch.setattr(health, "_LATE_SECS", least)
    monkeypatch.setattr(health, "_LEAST_PATIENCE_SECS", least)
    monkeypatch.setattr(Patience, "double", lambda self: waits.append(self.secs / least) or double(self))
    cluster, made = StuckCluster(), []
    check = HealthCheck(cluster, "/job:worker/task:0", 60, steps_made=lambda: sum(made))
    for _ in expected:
        cluster.wait_for_the_cut(check)
        made.append(steps)
    assert waits == expected


def test_a_slow_link_keeps_the_patience_that_it_has_earned():
    patience = Patience(5.0)
    patience.double()
    patience.learn(8.0)
    patience.undo_doubling()
    assert patience.secs == 32.0


def test_a_long_stall_is_told_however_patient_the_check_has_become(monkeypatch, caplog):
    monkeypatch.setattr(health, "_LEAST_PATIENCE_SECS", 100.0)
    monkeypatch.setattr(health, "_LONGEST_UNTOLD_SECS", 0.1)
    cluster = StuckCluster()

    def answer_once_told():
        if "Waiting for the cluster" in caplog.text:
            cluster.is_cut.set()

    check = HealthCheck(cluster, "/job:worker/task:0", 60)
    assert check.beat(None, lambda: cluster.is_cut.wait(30), (), answer_once_told)


def test_while_one_server_is_away_only_that_one_is_probed(monkeypatch):
    jobs = {"ps": [f"server{each}:1" for each in range(20)], "worker": ["own:1"]}
    addresses = {
        f"/job:{job}/task:{n}": each for job, listed in jobs.items() for n, each in enumerate(listed)
    }
    asked, pauses = [], []

    def probe(address, timeout):
        asked.append(address)
        return Probe(Status.DOWN if address == "server7:1" and len(pauses) < 30 else Status.SERVING, 0.0)

    monkeypatch.setattr(peers, "probe", probe)
    monkeypatch.setattr(peers.sockets, "endpoints", lambda host, port: set())
    topology = types.SimpleNamespace(addresses=addresses, task="/job:worker/task:0")
    check = HealthCheck(peers.Peers(topology, addresses, ""), topology.task, 60)
    assert check.wait_for_peers(60, RuntimeError, pauses.append) == "/job:ps/task:7"
    assert (asked.count("server7:1"), len(asked)) == (31, 31 + 2 * 19)


def test_only_the_links_that_the_graph_uses_are_tested():
    with tf.Graph().as_default() as graph:
        with tf.device("/job:ps/task:1"):
            value = tf.random.uniform([])
        with tf.device("/job:worker/task:0"):
            relayed = tf.identity(value)
        with tf.device("/job:ps/task:2"):
            after = tf.identity(relayed)
        with tf.device("/job:ps"), tf.control_dependencies([after]):
            tf.no_op()
    servers = tuple(f"/job:ps/task:{index}" for index in range(3))
    placement = Placement(servers, frozenset(servers), servers, (*servers, "/job:worker/task:0"), (), ())
    assert links_in(graph, placement) == {Link(receiver=servers[0], sender=servers[2])}


def _read(variable):
    return tf.identity(variable)


def _gather(variable):
    return tf.raw_ops.ResourceGather(resource=variable.handle, indices=[0], dtype=tf.float32)


def _work_beside_a_read(variable):
    value = variable.value()
    with tf.device(None), tf.colocate_with(value.op):
        return tf.negative(value)


def _branch(variable):
    return tf.cond(tf.random.uniform([]) < 1, lambda: variable + 1, lambda: variable * 2)


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (_read, [(2, 1)]),
        (_work_beside_a_read, [(2, 1)]),
        (_gather, [(2, 1), (1, 2)]),
        (_branch, [(2, 1), (1, 2)]),
    ],
)
def test_an_op_that_uses_a_variable_is_taken_to_run_beside_it(use, expected):
    servers = tuple(f"/job:ps/task:{index}" for index in range(3))
    with tf.Graph().as_default() as graph:
        with tf.device(servers[1]):
            variable = tf.Variable([1.0], use_resource=True)
        with tf.device(servers[2]):
            tf.square(use(variable))
    links = links_in(graph, Placement(servers, frozenset(servers), servers, servers, (), ()))
    assert links == {Link(servers[receiver], servers[sender]) for receiver, sender in expected}
