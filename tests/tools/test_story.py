"""Events add up to each fault once, and to the right losses."""

import itertools

import pytest

from resilient_tf.events import Event
from resilient_tf.telemetry.faults import LISTED_FAULTS
from resilient_tf.telemetry.story import Story

CHIEF, ONE, TWO, PS = "/job:chief/task:0", "/job:worker/task:1", "/job:worker/task:2", "/job:ps/task:0"
OPENING = [Event("start", CHIEF, 0, step=0, action="initialise"), Event("progress", CHIEF, 100, step=1000)]


def story_of(*events):
    story = Story()
    for event in (*OPENING, *events):
        story.add(event)
    return story


def recovery(task, start, end, action="rejoin", **fields):
    return Event("recovery", task, end, action=action, seconds=end - start, **fields)


REPORTS = [
    recovery(CHIEF, 100, 110, "restore", step=980, steps_lost=20, where=PS, cause="The PS restarted"),
    recovery(ONE, 99, 102, cause="Socket closed"),
    recovery(TWO, 108, 112, cause="OS Error"),
]


@pytest.mark.parametrize("reports", itertools.permutations(REPORTS))
def test_one_fault_seen_by_three_tasks_counts_once(reports):
    story = story_of(*reports, Event("end", CHIEF, 200, step=1880, action="finished"))
    (fault,) = story.faults()
    assert (fault.action, fault.where, fault.cause, fault.step) == ("restore", PS, "The PS restarted", 980)
    assert fault.tasks == {CHIEF, ONE, TWO}
    assert fault.seconds_lost == pytest.approx(13 + 2)
    assert story.totals() == pytest.approx((1, 1, 20, 15, 200, 1 - 15 / 200, 0, 0, 1))


def test_faults_in_quick_succession_stay_apart_and_share_no_time():
    story = story_of(*(recovery(task, start, start + 2) for start in (100, 101.9) for task in (CHIEF, ONE)))
    assert [fault.tasks for fault in story.faults()] == [{CHIEF, ONE}] * 2
    assert story.totals().seconds_lost == pytest.approx(3.9)


@pytest.mark.parametrize(("action", "step", "lost"), [("adopt", 1200, 0), ("restore", 900, 100)])
def test_a_second_start_means_that_the_chief_died(action, step, lost):
    (fault,) = story_of(Event("start", CHIEF, 130, step=step, action=action)).faults()
    assert "chief died" in fault.cause
    assert (fault.where, fault.action, fault.steps_lost) == (CHIEF, action, lost)
    assert fault.seconds_lost == pytest.approx(30 + lost / 10)


def test_a_break_after_a_clean_end_costs_nothing():
    story = story_of(
        Event("end", CHIEF, 100, step=1000, action="finished"),
        Event("start", CHIEF, 5000, step=1000, action="restore"),
        Event("progress", CHIEF, 5050, step=1500),
    )
    assert (story.totals(), story.state) == ((0, 0, 0, 0, 150, 1, 0, 0, 0), "running")


def test_a_preemption_is_one_fault_before_and_after_the_restart():
    story = story_of(Event("end", CHIEF, 100, step=1000, action="preempted"))
    assert (story.totals().faults, story.totals().recoveries, story.state) == (1, 0, "preempted")
    story.add(Event("start", CHIEF, 160, step=1000, action="restore"))
    (fault,) = story.faults()
    assert ("SIGTERM" in fault.cause, fault.action, fault.seconds_lost) == (True, "restore", 60)


def test_only_a_workers_restart_is_a_fault():
    story = story_of(
        Event("start", ONE, 1, action="rejoin"),
        Event("end", ONE, 20, action="failed"),
        Event("start", ONE, 50, action="rejoin", cause="The task restarted", seconds=2),
    )
    assert [(fault.where, fault.seconds_lost) for fault in story.faults()] == [(ONE, 2)]
    assert story.state == "running"


def test_totals_stay_exact_when_the_lists_are_full():
    count = 3 * LISTED_FAULTS + 1
    story = story_of(
        *(recovery(CHIEF, 100 + 10 * i, 101 + 10 * i, "restore", step=i, steps_lost=2) for i in range(count))
    )
    assert story.totals()[:3] == (count, count, 2 * count)
    assert len(story.faults()) == LISTED_FAULTS
    assert len(story.steps.items()) < count / 2 and story.steps.items()[-1][1] == count - 1


def test_batches_add_up_over_tasks_and_an_unknown_number_is_counted_apart():
    story = Story()
    for task, time, repeated in (("a", 10, 1), ("b", 10, 2), ("a", 99, None)):
        story.add(
            Event("recovery", task, time, action="restore", batches_repeated=repeated, batches_skipped=0)
        )
    story.add(Event("input", "a", 100, batches_repeated=40, batches_skipped=0))
    assert story.totals()[-3:] == (43, 0, 1)
