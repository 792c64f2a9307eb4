"""The controller, the chief and the worker under random faults, restarts and delays, with no cluster."""

import collections
import sys

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from resilient_tf.errors import ResilientError
from resilient_tf.recovery import protocol
from resilient_tf.recovery.protocol import Join, Start

from .simulation import HOSTS, Server, World

CALM_ROUNDS = 150

a_task = st.integers(0, 3)
a_schedule = st.lists(st.tuples(a_task, st.integers(1, 12), st.permutations(HOSTS)), max_size=4)


def check_agreement(world):
    world.keep_pace(CALM_ROUNDS)
    before = {task: (task.state.now.epoch, task.steps) for task in world.tasks.values()}
    world.keep_pace(10)
    final = world.tasks["chief"].state.now.marker
    assert all(server.marker == final for server in world.servers.values()), "no agreement"
    assert world.all_hold(final.load), "no agreement"
    for task, (epoch, steps) in before.items():
        joined = task.state.now.marker
        assert task.state.now.epoch == epoch and task.steps > steps, "no agreement"
        assert (joined.load, joined.generation) == (final.load, final.generation), "no agreement"
    if world.coupled and not world.has_two_chiefs:
        assert world.tokens == collections.Counter(world.names), "a token is lost or spare"


class Cluster(RuleBasedStateMachine):
    """After each fault, some tasks get a few messages further and the others are delayed."""

    world = None

    @initialize(coupled=st.booleans(), workers=st.integers(2, 3), rounds=st.integers(0, 25))
    def start(self, coupled, workers, rounds):
        self.world = World(coupled, workers)
        self.world.keep_pace(rounds)

    def task(self, index):
        return self.world.tasks[self.world.names[index % len(self.world.names)]]

    @rule(rounds=st.integers(1, 25))
    def keep_pace(self, rounds):
        self.world.keep_pace(rounds)

    @rule(schedule=a_schedule)
    def race(self, schedule):
        for index, messages, order in schedule:
            self.task(index).order = order
            for _ in range(messages):
                self.task(index).advance()

    @rule(host=st.sampled_from(HOSTS), schedule=a_schedule)
    def restart_server(self, host, schedule):
        self.world.servers[host] = Server()
        self.race(schedule)

    @rule(index=a_task, schedule=a_schedule)
    def restart_task(self, index, schedule):
        self.world.start(self.task(index).name)
        self.race(schedule)

    @rule(index=a_task, schedule=a_schedule)
    def reset_connection(self, index, schedule):
        self.task(index).reset()
        self.race(schedule)

    @rule(messages=st.integers(1, 12), order=st.permutations(HOSTS), dies=st.booleans())
    def interrupt_chief(self, messages, order, dies):
        """Most of what can go wrong starts with a chief that stops in the middle of its work."""
        self.race([(0, messages, order)])
        (self.restart_task if dies else self.reset_connection)(0, [])

    @rule()
    def calm(self):
        check_agreement(self.world)

    def teardown(self):
        if self.world and sys.exc_info()[1] is None:
            self.calm()


def explore(examples):
    run_state_machine_as_test(
        Cluster,
        settings=settings(
            max_examples=examples,
            stateful_step_count=25,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )


def test_all_tasks_agree_once_faults_stop_and_live_state_is_kept():
    explore(100)


@pytest.mark.parametrize("name", ["chief", "worker0"])
def test_a_reset_keeps_the_session_and_disturbs_no_other_task(name):
    world = World(coupled=False, workers=2)
    check_agreement(world)
    world.tasks[name].reset()
    check_agreement(world)
    assert {task.name: task.state.now.recoveries for task in world.tasks.values()} == {
        each: each == name for each in world.names
    }
    assert [task.sessions for task in world.tasks.values()] == [1, 1, 1]


@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize("messages", range(1, 32))
def test_a_replaced_chief_stops_and_leaves_none_of_its_load(coupled, messages):
    """It freezes at each point of a restore, and wakes up once its successor trains."""
    world = World(coupled, workers=1)
    check_agreement(world)
    world.has_two_chiefs, world.servers["ps1"], old = True, Server(), world.tasks["chief"]
    for _ in range(messages):
        world.keep_pace(1)
    world.start("chief")
    check_agreement(world)
    with pytest.raises(ResilientError, match="has become the chief"):
        for _ in range(CALM_ROUNDS):
            old.advance()
    check_agreement(world)


@pytest.mark.parametrize("has_moved", [False, True])
def test_only_after_a_move_does_a_load_wait_for_independent_workers(has_moved, caplog):
    world = World(coupled=False, workers=1)
    check_agreement(world)
    world.servers["ps1"], world.moved = Server(), {"ps1"} if has_moved else set()
    while world.servers["ps1"].weights is None:
        world.tasks["chief"].advance()
    assert ("Waiting for worker0 to leave its step" in caplog.text) == has_moved
    check_agreement(world)


def _any_state_is_intact(markers, stateful):
    return None if None in markers.values() else protocol.newest(markers.values())


def _always_resumes(markers, stateful, intent):
    return Start.RESUME


def _ignores_generations(markers, joined):
    return all(marker is not None and marker.load == joined.load for marker in markers.values())


def _never_asks_to_regroup(markers, slot, worker, decide=protocol.worker_action):
    action = decide(markers, slot, worker)
    return Join.NOW if action is Join.REQUEST else action


@pytest.mark.parametrize(
    ("name", "mistake", "verdict"),
    [
        ("intact", _any_state_is_intact, "half-loaded"),
        ("chief_at_start", _always_resumes, "rolled back"),
        ("is_current", _ignores_generations, "no agreement"),
        ("worker_action", _never_asks_to_regroup, "lost or spare"),
    ],
)
def test_a_mistake_in_the_protocol_is_caught(monkeypatch, name, mistake, verdict):
    monkeypatch.setattr(protocol, name, mistake)
    with pytest.raises(AssertionError, match=verdict):
        explore(2000)
