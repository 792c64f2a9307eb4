"""What one fault costs."""

from __future__ import annotations

import math
import time
from typing import Callable

import resilient_tf as rtf
from resilient_tf.testing import ClusterError, Task

from .. import dropped_packets
from ..case import Case, Measure, Setting, at_least, at_most
from ..job import OURS, STOCK, TUNED, Job
from ..trial import PATIENCE_SECS, Trial

_NO_STEP_LOST = Measure("steps lost", target=at_most(0))
_LITTLE_WORK_LOST = Measure("work lost", "s", at_most(5))


def _back_within(seconds: float) -> Measure:
    return Measure("time to recover", "s", at_most(seconds))


def _fault(
    name: str,
    method: str,
    strike: Callable[[Trial], None],
    *measures: Measure,
    job: Job | None = None,
    sides: tuple[str, ...] = (OURS, STOCK, TUNED),
    after_secs: float = 1.5,
) -> Case:
    def run(setting: Setting) -> dict[str, float]:
        with Trial(setting.side, job or Job()) as trial:
            trial.warm_up(setting.size(after_secs, 0.5))
            strike(trial)
            return trial.recovery(setting.size(PATIENCE_SECS, 6))

    return Case(name, f"After {after_secs:g} s of training, {method}.", run, measures, sides)


def _reset_ps(trial: Trial) -> None:
    trial.reset("ps:0", 1.0)


def _reset_under_run(variables: int) -> Case:
    def run(setting: Setting) -> dict[str, float]:
        job = Job("tables", 0, int(setting.size(variables, 10)), installed=True)
        with Trial(setting.side, job, workers=1) as trial:
            trial.warm_up(setting.size(1.5, 0.5))
            _reset_ps(trial)
            return trial.recovery(setting.size(180, 6))

    method = f"One worker trains {variables:,} variables as under `run`, and a PS is reset for 1 s."
    return Case(
        f"reset-{variables}-variables", method, run, [_NO_STEP_LOST, _back_within(0.3)], (OURS, STOCK)
    )


def _kill(task: str) -> Callable[[Trial], None]:
    return lambda trial: trial.kill(task, restart_after=0.5)


def _preempt(trial: Trial) -> None:
    for task in reversed(trial.workers):
        trial.terminate(task)
        trial.wait_for_exit(task)
    for task in trial.tasks:
        trial.restart(task)


def _late_chief(setting: Setting) -> dict[str, float]:
    with Trial(setting.side, Job(waits_for_chief=False)) as trial:
        trial.launch(only=["ps:0", "ps:1", "worker:1"])
        trial.watch(2.0)
        trial.restart("worker:0")
        result = trial.watch(
            setting.size(35, 6), lambda result: len({step.task for step in result.steps}) == 2
        )
        first = {step.task: step.ended for step in reversed(result.steps)}
        return {"worker's delay": max(0.0, first.get("worker:1", math.inf) - first["worker:0"])}


def _saturated_barrier(setting: Setting) -> dict[str, float]:
    resets, survived = int(setting.size(3, 1)), 0
    with Trial(setting.side, Job("download", mib=0.25, coupling="barrier"), ps=1) as trial:
        trial.warm_up(0.5)
        trial.throttle("ps:0", 2**21)
        while survived < resets:
            trial.watch(1.0)
            trial.reset("ps:0", 0.5)
            trial.watch(0.6)
            result = trial.watch(
                PATIENCE_SECS, lambda result: result.faults[-1].seconds_to_recover is not None
            )
            if result.faults[-1].seconds_to_recover is None:
                break
            survived += 1
        return {"resets survived": survived / resets, "steps lost": result.steps_lost}


def _serve_until_finished(task: Task) -> None:
    rtf.join_until_finished(task.server)


