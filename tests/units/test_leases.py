"""The queue's protocol under any order of events, on a virtual clock and a store in memory."""

import collections
import contextlib
import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from resilient_tf.calls import ConnectionLost
from resilient_tf.errors import InputError
from resilient_tf.inputs.elastic.items import Items
from resilient_tf.inputs.elastic.leases import LEASE_SECS, Lessee, Watch
from resilient_tf.inputs.elastic.ledger import INDEX_BITS
from resilient_tf.inputs.elastic.queue import Store, WorkQueue
from resilient_tf.inputs.elastic.share import Share, Trained
from resilient_tf.inputs.position import Count

SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
WORKERS = st.integers(0, 2)


class MemoryStore(Store):
    def __init__(self):
        self.records, self.calls, self.bytes_moved = {}, 0, 0
        self.fails = None
        """Whether the next swap fails "before" or "after" it has taken effect."""
        self.before_swap = None

    def read(self, keys):
        found = [self.records.get(key, b"") for key in keys]
        self.calls, self.bytes_moved = self.calls + 1, self.bytes_moved + sum(map(len, found))
        return found

    def swap(self, expected, written):
        rival, self.before_swap = self.before_swap, None
        fails, self.fails = self.fails, None
        if rival:
            rival()
        is_same = self.read(list(expected)) == list(expected.values())
        if is_same and fails != "before":
            self.records.update(written)
        if fails:
            raise ConnectionLost("The test has cut the connection")
        return is_same


def make_queue(store, items, task):
    return WorkQueue(store, items, 0, items.digest, task, is_chief=task == "0")


def join(queue, now=lambda: 0.0, resumes=True):
    return Lessee(queue, lambda: queue.join(lambda head: head.round, set()), resumes, LEASE_SECS, now)


class Worker:
    """Does what a pipeline and its steps do: reads ahead, shuffles, and trains."""

    def __init__(self, world, task):
        self.world, self.queue = world, make_queue(world.store, world.items, task)
        self.watch = Watch(self.queue, LEASE_SECS, world.now)
        self.lessee = None

    def open(self):
        if self.lessee is not None:
            self.lessee.leave()
        self.lessee = join(self.queue, self.world.now, self.world.resumes)
        self.buffer, self.ordinal = [], 0

    def is_ready(self):
        if self.lessee is None or not self.lessee.may_train():
            self.open()
        return not self.lessee.is_broken

    def read_ahead(self):
        taken = self.lessee and self.lessee.take()
        if taken:
            lease, number, skipped = taken
            left_out = {*range(skipped.below), *(skipped.below + np.flatnonzero(skipped.mask))}
            for index in range(self.world.sizes[number % len(self.world.sizes)]):
                if index not in left_out:
                    self.buffer.append(((number, index), (lease << INDEX_BITS) + index, self.ordinal))
                    self.ordinal += 1

    def step(self, choice):
        if not self.is_ready():
            return
        if not self.buffer:
            self.read_ahead()
        lessee = self.lessee
        if self.buffer:
            record, *tag = self.buffer.pop(choice % len(self.buffer))
            lessee.ledger.note_delivered(np.array([tag]), True)
            self.world.train(record, self)
            lessee.elements_trained += 1
        elif lessee.is_exhausted and not lessee.is_broken:
            lessee.ledger.note_drained()
            lessee.leave()


