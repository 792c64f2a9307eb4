"""Which traffic excuses a late heartbeat."""

import itertools
import types

import pytest

from resilient_tf.cluster import peers
from resilient_tf.cluster.health import HealthCheck, Stall
from resilient_tf.cluster.links import Link, links_in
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
