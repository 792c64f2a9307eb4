"""The session of a script that sets up the servers itself. It becomes the recovering one when it trains."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import weakref
from typing import Any, Callable, TypeVar

from ..calls import ConnectionLost, spawn
from ..checkpoint.layout import SaveLayout
from ..log import logger, one_line
from ..runtime import compat
from ..runtime.compat import tf
from ..runtime.process import process
from .dispatcher import stopped
from .opening import Opening
from .plan import Plan
from .protected import ProtectedSession
from .session import ResilientSession

T = TypeVar("T")

_WATCH_SECS = 0.25
_taking_turns = threading.RLock()
_cores: dict[str, tuple[weakref.ref[ScriptedSession], ResilientSession]] = {}
"""For each master, the last session that has trained. It outlives a script that drops it."""


class ScriptedSession(ProtectedSession):
    def __init__(self, plan: Plan, replay: Callable[[Any], None]) -> None:
        """`replay` is the front end's own set-up, for each new session after a fault."""
        super().__init__(plan.master, plan.graph, plan.config or compat.default_config())
        self._plan, self._replay = plan, replay
        self._opening: Opening | None = None
        self._core: ResilientSession | None = None
        self._failure: BaseException | None = None
        self._lock = threading.RLock()

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        if self._core is not None:
            return self._core.run(fetches, feed_dict, options, run_metadata)
        return self._call(
            lambda opening: opening.is_ended_by(fetches),
            lambda opening: opening.run(fetches, feed_dict, options, run_metadata),
            lambda core: core.run(fetches, feed_dict, options, run_metadata),
        )

    def make_callable(self, fetches: Any, feed_list: Any = None, accept_options: bool = False) -> Any:
        if self._core is not None:
            return self._core.make_callable(fetches, feed_list, accept_options)
        return super().make_callable(fetches, feed_list, accept_options)

    def forward(self, fetches: Any, work: Callable[[Any], Any]) -> Any:
        return self._call(
            lambda opening: opening.is_ended_by(fetches),
            lambda opening: opening.call(lambda each: each.call(lambda: work(each.session))),
            lambda core: core.forward(fetches, work),
        )

    def save(self, saver: Any, handed: Any, *arguments: Any) -> Any:
        return self._call(
            lambda opening: self._plan.is_chief and opening.may_train,
            lambda _: compat.stock_save(saver, self, *arguments),
            lambda core: core.save(saver, handed, *arguments),
        )

    def watch_save(self, saver: Any, latest_filename: str | None, save: Callable[[], Any]) -> Any:
        return save() if self._core is None else self._core.watch_save(saver, latest_filename, save)

    def restore(self, saver: Any, handed: Any, save_path: Any) -> None:
        if save_path is None:
            compat.stock_restore(saver, self, save_path)  # For its error.
        self._call(
            lambda _: False,
            lambda opening: opening.restore(saver, self, os.fsdecode(save_path)),
            lambda core: core.restore(saver, handed, save_path),
        )

    def input_position(self) -> int | None:
        return self._call(lambda _: True, lambda _: None, lambda core: core.input_position())

    def expect_input(self) -> None:
        self._call(lambda opening: opening.may_train, lambda _: None, lambda _: None)

    def finish(self, error: BaseException | None) -> None:
        if self._core is not None:
            self._core.finish(error)

    def close(self) -> None:
        self.mark_closed()
        if self._core is not None:
            self._core.close()
        elif self._opening is not None:
            self._opening.close()

    def _call(
        self,
        needs_core: Callable[[Opening], bool],
        early: Callable[[Opening], T],
        late: Callable[[ResilientSession], T],
    ) -> T:
        opening = self._core is None and self._open_unless(needs_core)
        if opening:
            try:
                return early(opening)
            except (ConnectionLost, tf.errors.UnavailableError, tf.errors.AbortedError):
                if self.is_closed:
                    raise stopped() from None
                if not opening.is_over.is_set():
                    raise
        with self._lock:
            if self._core is None:
                assert self._failure is not None
                raise self._failure
        return late(self._core)

    def _open_unless(self, needs_core: Callable[[Opening], bool]) -> Opening | None:
        """The opening, if the call belongs there."""
        with self._lock:
            if self.is_closed:
                raise RuntimeError("Attempted to use a closed Session.")
            if self._opening is None:
                self._opening, ours = Opening(self._plan), weakref.ref(self)
                opening = self._opening
                spawn("opening", lambda: _watch(ours, opening))
            if not self._opening.is_over.is_set() and needs_core(self._opening):
                with _taking_turns:
                    self._open_core(self._opening)
            return None if self._opening.is_over.is_set() else self._opening

    def _open_core(self, opening: Opening) -> None:
        owner, last = _cores.get(self._plan.master, (None, None))
        if owner is not None and last is not None and owner() is None:
            last.close()
        if self._plan.master in process.open_masters.values():
            if opening.may_train:
                process.say_unprotected("another session of this process is training on that cluster")
            return
        plan = dataclasses.replace(self._plan, saver=_whole_saver(opening) if self._plan.is_chief else None)
        ours = weakref.ref(self)
        try:
            core = ResilientSession(plan, opening.hand_over())
            replay = self._replay
            with core.first_set_up(lambda: replay(ours()) if ours() else None):
                pass
        except BaseException as error:
            self._failure = error
            raise
        self._core, _cores[plan.master] = core, (ours, core)


def _watch(ours: weakref.ref[ScriptedSession], opening: Opening) -> None:
    """A chief may leave all steps to the others."""
    while not opening.is_over.wait(_WATCH_SECS):
        is_awaited, session = opening.is_awaited(), ours()
        if session is None:
            opening.close()
        elif is_awaited:
            try:
                with contextlib.suppress(RuntimeError):  # It has been closed.
                    session.expect_input()
            except Exception as error:
                logger.error("%s", one_line(error))
        del session


def _whole_saver(opening: Opening) -> Any:
    """One of the script's own that holds all variables, so that its checkpoints are snapshots too."""
    model = opening.job.model
    declared = {each.op for each in model.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)}
    for saver in compat.savers_of(model.graph):
        if not (compat.overrides(saver, "save") or compat.overrides(saver, "restore")):
            layout = SaveLayout(model, saver)
            held = {entry.variable for entry in layout.entries if entry.variable}
            if declared <= layout.covered and not layout.native and opening.is_initialised(held):
                return saver
    return None
