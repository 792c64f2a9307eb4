"""tfdbg's wrappers and hooks, with a look at the disk before each watched run."""

from __future__ import annotations

import os
import tempfile
import threading
from typing import Any

from ..runtime import compat_debug
from ..runtime.compat import tf
from ..runtime.compat_debug import StockCLIHook, StockCLISession, StockDumpingHook, StockDumpingSession
from .guard import BYTE_LIMIT_VARIABLE, Guard, require_some_room
from .room import shortage


def _root(directory: Any) -> str:
    return str(os.path.expanduser(directory or tempfile.gettempdir()))


class _GuardedSession(compat_debug.WatchListener):
    session: Any
    _is_built = False

    def __init__(self, root: str, *args: Any, **kwargs: Any) -> None:
        require_some_room(root)
        self._guarded_root, self._guard, self._this_run = root, Guard(), threading.local()
        super().__init__(*args, **kwargs)
        self._is_built = True

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            result = super().run(*args, **kwargs)  # type: ignore[misc]
        except (tf.errors.OpError, ValueError) as error:
            # Some versions stumble over the debug op's name while they report its error.
            self._explain_byte_limit(error.__context__)
            self._explain_byte_limit(error)
            raise
        self._explain_byte_limit(result)  # Stock hands an op's error back as the run's value.
        return result

    def _explain_byte_limit(self, error: Any) -> None:
        if isinstance(error, tf.errors.OpError) and BYTE_LIMIT_VARIABLE in error.message:
            detail = f"the dump reached {BYTE_LIMIT_VARIABLE}, which holds until the script is restarted"
            raise shortage(self._guarded_root, "bytes", detail) from error

    def on_run_start(self, request: Any) -> Any:
        self._this_run.request = request
        return super().on_run_start(request)  # type: ignore[misc]

    def _on_watches(self, run_options: Any) -> None:
        request = self._this_run.__dict__.pop("request")
        # A monitored session's hooks add fetches of their own.
        fetches = None if compat_debug.is_monitored(self.session) else request.fetches
        self._guard.fit(run_options, self.session, fetches, request.feed_dict)

    def __del__(self) -> None:
        # Stock's closes the wrapped session, which a wrapper that was refused has no right to do.
        if self._is_built:
            super().__del__()  # type: ignore[misc]


class DumpingDebugWrapperSession(_GuardedSession, StockDumpingSession):
    """tfdbg's class of this name. Short of room, it dumps less or raises `DebugDumpError`."""

    def __init__(self, sess: Any, session_root: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(_root(session_root), sess, session_root, *args, **kwargs)

    def prepare_run_debug_urls(self, fetches: Any, feed_dict: Any) -> Any:
        require_some_room(self._guarded_root)
        return super().prepare_run_debug_urls(fetches, feed_dict)


class LocalCLIDebugWrapperSession(_GuardedSession, StockCLISession):
    """tfdbg's class of this name. Short of room, it dumps less or raises `DebugDumpError`."""

    def __init__(self, sess: Any, dump_root: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(_root(dump_root), sess, dump_root, *args, **kwargs)


class _GuardedHook:
    def __init__(self, root: str, *args: Any, **kwargs: Any) -> None:
        self._guarded_root, self._guard = root, Guard()
        super().__init__(*args, **kwargs)

    def before_run(self, run_context: Any) -> Any:
        require_some_room(self._guarded_root)
        run_args = super().before_run(run_context)  # type: ignore[misc]
        self._guard.fit(run_args.options, run_context.session, None, run_context.original_args.feed_dict)
        return run_args


class DumpingDebugHook(_GuardedHook, StockDumpingHook):
    """tfdbg's hook of this name. Short of room, it dumps less or raises `DebugDumpError`."""

    def __init__(self, session_root: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(_root(session_root), session_root, *args, **kwargs)


class LocalCLIDebugHook(_GuardedHook, StockCLIHook):
    """tfdbg's hook of this name. Short of room, it dumps less or raises `DebugDumpError`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The first argument, `ui_type`, has a default that differs between versions.
        super().__init__(_root(args[1] if len(args) > 1 else kwargs.get("dump_root")), *args, **kwargs)
