"""Which traffic excuses a late heartbeat."""

import itertools
import types

import pytest

from resilient_tf.cluster import peers
from resilient_tf.cluster.health import HealthCheck, Stall
from resilient_tf.cluster.probe import Probe, Status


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
