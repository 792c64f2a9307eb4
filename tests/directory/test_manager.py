"""The order of commits, and what may take the place of what."""

import threading

import pytest

from resilient_tf.checkpoint import manager as manager_module
from resilient_tf.checkpoint.directory import Commit, Stamp
from resilient_tf.checkpoint.manager import CheckpointManager, Request, SkippedError, Urgency
from resilient_tf.checkpoint.managers import Managers
from resilient_tf.checkpoint.stored import place
from tests.stores import BareFileSystem

from .support import DATA, chief, options, resumed, retention, steps, write_bundle


@pytest.fixture(autouse=True)
def _no_patience(monkeypatch):
    monkeypatch.setattr(manager_module, "_BRIEF_SECS", 0)


@pytest.fixture
def save(tmp_path):
    def queue(manager, step, urgency=Urgency.SCHEDULED, base="model.ckpt", is_whole=True):
        name, source, directory = f"{base}-{step}", tmp_path / f"source-{base}-{step}", manager.directory
        write_bundle(source, step)

        def write(is_newest):
            kept = retention(directory, base)
            return directory.commit(
                str(source), Commit(name, Stamp("run", None, step), kept, write_state=is_newest)
            )

        return manager.save(Request(name, step, base, urgency, is_whole, write))

    return queue


@pytest.fixture
def stalled(bare_url, save, monkeypatch):
    """A manager whose upload of step 1 has stalled, and the function that lets it go on."""
    monkeypatch.setattr(place, "DEADLINE_SECS", 1800)
    directory = chief(bare_url, give_up_after_secs=1800)
    manager, began, release = CheckpointManager(directory), threading.Event(), threading.Event()

    def stall(operation, path):
        if operation == "write" and path.endswith("-1" + DATA):
            began.set()
            release.wait()

    BareFileSystem.before = stall
    manager.first = save(manager, 1)
    assert began.wait(30)
    yield manager, release.set
    release.set()
    assert manager.wait(30)


def test_a_scheduled_save_gives_way_only_to_a_later_one_of_its_series(stalled, save, bare_url, folder):
    manager, release = stalled
    second, other_series = save(manager, 2), save(manager, 3, base="best")
    elsewhere = save(CheckpointManager(chief(folder)), 4)
    assert elsewhere.result(30) == str(folder / "model.ckpt-4") and not second.done()
    last = save(manager, 5)
    assert isinstance(second.exception(30), SkippedError)
    release()
    assert last.result(30) and other_series.result(30)
    assert (steps(bare_url), resumed(bare_url)) == ([1, 3, 5], 5)


def test_the_last_save_neither_waits_behind_an_upload_nor_is_overtaken_by_it(stalled, save, bare_url):
    manager, release = stalled
    queued, awaited = save(manager, 2), save(manager, 3, Urgency.AWAITED, base="best")
    assert save(manager, 4, Urgency.LAST).result(30).endswith("model.ckpt-4")
    assert all(isinstance(each.exception(30), SkippedError) for each in (manager.first, queued))
    release()
    assert awaited.result(30) and manager.wait(30)
    assert (steps(bare_url), resumed(bare_url)) == ([3, 4], 4)


@pytest.mark.parametrize("state_file", ["checkpoint", "another"])
def test_the_last_save_goes_ahead_of_another_savers_upload(bare_url, save, monkeypatch, state_file):
    monkeypatch.setattr(place, "DEADLINE_SECS", 1800)
    managers = {name: CheckpointManager(chief(bare_url, name)) for name in {"checkpoint", state_file}}
    began, release = threading.Event(), threading.Event()

    def stall(operation, path):
        if operation == "write" and path.endswith("best-1" + DATA):
            began.set()
            release.wait()

    BareFileSystem.before = stall
    best = save(managers[state_file], 1, Urgency.AWAITED, base="best", is_whole=False)
    try:
        assert began.wait(30)
        assert save(managers["checkpoint"], 2, Urgency.LAST).result(30) and not best.done()
    finally:
        release.set()
    assert best.result(30) and (steps(bare_url), resumed(bare_url)) == ([1, 2], 2)


def test_an_older_capture_is_never_named_the_newest(folder, save):
    manager = CheckpointManager(chief(folder))
    save(manager, 5).result(30)
    assert isinstance(save(manager, 4, Urgency.LAST).exception(30), SkippedError)
    save(manager, 7, base="part", is_whole=False).result(30)
    assert save(manager, 6, Urgency.LAST).result(30) and resumed(folder) == 6


def test_only_a_later_commit_of_its_own_series_clears_a_failure(folder, tmp_path, save):
    managers = Managers(chief(folder), options())
    (main,) = managers
    other = CheckpointManager(chief(tmp_path / "other"))
    main.note_failure("model.ckpt", 5)
    for outcome in (save(other, 9), save(main, 3), save(main, 8, base="best")):
        outcome.result(30)
    assert main.failed_series == ["model.ckpt"]
    save(main, 10).result(30)
    assert main.failed_series == []


def test_each_spelling_of_a_directory_has_the_same_manager(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    managers = Managers(None, options())
    opened = {managers.open(each, "checkpoint") for each in ("run", "./run/", str(tmp_path / "run"))}
    assert len(opened) == len(list(managers)) == 1
