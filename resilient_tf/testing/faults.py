"""Schedules that read like `at_step(50).kill("ps:1")`."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any, Callable

from ..policy import check_duration

LINK_FAULTS = ("reset", "silence", "throttle")
HOST_FAULTS = ("unplug", "partition", "replace")


def check_settings(**settings: float | None) -> None:
    for name, value in settings.items():
        if name == "bytes_per_sec":
            if not (isinstance(value, numbers.Real) and float(value) > 0):
                raise ValueError(f"bytes_per_sec is {value!r}. Give a rate above 0, or use silence.")
        elif value is not None:
            check_duration(name, value)


@dataclasses.dataclass(frozen=True)
class Fault:
    step: int
    kind: str
    task: str | None
    fire: Callable[[Any], Any]
    """Takes the cluster."""

    def __repr__(self) -> str:
        return f"at_step({self.step}).{self.kind}({repr(self.task) if self.task else '...'})"


class at_step:
    """Makes a fault that fires when the global step first reaches `step`. Workers wait there until it has.

    Each method stands for the `Cluster` method of its name. Here a task that ends is restarted, unless
    `restart_after` is None.
    """

    def __init__(self, step: int) -> None:
        if isinstance(step, bool) or not isinstance(step, numbers.Integral) or step < 1:
            raise ValueError(f"The step is {step!r}. Give a whole number from 1 up.")
        self._step: int = int(step)

    def kill(self, task: str, restart_after: float | None = 0.0) -> Fault:
        return self._fault("kill", task, restart_after=restart_after)

    def terminate(self, task: str, restart_after: float | None = 0.0) -> Fault:
        return self._fault("terminate", task, restart_after=restart_after)

    def restart(self, task: str) -> Fault:
        return self._fault("restart", task)

    def reset(self, task: str, seconds: float | None = 0.0) -> Fault:
        return self._fault("reset", task, seconds=seconds)

    def silence(self, task: str, seconds: float | None = None, *, stay_dead: bool = False) -> Fault:
        return self._fault("silence", task, seconds=seconds, stay_dead=stay_dead)

    def throttle(self, task: str, bytes_per_sec: float, seconds: float | None = None) -> Fault:
        return self._fault("throttle", task, bytes_per_sec=bytes_per_sec, seconds=seconds)

    def freeze(self, task: str, seconds: float | None = None) -> Fault:
        return self._fault("freeze", task, seconds=seconds)

    def unplug(self, task: str, seconds: float | None = None) -> Fault:
        return self._fault("unplug", task, seconds=seconds)

    def partition(self, task: str, other: str, seconds: float | None = None) -> Fault:
        return self._fault("partition", task, other=other, seconds=seconds)

    def replace(self, task: str) -> Fault:
        return self._fault("replace", task)

    def heal(self, task: str) -> Fault:
        return self._fault("heal", task)

    def wipe(self, task: str) -> Fault:
        return self._fault("wipe", task)

    def call(self, function: Callable[[Any], Any]) -> Fault:
        """A fault of your own: calls `function(cluster)` in the test's process."""
        return Fault(self._step, "call", None, function)

    def _fault(self, kind: str, task: str, **settings: Any) -> Fault:
        check_settings(
            **{name: value for name, value in settings.items() if name not in ("stay_dead", "other")}
        )
        return Fault(self._step, kind, task, lambda cluster: getattr(cluster, kind)(task, **settings))

    def __getattr__(self, name: str) -> Any:
        valid = ", ".join(each for each in vars(at_step) if not each.startswith("_"))
        raise AttributeError(f"There is no fault {name!r}. The faults are {valid}.")
