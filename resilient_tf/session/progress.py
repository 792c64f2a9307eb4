"""How far training has got, and how far faults have taken it back. It costs no round trip."""

from __future__ import annotations

import collections

from ..recovery.state import Load

_CAPTURES_REMEMBERED = 1024


class Progress:
    """The threads that run steps count up, and set-up alone counts back, while they wait."""

    def __init__(self, has_step: bool) -> None:
        self.step: int | None = None
        """The global step, as far as it is known."""
        self.advances = 0
        self.writes = 0
        """Runs and restores that changed what a snapshot holds."""
        self.state_writes = 0
        """Those of them, since the load, that changed more than local variables."""
        self.restores = 0
        """Rises when the script's own restore begins, and again when it ends."""
        self.runs_made = self.steps_made = 0
        """Set-up does not count."""
        self.steps_undone = 0
        """How far faults have taken the global step back, in all. With none, this task's steps count."""
        self._has_step = has_step
        self._kept_steps = 0
        self._captures: collections.deque[tuple[int, int]] = collections.deque(maxlen=_CAPTURES_REMEMBERED)
        self._rolled_back: tuple[int, int] | None = None
        """The step that the last rollback undid, and `steps_made` then."""
        self._load = self._unreported = 0

    @property
    def is_restoring(self) -> bool:
        return bool(self.restores % 2)

    def note_step(self) -> None:
        self.steps_made += 1
        self._kept_steps += 1

    def note_capture(self, serial: int) -> None:
        self._captures.append((serial, self._kept_steps))

    def start_from(self, step: int | None) -> None:
        """After the session's first load, or the script's own restore."""
        self.step, self.steps_undone, self._rolled_back = step, 0, None

    def go_back(self, step: int | None, load: Load, previous_step: int | None) -> None:
        """After a fault's load. `previous_step` is what a surviving server still said."""
        if load.id and load.id == self._load:
            self.step = step
            return
        if self._has_step:
            reached = max(self.step or 0, previous_step or 0)
            undone = max(0, reached - (reached if step is None else step))
        else:
            kept = next((steps for serial, steps in self._captures if serial == load.serial), 0)
            reached, undone = 0, self._kept_steps - kept
            self._kept_steps = kept
        if undone:
            self._rolled_back = max(reached, self.undone_last_step or 0), self.steps_made
        self.steps_undone += undone
        self._unreported += undone
        self.step, self._load = step, load.id

    def take_steps_lost(self) -> int:
        lost, self._unreported = self._unreported, 0
        return lost

    @property
    def undone_last_step(self) -> int | None:
        """The step that a fault took the run back from, if this task has made none since."""
        return self._rolled_back[0] if self._rolled_back and self._rolled_back[1] == self.steps_made else None

    def names_truly(self, named: int | None, held: int | None) -> bool:
        """Whether the number in a checkpoint's name promises no steps that a fault has undone.

        A number further ahead than that is not a step, but a count of examples or a time.
        """
        if named is None or held is None or not self.steps_undone:
            return True
        return not 0 < named - held <= self.steps_undone + 1

    def correct_step(self, step: int | None, advances_before: int) -> None:
        """Takes in a step that was read from the server while `advances` went up from `advances_before`."""
        if step is not None and self.step is not None:
            self.step = max(step, min(self.step, step + self.advances - advances_before))
