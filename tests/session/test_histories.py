"""Stock TensorFlow is the oracle: the same history of saves, restarts, edits and moves is played on both.

Whatever stock keeps, we keep with the same values. What we keep besides has to be excused by a row of the
table in docs/differences.md.
"""

import contextlib
import os
import pathlib
import re
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import resilient_tf as rtf
from resilient_tf.checkpoint import sharing
from resilient_tf.runtime import compat
from resilient_tf.runtime.compat import tf
from resilient_tf.storage import local

STATE_FILES = ("checkpoint", "best_checkpoint")
KEEP = st.sampled_from([None, 0, 1, 2, 3, 5])
SAVES = st.fixed_dictionaries(
    {
        "saver": st.sampled_from([0, 0, 0, 1, 1, 2]),
        "prefix": st.sampled_from(["model.ckpt", "model.ckpt", "model.ckpt", "agent0", "agent1"]),
        "numbered": st.sampled_from([True, True, True, False]),
        "latest_filename": st.sampled_from([None] * 5 + ["best_checkpoint"]),
        "write_state": st.sampled_from([True] * 7 + [False]),
        "write_meta_graph": st.sampled_from([False, False, True]),
    }
)


class Side:
    """A job on stock TensorFlow."""

    def __init__(self, home):
        self.home, self.moves, self.session = pathlib.Path(home), 0, None
        self._open = contextlib.ExitStack()

    @property
    def typed(self):
        return self.home / f"train{self.moves}"

    @property
    def record(self):
        return self.typed

    def monitored(self, **arguments):
        return compat.stock_training_session(**arguments)

    def supervisor(self, **arguments):
        return compat.StockSupervisor(**arguments)

    def latest(self, state_file):
        return tf.train.latest_checkpoint(str(self.typed), state_file)

    def start(self, keeps, resumes, scheduled):
        """Returns the values that it begins with, or the class of its error."""
        self.typed.mkdir(exist_ok=True, parents=True)
        directory = str(self.typed) if resumes else None
        self._open.enter_context(tf.Graph().as_default())
        self.step = tf.train.get_or_create_global_step()
        a, b = (tf.get_variable(name, initializer=0.0, use_resource=False) for name in "ab")
        self.amount = tf.placeholder(tf.float32, [])
        self.train_op = tf.group(
            self.step.assign_add(1), a.assign_add(self.amount), b.assign_sub(self.amount)
        )
        # With absolute paths, stock could not follow a move, and would prune a copy's original.
        self.savers = [
            tf.train.Saver(held, max_to_keep=keep, save_relative_paths=True)
            for held, keep in zip([None, None, [a]], keeps)
        ]
        try:
            if scheduled:
                quiet = {"save_summaries_steps": None, "log_step_count_steps": None}
                scaffold = tf.train.Scaffold(saver=self.savers[0])
                opened = self.monitored(
                    checkpoint_dir=directory, scaffold=scaffold, save_checkpoint_steps=2, **quiet
                )
                self.loop = self._open.enter_context(opened)
            else:
                supervisor = self.supervisor(
                    logdir=directory,
                    saver=self.savers[0],
                    save_model_secs=0,
                    summary_op=None,
                    summary_writer=None,
                )
                self.loop = self._open.enter_context(
                    supervisor.managed_session(start_standard_services=False)
                )
        except (tf.errors.NotFoundError, ValueError) as error:
            self.stop()
            return type(error)
        self.session = compat.unwrap(self.loop)
        return self.session.run([self.step, a, b])

    def train(self, amount):
        self.loop.run(self.train_op, {self.amount: amount})

    def save(self, saver, prefix, numbered, **arguments):
        step = self.step if numbered else None
        saved = self.savers[saver].save(self.session, str(self.typed / prefix), step, **arguments)
        return [os.path.relpath(path, self.typed) for path in (saved, *self.savers[saver].last_checkpoints)]

    def stop(self):
        self.session = None
        self._open.close()
        tf.summary.FileWriterCache.clear()

    def relocate(self, how):
        old, self.moves = self.record, self.moves + 1
        self.record.parent.mkdir(parents=True, exist_ok=True)
        how(str(old), str(self.record))

    def listing(self, state_file):
        state = tf.train.get_checkpoint_state(str(self.record), state_file)
        paths = [state.model_checkpoint_path, *state.all_model_checkpoint_paths] if state else []
        return [os.path.relpath(path, self.record) for path in paths]

    def files(self):
        return {path.name for path in self.record.glob("*") if re.match(r"model\.ckpt|agent", path.name)}

    def names(self):
        return {name[: -len(".index")] for name in self.files() if name.endswith(".index")}

    def values(self, prefix):
        reader = tf.train.NewCheckpointReader(str(self.record / prefix))
        return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


