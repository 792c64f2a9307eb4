"""Sends a Saver's calls to our session when they are handed it, and leaves them alone otherwise."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

from ..runtime import compat
from ..runtime.compat import tf
from ..session.protected import ProtectedSession


def divert() -> None:
    """Stock would write on the servers' disks, and know nothing of the record."""
    if tf.train.Saver.save is compat.stock_save:
        tf.train.Saver.save = _diverted(compat.stock_save, "save")
        tf.train.Saver.restore = _diverted(compat.stock_restore, "restore")
    classes = tf.train.Saver.__subclasses__()
    while classes:
        subclass = classes.pop()
        classes += subclass.__subclasses__()
        own = vars(subclass).get("save")
        if inspect.isfunction(own) and not getattr(own, "is_watched", False):
            subclass.save = _watched(own)


def _diverted(stock: Any, name: str) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(self: Any, sess: Any, *args: Any, **kwargs: Any) -> Any:
        session: Any = compat.unwrap(sess)
        if not isinstance(session, ProtectedSession) or not compat.saver_has_ops(self):
            return stock(self, sess, *args, **kwargs)
        call = inspect.signature(stock).bind(self, sess, *args, **kwargs)
        call.apply_defaults()
        return getattr(session, name)(*call.args)

    return method


def _watched(own: Any) -> Callable[..., Any]:
    """A subclass may save without ever calling the stock method."""

    @functools.wraps(own)
    def save(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = map(compat.unwrap, [*args, *kwargs.values()])
        session: Any = next((each for each in given if isinstance(each, ProtectedSession)), None)
        if session is None:
            return own(self, *args, **kwargs)
        state_file = inspect.signature(own).bind(self, *args, **kwargs).arguments.get("latest_filename")
        state_file = state_file or kwargs.get("latest_filename")
        return session.watch_save(self, state_file, lambda: own(self, *args, **kwargs))

    save.is_watched = True  # type: ignore[attr-defined]
    return save
