"""Which traffic excuses a late heartbeat."""

import itertools

import pytest

from resilient_tf.cluster.health import Stall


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
