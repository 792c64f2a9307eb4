"""Silence made by the kernel, in a private network namespace. A proxy would hide TCP's back-off."""

from __future__ import annotations

import json
import math
import socket
import subprocess
import sys
import time

from resilient_tf.testing import Result
from resilient_tf.testing.results import Outage

from .case import Setting
from .job import Job
from .trial import Trial, cost_of_last_fault

METHOD = (
    "nft drops every packet between the tasks for 30 s, in a private network namespace. Without root or nft, "
    "a proxy silences one PS instead, and 'dropped by the kernel' is 0."
)
_DROP = "table inet drop_all { chain input { type filter hook input priority 0; policy drop; }; }\n"


def run(setting: Setting) -> dict[str, float]:
    check = "unshare --net sh -c 'ip link set lo up && nft list tables'"
    if subprocess.run(check, shell=True, capture_output=True).returncode:
        with Trial(setting.side, Job()) as trial:
            trial.warm_up(1.5)
            trial.silence("ps:0", setting.size(30, 3))
            return {**trial.recovery(), "dropped by the kernel": 0}
    command = ["unshare", "--net", sys.executable, "-m", __name__, json.dumps(setting)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _run_in_namespace(setting: Setting) -> dict[str, float]:
    link = json.loads(
        subprocess.run(["ip", "-j", "link", "show", "lo"], capture_output=True, check=True).stdout
    )
    if "UP" in link[0]["flags"]:
        sys.exit(
            f"This is {socket.gethostname()}'s own network, not a new namespace. Run python -m benchmarks."
        )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with Trial(setting.side, Job(), proxies=False) as trial:
        trial.warm_up(1.5)
        subprocess.run(["nft", "-f", "-"], input=_DROP.encode(), check=True)
        started = time.time()
        trial.watch(setting.size(30, 3))
        outage = Outage("silence", "ps:0", trial.step, started, time.time())
        subprocess.run(["nft", "delete", "table", "inet", "drop_all"], check=True)

        def cost(result: Result) -> dict[str, float]:
            return cost_of_last_fault(Result(result.tasks, result.steps, [outage]))

        result = trial.watch(setting.size(35, 8), lambda result: cost(result)["time to recover"] < math.inf)
        return {**cost(result), "dropped by the kernel": 1}


if __name__ == "__main__":
    print(json.dumps(_run_in_namespace(Setting(*json.loads(sys.argv[1])))))
