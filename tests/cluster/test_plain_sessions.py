"""Loops on a plain `tf.Session`, with no shared disk."""

import os
import time

import numpy as np
import pytest

import resilient_tf as rtf
from resilient_tf.runtime.compat import tf
from resilient_tf.storage.stores import open_store
from resilient_tf.telemetry.log_file import LogReader

from .programs import all_step, build, finish, struck_by, wait_for_snapshot, wait_for_strike

slow = pytest.mark.slow


def _goes_on():
    time.sleep(0.003)
    return not os.path.exists(os.environ["STOP_FILE"])


def _counter(name, server=1, **settings):
    """A weight that each step raises by 1, and that step."""
    with tf.device(f"/job:ps/task:{server}"):
        variable = tf.get_variable(name, initializer=0.0, **settings)
        return variable, variable.assign_add(1.0).op


def _step():
    with tf.device("/job:ps/task:0"):
        step = tf.train.get_or_create_global_step()
        return step, step.assign_add(1).op


def lose(cluster, server, to="a snapshot"):
    before = cluster.result()["worker:0"].log.count(f"went back to {to}")
    cluster.restart(server)
    cluster.wait_until(lambda: cluster.result()["worker:0"].log.count(f"went back to {to}") > before)


def _grows_before_it_trains(task):
    """Every task initialises, and the rest of the graph comes after that."""
    rtf.install()
    with tf.Session(task.master) as sess:
        early, raise_early = _counter("early")
        sess.run(early.initializer)
        (step, advance), (late, raise_late) = _step(), _counter("late", 0)
        sess.run([step.initializer, late.initializer])
        task.report(int(sess.run(step)))
        while _goes_on():
            sess.run([raise_early, raise_late, advance])
        return isinstance(sess, tf.Session), [float(each) for each in sess.run([early, late, step])]


def test_a_restarted_tasks_initialisers_leave_the_run_alone(cluster):
    cluster.start(_grows_before_it_trains)
    all_step(cluster)
    for task in ("worker:0", "worker:1"):
        reached = cluster.wait_for_step(cluster.step + 20)
        cluster.restart(task)
        cluster.wait_for_step(task=task)
        assert cluster.result()[task].reports[-1] >= reached
    is_session, (early, late, step) = finish(cluster).values["worker:0"]
    assert is_session and min(early, late) >= 0.8 * step


def test_a_chief_that_is_lost_with_a_server_goes_on_from_a_snapshot(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_grows_before_it_trains)
    cluster.wait_for_step(20)
    safe = wait_for_snapshot(cluster)
    cluster.kill("worker:0")
    cluster.restart("ps:1")
    cluster.restart("worker:0")
    cluster.wait_for_log("worker:0", "Resuming from a snapshot")
    result = finish(cluster)["worker:0"]
    early, late, step = result.value[1]
    assert early == late == step >= result.reports[-1] >= safe


def _grows_in_training(task):
    """It also starts one weight over, on purpose."""
    (_, advance), (first, raise_first) = _step(), _counter("first")
    with rtf.Session(task.master, resilience=rtf.Options(snapshot_budget=1e-6)) as sess:
        sess.run(tf.global_variables_initializer())
        sess.run(first.assign(100.0))
        sess.run([raise_first, advance])
        second, raise_second = _counter("second")
        sess.run([first.initializer, second.initializer])
        wait_for_strike(task)
        sess.run([raise_first, raise_second, advance])
        return [float(each) for each in sess.run([first, second])]


def test_a_deliberate_initialiser_works_and_outlives_a_lost_server(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_grows_in_training)
    result = struck_by(cluster, lambda: cluster.restart("ps:1")).wait()["worker:0"]
    assert result.value == [1, 1] and "went back to a snapshot" in result.log


def _grows_onto_an_empty_server(task, computes_there):
    _, advance = _step()
    if computes_there:
        with tf.device("/job:ps/task:1"):
            tf.random.uniform([])
    with rtf.Session(task.master, resilience=rtf.Options(snapshot_budget=1e-6)) as sess:
        sess.run(tf.global_variables_initializer())
        sess.run(advance)
        late, raise_late = _counter("late")
        sess.run(late.initializer)
        wait_for_strike(task)
        sess.run([raise_late, advance])
        return float(sess.run(late))


