"""`tf.train.Supervisor`, on the recovering session."""

from __future__ import annotations

import contextlib
import inspect
import sys
from typing import Any, Callable

from .. import environment
from ..options import Options, options_from
from ..runtime import compat
from ..runtime.compat import tf
from ..runtime.process import process
from ..session.plan import Plan, Schedule, open_directory, why_unsupported
from ..session.session import ResilientSession, ScheduledSaves
from . import saver_calls
from .queue_runners import restart as restart_queue_runners
from .stock import stock_sessions

_DEFAULT = compat.StockSupervisor.USE_DEFAULT
_STOCK_ARGUMENTS = list(inspect.signature(compat.StockSupervisor.__init__).parameters)[1:]


def _as_stock(method: Callable[..., Any], master: Any, settings: dict[str, Any]) -> Any:
    with stock_sessions():
        return method(master, **settings)


class _Manager:
    """Stands where stock's session manager does, and hands out our session."""

    def __init__(self, stock: Any, create: Callable[..., Any]) -> None:
        self._stock, self._create = stock, create

    def prepare_session(self, master: Any, **settings: Any) -> Any:
        return self._create(master, settings) or _as_stock(self._stock.prepare_session, master, settings)

    def wait_for_session(self, master: Any, **settings: Any) -> Any:
        return self._create(master, settings) or _as_stock(self._stock.wait_for_session, master, settings)


class Supervisor(compat.StockSupervisor):
    """Takes the arguments of `tf.train.Supervisor`, in its order, and `resilience=Options(...)`.

    Its sessions recover inside `run`, so the script's own loop, the queue runners and the services all
    outlive a fault. Only the chief needs `logdir`, which may be any fsspec URL.
    """

    def __init__(
        self,
        graph: Any = None,
        ready_op: Any = _DEFAULT,
        ready_for_local_init_op: Any = _DEFAULT,
        is_chief: bool = True,
        init_op: Any = _DEFAULT,
        init_feed_dict: Any = None,
        local_init_op: Any = _DEFAULT,
        logdir: Any = None,
        summary_op: Any = _DEFAULT,
        saver: Any = _DEFAULT,
        global_step: Any = _DEFAULT,
        save_summaries_secs: Any = 120,
        save_model_secs: Any = 600,
        recovery_wait_secs: float = 30,
        stop_grace_secs: float = 120,
        checkpoint_basename: str = "model.ckpt",
        session_manager: Any = None,
        summary_writer: Any = _DEFAULT,
        init_fn: Any = None,
        local_init_run_options: Any = None,
        *,
        resilience: Options | None = None,
    ) -> None:
        given = locals()
        arguments = {name: given[name] for name in _STOCK_ARGUMENTS}
        self._session: ResilientSession | None = None
        self._directory = self._stock_manager = None
        if environment.disabled():
            super().__init__(**arguments)
            return
        self._options = options_from(resilience)
        compat.require_graph_mode("Supervisor")
        self._basename = checkpoint_basename
        self._runners: dict[Any, None] = {}
        self._directory = directory = open_directory(logdir, self._options, is_chief)
        if directory is not None and is_chief:
            arguments["logdir"] = directory.script_path
            if summary_writer is _DEFAULT:
                # Stock opens its event file there at once.
                directory.prepare()
        try:
            super().__init__(**arguments)
        except tf.errors.OpError:
            if directory is not None and is_chief:
                directory.open_for_writing()  # For its error, which names the fix.
            raise
        self._stock_manager = super().session_manager
        compat.use_manager(self, _Manager(self._stock_manager, self._create_session))

    @property
    def session_manager(self) -> Any:
        return self._stock_manager or super().session_manager

    def start_standard_services(self, sess: Any) -> Any:
        # Not earlier: an evaluator starts no services, and must leave the directory to the trainer.
        if self._session is not None and self._saves:
            assert self._directory is not None
            self._directory.open_for_writing()
            # A Saver that overrides `save` may go on to use the files.
            sess = sess if compat.overrides(self.saver, "save") else ScheduledSaves(sess)
        return super().start_standard_services(sess)

    @property
    def _saves(self) -> bool:
        return bool(compat.saver_has_ops(self.saver) and self.save_model_secs and self._directory is not None)

    def start_queue_runners(self, sess: Any, queue_runners: Any = None) -> Any:
        if self._session is not None:
            collected = sess.graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS)
            queue_runners = collected if queue_runners is None else list(queue_runners)
            self._runners.update(dict.fromkeys(queue_runners))
        return super().start_queue_runners(sess, queue_runners)

    def stop(
        self, threads: Any = None, close_summary_writer: bool = True, ignore_live_threads: bool = False
    ) -> None:
        """Also commits what is pending and ends the run. The session stays usable, for a last save."""
        error = sys.exc_info()[1]
        try:
            with self._session.joining_threads() if self._session else contextlib.nullcontext():
                super().stop(threads, close_summary_writer, ignore_live_threads)
        except BaseException as raised:
            error = raised
            raise
        finally:
            if self._session is not None:
                self._session.finish(error)

    def _create_session(self, master: Any, settings: dict[str, Any]) -> ResilientSession | None:
        manager, self._session = self.session_manager, None
        reason = why_unsupported(settings["config"])
        if any(
            getattr(type(manager), name, None) is not getattr(tf.train.SessionManager, name)
            for name in ("prepare_session", "wait_for_session")
        ):
            reason = f"{type(manager).__name__} opens it in a way of its own"
        if reason is not None:
            process.say_unprotected(reason)
            return None
        saver = self.saver if compat.saver_has_ops(self.saver) else None
        saver_calls.divert()
        max_wait_secs = settings["max_wait_secs"]
        self._runners = {}
        session = ResilientSession(
            Plan(
                compat.graph_of(self),
                tf.compat.as_str(master or ""),
                settings["config"],
                self.is_chief,
                self._options,
                float("inf") if max_wait_secs is None else max_wait_secs,
                global_step=self.global_step,
                init_op=self.init_op,
                init_feed_dict=self.init_feed_dict,
                init_fn=settings.get("init_fn"),
                saver=saver,
                directory=self._directory,
                wait_for_checkpoint=settings.get("wait_for_checkpoint", False),
                schedule=Schedule(saver, self._basename) if self._saves else None,
                summary_writer=lambda: compat.open_writer(self.summary_writer),
                is_stopping=self.coord.should_stop,
                request_stop=self.coord.request_stop,
                recorded_error=lambda: compat.error_of(self.coord),
                **compat.manager_settings(manager),
            )
        )
        self._session = session
        with session.first_set_up(lambda: self._restart_queue_runners(session)):
            pass
        return session

    def _restart_queue_runners(self, session: ResilientSession) -> None:
        if not self.should_stop():
            restart_queue_runners(session, list(self._runners), self.coord)
