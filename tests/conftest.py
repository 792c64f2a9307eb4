import os
import sys

import pytest

# Set before any test module is imported, because TensorFlow, fsspec and gcsfs read them as they load.
os.environ.update(
    TF_CPP_MIN_LOG_LEVEL="2",
    CUDA_VISIBLE_DEVICES="",
    # These keep gcsfs and botocore on loopback. A test that runs an emulator gives its own port.
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    FSSPEC_GCS_TOKEN="anon",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    GCSFS_NO_TELEMETRY="1",
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
)


def pytest_configure(config):
    for name in list(os.environ):
        if name.startswith("RESILIENT_TF_") or name == "TF_CONFIG":
            del os.environ[name]
    # An installed package has registered its plugin already, under the name of its entry point.
    if not config.pluginmanager.has_plugin("resilient_tf"):
        config.pluginmanager.import_plugin("resilient_tf.testing.plugin")


def pytest_runtest_setup(item):
    if item.get_closest_marker("estimator"):
        from resilient_tf.runtime.compat import tf

        if not hasattr(tf, "estimator"):
            pytest.skip("This TensorFlow has no Estimator.")


@pytest.fixture(autouse=True)
def _the_environment_stays_in_its_test():
    before = dict(os.environ)
    yield
    # Not cleared and refilled, since threads may be reading it.
    for name in set(os.environ) - set(before):
        del os.environ[name]
    os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


@pytest.fixture(autouse=True)
def _look_ups_stay_in_their_test():
    yield
    if "resilient_tf.checkpoint.lookup" in sys.modules:
        from resilient_tf.checkpoint import run_names, sharing

        sharing.stop_sharing_all()
        run_names._withheld.clear()


@pytest.fixture
def graph():
    """A fresh default graph."""
    from resilient_tf.runtime.compat import tf

    with tf.Graph().as_default() as fresh:
        yield fresh
