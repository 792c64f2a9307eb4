"""The protocol's decisions under random faults, restarts and delays, with no cluster.

Each task is a generator that calls `protocol` as `chief.py` and `worker.py` do, and yields at each message.
So a read may be stale when it is used, and a write may reach some servers and not others.
"""

import collections
import dataclasses
import itertools
import sys

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from resilient_tf.cluster.markers import LOADING, READY, REGROUPING, Marker, Slot, members
from resilient_tf.recovery import protocol
from resilient_tf.recovery.protocol import Join, Repair, Start

HOSTS = ("ps0", "ps1")
INTENT = protocol.Intent(directory="run", signature="model")
PATIENT_LOOKS = 8
CALM_ROUNDS = 150


class Severed(Exception):
    pass


@dataclasses.dataclass
class Server:
    marker: object = None
    weights: object = None
    """The load that its variables descend from."""
    slots: dict = dataclasses.field(default_factory=dict)


class World:
    """The servers, and the truth that no task can see."""

    def __init__(self, coupled):
        self.coupled = coupled
        self.servers = {host: Server() for host in HOSTS}
        self.clock = itertools.count(1)
        self.complete_loads = set()
        self.published_load = None
        self.tokens = collections.Counter()
        """How often each task has run its set-up since the last drain."""

    def all_hold(self, load):
        return load is not None and all(server.weights == load for server in self.servers.values())

    def check_whole(self, marker):
        assert marker.load in self.complete_loads, "a half-loaded state was joined"


class Link:
    """Like a session, it fails on a server that has restarted since it was opened."""

    def __init__(self, world):
        self._world, self._servers = world, dict(world.servers)

    def reach(self, host):
        if self._servers[host] is not self._world.servers[host]:
            raise Severed
        return self._servers[host]


class Task:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.order = HOSTS
        """The order in which its next message reaches the servers."""
        self.joined = None
        self.steps = 0
        self.sever()

    def sever(self):
        self.joined, self._session = None, self._run_session()

    def advance(self):
        try:
            next(self._session)
        except Severed:
            self.sever()

    def _run_session(self):
        self.link = Link(self.world)
        marker = yield from self.establish()
        self.world.check_whole(marker)
        yield
        self.link.reach(HOSTS[0])
        self.world.tokens[self.name] += 1
        self.joined = marker
        while True:
            yield
            weights = {self.link.reach(host).weights for host in HOSTS}
            assert weights == {marker.load}, "a half-loaded state was joined"
            self.steps += 1
            markers, slots = yield from self.look()
            self.react(markers, slots)

    def look(self):
        markers = {}
        for host in self.order:
            server = self.link.reach(host)
            markers[host] = server.marker
            if host == HOSTS[0]:
                slots = dict(server.slots)
            yield
        return markers, slots


class Worker(Task):
    last = None

    def establish(self):
        us = protocol.Worker(self.name, self.world.coupled, self.last, INTENT.directory)
        while True:
            markers, slots = yield from self.look()
            slot, marker = slots.get(self.name, Slot()), protocol.newest(markers.values())
            action = protocol.worker_action(markers, slot, us)
            assert action not in (Join.STRAY, Join.OVER), "a worker was sent away"
            if action is Join.NOW:
                self.last = marker
                yield from self.write_slot(Slot(joined=marker.generation))
                yield from self.confirm(marker)
                return marker
            if action is not Join.WAIT:
                yield from self.write_slot(Slot(slot.joined, marker.generation + (action is Join.REQUEST)))

    def confirm(self, marker):
        markers, _ = yield from self.look()
        if not protocol.is_current(markers, marker):
            raise Severed

    def react(self, markers, slots):
        if not protocol.is_current(markers, self.joined):
            raise Severed

    def write_slot(self, slot):
        self.link.reach(HOSTS[0]).slots[self.name] = slot
        yield


