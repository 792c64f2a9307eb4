"""A capture fits its calls to the link, and gives way on a slow one."""

import time

import pytest

from resilient_tf.checkpoint.meter import Meter, SlowLinkError

MIB = 1 << 20


def note(meter, nbytes, seconds):
    meter.note("ps", nbytes, time.monotonic() - seconds)
    return meter.call_bytes("ps")


def test_calls_grow_on_a_quick_link_and_shrink_on_a_slow_one():
    meter = Meter()
    assert note(meter, MIB, 0.001) == 4 * MIB
    assert note(meter, 4 * MIB, 100) < MIB


def test_a_slow_link_is_left_only_once_its_allowance_is_spent():
    meter = Meter(least_rate=10 * MIB, allowed_secs=150)
    note(meter, MIB, 100)
    note(meter, 100, 1000)  # It tells the link's delay alone.
    with pytest.raises(SlowLinkError, match="10 KiB/s from ps"):
        note(meter, MIB, 100)
