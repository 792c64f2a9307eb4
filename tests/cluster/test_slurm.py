"""The manual's batch script, on a real Slurm."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from resilient_tf.runtime.compat import tf
from tests.waiting import wait_until

from . import slurm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(420),
    pytest.mark.skipif(slurm.why_unavailable() is not None, reason=slurm.why_unavailable() or ""),
]

MANUAL = Path(__file__).parents[2] / "docs/deploying.md"
SCRIPT = """
import json, os, sys, time
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
config = json.loads(os.environ["TF_CONFIG"])
job, index = config["task"]["type"], config["task"]["index"]
cluster = tf.train.ClusterSpec(config["cluster"])
server = tf.train.Server(cluster, job, index)
print(os.getpid(), file=open(f"{job}{index}.pids", "a"), flush=True)
if job == "ps":
    server.join()
    sys.exit()
with tf.device(tf.train.replica_device_setter(cluster=cluster, worker_device=f"/job:{job}/task:{index}")):
    step = tf.assign_add(tf.train.get_or_create_global_step(), 1, use_locking=True)
directory = sys.argv[1].partition("=")[2]
with tf.train.MonitoredTrainingSession(server.target, job == "chief", directory) as sess:
    while not os.path.exists("stop"):
        print(os.getpid(), sess.run(step), file=open(f"{job}{index}.steps", "a"), flush=True)
        time.sleep(0.05)
"""


@pytest.fixture
def scheduler(tmp_path_factory):
    made = slurm.Slurm(tmp_path_factory.mktemp("s"))  # Short, since it holds sockets.
    try:
        made.start()
        yield made
    finally:
        made.close()


def test_a_job_outlives_a_killed_server_a_killed_chief_and_a_requeue(scheduler, tmp_path):
    def lines(name):
        path = tmp_path / name
        return [[*map(int, line.split())] for line in path.read_text().splitlines()] if path.exists() else []

    def steps_of_chief(attempt):
        pids = lines("chief0.pids")[attempt : attempt + 1]
        return [each[1] for each in lines("chief0.steps") if each[:1] in pids and each[1:]]

    def wait_for_steps(chief, servers):
        wait_until(lambda: steps_of_chief(chief) and len(lines("ps0.pids")) == servers, 120)
        marks = {name: len(lines(f"{name}.steps")) for name in ("chief0", "worker0", "worker1")}
        wait_until(lambda: all(len(lines(f"{name}.steps")) > mark + 40 for name, mark in marks.items()), 120)

    def state():
        return scheduler.run("squeue", "--noheader", "--states=all", "--format=%T").strip()

    (batch,) = re.findall(r"```bash\n(#!.*?)```", MANUAL.read_text(), re.DOTALL)
    (tmp_path / "job.sh").write_text(batch.replace("/shared/runs", str(tmp_path / "runs")))
    (tmp_path / "train.py").write_text(SCRIPT)
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TF_CPP_MIN_LOG_LEVEL": "2"}
    job = scheduler.run("sbatch", "--parsable", "--output=job.log", "job.sh", cwd=tmp_path, env=env).strip()
    wait_for_steps(chief=0, servers=1)

    os.kill(lines("ps0.pids")[0][0], signal.SIGKILL)
    wait_for_steps(chief=0, servers=2)
    assert "went back to" in (tmp_path / "job.log").read_text()

    os.kill(lines("chief0.pids")[0][0], signal.SIGKILL)
    wait_for_steps(chief=1, servers=2)
    assert steps_of_chief(1)[0] > steps_of_chief(0)[-1]

    scheduler.run("scancel", "--signal=TERM", job)  # What --signal sends before the time limit.
    wait_until(lambda: state() == "PENDING", 120)
    # Or it waits for two minutes. The nodes refuse a job in the second in which they have killed it.
    scheduler.run("scontrol", "update", f"JobId={job}", "StartTime=now+5")
    wait_for_steps(chief=2, servers=3)
    assert steps_of_chief(2)[0] > steps_of_chief(1)[0]

    (tmp_path / "stop").touch()
    wait_until(lambda: state() == "COMPLETED", 120)
    assert tf.train.load_variable(str(tmp_path / "runs/train"), "global_step") >= steps_of_chief(2)[-1]
