import pytest

from resilient_tf.checkpoint import sharing
from resilient_tf.checkpoint.stored import mirror
from tests.stores import any_url, bare_url, gcs_url, s3_url  # noqa: F401

from .support import chief


@pytest.fixture(autouse=True)
def _chiefs_are_closed():
    """A mirror that outlived its test would take the faults that a later one sets up."""
    earlier = set(mirror._mirrors)
    yield
    while chief.opened:
        chief.opened.pop().close()
    sharing.stop_sharing_all()
    assert [key for key, each in mirror._mirrors.items() if each._users and key not in earlier] == []


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Moves the test to the machine of that name, and returns the train directory in its own /tmp."""

    def move_to(name):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.setenv("TMPDIR", str(tmp_path / name))
        return tmp_path / name / "train"

    return move_to
