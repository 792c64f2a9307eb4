"""With a root, each machine's view of the directory behaves like one shared disk."""

import errno
import os
import shutil
import time

import pytest

from resilient_tf.checkpoint import sharing
from resilient_tf.checkpoint.directory import RunDirectory
from resilient_tf.checkpoint.lookup import latest_checkpoint, local_prefix
from resilient_tf.checkpoint.stored import first_fetch, mirror, sync
from resilient_tf.runtime.process import process
from resilient_tf.storage.stores import open_store

from .support import chief, names, options, save, steps, stock_run, value_at, write_bundle

EVENTS = "events.out.tfevents.1.host"


def write(path, text):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(text)


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        str(path.relative_to(folder)): path.read_text()
        for path in files
        if not path.name.startswith((".", "model.ckpt", "checkpoint"))
    }


class Machine:
    def __init__(self, folder, directory):
        self.folder, self.directory = folder, directory


@pytest.fixture(params=["local", "bare", "gcs"])
def root(request, tmp_path):
    return (
        str(tmp_path / "root")
        if request.param == "local"
        else request.getfixturevalue(f"{request.param}_url")
    )


@pytest.fixture
def two(machine, root, monkeypatch):
    """A chief that has saved and has an event file, and an evaluator. The test makes their passes."""
    monkeypatch.setattr(mirror.Mirror, "_run", lambda *_: None)
    trainer = Machine(machine("a"), chief(machine("a"), root=root))
    save(trainer.directory, 1)
    write(trainer.folder / EVENTS, "one")
    trainer.directory.sync()
    evaluator = Machine(machine("b"), RunDirectory(machine("b"), options(root=root)))
    evaluator.directory.join(is_chief=True)
    chief.opened.append(evaluator.directory)
    return trainer, evaluator


def settle(*machines):
    for each in (*machines, *machines):
        each.directory.sync()


def test_files_are_written_changed_and_deleted_from_either_side(two):
    trainer, evaluator = two
    write(evaluator.folder / "export" / "1" / "saved_model.pb", "first")
    write(evaluator.folder / "eval" / EVENTS, "loss")
    write(trainer.folder / "best.json", "0.5")
    settle(*two)
    expected = {
        EVENTS: "one",
        f"eval/{EVENTS}": "loss",
        "export/1/saved_model.pb": "first",
        "best.json": "0.5",
    }
    assert tree(trainer.folder) == tree(evaluator.folder) == expected

    write(evaluator.folder / "best.json", "0.25")
    write(evaluator.folder / "export" / "2" / "saved_model.pb", "second")
    shutil.rmtree(evaluator.folder / "export" / "1")
    settle(evaluator, trainer)
    assert tree(trainer.folder) == tree(evaluator.folder)
    assert (trainer.folder / "best.json").read_text() == "0.25"
    assert os.listdir(trainer.folder / "export") == ["2"]


@pytest.mark.parametrize("when", ["between passes", "during a pass"])
@pytest.mark.parametrize("wiped", ["the folder", "its visible files"])
def test_a_wiped_working_copy_is_filled_again_and_costs_the_record_nothing(two, wiped, when, monkeypatch):
    trainer, _ = two
    write(trainer.folder / "export" / "saved_model.pb", "graph")
    settle(trainer)
    before = tree(trainer.folder)
    doomed = [trainer.folder] if wiped == "the folder" else list(trainer.folder.glob("[!.]*"))
    walk = sync.Sync._walk

    def wipe():
        while doomed:
            path = doomed.pop()
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    if when == "between passes":
        wipe()
    monkeypatch.setattr(sync.Sync, "_walk", lambda *arguments: wipe() or walk(*arguments))
    settle(*two)
    assert not doomed
    assert [tree(each.folder) for each in two] == [before, before]


def test_a_record_that_is_wiped_during_a_pass_costs_the_working_copy_nothing(two, monkeypatch):
    trainer, _ = two
    write(trainer.folder / "export" / "saved_model.pb", "graph")
    settle(trainer)
    before, record, walk = tree(trainer.folder), open_store(trainer.directory.url), sync.Sync._walk
    wipes = [lambda: (record.remove(EVENTS), record.remove_folder("export"))]

    def wipe_and_walk(*arguments):
        while wipes:
            wipes.pop()()
        return walk(*arguments)

    monkeypatch.setattr(sync.Sync, "_walk", wipe_and_walk)
    settle(trainer)
    assert not wipes
    assert tree(trainer.folder) == before and record.read("export/saved_model.pb") == b"graph"


