import pathlib
import subprocess
import sys

import pytest
from hypothesis import given, settings, strategies

from resilient_tf.storage.resolver import is_url, origin, resolve_checkpoint_dir

ROOT = "gs://bucket/run"


@pytest.mark.parametrize(
    ("path", "resolved"),
    [
        ("/tmp/imagenet_train", f"{ROOT}/imagenet_train"),
        ("/var/tmp/a/b/", f"{ROOT}/a/b"),
        ("/dev/shm//a", f"{ROOT}/a"),
        ("/scratch/job7/a", f"{ROOT}/a"),
        ("/tmp", ROOT),
        ("ckpt", f"{ROOT}/ckpt"),
        ("./a/../run [1] é", f"{ROOT}/run [1] é"),
        (pathlib.Path("ckpt"), f"{ROOT}/ckpt"),
        (b"ckpt", f"{ROOT}/ckpt"),
        ("/tmpfs/a", "/tmpfs/a"),
        ("/data/a/", "/data/a"),
        ("GS://other/Run/", "gs://other/Run"),
        ("bare:///a", "bare:///a"),
        ("file:///tmp/a", "file:///tmp/a"),
    ],
)
def test_with_a_root(path, resolved, monkeypatch):
    monkeypatch.setenv("TMPDIR", "/scratch/job7/")
    assert resolve_checkpoint_dir(path, ROOT + "/") == resolved
    monkeypatch.setenv("RESILIENT_TF_ROOT", ROOT)
    assert resolve_checkpoint_dir(path) == resolved


def test_without_a_root_a_path_stays_and_a_temporary_one_warns_once(caplog):
    for path in ("ckpt", "../ckpt", "/data/a", "/tmp/warned-once", "/tmp/warned-once"):
        assert resolve_checkpoint_dir(path) == path
    (warning,) = caplog.messages
    assert "/tmp/warned-once" in warning and "RESILIENT_TF_ROOT" in warning


@pytest.mark.parametrize("path", ["..", "../x", "a/../../x", "/tmp/../etc"])
def test_no_path_escapes_the_root(path):
    with pytest.raises(ValueError, match="outside the root"):
        resolve_checkpoint_dir(path, ROOT)


@pytest.mark.parametrize(
    "text",
    ["gs://", "gs:///a", "gs:/b/a", "gs:b", "gs//b", "://b", " gs://b", "gs://a b/c", "gs://b/../c", "file://a/b",
     "gs://b/gs://c", "a\nb", "a\0b", " ", pathlib.Path("gs://b/a")],
)  # fmt: skip
def test_a_malformed_place_is_refused_as_path_and_as_root(text):
    with pytest.raises(ValueError, match="checkpoint directory"):
        resolve_checkpoint_dir(text, ROOT)
    with pytest.raises(ValueError, match="checkpoint root"):
        resolve_checkpoint_dir("ckpt", text)


def test_other_bad_input():
    with pytest.raises(ValueError, match="absolute path"):
        resolve_checkpoint_dir("ckpt", "bucket/run")
    with pytest.raises(TypeError, match="NoneType"):
        resolve_checkpoint_dir(None)


@settings(derandomize=True, database=None, deadline=None)
@given(
    strategies.sampled_from(["", "/tmp/", "/var/tmp/"]),
    strategies.lists(strategies.sampled_from(["a", "..", ".", "tmp", "é [1]"]), min_size=1, max_size=5),
    strategies.sampled_from([ROOT, "/tmp/root", "/mnt/root"]),
)
def test_a_result_is_inside_the_root_and_resolves_to_itself(start, parts, root):
    try:
        resolved = resolve_checkpoint_dir(start + "/".join(parts), root)
    except ValueError:
        assert ".." in parts
        return
    assert (resolved + "/").startswith(root + "/") and ".." not in resolved
    assert resolve_checkpoint_dir(resolved, root) == resolved


def test_origins_differ_between_temporary_and_relative_paths_only():
    assert origin("/tmp/a") == origin("/var/tmp/a") != origin("a")
    assert is_url("s3://b") and not is_url(pathlib.Path("/a"))


def test_storage_does_without_tensorflow():
    code = "import sys, resilient_tf.storage.stores; print('tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"False"
