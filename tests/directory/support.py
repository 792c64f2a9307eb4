"""Small runs whose every checkpoint tells which save it came from."""

import os
import tempfile

import numpy as np

from resilient_tf.checkpoint.bundle import BundleWriter
from resilient_tf.checkpoint.directory import Commit, RunDirectory, Stamp
from resilient_tf.checkpoint.lookup import literal_prefix
from resilient_tf.checkpoint.saver_retention import SaverRetention
from resilient_tf.options import Options
from resilient_tf.policy import RetryPolicy
from resilient_tf.runtime.compat import tf
from resilient_tf.storage.stores import open_store

DATA = ".data-00000-of-00001"


def options(give_up_after_secs=10.0, **fields):
    retry = RetryPolicy(give_up_after_secs=give_up_after_secs, initial_wait_secs=0.001, max_wait_secs=0.01)
    return Options(retry=retry, **fields)


def chief(path, latest_filename=None, **fields):
    directory = RunDirectory(path, options(**fields), latest_filename)
    # First, since one that fails to open may have started its mirror.
    chief.opened.append(directory)
    directory.open_for_writing()
    directory.retentions = {}
    return directory


chief.opened = []


def write_bundle(prefix, value):
    writer = BundleWriter(str(prefix))
    writer.add("value", np.full(64, value, np.int64))
    writer.finish()


def retention(directory, base="model.ckpt", keep=5, hours=10000.0):
    """That of the directory's Saver for `base`. The one for model.ckpt resumes, as a session's own does."""
    if base not in directory.retentions:
        definition = tf.train.SaverDef(
            save_tensor_name="save", restore_op_name="restore", keep_checkpoint_every_n_hours=hours
        )
        with tf.Graph().as_default():
            saver = tf.train.Saver(saver_def=definition)
        directory.retentions[base] = saver, SaverRetention(saver, directory.script_path, directory.holds)
        if base == "model.ckpt":
            directory.retentions[base][1].inherit(directory.listed())
    saver, found = directory.retentions[base]
    saver.saver_def.max_to_keep = keep or 0
    return found


def save(directory, *steps, value=None, keep=5, hours=10000.0, base="model.ckpt", run="run", **details):
    """Commits each step, holding `value` or else the step. Returns the last prefix."""
    for step in steps:
        with tempfile.TemporaryDirectory() as folder:
            source = os.path.join(folder, "source")
            write_bundle(source, step if value is None else value)
            stamp, kept = Stamp(run, run, step), retention(directory, base, keep, hours)
            prefix = directory.commit(source, Commit(f"{base}-{step}", stamp, kept, **details))
    return prefix


def value_at(prefix):
    """As stock TensorFlow reads it."""
    return int(tf.train.NewCheckpointReader(literal_prefix(str(prefix))).get_tensor("value")[-1])


def resumed(path, **fields):
    """The value that a new process would resume from."""
    best = next(RunDirectory(path, options(**fields)).checkpoints(), None)
    return best and value_at(best.prefix)


def names(url, folder=""):
    return [entry.name for entry in open_store(url).list(folder)]


def steps(url):
    return sorted(
        int(name.split("-")[-1][: -len(".index")]) for name in names(url) if name.endswith(".index")
    )


def flip_a_bit(url, filename):
    store = open_store(url)
    content = bytearray(store.read(filename))
    content[len(content) // 2] ^= 1
    store.write(filename, bytes(content))


def stock_run(folder, *saved_steps, **saver_arguments):
    with tf.Graph().as_default(), tf.Session() as session:
        variable = tf.Variable(np.zeros(64, np.int64), name="value")
        saver = tf.train.Saver(**saver_arguments)
        os.makedirs(folder, exist_ok=True)
        for step in saved_steps:
            session.run(variable.assign(np.full(64, step)))
            saver.save(session, os.path.join(folder, "model.ckpt"), global_step=step)
