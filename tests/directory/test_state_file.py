"""The `checkpoint` file: where its paths lead, and what it says after a late write."""

import os
import shutil

import pytest

from resilient_tf.checkpoint.lookup import latest_checkpoint
from resilient_tf.errors import CheckpointCorruptError
from resilient_tf.runtime.compat import tf
from resilient_tf.storage.stores import open_store
from tests.stores import BareFileSystem

from .support import chief, names, options, resumed, save, steps, stock_run, value_at, write_bundle


def point(folder, path):
    folder.mkdir(exist_ok=True)
    (folder / "checkpoint").write_text(
        f'model_checkpoint_path: "{path}"\nall_model_checkpoint_paths: "{path}"\n'
    )


@pytest.mark.parametrize("path", ["{tmp}/zoo/model.ckpt-1", "../zoo/model.ckpt-1", "best/model.ckpt-1"])
@pytest.mark.parametrize("has_namesake", [False, True])
@pytest.mark.parametrize("has_root", [False, True])
def test_a_path_is_followed_and_nothing_there_is_pruned(machine, bare_url, path, has_namesake, has_root):
    folder = machine("a")
    path, root = path.format(tmp=folder.parent), bare_url if has_root else None
    point(folder, path)
    target = os.path.normpath(folder / path)
    os.makedirs(os.path.dirname(target))
    write_bundle(target, 42)
    if has_namesake:
        write_bundle(folder / "model.ckpt-1", 13)
    assert value_at(tf.train.latest_checkpoint(str(folder))) == 42
    assert value_at(latest_checkpoint(folder, resilience=options(root=root))) == 42
    directory = chief(folder, root=root)
    assert value_at(next(directory.checkpoints()).prefix) == 42
    save(directory, 2, 3, keep=1)
    assert (value_at(target), resumed(folder, root=root)) == (42, 3)


def test_a_path_is_followed_within_a_store(bare_url, tmp_path):
    save(chief(f"{bare_url}/zoo"), 42)
    open_store(f"{bare_url}/run").write("checkpoint", b'model_checkpoint_path: "../zoo/model.ckpt-42"')
    assert value_at(latest_checkpoint(f"{bare_url}/run")) == 42


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_directory_reads_its_own_files(tmp_path, how, version):
    stock_run(str(tmp_path / "old"), 1, 2, write_version=version)
    how(str(tmp_path / "old"), str(tmp_path / "new"))
    assert latest_checkpoint(tmp_path / "new") == str(tmp_path / "new" / "model.ckpt-2")


def test_a_path_that_leads_nowhere_is_named(folder, tmp_path):
    point(folder, tmp_path / "gone" / "model.ckpt-1")
    assert latest_checkpoint(folder) is None
    (tmp_path / "gone").mkdir()  # TensorFlow 1.15 raises if the folder has gone too.
    assert latest_checkpoint(folder) is tf.train.latest_checkpoint(str(folder)) is None
    with pytest.raises(CheckpointCorruptError, match="gone/model"):
        resumed(folder)


def test_the_file_has_the_lines_that_stock_writes(tmp_path):
    stock_run(str(tmp_path / "stock"), 1, 2, 3, max_to_keep=2, save_relative_paths=True)
    save(chief(tmp_path / "ours"), 1, 2, 3, keep=2)
    assert (tmp_path / "ours" / "checkpoint").read_text() == (tmp_path / "stock" / "checkpoint").read_text()


def test_a_fallback_stays_with_its_own_prefix(folder):
    directory = chief(folder)
    save(directory, 1, base="agent0")
    save(directory, 2, base="agent1")
    (folder / "agent1-2.index").write_bytes(b"cut short")
    with pytest.raises(CheckpointCorruptError):
        resumed(folder)


def test_a_write_that_the_store_lands_after_later_ones_is_seen_through(bare_url, caplog):
    directory, store, lost = chief(bare_url), open_store(bare_url), [ConnectionResetError()]

    def lose_the_answer(operation, path):
        if operation == "create" and path.endswith("/checkpoint") and lost:
            raise lost.pop()

    BareFileSystem.before = lose_the_answer
    save(directory, 1)
    late = store.read("checkpoint")
    save(directory, 2, 3)
    store.write("checkpoint", late)
    assert not lost and resumed(bare_url) == 3 and "abandoned write" in caplog.text
    assert not chief(bare_url).record().edited
    assert store.read("checkpoint").startswith(b'model_checkpoint_path: "model.ckpt-3"')


def test_a_checkpoint_that_no_list_names_is_replaced_without_a_copy_and_keeps_its_graph(folder):
    directory = chief(folder)
    save(directory, 1, base="agent0", meta_graph=b"graph")
    save(directory, 1, base="agent1")
    save(directory, 1, base="agent0", value=7)
    assert (value_at(folder / "agent0-1"), (folder / "agent0-1.meta").read_bytes()) == (7, b"graph")
    assert "set-aside" not in names(folder)


def test_a_file_that_has_a_checkpoints_bare_name_is_never_deleted(folder):
    folder.mkdir()
    (folder / "model.ckpt-1").write_text("the user's own")
    save(chief(folder), 1, 1, 2, keep=1)
    assert steps(folder) == [2] and (folder / "model.ckpt-1").read_text() == "the user's own"
