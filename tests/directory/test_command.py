"""`resilient-tf checkpoints`."""

import io
import json
import subprocess
import sys

import pytest

from resilient_tf import cli
from resilient_tf.storage.stores import open_store

from .support import DATA, chief, flip_a_bit, names, resumed, save, steps, stock_run, value_at


@pytest.fixture
def command(capsys):
    def run(*words):
        capsys.readouterr()
        status = cli.main(["checkpoints", *map(str, words)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in words else out + err

    return run


def states(report):
    return {row["step"]: row["state"] for row in report["checkpoints"]}


def test_only_verify_finds_a_flipped_bit(command, any_url):
    save(chief(any_url), 1, 2, 3)
    flip_a_bit(any_url, "model.ckpt-2" + DATA)
    status, report = command(any_url, "--json")
    assert (status, states(report)) == (0, {3: "newest", 2: "listed", 1: "listed"})
    assert all(row["bytes"] > 512 and row["age_secs"] < 600 for row in report["checkpoints"])
    status, report = command(any_url, "--verify", "--json")
    assert (status, states(report)[2]) == (1, "damaged")
    assert [row["verified"] for row in report["checkpoints"]] == [True, False, True]


def test_the_table_shows_names_as_they_are_and_missing_files_as_damage(command, folder):
    save(chief(folder), 1, 2, base="[red]m")
    (folder / f"[red]m-1{DATA}").unlink()
    (folder / f"x\x1b[2J-3{DATA}").touch()
    status, text = command(folder)
    assert status == 1 and "[red]m-1: a data file is missing" in text
    assert "partial" in text and "\x1b" not in text


def test_a_junk_file_is_damage_and_a_rollback_mends_it(command, folder):
    save(chief(folder), 1, 2)
    (folder / "checkpoint").write_text("junk")
    status, report = command(folder, "--json")
    assert (status, report["checkpoint_file"]) == (1, "unreadable")
    assert command(folder, "--rollback", 2, "--yes")[0] == command(folder)[0] == 0


@pytest.mark.parametrize("stock", [False, True])
def test_rollback_asks_and_deletes_nothing(command, folder, monkeypatch, stock):
    stock_run(str(folder), 1, 2, 3) if stock else save(chief(folder), 1, 2, 3)
    monkeypatch.setattr("sys.stdin", io.StringIO("n\ny\n"))
    assert command(folder, "--rollback", 1)[0] == 2 and resumed(folder) == 3
    assert command(folder, "--rollback", 1)[0] == 0 and resumed(folder) == 1
    directory = chief(folder)
    assert directory.record().edited and steps(folder) == [1, 2, 3]

    save(directory, 2, value=20, keep=1)
    (aside,) = names(folder, "set-aside")
    assert (resumed(folder), steps(folder)) == (20, [2, 3])
    assert value_at(folder / "set-aside" / aside / "model.ckpt-2") == 2


def test_rollback_refuses_a_damaged_checkpoint(command, folder):
    save(chief(folder), 1, 2)
    flip_a_bit(folder, "model.ckpt-1" + DATA)
    assert command(folder, "--rollback", 1, "--yes")[0] == 1 and resumed(folder) == 2


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["{folder}/absent"], "nothing at"),
        (["{folder}/checkpoint"], "Cannot list"),
        (["gs:/bucket"], "malformed"),
        (["nosuch://a"], "unknown"),
        (["{folder}", "--rollback", "7", "--yes"], "Its steps: 1"),
        (["{folder}", "--yes"], "--rollback"),
    ],
)
def test_bad_use(command, folder, words, told):
    save(chief(folder), 1)
    status, text = command(*(word.format(folder=folder) for word in words))
    assert status == 2 and told in text


@pytest.mark.parametrize("sharded", [False, True])
def test_a_v1_checkpoint_that_no_file_lists_is_shown_and_verified(command, folder, any_url, sharded):
    stock_run(str(folder), 4, write_version=1, sharded=sharded)
    for path in folder.glob("model*"):
        open_store(any_url).upload(str(path), path.name)
    open_store(any_url).write("notes.ckpt", b"no checkpoint, whatever its name")
    status, report = command(any_url, "--verify", "--json")
    assert (status, [(row["step"], row["verified"]) for row in report["checkpoints"]]) == (0, [(4, True)])


def test_a_listing_does_not_wait_for_tensorflow(folder):
    save(chief(folder), 1)
    code = "import sys, resilient_tf.cli as c; sys.exit(c.main(sys.argv[1:]) or 'tensorflow' in sys.modules)"
    listed = subprocess.run(
        [sys.executable, "-c", code, "checkpoints", folder], check=True, capture_output=True
    )
    assert b"newest" in listed.stdout
