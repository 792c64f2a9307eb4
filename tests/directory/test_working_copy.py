import os
import pathlib
import shutil
import threading

import pytest

from resilient_tf.checkpoint.lookup import latest_checkpoint
from resilient_tf.checkpoint.stored import mirror
from resilient_tf.errors import CheckpointDirUnreachableError
from resilient_tf.runtime.compat import tf
from resilient_tf.storage.stores import open_store
from tests.stores import BareFileSystem

from .support import chief, names, options, resumed, save, steps, stock_run, value_at


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_checkpoints_are_at_the_scripts_own_path(machine, any_url):
    typed = machine("a")
    prefix = save(chief(typed, root=any_url), 1, 2, meta_graph=b"graph")
    assert prefix == tf.train.latest_checkpoint(str(typed)) == str(typed / "model.ckpt-2")
    assert (steps(typed), steps(f"{any_url}/train")) == ([1, 2], [1, 2])
    assert (typed / "model.ckpt-2.meta").read_bytes() == b"graph"


def test_a_new_pod_and_then_a_stale_one_resume_from_the_record(machine, bare_url):
    save(chief(machine("a"), root=bare_url), 1)
    second = chief(machine("b"), root=bare_url)
    assert value_at(next(second.checkpoints()).prefix) == 1
    save(second, 2, run="after a rollback")
    typed = machine("a")
    assert next(chief(typed, root=bare_url).checkpoints()).prefix == str(typed / "model.ckpt-2")
    assert steps(typed) == [1, 2]


def test_tensorflows_own_readers_find_the_run_before_any_session(machine, bare_url):
    trainer = chief(machine("a"), root=bare_url)
    typed = machine("b")
    for step in (1, 2):
        save(trainer, step)
        trainer.close()
        latest_checkpoint(typed, resilience=options(root=bare_url))
        assert tf.train.load_variable(str(typed), "value")[0] == step
    assert next(chief(typed, root=bare_url).checkpoints()).step == 2


def test_local_checkpoints_are_imported_into_an_empty_record(machine, bare_url):
    typed = machine("a")
    stock_run(str(typed), 1, 2)
    assert resumed(typed, root=bare_url) == 2 and names(bare_url) == []
    directory = chief(typed, root=bare_url)
    assert next(directory.checkpoints()).step == 2
    assert steps(typed) == steps(f"{bare_url}/train") == [1, 2]
    save(directory, 3, keep=2)
    assert steps(typed) == steps(f"{bare_url}/train") == [2, 3]


@pytest.mark.parametrize(
    "mismatch", ["never published", "another root", "wiped", "replaced", "stock went on"]
)
def test_any_other_mismatch_raises_and_the_files_stay(machine, bare_url, mismatch):
    typed = machine("a")
    if mismatch != "never published":
        save(chief(typed, root=bare_url + "/other" * (mismatch == "another root")), 1)
    if mismatch in ("never published", "stock went on"):
        stock_run(str(typed), 5)
    if mismatch in ("wiped", "replaced"):
        BareFileSystem.files.clear()
    if mismatch in ("never published", "replaced"):
        save(chief(f"{bare_url}/train"), 9, run="another")
    before, remote = contents(typed), dict(BareFileSystem.files)
    latest_checkpoint(typed, resilience=options(root=bare_url))
    with pytest.raises(CheckpointDirUnreachableError, match="Move that local directory away"):
        chief(typed, root=bare_url)
    assert contents(typed) == before and BareFileSystem.files == remote


def test_a_new_run_name_sets_a_mismatched_copy_aside(machine, bare_url):
    typed = machine("a")
    save(chief(typed, root=f"{bare_url}/old"), 1)
    assert not chief(typed, root=f"{bare_url}/new", run="second try").record().has_checkpoints
    assert [steps(aside) for aside in (typed / "set-aside").iterdir()] == [[1]]


def test_a_record_that_has_moved_keeps_its_working_copy(machine, tmp_path):
    typed = machine("a")
    save(chief(typed, root=str(tmp_path / "old")), 1)
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert next(chief(typed, root=str(tmp_path / "new")).checkpoints()).step == 1


def test_two_paths_that_resolve_to_one_url_are_refused(machine, bare_url, tmp_path, monkeypatch):
    chief(machine("a"), root=bare_url)
    chief(f"{bare_url}/train")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointDirUnreachableError, match="both resolve to"):
        chief("train", root=bare_url)
    assert not (tmp_path / "train").exists()


def test_the_other_files_reach_the_record(any_url):
    directory = chief(any_url)
    save(directory, 1, 2, keep=1)
    local, store = pathlib.Path(directory.local_path), open_store(any_url)
    (local / "eval").mkdir()
    (local / "graph.pbtxt").write_text("graph")
    (local / "eval" / "events.out.tfevents.1").write_text("one")
    directory.sync()
    assert store.read("eval/events.out.tfevents.1") == b"one"
    (local / "eval" / "events.out.tfevents.1").write_text("one two")
    directory.close()
    assert (store.read("graph.pbtxt"), store.read("eval/events.out.tfevents.1")) == (b"graph", b"one two")
    assert steps(any_url) == [2] and not any(name.endswith(".copy") for name in names(any_url))


def test_mirroring_goes_on_behind_and_through_an_outage(bare_url, monkeypatch, caplog):
    monkeypatch.setattr(mirror, "INTERVAL_SECS", dict.fromkeys(mirror.INTERVAL_SECS, 0.01))
    directory, arriving, failures = chief(bare_url), threading.Event(), [ConnectionResetError()] * 7

    def outage(operation, path):
        if failures:
            raise failures.pop()
        arriving.set()

    BareFileSystem.before = outage
    pathlib.Path(directory.local_path, "notes").write_text("text")
    assert arriving.wait(30)
    directory.close()
    assert open_store(bare_url).read("notes") == b"text"
    assert caplog.text.count("Not every file") == 1


def test_a_stale_pod_does_not_undo_newer_files(machine, tmp_path):
    root = str(tmp_path / "root")
    for pod in ("a", "b"):
        directory = chief(machine(pod), root=root)
        (machine(pod) / "flags").write_text(pod)
        directory.close()
    os.utime(machine("a") / "flags", (0, 0))
    chief(machine("a"), root=root).close()
    assert (tmp_path / "root" / "train" / "flags").read_text() == "b"


def test_the_current_directory_is_not_uploaded_whole(tmp_path, bare_url, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.py", "graph.pbtxt"):
        (tmp_path / name).write_text("text")
    chief(".", root=bare_url).close()
    assert "graph.pbtxt" in names(bare_url) and "train.py" not in names(bare_url)
