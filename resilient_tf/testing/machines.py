"""The cluster's machines: each has a disk, an address, a link and at most one running process."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Callable, Mapping

from .disks import make_disk
from .forkserver import import_path
from .hosts import PORT, Bridge
from .journal import Gate
from .launch import Launch
from .network import HOST, Network, reserve_port
from .process import Process
from .programs import Function, Place, Script
from .results import Step, TaskResult


class Machine:
    def __init__(
        self,
        job: str,
        index: int,
        directory: Path,
        private: bool,
        network: Network | None,
        bridge: Bridge | None,
    ) -> None:
        self.job, self.index, self.name = job, index, f"{job}:{index}"
        self.disk = make_disk(directory, f"{job}-{index}", private)
        self.host = bridge.add(f"{job}-{index}") if bridge else None
        self._directory, self._bridge = directory, bridge
        self._holder = reserve_port()
        self.port: int = self._holder.getsockname()[1]
        self._network = network
        self.proxy = network.add_proxy(self.port) if network else None
        self.program: Function | Script | None = None
        self.environment: Mapping[str, str | None] = {}
        self.setup: Callable[[], None] | None = None
        self.processes: list[Process] = []

    @property
    def running(self) -> bool:
        return bool(self.processes) and self.processes[-1].running

    def address(self, seen_by: Machine | None = None) -> str:
        """A server listens on the port that it finds under its own name, so only the others see the proxy."""
        if self.host:
            return f"{self.host.name}:{PORT}"
        return f"{HOST}:{self.proxy.port if self.proxy and seen_by is not self else self.port}"

    def move(self) -> None:
        """To a new host of the same name, with an empty disk. A process on the old one stays there."""
        assert self._bridge is not None and self.host is not None
        self.host = self._bridge.add(self.host.name)
        self.disk = make_disk(self._directory, f"{self.host.name}-at-{self.host.address}", True)
        for process in self.processes[-1:]:
            process.exit_expected = True

    def start(self, launch: Launch) -> None:
        self.processes.append(Process(self.name, launch))
        if self._network and self.proxy:
            self._network.apply(self.proxy.expect_target)

    def poll(self) -> list[Step]:
        was_running = self.running
        steps = [step for process in self.processes if process.running for step in process.poll()]
        if was_running and not self.running and self._network and self.proxy:
            self._network.apply(self.proxy.lose_target)
        return steps

    def result(self) -> TaskResult:
        last = self.processes[-1]
        return TaskResult(
            name=self.name,
            pid=last.pid,
            status=last.status,
            statuses=[process.status for process in self.processes],
            value=last.value,
            error=last.error,
            reports=[report for process in self.processes for report in process.reports],
            log="--- restarted ---\n".join(process.log for process in self.processes),
            started=last.started,
            ended=last.ended,
        )

    def close(self) -> None:
        self._holder.close()


class Machines:
    def __init__(
        self,
        sizes: Mapping[str, int],
        directory: Path,
        private_disks: bool,
        proxies: bool,
        watch_steps: bool,
        separate_hosts: bool,
    ) -> None:
        self._logs = directory / "logs"
        self._logs.mkdir(exist_ok=True)
        self._watch_steps = watch_steps
        self.gate = Gate(str(self._logs / "gate"))
        self.gate.hold_at(None)
        self.network = Network() if proxies and not separate_hosts else None
        self.bridge = Bridge(directory) if separate_hosts else None
        self.all = [
            Machine(job, index, directory, private_disks or separate_hosts, self.network, self.bridge)
            for job, size in sizes.items()
            for index in range(size)
        ]
        self.workers = [machine for machine in self.all if machine.job != "ps"]
        self.chief = min(
            self.workers, key=lambda each: (each.job not in ("chief", "master"), each.job != "worker")
        )

    def __getitem__(self, name: str) -> Machine:
        for machine in self.all:
            if machine.name == name:
                return machine
        raise ValueError(
            f"There is no task {name!r}. The tasks are {', '.join(each.name for each in self.all)}."
        )

    def launch(self, machine: Machine) -> None:
        if machine.program is None:
            raise ValueError(f"{machine.name} has nothing to run yet. Call start(program) first.")
        jobs: dict[str, list[str]] = {}
        for peer in self.all:
            if peer.job != "evaluator":
                jobs.setdefault(peer.job, []).append(peer.address(seen_by=machine))
        environment = {**os.environ, "TF_CONFIG": None, **machine.environment}
        prefix = f"{machine.job}-{machine.index}.{len(machine.processes)}."
        descriptor, log_path = tempfile.mkstemp(".log", prefix, self._logs)
        os.close(descriptor)
        place = Place(
            machine.job,
            machine.index,
            machine is self.chief,
            len(machine.processes),
            machine.disk.seen_as,
            jobs,
        )
        launch = Launch(
            program=machine.program,
            place=place,
            disk=machine.disk,
            environment={name: str(value) for name, value in environment.items() if value is not None},
            import_path=import_path(),
            log_path=log_path,
            journal_path=str(Path(log_path).with_suffix(".jsonl")),
            gate_path=self.gate.path if self._watch_steps else None,
            setup=machine.setup,
            host=machine.host,
        )
        machine.start(launch)

    def close(self) -> None:
        if self.network:
            self.network.close()
        if self.bridge:
            self.bridge.close()
        for machine in self.all:
            machine.close()
        self.gate.close()
