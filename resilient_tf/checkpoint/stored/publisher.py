"""Every change to a directory's checkpoints, in an order that a crash can cut anywhere."""

from __future__ import annotations

import dataclasses
import posixpath
import time
from typing import Callable, Collection, Iterable, Mapping

from ...errors import CheckpointDirUnreachableError
from ...log import logger
from ...storage.base import PARTIAL_PREFIX
from ...storage.patient import PatientStore
from ...storage.redaction import redact
from . import position_files
from .catalog import Catalog
from .journal import Journal
from .names import (
    DEFAULT_STATE_FILE,
    INDEX,
    PRIVATE_PREFIX,
    bundle_of,
    check_plain,
    new_set_aside_folder,
    prefix_of,
    spare_for,
    step_of,
    without_spare,
)
from .notes import JOURNAL
from .retention import Decision, Retention, with_exceptions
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
    stamp: Stamp | None
    retention: Retention
    finite: bool = True
    is_whole: bool = True
    """Whether it holds all that the run restores, and so takes the place of every older capture."""
    meta_graph: bytes | None = None
    meta_suffix: str = "meta"
    write_state: bool = True
    positions: bytes | None = None

    def __post_init__(self) -> None:
        check_plain(self.name, "The checkpoint's name")


class Publisher:
    """Writes for one chief. `check_owner` raises once the directory is another's."""

    def __init__(
        self, store: PatientStore, state_file: str, check_owner: Callable[[], None] = lambda: None
    ) -> None:
        self._store = store
        self._state_file = state_file
        self._check_owner = check_owner
        self._journal = Journal()
        self.staging_folder = f"{PRIVATE_PREFIX}{state_file}.staging"

    def publish(self, source: Source | None, commit: Commit, damaged: Collection[str] = ()) -> None:
        """If it raises, what `checkpoint` names is still whole.

        With no `source`, the files are in place already.
        """
        catalog, name, now = self.sweep(), commit.name, round(time.time(), 3)
        before = catalog.state or State()
        decision = commit.retention.decide(before, name, now) if commit.write_state else None
        after, doomed = self._plan(catalog, commit, decision, damaged, now) if decision else (before, [])
        intent = dataclasses.replace(self._journal, pruning=tuple(doomed), meta_suffix=commit.meta_suffix)
        if source is not None:
            self._keep_evidence(catalog, name, {*damaged, *_abandoned(catalog)}, commit.write_state)
            intent = dataclasses.replace(intent, writing={name: source.sizes[INDEX]})
            if catalog.has_index(name):
                source, intent = self._put_spare(catalog, source, commit, intent)
        self._note(dataclasses.replace(intent, next=after if after.names else None))
        goes_by_spare = spare_for(name) in intent.writing and name in after.names
        if goes_by_spare:
            self._write_state(after.naming(spare_for(name), instead_of=name))
        if source is not None:
            self._put(catalog, source, name, commit)
        if decision or goes_by_spare:
            self._write_state(after)
        if decision:
            commit.retention.settle(before, name, now, decision)
        try:
            self._delete(catalog.again(), intent.pruning)
            self._note(self._journal.at_rest(after if after.names else self._journal.state))
        except CheckpointDirUnreachableError as error:
            logger.warning("%s is committed, and pruning is left to the next commit. %s", name, error)

    def sweep(self) -> Catalog:
        """Finishes or clears what the journal says an unfinished commit left. Returns what is there then."""
        self._check_owner()
        catalog = self._catalog()
        journal = self._journal
        if catalog.is_outdated:
            assert catalog.state is not None
            self._write_state(catalog.state)
        if not (journal.writing or journal.next):
            return catalog
        catalog = self._finish_replacing(catalog)
        newest = catalog.state.newest if catalog.state else None
        # Format 1 has no `next`. There, what the commit doomed stays listed until it has landed.
        has_landed = newest is not None and (journal.next is None or newest == journal.next.newest)
        spares = [name for name in journal.writing if without_spare(name) != name]
        self._delete(catalog, [*catalog.half_written(), *(journal.pruning if has_landed else spares)])
        if journal.next and not has_landed:
            self._journal = self._journal.doubting(journal.next)
        is_ours = catalog.state is not None and catalog.state.committed is not None
        self._note(self._journal.at_rest(catalog.state if is_ours else journal.state))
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
        state = catalog.state or State()
        names = {*catalog.candidates, *state.names, *state.times}
        if self._state_file == DEFAULT_STATE_FILE:
            # A fallback would take whatever numbered checkpoint stays for part of the new run.
            names.update(catalog.numbered)
        names -= catalog.listed_elsewhere()
        files = [entry.name for name in names for entry in reversed(catalog.files(name))]
        files += [each for each in map(position_files.filename, names) if each in catalog.entries]
        # These go last, so that after a crash they still tell whose run this was.
        last = (self._state_file, JOURNAL.filename(self._state_file))
        files += [name for name in last if name in catalog.entries]
        if not files:
            return None
        folder = self._copy_aside(files)
        for filename in files:
            self._store.remove(filename)
        return folder

    def roll_back(self, name: str) -> None:
        """Makes `name` the newest. What came after it stays, unlisted."""
        catalog = self._catalog()
        before = catalog.state or State()
        if catalog.junk:
            self._copy_aside([self._state_file])
        if name in before.names:
            older = before.names[: before.names.index(name)]
        else:
            older = tuple(each for each in before.names if (step_of(each) or 0) < (step_of(name) or 0))
        # No checkpoint is called "", so the file reads as edited until the next commit.
        after = dataclasses.replace(before, newest=name, listed=(*older, name), committed="")
        given_up = (before.abandoned | set(before.names)).difference(after.names)
        # This also calls off any pruning that a killed chief left undone.
        self.replace_state(dataclasses.replace(after, abandoned=given_up, extra=before.extra - {name}))

    def replace_state(self, state: State) -> None:
        """Changes no checkpoint."""
        self._note(self._journal.at_rest(state))
        self._write_state(state)

    def _plan(
        self, catalog: Catalog, commit: Commit, decision: Decision, damaged: Collection[str], now: float
    ) -> tuple[State, list[str]]:
        before, name = catalog.state or State(), commit.name

        def still_there(names: Iterable[str]) -> frozenset[str]:
            return frozenset(each for each in names if each != name and catalog.files(each))

        stamp = commit.stamp
        if stamp is not None and not commit.is_whole:
            same_run = before.stamp is not None and before.stamp.run_id == stamp.run_id
            stamp = dataclasses.replace(stamp, serial=before.stamp.serial if before.stamp and same_run else 0)
        is_extra = commit.retention.is_extra and (name in before.extra or not catalog.has_index(name))
        after = State(
            name,
            stamp=stamp,
            committed=name,
            times={**{each: before.times[each] for each in sorted(still_there(before.times))}, name: now},
            non_finite=still_there(before.non_finite) | ({name} if not commit.finite else set()),
            extra=still_there(before.extra) | ({name} if is_extra else set()),
            abandoned=still_there(_abandoned(catalog)),
        )
        decision = _without_former_spares(decision, catalog, name)
        sound = [each for each in decision.listed if each == name or each not in damaged]
        after, doomed = with_exceptions(
            after,
            decision._replace(listed=sound),
            {*damaged, *after.abandoned},
            lambda extra: commit.is_whole or prefix_of(extra) == prefix_of(name),
        )
        return after, sorted(set(doomed) - catalog.listed_elsewhere()) if doomed else []

    def _put_spare(
        self, catalog: Catalog, source: Source, commit: Commit, intent: Journal
    ) -> tuple[Source, Journal]:
        """A checkpoint is replaced only once its successor is whole in the store, under another name."""
        spare = spare_for(commit.name)
        writing = {spare: source.sizes[INDEX]}
        self._note(dataclasses.replace(intent, writing=writing, pruning=(spare,)))
        self._put(catalog, source, spare, commit)
        intent = dataclasses.replace(
            intent, writing={**intent.writing, **writing}, pruning=(*intent.pruning, spare)
        )
        return copies_of(self._store, spare, source.sizes), intent

    def _finish_replacing(self, catalog: Catalog) -> Catalog:
        """Gives a checkpoint that a crash left under its spare name its own."""
        state, torn = catalog.state or State(), catalog.half_written()
        for name in self._journal.writing:
            spare = spare_for(name)
            if (
                spare in self._journal.writing
                and spare not in torn
                and (spare in state.names or name in torn)
            ):
                self._remove_files(catalog, name, None)
                for entry in catalog.files(spare):
                    self._store.copy(entry.name, name + entry.name[len(spare) :])
                if spare in state.names:
                    facts = dataclasses.replace(
                        state, committed=state.committed and without_spare(state.committed)
                    )
                    renamed = state.naming(name, instead_of=spare).with_facts_of(facts)
                    self._note(dataclasses.replace(self._journal, next=renamed))
                    self._write_state(renamed)
                return catalog.again()
        return catalog

    def _keep_evidence(self, catalog: Catalog, name: str, evidence: Collection[str], lists: bool) -> None:
        """Copies what the commit is about to overwrite, if that is damaged or was rolled back."""
        files = [self._state_file] if catalog.junk and lists else []
        if name in evidence:
            files += [entry.name for entry in catalog.files(name)]
        if files:
            folder = redact(self._copy_aside(files))
            logger.warning("Kept a copy of %s in %s before replacing it.", ", ".join(files), folder)

    def _copy_aside(self, files: Iterable[str]) -> str:
        folder = new_set_aside_folder()
        for filename in files:
            self._store.copy(filename, posixpath.join(folder, filename))
        return self._store.locate(folder)

    def _put(self, catalog: Catalog, source: Source, name: str, commit: Commit) -> None:
        self._remove_files(catalog, name, None)
        if commit.meta_graph is not None:
            self._store.write(f"{name}.{commit.meta_suffix}", commit.meta_graph)
        for suffix in sorted(source.sizes, key=lambda suffix: suffix == INDEX):
            self._check_owner()
            source.put(suffix, name + suffix)
        if commit.positions is not None and commit.is_whole:
            position_files.write(self._store, name, commit.positions)

    def _catalog(self) -> Catalog:
        catalog = Catalog(self._store, self._state_file)
        self._journal = catalog.journal
        if catalog.state is not None and catalog.state.committed is not None:
            self._journal = dataclasses.replace(catalog.journal, state=catalog.state)
        return catalog

    def _write_state(self, state: State) -> None:
        def write() -> None:
            try:
                self._store.direct.write(self._state_file, state.encode())
            except Exception:
                self._journal = self._journal.doubting(state)
                raise

        self._check_owner()
        self._store.attempt("write", self._state_file, write)

    def _note(self, journal: Journal) -> None:
        self._journal = journal
        journal.write(self._store, self._state_file)

    def _delete(self, catalog: Catalog, names: Iterable[str]) -> None:
        for name in set(names).difference((catalog.state or State()).names):
            self._remove_files(catalog, name, f"{name}.{self._journal.meta_suffix}")

    def _remove_files(self, catalog: Catalog, name: str, meta_graph: str | None) -> None:
        """The index goes first, so that no reader takes the rest for a checkpoint. V1 files are not ours."""
        files = [entry.name for entry in reversed(catalog.files(name)) if bundle_of(entry.name)]
        files += [
            each for each in (meta_graph, position_files.filename(name)) if each and each in catalog.entries
        ]
        if files:
            self._check_owner()
        for filename in files:
            self._store.remove(filename)


