"""What Savers, queue runners and front ends may ask of a session of ours."""

from __future__ import annotations

import abc
from typing import Any, Callable

from ..runtime import compat


class ProtectedSession(compat.ForwardingSession, metaclass=abc.ABCMeta):
    @abc.abstractmethod
    def save(self, saver: Any, handed: Any, *arguments: Any) -> Any:
        """`handed` is what the Saver was given: this session, or a wrapper of it."""

    @abc.abstractmethod
    def watch_save(self, saver: Any, latest_filename: str | None, save: Callable[[], Any]) -> Any: ...

    @abc.abstractmethod
    def restore(self, saver: Any, handed: Any, save_path: Any) -> None: ...

    @abc.abstractmethod
    def input_position(self) -> int | None: ...

    @abc.abstractmethod
    def finish(self, error: BaseException | None) -> None:
        """Commits what is pending and ends the run. The session stays usable, for a last save."""

    def expect_input(self) -> None:
        """Before queue runners start."""

    def make_callable(self, fetches: Any, feed_list: Any = None, accept_options: bool = False) -> Any:
        if feed_list is not None and not isinstance(feed_list, (list, tuple)):
            raise TypeError(f"feed_list is a {type(feed_list).__name__}. Give a list or a tuple.")
        return lambda *values, **settings: self.run(fetches, dict(zip(feed_list or (), values)), **settings)

    def list_devices(self) -> Any:
        return self.forward([], lambda real: real.list_devices())

    def partial_run_setup(self, fetches: Any, feeds: Any = None) -> Any:
        return self.forward([], lambda real: real.partial_run_setup(fetches, feeds))

    def partial_run(self, handle: Any, fetches: Any, feed_dict: Any = None) -> Any:
        return self.forward(fetches, lambda real: real.partial_run(handle, fetches, feed_dict))

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        # Stock closes on another thread after an exception, where the exception is not in flight.
        try:
            self.finish(error)
        finally:
            super().__exit__(kind, error, traceback)
