"""The real controller, chief and worker, on servers that are plain objects.

Each task is a greenlet that gives way after each message. So a read may be stale when it is used, and a write
may reach some servers and not others.
"""

import collections
import dataclasses
import itertools
import math
import types
from concurrent import futures

import greenlet

from resilient_tf.calls import ConnectionLost
from resilient_tf.cluster.markers import READY, View
from resilient_tf.cluster.probe import Probe, Status
from resilient_tf.policy import RetryPolicy
from resilient_tf.recovery.chief import Chief
from resilient_tf.recovery.controller import Controller
from resilient_tf.recovery.event_queue import EventQueue
from resilient_tf.recovery.state import CHECKPOINT, SNAPSHOT, Load, Phase, Profile, SharedState
from resilient_tf.recovery.worker import Patience, Worker

HOSTS = ("ps0", "ps1")
# A task's time passes only in its pauses, at this rate. A chief then waits about ten looks for a worker.
SPEED = 10


@dataclasses.dataclass
class Server:
    marker: object = None
    weights: object = None
    """The load that its variables descend from."""
    slots: dict = dataclasses.field(default_factory=dict)


class World:
    """The servers, and the truth that no task can see."""

    def __init__(self, coupled, workers):
        self.coupled = coupled
        self.names = ["chief", *(f"worker{index}" for index in range(workers))]
        self.servers = {host: Server() for host in HOSTS}
        self.serials = itertools.count(1000, 1000)
        self.complete_loads = set()
        self.published_load = None
        self.tokens = collections.Counter()
        """How often each task has run its set-up since the last drain."""
        self.has_two_chiefs = False
        self.moved = set()
        self.tasks = {}
        for name in self.names:
            self.start(name)

    def start(self, name):
        self.tasks[name] = Task(self, name)

    def keep_pace(self, rounds):
        for task in list(self.tasks.values()) * rounds:
            task.advance()

    def all_hold(self, load):
        return load is not None and all(server.weights == load for server in self.servers.values())

    def check_whole(self, load):
        assert self.has_two_chiefs or load in self.complete_loads, "a half-loaded state was joined"


class Clock:
    def __init__(self, world):
        self._world, self._now = world, 0.0

    def now(self):
        return self._now

    def sleep(self, seconds, until=None):
        self._now += SPEED * seconds
        return False

    def next_serial(self):
        return next(self._world.serials)


class Connection:
    """Like a session, it outlives a reset, and fails for good on a server that has restarted."""

    def __init__(self, task):
        self.fault, self.is_reset = None, False
        self._task, self._servers = task, dict(task.world.servers)

    def reach(self, host):
        return self.reach_at_once([host])[0]

    def reach_at_once(self, hosts):
        greenlet.getcurrent().parent.switch()
        if self.fault is not None:
            raise self.fault
        if any(self._servers[host] is not self._task.world.servers[host] for host in hosts):
            raise ConnectionLost("A server has restarted", needs_new_session=True)
        if self.is_reset:
            self.is_reset = False
            raise ConnectionLost("Connection reset")
        return [self._servers[host] for host in hosts]

    def pause(self, seconds):
        self._task.clock.sleep(seconds)

    def suspend(self, fault):
        return fault

    def resume(self):
        pass

    def abandon(self, fault):
        self.fault = self.fault or fault


class Markers:
    def __init__(self, task):
        self._task = task

    def look(self, connection, everywhere=True, slots=True):
        markers, found = {}, {}
        for host in self._task.order if everywhere else HOSTS[:1]:
            server = connection.reach(host)
            markers[host] = server.marker
            if slots and host == HOSTS[0]:
                found = dict(server.slots)
        return View({host: markers[host] for host in sorted(markers)}, found)

    def write_marker(self, connection, marker, loaded=()):
        taken = []
        for host in self._task.order:
            server = connection.reach(host)
            held = server.marker
            has_load = host not in loaded or (held is not None and held.load == marker.load)
            taken.append(has_load and (held is None or held.term <= marker.term))
            if taken[-1]:
                server.marker = marker
                if marker.state == READY:
                    self._task.world.published_load = marker.load
        return all(taken)

    def write_slots(self, connection, slots):
        if slots:
            connection.reach(HOSTS[0]).slots.update(slots)

    def write_contract(self, connection, contract):
        pass

    def read_contract(self, connection):
        return {}


