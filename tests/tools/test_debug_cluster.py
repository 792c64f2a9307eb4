"""tfdbg on real, tiny file systems, and the debugging tools on a real cluster."""

import contextlib
import itertools
import os
import signal

import pytest

import resilient_tf as rtf
from resilient_tf.errors import DebugDumpError
from resilient_tf.runtime import compat_debug
from resilient_tf.runtime.compat import tf
from resilient_tf.testing import at_step, linux
from resilient_tf.testing.disks import can_mount

TINY_DISKS = {"bytes": "size=1m", "inodes": "size=64m,nr_inodes=64"}
needs_mounts = pytest.mark.skipif(not can_mount(), reason="a tiny file system needs a mount namespace")


def mount_tiny_disk():
    """Gives the process a file system of its own at TINY_DISK."""
    path = os.environ["TINY_DISK"]
    linux.mount_privately(path, path)
    linux._call("mount", b"tmpfs", os.fsencode(path), b"tmpfs", 0, os.environ["TINY_OPTIONS"].encode())


@pytest.fixture
def tiny_cluster(make_cluster, tmp_path):
    def make(options, ps=0):
        env = {"TINY_DISK": str(tmp_path), "TINY_OPTIONS": options}
        return make_cluster(ps=ps, workers=1, setup=mount_tiny_disk, env=env)

    return make


def model(task, layers=1, width=2):
    with tf.device(task.device_setter):
        values = tf.get_variable("w", initializer=tf.ones([width, width]))
        for _ in range(layers):
            values = tf.tanh(values)
        step = tf.train.get_or_create_global_step()
        return tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(values), step)


def dump_until_refused(task, guarded):
    # The disk fills in the forward pass. In the gradients a folder could fail first, which stock survives.
    train = model(task, layers=80, width=128)
    supervisor = (rtf.Supervisor if guarded else tf.train.Supervisor)()
    session = supervisor.prepare_or_wait_for_session(task.master)
    wrap = rtf.debug.DumpingDebugWrapperSession if guarded else compat_debug.StockDumpingSession
    wrapper = wrap(session, os.path.join(os.environ["TINY_DISK"], "dump"))
    try:
        for _ in range(50):
            wrapper.run(train)
    except DebugDumpError as error:
        session.run(train)
        return {"error": str(error), "step": int(session.run(supervisor.global_step))}
    finally:
        supervisor.stop()


@needs_mounts
@pytest.mark.parametrize("resource", TINY_DISKS)
def test_stock_aborts(tiny_cluster, resource):
    worker = tiny_cluster(TINY_DISKS[resource]).run(dump_until_refused, [False], check=False)["worker:0"]
    assert worker.status == -signal.SIGABRT and "No space left on device" in worker.log


@needs_mounts
@pytest.mark.parametrize("resource", TINY_DISKS)
def test_we_dump_less_and_then_name_the_resource(tiny_cluster, resource):
    worker = tiny_cluster(TINY_DISKS[resource]).run(dump_until_refused, [True])["worker:0"]
    assert f"tfdbg is short of {resource}" in worker.log
    assert f"it lacks {resource}" in worker.value["error"]
    assert worker.value["step"] >= 2


def serve_with_a_full_disk(task):
    with contextlib.suppress(OSError):
        for name in itertools.count():
            with open(os.path.join(os.environ["TINY_DISK"], str(name)), "wb") as file:
                file.write(bytes(1 << 16))
    task.server.join()


@needs_mounts
@pytest.mark.slow
def test_a_full_disk_on_the_ps_is_named(tiny_cluster):
    result = tiny_cluster("size=64m", ps=1).run(dump_until_refused, [True], ps=serve_with_a_full_disk)
    assert "on /job:ps/task:0" in result["worker:0"].value["error"]
    assert "lacks bytes or inodes" in result["worker:0"].value["error"]
    assert result["ps:0"].status is None


def dump_a_tensor_of_unknown_size(task):
    size = tf.placeholder(tf.int32, [1])
    total = tf.reduce_sum(tf.fill(size, 1.0))
    wrapper = rtf.debug.DumpingDebugWrapperSession(
        tf.Session(), os.path.join(os.environ["TINY_DISK"], "dump")
    )
    with pytest.raises(DebugDumpError, match=r"lacks bytes .* until the script is restarted"):
        wrapper.run(total, {size: [1 << 20]})


@needs_mounts
def test_a_tensor_far_larger_than_guessed(tiny_cluster):
    assert tiny_cluster("size=1m").run(dump_a_tensor_of_unknown_size)["worker:0"].status == 0


def train_under_tfdbg(task, how):
    train, root = model(task), os.path.join(task.disk, "dump")
    hooks = [rtf.debug.DumpingDebugHook(root)] if how == "hook" else []
    with rtf.ResilientMonitoredSession(task.master, checkpoint_dir="run", hooks=hooks) as monitored:
        session = monitored if hooks else rtf.debug.DumpingDebugWrapperSession(monitored, root)
        runs = 0
        while session.run([train, tf.train.get_global_step()])[1] < 12:
            runs += 1
    return runs + 1, len([name for name in os.listdir(root) if name.startswith("run_")])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wrapper", "hook"])
def test_dumping_survives_a_recovery(make_cluster, how):
    result = make_cluster().run(train_under_tfdbg, [how], faults=[at_step(4).restart("ps:0")])
    runs, dumps = result["worker:0"].value
    assert result.step >= 12 and dumps >= runs and len(result["ps:0"].statuses) == 2


def look_for_a_planted_log(task):
    with tf.device(task.device_setter):
        w = tf.get_variable("w", initializer=[0.0, 1.0])
        step = tf.train.get_or_create_global_step()
        train = tf.train.AdamOptimizer().minimize(tf.reduce_sum(tf.log(w, name="planted")), step)
    with rtf.ResilientMonitoredSession(task.master) as session:
        return str(rtf.debug.find_nonfinite(session, train)), session.run(w).tolist(), int(session.run(step))


def test_find_nonfinite_in_a_cluster_job(make_cluster):
    report, weights, step = make_cluster(ps=2).run(look_for_a_planted_log)["worker:0"].value
    assert report.startswith("planted (Log)") and 'tf.log(w, name="planted")' in report
    assert (weights, step) == ([0, 1], 0)


def debug_an_unchanged_script(task):
    rtf.install()
    from tensorflow.python import debug as tf_debug

    train, root = model(task), os.path.join(task.disk, "dump")
    with tf.train.MonitoredTrainingSession(task.master, hooks=[tf_debug.DumpingDebugHook(root)]) as session:
        session.run(train)
        with pytest.raises(DebugDumpError, match="path length"):
            tf_debug.DumpingDebugWrapperSession(session, "x" * 300)
    (run,) = os.listdir(root)
    return [datum.node_name for datum in tf_debug.DebugDumpDir(os.path.join(root, run)).dumped_tensor_data]


def test_install_puts_the_guards_in_place(make_cluster):
    assert "Tanh" in make_cluster().run(debug_an_unchanged_script)["worker:0"].value
