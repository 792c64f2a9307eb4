"""A local cluster of real processes, and the faults that can strike it."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence

from .director import Director
from .faults import HOST_FAULTS, LINK_FAULTS, Fault, check_settings
from .hosts import Bridge, Host, why_unavailable
from .machines import Machine, Machines
from .network import Network, Proxy
from .process import Process
from .programs import Function, Script, serve
from .results import Result, TaskResult

_TIMEOUT_SECS = 60.0


class Cluster:
    """Runs a function or a script as a parameter-server job on this machine. Use it in a `with` block.

    Tasks have names like `"ps:0"` and `"worker:1"`. A wait that fails raises `ClusterError`.

    Args:
        ps: The number of parameter servers.
        workers: The number of workers.
        other_jobs: More jobs and their sizes, such as `{"chief": 1, "evaluator": 1}`.
        private_disks: Give each task a working and a temporary directory that no other task sees.
        env: Environment variables for the tasks, on top of this process's. None removes one.
        proxies: Route connections through proxies, which reset, silence and throttle need.
        watch_steps: Record steps, which schedules, `wait_for_step` and the costs of faults need.
        setup: A top-level function that each process calls before its program.
        directory: Where disks and logs go, to be kept. The default is temporary.
        separate_hosts: Give each task a network namespace, a name, an address and a private disk, which
            unplug, partition and replace need. It takes root, and there are no proxies.
    """

    def __init__(
        self,
        ps: int = 1,
        workers: int = 1,
        *,
        other_jobs: Mapping[str, int] | None = None,
        private_disks: bool = False,
        env: Mapping[str, Any] | None = None,
        proxies: bool = True,
        watch_steps: bool = True,
        setup: Callable[[], None] | None = None,
        directory: str | os.PathLike[str] | None = None,
        separate_hosts: bool = False,
    ) -> None:
        sizes = {"ps": ps, "worker": workers, **(other_jobs or {})}
        for job, size in sizes.items():
            if not isinstance(size, int) or size < 0:
                raise ValueError(f"The job {job!r} has the size {size!r}. Give zero or more tasks.")
        if sum(sizes.values()) == sizes["ps"]:
            raise ValueError("The cluster has no worker. Give it at least one.")
        if separate_hosts and why_unavailable():
            raise OSError(why_unavailable())
        self._cures: list[tuple[str, str, Callable[[], None]]] = []
        """The kind, the task and the undoing of each freeze, unplugging and partition that lasts."""
        self._env, self._setup, self._watch_steps = dict(env or {}), setup, watch_steps
        self._temporary, self._closed = directory is None, False
        self.directory = Path(directory or tempfile.mkdtemp(prefix="resilient-tf-cluster-")).resolve()
        self.shared = self.directory / "shared"
        self.shared.mkdir(parents=True, exist_ok=True)
        self._machines = Machines(sizes, self.directory, private_disks, proxies, watch_steps, separate_hosts)
        self._director = Director(self._machines, lambda fault: fault.fire(self))
        self.tasks = [machine.name for machine in self._machines.all]
        self.local = self._machines.chief.disk.seen_as

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Running

    def run(
        self, program: Any, *args: Any, timeout: float = 120.0, check: bool = True, **more: Any
    ) -> Result:
        """`start`, which takes the other arguments, and then `wait`."""
        self.start(program, *args, **more)
        return self.wait(timeout=timeout, check=check)

    def start(
        self,
        program: Callable[..., Any] | Script,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        ps: Callable[..., Any] = serve,
        faults: Iterable[Fault] = (),
        only: Iterable[str] | None = None,
        env: Mapping[str, Any] | None = None,
        setup: Callable[[], None] | None = None,
    ) -> None:
        """Starts the tasks that are not running. If no worker was, a new run begins, with a new `Result`.

        Args:
            program: A `Script`, or a top-level function that each worker calls with its `Task` and then
                `args` and `kwargs`.
            ps: What the parameter servers call with their `Task`, if `program` is a function.
            faults: A schedule made with `at_step`.
            only: The tasks to start now. `restart` starts another later.
            env: More environment variables for these tasks.
            setup: Takes the place of the cluster's `setup` for these tasks.
        """
        if self._closed:
            raise ValueError("The cluster is closed. Make a new one.")
        if isinstance(program, Script) and (args or kwargs):
            raise TypeError("A script's arguments go in Script(path, args).")
        training = program if isinstance(program, Script) else Function(program, args, kwargs or {})
        serving = program if isinstance(program, Script) else Function(ps, (), {})
        names = self.tasks if only is None else [only] if isinstance(only, str) else only
        chosen, faults = [self._machines[name] for name in names], self._checked(faults)
        with self._director.lock:
            self._director.poll()
            if not self._working():
                self._director.begin_run()
            self._director.schedule(faults)
            for machine in self._machines.all:
                if machine in chosen or not machine.processes:
                    machine.program = serving if machine.job == "ps" else training
                    machine.environment = {**self._env, **(env or {})}
                    machine.setup = setup or self._setup
            for machine in chosen:
                if not machine.running:
                    self.restart(machine.name)

    def stop(self) -> None:
        """Ends every task and heals every link. The disks stay, and the next run gets fresh servers."""
        with self._director.lock:
            self._director.follow_ups.clear()
            for machine in self._machines.all:
                self._end(machine.processes)
                self.heal(machine.name)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._director.close()
            self.stop()
            self._machines.close()
            if self._temporary:
                shutil.rmtree(self.directory, ignore_errors=True)

    # Looking and waiting

    @property
    def step(self) -> int:
        """The global step after the latest training step."""
        self._director.poll()
        return self._director.step

    def result(self) -> Result:
        """The run so far."""
        return self._director.result()

    def disk(self, task: str) -> Path:
        """Where the test finds the files that the task sees in `cluster.local`, its working directory."""
        return self._machines[task].disk.real

    def address(self, task: str) -> str:
        """The `host:port` at which the others reach the task."""
        return self._machines[task].address()

    def wait(self, *, timeout: float = 120.0, check: bool = True) -> Result:
        """Waits until the workers have exited. A fault that never fired is an error.

        With `check`, so is a task that fails, unless a fault ended it. The parameter servers stay up.
        """
        self._wait(lambda: not self._working(), "the workers to end", timeout, check)
        if self._director.unfired:
            raise self._director.error(
                f"{self._director.unfired} never fired. The last step was {self.step}."
            )
        return self.result()

    def wait_for_step(self, step: int = 1, task: str | None = None, *, timeout: float = _TIMEOUT_SECS) -> int:
        """Waits until `task`, or else any worker, begins a step that takes the global step to `step` or more.

        Returns the global step. Steps that began before the call count only if the workers have ended.
        """
        machines = [self._machines[task]] if task else self._machines.workers
        since, what = time.time(), f"{task or 'a worker'} to reach step {step}"

        def reached() -> bool:
            working = self._working(machines)
            latest = [
                each for machine in machines for last in machine.processes[-1:] for each in last.steps[-1:]
            ]
            if any(each.after >= step and (each.started >= since or not working) for each in latest):
                return True
            if not working:
                raise self._director.error(
                    f"Waited for {what}, and none runs. The last step was {self.step}."
                )
            return False

        self._wait(reached, what, timeout, check=False)
        return self.step

    def wait_for_log(self, task: str, text: str, *, timeout: float = _TIMEOUT_SECS) -> str:
        """Waits until the task's latest process has logged `text`, and returns that process's log."""
        machine = self._machines[task]

        def logged() -> str:
            log = machine.processes[-1].log if machine.processes else ""
            if text not in log and not self._working([machine]):
                raise self._director.error(f"{task} is not running, and has not logged {text!r}.")
            return log if text in log else ""

        return str(self._wait(logged, f"{task} to log {text!r}", timeout, check=False))

    def wait_for_exit(self, task: str, *, timeout: float = _TIMEOUT_SECS) -> TaskResult:
        """Waits until the task has ended, with any status. `wait` will not count that status as a failure."""
        machine = self._machines[task]
        self._wait(lambda: not self._working([machine]), f"{task} to exit", timeout, check=False)
        outcome = self.result()[task]
        machine.processes[-1].exit_expected = True
        return outcome

    def wait_until(self, condition: Callable[[], Any], *, timeout: float = _TIMEOUT_SECS) -> Any:
        """Waits until `condition()` is true, and returns its value. A task that fails ends the wait."""
        return self._wait(condition, getattr(condition, "__name__", "a condition"), timeout, check=True)

    # Faults

    def kill(self, task: str, restart_after: float | None = None) -> None:
        """Sends SIGKILL and waits for the end. The task starts again `restart_after` seconds later."""
        with self._director.lock:
            self._strike("kill", task, signal.SIGKILL, restart_after)
            self._end(self._machines[task].processes[-1:])

    def terminate(self, task: str, restart_after: float | None = None) -> None:
        """Sends SIGTERM. The task starts again `restart_after` seconds after it has exited."""
        self._strike("terminate", task, signal.SIGTERM, restart_after)

    def signal(self, task: str, number: int) -> None:
        """Sends any signal, such as SIGINT or SIGSTOP."""
        self._director.poll()
        self._running(task).processes[-1].send(number)

    def restart(self, task: str) -> None:
        """Starts the task, after killing it if it runs."""
        machine = self._machines[task]
        with self._director.lock:
            self._director.poll()
            if machine.running:
                self.kill(task)
            self._machines.launch(machine)
            self._director.end_outages(task, "kill", "terminate")

    def reset(self, task: str, seconds: float | None = 0.0) -> None:
        """Resets the connections to the task's address, and new ones for `seconds` (None: until `heal`)."""
        self._damage("reset", task, seconds)

    def silence(self, task: str, seconds: float | None = None, *, stay_dead: bool = False) -> None:
        """Lets nothing through to the task's address or back.

        With `stay_dead`, connections that existed in the silence pass no data after it either, as in
        TCP's back-off. Only closing one end then reaches the other.
        """
        self._damage("silence", task, seconds, stay_dead)

    def throttle(self, task: str, bytes_per_sec: float, seconds: float | None = None) -> None:
        """Makes the connections to the task's address share this rate, in each direction."""
        check_settings(bytes_per_sec=bytes_per_sec)
        self._damage("throttle", task, seconds, bytes_per_sec)

    def freeze(self, task: str, seconds: float | None = None) -> None:
        """Stops the task's process for `seconds` (None: until `heal`). Its host still takes connections."""
        self._director.poll()
        process = self._running(task).processes[-1]
        self._impair(
            "freeze",
            task,
            seconds,
            lambda is_well: process.send(signal.SIGCONT if is_well else signal.SIGSTOP),
        )

    def unplug(self, task: str, seconds: float | None = None) -> None:
        """Takes the task's host off the network, with no word to anyone. Its process runs on."""
        bridge, host = self._host(task)
        self._impair("unplug", task, seconds, lambda is_well: bridge.plug(host, is_well))

    def partition(self, task: str, other: str, seconds: float | None = None) -> None:
        """Drops all packets between two tasks. Both still reach the others."""
        (bridge, first), (_, second) = self._host(task), self._host(other)
        self._impair("partition", task, seconds, lambda is_well: bridge.connect(first, second, is_well))

    def replace(self, task: str) -> None:
        """Starts the task on a new host with the same name, another address and an empty disk.

        The old host stays as it is, so kill, freeze or unplug it first. `heal` brings it back.
        """
        self._host(task)
        with self._director.lock:
            self._director.poll()
            self._machines[task].move()
            self._machines.launch(self._machines[task])
            self._director.end_outages(task, "kill", "terminate", "freeze", "unplug")

    def heal(self, task: str) -> None:
        """Ends the task's resets, silence, throttle, freeze, unplugging and partitions."""
        for kind in LINK_FAULTS if self._machines[task].proxy else ():
            self._heal(kind, task)
        for kind in {kind for kind, struck, _ in self._cures if struck == task}:
            self._cure(kind, task)

    def wipe(self, task: str) -> None:
        """Empties the task's disk."""
        self._machines[task].disk.wipe()

    def _checked(self, faults: Iterable[Fault]) -> list[Fault]:
        faults = list(faults)
        for fault in faults:
            if not isinstance(fault, Fault):
                raise TypeError(f"{fault!r} is not a fault. Write one like at_step(50).kill('ps:0').")
            if not self._watch_steps:
                raise ValueError(f"{fault} needs a Cluster with watch_steps=True.")
            if fault.task is not None:
                self._machines[fault.task]
                if fault.kind in (*LINK_FAULTS, *HOST_FAULTS):
                    (self._link if fault.kind in LINK_FAULTS else self._host)(fault.task)
        return faults

    def _working(self, machines: Sequence[Machine] | None = None) -> bool:
        returning = {each.task for each in self._director.follow_ups if each.kind in ("kill", "terminate")}
        return any(each.running or each.name in returning for each in machines or self._machines.workers)

    def _wait(self, condition: Callable[[], Any], what: str, timeout: float, check: bool) -> Any:
        def checked() -> Any:
            for machine in self._machines.all:
                for last in machine.processes[-1:]:
                    if check and last.crashed:
                        cause = f": {last.error}" if last.error else "."
                        raise self._director.error(f"{last.name} exited with status {last.status}{cause}")
            return condition()

        return self._director.wait_until(checked, what, timeout)

    def _running(self, task: str) -> Machine:
        if not self._machines[task].running:
            raise self._director.error(f"{task} is not running, so the fault cannot strike it.")
        return self._machines[task]

    def _end(self, processes: Sequence[Process]) -> None:
        for process in processes:
            while process.running:
                process.exit_expected = True
                process.send(signal.SIGKILL)
                time.sleep(0.002)
                self._director.poll()

    def _strike(self, kind: str, task: str, number: int, restart_after: float | None) -> None:
        check_settings(restart_after=restart_after)
        with self._director.lock:
            self.signal(task, number)
            process = self._machines[task].processes[-1]
            process.exit_expected = True
            self._director.begin_outage(kind, task)
            if restart_after is not None:
                self._director.follow_up(
                    kind,
                    task,
                    lambda: process.ended is not None and time.time() >= process.ended + restart_after,
                    lambda: self.restart(task),
                )

    def _link(self, task: str) -> tuple[Network, Proxy]:
        network, proxy = self._machines.network, self._machines[task].proxy
        if network is None or proxy is None:
            raise ValueError("A fault on a link needs a Cluster with proxies=True, and no separate hosts.")
        return network, proxy

    def _damage(self, kind: str, task: str, seconds: float | None, *settings: Any) -> None:
        check_settings(seconds=seconds)
        network, proxy = self._link(task)
        with self._director.lock:
            network.apply(getattr(proxy, kind), *settings)
            self._director.cancel_follow_ups(task, kind)
            self._director.begin_outage(kind, task)
            if seconds == 0:
                self._heal(kind, task)
            elif seconds is not None:
                end = time.monotonic() + seconds
                self._director.follow_up(
                    kind, task, lambda: time.monotonic() >= end, lambda: self._heal(kind, task)
                )

    def _heal(self, kind: str, task: str) -> None:
        network, proxy = self._link(task)
        with self._director.lock:
            self._director.end_outages(task, kind)
            network.apply(proxy.heal, kind)

    def _host(self, task: str) -> tuple[Bridge, Host]:
        bridge, host = self._machines.bridge, self._machines[task].host
        if bridge is None or host is None:
            raise ValueError("A fault of a host needs a Cluster with separate_hosts=True.")
        return bridge, host

    def _impair(self, kind: str, task: str, seconds: float | None, set_well: Callable[[bool], None]) -> None:
        check_settings(seconds=seconds)
        with self._director.lock:
            set_well(False)
            self._cures.append((kind, task, lambda: set_well(True)))
            self._director.begin_outage(kind, task)
            if seconds is not None:
                end = time.monotonic() + seconds
                self._director.follow_up(
                    kind, task, lambda: time.monotonic() >= end, lambda: self._cure(kind, task)
                )

    def _cure(self, kind: str, task: str) -> None:
        with self._director.lock:
            self._director.end_outages(task, kind)
            for cure in [each for each in self._cures if each[:2] == (kind, task)]:
                self._cures.remove(cure)
                cure[2]()
