"""Workers that share their input through the queue, beside static shards."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Iterator

from resilient_tf.testing import Cluster

from ..case import Case, Measure, Setting, at_least, at_most
from ..job import OURS, STOCK, call

BATCH = 100
STATIC = "static"
"""Ours, with static shards."""


@dataclasses.dataclass(frozen=True)
class Epoch:
    workers: int
    files: int
    per_file: int
    step_secs: float = 0.0
    slowdown: float = 1.0
    """Of the last worker."""
    epochs: int = 1
    shuffle: int = 500
    side: str = OURS
    folder: str = ""

    @property
    def records(self) -> int:
        return self.files * self.per_file

    @property
    def is_elastic(self) -> bool:
        return self.side == OURS

    @property
    def is_protected(self) -> bool:
        return self.side != STOCK


@contextlib.contextmanager
def _training(epoch: Epoch, watch_steps: bool = False) -> Iterator[tuple[Cluster, Epoch]]:
    with Cluster(1, epoch.workers, proxies=False, watch_steps=watch_steps) as cluster:
        epoch = dataclasses.replace(epoch, folder=str(cluster.shared))
        cluster.start(call, ("one_epoch:train", epoch))
        yield cluster, epoch


def _step_ends(epoch: Epoch) -> list[list[float]]:
    with _training(epoch) as (cluster, _):
        result = cluster.wait(timeout=600)
    return [result[f"worker:{index}"].reports[0] for index in range(epoch.workers)]


def _slow_worker(setting: Setting) -> dict[str, float]:
    epoch = Epoch(4, int(setting.size(200, 24)), 500, 0.08, slowdown=4, side=setting.side)
    ends = _step_ends(epoch)
    seconds = max(each[-1] for each in ends) - min(each[0] for each in ends)
    ideal = sum(len(each) - 1 for each in ends) * epoch.step_secs / (epoch.workers - 1 + 1 / epoch.slowdown)
    return {"epoch": seconds, "over the ideal": seconds / ideal}


def _rate(name: str, step_secs: float, epochs: int) -> Case:
    def rate(setting: Setting, side: str) -> float:
        ends = _step_ends(Epoch(2, 10, 5000, step_secs, epochs=int(setting.size(epochs, 1)), side=side))
        seconds = max(each[-1] for each in ends) - min(each[0] for each in ends)
        return sum(len(each) - 1 for each in ends) / seconds

    def run(setting: Setting) -> dict[str, float]:
        own = rate(setting, setting.side)
        static = rate(setting, STATIC) if setting.side == OURS else own
        return {"rate": own, "over its own static shards": own / static}

    pace = f"with steps padded to {step_secs * 1000:g} ms" if step_secs else "on cores that they saturate"
    method = (
        f"Two workers train an embedding model on files of 5,000 records, {BATCH} to a step, {pace}. "
        "Ours runs once with the queue and once with static shards, and stock with static shards. The rate "
        "is taken from the first step to the last of any worker."
    )
    measures = [Measure("rate", "steps/s", at_least(0.97, STOCK)), Measure("over its own static shards", "x")]
    return Case(name, method, run, measures, (OURS, STOCK), budget_secs=120)


def _faults(name: str, method: str, workers: int, victims: list[str], is_restarted: bool) -> Case:
    def run(setting: Setting) -> dict[str, float]:
        epoch = Epoch(workers, int(setting.size(40, 16)) * workers, 500, 0.08, side=setting.side)
        with _training(epoch, watch_steps=True) as (cluster, epoch):
            cluster.wait_for_step(epoch.records // BATCH // 3 + setting.seed, timeout=300)
            (cluster.shared / "go").touch()
            for task in victims:
                cluster.restart(task) if is_restarted else cluster.kill(task)
            # Stock's chief may die of a lost server, and a scheduler would start it again.
            if cluster.wait_for_exit("worker:0", timeout=300).status and setting.side == STOCK:
                cluster.restart("worker:0")
            for task in (each for each in cluster.tasks if each.startswith("worker")):
                cluster.wait_for_exit(task, timeout=300)
            with Cluster(0, 1, proxies=False, watch_steps=False) as counter:
                repeated, missed = counter.run(call, ("one_epoch:tally", epoch)).values["worker:0"]
        return {"missed": missed, "repeated": repeated}

    measures = [Measure("missed", "records", at_most(0)), Measure("repeated", "records")]
    method = (
        f"One epoch over files of 500 records, {BATCH} to a step of 80 ms. A third of the way in, {method}"
    )
    return Case(name, method, run, measures, (OURS, STOCK), repeats=1)


def _many_items(setting: Setting) -> dict[str, float]:
    def measure(count: int) -> dict[str, float]:
        with Cluster(1, 1, proxies=False, watch_steps=False) as cluster:
            arguments = "one_epoch:lease", str(cluster.shared), count, int(setting.size(1500, 50))
            return dict(cluster.run(call, arguments, timeout=300).values["worker:0"])

    few, many = measure(int(setting.size(10_000, 100))), measure(int(setting.size(100_000, 1000)))
    return {
        "a lease and its step": many["seconds"] * 1000,
        "lease": many["seconds"] / few["seconds"],
        "memory": many["memory"] / few["memory"],
        "stored": many["stored"] / few["stored"],
    }


CASES = [
    _faults(
        "elastic-half-killed", "two of four workers are killed for good.", 4, ["worker:2", "worker:3"], False
    ),
    _faults("elastic-killed-ps", "the server is killed and restarted.", 2, ["ps:0"], True),
    _faults("elastic-killed-chief", "the chief is killed and restarted.", 2, ["worker:0"], True),
    Case(
        "elastic-slow-worker",
        "Four workers train one epoch of 200 files of 5 steps each. Steps take 80 ms, and 320 ms on one "
        "worker. In the ideal, all work until the last step.",
        _slow_worker,
        [Measure("epoch", "s"), Measure("over the ideal", "x", at_most(1.15))],
        (OURS, STOCK),
    ),
    _rate("elastic-rate", 0.0, 8),
    _rate("elastic-paced-rate", 0.03, 2),
    Case(
        "elastic-many-items",
        "100,000 items against 10,000, each of one record, so that every step takes a lease. The memory is "
        "what the list takes in a worker, and the stored state that beside a checkpoint after 1,500 steps.",
        _many_items,
        [
            Measure("a lease and its step", "ms"),
            Measure("lease", "x", at_most(1.1)),
            Measure("memory", "x", at_most(10.5)),
            Measure("stored", "x", at_most(10)),
        ],
        (OURS,),
    ),
]
