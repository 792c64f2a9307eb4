"""The training programs, the same for each side but for the session's class."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import resource
import time
from typing import Any, Callable, Iterator

import psutil

import resilient_tf as rtf
from resilient_tf.cli.drill.job import barrier, own_devices, wait_for_chief
from resilient_tf.cluster import sockets
from resilient_tf.runtime.compat import tf
from resilient_tf.testing import Task

from .job import OURS, STOCK, TUNED, Job
from .models import MODELS

_TUNED_WAIT_SECS = 0.25


class Training:
    def __init__(self, task: Task, job: Job) -> None:
        self.task, self.job = task, job
        self.sync: Any = None
        self.local_init_op: Any = None
        with tf.device(task.device_setter):
            self.global_step = tf.train.get_or_create_global_step()
            self.model = MODELS[job.model](job)
            self.train_op = self._train_op()
            if job.coupling == "barrier":
                self.train_op = barrier(task, "step", self.train_op)
                self.local_init_op = barrier(task, "start", tf.local_variables_initializer())
        if job.side == TUNED:
            manager = tf.train.SessionManager
            manager.__init__ = functools.partialmethod(manager.__init__, recovery_wait_secs=_TUNED_WAIT_SECS)
        if job.side == STOCK and job.waits_for_chief and not task.is_chief and not task.attempt:
            wait_for_chief(task)

    def _train_op(self) -> Any:
        if self.model.loss is None:
            return tf.assign_add(self.global_step, self.model.increment).op
        optimizer = tf.train.GradientDescentOptimizer(0.1)
        if self.job.coupling == "sync":
            workers = self.task.cluster.num_tasks("worker")
            optimizer = self.sync = tf.train.SyncReplicasOptimizer(optimizer, workers, workers)
        return optimizer.minimize(self.model.loss, self.global_step)

    def step(self, sess: Any) -> bool:
        """Makes a step, and tells whether to go on."""
        earliest_end = time.monotonic() + self.job.least_step_secs
        sess.run(self.train_op)
        time.sleep(max(self.job.pace_secs, earliest_end - time.monotonic()))
        return not os.path.exists(self.job.stop_file)

    def open_session(self, saver: Any = None) -> Any:
        job, task = self.job, self.task
        hooks = [self.sync.make_session_run_hook(task.is_chief)] if self.sync else []
        if job.last_step:
            hooks.append(tf.train.StopAtStepHook(last_step=job.last_step))
        return (rtf.ResilientMonitoredSession if job.side == OURS else tf.train.MonitoredTrainingSession)(
            task.master,
            task.is_chief,
            job.directory,
            tf.train.Scaffold(local_init_op=self.local_init_op, saver=saver),
            hooks,
            save_checkpoint_secs=self._save_secs(),
            config=own_devices(task),
        )

    def run(self, step: Callable[[Any], bool]) -> None:
        getattr(self, f"_under_{self.job.wrapper}")(step)

    def _save_secs(self) -> float | None:
        return self.job.tuned_save_secs if self.job.side == TUNED else self.job.save_secs

    def _under_monitored(self, step: Callable[[Any], bool]) -> None:
        with self.open_session() as sess:
            while not sess.should_stop() and step(sess):
                pass
            if self.model.accuracy is not None and self.task.is_chief:
                self.task.report(accuracy=sess.run_step_fn(self._accuracy))

    def _accuracy(self, step_context: Any) -> float:
        return float(step_context.session.run(self.model.accuracy))

    def _under_supervisor(self, step: Callable[[Any], bool]) -> None:
        task, more = self.task, {}
        if self.local_init_op is not None:
            more["local_init_op"] = self.local_init_op
        if self.sync:
            more["local_init_op"] = self.sync.chief_init_op if task.is_chief else self.sync.local_step_init_op
            more["ready_for_local_init_op"] = self.sync.ready_for_local_init_op
            first_tokens = self.sync.get_init_tokens_op()
        supervisor = (rtf.Supervisor if self.job.side == OURS else tf.train.Supervisor)(
            is_chief=task.is_chief,
            logdir=self.job.directory,
            save_model_secs=self._save_secs(),
            recovery_wait_secs=_TUNED_WAIT_SECS if self.job.side == TUNED else 30,
            **more,
        )
        with supervisor.managed_session(task.master, own_devices(task)) as sess:
            if self.sync and task.is_chief:
                supervisor.start_queue_runners(sess, [self.sync.get_chief_queue_runner()])
                sess.run(first_tokens)
            while not supervisor.should_stop() and step(sess):
                pass

    def _under_creator(self, step: Callable[[Any], bool]) -> None:
        task, directory, hooks = self.task, self.job.directory, []
        creator = tf.train.WorkerSessionCreator(master=task.master, config=own_devices(task))
        if task.is_chief:
            creator = tf.train.ChiefSessionCreator(None, task.master, own_devices(task), directory)
            hooks.append(tf.train.CheckpointSaverHook(directory, self._save_secs()))
        with tf.train.MonitoredSession(creator, hooks) as sess:
            while step(sess):
                pass

    @contextlib.contextmanager
    def plain_session(self) -> Iterator[Any]:
        missing = tf.report_uninitialized_variables()
        with tf.Session(self.task.master, config=own_devices(self.task)) as sess:
            if self.task.is_chief:
                sess.run(tf.global_variables_initializer())
            while sess.run(missing).size:
                time.sleep(_TUNED_WAIT_SECS)
            yield sess

    def _under_plain(self, step: Callable[[Any], bool]) -> None:
        with self.plain_session() as sess:
            while step(sess):
                pass

    def _under_slim(self, step: Callable[[Any], bool]) -> None:
        more = {} if self.local_init_op is None else {"local_init_op": self.local_init_op}
        rtf.slim.train(
            self.train_op,
            self.job.directory,
            train_step_fn=lambda sess, *_: (0.0, not step(sess)),
            master=self.task.master,
            is_chief=self.task.is_chief,
            save_interval_secs=self._save_secs(),
            sync_optimizer=self.sync,
            session_config=own_devices(self.task),
            **more,
        )


def train(task: Task, job: Job) -> None:
    gc.unfreeze()  # As in a process that has imported TensorFlow itself.
    training = Training(task, job)
    training.run(training.step)


def count_steps(task: Task, job: Job) -> list[float]:
    """Returns when each step ended."""
    training, ends = Training(task, job), []
    with training.plain_session() if job.wrapper == "plain" else training.open_session() as sess:
        sess.run(training.train_op)
        task.report("started")
        while not os.path.exists(job.stop_file):
            for _ in range(20):
                sess.run(training.train_op)
                ends.append(time.time())
    return ends


def save_twice(task: Task, job: Job) -> dict[str, float]:
    """The bytes that the second save moves over this process's connections, and those that had changed."""
    training, saver = Training(task, job), tf.train.Saver(sharded=True)

    def save(step_context: Any) -> tuple[str, int]:
        before = sum(sockets.bytes_moved().values())
        prefix = saver.save(step_context.session, os.path.join(job.directory, "own"), training.global_step)
        return prefix, sum(sockets.bytes_moved().values()) - before

    with training.open_session(saver) as sess:
        first, _ = sess.run_step_fn(save)
        for _ in range(200):
            sess.run(training.train_op)
        second, moved = sess.run_step_fn(save)
    changed = 0
    for table in tf.trainable_variables():
        old, new = (tf.train.load_variable(prefix, table.op.name) for prefix in (first, second))
        changed += new[(old != new).any(axis=1)].nbytes
    return {"moved": moved, "changed": changed}


