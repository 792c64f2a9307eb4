import errno
import shutil
import threading
import time
from unittest import mock

import pytest

from resilient_tf.checkpoint.directory import Commit, Record, RunDirectory, Stamp, SupersededError
from resilient_tf.checkpoint.stored import claim, gfile_store
from resilient_tf.errors import CheckpointDirUnreachableError
from resilient_tf.runtime.compat import tf
from resilient_tf.storage import local
from resilient_tf.storage.stores import open_store
from tests.stores import BareFileSystem

from .support import (
    DATA,
    chief,
    names,
    options,
    resumed,
    retention,
    save,
    steps,
    stock_run,
    value_at,
    write_bundle,
)


def test_a_run_on_any_store(any_url, tmp_path):
    directory = chief(any_url)
    assert directory.record() == Record(None, None, False, False) and resumed(any_url) is None
    save(directory, 1, 2, 3, keep=2, meta_graph=b"graph")
    assert value_at(save(directory, 3, value=33, keep=2)) == 33
    assert directory.record() == Record(Stamp("run", "run", 3), "model.ckpt-3", False, True)
    assert steps(any_url) == [2, 3] and resumed(any_url) == 33

    for name in names(any_url):
        open_store(any_url).download(name, str(tmp_path / "download" / name))
    assert value_at(tf.train.latest_checkpoint(str(tmp_path / "download"))) == 33

    directory.start_afresh()
    (aside,) = names(any_url, "set-aside")
    assert not directory.record().has_checkpoints and steps(any_url) == []
    assert resumed(f"{any_url}/set-aside/{aside}") == 33


def test_reading_writes_nothing(folder):
    directory = RunDirectory(folder, options())
    assert not directory.record().has_checkpoints and list(directory.checkpoints()) == []
    directory.close()
    assert not folder.exists()


