"""A save is cut at each storage operation in turn."""

import contextlib
import itertools
import os
import re
import uuid

import pytest
from hypothesis import HealthCheck, given, settings, strategies

from resilient_tf.checkpoint.directory import RunDirectory
from resilient_tf.errors import CheckpointDirUnreachableError
from resilient_tf.runtime.compat import tf
from resilient_tf.storage import local
from resilient_tf.storage.stores import open_store
from tests.stores import BareFileSystem

from .support import DATA, chief, names, options, resumed, retention, save, steps, stock_run, value_at


class Killed(BaseException):
    """Not an `Exception`, so that nothing retries or tidies up."""


@contextlib.contextmanager
def killed_at(change):
    """Lets that many changes to any store through, then nothing. Yields a list that is true if it fired."""
    fired, count = [], itertools.count()

    def tick(operation, path):
        if operation in ("create", "write", "remove") and next(count) >= change:
            fired.append(path)
            raise Killed

    def guarded(function):
        def call(*paths, **keywords):
            tick("write", paths[-1])
            return function(*paths, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(BareFileSystem, "before", tick)
        patch.setattr(os, "replace", guarded(os.replace))
        patch.setattr(os, "remove", guarded(os.remove))
        yield fired


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(local, "_flush", lambda path: None)


def assert_no_debris(url):
    checkpoints = {name[: -len(".index")] for name in names(url) if name.endswith(".index")}
    whole = {name + suffix for name in checkpoints for suffix in (".index", DATA, ".meta")}
    ours = re.compile(r"checkpoint|set-aside|\.resilient_tf\.checkpoint\.\w+")
    assert {name for name in names(url) if not ours.fullmatch(name)} == whole


@pytest.mark.parametrize("kind", ["plain", pytest.param("url", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("before", "step"), [((), 1), ((1,), 2), ((1,), 1)], ids=["first", "next", "same name"]
)
def test_a_save_that_dies_anywhere(kind, before, step, tmp_path, bare_url):
    for change in itertools.count():
        url = f"{tmp_path if kind == 'plain' else bare_url}/{change}"
        directory = chief(url)
        for each in before:
            save(directory, each, keep=1, meta_graph=b"graph")
        with killed_at(change) as fired:
            save(directory, step, value=99, keep=1, meta_graph=b"graph")
        allowed = {99, before[-1] if before else None} if fired else {99}
        assert resumed(url) in allowed
        successor = chief(url)
        assert resumed(url) in allowed
        assert_no_debris(url)
        assert value_at(save(successor, step, value=100, keep=1, meta_graph=b"graph")) == resumed(url) == 100
        assert_no_debris(url)
        if not fired:
            break
    assert change > 8 and steps(url) == [step]


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2], ids=["same name", "next"])
def test_a_save_that_is_refused_at_any_operation(step, bare_url):
    for refused in itertools.count():
        url, count, reported = f"{bare_url}/{refused}", itertools.count(), None
        directory = chief(url)
        save(directory, 1, keep=1, meta_graph=b"graph")

        def refuse(*_, count=count, refused=refused):
            if next(count) == refused:
                raise PermissionError("Forbidden")

        BareFileSystem.before = refuse
        with contextlib.suppress(CheckpointDirUnreachableError):
            reported = save(directory, step, value=99, keep=1, meta_graph=b"graph")
        BareFileSystem.before = None
        assert resumed(url) in ({99} if reported else {1, 99})
        save(directory, 3, keep=1, meta_graph=b"graph")
        assert resumed(url) == 3
        assert_no_debris(url)
        if next(count) <= refused:
            break
    assert refused > 25


def test_a_chief_that_dies_anywhere_leaves_a_usable_working_copy(machine, bare_url):
    for change in itertools.count():
        typed, root = machine(f"pod{change}"), f"{bare_url}/{change}"
        directory = chief(typed, root=root)
        save(directory, 1, keep=1)
        with killed_at(change) as fired:
            save(directory, 2, keep=1)
        best = next(chief(typed, root=root).checkpoints())
        assert best.prefix == str(typed / best.name) and set(steps(typed)) <= set(steps(f"{root}/train"))
        assert value_at(best.prefix) == resumed(f"{root}/train")
        if not fired:
            break
    assert change > 15 and best.step == 2


def test_an_import_that_dies_anywhere_is_done_again(machine, bare_url, tmp_path):
    stock_run(str(tmp_path / "stock"), 1, 2)
    for change in itertools.count():
        typed, root = machine(f"pod{change}"), f"{bare_url}/{change}"
        for name in names(tmp_path / "stock"):
            open_store(tmp_path / "stock").download(name, str(typed / name))
        with killed_at(change) as fired:
            chief(typed, root=root)
        chief(typed, root=root)
        assert resumed(f"{root}/train") == 2 and steps(f"{root}/train") == [1, 2]
        if not fired:
            break
    assert change > 12


@pytest.mark.slow
def test_starting_afresh_that_dies_anywhere_loses_nothing(bare_url):
    for change in itertools.count():
        url = f"{bare_url}/{change}"
        directory = chief(url)
        save(directory, 1, 2)
        with killed_at(change) as fired:
            directory.start_afresh()
        successor = chief(url)
        if successor.record().has_checkpoints:
            assert successor.record().stamp.run_name == "run"
            successor.start_afresh()
        assert steps(url) == []
        assert [1, 2] in [steps(f"{url}/set-aside/{aside}") for aside in names(url, "set-aside")]
        if not fired:
            break
    assert change > 10


@pytest.mark.parametrize("kind", ["plain", pytest.param("url", marks=pytest.mark.slow)])
@settings(
    derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
@given(
    saves=strategies.lists(
        strategies.tuples(
            strategies.integers(0, 2),  # Steps since the last save.
            strategies.integers(1, 3),  # How many to keep.
            strategies.none() | strategies.integers(0, 40),  # When to die.
        ),
        min_size=3,
        max_size=8,
    )
)
def test_any_sequence_of_saves_crashes_and_restarts(kind, saves, tmp_path, bare_url):
    url = f"{tmp_path if kind == 'plain' else bare_url}/{uuid.uuid4().hex}"
    directory, step, committed = chief(url), 0, 0
    for serial, (advance, keep, change) in enumerate(saves, start=1):
        step += advance
        with killed_at(float("inf") if change is None else change) as fired:
            save(directory, step, value=serial, keep=keep, meta_graph=b"graph")
            committed = serial
        if fired:
            directory = chief(url)
        assert committed <= (resumed(url) or 0) <= serial
        assert_no_debris(url)


def test_a_checkpoint_that_no_list_names_survives_a_crash_in_its_replacement(tmp_path):
    for change in itertools.count():
        folder = tmp_path / str(change)
        directory = chief(folder)
        save(directory, 1, base="best")
        save(directory, 2)
        with killed_at(change) as fired:
            save(directory, 1, base="best", value=99)
        chief(folder)
        assert value_at(folder / "best-1") in ({1, 99} if fired else {99})
        assert not [name for name in names(folder) if "spare" in name]
        if not fired:
            break
    assert change > 8


@pytest.mark.parametrize("by_the_script", [False, True])
def test_a_saver_that_resumes_before_the_repair_lists_and_prunes_real_names(tmp_path, by_the_script):
    """A Supervisor opens its session before it takes the directory over."""
    spares = 0
    for change in itertools.count():
        folder = tmp_path / str(change)
        directory = chief(folder)
        save(directory, 1, keep=2)
        with killed_at(change) as fired:
            save(directory, 1, value=99, keep=2)
        found = tf.train.get_checkpoint_state(str(folder)).all_model_checkpoint_paths
        spares += "spare" in found[-1]
        successor = RunDirectory(folder, options())
        chief.opened.append(successor)
        successor.retentions = {}
        retention(successor)
        if by_the_script:
            successor.retentions["model.ckpt"][0].recover_last_checkpoints(found)
        for step in (2, 3):
            save(successor, step, keep=2)
            listed = tf.train.get_checkpoint_state(str(folder)).all_model_checkpoint_paths
            assert list(map(os.path.basename, listed)) == [f"model.ckpt-{step - 1}", f"model.ckpt-{step}"]
            assert steps(folder) == [step - 1, step]
        if not fired:
            break
    assert spares
