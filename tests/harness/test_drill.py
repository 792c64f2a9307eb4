import json
import textwrap

import pytest

from resilient_tf.cli import main
from resilient_tf.testing import hosts, linux

SCRIPT = """
    import argparse, os
    import tensorflow.compat.v1 as tf

    tf.disable_eager_execution()
    parser = argparse.ArgumentParser()
    for name in ("job_name", "task_index", "ps_hosts", "worker_hosts", "train_dir"):
        parser.add_argument("--" + name)
    flags = parser.parse_args()
    cluster = tf.train.ClusterSpec({"ps": flags.ps_hosts.split(","), "worker": flags.worker_hosts.split(",")})
    server = tf.train.Server(cluster, flags.job_name, int(flags.task_index))
    if flags.job_name == "ps":
        server.join()
    assert open("input.txt").read() == "data"
    if tf.gfile.Exists(flags.train_dir):
        tf.gfile.DeleteRecursively(flags.train_dir)
    tf.gfile.MakeDirs(flags.train_dir)
    MISCHIEF
    with tf.device(tf.train.replica_device_setter(cluster=cluster)):
        step = tf.assign_add(tf.train.get_or_create_global_step(), 1)
    with tf.train.MonitoredTrainingSession(server.target, checkpoint_dir=flags.train_dir) as sess:
        while sess.run(step) < 100:
            pass
"""


def drill(capsys, *words):
    status = main(["drill", "--json", *words])
    output = capsys.readouterr()
    return status, json.loads(output.out)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's directory, with a checkpoint that must come to no harm."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "input.txt").write_text("data")
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "checkpoint").write_text("precious")

    def write(mischief=""):
        (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT).replace("MISCHIEF", mischief))
        return ["--ps=1", "--workers=1", "--fault=killed-chief", "--", "train.py"]

    yield write
    assert {path.name: path.read_text() for path in (tmp_path / "real").iterdir()} == {
        "checkpoint": "precious"
    }
    assert {path.name for path in tmp_path.iterdir()} == {"input.txt", "real", "train.py"}


@pytest.mark.parametrize("absolute", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_drills_a_script_and_spares_its_checkpoints(project, tmp_path, capsys, absolute):
    status, report = drill(capsys, *project(), f"--train_dir={tmp_path / 'real' if absolute else 'real'}")
    (fault,) = report["faults"]
    assert (status, report["passed"]) == (0, True), report
    assert (fault["stock"]["steps_lost"], fault["resilient"]["steps_lost"]) == (20, 0)


@pytest.mark.skipif(not linux.landlock_version(), reason="Needs Landlock.")
def test_a_script_cannot_reach_its_checkpoints_by_other_means(project, capsys):
    status, report = drill(capsys, "--no-stock", *project("os.remove('real/checkpoint')"), "--train_dir=real")
    outcome = report["faults"][0]["resilient"]
    assert (status, report["passed"], outcome["outcome"]) == (1, False, "died")
    assert "PermissionError" in outcome["detail"]


@pytest.mark.slow
def test_the_report_agrees_with_the_drill(tmp_path, capsys):
    status, results = drill(capsys, "--no-stock", "--fault=killed-ps", "--keep", str(tmp_path))
    outcome = results["faults"][0]["resilient"]
    assert status == 0, results
    assert main(["report", "--json", outcome["run"]]) == 0
    report = json.loads(capsys.readouterr().out)
    assert len(report["faults"]) == 1
    # Each worker may have made a step that the chief had not heard of.
    assert report["steps_lost"] == pytest.approx(outcome["steps_lost"], abs=4)


@pytest.mark.slow
def test_a_worker_that_never_returns_costs_stock_its_shard_and_ours_nothing(capsys):
    status, results = drill(capsys, "--fault=lost-worker", "--ps=1")
    stock, ours = (results["faults"][0][side] for side in ("stock", "resilient"))
    assert stock["outcome"] == "incomplete" and stock["batches_skipped"] > 0
    assert (status, ours["outcome"], ours["batches_skipped"]) == (0, "recovered", 0)


@pytest.mark.slow
@pytest.mark.skipif(hosts.why_unavailable() is not None, reason=hosts.why_unavailable() or "")
def test_drills_a_script_on_separate_hosts(project, capsys):
    words = [word.replace("killed-chief", "replaced-chief") for word in project()]
    status, report = drill(capsys, "--no-stock", *words, "--train_dir={train_dir}")
    assert (status, report["faults"][0]["resilient"]["steps_lost"]) == (0, 0), report


def test_the_table_says_when_a_job_dies(capsys, monkeypatch):
    monkeypatch.setenv("RESILIENT_TF_DISABLE", "1")
    assert main(["drill", "--no-stock", "--workers=1", "--fault=unshared-directory"]) == 1
    output = capsys.readouterr()
    assert "died (worker:0: NotFoundError" in output.err
    assert "died" in output.out and "FAIL" in output.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--fault", "flood"], "killed-chief"),
        (["--fault", "lost-worker", "--workers", "1"], "besides the chief"),
        (["--", "absent.py"], "'absent.py' is not a file"),
        (["--workers", "0"], "invalid positive_number"),
        (["--patience", "nan"], "invalid positive_number"),
        (["--keep", "."], "is not empty"),
    ],
)
def test_bad_use_exits_2(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(["drill", *words])
    assert message in capsys.readouterr().err
