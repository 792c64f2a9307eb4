"""A connection between two servers that stays dead, and one that is only silent."""

import os
import sys
import threading
import time

import pytest

import resilient_tf as rtf
from resilient_tf.cluster import keepalive
from resilient_tf.runtime import compat
from resilient_tf.runtime.compat import tf

from .programs import FOREVER, all_step, finish, impatient, start, train

pytestmark = pytest.mark.slow
RESET = "is stuck, though that task answers"


def _join_until_finished(task):
    rtf.join_until_finished(task.server)


def _never_join(task):
    time.sleep(FOREVER)


@pytest.mark.parametrize(("setup", "ps"), [(rtf.install, _never_join), (None, _join_until_finished)])
def test_a_server_resets_its_dead_connection(make_cluster, setup, ps):
    cluster = make_cluster(workers=1, setup=setup)
    cluster.start(train, (FOREVER, {"coupling": "sync"}), ps=ps)
    cluster.wait_for_step(30)
    cluster.silence("ps:1", 0.5, stay_dead=True)
    cluster.wait_for_log("ps:0", f"/job:ps/task:0 to /job:ps/task:1 ({cluster.address('ps:1')}) {RESET}")
    all_step(cluster, 1)
    cluster.wait_for_step(cluster.step + 20)
    result = finish(cluster)
    assert result.steps_lost == 0 and all(len(result[task].statuses) == 1 for task in cluster.tasks)


def _count_keepalives(task):
    counts = []
    for job in ("worker", "shard"):
        tf.train.Server({"worker": ["localhost:0"], "shard": ["localhost:0"]}, job)
        counts.append(sum(each.name == "resilient_tf-keepalive" for each in threading.enumerate()))
    return counts


def test_a_job_of_any_name_may_only_serve(make_cluster):
    assert make_cluster(ps=0, workers=1, setup=rtf.install).run(_count_keepalives)["worker:0"].value == [0, 1]


def test_a_stock_server_cannot_so_the_job_ends_with_the_one_to_restart(make_cluster):
    cluster = make_cluster(workers=1, env=impatient(15))
    start(cluster, workers=1, directory=str(cluster.shared / "run"), coupling="sync")
    cluster.silence("ps:1", 0.5, stay_dead=True)
    error = cluster.wait_for_exit("worker:0", timeout=120).error
    assert "is stuck, or /job:ps/task:1 has moved to another host, restart /job:ps/task:0" in error
    reached = cluster.step
    cluster.restart("ps:0")
    cluster.restart("worker:0")
    cluster.wait_for_step(reached + 20)


def _install_a_suspicious_keepalive():
    rtf.install()
    keepalive._LONG_SILENCE_SECS, keepalive._LOOK_SECS, keepalive._ANSWER_SECS = 0.2, 0.1, 0.5
    call = keepalive._Keepalive._call

    def call_when_let(self, tasks):
        print("a test is due for", *tasks, file=sys.stderr, flush=True)
        while not os.path.exists(os.environ["STOP_FILE"] + ".test"):
            time.sleep(0.01)
        call(self, tasks)
        print("a test has ended for", *tasks, file=sys.stderr, flush=True)

    keepalive._Keepalive._call = call_when_let


def _wait_for_a_late_tensor(task):
    with tf.device("/job:ps/task:1"):
        queue = tf.FIFOQueue(1, [tf.int32], [[]], shared_name="late")
        value, put = queue.dequeue(), queue.enqueue(41)
    with tf.device("/job:ps/task:0"):
        result = value + 1
    # Unprotected, so that nothing else travels between the servers, and a reset would be an error.
    with compat.OwnSession(task.master) as session:
        if task.is_chief:
            return int(session.run(result))
        while not os.path.exists(os.environ["STOP_FILE"]):
            time.sleep(0.01)
        return session.run(put)


@pytest.mark.parametrize("freezes", [False, True])
def test_a_connection_that_waits_for_a_tensor_is_left_alone(make_cluster, freezes):
    cluster = make_cluster(setup=_install_a_suspicious_keepalive)
    if not freezes:
        (cluster.shared / "stop.test").touch()
    cluster.start(_wait_for_a_late_tensor)
    if freezes:
        # The call goes out and gets no answer, for longer than a dead connection would be given.
        cluster.wait_for_log("ps:0", "a test is due for /job:ps/task:1")
        cluster.freeze("ps:1", 4)
        (cluster.shared / "stop.test").touch()
    cluster.wait_for_log("ps:0", "a test has ended for /job:ps/task:1")
    result = finish(cluster)
    assert result["worker:0"].value == 42 and RESET not in result["ps:0"].log
