"""The habits of MonitoredTrainingSession, and recovery in one process."""

import inspect
import logging
import os
import pathlib
import threading

import pytest

import resilient_tf as rtf
from resilient_tf.calls import Call
from resilient_tf.errors import CheckpointDirUnreachableError, RecoveryFailedError
from resilient_tf.runtime.compat import tf
from resilient_tf.testing import inject

pytestmark = pytest.mark.usefixtures("graph")


def counter():
    step = tf.train.get_or_create_global_step()
    return step, step.assign_add(1)


def steps_in(directory):
    paths = tf.train.get_checkpoint_state(directory).all_model_checkpoint_paths
    return [int(tf.train.load_variable(path, "global_step")) for path in paths]


def test_it_is_a_monitored_session_with_stocks_arguments_in_order():
    ours = inspect.signature(rtf.ResilientMonitoredSession.__init__).parameters
    stock = inspect.signature(tf.train.MonitoredTrainingSession).parameters
    assert list(ours)[1 : len(stock) + 1] == list(stock)
    assert all(ours[name].default == each.default for name, each in stock.items())
    assert issubclass(rtf.ResilientMonitoredSession, tf.train.MonitoredSession)


def test_it_saves_on_schedule_and_writes_summaries(master, run_dir):
    _, advance = counter()
    tf.summary.scalar("answer", 42)
    hooks = [tf.train.StopAtStepHook(last_step=25)]
    with rtf.ResilientMonitoredSession(
        master, checkpoint_dir=pathlib.Path(run_dir), hooks=hooks, save_checkpoint_steps=10
    ) as sess:
        while not sess.should_stop():
            sess.run(advance)
    assert steps_in(run_dir) == [0, 10, 20, 25]
    (events,) = pathlib.Path(run_dir).glob("*tfevents*")
    assert "answer" in {
        value.tag for event in tf.train.summary_iterator(str(events)) for value in event.summary.value
    }
    for name in ("graph.pbtxt", "model.ckpt-25.meta"):
        assert b"MutableHashTable" not in pathlib.Path(run_dir, name).read_bytes()


def test_the_end_of_input_ends_the_loop_and_saves(master, run_dir):
    _, advance = counter()
    item = tf.data.make_one_shot_iterator(tf.data.Dataset.range(3)).get_next()
    with rtf.ResilientMonitoredSession(master, checkpoint_dir=run_dir + "/") as sess:
        while True:
            sess.run(item)
            sess.run(advance)
    assert steps_in(run_dir)[-1] == 3


def test_repeated_fetches_keep_their_own_structure(master):
    one, two, nothing = tf.constant(1), tf.constant(2), tf.no_op()
    with rtf.ResilientMonitoredSession(master) as sess:
        for _ in range(2):
            fetches = [one]
            assert sess.run(fetches) == [1]
            fetches.append(nothing)
            assert sess.run(fetches) == [1, None]
            assert sess.run((one, nothing)) == (1, None)
            assert sess.run({"a": one, "b": two}) == {"a": 1, "b": 2}
            assert sess.run({"b": one, "a": two}) == {"a": 2, "b": 1}
            assert sess.run([one], {one: 5}) == [5]
            assert sess.run([]) == []


def test_run_step_fn_recovers_too(master):
    step, advance = counter()

    def step_fn(step_context):
        step_context.session.run(advance)
        return step_context.run_with_hooks(advance)

    with inject(at_step=2), rtf.ResilientMonitoredSession(master) as sess:
        assert [sess.run_step_fn(step_fn) for _ in range(2)] == [2, 4]
        assert sess.run(step) == 4


@pytest.mark.parametrize(
    "error",
    [
        tf.errors.UnavailableError(None, None, "OS Error"),
        tf.errors.AbortedError(None, None, "Graph handle is not found: 0001"),
        tf.errors.AbortedError(None, None, "All 10 retry attempts failed"),
        tf.errors.CancelledError(None, None, "Cancelled"),
        tf.errors.InternalError(None, None, "Received RST_STREAM with error code 2"),
    ],
    ids=lambda error: error.message,
)
def test_a_recovery_is_one_event_and_one_warning(master, error, caplog):
    _, advance = counter()
    events, recovered = [], []
    options = rtf.Options(on_event=events.append, on_recover=recovered.append)
    with inject(error, at_step=3), rtf.ResilientMonitoredSession(master, resilience=options) as sess:
        assert [sess.run(advance) for _ in range(5)] == [1, 2, 3, 4, 5]
    (event,) = [each for each in events if each.kind == "recovery"]
    assert (event.steps_lost, event.step) in [(0, 3), (0, 4)]
    assert error.message in event.cause
    (warning,) = [
        record
        for record in caplog.records
        if record.levelno == logging.WARNING and record.name == "resilient_tf"
    ]
    assert "0 steps lost" in warning.getMessage()
    assert len(recovered) == 1
    with pytest.raises(AttributeError):
        event.step = 0