def _ending(coupling: str) -> Case:
    def run(setting: Setting) -> dict[str, float]:
        with Trial(setting.side, Job(coupling=coupling, last_step=50)) as trial:
            ours = setting.side == OURS
            trial.launch(**({"ps": _serve_until_finished} if ours else {}))
            trial.wait_for_step(48)
            deadline = time.monotonic() + setting.size(22, 6)
            try:
                ends = [
                    trial.wait_for_exit(task, timeout=deadline - time.monotonic())
                    for task in (trial.tasks if ours else trial.workers)
                ]
            except ClusterError:
                return {"time to exit": math.inf}
            last_step = trial.result().steps[-1].ended
            return {
                "time to exit": max(end.ended - last_step if end.status == 0 else math.inf for end in ends)
            }

    method = (
        "From the last step until every task has exited 0. Stock's PS tasks never exit, and are not counted."
    )
    return Case(f"{coupling}-ending", method, run, [Measure("time to exit", "s", at_most(20))], (OURS, STOCK))


def _coupled(coupling: str) -> list[Case]:
    job = Job(coupling=coupling)
    return [
        _fault(
            f"{coupling}-reset",
            "a PS's connections are reset for 1 s",
            _reset_ps,
            _NO_STEP_LOST,
            _back_within(2),
            job=job,
        ),
        _fault(
            f"{coupling}-killed-worker",
            "worker 1 is killed for 0.5 s",
            _kill("worker:1"),
            _NO_STEP_LOST,
            _back_within(10),
            job=job,
        ),
        _ending(coupling),
    ]


def _under(wrapper: str) -> list[Case]:
    more = {"job": Job(wrapper=wrapper, installed=True), "sides": (OURS, STOCK)}
    return [
        _fault(f"{wrapper}-reset", "a PS's connections are reset for 1 s", _reset_ps, _NO_STEP_LOST, **more),
        _fault(
            f"{wrapper}-killed-chief",
            "the chief is killed for 0.5 s",
            _kill("worker:0"),
            _NO_STEP_LOST,
            **more,
        ),
        _fault(
            f"{wrapper}-killed-ps",
            "a PS is killed for 0.5 s",
            _kill("ps:1"),
            _LITTLE_WORK_LOST,
            _back_within(3),
            after_secs=7,
            **more,
        ),
    ]


CASES = [
    _fault("reset-ps", "a PS's connections are reset for 1 s", _reset_ps, _NO_STEP_LOST, _back_within(2)),
    _fault(
        "reset-chief",
        "the connections that the PS tasks opened to the chief are reset for 1 s",
        lambda trial: trial.reset("worker:0", 1.0),
        _NO_STEP_LOST,
        _back_within(2),
    ),
    _reset_under_run(10),
    _reset_under_run(10_000),
    _fault(
        "killed-chief", "the chief is killed for 0.5 s", _kill("worker:0"), _NO_STEP_LOST, _back_within(3)
    ),
    Case(
        "late-chief",
        "The chief starts 2 s after the others. The delay runs from its first step to the worker's.",
        _late_chief,
        [Measure("worker's delay", "s", at_most(1))],
    ),
    _fault(
        "killed-ps",
        "a PS is killed for 0.5 s",
        _kill("ps:1"),
        _LITTLE_WORK_LOST,
        _back_within(3),
        after_secs=7,
    ),
    _fault(
        "supervisor-reset",
        "a PS's connections are reset for 1 s",
        _reset_ps,
        _NO_STEP_LOST,
        _back_within(2),
        job=Job(wrapper="supervisor"),
    ),
    _fault(
        "supervisor-killed-ps",
        "a PS is killed for 0.5 s",
        _kill("ps:1"),
        _LITTLE_WORK_LOST,
        _back_within(3),
        job=Job(wrapper="supervisor"),
        after_secs=7,
    ),
    Case(
        "dropped-packets",
        dropped_packets.METHOD,
        dropped_packets.run,
        [_NO_STEP_LOST, _back_within(2), Measure("dropped by the kernel")],
    ),
    _fault("sigterm", "the workers get SIGTERM, and then every task is restarted", _preempt, _NO_STEP_LOST),
    *_under("plain"),
    *_under("creator"),
    *_coupled("barrier"),
    *_coupled("sync"),
    Case(
        "barrier-saturated",
        "A barrier job that pulls 0.25 MiB a step through a link of 2 MiB/s is reset three times.",
        _saturated_barrier,
        [Measure("resets survived", "share", at_least(1)), _NO_STEP_LOST],
        (OURS, STOCK),
    ),
]
