"""Guarded tfdbg in one process: with room it is stock, and each shortage is named."""

import errno
import io
import os
import re
import resource

import pytest
from tensorflow.python import debug as stock

from resilient_tf import debug
from resilient_tf.errors import DebugDumpError
from resilient_tf.runtime.compat import tf


@pytest.fixture
def session(graph):
    w = tf.get_variable("layer/w", initializer=tf.ones([300, 300]))
    tf.reduce_sum(tf.square(w), name="loss")
    with tf.Session() as session:
        session.run(w.initializer)
        yield session


def dumped(root):
    """The files below `root`, without their times and hashes."""
    paths = [
        os.path.relpath(os.path.join(at, name), root) for at, _, names in os.walk(root) for name in names
    ]
    return sorted(re.sub(r"\d{6,}", "", path) for path in paths)


def tensors_in(root):
    (run,) = root.iterdir()
    return {datum.node_name for datum in stock.DebugDumpDir(str(run)).dumped_tensor_data}


def test_with_room_a_wrapper_dumps_as_stock_does(session, tmp_path):
    wrappers = [
        module.DumpingDebugWrapperSession(session, str(tmp_path / module.__name__))
        for module in (stock, debug)
    ]
    for wrapper in wrappers:
        assert (
            wrapper.run("loss:0")
            == wrapper.make_callable(session.graph.get_tensor_by_name("loss:0"))()
            == 90000
        )
    assert dumped(tmp_path / debug.__name__) == dumped(tmp_path / stock.__name__) != []


def test_with_room_a_hook_dumps_as_stock_does(session, tmp_path):
    for module in (stock, debug):
        with tf.train.MonitoredSession(
            hooks=[module.DumpingDebugHook(str(tmp_path / module.__name__))]
        ) as hooked:
            hooked.run("loss:0")
    assert dumped(tmp_path / debug.__name__) == dumped(tmp_path / stock.__name__) != []


@pytest.fixture
def quota(monkeypatch):
    """A quota of 400 kB. Setting a real one takes privileges and a file system made for it."""

    def allocate(descriptor, offset, size):
        if size > 400_000:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "posix_fallocate", allocate, raising=False)
    # Or the guard would derive it from the quota, and TensorFlow keep it for all later tests.
    monkeypatch.setenv("TFDBG_DISK_BYTES_LIMIT", str(1 << 36))


def test_a_quota_costs_the_large_tensors(session, tmp_path, quota, caplog):
    wrapper = debug.DumpingDebugWrapperSession(session, str(tmp_path))
    assert wrapper.run("loss:0") == 90000
    assert "loss" in tensors_in(tmp_path) and "Square" not in tensors_in(tmp_path)
    wrapper.run("loss:0")
    assert caplog.text.count("short of quota") == 1


@pytest.mark.parametrize("as_hook", [False, True])
def test_the_command_line_debugger_dumps_less(session, tmp_path, quota, monkeypatch, capsys, caplog, as_hook):
    monkeypatch.setattr("sys.stdin", io.StringIO("run\nlt\nrun\n"))
    monkeypatch.setenv("HOME", str(tmp_path))
    arguments = {"ui_type": "readline", "dump_root": str(tmp_path / "dump")}
    if as_hook:
        debugged = tf.train.MonitoredSession(hooks=[debug.LocalCLIDebugHook(**arguments)])
    else:
        debugged = debug.LocalCLIDebugWrapperSession(session, **arguments)
    assert debugged.run("loss:0") == 90000
    listing = capsys.readouterr().out.partition("dumped tensor(s)")[2]
    assert "loss:0" in listing and "Square:0" not in listing and "short of quota" in caplog.text


def test_an_op_whose_name_is_too_long_is_left_out(session, tmp_path, caplog):
    long = tf.identity(session.graph.get_tensor_by_name("loss:0"), name="x" * 250)
    wrapper = debug.DumpingDebugWrapperSession(session, str(tmp_path))
    assert wrapper.run(long) == 90000
    assert "Square" in tensors_in(tmp_path) and "short of path length" in caplog.text


def test_a_refused_wrapper_leaves_the_session_open(session, tmp_path):
    with pytest.raises(DebugDumpError, match="lacks path length"):
        debug.DumpingDebugWrapperSession(session, str(tmp_path / ("x" * 300)))
    assert session.run("loss:0") == 90000


def test_no_permission(session, tmp_path, monkeypatch):
    def denied(*args):
        raise PermissionError(errno.EACCES, "Permission denied")

    # No mode bits stop root, whom the tests may run as.
    monkeypatch.setattr(os, "mkdir", denied)
    with pytest.raises(DebugDumpError, match=r"lacks permission \(Permission denied\)"):
        debug.DumpingDebugWrapperSession(session, str(tmp_path))


def test_no_descriptors(session, tmp_path):
    wrapper = debug.DumpingDebugWrapperSession(session, str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(DebugDumpError, match="lacks file descriptors"):
            wrapper.run("loss:0")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_each_stock_class_has_its_replacement():
    for theirs, ours in debug._replacements().items():
        assert issubclass(ours, theirs) and getattr(stock, ours.__name__) is theirs