@pytest.mark.parametrize("computes_there", [False, pytest.param(True, marks=slow)])
def test_a_server_that_got_its_first_variable_in_training_is_loaded_again(make_cluster, computes_there):
    cluster = make_cluster(workers=1)
    cluster.start(_grows_onto_an_empty_server, (computes_there,))
    result = struck_by(cluster, lambda: cluster.restart("ps:1")).wait()["worker:0"]
    assert result.value == 1 and "went back to a snapshot" in result.log


def _is_struck_in_set_up(task):
    (_, advance), (weight, raise_it) = _step(), _counter("weight")
    given = tf.placeholder(tf.float32, [])
    with rtf.Session(task.master) as sess:
        sess.run(tf.global_variables_initializer())
        sess.run(weight.assign(given), {given: 7.0})
        wait_for_strike(task)
        if task.index == 0 and os.environ.get("READS"):
            assert sess.run(weight) == 7
        sess.run([raise_it, advance])
        return float(sess.run(weight))


@pytest.mark.parametrize("reads", ["", pytest.param("1", marks=slow)])
def test_the_set_up_is_repeated_on_a_server_that_was_lost_before_the_first_step(make_cluster, reads):
    cluster = make_cluster(workers=1)
    cluster.start(_is_struck_in_set_up, env={"READS": reads})
    assert struck_by(cluster, lambda: cluster.restart("ps:1")).wait()["worker:0"].value == 8


def _one_epoch(task, directory):
    """Counts each record. It saves early, and so has a directory."""
    step, advance = _step()
    with tf.device(task.device_setter):
        iterator = tf.data.make_initializable_iterator(tf.data.Dataset.range(600).shuffle(600))
        record = iterator.get_next()
    with tf.device("/job:ps/task:1"):
        seen = tf.get_variable("seen", initializer=tf.zeros([600]))
        count = tf.group(tf.scatter_add(seen, record, 1.0), advance)
    saver = tf.train.Saver(sharded=True)
    with rtf.Session(task.master) as sess:
        sess.run([tf.global_variables_initializer(), iterator.initializer])
        newest = rtf.latest_checkpoint(directory)
        if newest:
            saver.restore(sess, newest)
        try:
            while True:
                sess.run(count)
                if sess.run(step) == 10:
                    saver.save(sess, f"{directory}/model", step)
                time.sleep(0.01)
        except tf.errors.OutOfRangeError:
            return sess.run(seen)


@pytest.mark.long
def test_each_record_is_trained_once_through_a_lost_server_and_sigterm_under_a_root(make_cluster, tmp_path):
    cluster = make_cluster(workers=1, env={"RESILIENT_TF_ROOT": tmp_path / "shared" / "root"})
    cluster.start(_one_epoch, ("run",))
    cluster.wait_for_step(30)
    wait_for_snapshot(cluster)
    lose(cluster, "ps:0")
    reached = cluster.wait_for_step()
    cluster.terminate("worker:0")
    assert cluster.wait_for_exit("worker:0").status == 143
    for task in cluster.tasks[::-1]:
        cluster.kill(task) if task.startswith("ps") else cluster.wipe(task)
    for task in cluster.tasks:
        cluster.restart(task)
    result = cluster.wait()["worker:0"]
    assert int(result.log.partition("Resuming from checkpoint model-")[2].split()[0]) >= reached
    assert np.abs(np.subtract(result.value, 1)).sum() <= 1
    logged = [event.kind for event in LogReader(open_store(str(cluster.shared / "root" / "run")))]
    assert logged[0] == "start" and "recovery" in logged


def _saves_by_epoch(task):
    (_, advance), saver = _step(), tf.train.Saver()
    with rtf.Session(task.master) as sess:
        sess.run(tf.global_variables_initializer())
        for _ in range(50):
            sess.run(advance)
        saver.save(sess, "run/epoch", 1)
        task.report("saved")
        while _goes_on():
            sess.run(advance)


@slow
def test_sigterm_adds_no_checkpoint_whose_number_the_script_would_misread(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_saves_by_epoch)
    cluster.wait_until(lambda: cluster.result()["worker:0"].reports)
    cluster.terminate("worker:0")
    assert cluster.wait_for_exit("worker:0").status == 143
    assert [each.stem for each in cluster.disk("worker:0").glob("run/*.index")] == ["epoch-1"]


