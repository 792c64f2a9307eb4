"""Snapshots stay within their budget."""

import math

import pytest

from resilient_tf.snapshots.schedule import Moment, Pace


def interval(length, usual_rate, rate_meanwhile, streams):
    pace, now = Pace(0.03), Moment(0, 0)
    for _ in range(4):
        began = Moment(now.time + 60, now.steps + int(60 * usual_rate))
        now = Moment(began.time + length, began.steps + int(length * rate_meanwhile))
        pace.record(began, now, streams, math.inf)
    return pace.interval_secs(streams)


@pytest.mark.parametrize(
    ("length", "usual_rate", "rate_meanwhile", "streams", "seconds"),
    [
        pytest.param(0.01, 100, 0, False, 1, id="tiny"),
        pytest.param(3, 100, 0, False, 100, id="pauses"),
        pytest.param(3, 100, 50, True, 50, id="halves the rate"),
        pytest.param(3, 100, 110, True, 25, id="unfelt"),
        pytest.param(3, 0.5, 1, True, 100, id="too few steps to tell"),
        pytest.param(0.15, 1000, 1000, True, 2, id="little at risk"),
        pytest.param(0.045, 1000, 1000, True, 1.5, id="charged in full"),
    ],
)
def test_the_interval_follows_what_a_capture_costs(length, usual_rate, rate_meanwhile, streams, seconds):
    assert interval(length, usual_rate, rate_meanwhile, streams) == pytest.approx(seconds)


def test_the_first_capture_that_streams_comes_early_to_show_what_it_costs():
    pace = Pace(0.03)
    pace.record(Moment(0, 0), Moment(3, 0), False, math.inf)
    assert pace.interval_secs(streams=False) == pytest.approx(100)
    assert pace.interval_secs(streams=True) == pytest.approx(25)
    pace.record(Moment(25, 2200), Moment(28, 2200), True, math.inf)
    assert pace.interval_secs(streams=True) == pytest.approx(100)


@pytest.mark.parametrize(("earlier", "seconds"), [(1, 16.7), (7, 8.3)])
def test_a_capture_that_an_outage_stalls_counts_for_no_more_than_another(earlier, seconds):
    pace, now = Pace(0.03), Moment(0, 0)
    pace.record(Moment(-1, 0), now, False, math.inf)
    for length, steps in [(1, 100)] * earlier + [(60, 0)]:
        began = Moment(now.time + 10, now.steps + 1000)
        now = Moment(began.time + length, began.steps + steps)
        pace.record(began, now, True, math.inf)
    assert pace.interval_secs(streams=True) == pytest.approx(seconds, abs=0.1)
