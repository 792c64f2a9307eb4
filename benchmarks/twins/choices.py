"""The independent choices that make up a script and its fault."""

from __future__ import annotations

import dataclasses
import random

STEPS = 40

OPTIONS = {
    "front_end": ("monitored", "creator", "manager", "plain", "supervisor", "slim", "estimator"),
    "update": ("built_in", "sparse", "assignments", "sync_replicas", "callable"),
    "has_step": (True, True, False),
    "resources": (False, True),
    "partitions": (1, 2),
    "has_table": (False, True),
    "has_metric": (False, True),
    "local_state": ("none", "worker", "server"),
    "set_up": ("none", "init_fn", "hook_restore", "hook_assignment", "init_from_checkpoint", "by_hand"),
    "input": ("feed", "dataset", "queue_runner", "staging_area", "shared_queue"),
    "saving": ("scheduled", "by_hand", "none"),
    "fault": ("reset", "killed_server", "killed_chief"),
    "moment": ("start", "before_step", "input_taken", "update_applied", "restore", "last_save"),
}


@dataclasses.dataclass(frozen=True)
class Choices:
    front_end: str = "monitored"
    update: str = "built_in"
    has_step: bool = True
    resources: bool = False
    partitions: int = 1
    has_table: bool = False
    has_metric: bool = False
    local_state: str = "none"
    set_up: str = "none"
    input: str = "feed"
    saving: str = "scheduled"
    fault: str = "reset"
    moment: str = "before_step"
    step: int = STEPS // 2
    """When a fault that strikes in training does so."""

    @property
    def is_possible(self) -> bool:
        """Whether stock runs such a script, with the same result each time."""
        has_hooks = self.front_end in ("monitored", "creator", "estimator")
        has_own_loop, has_timer = self.front_end != "estimator", self.front_end not in ("manager", "plain")
        needs_step = self.front_end in ("slim", "estimator") or self.update == "sync_replicas"
        return all(
            [
                self.has_step or not (needs_step or self.saving == "scheduled"),
                has_hooks or not self.set_up.startswith("hook"),
                has_own_loop or (self.set_up != "by_hand" and self.saving == "scheduled"),
                has_timer or self.saving != "scheduled",
                # A callable goes round the hooks, and so round their schedule.
                self.update != "callable" or not has_hooks,
                # Slim's spare tokens let the worker run past the last step, and an Estimator waits two
                # minutes for the optimizer's thread.
                self.update != "sync_replicas" or self.front_end not in ("slim", "estimator"),
                # Nothing else fills a worker's own variables.
                self.local_state != "worker" or self.set_up.startswith(("hook", "by_hand")),
            ]
        )

    def __str__(self) -> str:
        fields = dataclasses.asdict(self).items()
        return (
            " ".join(f"{name}={value}" for name, value in fields if value != getattr(Choices, name))
            or "defaults"
        )


def draw(seed: int, has_estimator: bool) -> Choices:
    """The front end is drawn once, so that those with more constraints are not the rarer for it."""
    generator = random.Random(seed)
    front_end = generator.choice(OPTIONS["front_end"][: None if has_estimator else -1])
    while True:
        drawn = {name: generator.choice(values) for name, values in OPTIONS.items()}
        choices = Choices(**{**drawn, "front_end": front_end}, step=generator.randrange(5, STEPS - 5))
        if choices.is_possible:
            return choices
