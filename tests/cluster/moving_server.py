"""A server that returns under its old name at a new address.

It must run in private mount and network namespaces, where it may replace /etc/hosts.
"""

import contextlib
import socket
import subprocess
import sys
import threading
from pathlib import Path

import tensorflow.compat.v1 as tf

NAMED_PORT, REAL_PORT = 2001, 2002
WORKER = ["localhost:2003"]
SERVE = f"""
import sys, tensorflow.compat.v1 as tf
server = tf.train.Server({{"ps": ["localhost:{REAL_PORT}"], "worker": {WORKER}}}, "ps", 0)
print(flush=True)
sys.stdin.read()
"""


def pump(source, sink):
    with contextlib.suppress(OSError):
        for data in iter(lambda: source.recv(65536), b""):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def forward(listener):
    with contextlib.suppress(OSError):
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", REAL_PORT))
            for source, sink in (ends, ends[::-1]):
                threading.Thread(target=pump, args=(source, sink), daemon=True).start()


@contextlib.contextmanager
def server_at(address):
    """TensorFlow listens on every address, so a forwarder gives the server just one."""
    Path("hosts").write_text(f"127.0.0.1 localhost\n{address} ps.test\n")
    with subprocess.Popen(
        [sys.executable, "-c", SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        with socket.socket() as listener:
            listener.bind((address, NAMED_PORT))
            listener.listen()
            threading.Thread(target=forward, args=(listener,), daemon=True).start()
            try:
                yield
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                process.kill()


tf.disable_eager_execution()
Path("hosts").write_text("127.0.0.1 localhost\n")
subprocess.run(["mount", "--bind", "hosts", "/etc/hosts"], check=True)
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
worker = tf.train.Server({"ps": [f"ps.test:{NAMED_PORT}"], "worker": WORKER}, "worker", 0)
with tf.device("/job:ps/task:0"):
    step = tf.train.get_or_create_global_step()
    advance, saver = step.assign_add(1), tf.train.Saver()
with server_at("127.0.0.2"):
    sess = tf.train.MonitoredTrainingSession(worker.target, checkpoint_dir="run")
    print(sess.run(advance))
    saver.save(sess, "run/model.ckpt", global_step=step)
with server_at("127.0.0.3"), sess:
    print(sess.run(advance))