@pytest.mark.parametrize(
    "error",
    [
        KeyboardInterrupt(),
        tf.errors.ResourceExhaustedError(None, None, "OOM when allocating"),
        tf.errors.FailedPreconditionError(None, None, "Attempting to use uninitialized value w"),
        tf.errors.DeadlineExceededError(None, None, "Timed out"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_bug_stays_a_bug(master, error):
    _, advance = counter()
    with pytest.raises(type(error)) as raised, inject(error), rtf.ResilientMonitoredSession(master) as sess:
        sess.run(advance)
    assert str(error) in str(raised.value)


def test_also_retry_and_on_retry(master):
    _, advance = counter()
    tries = []
    policy = rtf.RetryPolicy(
        also_retry=tf.errors.DataLossError, on_retry=lambda _, number, __: tries.append(number)
    )
    with inject(tf.errors.DataLossError, times=3):
        with rtf.ResilientMonitoredSession(master, resilience=rtf.Options(retry=policy)) as sess:
            assert sess.run(advance) == 1
    assert tries == [1, 2, 3]


def test_a_run_that_closing_cuts_off_is_not_retried(server_master):
    counter()
    entered, released, tries = threading.Event(), threading.Event(), []
    blocked = tf.py_func(lambda: entered.set() or released.wait(60), [], tf.bool)
    options = rtf.Options(retry=rtf.RetryPolicy(on_retry=lambda *details: tries.append(details)))
    try:
        with rtf.ResilientMonitoredSession(server_master, resilience=options) as sess:
            run = Call(lambda: sess.run(blocked)).start()
            assert entered.wait(60)
        with pytest.raises(RuntimeError, match="closed Session"):
            run.result(60)
    finally:
        released.set()
    assert tries == []


def test_a_step_that_always_fails_gives_up_and_chains_the_cause(master):
    _, advance = counter()
    options = rtf.Options(retry=rtf.RetryPolicy(give_up_after_secs=0.3))
    with pytest.raises(AssertionError, match="fired"), inject(times=10**9) as fault:
        with pytest.raises(RecoveryFailedError) as raised:
            with rtf.ResilientMonitoredSession(master, resilience=options) as sess:
                sess.run(advance)
    assert fault.fired > 1
    assert isinstance(raised.value.__cause__, tf.errors.UnavailableError)


@pytest.mark.parametrize("phase", ["init", "local_init", "save", "restore"])
def test_a_fault_in_any_phase_is_recovered(master, run_dir, phase):
    _, advance = counter()
    tf.get_variable("local", initializer=1, collections=[tf.GraphKeys.LOCAL_VARIABLES])
    with inject(phase=phase):
        for expected in (1, 2):
            with rtf.ResilientMonitoredSession(master, checkpoint_dir=run_dir) as sess:
                assert sess.run(advance) == expected
    assert steps_in(run_dir) == [0, 1, 2]


@pytest.mark.parametrize("after_run", [False, True])
def test_a_fault_strikes_before_or_after_the_update(after_run):
    step, advance = counter()
    with tf.Session() as sess:
        sess.run(step.initializer)
        with inject(at_step=1, after_run=after_run):
            assert sess.run(advance) == 1
            with pytest.raises(tf.errors.UnavailableError):
                sess.run(advance)
        assert sess.run(step) == (2 if after_run else 1)


def test_a_fault_that_never_fires_fails_the_test():
    _, advance = counter()
    with pytest.raises(AssertionError, match="0 of 1"), inject(
        at_step=9
    ), rtf.ResilientMonitoredSession() as sess:
        sess.run(advance)


def lost_session():
    return tf.errors.AbortedError(None, None, "Graph handle is not found: 0000000000000001")


class Resetting(tf.train.SessionRunHook):
    def __init__(self, variable):
        self._reset = variable.assign(100)
        self.seen = []

    def after_create_session(self, session, coord):
        self.seen.append(session.run(self._reset))


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("is_lost", [False, True])
def test_inputs_are_set_up_again_only_in_a_new_session_and_trained_state_never(
    server_master, caplog, is_lost, keeps
):
    step, advance = counter()
    hook, warm_starts = Resetting(step), []
    count = tf.placeholder(tf.int64, [])
    by_hand = tf.data.make_initializable_iterator(tf.data.Dataset.range(count, 99))
    handle = tf.placeholder(tf.string, [])
    item = tf.data.Iterator.from_string_handle(handle, tf.int64).get_next()
    get_handle = by_hand.string_handle()
    queued = tf.train.range_input_producer(2, num_epochs=1, shuffle=False).dequeue()
    scaffold = tf.train.Scaffold(init_fn=lambda *_: warm_starts.append(1))
    options, starts_again = rtf.Options(keep_input_position=keeps), is_lost and not keeps
    with rtf.ResilientMonitoredSession(
        server_master, scaffold=scaffold, hooks=[hook], resilience=options
    ) as sess:
        sess.run(by_hand.initializer, {count: 7})
        feeds = {handle: sess.run(get_handle)}
        assert sess.run([item, queued, advance], feeds) == [7, 0, 101]
        with inject(lost_session() if is_lost else None):
            assert sess.run([item, queued, advance], feeds) == ([7, 0, 102] if starts_again else [8, 1, 102])
    assert (hook.seen, warm_starts) == ([100, 101] if is_lost else [100], [1])
    assert ("set-up must not overwrite" in caplog.text) == is_lost
    assert ("the input pipeline starts again" in caplog.text) == starts_again
    assert ("0 steps lost" in caplog.text) == (not is_lost and not keeps)


def test_a_listener_finds_the_checkpoint_committed(master, run_dir):
    _, advance = counter()
    found = []

    class Listener(tf.train.CheckpointSaverListener):
        def after_save(self, session, global_step_value):
            found.append(steps_in(run_dir)[-1])
            return global_step_value >= 4

    hook = tf.train.CheckpointSaverHook(run_dir, save_steps=2, saver=tf.train.Saver(), listeners=[Listener()])
    with rtf.ResilientMonitoredSession(master, chief_only_hooks=[hook]) as sess:
        while not sess.should_stop():
            sess.run(advance)
    assert found == [0, 2, 4]


def test_a_directory_that_cannot_be_written_raises_before_the_first_step(tmp_path):
    counter()
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointDirUnreachableError, match="file"):
        rtf.ResilientMonitoredSession(checkpoint_dir=tmp_path / "file" / "run")


@pytest.mark.parametrize(
    ("directory", "root", "message"),
    [("gs:/bucket", None, "gs://"), ("nope://x/y", None, "nope"), ("../out", "ROOT", "outside the root")],
)
def test_a_bad_directory_gets_one_error_and_nothing_is_written(
    tmp_path, monkeypatch, directory, root, message
):
    counter()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    with pytest.raises((ValueError, CheckpointDirUnreachableError), match=message):
        rtf.ResilientMonitoredSession(
            checkpoint_dir=directory, resilience=rtf.Options(root=root and tmp_path / root)
        )
    assert [path.name for path in tmp_path.glob("**/*")] == ["work"]


def test_disabled_it_is_stock():
    os.environ["RESILIENT_TF_DISABLE"] = "1"
    _, advance = counter()
    with inject(at_step=2), rtf.ResilientMonitoredSession(resilience=rtf.Options()) as sess:
        assert type(sess) is tf.train.MonitoredSession
        assert [sess.run(advance) for _ in range(3)] == [1, 2, 1]


def test_a_closed_session_refuses_to_run_and_to_close_again(master):
    _, advance = counter()
    sess = rtf.ResilientMonitoredSession(master)
    sess.close()
    assert sess.should_stop()
    with pytest.raises(RuntimeError, match="already closed"):
        sess.close()
    assert not advance.graph.finalized


def test_a_global_variable_may_be_left_to_local_init_op(server_master):
    step, _ = counter()
    late = tf.get_variable("late", initializer=5)
    ready = tf.report_uninitialized_variables([step])
    scaffold = tf.train.Scaffold(
        step.initializer, local_init_op=late.initializer, ready_for_local_init_op=ready
    )
    with rtf.ResilientMonitoredSession(server_master, scaffold=scaffold) as sess:
        assert sess.run(late) == 5


def test_a_start_that_failed_is_not_adopted(server_master):
    step, _ = counter()
    forgotten = tf.get_variable("forgotten", initializer=5)
    with pytest.raises(RuntimeError, match="forgotten"):
        rtf.ResilientMonitoredSession(server_master, scaffold=tf.train.Scaffold(step.initializer))
    mended = tf.train.Scaffold([step.initializer, forgotten.initializer])
    with rtf.ResilientMonitoredSession(server_master, scaffold=mended) as sess:
        assert sess.run(forgotten) == 5


def test_a_replayed_hook_may_wait_for_a_queue_runner(server_master):
    _, advance = counter()
    item, seen = tf.train.range_input_producer(1).dequeue(), []

    class Peek(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            seen.append(session.run(item))

    with inject(lost_session()), rtf.ResilientMonitoredSession(server_master, hooks=[Peek()]) as sess:
        sess.run(advance)
    assert seen == [0, 0]
