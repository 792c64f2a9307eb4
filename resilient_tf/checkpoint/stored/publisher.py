"""Every change to a directory's checkpoints, in an order that a crash can cut anywhere."""

from __future__ import annotations

import dataclasses
import posixpath
import time
import uuid
from typing import Callable, Container, Iterable, Mapping

from ...errors import CheckpointDirUnreachableError
from ...log import logger
from ...storage.base import PARTIAL_PREFIX
from ...storage.patient import PatientStore
from ...storage.redaction import redact
from .catalog import Catalog
from .names import DEFAULT_STATE_FILE, INDEX, PRIVATE_PREFIX, SET_ASIDE, spare_for, step_of
from .notes import JOURNAL
from .retention import Retention, after_commit
from .state import Stamp, State


@dataclasses.dataclass(frozen=True)
class Source:
    """A whole checkpoint that is waiting to be published."""

    sizes: Mapping[str, int]
    """The size of each file, by what follows the prefix in its name."""
    put: Callable[[str, str], None]
    """Stores the file with this suffix under this file name."""


@dataclasses.dataclass(frozen=True)
class Commit:
    name: str
    stamp: Stamp
    retention: Retention
    finite: bool = True
    meta_graph: bytes | None = None
    meta_suffix: str = "meta"
    write_state: bool = True


