"""What is wrong with a job shows while it lasts."""

import json
import socket

import pytest

from resilient_tf import cli
from resilient_tf.testing import inject
from tests.minio import minio_url  # noqa: F401
from tests.tools.test_sinks import scrape

from .programs import all_step, finish, start, train, wait_for_snapshot

slow = pytest.mark.slow


@pytest.fixture
def ask(capsys):
    def run(*words):
        capsys.readouterr()
        cli.main([*map(str, words), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def metric(port, name):
    return [
        float(line.rpartition(" ")[2])
        for line in scrape(port).splitlines()
        if line.startswith(f"resilient_tf_{name}")
    ]


def test_a_lost_server_shows_in_the_report_the_doctor_and_the_metrics(make_cluster, ask):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    cluster = make_cluster(workers=1, env={"RESILIENT_TF_PROMETHEUS_PORT": port})
    run = cluster.shared / "run"
    start(cluster, workers=1, directory=str(run))
    wait_for_snapshot(cluster)
    cluster.kill("ps:1")
    cluster.wait_until(lambda: ask("report", run)["is_held_up"] and metric(port, "outage_seconds") != [0])
    report = ask("report", run)
    assert (
        list(report["away"]) == ["/job:ps/task:1"] and report["fault_count"] == 1 and report["goodput"] < 0.9
    )
    (finding,) = (each for each in ask("doctor", run)["findings"] if each["check"] == "run")
    assert finding["status"] == "problem" and "/job:ps/task:1 refuses connections" in finding["message"]
    assert metric(port, "away_since") == [pytest.approx(report["away"]["/job:ps/task:1"], abs=0.1)]

    cluster.restart("ps:1")
    cluster.wait_until(lambda: metric(port, "outage_seconds") == [0])
    all_step(cluster, 1)
    finish(cluster)
    report = ask("report", run)
    assert (report["away"], report["alerts"], report["fault_count"]) == ({}, [], 1)


@slow
def test_a_dead_worker_shows_until_it_is_back(make_cluster, ask):
    cluster = make_cluster(ps=1)
    run = cluster.shared / "run"
    start(cluster, directory=str(run))
    cluster.kill("worker:1")
    cluster.wait_for_log("worker:0", "has not answered for")
    cluster.wait_until(lambda: ask("report", run)["away"])
    report = ask("report", run)
    assert list(report["away"]) == ["/job:worker/task:1"] and not report["is_held_up"]
    assert report["alerts"][0].startswith("worker:1 has not answered since")
    cluster.restart("worker:1")
    cluster.wait_until(lambda: not ask("report", run)["away"])
    finish(cluster)


@slow
def test_a_barrier_that_waits_for_a_worker_is_an_outage(make_cluster, ask):
    cluster = make_cluster(ps=1)
    run = cluster.shared / "run"
    start(cluster, directory=str(run), coupling="barrier")
    cluster.freeze("worker:1")
    cluster.wait_until(lambda: ask("report", run)["is_held_up"])
    report = ask("report", run)
    assert list(report["away"]) == ["/job:worker/task:1"] and report["goodput"] < 0.9
    assert report["alerts"][0].endswith("No work is lost.")
    cluster.heal("worker:1")
    cluster.wait_until(lambda: not ask("report", run)["is_held_up"])
    all_step(cluster)


@slow
def test_a_rollback_under_a_live_job_is_refused(make_cluster, ask):
    cluster = make_cluster(ps=1, workers=1)
    run = cluster.shared / "run"
    start(cluster, workers=1, directory=str(run))
    cluster.wait_until(lambda: (run / "checkpoint").exists())
    assert "A job is training" in ask("checkpoints", run, "--rollback=0", "--yes")["error"]
    cluster.kill("worker:0")
    assert ask("checkpoints", run, "--rollback=0", "--yes")["ok"]


@slow
def test_a_job_trains_on_while_its_s3_server_is_away(make_cluster, minio_url, ask):  # noqa: F811
    cluster = make_cluster(ps=1, workers=1, env={**minio_url.env, "RESILIENT_TF_ROOT": minio_url})
    start(cluster, workers=1, arguments={"save_checkpoint_secs": 1})
    url = f"{minio_url}/checkpoints"
    cluster.wait_until(lambda: ask("checkpoints", url).get("checkpoints"))
    minio_url.server.kill()
    cluster.wait_for_log("worker:0", "the store, to", timeout=120)
    cluster.wait_for_step(cluster.step + 30)
    minio_url.server.start()
    result, listed = finish(cluster), ask("checkpoints", url, "--verify")
    assert listed["ok"] and listed["checkpoints"][0]["step"] == result.step and result.steps_lost == 0


def _fail_for_ever(task, directory):
    with inject(at_step=20, times=10**9):
        train(task, settings={"directory": directory})


@slow
def test_a_run_that_fails_after_every_recovery_shows(make_cluster, ask):
    cluster = make_cluster(workers=1)
    run = cluster.shared / "run"
    cluster.start(_fail_for_ever, (str(run),))
    cluster.wait_for_log("worker:0", "Waiting for a run, which fails again and again (UnavailableError")
    cluster.wait_until(lambda: ask("report", run)["is_held_up"])
    cluster.wait_for_log("worker:0", "each try may apply in part")
    assert cluster.result()["worker:0"].log.count("each try may apply in part") == 1
