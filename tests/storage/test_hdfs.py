"""HDFS, through real pyarrow or TensorFlow's own file system, over a stand-in for libhdfs."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from resilient_tf.runtime import compat
from resilient_tf.runtime.compat import tf
from resilient_tf.storage.stores import UnknownSchemeError, open_store

JOB = """
import os, sys
import tensorflow.compat.v1 as tf
import resilient_tf as rtf

url, state_file = "hdfs://localhost:1" + sys.argv[1], sys.argv[1] + "/checkpoint"
for _ in range(2):
    with tf.Graph().as_default():
        advance = tf.train.get_or_create_global_step().assign_add(1)
        scaffold = tf.train.Scaffold(saver=tf.train.Saver(max_to_keep=2))
        with rtf.ResilientMonitoredSession("", True, url, scaffold, save_checkpoint_steps=1) as sess:
            steps = [sess.run(advance) for _ in range(3)]
    # A reader that has the file open must never see it change.
    if not os.path.exists(state_file + ".held"):
        os.link(state_file, state_file + ".held")
print(steps[-1])
"""


@pytest.fixture(scope="module")
def hadoop(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("The stand-in for libhdfs needs a C compiler.")
    home = tmp_path_factory.mktemp("hadoop")
    library, jvm = home / "lib/native/libhdfs.so", home / "lib/server/libjvm.so"
    for each in (library, jvm):
        each.parent.mkdir(parents=True)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, Path(__file__).parent / "hdfs/libhdfs.c"], check=True
    )
    shutil.copy(library, jvm)
    return {
        **dict.fromkeys(["HADOOP_HDFS_HOME", "HADOOP_HOME", "JAVA_HOME"], str(home)),
        "CLASSPATH": "hadoop-common-3.jar",
    }


def test_a_fresh_directory_trains_prunes_and_resumes(hadoop, tmp_path):
    if importlib.util.find_spec("pyarrow") is None and compat.VERSION >= (2, 6):
        pytest.skip("Neither pyarrow nor this TensorFlow reads HDFS.")
    run, env = tmp_path / "run", {**os.environ, **hadoop, "PYTHONPATH": str(Path(__file__).parents[2])}
    ended = subprocess.run([sys.executable, "-c", JOB, run], env=env, capture_output=True, text=True)
    assert ended.stdout == "6\n", ended.stderr
    assert tf.train.load_variable(str(run), "global_step") == 6
    assert sorted(each.stem for each in run.glob("*.index")) == ["model.ckpt-5", "model.ckpt-6"]
    assert "model.ckpt-6" not in (run / "checkpoint.held").read_text()
    assert not list(run.glob(".resilient_tf.partial-*"))


def test_without_pyarrow_the_scheme_is_left_to_tensorflow(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UnknownSchemeError, match="pyarrow"):
        open_store("hdfs://localhost:1/run")
