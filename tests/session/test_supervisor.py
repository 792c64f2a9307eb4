"""Supervisor and slim, argument for argument."""

import inspect
import pathlib
import threading

import pytest

import resilient_tf as rtf
from resilient_tf.frontends import slim
from resilient_tf.runtime.compat import tf
from resilient_tf.testing import inject

pytestmark = pytest.mark.usefixtures("graph")


def train_op():
    loss = tf.square(tf.get_variable("weight", initializer=3.0))
    update = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_or_create_global_step())
    with tf.control_dependencies([update]):
        return tf.identity(loss)


def parameters(function):
    found = inspect.signature(function).parameters
    return [(name, each.default) for name, each in found.items() if name != "resilience"]


def test_the_supervisor_has_stocks_signatures_and_members():
    assert parameters(rtf.Supervisor.__init__) == parameters(tf.train.Supervisor.__init__)
    public = [name for name in dir(tf.train.Supervisor) if not name.startswith("_")]
    assert [name for name in dir(rtf.Supervisor) if not name.startswith("_")] == public
    for name in public:
        if callable(getattr(tf.train.Supervisor, name)):
            assert parameters(getattr(rtf.Supervisor, name)) == parameters(getattr(tf.train.Supervisor, name))


def test_slim_train_has_slims_signature():
    learning = slim._learning_module()
    stock = [
        (name, None if default is learning.train_step else default)
        for name, default in parameters(learning.train)
    ]
    assert parameters(slim.train) == stock


def test_the_session_is_a_real_one_that_outlives_a_fault(master, run_dir):
    op, step = train_op(), tf.train.get_global_step()
    supervisor = rtf.Supervisor(logdir=run_dir)
    assert isinstance(supervisor.session_manager, tf.train.SessionManager)
    with supervisor.prepare_or_wait_for_session(master) as sess:
        assert isinstance(sess, tf.Session)
        cached, with_feeds = sess.make_callable(op.op), sess.make_callable(op, [step.initial_value])
        with inject(times=2):
            cached()
        with_feeds(0)
        assert step.eval() == 2
        assert sess.list_devices()
        supervisor.stop()
        supervisor.stop()
        supervisor.saver.save(sess, f"{run_dir}/model.ckpt", global_step=step)
    assert tf.train.load_variable(run_dir, "global_step") == 2
    with pytest.raises(RuntimeError, match="closed Session"):
        sess.run(step)


def test_a_fault_in_a_queue_runner_or_a_loop_stops_nothing(master):
    produced = tf.get_variable("produced", initializer=0)
    queue = tf.FIFOQueue(2, tf.int32)
    tf.train.add_queue_runner(tf.train.QueueRunner(queue, [queue.enqueue(produced.assign_add(1))]))
    take, tick = queue.dequeue(), tf.get_variable("ticks", initializer=0).assign_add(1)
    supervisor, ticked = rtf.Supervisor(), threading.Event()
    with inject() as fault, supervisor.managed_session(master) as sess:
        assert sess.run(take) >= 1
        assert fault.fired
        with inject():
            supervisor.loop(0.01, lambda: (sess.run(tick), ticked.set()))
            assert ticked.wait(30)
        assert not supervisor.should_stop()


def test_what_stock_rejects_is_rejected_alike():
    op = train_op()
    with pytest.raises(ValueError, match="must have their device set"):
        tf.Variable(1.0, use_resource=False)
        rtf.Supervisor(is_chief=False)
    for arguments in ({"number_of_steps": 0}, {"saver": tf.train.Saver()}, {"trace_every_n_steps": 1}):
        with pytest.raises(ValueError, match=next(iter(arguments))):
            slim.train(op, None, **arguments)
    with pytest.raises(RuntimeError, match="did not make model ready"):
        rtf.Supervisor(init_op=None).prepare_or_wait_for_session()


def test_slim_trains_through_a_fault_and_returns_the_last_loss(master, run_dir):
    op, wrapped = train_op(), []
    with inject(at_step=5):
        loss = slim.train(
            op,
            run_dir,
            master=master,
            number_of_steps=20,
            trace_every_n_steps=10,
            session_wrapper=lambda sess: wrapped.append(sess) or sess,
        )
    assert loss == pytest.approx((3 * 0.8**19) ** 2, rel=0.4)
    assert tf.train.load_variable(run_dir, "global_step") == 20
    assert len(wrapped) == 1
    assert list(pathlib.Path(run_dir).glob("tf_trace-*.json"))


def test_a_nan_stays_fatal_under_slim(run_dir):
    with pytest.raises(tf.errors.InvalidArgumentError, match="the loss"):
        slim.train(tf.check_numerics(train_op() * float("nan"), "the loss"), run_dir, number_of_steps=5)