def test_a_log_is_never_replaced_by_a_shorter_one(two, root):
    trainer, _ = two
    write(trainer.folder / EVENTS, "x")
    settle(trainer)
    assert open_store(f"{root}/train").read(EVENTS) == b"one"


def test_a_new_pod_appends_to_what_the_last_one_wrote(two, machine, root):
    trainer, _ = two
    write(trainer.folder / "history.csv", "1\n")
    trainer.directory.close()
    successor = chief(machine("c"), root=root)
    with open(machine("c") / "history.csv", "a") as file:
        file.write("2\n")
    successor.close()
    assert open_store(f"{root}/train").read("history.csv") == b"1\n2\n"


def test_a_file_that_two_machines_wrote_loses_neither_version(two, machine, root, caplog):
    trainer, _ = two
    write(trainer.folder / "history.csv", "a long history")
    trainer.directory.close()
    write(machine("c") / "history.csv", "new")
    chief(machine("c"), root=root)
    store = open_store(f"{root}/train")
    (aside,) = names(store.url, "set-aside")
    assert (store.read("history.csv"), store.read(f"set-aside/{aside}/history.csv")) == (
        b"new",
        b"a long history",
    )
    assert "written here and by another task" in caplog.text


def test_a_worker_fetches_neither_logs_nor_large_files(two, machine, root, monkeypatch):
    trainer, _ = two
    monkeypatch.setattr(sync, "SMALL_BYTES", 5)
    write(trainer.folder / "small", "12345")
    write(trainer.folder / "large", "123456")
    settle(trainer)
    worker = RunDirectory(machine("c"), options(root=root))
    worker.join(is_chief=False)
    write(machine("c") / "worker.log", "text")
    worker.close()
    settle(trainer)
    assert set(tree(machine("c"))) == {"small", "worker.log"}
    assert set(tree(trainer.folder)) == {EVENTS, "small", "large", "worker.log"}


@pytest.mark.parametrize(
    ("files", "deleted", "left"),
    [
        (["vocab", "export/graph"], ["vocab", "export"], ["vocab", "export/graph"]),
        (["vocab", "export/graph"], ["export"], ["vocab"]),
        (["flag"], ["flag"], []),
    ],
    ids=["a wipe", "an export", "a lone file"],
)
def test_a_worker_tells_a_wipe_from_a_deletion(two, machine, root, files, deleted, left):
    trainer, _ = two
    for name in files:
        write(trainer.folder / name, "text")
    settle(trainer)
    worker = Machine(machine("c"), RunDirectory(machine("c"), options(root=root)))
    worker.directory.join(is_chief=False)
    chief.opened.append(worker.directory)
    settle(worker)
    for path in map(worker.folder.joinpath, deleted):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    settle(worker, trainer)
    assert set(tree(worker.folder)) == set(tree(trainer.folder)) - {EVENTS} == set(left)


def test_a_look_up_shares_the_directory_until_the_process_ends(two, machine, root):
    two[0].directory.close()
    assert latest_checkpoint(machine("c"), resilience=options(root=root)) == str(
        machine("c") / "model.ckpt-1"
    )
    assert tree(machine("c")) == {EVENTS: "one"}
    write(machine("c") / "result", "0.9")
    sharing.stop_sharing_all()
    assert open_store(f"{root}/train").read("result") == b"0.9"


def test_pretrained_weights_are_not_sent_to_the_root(machine, bare_url):
    stock_run(str(machine("a")), 1)
    write(machine("a") / "vocabulary", "words")
    latest_checkpoint(machine("a"), resilience=options(root=bare_url))
    assert not sharing._readers_mirrors and names(bare_url) == []


def test_a_new_pod_has_the_small_files_before_its_script_starts(two, machine, root, monkeypatch):
    trainer, _ = two
    write(trainer.folder / "config" / "best.json", "0.5")
    settle(trainer)
    typed = machine("c")
    monkeypatch.setattr(first_fetch.tempfile, "tempdir", str(typed.parent))
    first_fetch.fetch(options(root=root), ["train.py"])
    assert tree(typed) == {"config/best.json": "0.5"}


