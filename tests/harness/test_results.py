import pytest

from resilient_tf.testing import Result
from resilient_tf.testing.results import Outage, Step, TaskResult


def task(name, status):
    return TaskResult(name, 1, status, [status], None, None, [], "", 0.0, None)


def steps(name, first_time, values):
    return [
        Step(name, first_time + n, first_time + n + 0.5, value - 1, value) for n, value in enumerate(values)
    ]


RUNNING = {name: task(name, None) for name in ("a", "b")}


def test_each_rollback_counts_against_the_fault_before_it():
    faults = [Outage("kill", "ps:0", 4, 3.7, 3.8), Outage("kill", "ps:0", 5, 6.7, 6.9)]
    result = Result(RUNNING, steps("a", 0, [1, 2, 3, 4, 3, 4, 5, 5]), faults)
    assert [fault.steps_lost for fault in result.faults] == [2, 1]
    assert (result.steps_lost, result.step) == (3, 5)


def test_steps_that_overlap_may_end_in_any_order():
    assert Result(RUNNING, [Step("a", 0, 9, 0, 1), *steps("b", 1, [2, 3, 4])], []).steps_lost == 0


@pytest.mark.parametrize("values", [[1, 2, 4, 4, 5], [1, 3, 4, 4, 5], [2, 2, 3]])
def test_a_global_step_that_is_read_late_is_not_a_rollback(values):
    assert Result(RUNNING, steps("a", 0, values), []).steps_lost == 0


def test_a_late_answer_from_before_a_rollback_is_not_a_second_one():
    late = Step("b", 2.2, 3.7, 3, 4)
    result = Result(RUNNING, [*steps("a", 0, [1, 2, 3, 1, 2, 3]), late], [])
    assert (result.steps_lost, result.step) == (3, 3)


@pytest.mark.parametrize(("status", "seconds"), [(None, None), (1, None), (0, 0.5)])
def test_recovery_waits_for_every_worker_that_has_not_finished(status, seconds):
    history = [*steps("a", 0, [1]), *steps("b", 1, [2]), *steps("a", 5, [3])]
    result = Result({**RUNNING, "b": task("b", status)}, history, [Outage("reset", "ps:0", 2, 2.0, 5.0)])
    assert result.faults[0].seconds_to_recover == seconds
