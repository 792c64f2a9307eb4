"""`MonitoredTrainingSession` and `MonitoredSession`, on the recovering session."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
from typing import Any, Callable, Iterator

from .. import environment
from ..checkpoint.directory import RunDirectory
from ..options import Options, options_from
from ..runtime import compat
from ..runtime.compat import USE_DEFAULT, tf
from ..runtime.process import process
from ..session.plan import Plan, Schedule, open_directory, why_unsupported
from ..session.session import ResilientSession, ScheduledSaves
from ..storage.resolver import is_url
from . import queue_runners, saver_calls
from .managers import is_worth_protecting, starting_from
from .stock import stock_sessions


class _Creator(tf.train.SessionCreator):
    def __init__(self, create: Callable[[], Any]) -> None:
        self._create = create

    def create_session(self) -> Any:
        return self._create()


class _Monitored(tf.train.MonitoredSession):
    """It is stock's in every way until `_open` has been called."""

    _session: ResilientSession | None = None
    _directory: RunDirectory | None = None
    _coordinator: Any = None

    def _open_directory(
        self, checkpoint_dir: Any, own_hooks: list[Any], options: Options, is_chief: bool
    ) -> None:
        own_savers = _saver_hooks(own_hooks)
        path = checkpoint_dir or (own_savers[0].directory if own_savers else None)
        self._directory = open_directory(path, options, is_chief)
        for view in own_savers:
            view.move_to(self._local(view.directory))
        for hook in own_hooks:
            compat.move_summaries(hook, self._local)

    def _open(
        self,
        all_hooks: list[Any],
        stop_grace_period_secs: float,
        options: Options,
        *,
        scaffold: Any,
        master: Any,
        config: Any,
        is_chief: bool,
        checkpoint_dir: Any,
        max_wait_secs: float | None,
        checkpoint_filename_with_path: Any = None,
    ) -> None:
        directory = self._directory
        savers = _saver_hooks(all_hooks) if is_chief else []
        main_savers = [view for view in savers if directory is not None and directory.holds(view.directory)]
        for view in savers:
            view.wrap_session(ScheduledSaves)

        def create() -> ResilientSession:
            if self._session is not None:
                setting_up.close()
                self._session.hand_over()
            self._coordinator = None
            scaffold.finalize()
            saver_calls.divert()
            schedules = [
                Schedule(view.saver, view.basename, view.writes_meta_graph)
                for view in main_savers
                if compat.saver_has_ops(view.saver)
            ]
            saver = scaffold.saver if compat.saver_has_ops(scaffold.saver) else None
            plan = Plan(
                tf.get_default_graph(),
                tf.compat.as_str(master or ""),
                config,
                is_chief,
                options,
                float("inf") if max_wait_secs is None else max_wait_secs,
                local_init_op=scaffold.local_init_op,
                local_init_feed_dict=compat.local_init_feed_dict(scaffold),
                ready_op=scaffold.ready_op,
                ready_for_local_init_op=scaffold.ready_for_local_init_op,
                init_op=scaffold.init_op,
                init_feed_dict=scaffold.init_feed_dict,
                init_fn=scaffold.init_fn,
                saver=saver,
                directory=directory,
                resumes=bool(checkpoint_dir),
                schedule=schedules[0] if schedules else None,
                summary_writer=lambda: compat.summary_writer_of(all_hooks),
                is_stopping=lambda: self._coordinator is not None and self._coordinator.should_stop(),
                recorded_error=lambda: self._coordinator and compat.error_of(self._coordinator),
            )
            if saver and checkpoint_filename_with_path:
                plan = dataclasses.replace(plan, **starting_from(saver, checkpoint_filename_with_path))
            self._session = ResilientSession(plan)
            setting_up.enter_context(self._session.first_set_up(lambda: self._replay(all_hooks)))
            return self._session

        @contextlib.contextmanager
        def opening() -> Iterator[None]:
            with setting_up:
                yield
                self._coordinator = compat.coordinator_of(self)

        setting_up = contextlib.ExitStack()
        try:
            if directory is not None and main_savers:
                # The hooks write there as soon as they begin.
                directory.open_for_writing()
            with opening():
                super().__init__(_Creator(create), all_hooks, stop_grace_period_secs)
            compat.around_reopening(self, opening)
        except BaseException:
            if self._session is not None:
                self._session.close()
            elif directory is not None:
                directory.close()
            raise

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        run = functools.partial(super().run, fetches, feed_dict, options, run_metadata)
        return run() if self._session is None else self._session.run_with_hooks(run)

    def should_stop(self) -> bool:
        return bool(super().should_stop() or (self._session is not None and self._session.is_over))

    def close(self) -> None:
        with self._closing_after(sys.exc_info()[1]):
            super().close()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        with self._closing_after(error):
            return super().__exit__(kind, error, traceback)

    def _closing_after(self, error: BaseException | None) -> Any:
        if self._session is None:
            return contextlib.nullcontext()
        return self._session.closing_after(error, compat.hook_has_asked_to_stop(self))

    def _local(self, path: Any) -> str:
        """Where stock code should write, which may not know the directory's scheme."""
        directory = self._directory
        is_moved = is_url(path) and directory is not None and directory.holds(path)
        return directory.script_path if directory and is_moved else os.fsdecode(path)

    def _replay(self, hooks: list[Any]) -> None:
        session, coordinator = self._session, self._coordinator
        assert session is not None
        if not coordinator.should_stop():
            queue_runners.restart(
                session, session.graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS), coordinator
            )
            for hook in hooks:
                # A saver hook would save at once and restart its timer.
                if not isinstance(hook, tf.train.CheckpointSaverHook):
                    hook.after_create_session(session, coordinator)