def _chief_only_watches(task):
    model = build(task)
    missing = tf.report_uninitialized_variables()
    with rtf.Session(task.master) as sess:
        if task.is_chief:
            sess.run(tf.global_variables_initializer())
        while sess.run(missing).size:
            time.sleep(0.05)
        while _goes_on():
            sess.run(model["step"] if task.is_chief else model["train_op"])


@slow
def test_a_chief_that_makes_no_step_still_keeps_the_run(cluster):
    cluster.start(_chief_only_watches)
    cluster.wait_for_step(20, "worker:1")
    safe = wait_for_snapshot(cluster)
    lose(cluster, "ps:0")
    assert cluster.wait_for_step(task="worker:1") >= safe
    assert "No chief" not in finish(cluster)["worker:1"].log


def _in_several_sessions(task):
    (step, advance), (weight, raise_it) = _step(), _counter("weight")
    if not task.is_chief:
        with rtf.Session(task.master) as sess:
            while sess.run(tf.report_uninitialized_variables()).size:
                time.sleep(0.05)
            while _goes_on():
                sess.run(advance)
        return None
    with rtf.Session(task.master) as sess:
        sess.run(tf.global_variables_initializer())
    found = []
    for starts_over in (False, False, True):
        with rtf.Session(task.master) as sess, rtf.Session(task.master) as reader:
            if starts_over:
                sess.run(weight.initializer)
            reached = sess.run(step)
            sess.run(raise_it)
            while sess.run(step) < reached + 20:
                time.sleep(0.01)
            found.append(float(reader.run(weight)))
    open(os.environ["STOP_FILE"], "w").close()
    return found


@slow
def test_the_sessions_of_one_script_are_one_run_for_the_other_workers(cluster):
    result = cluster.run(_in_several_sessions)
    assert result["worker:0"].value == [1, 2, 1]
    assert "recovered" not in result["worker:1"].log
    assert "WARNING resilient_tf" not in result["worker:0"].log


def _restores_what_it_is_told(task):
    step, advance = _step()
    saver = tf.train.Saver()
    with rtf.Session(task.master) as sess:
        saver.restore(sess, "run/model-5") if task.attempt else sess.run(step.initializer)
        for _ in range(10):
            sess.run(advance)
            if sess.run(step) % 5 == 0 and not task.attempt:
                saver.save(sess, "run/model", step)
        task.report(int(sess.run(step)))
        while not task.attempt and _goes_on():
            pass


@slow
def test_a_restarted_chief_that_asks_for_an_older_checkpoint_gets_it(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_restores_what_it_is_told)
    cluster.wait_until(lambda: cluster.result()["worker:0"].reports)
    cluster.restart("worker:0")
    assert cluster.wait()["worker:0"].reports[-1] == 15


def _only_reads(task):
    with tf.device("/job:ps/task:1"):
        value = tf.random.uniform([]) + 1
    with rtf.Session(task.master) as sess:
        sess.run(value)
        wait_for_strike(task)
        try:
            sess.run(value)
        except (tf.errors.UnavailableError, tf.errors.AbortedError):
            return "raised", type(rtf.Session()) is tf.Session


@slow
def test_a_session_that_only_reads_or_has_no_cluster_is_as_stocks(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_only_reads)
    assert struck_by(cluster, lambda: cluster.restart("ps:1")).wait()["worker:0"].value == ["raised", True]


def _keras(task):
    rtf.install()
    keras = tf.keras
    keras.backend.set_session(tf.Session(task.master))
    with tf.device(task.device_setter):
        model = keras.Sequential([keras.layers.Dense(1, input_shape=[2], kernel_initializer="zeros")])
        model.compile(getattr(keras.optimizers, "legacy", keras.optimizers).Adam(0.01), "mse")
        while _goes_on():
            model.train_on_batch(np.ones([4, 2]), np.ones([4, 1]))
            iterations = int(keras.backend.get_value(model.optimizer.iterations))
            task.report(iterations)