class Publisher:
    """Writes for one chief. `check_owner` raises once the directory is another's."""

    def __init__(
        self, store: PatientStore, state_file: str, check_owner: Callable[[], None] = lambda: None
    ) -> None:
        self._store = store
        self._state_file = state_file
        self._check_owner = check_owner
        self.staging_folder = f"{PRIVATE_PREFIX}{state_file}.staging"

    def publish(self, source: Source, commit: Commit, damaged: Container[str] = ()) -> State:
        """Returns the state that it left. If it raises, what `checkpoint` names is still whole."""
        catalog, name = self.sweep(), commit.name
        before = catalog.state or State()
        after: State = before
        doomed: list[str] = []
        if commit.write_state:
            after, doomed = after_commit(
                before,
                name,
                commit.stamp,
                commit.retention,
                finite=commit.finite,
                now=time.time(),
                damaged=damaged,
            )
            self._keep_evidence(catalog, name, damaged)
        if doomed:
            doomed = sorted(set(doomed) - catalog.listed_elsewhere())
        spares = [spare_for(name)] if name in before.names else []
        self._journal(
            catalog.state,
            writing=dict.fromkeys([name, *spares], source.sizes[INDEX]),
            pruning=doomed + spares,
            meta_suffix=commit.meta_suffix,
        )
        for spare in spares:
            self._put(catalog, source, spare, commit)
            self._write_state(after.renamed(name, spare))
            source = copies_of(self._store, spare, source.sizes)
        self._put(catalog, source, name, commit)
        if commit.write_state or spares:
            self._write_state(after)
        try:
            self._delete(catalog.again(), doomed + spares, commit.meta_suffix)
            self._journal(after if after.names else None)
        except CheckpointDirUnreachableError as error:
            logger.warning("%s is committed, and pruning is left to the next commit. %s", name, error)
        return after

    def sweep(self) -> Catalog:
        """Clears what the journal says an unfinished commit left. Returns what is there afterwards."""
        self._check_owner()
        catalog = Catalog(self._store, self._state_file)
        journal = catalog.journal()
        if not journal.get("writing"):
            return catalog
        # Without a list, nothing shows that the commit which doomed them ever landed.
        doomed = journal["pruning"] if catalog.state else []
        self._delete(catalog, [*catalog.half_written(), *doomed], journal["meta_suffix"])
        self._journal(catalog.state)
        return catalog.again()

    def clear_debris(self) -> Catalog:
        """`sweep`, and also the temporary files that only a killed process leaves."""
        catalog = self.sweep()
        for filename in catalog.entries:
            if filename.startswith(PARTIAL_PREFIX):
                self._store.remove(filename)
        self._store.remove_folder(self.staging_folder)
        return catalog

    def set_all_aside(self) -> str | None:
        """Moves every checkpoint of this `checkpoint` file into a new folder. Returns that, if any."""
        catalog = self.sweep()
        names = {*catalog.candidates, *(catalog.state or State()).names}
        if self._state_file == DEFAULT_STATE_FILE:
            # A scan would take whatever numbered checkpoint stays for part of the new run.
            names.update(catalog.numbered)
        names -= catalog.listed_elsewhere()
        files = [entry.name for name in names for entry in reversed(catalog.files(name))]
        # The `checkpoint` file goes last, so that after a crash it still tells whose run this was.
        files += [self._state_file] if self._state_file in catalog.entries else []
        if not files:
            return None
        folder = self._copy_aside(files)
        JOURNAL.remove(self._store, self._state_file)
        for filename in files:
            self._store.remove(filename)
        return folder

    def roll_back(self, catalog: Catalog, name: str) -> None:
        """Makes `name` the newest. What came after it stays, unlisted."""
        before = catalog.state or State()
        if catalog.is_junk:
            self._copy_aside([self._state_file])
        if name in before.names:
            older = before.names[: before.names.index(name)]
        else:
            older = tuple(each for each in before.names if (step_of(each) or 0) < (step_of(name) or 0))
        # No checkpoint is called "", so the file reads as edited until the next commit.
        after = dataclasses.replace(before, newest=name, names=(*older, name), committed="")
        self._write_state(after)
        self._journal(after)  # This also calls off any pruning that a killed chief left undone.

    def _keep_evidence(self, catalog: Catalog, name: str, damaged: Container[str]) -> None:
        """Copies what the commit is about to overwrite, unless that is a sound checkpoint of this run."""
        files = [self._state_file] if catalog.is_junk else []
        if name in damaged or (catalog.has_index(name) and name not in (catalog.state or State()).history):
            files += [entry.name for entry in catalog.files(name)]
        if files:
            folder = redact(self._copy_aside(files))
            logger.warning("Kept a copy of %s in %s before replacing it.", ", ".join(files), folder)

    def _copy_aside(self, files: Iterable[str]) -> str:
        when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        folder = posixpath.join(SET_ASIDE, f"{when}-{uuid.uuid4().hex[:6]}")
        for filename in files:
            self._store.copy(filename, posixpath.join(folder, filename))
        return self._store.locate(folder)

    def _put(self, catalog: Catalog, source: Source, name: str, commit: Commit) -> None:
        self._remove_files(catalog, name)
        if commit.meta_graph is not None:
            self._store.write(f"{name}.{commit.meta_suffix}", commit.meta_graph)
        for suffix in sorted(source.sizes, key=lambda suffix: suffix == INDEX):
            self._check_owner()
            source.put(suffix, name + suffix)

    def _write_state(self, state: State) -> None:
        self._check_owner()
        self._store.write(self._state_file, state.encode())

    def _journal(self, state: State | None, **intent: object) -> None:
        text = state.encode().decode() if state else ""
        JOURNAL.write(self._store, self._state_file, state=text, **intent)

    def _delete(self, catalog: Catalog, names: Iterable[str], meta_suffix: str) -> None:
        for name in set(names).difference((catalog.state or State()).names):
            self._remove_files(catalog, name)
            if meta_suffix != "meta" and f"{name}.{meta_suffix}" in catalog.entries:
                self._store.remove(f"{name}.{meta_suffix}")

    def _remove_files(self, catalog: Catalog, name: str) -> None:
        """The index goes first, so that no reader takes the rest for a checkpoint."""
        if catalog.files(name):
            self._check_owner()
        for entry in reversed(catalog.files(name)):
            self._store.remove(entry.name)


def copies_of(store: PatientStore, prefix: str, sizes: Mapping[str, int]) -> Source:
    """A source that is in the store already."""
    return Source(sizes, lambda suffix, filename: store.copy(prefix + suffix, filename))