class ResilientMonitoredSession(_Monitored):
    """Takes the arguments of `tf.train.MonitoredTrainingSession`, in its order, and `resilience=`.

    A fault costs no step while the parameter servers hold the run, and seconds when one is lost. Only the
    chief needs `checkpoint_dir`, which may be any fsspec URL.
    """

    def __init__(
        self,
        master: Any = "",
        is_chief: bool = True,
        checkpoint_dir: Any = None,
        scaffold: Any = None,
        hooks: Any = None,
        chief_only_hooks: Any = None,
        save_checkpoint_secs: Any = USE_DEFAULT,
        save_summaries_steps: Any = USE_DEFAULT,
        save_summaries_secs: Any = USE_DEFAULT,
        config: Any = None,
        stop_grace_period_secs: float = 120,
        log_step_count_steps: int | None = 100,
        max_wait_secs: float | None = 7200,
        save_checkpoint_steps: Any = USE_DEFAULT,
        summary_dir: Any = None,
        save_graph_def: bool = True,
        *,
        resilience: Options | None = None,
    ) -> None:
        options = options_from(resilience)
        compat.require_graph_mode("ResilientMonitoredSession")
        scaffold = scaffold or tf.train.Scaffold()
        own_hooks = [*(chief_only_hooks or ()), *(hooks or ())] if is_chief else []
        self._open_directory(checkpoint_dir, own_hooks, options, is_chief)
        all_hooks = compat.training_hooks(
            is_chief=is_chief,
            checkpoint_dir=checkpoint_dir and self._local(checkpoint_dir),
            scaffold=scaffold,
            hooks=hooks,
            chief_only_hooks=chief_only_hooks,
            save_checkpoint_secs=save_checkpoint_secs,
            save_summaries_steps=save_summaries_steps,
            save_summaries_secs=save_summaries_secs,
            log_step_count_steps=log_step_count_steps,
            save_checkpoint_steps=save_checkpoint_steps,
            summary_dir=summary_dir and self._local(summary_dir),
            save_graph_def=save_graph_def,
        )
        self._open(
            all_hooks,
            stop_grace_period_secs,
            options,
            scaffold=scaffold,
            master=master,
            config=config,
            is_chief=is_chief,
            checkpoint_dir=checkpoint_dir,
            max_wait_secs=max_wait_secs,
        )

    def __new__(cls, *args: Any, resilience: Options | None = None, **kwargs: Any) -> Any:
        given = inspect.signature(cls.__init__).bind_partial(None, *args, **kwargs).arguments
        reason = why_unsupported(given.get("config"))
        if reason is None and not environment.disabled():
            return super().__new__(cls)
        if not environment.disabled():
            process.say_unprotected(str(reason))
        return compat.stock_training_session(*args, **kwargs)

    # For `help` and `inspect.signature`, which look at `__new__` first.
    functools.update_wrapper(__new__, __init__, assigned=())


class MonitoredSession(_Monitored):
    """What `tf.train.MonitoredSession(...)` makes after `install()`."""

    def __init__(
        self, session_creator: Any = None, hooks: Any = None, stop_grace_period_secs: float = 120
    ) -> None:
        hooks, settings = (
            list(hooks or ()),
            compat.creator_settings(session_creator or tf.train.ChiefSessionCreator()),
        )
        if settings is None:
            # The session that it makes may yet be one of ours.
            super().__init__(session_creator, hooks, stop_grace_period_secs)
            return
        is_chief, directory, options = settings["is_chief"], settings["checkpoint_dir"], Options()
        own_hooks = hooks if is_chief else []
        is_ambiguous = directory and settings["checkpoint_filename_with_path"]
        saves_to = directory or _saver_hooks(own_hooks)
        if is_ambiguous or not is_worth_protecting(
            tf.get_default_graph(), settings["master"], settings["config"], is_chief, saves_to
        ):
            with stock_sessions():
                super().__init__(session_creator, hooks, stop_grace_period_secs)
            compat.around_reopening(self, stock_sessions)
            return
        self._open_directory(directory, own_hooks, options, is_chief)
        self._open(hooks, stop_grace_period_secs, options, **settings)


@functools.lru_cache(maxsize=None)
def protected_class(asked: Any) -> Any:
    """For `tf.train.MonitoredSession`, or a subclass of the script's own."""
    if issubclass(asked, _Monitored):
        return asked
    is_stock = asked is tf.train.MonitoredSession
    return MonitoredSession if is_stock else type(asked.__name__, (asked, MonitoredSession), {})


def _saver_hooks(hooks: list[Any]) -> list[compat.SaverHookView]:
    return [compat.SaverHookView(hook) for hook in hooks if isinstance(hook, tf.train.CheckpointSaverHook)]