class Chief(Task):
    def __init__(self, world, name, workers):
        super().__init__(world, name)
        self.workers, self.slots = workers, {}
        self.marker, self.holds_run = None, False

    def establish(self):
        markers, slots = yield from self.look()
        self.slots.update(slots)
        repair = self.marker and protocol.chief_after_fault(markers, HOSTS, self.marker)
        assert repair is not Repair.YIELD, "the only chief gave way"
        if not self.holds_run:
            yield from self.begin(markers)
        elif repair is Repair.RESTORE:
            yield from self.load(markers, self.marker, fence=self.world.coupled)
        else:
            yield from self.regroup(markers)
        self.link.reach(HOSTS[0])
        self.world.tokens.clear()
        yield
        yield from self.write(state=READY, was_ready=True)
        return self.marker

    def react(self, markers, slots):
        if not protocol.is_current(markers, self.marker):
            raise Severed
        self.slots.update(slots)
        if protocol.regroup_requests(slots, self.marker):
            raise Severed

    def begin(self, markers):
        start, last = protocol.chief_at_start(markers, HOSTS, INTENT), protocol.newest(markers.values())
        term = self.marker.term if self.marker else next(self.world.clock)
        if start is Start.ADOPT:
            self.marker = dataclasses.replace(protocol.intact(markers, HOSTS), term=term)
            self.holds_run = True
            self.world.check_whole(self.marker)
            yield from self.regroup(markers)
            return
        generation = protocol.next_generation(markers, self.marker)
        self.marker = Marker(
            LOADING,
            "run",
            load=0,
            generation=generation,
            term=term,
            first_generation=last.first_generation if last and start is Start.RESUME else generation,
            directory=INTENT.directory,
            signature=INTENT.signature,
            coupled=self.world.coupled,
        )
        yield from self.load(markers, last, fence=True)
        self.holds_run = True

    def load(self, markers, previous, fence):
        world = self.world
        generation = max(protocol.next_generation(markers, previous), self.marker.generation)
        yield from self.write(state=LOADING, load=next(world.clock), generation=generation, absent=())
        if fence and previous is not None:
            yield from self.wait_for_workers(markers, previous)
        for host in self.order:
            assert not world.all_hold(world.published_load), "live state was rolled back"
            self.link.reach(host).weights = self.marker.load
            yield
        world.complete_loads.add(self.marker.load)

    def regroup(self, markers):
        previous = self.marker
        if previous.coupled:
            yield from self.write(state=REGROUPING, generation=protocol.next_generation(markers, previous))
            yield from self.wait_for_workers(markers, previous)

    def wait_for_workers(self, markers, previous):
        expected = set(members(self.slots, previous))
        if previous.coupled and not self.slots and markers[HOSTS[0]] is None:
            expected = set(self.workers)
        for _ in range(PATIENT_LOOKS):
            self.slots.update(self.link.reach(HOSTS[0]).slots)
            expected |= set(members(self.slots, previous))
            yield
            stepping = protocol.still_stepping(expected, self.slots, self.marker.generation)
            if not stepping:
                break
        self.marker = dataclasses.replace(self.marker, absent=tuple(stepping) if previous.coupled else ())

    def write(self, **changes):
        self.marker = dataclasses.replace(self.marker, **changes)
        for host in self.order:
            self.link.reach(host).marker = self.marker
            if self.marker.state == READY:
                self.world.published_load = self.marker.load
            yield


a_task = st.integers(0, 3)
a_schedule = st.lists(st.tuples(a_task, st.integers(1, 12), st.permutations(HOSTS)), max_size=4)


class Cluster(RuleBasedStateMachine):
    """After each fault, some tasks get a few messages further and the others are delayed."""

    tasks = ()

    @initialize(coupled=st.booleans(), workers=st.integers(2, 3), rounds=st.integers(0, 20))
    def start(self, coupled, workers, rounds):
        self.world = World(coupled)
        self.names = ["chief", *(f"worker{index}" for index in range(workers))]
        self.tasks = [self.new_task(name) for name in self.names]
        self.keep_pace(rounds)

    def new_task(self, name):
        return Chief(self.world, name, self.names[1:]) if name == "chief" else Worker(self.world, name)

    @rule(rounds=st.integers(1, 25))
    def keep_pace(self, rounds):
        for task in self.tasks * rounds:
            task.advance()

    @rule(schedule=a_schedule)
    def race(self, schedule):
        for index, messages, order in schedule:
            task = self.tasks[index % len(self.tasks)]
            task.order = order
            for _ in range(messages):
                task.advance()

    @rule(host=st.sampled_from(HOSTS), schedule=a_schedule)
    def restart_server(self, host, schedule):
        self.world.servers[host] = Server()
        self.race(schedule)

    @rule(index=a_task, schedule=a_schedule)
    def restart_task(self, index, schedule):
        index %= len(self.tasks)
        self.tasks[index] = self.new_task(self.names[index])
        self.race(schedule)

    @rule(index=a_task, schedule=a_schedule)
    def reset_connection(self, index, schedule):
        self.tasks[index % len(self.tasks)].sever()
        self.race(schedule)

    @rule(messages=st.integers(1, 12), order=st.permutations(HOSTS), dies=st.booleans())
    def interrupt_chief(self, messages, order, dies):
        """Most of what can go wrong starts with a chief that stops in the middle of its work."""
        self.race([(0, messages, order)])
        (self.restart_task if dies else self.reset_connection)(0, [])

    @rule()
    def calm(self):
        self.keep_pace(CALM_ROUNDS)
        before = [(task.joined, task.steps) for task in self.tasks]
        self.keep_pace(10)
        final = self.tasks[0].marker
        assert all(server.marker == final for server in self.world.servers.values()), "no agreement"
        for task, (joined, steps) in zip(self.tasks, before):
            assert joined is not None and task.joined is joined and task.steps > steps, "no agreement"
            assert (joined.load, joined.generation) == (final.load, final.generation), "no agreement"
        if self.world.coupled:
            assert self.world.tokens == collections.Counter(self.names), "a token is lost or spare"

    def teardown(self):
        if self.tasks and sys.exc_info()[1] is None:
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