def test_copies_of_old_checkpoints_give_way_when_the_disk_is_short(machine, bare_url, monkeypatch):
    directory, usage = chief(machine("a"), root=bare_url), shutil.disk_usage("/")
    save(directory, 1, 2, 3)
    assert steps(machine("a")) == [1, 2, 3]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=0))
    save(directory, 4)
    assert (steps(machine("a")), steps(f"{bare_url}/train")) == ([3, 4], [1, 2, 3, 4])
    assert "ckpt-1" not in (machine("a") / "checkpoint").read_text()


def test_a_last_save_on_a_stock_session_reaches_the_record(two, root):
    trainer, _ = two
    stock_run(str(trainer.folder), 7)
    trainer.directory.close()
    assert RunDirectory(f"{root}/train", options()).record().newest == "model.ckpt-7"
    assert steps(f"{root}/train") == [1, 7]


@pytest.mark.parametrize("has_read_it", [False, True])
def test_a_checkpoint_that_a_new_pod_writes_over_reaches_the_record(two, machine, root, has_read_it):
    write_bundle(machine("b") / "best", 10)
    for each in two:
        each.directory.close()
    latest_checkpoint(machine("c"), resilience=options(root=root))
    if has_read_it:
        assert local_prefix(machine("c") / "best", options(root=root)) == str(machine("c") / "best")
    write_bundle(machine("c") / "best", 20)
    sharing.stop_sharing_all()
    assert value_at(local_prefix(f"{root}/train/best", options())) == 20


def test_a_committed_checkpoint_is_never_replaced_as_a_mere_file(two, root):
    _, evaluator = two
    write_bundle(evaluator.folder / "model.ckpt-1", 20)
    settle(evaluator)
    assert value_at(local_prefix(f"{root}/train/model.ckpt-1", options())) == 1


def test_nothing_is_deleted_until_its_successor_has_arrived(two, root, monkeypatch):
    _, evaluator = two
    write(evaluator.folder / "best" / "100", "old")
    settle(evaluator)
    write(evaluator.folder / "best" / "200", "new")
    (evaluator.folder / "best" / "100").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(sync.shutil, "copyfile", fail_with(PermissionError()))
        settle(evaluator)
    assert names(f"{root}/train", "best") == ["100"]
    settle(evaluator)
    assert names(f"{root}/train", "best") == ["200"]


def fail_with(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("deleted_by", ["the script", "a cleaner"])
def test_a_file_that_goes_before_the_first_pass(two, machine, root, monkeypatch, deleted_by):
    trainer, _ = two
    write(trainer.folder / "STOP", "")
    trainer.directory.close()
    monkeypatch.setattr(process, "started_at", time.time())
    monkeypatch.setattr(first_fetch.tempfile, "tempdir", str(machine("a").parent))
    if deleted_by == "the script":
        first_fetch.fetch(options(root=root), ["train.py"])
    (trainer.folder / "STOP").unlink()
    chief(trainer.folder, root=root)
    stays = deleted_by == "a cleaner"
    assert (trainer.folder / "STOP").exists() == ("STOP" in names(f"{root}/train")) == stays


def test_a_fetch_that_is_cut_short_does_not_pass_for_a_write(two, root, monkeypatch):
    trainer, evaluator = two
    write(trainer.folder / "vocabulary", "a")
    settle(*two)
    write(trainer.folder / "vocabulary", "a b c")
    trainer.directory.sync()
    copy = shutil.copyfile

    def fill_the_disk(source, target):
        copy(source, target)
        if target == str(evaluator.folder / "vocabulary"):
            os.truncate(target, 3)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(sync.shutil, "copyfile", fill_the_disk)
        settle(evaluator)
    assert (evaluator.folder / "vocabulary").read_text() == "a b"
    settle(evaluator, trainer)
    assert [(each.folder / "vocabulary").read_text() for each in two] == ["a b c"] * 2
    assert "set-aside" not in names(f"{root}/train")


def test_the_files_beside_the_checkpoints_of_a_subfolder_are_shared(two, machine, root):
    trainer, evaluator = two
    best = chief(machine("a") / "best", root=root)
    save(best, 1)
    best.close()
    write(trainer.folder / "best" / "metric.json", "0.5")
    settle(*two)
    assert tree(evaluator.folder / "best") == {"metric.json": "0.5"}
    assert steps(f"{root}/train/best") == [1]
