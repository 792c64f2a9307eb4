"""What the tasks of the cluster tests run."""

import contextlib
import glob
import json
import os
import time
from pathlib import Path

import resilient_tf as rtf
from resilient_tf.runtime import compat
from resilient_tf.runtime.compat import tf
from resilient_tf.testing import ClusterError

FOREVER = 10**9


def build(task, resource=False, coupling=None, backups=0):
    """A small regression whose input depends only on the step. Returns its parts by name."""
    with tf.device(task.device_setter), tf.variable_scope("", use_resource=resource):
        step = tf.train.get_or_create_global_step()
        table = tf.get_variable(
            "table", [8, 3], initializer=tf.ones_initializer(), partitioner=tf.fixed_size_partitioner(2)
        )
        weight = tf.get_variable("weight", initializer=[0.5, -0.5, 2.0])
        rows = tf.nn.embedding_lookup(table, [step % 8])
        loss = tf.reduce_sum(tf.square(rows * weight - tf.sin(tf.cast(step, tf.float32))))
        tf.summary.scalar("loss", loss)
        optimizer = tf.train.MomentumOptimizer(0.01, 0.9)
        workers = task.cluster.num_tasks("worker")
        if coupling == "sync":
            optimizer = tf.train.SyncReplicasOptimizer(optimizer, workers - backups, workers)
        gradients = optimizer.compute_gradients(loss)
        # Without this, an update may overtake another gradient's read, and runs would not repeat exactly.
        ordered = [] if coupling == "sync" else [tf.group([gradient for gradient, _ in gradients])]
        with tf.control_dependencies(ordered):
            train_op = optimizer.apply_gradients(gradients, step)
        local_init_op = None
        if coupling == "barrier":
            train_op = barrier(task, "step", train_op)
            local_init_op = barrier(task, "start", tf.local_variables_initializer())
    return {"step": step, "train_op": train_op, "optimizer": optimizer, "local_init_op": local_init_op}


def barrier(task, name, after):
    workers = task.cluster.num_tasks("worker")
    with tf.device("/job:ps/task:0"):
        queues = [tf.FIFOQueue(workers, [tf.bool], [[]], shared_name=f"{name}{i}") for i in range(workers)]
        with tf.control_dependencies([after]):
            signals = [queue.enqueue(False) for i, queue in enumerate(queues) if i != task.index]
        return tf.group(signals, queues[task.index].dequeue_many(workers - 1), name=f"{name}_barrier")


class ReportState(tf.train.SessionRunHook):
    """Reports the step that the session began at, and keeps the state that it ended with."""

    def __init__(self, task):
        self.task, self.first_step, self.state = task, None, None

    def after_create_session(self, session, coord):
        if self.first_step is None:
            self.first_step = int(session.run(tf.train.get_global_step()))
            self.task.report({"first_step": self.first_step})

    def end(self, session):
        self.state = session.run({variable.op.name: variable for variable in tf.global_variables()})


def train(task, last_step=FOREVER, settings=None):
    """One loop for all wrappers. `settings` holds `build`'s keywords, and those named here."""
    settings = dict(settings or {})
    wrapper = settings.pop("wrapper", "monitored")
    directory = settings.pop("directory", "checkpoints")
    arguments = settings.pop("arguments", {})
    options = settings.pop("options", {})
    own_steps = settings.pop("own_steps", {}).get(task.name)
    pause = settings.pop("pause", 0.002)
    model = build(task, **settings)
    events, stop_file = [], os.environ.get("STOP_FILE", "")
    arguments = {**arguments, "resilience": rtf.Options(on_event=events.append, **options)}
    watcher = ReportState(task)
    opener = {"monitored": _monitored, "supervisor": _supervised}[wrapper]
    with opener(task, model, directory, watcher, arguments) as (sess, should_stop):
        taken = 0
        while not should_stop() and taken != own_steps and not os.path.exists(stop_file):
            if last_step != FOREVER and compat.unwrap(sess).run(model["step"]) >= last_step:
                break
            sess.run(model["train_op"])
            taken += 1
            time.sleep(pause)
    recoveries = [
        vars(event) for event in events if event.kind == "recovery" and task.index == int(event.task[-1])
    ]
    return {"first_step": watcher.first_step, "state": watcher.state, "recoveries": recoveries}


def finish(cluster):
    """Ends the loops that `train` runs, and returns the result."""
    open(os.path.join(cluster.shared, "stop"), "w").close()
    try:
        return cluster.wait()
    finally:
        os.remove(os.path.join(cluster.shared, "stop"))


