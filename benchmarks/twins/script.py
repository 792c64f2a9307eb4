"""A training script for stock TensorFlow, put together from the choices in its argument."""

from __future__ import annotations

import json
import os
import sys

import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import config_pb2

from benchmarks.twins.choices import STEPS, Choices
from benchmarks.twins.model import PRETRAINED, Model, write_pretrained
from benchmarks.twins.moments import reach

DIRECTORY, PRETRAINED_PREFIX, RESULT = "run", "pretrained", "result.json"
SAVE_EVERY = 10


class Program:
    """What the front ends share: the graph, its set-up, a step and the ending."""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.is_first_start = tf.train.latest_checkpoint(DIRECTORY) is None
        self.model = model = Model(choices)
        self.saver = tf.train.Saver(sharded=True)
        self._pretrained = tf.train.Saver(
            {"weights": model.parts if choices.partitions > 1 else model.weights}
        )
        self._frozen = tf.train.Saver({"frozen": model.frozen})
        self._freeze = model.frozen.assign(PRETRAINED["frozen"])
        self._callable = None
        if choices.set_up == "init_from_checkpoint":
            tf.train.init_from_checkpoint(PRETRAINED_PREFIX, {"weights": "weights", "frozen": "frozen"})

    @property
    def directory(self) -> str | None:
        return None if self.choices.saving == "none" else DIRECTORY

    def init_fn(self, session) -> None:
        if self.choices.set_up == "init_fn":
            self._pretrained.restore(session, PRETRAINED_PREFIX)
            self._frozen.restore(session, PRETRAINED_PREFIX)

    def hooks(self) -> list:
        program = self

        class SetUp(tf.train.SessionRunHook):
            def after_create_session(self, session, coord):
                if program.choices.set_up == "hook_restore":
                    program._frozen.restore(session, PRETRAINED_PREFIX)
                elif program.choices.set_up == "hook_assignment":
                    session.run(program._freeze)
                program.session = session

        is_sync = self.choices.update == "sync_replicas"
        return [SetUp(), *([self.model.optimizer.make_session_run_hook(True, 0)] if is_sync else [])]

    def begin(self, session) -> None:
        if self.choices.set_up == "by_hand":
            if self.is_first_start:
                self._pretrained.restore(session, PRETRAINED_PREFIX)
            session.run(self._freeze)
        session.run(self.model.warm_up)

    def advance(self, session, run) -> bool:
        """Makes a step with `run`, unless the count has been reached. Returns whether it did."""
        count = session.run(self.model.count)
        if count >= STEPS:
            return False
        if self.choices.saving == "by_hand" and count and count % SAVE_EVERY == 0:
            self.saver.save(session, f"{DIRECTORY}/model.ckpt", count)
        reach("before_step", count)
        if self.choices.update == "callable":
            self._call_as_keras_does(session)
        else:
            run(self.model.train_op, self.model.feeds)
        return True

    def end(self, session, saves: bool) -> None:
        with open(RESULT, "w") as file:
            json.dump({name: value.tolist() for name, value in session.run(self.model.state).items()}, file)
        reach("last_save")
        if saves and self.directory:
            self.saver.save(session, f"{DIRECTORY}/model.ckpt", STEPS)

    def _call_as_keras_does(self, session) -> None:
        feeds = self.model.feeds
        if self._callable is None:
            options = config_pb2.CallableOptions(
                feed=[each.name for each in feeds], fetch=[self.model.train_op.name]
            )
            self._callable = session._make_callable_from_options(options)
        self._callable(*(each.dtype.as_numpy_dtype(value) for each, value in feeds.items()))


def monitored(choices: Choices, master: str) -> None:
    program, is_scheduled = Program(choices), choices.saving == "scheduled"
    scaffold = tf.train.Scaffold(init_fn=lambda _, session: program.init_fn(session), saver=program.saver)
    if choices.front_end == "creator":
        saving = tf.train.CheckpointSaverHook(DIRECTORY, save_steps=SAVE_EVERY, scaffold=scaffold)
        creator = tf.train.ChiefSessionCreator(scaffold, master, checkpoint_dir=program.directory)
        opened = tf.train.MonitoredSession(creator, [*program.hooks(), *[saving] * is_scheduled], 1)
    else:
        opened = tf.train.MonitoredTrainingSession(
            master,
            checkpoint_dir=program.directory,
            scaffold=scaffold,
            hooks=program.hooks(),
            save_checkpoint_steps=SAVE_EVERY if is_scheduled else None,
            save_summaries_steps=None,
            log_step_count_steps=None,
            stop_grace_period_secs=1,
        )
    with opened as monitored_session:
        program.begin(program.session)
        while program.advance(program.session, monitored_session.run):
            pass
        program.end(program.session, saves=not is_scheduled)


