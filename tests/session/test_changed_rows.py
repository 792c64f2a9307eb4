"""A chain holds every changed row, whatever writes beside a capture and whichever captures fail."""

import contextlib
import itertools
import threading
import uuid

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from resilient_tf.calls import ConnectionLost
from resilient_tf.checkpoint import slices
from resilient_tf.checkpoint.contents import Contents
from resilient_tf.checkpoint.meter import Meter
from resilient_tf.runtime.compat import tf
from resilient_tf.runtime.connection import Connection, side_config
from resilient_tf.runtime.model import Model
from resilient_tf.snapshots import row_ops, tracked
from resilient_tf.snapshots.chains import Chains
from resilient_tf.snapshots.manifest import DIRECTORY, SPOOL
from resilient_tf.snapshots.server_layers import ServerLayers
from resilient_tf.snapshots.spool_layers import SpoolLayers

# Wide rows, rows that share a block and leave the last one short, no rows at all, and three axes.
VARIABLES = [
    ([700, 32], tf.float32, True),
    ([700, 32], tf.float32, False),
    ([1001, 3], tf.float32, True),
    ([3003], tf.int64, False),
    ([300, 4, 5], tf.float16, False),
]


class Servers:
    def __init__(self, master, route, folder):
        self.variables, self.writes = [], []
        self.rows, self.value = tf.placeholder(tf.int32, [None]), tf.placeholder(tf.float32, [])
        for number, (shape, dtype, is_resource) in enumerate(VARIABLES):
            variable = tf.get_variable(
                f"v{number}", shape, dtype, tf.zeros_initializer(), use_resource=is_resource
            )
            values = tf.fill([tf.size(self.rows), *shape[1:]], tf.cast(self.value, dtype))
            self.writes.append(tf.scatter_update(variable, self.rows % shape[0], values).op)
            self.variables.append(variable)
        self.initialise, saver = tf.global_variables_initializer(), tf.train.Saver()
        model = Model(tf.get_default_graph())
        self.connection = Connection(master, tf.Session(master), side_config([]))
        large = tracked.find_large(model, Contents(model, saver, False, bool), lambda task: "")
        assert len(large) == len(VARIABLES)
        layers = SpoolLayers(folder) if route == SPOOL else ServerLayers(route, folder, [""], None)
        self.chains, self.serials = Chains(large, layers), itertools.count(1)

    def write(self, rows, value):
        self.connection.run(self.writes, {self.rows: rows, self.value: value})

    def values(self):
        return [each.copy() for each in self.connection.run(self.variables)]

    def capture(self, parents):
        return self.chains.capture(self.connection, parents, next(self.serials), Meter())

    def fold(self, parents):
        done = threading.Event()
        self.chains.fold(self.connection, parents, next(self.serials), done.set)
        assert done.wait(60)

    def restore(self, chains):
        self.chains.restore(self.connection, chains, lambda: None)

    @contextlib.contextmanager
    def being_written(self, seed):
        """Two asynchronous workers. They write few values, so a row often returns to an earlier one."""
        stop = threading.Event()

        def work(chance):
            while not stop.is_set():
                self.write(chance.randint(40, size=3) * 25, chance.randint(3))

        threads = [threading.Thread(target=work, args=(np.random.RandomState(seed + n),)) for n in range(2)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join()


@pytest.fixture(params=[SPOOL, DIRECTORY])
def servers(request, graph, server_master, tmp_path, monkeypatch):
    monkeypatch.setattr(tracked, "LEAST_BYTES", 1)
    monkeypatch.setattr(row_ops, "SCAN_BYTES", 16 << 10)
    monkeypatch.setattr(slices, "SLICE_BYTES", 20_000)
    made = Servers(server_master, request.param, str(tmp_path / uuid.uuid4().hex))
    yield made
    made.connection.abandon(ConnectionLost("The test is over"))


def assert_same(found, expected):
    for one, other in zip(found, expected):
        np.testing.assert_array_equal(one, other)


rows = st.lists(st.sampled_from([0, 25, 50, 299, 699, 1000, 3002]), min_size=1, max_size=3)
actions = st.one_of(
    st.tuples(st.just("write"), rows, st.integers(0, 2)),
    st.tuples(
        st.sampled_from(["capture", "lost capture", "busy capture", "busy lost capture", "fold", "restore"])
    ),
    st.tuples(st.just("write"), st.just(list(range(3003))), st.integers(0, 2)),
)


@pytest.mark.long
@settings(
    max_examples=15, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.lists(actions, min_size=3, max_size=8))
@example([("write", [25], 1), ("lost capture",), ("capture",)])
@example([("write", [25], 1), ("capture",), ("write", [25], 0), ("write", [50], 1), ("lost capture",)])
@example([("busy capture",), ("fold",), ("busy lost capture",), ("busy lost capture",), ("busy capture",)])
def test_no_changed_row_is_ever_missed(servers, history):
    servers.connection.run(servers.initialise)
    sealed = servers.capture({})
    for number, (action, *arguments) in enumerate(history):
        if action == "write":
            servers.write(*arguments)
        elif action == "fold":
            servers.fold(sealed)
        elif action == "restore":
            servers.restore(sealed)
        else:
            with servers.being_written(number) if "busy" in action else contextlib.nullcontext():
                taken = servers.capture(sealed)
            sealed = sealed if "lost" in action else taken
    sealed, expected = servers.capture(sealed), servers.values()

    servers.write([0, 50, 3002], 7)
    servers.restore(sealed)
    assert_same(servers.values(), expected)
    # With no fingerprints, as on a new server, every row comes from the files.
    servers.write(list(range(3003)), 9)
    for ops in row_ops.group(servers.chains.tracked.values()):
        ops.reset(servers.connection)
    servers.restore(sealed)
    assert_same(servers.values(), expected)


def test_only_the_changed_blocks_are_taken_also_after_a_capture_that_was_lost(servers):
    servers.connection.run(servers.initialise)
    base = servers.capture({})
    servers.write([0, 200], 1)
    servers.capture(base)
    servers.write([100], 1)
    second = servers.capture(base)
    assert [(chain.base, chain.added) for chain in second.values()] == [
        (each.base, 3) for each in base.values()
    ]
    assert servers.capture(second) == second
