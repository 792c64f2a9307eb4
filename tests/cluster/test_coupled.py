"""Workers that wait for one another regroup after a fault."""

import pytest

import resilient_tf as rtf
from resilient_tf.calls import Call
from resilient_tf.runtime.compat import tf
from resilient_tf.testing import ClusterError

from .programs import (
    FOREVER,
    STOCK,
    all_step,
    barrier,
    build,
    finish,
    impatient,
    reset_and_recover,
    start,
    train,
    wait_for_snapshot,
)

slow = pytest.mark.slow
JOBS = [
    pytest.param({"coupling": "barrier", "wrapper": "supervisor"}, id="barrier-supervisor"),
    pytest.param({"coupling": "sync"}, id="sync-hook"),
    pytest.param({"coupling": "barrier"}, id="barrier-monitored", marks=slow),
    pytest.param(
        {"coupling": "sync", "wrapper": "supervisor", "resource": True}, id="sync-supervisor", marks=slow
    ),
]


def keeps_going(cluster, workers=2):
    all_step(cluster, workers)
    cluster.wait_for_step(cluster.step + 20)
    all_step(cluster, workers)


@pytest.mark.parametrize("job", JOBS)
def test_a_reset_a_killed_worker_and_a_killed_chief_cost_no_step(cluster, job):
    start(cluster, **job)
    reset_and_recover(cluster, witness="worker:1")
    keeps_going(cluster)
    cluster.restart("worker:1")
    keeps_going(cluster)
    cluster.restart("worker:0")
    cluster.wait_for_log("worker:0", "Adopted")
    keeps_going(cluster)
    result = finish(cluster)
    assert result.steps_lost == 0
    assert "regrouped" in result["worker:1"].log
    assert "threads still running" not in result["worker:0"].log


@slow
@pytest.mark.parametrize("job", JOBS)
def test_a_killed_server_and_a_second_fault_in_the_middle(cluster, job):
    start(cluster, **job)
    safe = wait_for_snapshot(cluster)
    cluster.restart("ps:0")
    cluster.wait_for_log("worker:1", "recovered in")
    keeps_going(cluster)
    cluster.kill("worker:1")
    cluster.restart("ps:1")
    cluster.reset("ps:0", seconds=0.3)
    cluster.restart("worker:1")
    keeps_going(cluster)
    restores = [
        each for each in finish(cluster)["worker:0"].value["recoveries"] if each["action"] == "restore"
    ]
    assert len(restores) == 2
    assert min(each["step"] for each in restores) >= safe


@slow
def test_the_barrier_still_holds_after_regroups(cluster):
    start(cluster, coupling="barrier")
    for _ in range(3):
        reset_and_recover(cluster, witness="worker:1")
        keeps_going(cluster)
    cluster.kill("worker:1")
    cluster.wait_for_log(
        "worker:0", f"Waiting for /job:worker/task:1 ({cluster.address('worker:1')}) in a step"
    )
    steps = cluster.result().steps
    last_of_peer = max(step.ended for step in steps if step.task == "worker:1")
    # It may finish the step that its peer had signalled, and the one in which the peer was killed.
    assert len([step for step in steps if step.ended > last_of_peer]) <= 2
    cluster.restart("worker:1")
    keeps_going(cluster)
    assert finish(cluster).steps_lost == 0


@slow
def test_stock_hangs_when_a_worker_of_a_barrier_job_restarts(make_cluster):
    cluster = make_cluster(env=STOCK)
    settings = {"coupling": "barrier", "wrapper": "supervisor", "directory": None}
    start(cluster, **settings, arguments={"recovery_wait_secs": 0.1})
    cluster.restart("worker:1")
    with pytest.raises(ClusterError, match="_try_run_local_init_op"):
        cluster.wait_for_step(cluster.step + 5, timeout=4)


@slow
def test_a_barrier_job_goes_on_through_a_saturated_link_with_resets(cluster):
    start(cluster, coupling="barrier", wrapper="supervisor", directory=None, arguments={"saver": None})
    cluster.throttle("ps:0", 80_000)
    for _ in range(2):
        reset_and_recover(cluster, witness="worker:1")
        all_step(cluster)
    cluster.heal("ps:0")
    assert finish(cluster).steps_lost == 0


@slow
@pytest.mark.parametrize("backups", [0, 1])
def test_synchronous_training_goes_on_without_a_dead_worker(make_cluster, backups):
    workers = 2 + backups
    cluster = make_cluster(ps=1, workers=workers)
    start(cluster, workers, coupling="sync", backups=backups)
    cluster.kill("worker:1")
    cluster.wait_for_step(cluster.step + 30)
    cluster.restart("worker:1")
    keeps_going(cluster, workers)
    assert finish(cluster).steps_lost == 0


@slow
def test_a_peer_that_never_comes_is_named_with_the_blocking_op(make_cluster):
    cluster = make_cluster(ps=1, env=impatient(4))
    start(cluster, only=["ps:0", "worker:0"], coupling="barrier")
    ended = cluster.wait_for_exit("worker:0")
    assert "InitTimeoutError" in ended.error
    for text in ("/job:worker/task:1", "QueueDequeueManyV2", "local_init_op"):
        assert text in ended.error
        assert any(text in line for line in ended.log.splitlines() if "WARNING" in line)