def supervisor(choices: Choices, master: str) -> None:
    program = Program(choices)
    optimizer, is_sync = program.model.optimizer, choices.update == "sync_replicas"
    settings = {}
    if is_sync:
        local_init_op = tf.group(tf.local_variables_initializer(), tf.tables_initializer())
        settings = {
            "local_init_op": local_init_op,
            "ready_for_local_init_op": optimizer.ready_for_local_init_op,
        }
        tf.train.add_queue_runner(optimizer.get_chief_queue_runner())
    save_secs = 600 if choices.saving == "scheduled" else 0
    manager = tf.train.Supervisor(
        logdir=program.directory,
        saver=program.saver,
        init_fn=program.init_fn,
        save_model_secs=save_secs,
        **settings,
    )
    session = manager.prepare_or_wait_for_session(master)
    program.begin(session)
    while program.advance(session, session.run):
        pass
    program.end(session, saves=True)
    manager.request_stop()


def own_loop(choices: Choices, master: str) -> None:
    program, coordinator = Program(choices), tf.train.Coordinator()
    if choices.update == "sync_replicas":
        tf.train.add_queue_runner(program.model.optimizer.get_chief_queue_runner())
    init_op = tf.global_variables_initializer()
    local_init_op = tf.group(tf.local_variables_initializer(), tf.tables_initializer())
    if choices.front_end == "manager":
        session = tf.train.SessionManager(local_init_op).prepare_session(
            master, init_op, program.saver, program.directory, init_fn=program.init_fn
        )
    else:
        session, newest = tf.Session(master), program.directory and tf.train.latest_checkpoint(DIRECTORY)
        if newest:
            program.saver.restore(session, newest)
        else:
            session.run(init_op)
            program.init_fn(session)
        session.run(local_init_op)
    with session:
        tf.train.start_queue_runners(session, coordinator)
        program.begin(session)
        while program.advance(session, session.run):
            pass
        program.end(session, saves=True)
        coordinator.request_stop()


def slim(choices: Choices, master: str) -> None:
    try:
        from tensorflow.contrib.slim import learning
    except ImportError:
        from tf_slim import learning
    program, begun = Program(choices), []

    def train_step(session, *_):
        if not begun:
            begun.append(program.begin(session))
        if program.advance(session, session.run):
            return 0.0, False
        program.end(session, saves=False)
        return 0.0, True

    learning.train(
        program.model.train_op,
        program.directory,
        train_step,
        master=master,
        init_fn=program.init_fn,
        saver=program.saver if program.directory else None,
        save_interval_secs=600 if choices.saving == "scheduled" else 0,
    )


def _no_input() -> dict:
    """The model makes its own."""
    return {}


def estimator(choices: Choices) -> None:
    class Loop(tf.train.SessionRunHook):
        def __init__(self, program):
            self._program, self._has_begun = program, False

        def before_run(self, context):
            if not self._has_begun:
                self._has_begun = True
                self._program.begin(context.session)
            reach("before_step", context.session.run(self._program.model.count))
            return tf.train.SessionRunArgs([], self._program.model.feeds)

        def after_run(self, context, values):
            if context.session.run(self._program.model.count) >= STEPS:
                self._program.end(context.session, saves=False)
                context.request_stop()

    def model_fn(features, mode):
        program = Program(choices)
        scaffold = tf.train.Scaffold(init_fn=lambda _, session: program.init_fn(session), saver=program.saver)
        train_op, hooks = program.model.train_op, [*program.hooks(), Loop(program)]
        return tf.estimator.EstimatorSpec(
            mode, loss=train_op, train_op=train_op, scaffold=scaffold, training_hooks=hooks
        )

    config = tf.estimator.RunConfig(
        save_checkpoints_steps=SAVE_EVERY, save_summary_steps=0, log_step_count_steps=None
    )
    training = tf.estimator.TrainSpec(_no_input, max_steps=STEPS)
    tf.estimator.train_and_evaluate(
        tf.estimator.Estimator(model_fn, DIRECTORY, config), training, tf.estimator.EvalSpec(_no_input)
    )


def main() -> None:
    choices, config = Choices(**json.loads(sys.argv[1])), json.loads(os.environ["TF_CONFIG"])
    tf.disable_eager_execution()
    os.makedirs(DIRECTORY, exist_ok=True)
    job = config["task"]["type"]
    if job == "chief" and not os.path.exists(f"{PRETRAINED_PREFIX}.index"):
        write_pretrained(PRETRAINED_PREFIX)
    if choices.front_end == "estimator":
        return estimator(choices)
    server = tf.train.Server(config["cluster"], job, config["task"]["index"])
    if job == "ps":
        server.join()
    loops = {"monitored": monitored, "creator": monitored, "supervisor": supervisor, "slim": slim}
    loops.get(choices.front_end, own_loop)(choices, server.target)


if __name__ == "__main__":
    main()
