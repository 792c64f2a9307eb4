import os
import threading

import numpy as np
import pytest

from resilient_tf.checkpoint import lookup
from resilient_tf.checkpoint.lookup import (
    checkpoints_iterator,
    latest_checkpoint,
    literal_prefix,
    local_prefix,
)
from resilient_tf.checkpoint.stored.scratch import Scratch
from resilient_tf.errors import CheckpointCorruptError
from resilient_tf.runtime.compat import tf
from resilient_tf.storage.stores import open_store
from tests.bundle import stock
from tests.stores import BareFileSystem

from .support import DATA, chief, flip_a_bit, options, save, stock_run, value_at, write_bundle


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(lookup, "_POLL_SECS", 0.005)
    monkeypatch.setattr(lookup, "_GRACE_SECS", 0.05)


def closed_chief(path, **fields):
    """One that the look-ups cannot ask."""
    directory = chief(path, **fields)
    directory.close()
    return directory


def test_latest_checkpoint_on_any_store(any_url, caplog):
    assert latest_checkpoint(any_url) is None
    trainer = closed_chief(any_url)
    save(trainer, 1, 2)
    assert value_at(latest_checkpoint(any_url)) == 2
    save(trainer, 2, value=22)
    assert value_at(latest_checkpoint(any_url)) == 22
    save(trainer, 3)
    flip_a_bit(any_url, "model.ckpt-3" + DATA)
    assert latest_checkpoint(any_url) == latest_checkpoint(any_url)
    assert value_at(latest_checkpoint(any_url)) == 22 and caplog.text.count("is damaged") == 1


@pytest.mark.parametrize("typed", ["run", "./run", "run/", "{cwd}/run"])
def test_a_plain_directory_gives_what_stock_gives(tmp_path, monkeypatch, typed):
    monkeypatch.chdir(tmp_path)
    save(chief("run"), 1)
    typed = typed.format(cwd=tmp_path)
    assert latest_checkpoint(typed) == tf.train.latest_checkpoint(typed)


def test_asking_again_downloads_nothing_and_the_chief_asks_nobody(machine, bare_url):
    typed, calls = machine("a"), []
    trainer = chief(typed, root=bare_url)
    prefix = save(trainer, 1)
    BareFileSystem.before = lambda *call: calls.append(call)
    assert latest_checkpoint(typed, resilience=options(root=bare_url)) == prefix and calls == []
    trainer.close()
    first = latest_checkpoint(f"{bare_url}/train")
    calls.clear()
    assert latest_checkpoint(f"{bare_url}/train") == first
    assert calls and not any(path.endswith(DATA) for _, path in calls)


def test_the_chief_keeps_its_answer_after_the_session_has_ended(machine, gcs_url):
    typed = machine("a")
    trainer = chief(typed, root=gcs_url)
    prefix = save(trainer, 1)
    trainer.close()
    assert latest_checkpoint(typed, resilience=options(root=gcs_url)) == prefix
    assert latest_checkpoint(typed / "checkpoint") is None


def test_downloads_are_bounded(bare_url):
    trainer, prefixes = closed_chief(bare_url), []
    for step in range(6):
        save(trainer, step)
        prefixes.append(latest_checkpoint(bare_url))
    assert [os.path.exists(prefix + DATA) for prefix in prefixes] == [False] * 3 + [True] * 3


def test_only_orphaned_scratch_folders_are_cleared(tmp_path):
    orphan = tmp_path / "resilient_tf-scratch-orphan"
    Scratch(str(tmp_path)).prepare()
    orphan.mkdir()
    (orphan / "alive").touch()
    Scratch(str(tmp_path)).prepare()
    assert not orphan.exists() and len(list(tmp_path.iterdir())) == 2


def test_a_checkpoint_that_is_pruned_in_mid_download_is_no_damage(bare_url, caplog):
    trainer = closed_chief(bare_url)
    save(trainer, 1, keep=1)

    def prune(operation, path):
        if operation == "read" and path.endswith("-1.index"):
            BareFileSystem.before = None
            save(trainer, 2, keep=1)

    BareFileSystem.before = prune
    assert value_at(latest_checkpoint(bare_url)) == 2 and "damaged" not in caplog.text


def test_pretrained_weights_are_read_where_they_were_typed(machine, bare_url, monkeypatch):
    typed = machine("a")
    stock_run(str(typed), 7)
    monkeypatch.setenv("RESILIENT_TF_ROOT", bare_url)
    (typed.parent / "cwd").mkdir()
    monkeypatch.chdir(typed.parent / "cwd")
    assert latest_checkpoint(typed) == str(typed / "model.ckpt-7")
    assert (
        value_at(latest_checkpoint("../train"))
        == value_at(local_prefix("../train/model.ckpt-7", options()))
        == 7
    )


