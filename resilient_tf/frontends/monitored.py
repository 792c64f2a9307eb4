"""`MonitoredTrainingSession`, on the recovering session."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from typing import Any, Callable, Iterator

from .. import environment
from ..log import logger
from ..options import Options, options_from
from ..runtime import compat
from ..runtime.compat import USE_DEFAULT, tf
from ..session.plan import Plan, Schedule, open_directory, why_unsupported
from ..session.session import ResilientSession, ScheduledSaves
from ..storage.resolver import is_url
from . import queue_runners, saver_calls


class _Creator(tf.train.SessionCreator):
    def __init__(self, create: Callable[[], Any]) -> None:
        self._create = create

    def create_session(self) -> Any:
        return self._create()


class ResilientMonitoredSession(tf.train.MonitoredSession):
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
        self._session: ResilientSession | None = None
        self._coordinator: Any = None

        own_hooks = [*(chief_only_hooks or ()), *(hooks or ())] if is_chief else []
        own_savers = _saver_hooks(own_hooks)
        path = checkpoint_dir or (own_savers[0].directory if own_savers else None)
        self._directory = directory = open_directory(path, options, is_chief)
        for view in own_savers:
            view.move_to(self._local(view.directory))
        for hook in own_hooks:
            compat.move_summaries(hook, self._local)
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
            self._session = ResilientSession(
                Plan(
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
                    saver=scaffold.saver if compat.saver_has_ops(scaffold.saver) else None,
                    directory=directory,
                    resumes=bool(checkpoint_dir),
                    schedule=schedules[0] if schedules else None,
                    summary_writer=lambda: compat.summary_writer_of(all_hooks),
                    is_stopping=lambda: self._coordinator is not None and self._coordinator.should_stop(),
                    recorded_error=lambda: self._coordinator and compat.error_of(self._coordinator),
                )
            )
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

    def __new__(cls, *args: Any, resilience: Options | None = None, **kwargs: Any) -> Any:
        given = inspect.signature(cls.__init__).bind_partial(None, *args, **kwargs).arguments
        reason = why_unsupported(given.get("config"))
        if reason is None and not environment.disabled():
            return super().__new__(cls)
        if not environment.disabled():
            logger.warning("This session is not protected, because %s.", reason)
        return compat.stock_training_session(*args, **kwargs)

    # For `help` and `inspect.signature`, which look at `__new__` first.
    functools.update_wrapper(__new__, __init__, assigned=())

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        assert self._session is not None
        return self._session.run_with_hooks(
            functools.partial(super().run, fetches, feed_dict, options, run_metadata)
        )

    def should_stop(self) -> bool:
        return bool(super().should_stop() or (self._session is not None and self._session.is_over))

    def close(self) -> None:
        with self._closing_after(sys.exc_info()[1]):
            super().close()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        with self._closing_after(error):
            return super().__exit__(kind, error, traceback)

    def _closing_after(self, error: BaseException | None) -> Any:
        assert self._session is not None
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


def _saver_hooks(hooks: list[Any]) -> list[compat.SaverHookView]:
    return [compat.SaverHookView(hook) for hook in hooks if isinstance(hook, tf.train.CheckpointSaverHook)]
