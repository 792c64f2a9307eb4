"""What is worked out from a graph, a cluster description or an error, with no cluster."""

import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import resilient_tf as rtf
from resilient_tf.checkpoint.slices import boxes
from resilient_tf.cluster import identity
from resilient_tf.cluster.coupling import Coupling
from resilient_tf.cluster.placement import place
from resilient_tf.runtime.compat import tf
from resilient_tf.runtime.model import Model
from resilient_tf.session.classify import Meaning, classify

JOBS = {"ps": ["p0:1", "p1:1"], "chief": ["c:1"], "worker": ["w0:1", "w1:1"]}
WORKER = identity.topology_from({"cluster": JOBS, "task": {"type": "worker", "index": 1}})


@pytest.mark.parametrize(
    ("devices", "filters"),
    [
        (["/job:worker/task:1"], ["/job:ps/task:0", "/job:ps/task:1", "/job:worker/task:1"]),
        (
            ["/job:chief/task:0"],
            ["/job:chief/task:0", "/job:ps/task:0", "/job:ps/task:1", "/job:worker/task:1"],
        ),
        (["/job:worker"], ["/job:ps/task:0", "/job:ps/task:1", "/job:worker/task:0", "/job:worker/task:1"]),
        (["/task:0"], []),
    ],
)
def test_filters_keep_every_task_that_the_graph_could_mean(graph, devices, filters):
    with tf.device("/job:ps/task:0"):
        tf.get_variable("weight", [1])
    for device in devices:
        with tf.device(device):
            tf.no_op()
    placement = place(Model(graph), WORKER, tf.ConfigProto())
    assert list(placement.filters) == filters
    assert (placement.hosts, placement.stateful) == (("/job:ps/task:0", "/job:ps/task:1"), {"/job:ps/task:0"})
    assert place(Model(graph), identity.Topology(WORKER.addresses), tf.ConfigProto()).filters == ()
    assert place(Model(graph), WORKER, tf.ConfigProto(device_filters=["/job:ps"])).filters == ("/job:ps",)


def test_a_graph_with_collectives_gets_no_filters(graph):
    with tf.device("/job:ps/task:0"):
        weight = tf.get_variable("weight", [1])
    tf.raw_ops.CollectiveBcastSend(input=weight, group_size=2, group_key=1, instance_key=1, shape=[1])
    assert place(Model(graph), WORKER, tf.ConfigProto()).filters == ()


@pytest.mark.parametrize(
    ("config", "field"),
    [
        ("{nope", "TF_CONFIG is not JSON"),
        ("[]", "not a JSON object"),
        ({"cluster": {"ps": "p:1"}}, 'TF_CONFIG["cluster"]["ps"]'),
        ({"cluster": JOBS, "task": {"type": "worker", "index": "one"}}, 'TF_CONFIG["task"]["index"]'),
        ({"cluster": JOBS, "task": {"type": "worker", "index": 5}}, "/job:worker/task:5, which is not in"),
        ({"cluster": JOBS, "task": {"type": "worker", "index": 1}}, 'TF_CONFIG["task"] says that this is'),
    ],
)
def test_a_bad_tf_config_gets_a_warning_that_names_the_field(config, field, caplog):
    os.environ["TF_CONFIG"] = config if isinstance(config, str) else json.dumps(config)
    assert identity.discover("grpc://w0:1").task in (None, "/job:worker/task:0")
    assert field in caplog.text


def test_identity_comes_from_options_or_tf_config():
    assert identity.discover("grpc://w1:1", tf.train.ClusterSpec(JOBS)) == WORKER
    os.environ["TF_CONFIG"] = json.dumps({"cluster": JOBS, "task": {"type": "worker", "index": 1}})
    assert identity.discover("grpc://localhost:1") == WORKER
    assert len(WORKER.workers) == 3


def shared_queue(name, dtype=tf.int32):
    return tf.FIFOQueue(4, [dtype], [[]], shared_name=name)


def test_a_barrier_is_coupling_and_an_option_overrides_the_guess(graph):
    tf.group(shared_queue("theirs").enqueue(1), shared_queue("ours").dequeue())
    assert [queue.name for queue in Coupling(Model(graph)).barriers] == ["theirs", "ours"]
    assert not Coupling(Model(graph), override=False).coupled


def test_work_queues_and_done_queues_are_not_coupling(graph):
    files, numbers = shared_queue("files", tf.string), shared_queue("numbers")
    files.enqueue_many([["a", "b"]])
    files.dequeue()
    numbers.enqueue(1)
    tf.square(numbers.dequeue())
    shared_queue("done").enqueue(1)
    assert not Coupling(Model(graph)).coupled
    forced = Coupling(Model(graph), override=True)
    assert (forced.coupled, forced.queues) == (True, [])


NO_DEVICE = (
    "Cannot assign a device for operation w: {{node w}} was explicitly assigned to %s but available "
    "devices are [ /job:ps/replica:0/task:0/device:CPU:0 ]."
)


@pytest.mark.parametrize(
    ("kind", "message", "meaning"),
    [
        ("Unavailable", "Socket closed", Meaning.TRANSPORT),
        ("Aborted", "RecvTensor expects a different device incarnation", Meaning.TRANSPORT),
        ("Cancelled", "Cancelled", Meaning.PROBABLY_TRANSPORT),
        ("Cancelled", "FIFOQueue '_0_q' is closed.", Meaning.ASK_THE_MARKERS),
        ("Internal", "Received RST_STREAM with error code 2", Meaning.PROBABLY_TRANSPORT),
        ("Internal", "Blas GEMM launch failed", Meaning.BUG),
        ("InvalidArgument", NO_DEVICE % "/job:ps/task:1", Meaning.PROBABLY_TRANSPORT),
        ("InvalidArgument", NO_DEVICE % "/job:ps/task:7", Meaning.BUG),
        ("InvalidArgument", NO_DEVICE % "/job:ps/task:0/device:GPU:0", Meaning.BUG),
        ("InvalidArgument", "LossTensor is inf or nan. : Tensor had NaN values", Meaning.BUG),
        ("NotFound", "Container localhost does not exist.", Meaning.ASK_THE_MARKERS),
        ("Aborted", "All 10 retry attempts failed.", Meaning.PASSING),
        ("Unknown", "Failed to rename: a to b", Meaning.PASSING),
        ("Unknown", "OSError: Broken pipe\nTraceback (most recent call last):", Meaning.BUG),
        ("ResourceExhausted", "OOM when allocating tensor", Meaning.BUG),
    ],
)
def test_errors_whose_class_misleads(kind, message, meaning):
    error = getattr(tf.errors, kind + "Error")(None, None, message)
    assert classify(error, rtf.RetryPolicy(), frozenset(WORKER.addresses)) is meaning


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(1, 40))
def test_slices_are_bounded_and_cover_a_tensor_in_order(shape, limit):
    tensor = np.arange(np.prod(shape)).reshape(shape)
    pieces = [
        tensor[tuple(slice(begin, begin + length) for begin, length in zip(*box))].ravel()
        for box in boxes(tuple(shape), lambda: limit)
    ]
    assert max(map(len, pieces)) <= limit
    assert np.concatenate(pieces).tolist() == tensor.ravel().tolist()
