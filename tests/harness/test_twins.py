"""A fixed sample of the twin runs, and a check that the comparison can fail."""

import pytest

from benchmarks.twins.choices import OPTIONS, Choices, draw
from benchmarks.twins.twin import compare

SAMPLE = [
    Choices(partitions=2, has_table=True, input="shared_queue", saving="none", moment="update_applied"),
    Choices("supervisor", "sync_replicas", set_up="init_fn", fault="killed_chief", moment="start"),
    Choices("slim", "sparse", resources=True, input="dataset", fault="killed_server", moment="input_taken"),
    Choices(update="assignments", has_step=False, saving="by_hand", moment="last_save"),
    Choices(has_step=False, saving="by_hand", fault="killed_server", moment="last_save"),
    Choices(
        "supervisor",
        has_step=False,
        input="shared_queue",
        saving="by_hand",
        fault="killed_server",
        moment="last_save",
    ),
    Choices("supervisor", "sync_replicas", fault="killed_chief"),
    Choices(has_metric=True, local_state="server", input="staging_area", fault="killed_server"),
    Choices("supervisor", "callable", local_state="worker", set_up="by_hand", fault="killed_server"),
    Choices("creator", input="dataset", set_up="hook_restore", fault="killed_chief"),
    Choices("manager", input="queue_runner", saving="by_hand", fault="killed_server"),
    Choices("plain", "callable", has_metric=True, input="dataset", saving="by_hand", fault="killed_server"),
    Choices("plain", set_up="init_fn", saving="none", fault="killed_server", moment="start"),
]


def test_the_seeds_cover_every_choice_and_always_give_the_same_script():
    drawn = [draw(seed, has_estimator=True) for seed in range(300)]
    assert drawn == [draw(seed, has_estimator=True) for seed in range(300)]
    for name, values in OPTIONS.items():
        assert {getattr(each, name) for each in drawn} == set(values)


@pytest.mark.slow
@pytest.mark.parametrize("choices", SAMPLE, ids=str)
def test_a_script_under_a_fault_ends_as_it_does_undisturbed_on_stock(choices):
    assert choices.is_possible and compare(choices).differences == []


@pytest.mark.slow
def test_stock_under_a_fault_does_not():
    assert compare(Choices("supervisor", fault="killed_server"), protected=False).differences
