"""The graph of a twin.

Every record is 1, and training ends when a count on a server says so. The final values therefore depend
neither on the order of the input nor on a step that is run again whole. `ids` counts the records by number.
"""

from __future__ import annotations

import tensorflow.compat.v1 as tf
from tensorflow.python.ops import data_flow_ops, lookup_ops

from .choices import Choices
from .moments import reach

CHIEF, SERVERS = "/job:chief/task:0", ("/job:ps/task:0", "/job:ps/task:1")
SHAPE = [4, 2]
RECORDS = 100
PRETRAINED = {"weights": 5.0, "frozen": 2.0}
LOCAL = [tf.GraphKeys.LOCAL_VARIABLES]


def write_pretrained(prefix: str) -> None:
    with tf.Graph().as_default(), tf.Session() as session:
        tf.get_variable("weights", SHAPE, initializer=tf.constant_initializer(PRETRAINED["weights"]))
        tf.get_variable("frozen", initializer=PRETRAINED["frozen"])
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, prefix, write_state=False)


def _passing(moment: str, step, value):
    """`value`, once the fault of this moment has struck."""
    with tf.device(CHIEF):
        through = tf.py_func(lambda step, value: reach(moment, step) or value, [step, value], value.dtype)
    through.set_shape(value.shape)
    return through


class Model:
    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self.feeds, self.warm_up, self.optimizer, self._number = {}, [], None, None
        with tf.variable_scope("", use_resource=choices.resources):
            self._add_variables()
            with tf.device(CHIEF):
                record = self._next_record()
            record = _passing("input_taken", self.count.read_value(), record)
            updates = [self._update(record * self.frozen), *self._side_effects(record)]
        with tf.control_dependencies(updates):
            applied = _passing("update_applied", self.count.read_value(), tf.constant(0.0))
        # The step ends on a server, so that a fault at that last moment fails it.
        with tf.device(SERVERS[1]):
            self.train_op = tf.add(applied, self.anchor, name="train_op")

    def _add_variables(self) -> None:
        choices = self._choices
        with tf.device(SERVERS[0]):
            if choices.has_step:
                self.count = tf.train.get_or_create_global_step()
            else:
                self.count = tf.get_variable("count", [], tf.int64, tf.zeros_initializer(), trainable=False)
        with tf.device(SERVERS[1]):
            started = _passing("start", tf.constant(0), tf.constant(0.0))
            self.anchor = tf.get_variable("anchor", initializer=started, trainable=False)
        with tf.device(lambda op: SERVERS["part_0" not in op.name]):
            partitioner = tf.fixed_size_partitioner(choices.partitions) if choices.partitions > 1 else None
            self.weights = tf.get_variable(
                "weights", SHAPE, initializer=tf.zeros_initializer(), partitioner=partitioner
            )
        is_private = choices.local_state == "worker"
        with tf.device(CHIEF if is_private else SERVERS[1]):
            initial, collections = 1.0 if choices.set_up == "none" else 0.0, LOCAL if is_private else None
            self.frozen = tf.get_variable(
                "frozen", initializer=initial, trainable=False, collections=collections
            )
        self.parts = list(self.weights) if partitioner else [self.weights]
        self.state = {
            "count": self.count,
            "weights": tf.convert_to_tensor(self.weights),
            "frozen": self.frozen,
        }

    def _next_record(self):
        kind, one = self._choices.input, tf.constant(1.0)
        if kind == "feed":
            record = tf.placeholder(tf.float32, [])
            self.feeds[record] = 1.0
            return record
        if kind == "dataset":
            return self._numbered(tf.data.make_one_shot_iterator(tf.data.Dataset.range(RECORDS)).get_next())
        if kind == "queue_runner":
            return self._numbered(tf.train.range_input_producer(RECORDS, shuffle=False, capacity=4).dequeue())
        if kind == "staging_area":
            # As in tf_cnn_benchmarks: filled once, and each step stages the next record as it takes one.
            area = data_flow_ops.StagingArea([tf.float32], [[]])
            self.warm_up.append(area.put([one]))
            record = tf.nest.flatten(area.get())[0]
            self._refill = lambda after: self._after(after, lambda: area.put([one]))
            return record
        with tf.device(SERVERS[0]):
            queue = tf.FIFOQueue(4, tf.float32, [[]], shared_name="records")
            tf.train.add_queue_runner(tf.train.QueueRunner(queue, [queue.enqueue(one)]))
            return queue.dequeue()

    def _numbered(self, number):
        # How many gradients SyncReplicasOptimizer drops is a matter of timing.
        self._number = None if self._choices.update == "sync_replicas" else number
        return self._after([number], lambda: tf.identity(1.0))

    def _update(self, amount):
        kind, step = self._choices.update, self.count if self._choices.has_step else None
        if kind == "assignments":
            updates = [part.assign(part + amount) for part in self.parts]
            return self._after(updates, lambda: self.count.assign(self.count + 1))
        rows = (
            tf.nn.embedding_lookup(self.weights, tf.range(SHAPE[0]))
            if kind == "sparse"
            else self.state["weights"]
        )
        self.optimizer = tf.train.GradientDescentOptimizer(1.0)
        if kind == "sync_replicas":
            self.optimizer = tf.train.SyncReplicasOptimizer(self.optimizer, 1, 1)
        with tf.device(tf.train.replica_device_setter(1, worker_device=CHIEF)):
            update = self.optimizer.minimize(-tf.reduce_sum(rows) * amount, step, self.parts)
        return update if step is not None else self._after([update], lambda: self.count.assign_add(1))

    def _side_effects(self, record) -> list:
        choices, effects = self._choices, []
        if choices.input == "staging_area":
            with tf.device(CHIEF):
                effects.append(self._refill([record]))
        if self._number is not None:
            with tf.device(SERVERS[1]):
                self.state["ids"] = tf.get_variable("ids", initializer=[0.0] * RECORDS, trainable=False)
                effects.append(tf.scatter_add(self.state["ids"], self._number, record))
        if choices.has_table:
            with tf.device(SERVERS[1]):
                table, key = (
                    lookup_ops.MutableHashTable(tf.string, tf.float32, 0.0, name="seen"),
                    tf.constant("key"),
                )
                effects.append(table.insert(key, table.lookup(key) + record))
                self.state["table"] = table.lookup(key)
        if choices.has_metric:
            # Its total and its count are on different servers.
            with tf.device(lambda op: SERVERS["total" in op.name]):
                self.state["mean"], update = tf.metrics.mean(record)
            effects.append(update)
        if choices.local_state == "server":
            with tf.device(SERVERS[0]):
                self.state["records"] = tf.get_variable(
                    "records", initializer=0.0, trainable=False, collections=LOCAL
                )
            effects.append(self.state["records"].assign_add(record))
        return effects

    @staticmethod
    def _after(ops, make):
        with tf.control_dependencies(ops):
            return make()