def _without_former_spares(decision: Decision, catalog: Catalog, saving: str) -> Decision:
    """A Saver may have taken its list from `checkpoint` before a spare there was given its real name."""
    in_the_file = catalog.state.names if catalog.state else ()

    def real(name: str) -> str:
        is_gone = name != saving and not catalog.files(name)
        return without_spare(name) if is_gone and without_spare(name) in in_the_file else name

    listed = list(dict.fromkeys(map(real, reversed(decision.listed))))[::-1]
    expired = [each for each in map(real, decision.expired) if each not in listed]
    return decision._replace(listed=listed, expired=expired)


def _abandoned(catalog: Catalog) -> set[str]:
    """Those that a rollback has given up, by our command or by an edit of the file."""
    state = catalog.state or State()
    later = set(state.names).difference(state.history)
    if state.edited:
        step, prefix = step_of(state.newest) or 0, prefix_of(state.newest)
        later.update(
            each for each in catalog.numbered if prefix_of(each) == prefix and (step_of(each) or 0) > step
        )
    return later | state.abandoned


def copies_of(store: PatientStore, prefix: str, sizes: Mapping[str, int]) -> Source:
    """A source that is in the store already."""
    return Source(sizes, lambda suffix, filename: store.copy(prefix + suffix, filename))