def start(cluster, workers=2, until=30, only=None, env=None, **settings):
    """Starts `train` with no last step, and waits until it is under way."""
    cluster.start(train, (FOREVER, settings), only=only, env=env)
    if only is None:
        all_step(cluster, workers)
        cluster.wait_for_step(until)


def spooled(cluster, task="worker:0"):
    """The descriptions of the task's snapshots, oldest first."""
    found = []
    for path in map(Path, glob.glob(f"{cluster.disk(task)}/tmp/resilient_tf-spool-*/*/snapshot.json")):
        with contextlib.suppress(OSError, ValueError):
            found.append({**json.loads(path.read_text()), "folder": path.parent})
    return sorted(found, key=lambda snapshot: snapshot["serial"])


def wait_for_snapshot(cluster):
    """Waits for a snapshot of the present step or a later one, and returns its step."""
    step = cluster.step
    cluster.wait_until(lambda: any(snapshot["step"] >= step for snapshot in spooled(cluster)))
    return step


def wait_for_strike(task):
    """In a task: goes on once the test's `struck_by` is done."""
    task.report("waiting")
    while not os.path.exists(os.environ["STOP_FILE"] + ".struck"):
        time.sleep(0.01)


def struck_by(cluster, fault, task="worker:0"):
    cluster.wait_until(lambda: "waiting" in cluster.result()[task].reports)
    fault()
    (cluster.shared / "stop.struck").touch()
    return cluster


def reset_until(cluster, task, noticed, witness="worker:0"):
    """TensorFlow 1.15 sometimes rides out a reset with no error, so it may take several."""

    def rode_it_out():
        result = cluster.result()
        ended = result.faults[-1].ended
        return ended and any(step.task == witness and step.started > ended for step in result.steps[-50:])

    while not noticed():
        cluster.reset(task, seconds=0.3)
        cluster.wait_until(lambda: noticed() or rode_it_out())


def reset_and_recover(cluster, task="ps:0", witness="worker:0"):
    def recoveries():
        return cluster.result()[witness].log.count("recovered in")

    before = recoveries()
    reset_until(cluster, task, lambda: recoveries() > before, witness)


def die_of_a_reset(cluster):
    with contextlib.suppress(ClusterError):  # A wait notices that the task has failed.
        reset_until(cluster, "ps:0", lambda: cluster.result()["worker:0"].status is not None)
    return cluster.wait_for_exit("worker:0").error.partition(":")[0]


def all_step(cluster, workers=2):
    for index in range(workers):
        cluster.wait_for_step(task=f"worker:{index}")


@contextlib.contextmanager
def _monitored(task, model, directory, watcher, arguments):
    hooks = [watcher]
    if isinstance(model["optimizer"], tf.train.SyncReplicasOptimizer):
        hooks.append(model["optimizer"].make_session_run_hook(task.is_chief))
    scaffold = tf.train.Scaffold(local_init_op=model["local_init_op"])
    with rtf.ResilientMonitoredSession(
        task.master, task.is_chief, directory, scaffold, hooks, **arguments
    ) as sess:
        yield sess, sess.should_stop


@contextlib.contextmanager
def _supervised(task, model, directory, watcher, arguments):
    optimizer = model["optimizer"]
    is_sync = isinstance(optimizer, tf.train.SyncReplicasOptimizer)
    init_tokens = optimizer.get_init_tokens_op() if is_sync else None
    if model["local_init_op"] is not None:
        ready = tf.report_uninitialized_variables(tf.global_variables())
        arguments = {**arguments, "local_init_op": model["local_init_op"], "ready_for_local_init_op": ready}
    supervisor = rtf.Supervisor(is_chief=task.is_chief, logdir=directory, **arguments)
    with supervisor.managed_session(task.master) as sess:
        watcher.after_create_session(sess, supervisor.coord)
        if is_sync and task.is_chief:
            supervisor.start_queue_runners(sess, [optimizer.get_chief_queue_runner()])
            sess.run(init_tokens)
        yield sess, supervisor.should_stop
        watcher.end(sess)
        if task.is_chief and directory:
            supervisor.saver.save(sess, supervisor.save_path, global_step=model["step"])


STOCK = {"RESILIENT_TF_DISABLE": "1"}


def impatient(seconds):
    return {"RESILIENT_TF_GIVE_UP_AFTER_SECS": str(seconds)}
