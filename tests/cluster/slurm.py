"""A real Slurm, whose controller and nodes each have a network namespace on a bridge that leads nowhere."""

import contextlib
import os
import shutil
import subprocess

import psutil

from resilient_tf.testing import hosts
from tests.waiting import wait_until

NODES = [f"node{number}" for number in range(4)]
_SETTINGS = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=node[0-3] CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


def why_unavailable():
    missing = [each for each in ("munged", "slurmctld", "slurmd", "sbatch") if shutil.which(each) is None]
    if missing:
        return f"There is no {missing[0]}. Install slurmctld, slurmd, slurm-client and munge."
    return hosts.why_unavailable()


class Slurm:
    def __init__(self, folder):
        self._folder, self._daemons = folder, []
        (folder / "state").mkdir(parents=True)
        (folder / "slurm.conf").write_text(_SETTINGS.format(folder=folder))
        self._env = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf")}
        self._bridge = hosts.Bridge(folder)
        self._hosts = {name: self._bridge.add(name) for name in ("login", *NODES)}

    def start(self):
        folder = self._folder
        (folder / "munge.key").write_bytes(os.urandom(128))
        paths = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        self._spawn("login", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *paths)
        wait_until((folder / "munge.socket").exists)
        self._spawn("login", "slurmctld", "-D")
        for node in NODES:
            self._spawn(node, "slurmd", "-D")
        wait_until(lambda: self.run("sinfo", "--noheader", "--format=%D %t").split() == ["4", "idle"])

    def run(self, *command, cwd=None, env=()):
        """Runs one of Slurm's commands on the login host, and returns what it printed."""
        return subprocess.run(
            command,
            cwd=cwd,
            env={**self._env, **dict(env)},
            preexec_fn=self._hosts["login"].enter,
            stdout=subprocess.PIPE,
            text=True,
            timeout=60,
        ).stdout

    def close(self):
        # Job steps leave their daemon's family, but not the namespaces that were made for them.
        networks = {os.readlink(f"/proc/{host.holder}/ns/net") for host in self._hosts.values()}
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") in networks:
                    process.kill()
        for daemon in self._daemons:
            daemon.wait()
        self._bridge.close()

    def _spawn(self, host, *command):
        with open(self._folder / f"{command[0]}-{host}.out", "w") as log:
            enter = self._hosts[host].enter
            self._daemons.append(
                subprocess.Popen(command, env=self._env, preexec_fn=enter, stdout=log, stderr=log)
            )
