"""TensorFlow's own readers of checkpoints, as `install()` leaves them: they see the record behind a path."""

from __future__ import annotations

import dataclasses
import functools
import glob
import os
from typing import Any, Callable

from ..checkpoint import lookup
from ..checkpoint.stored.names import INDEX, META
from ..options import Options
from ..runtime import compat
from ..storage.resolver import is_url, resolve


def replacements() -> dict[str, tuple[Any, Any]]:
    """The stock function and ours, by name."""
    stock = compat.checkpoint_readers()
    wrappers: dict[str, Callable[[Any], Any]] = {
        "get_checkpoint_state": _seeing_the_records_list,
        "_get_checkpoint_filename": _reading_any_run,
    }
    return {
        name: (function, functools.wraps(function)(wrappers.get(name, _fetching_first)(function)))
        for name, function in stock.items()
    }


def _is_moved(path: Any, options: Options) -> bool:
    try:
        return resolve(path, options.root) != resolve(path, None)
    except (ValueError, TypeError):
        return False  # Stock has its own answer to a path that we would refuse.


def _fetch(path: Any) -> bool:
    """Brings a checkpoint that only the record has into the working copy. Returns whether it is there."""
    options = Options()
    if not _is_moved(path, options):
        return False
    prefix = os.fsdecode(path)
    prefix = prefix[: -len(META)] if prefix.endswith(META) else prefix
    is_here = os.path.exists(prefix + INDEX) or os.path.isfile(path) or glob.has_magic(prefix)
    return is_here or lookup.local_prefix(prefix, options) is not None


def _fetching_first(stock: Any) -> Callable[..., Any]:
    def read(*args: Any, **kwargs: Any) -> Any:
        _fetch(next(iter([*args, *kwargs.values()]), None))
        return stock(*args, **kwargs)

    return read


def _reading_any_run(stock: Any) -> Callable[..., Any]:
    """Behind `load_variable` and `init_from_checkpoint`, whose directory is a source of weights."""

    def checkpoint_filename(ckpt_dir_or_file: Any) -> Any:
        path, options = ckpt_dir_or_file, dataclasses.replace(Options(), run=None)
        if compat.tf.io.gfile.isdir(os.fspath(path)):
            return lookup.latest_checkpoint(path, resilience=options)
        if _is_moved(path, options) and not _fetch(path):
            return lookup.latest_checkpoint(path, resilience=options) or stock(path)
        return stock(path)

    return checkpoint_filename


def _seeing_the_records_list(stock: Any) -> Callable[..., Any]:
    def get_checkpoint_state(checkpoint_dir: Any, latest_filename: str | None = None) -> Any:
        try:
            place = (
                None
                if is_url(checkpoint_dir)
                else lookup.place_of(checkpoint_dir, Options(), latest_filename)
            )
        except (ValueError, TypeError):
            place = None
        if place is None or os.path.isfile(place.local_path):
            return stock(checkpoint_dir, latest_filename)
        listed = lookup.listed_in_record(place)
        state = None if listed is None else stock(checkpoint_dir, latest_filename)
        if state is not None and listed:
            state.all_model_checkpoint_paths[:] = [os.path.join(checkpoint_dir, name) for name in listed]
        return state

    return get_checkpoint_state
