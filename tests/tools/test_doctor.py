"""`resilient-tf doctor`."""

import json
import os
import socket

import fsspec
import pytest

import resilient_tf as rtf
from resilient_tf import cli
from resilient_tf.runtime.compat import tf
from tests.stores import gcs_url  # noqa: F401


@pytest.fixture
def doctor(capsys):
    def run(*words):
        status = cli.main(["doctor", "--json", *map(str, words)])
        report = json.loads(capsys.readouterr().out)
        assert report["ok"] == (status == 0)
        assert all(each["fix"] for each in report["findings"] if each["status"] in ("warning", "problem"))
        return report["findings"]

    return run


def messages(findings, status, check=None):
    return [
        each["message"] for each in findings if each["status"] == status and check in (None, each["check"])
    ]


def hosts(cluster):
    jobs = {job: [cluster.address(task) for task in cluster.tasks if job in task] for job in ("ps", "worker")}
    return [f"--{job}_hosts={','.join(addresses)}" for job, addresses in jobs.items()]


def test_a_sound_set_up_is_left_as_it_was(doctor, tmp_path):
    findings = doctor(tmp_path / "new" / "run")
    assert messages(findings, "problem") == [] and os.listdir(tmp_path) == []
    assert tf.__version__ in messages(findings, "ok", "versions")[0]


def idle(task):
    print("serving", flush=True)
    task.server.join()


def test_an_absent_ps_and_an_unshared_directory(doctor, make_cluster):
    cluster = make_cluster(ps=2, workers=1, private_disks=True)
    cluster.start(idle, ps=idle, only=["ps:0", "worker:0"])
    for task in ("ps:0", "worker:0"):
        cluster.wait_for_log(task, "serving")
    findings = doctor(cluster.shared, *hosts(cluster))
    assert messages(findings, "problem") == [
        f"/job:ps/task:1 ({cluster.address('ps:1')}) refuses connections."
    ]
    assert len(messages(findings, "ok", "sharing")) == 2 and os.listdir(cluster.shared) == []

    unshared = messages(doctor(cluster.local, *hosts(cluster)), "warning", "sharing")
    assert len(unshared) == 2 and unshared[0].startswith("/job:ps/task:0") and "does not share" in unshared[0]


def train_until_told(task, directory, stop_file):
    with tf.device(task.device_setter):
        step = tf.assign_add(tf.train.get_or_create_global_step(), 1)
    events = []
    options = rtf.Options(on_event=events.append)
    with rtf.ResilientMonitoredSession(
        task.master, checkpoint_dir=directory, save_checkpoint_secs=0.2, resilience=options
    ) as session:
        while not os.path.exists(stop_file):
            session.run(step)
    return sorted({event.kind for event in events} - {"progress"})


@pytest.mark.slow
def test_a_live_job_is_not_disturbed(doctor, make_cluster):
    cluster = make_cluster()
    directory, stop_file = cluster.shared / "run", cluster.shared / "stop"
    cluster.start(train_until_told, [str(directory), str(stop_file)])
    cluster.wait_until((directory / "checkpoint").exists)
    findings = doctor(directory, *hosts(cluster))
    cluster.wait_for_step(cluster.step + 5)
    stop_file.touch()
    result = cluster.wait()
    assert messages(findings, "problem") == [] and "model.ckpt-" in messages(findings, "ok", "checkpoint")[0]
    assert "is protected against resets" in messages(findings, "ok", "protection")[0]
    assert (result["worker:0"].value, result.steps_lost) == (["checkpoint", "end", "start"], 0)


def test_a_bucket_that_works_and_one_that_refuses(doctor, gcs_url, monkeypatch):  # noqa: F811
    assert messages(doctor(gcs_url), "problem") == []
    with gcs_url.flaky() as proxy:
        monkeypatch.setitem(fsspec.config.conf, "gcs", proxy.storage_options)
        proxy.fail("403")
        (refusal,) = messages(doctor(gcs_url), "problem", "credentials")
    assert proxy.fired and gcs_url in refusal and "Forbidden" in refusal


def test_a_key_file_that_is_missing(doctor, gcs_url, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    assert "key.json" in messages(doctor(gcs_url), "problem", "credentials")[0]


def test_this_task_need_not_be_up_but_must_have_its_own_address(doctor, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        config = {"cluster": {"chief": [address], "ps": [address]}, "task": {"type": "chief", "index": 0}}
        monkeypatch.setenv("TF_CONFIG", json.dumps(config))
        findings = doctor()
    assert "this task" in messages(findings, "skipped", "task")[0]
    assert "Several tasks" in messages(findings, "problem", "cluster")[0]


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("TF_CONFIG", "{", "TF_CONFIG is not JSON"),
        ("TF_CONFIG", '{"cluster": {"ps": ["127.0.0.1:99999"]}}', "no valid port"),
        ("RESILIENT_TF_SNAPSHOT_BUDGET", "lots", "RESILIENT_TF_SNAPSHOT_BUDGET is 'lots'"),
        ("RESILIENT_TF_ROOT", "nosuch://bucket", "nosuch://"),
        ("RESILIENT_TF_SPOOL_DIR", __file__, "Cannot write to"),
    ],
)
def test_bad_settings(doctor, monkeypatch, tmp_path, variable, value, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(variable, value)
    (problem,) = messages(doctor("run"), "problem")
    assert message in problem


@pytest.mark.parametrize(("blocks", "inodes", "message"), [(0, 500, "out of bytes"), (9, 3, "out of inodes")])
def test_a_full_spool(doctor, monkeypatch, blocks, inodes, message):
    disk = os.statvfs_result((4096, 4096, 100, blocks, blocks, 1000, inodes, inodes, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: disk)
    assert message in messages(doctor(), "problem", "spool")[0]


def test_a_spool_too_small_for_the_model(doctor, graph, monkeypatch, tmp_path):
    weights = tf.get_variable("w", [1000])
    with tf.Session() as session:
        session.run(weights.initializer)
        tf.train.Saver().save(session, str(tmp_path / "model"))
    monkeypatch.setenv("RESILIENT_TF_SPOOL_MAX_BYTES", "1024")
    assert "may take 1.0 KiB" in messages(doctor(tmp_path), "warning", "spool")[0]


def test_the_screen_shows_paths_as_text_with_their_fix(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    (tmp_path / "[red]file").touch()
    assert cli.main(["doctor", str(tmp_path / "[red]file")]) == 1
    screen = capsys.readouterr().out
    assert "[red]file" in screen and "Fix: " in screen and "Problems: 1." in screen