def test_a_directory_that_cannot_be_written_fails_at_once(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(CheckpointDirUnreachableError, match="file/run"):
        chief(tmp_path / "file" / "run", give_up_after_secs=1800)


def test_holds(machine, bare_url):
    typed = machine("a")
    directory = RunDirectory(typed, options(root=bare_url))
    assert all(map(directory.holds, [typed, f"{typed}/", f"file://{typed}", f"{bare_url}/train"]))
    assert not any(map(directory.holds, [typed / "best", typed.parent, bare_url, "gs://"]))


def test_retention_goes_by_the_list_across_restarts(folder):
    stock_run(str(folder), 1, 2)
    write_bundle(folder / "model.ckpt-0", 0)
    for start in (10, 20, 30):
        save(chief(folder), start, start + 1, keep=2, meta_graph=b"graph", meta_suffix="graph")
    assert steps(folder) == [0, 30, 31]
    # As in stock, pruning takes only the graphs that have the present suffix.
    assert [name for name in names(folder) if name.endswith((".meta", ".graph"))] == [
        "model.ckpt-1.meta",
        "model.ckpt-2.meta",
        "model.ckpt-30.graph",
        "model.ckpt-31.graph",
    ]


def test_one_is_kept_every_so_many_hours_across_restarts(folder, monkeypatch):
    for hour in range(9):
        monkeypatch.setattr(time, "time", lambda hour=hour: hour * 3600.0)
        save(chief(folder), hour, keep=1, hours=2.5)
    assert steps(folder) == [3, 6, 8]


def test_the_last_finite_checkpoint_is_never_pruned(folder):
    save(chief(folder), 1, 2, keep=1)
    save(chief(folder), 3, 4, 5, keep=1, finite=False)
    assert steps(folder) == [2, 5]
    save(chief(folder), 6, keep=1)
    assert steps(folder) == [6]


def test_no_limit_deletes_nothing(folder):
    save(chief(folder), 1, 2, 3, keep=None)
    assert steps(folder) == [1, 2, 3]


def test_savers_that_share_a_directory_leave_each_other_alone(folder):
    main, best = chief(folder), chief(folder, "best_checkpoint")
    save(main, 1, 2, keep=2)
    assert not best.record().has_checkpoints
    save(best, 2, keep=1)
    save(main, 7, 8, keep=1, base="final")
    save(main, 3, 4, keep=2)
    save(main, 99, write_state=False)
    assert steps(folder) == [2, 3, 4, 8, 99]
    assert (main.record().newest, best.record().newest) == ("model.ckpt-4", "model.ckpt-2")


@pytest.mark.parametrize(
    "write", [lambda folder: save(chief(folder), 1, 2), lambda folder: stock_run(folder, 1, 2)]
)
def test_a_copy_never_touches_its_original(tmp_path, write):
    original, copy = tmp_path / "original", tmp_path / "run [1] é"
    write(str(original))
    shutil.copytree(original, copy)
    directory = chief(copy)
    assert next(directory.checkpoints()).prefix == str(copy / "model.ckpt-2")
    save(directory, 3, 4, keep=2)
    assert (steps(original), steps(copy), resumed(copy)) == ([1, 2], [3, 4], 4)


def test_a_full_disk_keeps_the_last_good_one_and_no_part_of_the_new(folder, monkeypatch):
    directory = chief(folder, give_up_after_secs=1800)
    save(directory, 1, keep=1)
    before, link_or_copy = names(folder), local._link_or_copy

    def fill_up(source, target):
        link_or_copy(source, target)
        if source.endswith(".index"):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(CheckpointDirUnreachableError, match="disk is full"):
        patch.setattr(local, "_link_or_copy", fill_up)
        save(directory, 2, keep=1)
    assert names(folder) == before and resumed(folder) == 1
    assert value_at(save(directory, 3, keep=1)) == 3


def test_the_newer_of_two_chiefs_wins(any_url):
    older = chief(any_url)
    save(older, 1)
    with mock.patch.object(claim, "_tokens_here", set()):  # As in another process.
        save(chief(any_url), 2, value=20)
    with pytest.raises(SupersededError, match="newer chief"):
        save(older, 2)
    older.mark_finished()
    assert resumed(any_url) == 20 and not any("finished" in name for name in names(any_url))


def test_a_chief_that_is_superseded_in_mid_commit_publishes_nothing(bare_url):
    older = chief(bare_url)
    save(older, 1)

    def take_over(operation, path):
        if operation == "write" and path.endswith(DATA):
            BareFileSystem.before = None
            open_store(bare_url).write(".resilient_tf.checkpoint.owner", b'{"format": 1, "chief": "other"}')

    BareFileSystem.before = take_over
    with pytest.raises(SupersededError):
        save(older, 2)
    assert steps(bare_url) == [1]


def test_sessions_in_sequence_may_still_save_after_closing(folder):
    first = chief(folder)
    first.close()
    chief(folder).close()
    assert value_at(save(first, 1)) == resumed(folder) == 1


def test_commits_from_several_threads(folder):
    directory = chief(folder)
    retention(directory)  # The threads share one Saver.
    threads = [threading.Thread(target=save, args=(directory, step)) for step in range(5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(value_at(each.prefix) for each in directory.checkpoints()) == list(range(5))
    assert len(tf.train.get_checkpoint_state(str(folder)).all_model_checkpoint_paths) == 5


@pytest.mark.slow
def test_a_commit_outlasts_a_flaky_store(gcs_url):
    with gcs_url.flaky() as proxy:
        directory = chief(gcs_url, storage_options=proxy.storage_options)
        proxy.fail("reset", times=1, matching=DATA.encode())
        save(directory, 1)
        assert proxy.fired == 1 and resumed(gcs_url) == 1
        directory.close()


def test_close_ends_the_retrying_of_another_thread(bare_url):
    directory = chief(bare_url, give_up_after_secs=1800)
    retrying, errors = threading.Event(), []

    def refuse(*_):
        retrying.set()
        raise ConnectionResetError

    def save_in_vain():
        with pytest.raises(CheckpointDirUnreachableError) as raised:
            save(directory, 1)
        errors.append(raised.value)

    BareFileSystem.before = refuse
    thread = threading.Thread(target=save_in_vain)
    thread.start()
    retrying.wait()
    directory.close()
    thread.join()
    BareFileSystem.before = None
    assert len(errors) == 1 and value_at(save(directory, 2)) == 2


@pytest.mark.parametrize("sharded", [False, True])
def test_commit_in_place_takes_what_a_saver_writes(folder, graph, sharded):
    variable = tf.Variable([7], name="value")
    saver, directory = tf.train.Saver(sharded=sharded), chief(folder)

    def write(prefix):
        saver.save(session, prefix, write_meta_graph=False, write_state=False)

    with tf.Session() as session:
        session.run(variable.initializer)
        for step in (1, 2, 2):
            prefix = directory.commit_in_place(
                write,
                Commit(f"model.ckpt-{step}", Stamp("run", None, step), retention(directory, keep=1)),
            )
    assert prefix == str(folder / "model.ckpt-2") and resumed(folder) == 7
    assert [name for name in names(folder) if not name.endswith((".owner", ".journal"))] == [
        "checkpoint",
        "model.ckpt-2" + DATA,
        "model.ckpt-2.index",
    ]


def test_commit_in_place_notices_that_the_ps_wrote_elsewhere(folder):
    directory = chief(folder)
    with pytest.raises(CheckpointDirUnreachableError, match="chief sees nothing"):
        directory.commit_in_place(lambda prefix: None, Commit("model.ckpt-1", None, retention(directory)))


@pytest.mark.skipif(
    not hasattr(tf.io.gfile, "get_registered_schemes"), reason="ram:// came with TensorFlow 2"
)
def test_a_scheme_that_only_tensorflow_knows(tmp_path):
    url = f"ram://{tmp_path.name}/run"
    save(chief(url), 1, 2, 2, keep=1)
    assert resumed(url) == 2 and not tf.io.gfile.exists(f"{url}/model.ckpt-1.index")


def test_tensorflows_file_systems_as_a_store(tmp_path):
    store = gfile_store.GfileStore(f"file://{tmp_path}/run", {}, 20)
    store.write("sub/empty", b"")
    store.write("file", b"something longer")
    store.write("file", b"data")
    assert [(entry.name, entry.is_folder) for entry in store.list()] == [("file", False), ("sub", True)]
    assert (store.read("file"), store.read("sub/empty"), store.list("absent")) == (b"data", b"", [])
    store.remove("file")
    with pytest.raises(FileNotFoundError):
        store.read("file")


def test_a_scheme_that_nobody_knows():
    with pytest.raises(ValueError, match="install the package"):
        RunDirectory("nosuch://host/run", options())
