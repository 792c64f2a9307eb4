"""Workers that share their input through the queue may come and go, and every record is trained on."""

import json
import re
import signal

import pytest

from resilient_tf import cli
from resilient_tf.testing import Cluster

from . import elastic
from .elastic import BATCH, FILES, PER_FILE, RECORDS, tally
from .one_epoch import wait_for_batches
from .programs import wait_for_snapshot

slow = pytest.mark.slow


def finish(cluster, *tasks):
    assert [cluster.wait_for_exit(task, timeout=120).status for task in tasks] == [0] * len(tasks)


def handed_on(cluster):
    """How many items were taken from silent workers."""
    logs = "".join(each.log for each in cluster.result().tasks.values())
    return sum(map(int, re.findall(r"so the (\d+) items that it held go to the others", logs)))


@pytest.mark.parametrize(
    "kind",
    ["plain", *(pytest.param(each, marks=slow) for each in ("not repeatable", "ranges", "padded", "fed"))],
)
def test_half_the_workers_die_for_good(make_cluster, kind):
    cluster = make_cluster(ps=1, workers=4 if kind == "plain" else 2)
    workers = [each for each in cluster.tasks if each.startswith("worker")]
    dying, staying = workers[len(workers) // 2 :], workers[: len(workers) // 2]
    elastic.start(cluster, kind=kind, pause=0.03 * len(workers))
    wait_for_batches(cluster, 15, dying)
    for task in dying:
        cluster.kill(task)
    finish(cluster, *staying)
    repeated, missed = tally(cluster)
    assert missed == 0 and 0 < handed_on(cluster) < FILES
    assert repeated <= (
        handed_on(cluster) * PER_FILE if kind == "not repeatable" else 12 * BATCH * len(dying)
    )


@pytest.mark.long
@pytest.mark.parametrize("wrapper", ["monitored", pytest.param("supervisor", marks=slow)])
def test_the_queue_goes_back_with_the_weights(make_cluster, wrapper):
    cluster = make_cluster()
    elastic.start(cluster, wrapper=wrapper, pause=0.03, epochs=3)
    wait_for_batches(cluster, 20)
    wait_for_snapshot(cluster)
    for fault in ("ps:1", "worker:1", "reset", "worker:0", "ps:0"):
        cluster.reset("ps:0", seconds=0.3) if fault == "reset" else cluster.restart(fault)
        wait_for_batches(cluster, 5)
    result = cluster.wait()
    repeated, missed = tally(cluster, 3)
    assert len(result.faults) == 5 and result.steps_lost
    assert missed == 0 and repeated <= RECORDS // 4


@pytest.mark.long
def test_sigterm_hands_back_at_once_and_a_late_worker_helps(make_cluster, capsys):
    cluster = make_cluster(ps=1, workers=4)
    elastic.start(cluster, only=["ps:0", "worker:0", "worker:1"], pause=0.06)
    wait_for_batches(cluster, 15)
    cluster.terminate("worker:1")
    assert cluster.wait_for_exit("worker:1").status == 143
    cluster.restart("worker:2")
    finish(cluster, "worker:0", "worker:2")
    assert tally(cluster) == (0, 0) and not handed_on(cluster)

    cli.main(["report", str(cluster.shared / "run"), "--json"])
    items = json.loads(capsys.readouterr().out)["items"]
    assert sorted(items["done"]) == [f"/job:worker/task:{each}" for each in range(3)]
    assert (sum(items["done"].values()), sum(items["leased"].values()), items["left"]) == (FILES, 0, 0)


@slow
def test_a_worker_that_wakes_without_its_lease_does_not_train_its_items(make_cluster):
    cluster = make_cluster(ps=1)
    elastic.start(cluster, pause=0.08)
    wait_for_batches(cluster, 15)
    cluster.signal("worker:1", signal.SIGSTOP)
    cluster.wait_for_log("worker:0", "go to the others")
    cluster.signal("worker:1", signal.SIGCONT)
    wait_for_batches(cluster, 5)
    cluster.wait()
    repeated, missed = tally(cluster)
    assert missed == 0 and repeated <= 8 * BATCH


@slow
def test_a_stopped_run_resumes_with_another_number_of_workers(make_cluster, tmp_path):
    first = make_cluster(ps=2, workers=3)
    elastic.start(first, pause=0.08)
    wait_for_batches(first, 20, ["worker:0", "worker:1", "worker:2"])
    for task in ("worker:2", "worker:1", "worker:0"):
        first.terminate(task)
        assert first.wait_for_exit(task).status == 143
    first.stop()
    assert 0 < tally(first)[1] < RECORDS
    with Cluster(
        1, 2, env={"STOP_FILE": str(first.shared / "stop")}, directory=tmp_path / "second"
    ) as second:
        second.run(elastic.train)
    assert tally(first) == (0, 0)


@slow
def test_each_round_of_the_script_trains_every_record_once(make_cluster):
    cluster = make_cluster(ps=1)
    elastic.start(cluster, rounds=3, pause=0.01)
    result = cluster.wait()
    assert tally(cluster, 3) == (0, 0) and {step.task for step in result.steps} == {"worker:0", "worker:1"}


@slow
def test_workers_that_disagree_about_the_list_raise_before_a_step(make_cluster):
    cluster = make_cluster(ps=1)
    elastic.start(cluster, only=["ps:0", "worker:0"], pause=0.06, patterns={1: "in-1*.txt"})
    cluster.wait_for_step(1, "worker:0")
    cluster.restart("worker:1")
    other = cluster.wait_for_exit("worker:1")
    assert other.status == 1 and "disagree about the elastic dataset" in other.log
    assert "10 items here, 40 there" in other.log
    finish(cluster, "worker:0")
    assert tally(cluster) == (0, 0)


@slow
def test_an_item_that_fails_is_named_and_takes_no_second_worker_down(make_cluster):
    cluster = make_cluster(ps=1, workers=3)
    elastic.start(cluster, chief_waits=True, pause=0.06)
    wait_for_batches(cluster, 1, ["worker:1", "worker:2"])
    (cluster.shared / "in-17.txt").unlink()  # With this seed, one of the last.
    ends = [cluster.wait_for_exit(task, timeout=120) for task in ("worker:1", "worker:2")]
    (cluster.shared / "stop").touch()
    chief = cluster.wait_for_exit("worker:0", timeout=120)
    assert sorted(each.status for each in ends) == [0, 1] and chief.status == 1
    for each in (chief, max(ends, key=lambda each: each.status)):
        assert re.search(r"Cannot read the item \S+/in-17\.txt\.", each.log)


@slow
def test_a_worker_that_the_servers_do_not_know_is_told_so(make_cluster):
    cluster = make_cluster(ps=1)
    elastic.write_files(cluster.shared)
    cluster.start(elastic.train, kwargs={"pause": 0.06}, setup=elastic.hide_the_last_worker_from_the_servers)
    error = cluster.wait_for_exit("worker:1").error
    assert "servers do not know /job:worker/task:1" in error and "add it there and restart" in error
    finish(cluster, "worker:0")
    assert tally(cluster) == (0, 0)
