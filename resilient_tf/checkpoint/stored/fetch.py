"""Turns a name in a catalog into a local prefix whose every byte has been checked."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import posixpath
import re
import shutil
import threading
import uuid
from typing import Callable, Collection, Iterator

from ...errors import CheckpointCorruptError
from ...log import logger
from ...storage.local import LocalStore
from ...storage.redaction import redact
from ...storage.resolver import is_url
from ..bundle import BundleError, MissingFileError, open_checkpoint
from .catalog import Catalog
from .folder import Folder
from .names import INDEX, step_of
from .scratch import Scratch

_DOWNLOADS_KEPT = 3
_VERDICTS_KEPT = 256
_GLOB_CHARACTERS = re.compile(r"[\[*?\\]")

_lock = threading.Lock()
_downloads: dict[str, collections.deque[str]] = collections.defaultdict(collections.deque)
_verdicts: collections.OrderedDict[object, Verdict] = collections.OrderedDict()


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    name: str
    step: int | None
    prefix: str
    """Local and verified, unless `on_ps_only`."""
    on_ps_only: bool = False


@dataclasses.dataclass(frozen=True)
class Verdict:
    prefix: str
    fault: str | None = None
    is_missing: bool = False


def good_checkpoints(
    catalog: Catalog,
    scratch: Scratch,
    *,
    remember: bool,
    keys: Collection[str] | None = None,
    readable_elsewhere: Callable[[str], bool] | None = None,
    on_damage: Callable[[str], None] = lambda name: None,
) -> Iterator[Checkpoint]:
    """Yields the checkpoints that verify, best first, and raises if there are some but none does.

    With `keys`, only those tensors are checked, and nothing is remembered.
    """
    where = redact(catalog.store.url)
    faults: dict[str, str] = {}
    good: set[str] = set()
    waiting = list(catalog.candidates)
    if catalog.state is None and (waiting or catalog.junk):
        trouble = f"unreadable ({catalog.junk})" if catalog.junk else "missing"
        _warn(
            remember, f"The file {catalog.state_file!r} in {where} is {trouble}. Going by file names instead."
        )
    if catalog.is_outdated:
        _warn(remember, f"An abandoned write has replaced {catalog.state_file!r} in {where}. Ignoring it.")
    while waiting:
        name = waiting.pop(0)
        verdict = (
            examine_once(catalog, name, scratch) if remember else examine(catalog, name, scratch, keys=keys)
        )
        on_ps_only = (
            verdict.is_missing
            and not is_url(verdict.prefix)
            and readable_elsewhere is not None
            and readable_elsewhere(verdict.prefix)
        )
        if verdict.fault is None or on_ps_only:
            if faults and not good:
                _warn(remember, f"Falling back to the checkpoint {name} in {where}.")
            good.add(name)
            yield Checkpoint(name, step_of(name), verdict.prefix, on_ps_only)
            continue
        now = catalog.again()
        if (now.state, now.files(name)) != (catalog.state, catalog.files(name)):
            # No damage: the trainer pruned or replaced it under us.
            catalog, faults = now, {}
            waiting = [each for each in now.candidates if each not in good]
            continue
        faults[name] = verdict.fault
        on_damage(name)
        _warn(remember, f"The checkpoint {name} in {where} is damaged: {verdict.fault}")
    if faults and not good:
        listing = "".join(f"\n  {name}: {fault}" for name, fault in faults.items())
        raise CheckpointCorruptError(
            f"No checkpoint in {where} can be read:{listing}\nNothing was deleted. Put back a good copy, or "
            "use another directory to start afresh."
        )


def examine(
    catalog: Catalog,
    name: str,
    scratch: Scratch,
    progress: Callable[[int, int], None] | None = None,
    keys: Collection[str] | None = None,
) -> Verdict:
    """Reads the checkpoint through, or its `keys`, after downloading it if it is remote."""
    holder, name = catalog.holder(name)
    prefix = posixpath.join(holder.store.url, name)
    missing = holder.missing_files(name, in_part=keys is not None)
    if missing is not None:
        return Verdict(prefix, missing, is_missing=True)
    folder = None

    def verify() -> Verdict:
        try:
            with contextlib.closing(open_checkpoint(prefix)) as reader:
                reader.verify(progress, keys)
        except BundleError as error:
            fault = str(error).replace(os.path.dirname(prefix) + os.sep, "")
            return Verdict(prefix, fault, isinstance(error, MissingFileError))
        return Verdict(prefix)

    try:
        if is_url(prefix):
            folder = _download(holder, name, scratch)
            prefix = os.path.join(folder, name)
        # A disk that fails to answer says nothing against the checkpoint.
        verdict = holder.store.attempt("read", name, verify)
    except FileNotFoundError:
        verdict = Verdict(prefix, "one of its files has gone.", is_missing=True)
    if folder is not None and verdict.fault is None:
        _keep_download(catalog.store.url, folder)
    elif folder is not None:
        shutil.rmtree(folder, ignore_errors=True)
    return verdict


def literal(prefix: str, scratch: Scratch) -> str:
    """A name for a local checkpoint with none of the characters that TensorFlow takes for a pattern."""
    if is_url(prefix) or not _GLOB_CHARACTERS.search(prefix):
        return prefix
    folder, name = os.path.split(os.path.abspath(prefix))
    scratch.prepare()
    if not _GLOB_CHARACTERS.search(name) or "?????" in name:
        alias = scratch.path("link", folder)
        _link(folder, alias)
        return os.path.join(alias, name)
    alias = os.path.join(scratch.path("links", (folder, name)), _GLOB_CHARACTERS.sub("_", name))
    os.makedirs(os.path.dirname(alias), exist_ok=True)
    for entry in LocalStore(folder).list():
        if entry.name.startswith(name):
            _link(os.path.join(folder, entry.name), alias + entry.name[len(name) :])
    return alias


def _link(target: str, alias: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.symlink(target, alias)


def examine_once(catalog: Catalog, name: str, scratch: Scratch, verifies: bool = True) -> Verdict:
    """`examine`, once for as long as the checkpoint's files stay the same.

    Unless it `verifies`, it only sees that the checkpoint opens, for a caller that checks what it reads.
    """
    key = _identity(catalog, name)
    for known in (_verdicts.get((key, True)), _verdicts.get((key, verifies))):
        if known and (_is_still_there(known.prefix) if known.fault is None else verifies):
            return known
    verdict = examine(catalog, name, scratch, keys=None if verifies else ())
    _note((key, verifies), verdict)
    return verdict


def vouch_for(catalog: Catalog, name: str, prefix: str) -> None:
    """Spares this process the download of what it has just uploaded, if the store would show a change."""
    if all(entry.modified is not None for entry in catalog.files(name)):
        _note((_identity(catalog, name), True), Verdict(prefix))


def _identity(catalog: Catalog, name: str) -> object:
    version: object = catalog.state.times.get(name) if catalog.state else None
    holder, name = catalog.holder(name)
    files = tuple(holder.files(name))
    if version is None and holder.has_index(name) and files[-1].modified is None:
        with contextlib.suppress(FileNotFoundError):
            version = hash(holder.store.read(name + INDEX))
    return holder.store.url, name, files, version


def _is_still_there(prefix: str) -> bool:
    return os.path.exists(prefix + INDEX) or os.path.exists(prefix.replace("?????", "00000"))


def _warn(once: bool, message: str) -> None:
    if not (once and message in _verdicts):
        logger.warning("%s", message)
    _note(message, Verdict(""))


def _note(key: object, verdict: Verdict) -> None:
    with _lock:
        _verdicts[key] = verdict
        while len(_verdicts) > _VERDICTS_KEPT:
            _verdicts.popitem(last=False)


def _download(holder: Folder, name: str, scratch: Scratch) -> str:
    scratch.prepare()
    folder = scratch.path("download", uuid.uuid4())
    try:
        for entry in holder.files(name):
            holder.store.download(entry.name, os.path.join(folder, entry.name))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def _keep_download(url: str, folder: str) -> None:
    with _lock:
        kept = _downloads[f"{os.getpid()} {url}"]
        kept.append(folder)
        while len(kept) > _DOWNLOADS_KEPT:
            shutil.rmtree(kept.popleft(), ignore_errors=True)


def drop_download(url: str, prefix: str) -> None:
    """Frees a download early. Any other prefix is left alone."""
    with _lock, contextlib.suppress(ValueError):
        _downloads[f"{os.getpid()} {url}"].remove(os.path.dirname(prefix))
        shutil.rmtree(os.path.dirname(prefix), ignore_errors=True)