def test_local_prefix(machine, bare_url):
    typed, settings = machine("a"), options(root=bare_url)
    newest = save(chief(typed, root=bare_url), 1, 2, 3)
    assert local_prefix(newest, settings) == newest
    assert value_at(local_prefix(typed / "model.ckpt-2", settings)) == 2
    assert value_at(local_prefix(f"{bare_url}/train/model.ckpt-2", options())) == 2
    assert local_prefix(typed / "model.ckpt-9", settings) is None
    open_store(f"{bare_url}/train").write("model.ckpt-1.index", b"cut short")
    typed = machine("b")
    with pytest.raises(CheckpointCorruptError, match=r"model\.ckpt-1"):
        local_prefix(typed / "model.ckpt-1", settings)


def test_local_prefix_downloads_a_single_file_checkpoint(folder, bare_url):
    stock_run(str(folder), 4, write_version=tf.train.SaverDef.V1)
    BareFileSystem.files[bare_url[len("bare://") :] + "/vgg.ckpt"] = (folder / "model.ckpt-4").read_bytes()
    assert value_at(local_prefix(f"{bare_url}/vgg.ckpt", options())) == 4


@pytest.mark.parametrize("path", ["run [1] é/model", "run/m[o]del*"])
def test_a_stock_saver_restores_a_literal_prefix(tmp_path, graph, path):
    (tmp_path / path).parent.mkdir()
    write_bundle(tmp_path / path, 5)
    variable = tf.get_variable("value", [64], tf.int64, tf.zeros_initializer())
    with tf.Session() as session:
        tf.train.Saver().restore(session, literal_prefix(str(tmp_path / path)))
        assert session.run(variable)[0] == 5
    assert literal_prefix("run é/model") == "run é/model"


def test_the_iterator_yields_the_last_checkpoint_of_a_finished_run_and_returns(bare_url):
    trainer, seen = closed_chief(bare_url), []
    threading.Timer(0.02, save, (trainer, 1)).start()
    for prefix in checkpoints_iterator(bare_url):
        seen.append(value_at(prefix))
        if seen == [1]:
            save(trainer, 1, 2)
            trainer.mark_finished()
        elif seen == [1, 2]:
            save(trainer, 3)
    assert seen == [1, 2, 3]


def test_a_follow_up_run_is_waited_for_until_the_timeout(folder):
    trainer = chief(folder)
    save(trainer, 1)
    trainer.mark_finished()
    chief(folder)
    answers = [True, False]
    assert len(list(checkpoints_iterator(folder, timeout=0.1, timeout_fn=answers.pop))) == 1 and not answers
    with pytest.raises(ValueError, match="timeout"):
        checkpoints_iterator(folder, timeout=float("nan"))


@pytest.mark.parametrize(
    "write", [lambda folder: save(closed_chief(folder), 1), lambda folder: stock_run(folder, 1)]
)
def test_a_list_of_deleted_checkpoints_gives_none_as_in_stock(folder, write):
    write(str(folder))
    for path in folder.glob("model.ckpt*"):
        path.unlink()
    assert latest_checkpoint(folder) is tf.train.latest_checkpoint(str(folder)) is None


def test_checkpoints_that_no_list_ever_named_are_not_a_run_as_in_stock(folder):
    folder.mkdir()
    write_bundle(folder / "model.ckpt-1000", 1)
    assert latest_checkpoint(folder) is tf.train.latest_checkpoint(str(folder)) is None
    assert not chief(folder).record().has_checkpoints


def test_weights_that_were_published_without_a_shard_are_found_as_in_stock(folder):
    folder.mkdir()
    shards = [[(key, tf.int64, np.full(4, 7), None, None)] for key in ("value", "slot")]
    stock.save(folder / "model", *shards)
    tf.train.update_checkpoint_state(str(folder), str(folder / "model"))
    (folder / "model.data-00001-of-00002").unlink()
    assert latest_checkpoint(folder) == tf.train.latest_checkpoint(str(folder)) == str(folder / "model")
    assert value_at(next(chief(folder).checkpoints(keys=["value"])).prefix) == 7


def test_a_run_of_another_name_reads_as_absent(folder, caplog):
    trainer = closed_chief(folder)
    save(trainer, 1, run="first")
    trainer.mark_finished()
    second = options(run="second")
    assert latest_checkpoint(folder, resilience=second) is None and "reads as empty" in caplog.text
    assert value_at(latest_checkpoint(folder, resilience=options(run="first"))) == 1

    def start_the_next_run():
        trainer.start_afresh()
        save(trainer, 2, run="second")

    waiting = checkpoints_iterator(folder, timeout=0.2, timeout_fn=start_the_next_run, resilience=second)
    assert value_at(next(waiting)) == 2
