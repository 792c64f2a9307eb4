"""`resilient-tf run --restarts` starts a script again after a death, and never after a bug or an end."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.waiting import wait_until

ENV = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
SCRIPT = """
import os, resource, sys, time
import resilient_tf as rtf
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with open("starts", "a") as file:
    print(os.getpid(), file=file)
exec(sys.argv[len(open("starts").readlines())])
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(limit, *lives):
        (tmp_path / "job.py").write_text(SCRIPT)
        (tmp_path / "starts").touch()
        command = [sys.executable, "-m", "resilient_tf", "run", f"--restarts={limit}", "job.py", *lives]
        pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=ENV, text=True, **pipes))
        return started[-1]

    yield start
    for each in started:
        each.kill()
        each.wait()
        each.stderr.close()


def starts(tmp_path):
    return [int(each) for each in (tmp_path / "starts").read_text().split()]


@pytest.mark.parametrize(
    ("life", "said"),
    [
        ("os.kill(os.getpid(), 9)", "was ended by SIGKILL"),
        ("os.abort()", "was ended by SIGABRT"),
        ("raise rtf.errors.RecoveryFailedError('no server')", "gave up on a fault"),
    ],
)
def test_a_death_is_followed_by_a_restart(start, tmp_path, life, said):
    task = start(3, life, "pass")
    assert f"The script {said}. Restart 1 of 3 in 1 s." in task.communicate()[1]
    assert (task.returncode, len(starts(tmp_path))) == (0, 2)


@pytest.mark.parametrize(("life", "status"), [("pass", 0), ("1 / 0", 1), ("sys.exit(3)", 3)])
def test_an_end_or_a_bug_is_not(start, tmp_path, life, status):
    assert (start(3, life).wait(), len(starts(tmp_path))) == (status, 1)


def test_the_waits_grow_and_the_limit_ends_it(start, tmp_path):
    task = start(2, *["os.kill(os.getpid(), 11)"] * 4)
    log = task.communicate()[1]
    assert "Restart 2 of 2 in 2 s" in log and "has had all 2 of its restarts" in log
    assert (task.returncode, len(starts(tmp_path))) == (139, 3)


@pytest.mark.parametrize("life", ["time.sleep(600)", "os.kill(os.getpid(), 9)"])
def test_sigterm_is_passed_on_and_ends_it(start, tmp_path, life):
    task = start(3, life, "time.sleep(600)")
    wait_until(lambda: starts(tmp_path))
    task.terminate()
    assert task.wait() in (143, 137) and not any(map(psutil.pid_exists, starts(tmp_path)))
    assert task.returncode == 143 or "sleep" not in life


def test_the_script_does_not_outlive_it(start, tmp_path):
    task = start(3, "time.sleep(600)")
    wait_until(lambda: starts(tmp_path))
    script = psutil.Process(starts(tmp_path)[0])
    task.send_signal(signal.SIGKILL)
    task.communicate()  # The script holds the pipe too.
    wait_until(lambda: not script.is_running() or script.status() == psutil.STATUS_ZOMBIE)


def test_the_forks_of_a_killed_script_do_not_keep_its_port(start, tmp_path):
    listen = "import socket; held = socket.socket(socket.AF_UNIX); held.bind(b'\\0%d' % os.getppid())\n"
    # The fork has a fork of its own, and each ends by itself in case this fails.
    fork = "if not os.fork(): os.fork(); os.close(2); time.sleep(20); os._exit(0)\n"
    assert start(1, f"{listen}{fork}os.kill(os.getpid(), 9)", listen).wait() == 0
    assert len(starts(tmp_path)) == 2