@pytest.mark.skipif(not hasattr(tf, "estimator"), reason="Keras 3 has no graph mode")
def test_graph_mode_keras_outlives_its_chief_and_a_server(make_cluster):
    def reported(at_least):
        before = len(cluster.result()["worker:0"].reports)
        return cluster.wait_until(
            lambda: [each for each in cluster.result()["worker:0"].reports[before:] if each >= at_least]
        )[0]

    cluster = make_cluster(workers=1, watch_steps=False)
    cluster.start(_keras)
    reached = reported(300)
    cluster.restart("worker:0")
    cluster.wait_for_log("worker:0", "Adopted the live state")
    reported(1)
    assert min(cluster.result()["worker:0"].reports[reached:]) > reached
    lose(cluster, "ps:1")
    reported(1)
    finish(cluster)


def _grows_onto_another_worker(task):
    (step, advance), numbers = _step(), []
    if not task.is_chief:
        while _goes_on():
            pass
        return None
    with tf.device("/job:worker/task:0"):
        number = tf.data.make_one_shot_iterator(tf.data.Dataset.range(9)).get_next()
    with rtf.Session(task.master) as sess:
        numbers.append(sess.run([number, step.initializer])[0])
        with tf.device("/job:worker/task:1"):
            numbers.append(sess.run(number + 0))
        sess.run(advance)
        numbers.append(sess.run(number))
    open(os.environ["STOP_FILE"], "w").close()
    return numbers


@slow
def test_a_graph_that_grows_onto_another_worker_keeps_its_session(cluster):
    assert cluster.run(_grows_onto_another_worker)["worker:0"].value == [0, 1, 2]


def _in_two_stages(task):
    """A restarted script makes one step of the first before it finds that over."""
    step, advance = _step()
    with tf.device("/job:ps/task:1"):
        rate = tf.get_variable("rate", initializer=0.0, trainable=False)
    with rtf.Session(task.master) as sess:
        sess.run(tf.global_variables_initializer())
        sess.run(rate.assign(1.0))
        sess.run(advance)
        if sess.run(step) == 1:
            sess.run(rate.assign(0.5))
        head, raise_head = _counter("head")
        sess.run(head.initializer)
        sess.run([raise_head, advance])
        task.report(sess.run([rate, head]))
        while not task.attempt and _goes_on():
            pass


@slow
def test_a_restarted_chief_keeps_a_rate_that_it_has_decayed_and_a_head_that_it_adds_late(make_cluster):
    cluster = make_cluster(workers=1)
    cluster.start(_in_two_stages)
    cluster.wait_until(lambda: cluster.result()["worker:0"].reports)
    cluster.restart("worker:0")
    assert cluster.wait()["worker:0"].reports == [[0.5, 1], [0.5, 2]]


def _takes_turns(task):
    """As in federated averaging, each update is an assignment."""
    with tf.device("/job:ps/task:0"):
        total, given = tf.get_variable("total", initializer=0.0), tf.placeholder(tf.float32, [])
    assign, missing = total.assign(given), tf.report_uninitialized_variables()
    with rtf.Session(task.master) as sess:
        if task.is_chief:
            sess.run(total.initializer)
        while sess.run(missing).size:
            time.sleep(0.01)
        for turn in range(task.index, 8, 2):
            while sess.run(total) < turn:
                time.sleep(0.01)
            sess.run(assign, {given: turn + 1})
        return sess.run(total)


@slow
def test_no_assignment_of_a_worker_that_is_new_to_the_run_is_skipped(cluster):
    assert cluster.run(_takes_turns)["worker:1"].value == 8


def _warms_up_and_synchronises(task):
    model = build(task, coupling="sync")
    optimizer, missing = model["optimizer"], tf.report_uninitialized_variables(tf.global_variables())
    weight, raise_it = _counter("warm")
    init_tokens = optimizer.get_init_tokens_op()
    with rtf.Session(task.master) as sess:
        if task.is_chief:
            sess.run(tf.global_variables_initializer())
        while sess.run(missing).size or not sess.run(tf.is_variable_initialized(weight)):
            time.sleep(0.01)
        sess.run(raise_it)
    with rtf.Session(task.master) as sess:
        sess.run(optimizer.local_step_init_op)
        if task.is_chief:
            optimizer.get_chief_queue_runner().create_threads(sess, tf.train.Coordinator(), True, True)
            sess.run(init_tokens)
        while sess.run(model["step"]) < 10:
            sess.run(model["train_op"])
        return int(sess.run(model["step"]))


@slow
def test_a_worker_between_two_sessions_has_not_finished(cluster):
    assert cluster.run(_warms_up_and_synchronises)["worker:0"].value >= 10
