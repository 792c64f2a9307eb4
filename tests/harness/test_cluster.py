import signal
import sys
import time

import pytest

from resilient_tf.runtime.compat import VERSION
from resilient_tf.testing import ClusterError, Script, at_step, disks

from . import jobs

FOR_EVER = 10**9


@pytest.mark.parametrize("resource", [True, False])
def test_sees_every_step_of_a_job(cluster, resource):
    result = cluster.run(jobs.train, args=(200,), kwargs={"resource": resource})
    assert len(result.steps) == sum(value["count"] for value in result.values.values())
    # Two workers' last steps may both have read the same value.
    assert 199 <= result.step <= len(result.steps) + 1
    assert result.steps_lost == 0
    assert result["ps:1"].status is None


def test_counts_what_stock_loses_to_a_killed_chief(make_cluster):
    cluster = make_cluster()
    result = cluster.run(jobs.train, (60, cluster.shared.as_posix()), faults=[at_step(40).kill("worker:0")])
    chief, (fault,) = result["worker:0"], result.faults
    assert chief.statuses == [-signal.SIGKILL, 0]
    assert chief.reports == [{"first": 0}, {"first": 0}]
    assert (fault.kind, fault.step, fault.steps_lost, result.step) == ("kill", 40, 40, 60)
    assert fault.seconds_to_recover == result.steps[40].ended - fault.ended


@pytest.mark.parametrize("target", ["ps:0", "worker:0"])
def test_a_reset_rolls_stock_back(make_cluster, target):
    cluster = make_cluster()
    cluster.start(jobs.train, (FOR_EVER, cluster.shared.as_posix()))
    cluster.wait_for_step(20)
    # A reset between two calls goes unnoticed.
    cluster.wait_until(lambda: cluster.reset(target) or time.sleep(0.1) or cluster.result().steps_lost)


def test_silence_stops_the_steps_until_it_heals(make_cluster):
    result = make_cluster().run(jobs.train, (20,), faults=[at_step(10).silence("ps:0", 0.3)])
    (fault,) = result.faults
    assert fault.ended - fault.started >= 0.3
    assert result.steps[9].ended < fault.started < fault.ended < result.steps[10].ended


@pytest.mark.skipif(VERSION < (2, 0), reason="On 1.15 stock may hang when a PS is killed.")
def test_a_killed_ps_comes_back_empty(make_cluster):
    cluster = make_cluster()
    faults = [at_step(30).kill("ps:0", restart_after=0.1)]
    result = cluster.run(jobs.train, (40, cluster.shared.as_posix()), faults=faults)
    assert result["ps:0"].statuses == [-signal.SIGKILL, None]
    assert result.steps_lost == 30


@pytest.mark.parametrize("mounts", [True, False])
def test_private_disks_hide_files_and_outlive_the_task(make_cluster, monkeypatch, mounts):
    if not mounts:
        monkeypatch.setattr(disks, "can_mount", lambda: False)
    cluster = make_cluster(workers=2, private_disks=True, env={"COLOUR": "red"})

    def visit(task):
        return cluster.run(jobs.describe, only=["ps:0", task])[task].value

    first, other = visit("worker:0"), visit("worker:1")
    assert (first["colour"], first["is_chief"], other["is_chief"]) == ("red", True, False)
    assert first["found"] == other["found"] == [False] * 3
    again = visit("worker:0")
    assert again["found"] == [True] * 3
    # The PS has lived on, and the new worker can be told from the old one.
    same = {name for name, number in again["incarnations"].items() if first["incarnations"][name] == number}
    assert same == {name for name in first["incarnations"] if name.startswith("/job:ps")}
    assert (cluster.disk("worker:0") / "tmp" / "mark").exists()
    cluster.wipe("worker:0")
    assert visit("worker:0")["found"] == [False] * 3


def test_stock_cannot_save_to_a_private_disk(make_cluster):
    cluster = make_cluster(private_disks=True)
    with pytest.raises(
        ClusterError, match=r"(?s)worker:0 exited with status 1: NotFoundError.*= ps:0 \(running"
    ):
        cluster.run(jobs.train, (10, f"{cluster.local}/run"))


def test_a_fault_that_never_fires_fails(make_cluster):
    with pytest.raises(ClusterError, match=r"at_step\(99\).kill\('ps:0'\)\] never fired"):
        make_cluster().run(jobs.train, (5,), faults=[at_step(99).kill("ps:0")])


def test_imperative_use(cluster):
    cluster.start(jobs.train, (FOR_EVER,), only=["ps:0", "ps:1", "worker:0"])
    assert "training" in cluster.wait_for_log("worker:0", "training")
    cluster.restart("worker:1")
    assert cluster.wait_for_step(30, "worker:1") >= 30
    cluster.terminate("worker:1")
    assert cluster.wait_for_exit("worker:1").status == -signal.SIGTERM
    with pytest.raises(ClusterError, match=r"(?s)Waited 0.1 s for worker:0 to exit.*in train"):
        cluster.wait_for_exit("worker:0", timeout=0.1)
    cluster.signal("worker:0", signal.SIGINT)
    chief = cluster.wait_for_exit("worker:0")
    assert (chief.error, chief.status) == ("KeyboardInterrupt", 1 if sys.version_info < (3, 8) else -2)


def test_a_tasks_error_is_the_one_that_ended_it_and_not_a_later_one(make_cluster):
    cluster = make_cluster(ps=0, workers=1)
    path = cluster.shared / "job.py"
    path.write_text(
        "import atexit\n"
        "class Sloppy:\n"
        "    def __del__(self): [].pop()\n"
        "atexit.register(lambda: Sloppy() and 1 / 0)\n"
        "raise KeyError('the cause')\n"
    )
    cluster.start(Script(path))
    end = cluster.wait_for_exit("worker:0")
    assert "IndexError" in end.log and "ZeroDivisionError" in end.log
    assert end.error == "KeyError: 'the cause'"