class Leases(RuleBasedStateMachine):
    @initialize(
        sizes=st.lists(st.integers(0, 4), min_size=1, max_size=6),
        epochs=st.integers(1, 2),
        resumes=st.booleans(),
    )
    def begin(self, sizes, epochs, resumes):
        self.sizes, self.resumes, self.time, self.loads = sizes, resumes, 0.0, 0
        self.items, self.store = Items(range(len(sizes)), epochs, None), MemoryStore()
        self.workers = [Worker(self, str(each)) for each in range(3)]
        self.weights, self.may_repeat = collections.Counter(), set()
        self.all = {(n, index) for n in range(len(sizes) * epochs) for index in range(sizes[n % len(sizes)])}
        self.snapshot = {}, collections.Counter(), set()

    def now(self):
        return self.time

    def train(self, record, worker):
        survey = worker.queue.survey()
        holder = survey.holders.get(worker.queue.task)
        if holder is not None and holder.load == survey.load:
            assert holder.token == worker.lessee.membership.token, "It trains an item that it has lost."
        else:
            self.may_repeat.add(record[0])  # It has yet to hear of a rollback.
        assert not self.weights[record] or record[0] in self.may_repeat
        self.weights[record] += 1

    def held_by(self, task):
        return {share.number for share in self.shares(self.workers[0].queue._key("holdings", task), True)}

    def shares(self, key, is_list=False):
        stored = self.store.records.get(key)
        value = json.loads(stored)[1] if stored else None
        return [Share.decode(each) for each in (value or () if is_list else [value])]

    def all_held(self):
        return set().union(*(self.held_by(each.queue.task) for each in self.workers))

    @rule(worker=WORKERS, choices=st.lists(st.integers(0, 5), min_size=1, max_size=5))
    def trains(self, worker, choices):
        for choice in choices:
            self.workers[worker].step(choice)

    @rule(worker=WORKERS, rival=st.none() | WORKERS)
    def reads_ahead(self, worker, rival):
        self.store.before_swap = None if rival in (None, worker) else self.workers[rival].read_ahead
        self.workers[worker].read_ahead()
        self.store.before_swap = None

    @rule(worker=WORKERS)
    def renews(self, worker):
        if self.workers[worker].lessee:
            self.workers[worker].lessee.renew()

    @rule(
        worker=WORKERS, when=st.sampled_from(["before", "after"]), action=st.sampled_from(["take", "renew"])
    )
    def loses_its_connection(self, worker, when, action):
        own, self.store.fails = self.workers[worker], when
        with contextlib.suppress(ConnectionLost):
            own.read_ahead() if action == "take" or not own.lessee else own.lessee.renew()
        self.store.fails = None
        self.note_hand_back(own)

    def note_hand_back(self, own):
        if not self.resumes:
            self.may_repeat |= self.held_by(own.queue.task)

    @rule(worker=WORKERS)
    def gets_sigterm(self, worker):
        own = self.workers[worker]
        self.note_hand_back(own)
        if own.lessee:
            own.lessee.leave()
        self.workers[worker] = Worker(self, own.queue.task)

    @rule(worker=WORKERS)
    def dies(self, worker):
        self.may_repeat |= self.held_by(str(worker))
        self.workers[worker] = Worker(self, str(worker))

    @rule(watcher=WORKERS, looks=st.integers(1, 7))
    def watches_while_the_others_sleep(self, watcher, looks):
        for _ in range(looks):
            self.time += LEASE_SECS / 4
            self.renews(watcher)
            held = self.all_held()
            self.workers[watcher].watch.look()
            self.may_repeat |= held - self.all_held()

    @rule()
    def takes_a_snapshot(self):
        self.snapshot = dict(self.store.records), self.weights.copy(), self.may_repeat | self.all_held()

    @rule()
    def rolls_back(self):
        records, weights, may_repeat = self.snapshot
        self.loads += 1
        self.store.records = {**records, Count.LOAD.key(): str(self.loads).encode()}
        self.weights, self.may_repeat = weights.copy(), set(may_repeat)

    @invariant()
    def each_item_is_in_one_place_and_only_trained_records_count(self):
        queue = self.workers[0].queue
        head = queue.survey().head
        shares = [
            *(each for task in "012" for each in self.shares(queue._key("holdings", task), True)),
            *(self.shares(queue._key("returned", at))[0] for at in range(head.returned)),
        ]
        by_number = {each.number: each.trained for each in shares}
        assert len(by_number) == len(shares) and all(each < head.next for each in by_number)
        for number, index in self.all:
            trained = by_number.get(number)
            is_credited = number < head.next and (
                trained is None
                or index < trained.below
                or index - trained.below in np.flatnonzero(trained.mask)
            )
            assert self.weights[number, index] or not is_credited

    def teardown(self):
        """One worker alone finishes the job."""
        if not hasattr(self, "workers"):
            return
        for other in (1, 2):
            self.dies(other)
        last = self.workers[0]
        for _ in range(len(self.all) * 2 + 30):
            self.watches_while_the_others_sleep(0, 1)
            last.step(0)
        survey = last.queue.survey()
        assert set(self.weights) == self.all
        assert last.queue.left(survey.head, 0) == 0 and not self.all_held()
        assert sum(each.done for each in survey.holders.values()) == self.items.per_round


TestLeases = Leases.TestCase
TestLeases.settings = settings(SEEDED, max_examples=100, stateful_step_count=40)


@settings(SEEDED, max_examples=100)
@given(st.lists(st.lists(st.integers(0, 70), max_size=30), max_size=6))
def test_a_share_keeps_exactly_the_trained_records(batches):
    share = Share(3)
    for batch in batches:
        share = Share.decode(Share(3, share.trained.including(np.array(batch, np.int64))).encode())
    trained = share.trained
    assert {*range(trained.below), *(trained.below + np.flatnonzero(trained.mask))} == set().union(*batches)
    assert trained.below not in set().union(*batches) and bool(trained) == (trained != Trained())


def test_a_lease_costs_the_same_for_any_number_of_items():
    def cost(count):
        store = MemoryStore()
        lessee = join(make_queue(store, Items(range(count), 1, 0), "0"))
        for _ in range(50):
            lessee.take()
        return store.calls, sum(map(len, store.records.values()))

    (few_calls, few_bytes), (calls, stored) = cost(100), cost(20_000)
    assert calls == few_calls and stored <= few_bytes + 8


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (Items(["b", "a"], 1, None), "other items"),
        (Items(["a", "b"], 1, 7), "another seed"),
        (Items(["a", "b"], 2, None), "other epochs"),
    ],
)
def test_workers_that_disagree_are_refused(other, said):
    store = MemoryStore()
    join(make_queue(store, Items(["a", "b"], 1, None), "0"))
    before = dict(store.records)
    with pytest.raises(InputError, match=said):
        join(make_queue(store, other, "1"))
    assert store.records == before


def test_a_later_format_is_refused_with_the_fix():
    store = MemoryStore()
    queue = make_queue(store, Items(["a"], 1, None), "0")
    join(queue)
    store.records = {key: value.replace(b"[1,", b"[2,", 1) for key, value in store.records.items()}
    with pytest.raises(InputError, match=r"format 2.*same release"):
        queue.survey()
