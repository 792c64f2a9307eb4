"""Damaged checkpoints, and `checkpoint` files that people have edited."""

import os
import pathlib
import shutil

import pytest

from resilient_tf.checkpoint.directory import Record, RunDirectory, Stamp
from resilient_tf.checkpoint.stored.place import Place
from resilient_tf.errors import CheckpointCorruptError, CheckpointDirUnreachableError
from resilient_tf.runtime.compat import tf
from resilient_tf.storage.stores import open_store
from tests.stores import BareFileSystem

from .support import DATA, chief, flip_a_bit, names, options, resumed, save, steps, stock_run, value_at

FIXTURES = pathlib.Path(__file__).parent / "fixtures"

DAMAGE = {
    "flipped bit": lambda url, name: flip_a_bit(url, name + DATA),
    "cut index": lambda url, name: open_store(url).write(name + ".index", b"short"),
    "lost shard": lambda url, name: open_store(url).remove(name + DATA),
    "lost index": lambda url, name: open_store(url).remove(name + ".index"),
}
EDITS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "first line": lambda text: text.splitlines()[0].encode(),
    "UTF-32": lambda text: text.encode("utf-32"),
    "a comment": lambda text: f"# Gewählt von Hand\n{text}".encode(),
    "another machine": lambda text: (
        text.replace('path: "', 'path: "/x/').replace('s: "m', 's: "C:\\\\m').encode()
    ),
}


def record(path):
    return RunDirectory(path, options()).record()


def state_of(path):
    return Place(path, options()).catalog_for_reader().state


@pytest.fixture(params=["plain", "url"])
def url(request, folder, bare_url):
    return str(folder) if request.param == "plain" else bare_url


@pytest.mark.parametrize("damage", DAMAGE)
def test_fallback_is_loud_and_keeps_the_evidence(url, damage, caplog):
    save(chief(url), 1, 2, 3)
    DAMAGE[damage](url, "model.ckpt-3")
    evidence = {name: open_store(url).read(name) for name in names(url) if name.startswith("model.ckpt-3")}
    directory = chief(url)
    assert value_at(next(directory.checkpoints()).prefix) == 2
    assert "model.ckpt-3" in caplog.text and "Falling back" in caplog.text

    save(directory, 2, 3, 4, keep=1)
    (aside,) = names(url, "set-aside")
    assert {name: open_store(url).read(f"set-aside/{aside}/{name}") for name in evidence} == evidence


def test_when_none_is_good_the_error_lists_each(url):
    save(chief(url), *range(len(DAMAGE)))
    for step, damage in enumerate(DAMAGE.values()):
        damage(url, f"model.ckpt-{step}")
    before = names(url)
    with pytest.raises(CheckpointCorruptError) as raised:
        next(chief(url).checkpoints())
    assert all(f"\n  model.ckpt-{step}: " in str(raised.value) for step in range(len(DAMAGE)))
    assert names(url) == before


@pytest.mark.parametrize("edit", EDITS)
def test_a_reformatted_file_reads_like_a_clean_one(folder, edit, caplog):
    save(chief(folder), 9, 3, base="modèle")
    clean = record(folder)
    (folder / "checkpoint").write_bytes(EDITS[edit]((folder / "checkpoint").read_text(encoding="utf-8")))
    assert record(folder) == clean and resumed(folder) == 3 and "unreadable" not in caplog.text


@pytest.mark.parametrize("whole_file", [True, False])
def test_naming_another_checkpoint_is_an_edit(folder, whole_file):
    save(chief(folder), 1, 2, 3)
    text = (folder / "checkpoint").read_text().replace("ckpt-3", "ckpt-2", 1)
    (folder / "checkpoint").write_text(text if whole_file else text.splitlines()[0])
    assert record(folder) == Record(Stamp("run", "run", 3), "model.ckpt-2", True, True)
    assert resumed(folder) == 2
    save(chief(folder), 4, keep=1)
    assert 3 in steps(folder) and not record(folder).edited


def test_stocks_file_has_no_stamp(folder):
    save(chief(folder), 1)
    stock_run(str(folder), 2)
    assert record(folder) == Record(None, "model.ckpt-2", False, True)