class Loader:
    progress, committed_serial, stateful = (None, 0), 0, frozenset(HOSTS)

    def __init__(self, task):
        self._task, self._world = task, task.world

    def read_directory(self):
        stamp = types.SimpleNamespace(run_id="run", run_name=None, serial=0)
        return types.SimpleNamespace(stamp=stamp, newest="model", edited=False, has_checkpoints=True)

    def from_snapshot(self, connection, finite_only=False):
        return self._load(connection, SNAPSHOT)

    def as_stock_does(self, connection):
        return self._load(connection, CHECKPOINT)

    def is_initialised(self, connection):
        return all(connection.reach(host).weights is not None for host in self._task.order)

    is_worth_adopting = is_initialised

    def drain_tokens(self, connection, step):
        connection.reach(HOSTS[0])
        self._world.tokens.clear()

    def _nothing(self, *arguments):
        return None

    begin_run = finish_load = revive = read_step = _nothing

    def needs_redo(self, load):
        return False

    def _load(self, connection, source):
        world, load = self._world, self._task.state.now.marker.load
        for host in self._task.order:
            server = connection.reach(host)
            is_live = world.all_hold(world.published_load)
            assert world.has_two_chiefs or not is_live, "live state was rolled back"
            server.weights = load
        world.complete_loads.add(load)
        return Load(source, warm_start_done=True)


class Connector:
    def __init__(self, task):
        self._task = task

    def open(self, previous):
        self._task.sessions += 1
        return Connection(self._task)

    def watching(self, connection, work):
        return work()

    def triage(self):
        return lambda error, connection: error if isinstance(error, ConnectionLost) else None

    def set_up(self, phase, connection, outcome, is_new):
        task, done = self._task, futures.Future()
        if phase is Phase.LOCAL_SETUP:
            task.world.check_whole(task.state.now.marker.load)
            connection.reach(HOSTS[0])
            task.world.tokens[task.name] += 1
        done.set_result(None)
        return done

    def inspect(self, connection, view):
        return []

    def _nothing(self, *arguments, **settings):
        pass

    wait_for_peers = prepare = recovered = after_failed_set_up = _nothing


class Task:
    """One process. It steps and sends a heartbeat by turns, and its controller handles what they post."""

    def __init__(self, world, name):
        self.world, self.name, self.incarnation = world, name, str(next(world.serials))
        self.order = HOSTS
        """The order in which its next message reaches the servers."""
        self.steps = self.sessions = 0
        self.state, self.clock = SharedState(), Clock(world)
        self._events, self._markers = EventQueue(self.state), Markers(self)
        profile = Profile(name, name, HOSTS, tuple(world.names), directory="run", coupled=world.coupled)
        parts = profile, self.state, self._markers, Loader(self), self, self.clock
        if name == "chief":
            role = Chief(*parts, own_terms=set())
        else:
            role = Worker(*parts, patience=Patience(profile, TimeoutError), joined_terms=set())
        policy = RetryPolicy(math.inf, initial_wait_secs=0)
        self._controller = Controller(self.state, self._events, role, Connector(self), policy, self.clock)
        self._greenlet = greenlet.greenlet(self._run)

    def advance(self):
        """By one message. It raises what ends the task."""
        self._greenlet.switch()

    def reset(self):
        if self.state.now.connection is not None:
            self.state.now.connection.is_reset = True

    def probe(self, tasks):
        return {name: Probe(Status.SERVING, 0.0, self.world.tasks[name].incarnation) for name in tasks}

    def has_moved(self, task):
        return task in self.world.moved

    def _run(self):
        self._controller.start()
        while True:
            seen = self.state.now
            try:
                # An asynchronous step that spans a load is only one more stale update.
                weights = {server.weights for server in seen.connection.reach_at_once(HOSTS)}
                is_whole = weights == {seen.load.id} or self.world.has_two_chiefs
                assert is_whole, "a half-loaded state was joined"
                self.steps += 1
                self._events.post_heartbeat(seen, self._markers.look(seen.connection))
            except ConnectionLost as fault:
                self._events.post_fault(seen, fault)
            self._controller.handle_next_event()
