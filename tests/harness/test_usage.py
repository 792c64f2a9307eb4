import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from resilient_tf.testing import Cluster, Script, at_step

from . import jobs

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda cluster: cluster.kill("ps:7"), ValueError, "The tasks are ps:0, ps:1, worker:0, worker:1"),
        (
            lambda cluster: cluster.run(jobs.train, faults=[at_step(1).reset("ps")]),
            ValueError,
            "no task 'ps'",
        ),
        (lambda cluster: at_step(1).explode("ps:0"), AttributeError, "The faults are kill, terminate"),
        (lambda cluster: cluster.run(jobs.train, faults=[at_step(1)]), TypeError, "is not a fault"),
        (lambda cluster: at_step(0), ValueError, "from 1 up"),
        (lambda cluster: at_step(1).silence("ps:0", float("nan")), ValueError, "zero or more seconds"),
        (lambda cluster: cluster.throttle("ps:0", 0), ValueError, "above 0"),
        (lambda cluster: cluster.run(lambda task: None), TypeError, "top level of a module"),
        (lambda cluster: cluster.run("train.py"), TypeError, r"Script\(path\)"),
        (lambda cluster: Script("absent.py"), FileNotFoundError, "absent.py"),
        (lambda cluster: cluster.restart("ps:0"), ValueError, "nothing to run"),
        (lambda cluster: Cluster(workers=0), ValueError, "no worker"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(cluster, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(cluster)
    assert not cluster.result().tasks


@pytest.mark.parametrize("flags", [False, True])
def test_a_script_learns_its_place(make_cluster, tmp_path, flags):
    script = tmp_path / "my script.py"
    script.write_text(
        "import json, os, sys\n"
        "print(json.dumps([__name__, sys.argv[1:], os.environ.get('TF_CONFIG')]))\n"
        "sys.exit(3)\n"
    )
    cluster = make_cluster(other_jobs={"chief": 1})
    program = Script(script, ["--id={task_index}", "{other}"], protected=False, flags=flags)
    task = cluster.run(program, only=["chief:0"], check=False)["chief:0"]
    name, argv, config = json.loads(task.log)
    assert (task.status, name, argv[:2]) == (3, "__main__", ["--id=0", "{other}"])
    if flags:
        assert config is None
        assert {"--job_name=chief", f"--ps_hosts={cluster.address('ps:0')}"} < set(argv)
    else:
        assert json.loads(config)["task"] == {"type": "chief", "index": 0}
        assert json.loads(config)["cluster"]["ps"] == [cluster.address("ps:0")]


def test_importing_the_harness_leaves_tensorflow_alone():
    code = (
        "import sys, resilient_tf.testing.plugin; from resilient_tf.testing import Cluster, at_step;"
        "Cluster().close(); sys.exit('tensorflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.slow
def test_no_process_outlives_a_killed_test(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        textwrap.dedent("""
            import subprocess, sys
            from resilient_tf.testing import Cluster

            def linger(task):
                child = subprocess.Popen(["sleep", "600"])
                print("lingering")
                child.wait()

            if __name__ == "__main__":
                cluster = Cluster(directory=sys.argv[1])
                cluster.start(linger)
                cluster.wait_for_log("worker:0", "lingering")
                print("ready", flush=True)
                cluster.wait()
        """)
    )
    with psutil.Popen([sys.executable, str(program), str(tmp_path)], stdout=subprocess.PIPE) as test:
        assert test.stdout.readline() == b"ready\n"
        descendants = test.children(recursive=True)
        test.kill()
    assert len(descendants) == 4
    _, alive = psutil.wait_procs(descendants, timeout=5)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.slow
@pytest.mark.parametrize("disabled", ["0", "1"])
def test_the_manual_s_cluster_test_passes_only_with_protection(tmp_path, monkeypatch, disabled):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)
    for number, example in enumerate(examples):
        (tmp_path / f"test_example_{number}.py").write_text(example)
    monkeypatch.setenv("RESILIENT_TF_DISABLE", disabled)
    run = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    verdict = "failed" if disabled == "1" else "passed"
    assert re.match(rf"{len(examples)} {verdict}\b", run.stdout.splitlines()[-1]), run.stdout
