"""What `scripts/check-install` cannot show. That script runs the README's commands."""

import json
import re
import shlex
import sys
from pathlib import Path

import fsspec
import google.protobuf
import pytest

import resilient_tf as rtf
from resilient_tf import cli

ROOT = Path(__file__).parents[2]


def test_the_command_for_other_builds_names_every_dependency_but_tensorflow():
    declared = re.search(r"\ndependencies = \[(.*?)\n\]", (ROOT / "pyproject.toml").read_text(), re.DOTALL)[1]
    command = re.search(
        r"\npip install (.*) && pip install --no-deps \.\n", (ROOT / "README.md").read_text()
    )[1]
    assert shlex.split(command) == re.findall(r'^ +"([^;"]+)",$', declared, re.MULTILINE)


def test_without_gcsfs_a_session_names_the_command_that_keeps_protobuf(graph, monkeypatch):
    def absent(scheme):
        raise ImportError("Please install gcsfs")

    monkeypatch.setattr(fsspec, "get_filesystem_class", absent)
    with pytest.raises(ValueError, match="needs the package gcsfs") as raised:
        rtf.ResilientMonitoredSession(checkpoint_dir="run", resilience=rtf.Options(root="gs://bucket/run"))
    *command, pin = shlex.split(str(raised.value).rpartition("run: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", "gcsfs"]
    assert pin == f"protobuf=={google.protobuf.__version__}"


@pytest.mark.parametrize("second_has_files", [True, False])
def test_doctor_notices_two_tensorflows_on_top_of_each_other(tmp_path, monkeypatch, capsys, second_has_files):
    # On some systems `tensorflow` is an empty package that depends on the real one.
    for name, version, has_files in [
        ("tensorflow-cpu", "2.15.1", True),
        ("tensorflow", "2.22.0", second_has_files),
    ]:
        folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (folder / "RECORD").write_text("tensorflow/__init__.py,,\n" * has_files)
    monkeypatch.syspath_prepend(str(tmp_path))
    assert cli.main(["doctor", "--json"]) == second_has_files
    fixes = [
        each["fix"] for each in json.loads(capsys.readouterr().out)["findings"] if each["status"] == "problem"
    ]
    assert [fix.rpartition("pip ")[2] for fix in fixes] == [
        "install tensorflow-cpu==2.15.1"
    ] * second_has_files
