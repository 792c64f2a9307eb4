"""find_nonfinite names the op, and leaves the model alone."""

import inspect
import os

import numpy as np
import pytest

from resilient_tf import debug
from resilient_tf.runtime.compat import tf

pytestmark = pytest.mark.usefixtures("graph")


def find_without_changes(fetches, feed_dict=None):
    variables, start = tf.global_variables(), tf.global_variables_initializer()
    tf.get_default_graph().finalize()
    with tf.Session() as session:
        session.run(start)
        before = session.run(variables)
        found = debug.find_nonfinite(session, fetches, feed_dict)
        np.testing.assert_equal(session.run(variables), before)
    return found


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_planted_log_of_zero(use_resource):
    x = tf.placeholder(tf.float32, [None], name="x")
    w = tf.get_variable("w", initializer=2.0, use_resource=use_resource)
    logs, line = tf.log(x * w, name="planted"), inspect.currentframe().f_lineno
    loss = tf.check_numerics(tf.reduce_sum(logs), "loss")
    train = tf.train.AdamOptimizer().minimize(loss, tf.train.get_or_create_global_step())
    found = find_without_changes(train, {x: [0, 1, 2]})
    assert (found.op_name, found.op_type, found.file, found.line) == ("planted", "Log", __file__, line)
    assert (found.output.infinities, found.output.nans) == (1, 0)
    assert found.inputs == (debug.TensorStats("mul:0", "float32", (3,), 0, 0, 1, 0.0, 4.0, 2.0),)
    assert "tf.log(x * w" in str(found) and "1 zero, min 0, max 4" in str(found)


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize("checked", [False, True])
def test_a_gradient_that_waits_for_an_update(use_resource, checked):
    w = tf.get_variable("w", initializer=[0.0, 4.0], use_resource=use_resource)
    average = tf.get_variable("average", initializer=0.0, trainable=False, use_resource=use_resource)
    loss = tf.reduce_sum(tf.sqrt(w))
    loss = tf.check_numerics(loss, "loss") if checked else loss
    with tf.control_dependencies([tf.assign_add(average, loss)]):
        train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    assert find_without_changes(train).op_type == "SqrtGrad"


def test_a_healthy_step_with_a_mask_and_control_flow():
    w = tf.get_variable("w", initializer=[1.0, 2.0])
    count = tf.get_variable("count", initializer=0.0, trainable=False)
    chances = tf.nn.softmax(w + tf.constant([0, -np.inf]))
    counted = tf.cond(w[0] > 0, lambda: tf.assign_add(count, 1.0) + 0, lambda: tf.constant(0.0))
    doubled = tf.while_loop(lambda x: x < 10, lambda x: x * 2, [chances[0]])
    train = tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(doubled))
    assert find_without_changes([train, {"counted": counted}]) is None


def test_a_fault_inside_a_loop_is_named_by_its_exit():
    result = tf.while_loop(lambda x: x > -1, tf.log, [tf.constant(1.0)], name="loop")
    assert find_without_changes(result).op_name.startswith("loop")


@pytest.mark.parametrize("dtype", [tf.half, tf.bfloat16, tf.complex64], ids=lambda dtype: dtype.name)
def test_a_fed_nan(dtype):
    x = tf.placeholder(dtype, name="x")
    found = find_without_changes(
        tf.identity(x).name, {"x:0": np.array([1, np.nan]).astype(dtype.as_numpy_dtype)}
    )
    assert (found.op_name, found.output.nans, found.output.maximum) == ("x", 1, 1)


def test_no_hook_runs_and_no_file_is_written(tmp_path):
    loss = tf.sqrt(tf.get_variable("w", initializer=-1.0), name="root")
    with tf.train.MonitoredSession(hooks=[tf.train.NanTensorHook(loss)]) as session:
        wrapper = debug.DumpingDebugWrapperSession(session, str(tmp_path))
        assert debug.find_nonfinite(wrapper, loss).op_name == "root"
    assert os.listdir(tmp_path) == []