@pytest.mark.parametrize("junk", [b"", b"\xff\x00\x80junk", b"hello", b'model_checkpoint_path: ".."', None])
def test_without_a_readable_file_the_names_decide(url, junk, caplog):
    save(chief(url), 9, 10)
    store = open_store(url)
    store.remove("checkpoint") if junk is None else store.write("checkpoint", junk)
    assert record(url) == Record(None, None, False, True)
    assert resumed(url) == 10 and "Going by file names" in caplog.text
    save(chief(url), 11, keep=1)
    assert steps(url) == [9, 10, 11]
    kept = [store.read(f"set-aside/{aside}/checkpoint") for aside in names(url, "set-aside")]
    assert kept == ([] if junk is None else [junk])


def test_one_failed_read_is_retried_and_many_never_mean_empty(bare_url):
    save(chief(bare_url), 1)
    failures = [OSError("hiccup")]

    def fail(operation, path):
        if path.endswith("/checkpoint") and failures:
            raise failures.pop()

    BareFileSystem.before = fail
    assert record(bare_url).newest == "model.ckpt-1" and not failures
    failures.extend([OSError("broken")] * 100)
    with pytest.raises(CheckpointDirUnreachableError, match="broken"):
        record(bare_url)


def test_a_huge_file_is_refused_unread(folder):
    save(chief(folder), 1)
    os.truncate(folder / "checkpoint", 2**40)
    with pytest.raises(CheckpointCorruptError, match="16 MiB"):
        record(folder)
    (folder / "checkpoint").unlink()


def test_files_that_stock_left_on_the_ps(folder):
    stock_run(str(folder), 1, 2)
    (folder / f"model.ckpt-2{DATA}").unlink()
    directory = chief(folder)
    best = next(directory.checkpoints(lambda prefix: True))
    assert (best.prefix, best.on_ps_only) == (str(folder / "model.ckpt-2"), True)
    assert next(directory.checkpoints(lambda prefix: False)).step == 1


def test_stocks_single_file_format(folder):
    stock_run(str(folder), 1, write_version=tf.train.SaverDef.V1)
    assert resumed(folder) == 1


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_version_opens_whole(folder, version):
    shutil.copytree(FIXTURES / f"format-{version}", folder)
    assert value_at(tf.train.latest_checkpoint(str(folder))) == 30
    assert record(folder) == Record(Stamp("run", "run", 30), "model.ckpt-30", False, True)
    times = state_of(folder).times
    assert times == {
        "model.ckpt-10": 1798177129.972,
        "model.ckpt-20": 1798177129.984,
        "model.ckpt-30": 1798177129.993,
    }
    directory = chief(folder)
    assert [value_at(each.prefix) for each in directory.checkpoints()] == [30, 20, 10]
    assert f"model.ckpt-40{DATA}" not in names(folder), "the journal names this debris"

    save(directory, 50, keep=4, finite=False)
    state = state_of(folder)
    assert (state.stamp.run_name, state.preserved_at) == ("run", 1798177129.972)
    assert times.items() < state.times.items() and state.non_finite == {"model.ckpt-30", "model.ckpt-50"}
    assert "#" not in (folder / "checkpoint").read_text()
    save(directory, 60, 70, 80, keep=4, finite=False)
    assert steps(folder) == [20, 50, 60, 70, 80], "30 was not finite"


@pytest.mark.parametrize("lost", ["comment", "the end of the comment", "journal"])
def test_format_1_has_its_facts_in_two_places(folder, lost):
    shutil.copytree(FIXTURES / "format-1", folder)
    text = (folder / "checkpoint").read_text()
    if lost == "journal":
        (folder / ".resilient_tf.checkpoint.journal").unlink()
    else:
        (folder / "checkpoint").write_text(text.partition("#")[0] if lost == "comment" else text[:-20])
    assert record(folder) == Record(Stamp("run", "run", 30), "model.ckpt-30", False, True)


def test_a_later_format_is_refused(folder):
    save(chief(folder), 1)
    journal = folder / ".resilient_tf.checkpoint.journal"
    journal.write_text(journal.read_text().replace('"format": 2', '"format": 3'))
    with pytest.raises(CheckpointDirUnreachableError, match="Upgrade"):
        chief(folder)


def test_a_file_in_an_unknown_encoding_is_named_as_such(folder, caplog):
    save(chief(folder), 9, 10, base="modèle")
    (folder / "checkpoint").write_bytes('model_checkpoint_path: "modèle-10"'.encode("cp1252"))
    assert resumed(folder) == 10 and "can't decode byte 0xe8" in caplog.text