class OurSide(Side):
    options = rtf.Options()

    def monitored(self, **arguments):
        return rtf.ResilientMonitoredSession(**arguments, resilience=self.options)

    def supervisor(self, **arguments):
        return rtf.Supervisor(**arguments, resilience=self.options)

    def latest(self, state_file):
        return rtf.latest_checkpoint(self.typed, state_file, resilience=self.options)


class RootedSide(OurSide):
    """The record is elsewhere, and each start may be on a new machine."""

    @property
    def options(self):
        return rtf.Options(root=self.home / f"root{self.moves}")

    @property
    def typed(self):
        return self.home / "train"

    @property
    def record(self):
        return pathlib.Path(rtf.resolve_checkpoint_dir(self.typed, self.options.root))

    def stop(self):
        super().stop()
        self.leave_machine(wipe=False)

    def leave_machine(self, wipe):
        sharing.stop_sharing_all()
        if wipe:
            shutil.rmtree(self.typed, ignore_errors=True)

    def relocate(self, how):
        self.leave_machine(wipe=False)
        super().relocate(how)


def prefix_of(name):
    return re.sub(r"-\d+$", "", name)


class Histories(RuleBasedStateMachine):
    our_kind = OurSide

    def __init__(self):
        super().__init__()
        self.home = tempfile.TemporaryDirectory()
        self.stock, self.ours = Side(f"{self.home.name}/stock"), self.our_kind(f"{self.home.name}/ours")
        self.amount = 0
        self.excused = set()
        self.inherited = set()
        self.own_prefixes = set()

    def teardown(self):
        self.both(Side.stop)
        self.ours.stop()
        self.home.cleanup()

    def both(self, action):
        # A graph is the default from its side's start to its stop, so the sides have to nest.
        order = (self.ours, self.stock) if action is Side.stop else (self.stock, self.ours)
        first, second = map(action, order)
        assert first == second

    @property
    def is_running(self):
        return self.stock.session is not None

    @property
    def has_run(self):
        return not self.is_running and bool(self.stock.listing("checkpoint"))

    def excuse(self):
        # A checkpoint that another `checkpoint` file lists.
        self.excused.update(
            name for each in STATE_FILES for name in self.stock.listing(each) if self.has_two_lists
        )
        # One that the resumed run listed under a prefix that the resuming Saver does not write.
        self.excused.update(name for name in self.inherited if prefix_of(name) not in self.own_prefixes)

    @property
    def has_two_lists(self):
        return all((self.stock.record / each).exists() for each in STATE_FILES)

    @precondition(lambda self: not self.is_running)
    @rule(
        keeps=st.tuples(KEEP, KEEP, KEEP),
        resumes=st.sampled_from([True] * 4 + [False]),
        scheduled=st.booleans(),
        is_new_machine=st.booleans(),
    )
    def start(self, keeps, resumes, scheduled, is_new_machine):
        listing = self.stock.listing("checkpoint")
        if resumes and listing and not (self.stock.record / f"{listing[0]}.index").exists():
            return  # Stock raises, and we fall back.
        if isinstance(self.ours, RootedSide):
            self.ours.leave_machine(wipe=is_new_machine)
        self.resumes, scheduled = resumes, scheduled and resumes
        self.inherited, self.own_prefixes = set(listing[1:] * resumes), {"model.ckpt"} if scheduled else set()
        self.excuse()
        self.both(lambda side: side.start(keeps, resumes, scheduled))

    @precondition(lambda self: self.is_running)
    @rule(saves=st.lists(st.none() | SAVES, min_size=2, max_size=8))
    def train_and_save(self, saves):
        for save in saves:
            self.amount += 1
            self.excuse()
            self.both(lambda side: side.train(self.amount))
            # A root gets a bare bundle only by way of a directory that the session has open.
            if save and (save["write_state"] or self.resumes or not isinstance(self.ours, RootedSide)):
                self.excuse()
                self.own_prefixes.update([save["prefix"]] * (save["saver"] == 0 and save["write_state"]))
                self.both(lambda side, save=save: side.save(**save))

    @precondition(lambda self: self.is_running)
    @rule()
    def stop(self):
        self.excuse()
        self.both(Side.stop)

    @precondition(lambda self: self.has_run)
    @rule(choice=st.integers(0, 50), whole_file=st.booleans(), newline=st.sampled_from(["\n", "\r\n"]))
    def name_another_checkpoint(self, choice, whole_file, newline):
        names, listed = sorted(self.stock.names()), self.stock.listing("checkpoint")[1:]
        if not names:
            return
        name = names[choice % len(names)]
        lines = [f'model_checkpoint_path: "{name}"']
        lines += [f'all_model_checkpoint_paths: "{each}"' for each in listed * whole_file]
        for side in (self.stock, self.ours):
            (side.record / "checkpoint").write_bytes((newline.join(lines) + newline).encode())
        # One from the future that an edit gives up.
        self.excused.update(listed[listed.index(name) + 1 :] if name in listed else ())
        self.excused.update(
            each for each in names if prefix_of(each) == prefix_of(name) and _step(each) > _step(name)
        )

    @precondition(lambda self: self.has_run)
    @rule(how=st.sampled_from([shutil.move, shutil.copytree]))
    def relocate(self, how):
        original = self.ours.record
        self.both(lambda side: side.relocate(how))
        self.original = original, sorted(os.listdir(original)) if original.exists() else None

    @invariant()
    def the_directories_agree(self):
        if self.is_running and isinstance(self.ours, RootedSide):
            return  # Bare bundles reach a root after a short delay.
        more = self.ours.files() - self.stock.files()
        assert self.stock.files() <= self.ours.files()
        assert {re.sub(r"\.(index|meta|data-.*)$", "", each) for each in more} <= self.excused
        for name in self.stock.names():
            self.both(lambda side, name=name: side.values(name))
        for state_file in STATE_FILES:
            self.both(lambda side, state_file=state_file: side.listing(state_file))
        if not self.is_running:
            for filename in more:  # The user tidies up, so that the two go on from the same files.
                (self.ours.record / filename).unlink()
            self.the_newest_agrees()
        original, files = getattr(self, "original", (None, None))
        assert files is None or sorted(os.listdir(original)) == files

    def the_newest_agrees(self):
        for state_file in STATE_FILES:
            theirs = self.stock.latest(state_file)
            if theirs is not None:
                ours = self.ours.latest(state_file)
                assert os.path.basename(ours) == os.path.basename(theirs)
                assert self.ours.values(ours) == self.stock.values(theirs)
            elif not self.stock.listing(state_file):
                assert self.ours.latest(state_file) is None


def _step(name):
    return int(name.rpartition("-")[2]) if "-" in name else 0


class HistoriesWithARoot(Histories):
    our_kind = RootedSide


@pytest.mark.long
@pytest.mark.parametrize("machine", [Histories, HistoriesWithARoot])
def test_any_history_leaves_what_stock_leaves(machine, monkeypatch):
    monkeypatch.setattr(local, "_flush", lambda path: None)
    run_state_machine_as_test(
        machine,
        settings=settings(
            derandomize=True,
            database=None,
            deadline=None,
            max_examples=int(os.environ.get("HISTORIES", 12)),
            stateful_step_count=16,
            suppress_health_check=list(HealthCheck),
        ),
    )
