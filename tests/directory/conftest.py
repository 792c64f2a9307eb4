import pytest

from tests.stores import any_url, bare_url, gcs_url, s3_url  # noqa: F401

from .support import chief


@pytest.fixture(autouse=True)
def _chiefs_are_closed():
    yield
    while chief.opened:
        chief.opened.pop().close()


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
