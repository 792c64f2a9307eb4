import pytest

from resilient_tf.runtime.compat import tf
from tests.stores import bare_url  # noqa: F401

# TensorFlow's own Supervisor threads need it.
tf.disable_eager_execution()


@pytest.fixture(scope="session")
def _server():
    return tf.train.Server.create_local_server()


@pytest.fixture
def server_master(_server):
    """A server in this process, emptied for each test."""
    tf.Session.reset(_server.target, ["resilient-tf", _server.server_def.job_name])
    return _server.target


@pytest.fixture(params=["in_process", "server"])
def master(request):
    return "" if request.param == "in_process" else request.getfixturevalue("server_master")


@pytest.fixture
def run_dir(tmp_path):
    return str(tmp_path / "run")