def _count_own_steps(task):
    train_op = build(task, coupling="barrier")["train_op"]
    supervisor = rtf.Supervisor(is_chief=task.is_chief, logdir="checkpoints")
    with supervisor.managed_session(task.master) as sess:
        return len([sess.run(train_op) for _ in range(15 if task.is_chief else 10)])


def test_a_loop_that_counts_its_steps_outlasts_a_peer_whose_barrier_queue_is_full(cluster):
    assert cluster.run(_count_own_steps).values == {"worker:0": 15, "worker:1": 10}


@pytest.mark.parametrize("job", JOBS)
def test_when_a_worker_runs_out_of_data_the_chief_saves_and_all_exit(cluster, job):
    result = cluster.run(train, (FOREVER, {**job, "own_steps": {"worker:1": 15}}))
    assert "/job:worker/task:1 has finished" in result["worker:0"].log
    saved = tf.train.load_variable(str(cluster.disk("worker:0") / "checkpoints"), "global_step")
    assert saved >= result["worker:0"].value["state"]["global_step"] > 0


def _start_barrier_only(task):
    model = build(task)
    with tf.device(f"/job:worker/task:{task.index}"):
        private = tf.get_variable("private", initializer=7, collections=[tf.GraphKeys.LOCAL_VARIABLES])
    scaffold = tf.train.Scaffold(local_init_op=barrier(task, "start", tf.local_variables_initializer()))
    recovered = []
    options = rtf.Options(on_recover=recovered.append)
    with rtf.ResilientMonitoredSession(
        task.master, task.is_chief, scaffold=scaffold, resilience=options
    ) as sess:
        while task.is_chief and not recovered and not sess.should_stop():
            sess.run(model["train_op"])
        return sess.should_stop(), sess.run(private)


def test_local_init_goes_on_without_a_peer_that_has_finished(make_cluster):
    cluster = make_cluster(ps=1)
    cluster.start(_start_barrier_only)
    assert cluster.wait_for_exit("worker:1").status == 0
    reset_and_recover(cluster)
    assert cluster.wait()["worker:0"].value == [False, 7]


def _disagree(task, what):
    if what == "shape":
        with tf.device("/job:ps/task:0"):
            tf.get_variable("extra", [2 + task.index], trainable=False)
    if what == "name":
        with tf.device("/job:ps/task:0"):
            tf.get_variable(f"extra{task.index}", [2], trainable=False)
    if what == "device":
        with tf.device(f"/job:worker/task:{task.index}"):
            tf.get_variable("extra", [2], trainable=False)
    options = {}
    if what == "size" and not task.is_chief:
        jobs = task.cluster.as_dict()
        options["cluster"] = {**jobs, "worker": [*jobs["worker"], "127.0.0.1:9"]}
    coupling = "sync" if what in ("size", "replicas") else None
    return train(
        task,
        FOREVER,
        {"coupling": coupling, "options": options, "backups": task.index * (what == "replicas")},
    )


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("shape", "variable extra is float32 [3] on /job:ps/task:0 here and float32 [2]"),
        ("size", "the number of workers is 3 here and 2 on the chief"),
        ("replicas", "replicas_to_aggregate is 1 here and 2 on the chief"),
        pytest.param("name", "extra1 (float32 [2] on /job:ps/task:0; on the chief: absent)", marks=slow),
        pytest.param(
            "device", "on /job:worker/task:1; on the chief: float32 [2] on /job:worker/task:0", marks=slow
        ),
    ],
)
def test_a_worker_that_disagrees_is_told_the_difference(make_cluster, what, message):
    cluster = make_cluster(ps=1)
    cluster.start(_disagree, (what,))
    assert message in cluster.wait_for_exit("worker:1").error


def _train_behind_a_stale_take(task):
    """A take outlives its session if the server misses the cancellation. Here its session stays open."""
    model = build(task, coupling="sync")
    optimizer = model["optimizer"]
    if task.is_chief:
        takes = [tf.nest.flatten(each.take_grad(2))[0].op for each, _ in optimizer._accumulator_list]
        with tf.device("/job:ps/task:0"):
            begun = tf.FIFOQueue(1, [tf.bool], [[]])
        begin, wait = begun.enqueue(True), begun.dequeue()
        old = tf.Session(task.master)
        stale = Call(lambda: old.run([takes, begin])).start()
        old.run(wait)
    hooks = [optimizer.make_session_run_hook(task.is_chief, num_tokens=0), tf.train.StopAtStepHook(30)]
    with rtf.ResilientMonitoredSession(task.master, task.is_chief, hooks=hooks) as session:
        while not session.should_stop():
            session.run(model["train_op"])
    return task.is_chief and not stale.done()


def test_a_take_that_an_earlier_session_left_gets_no_gradients(make_cluster):
    result = make_cluster(ps=1).run(_train_behind_a_stale_take)
    assert result.step >= 20 and result["worker:0"].value is True