def _untouched_bytes() -> int:
    """The pages of libraries that importing TensorFlow touches, and that this forked process has not."""
    own = {mapping.path: mapping.rss for mapping in psutil.Process().memory_maps()}
    return sum(max(0, each.rss - own.get(each.path, 0)) for each in psutil.Process().parent().memory_maps())


def save_or_restore(task: Task, job: Job) -> dict[str, float]:
    """Opens a session, which restores if it can. If it could not, makes a step and saves."""
    training = Training(task, job)
    saver = tf.train.Saver(sharded=True)
    with tf.device(task.device_setter):
        last = tf.global_variables()[-1]
        with tf.device(last.device):
            sample = tf.reduce_sum(tf.gather(last, [last.shape.as_list()[0] - 1]))

    def look(step_context: Any) -> Any:
        return step_context.session.run((training.global_step, sample))

    def save(step_context: Any) -> None:
        saver.save(step_context.session, os.path.join(job.directory, "model.ckpt"), 1, write_meta_graph=False)

    started = time.perf_counter()
    with training.open_session(saver) as sess:
        if not sess.run_step_fn(look)[0]:
            sess.run(training.train_op)
            started = time.perf_counter()
            sess.run_step_fn(save)
        seconds = time.perf_counter() - started
        value = sess.run_step_fn(look)[1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + _untouched_bytes()
    return {"seconds": seconds, "peak_mib": peak / 2**20, "sample": float(value)}
