"""`resilient-tf run` and `install()`, each in a process of its own."""

import os
import py_compile
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
RUN = [sys.executable, "-m", "resilient_tf", "run"]


@pytest.fixture
def run(tmp_path):
    def run_script(source, *words, command=RUN, **variables):
        (tmp_path / "job.py").write_text(textwrap.dedent(source))
        env = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
        return subprocess.run([*command, *words], cwd=tmp_path, env=env, capture_output=True, text=True)

    return run_script


@pytest.mark.parametrize("words", [["job.py"], ["-m", "job"]])
def test_the_script_sees_its_usual_world(run, tmp_path, words):
    source = """
        import os, sys
        print(__name__, os.path.basename(sys.argv[0]), sys.argv[1:], sys.path[0], "tensorflow" in sys.modules)
        sys.exit(7)
    """
    ended = run(source, *words, "--help", "-m", "a b", "--", "$HOME")
    assert ended.stdout == f"__main__ job.py ['--help', '-m', 'a b', '--', '$HOME'] {tmp_path} False\n"
    assert ended.returncode == 7


def test_an_object_that_only_claims_to_be_a_module_is_left_alone(run):
    source = """
        import sys, types
        sys.modules["claimant"] = type("Lib", (), {"__slots__": (), "__class__": types.ModuleType})()
        import tensorflow.compat.v1 as tf
        print(tf.train.Supervisor.__module__)
    """
    assert run(source, "job.py").stdout == "resilient_tf.frontends.supervisor\n"


@pytest.mark.parametrize(
    ("error", "status"),
    [
        ("ValueError", 1),
        ("rtf.errors.RecoveryFailedError", 138),
        ("rtf.errors.InitTimeoutError", 138),
        ("rtf.errors.GraphMismatchError", 1),
        ("rtf.storage.patient.OutageError", 138),
        ("rtf.errors.CheckpointDirUnreachableError", 1),
    ],
)
def test_an_error_prints_only_the_scripts_frames(run, error, status):
    ended = run(f"import resilient_tf as rtf\nraise {error}('boom')", "job.py")
    assert ended.returncode == status
    assert ended.stderr.count('File "') == 1


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["absent.py"], {}, "no script 'absent.py'"),
        (["-m", "absent"], {}, "no module 'absent'"),
        ([], {}, "give the script"),
        (["job.py"], {"RESILIENT_TF_ROOT": "gs:/bucket"}, "gs://"),
        (["job.py"], {"RESILIENT_TF_GIVE_UP_AFTER_SECS": "-1"}, "zero or more seconds"),
    ],
)
def test_bad_use_exits_2_before_the_script_starts(run, words, variables, message):
    ended = run("print('ran')", *words, **variables)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert message in ended.stderr
    assert "Traceback" not in ended.stderr


def test_an_absent_tensorflow_gets_one_clear_error(run):
    hide = "import sys; sys.modules['tensorflow'] = None; import resilient_tf; resilient_tf.Supervisor"
    assert "pip install tensorflow" in run("", command=[sys.executable, "-c", hide]).stderr


def test_a_script_that_opens_no_session_is_told_so(run):
    assert "it never imported TensorFlow" in run("", "job.py").stderr
    assert run("", "job.py", RESILIENT_TF_DISABLE="1").stderr == ""


@pytest.mark.parametrize(
    ("training", "reason"),
    [
        (
            "with tf.Graph().as_default(), tf.Session() as sess:\n"
            "    step = tf.train.GradientDescentOptimizer(1).minimize(tf.Variable(1.0))\n"
            "    sess.run(tf.global_variables_initializer()); say('set up'); sess.run(step); sess.run(step)",
            "a plain session in one process",
        ),
        pytest.param(
            "tf.enable_eager_execution(); say('set up'); tf.GradientTape(); tf.GradientTape()",
            "it runs eagerly",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_training_that_is_not_protected_says_so_once_as_it_begins(run, training, reason):
    start = "import sys, tensorflow.compat.v1 as tf\ndef say(text): print(text, file=sys.stderr)\n"
    lines = run(f"{start}{training}\nsay('trained')", "job.py").stderr.splitlines()
    told = [line for line in lines if line in ("set up", "trained") or " resilient_tf:" in line]
    assert told[::2] == ["set up", "trained"] and len(told) == 3
    assert f"not protected, because {reason}" in told[1]


EVERY_IMPORT = """
    {before}
    import tensorflow as tf
    from tensorflow.compat.v1.train import MonitoredTrainingSession, Supervisor
    from tensorflow.python import debug
    from tensorflow.python.training import monitored_session, supervisor, training
    try:
        import tf_slim as slim
    except ImportError:
        from tensorflow.contrib import slim
    {after}
    import resilient_tf as rtf

    holders = [tf.compat.v1.train, training] + [tf.train] * hasattr(tf.train, "Supervisor")
    for holder in [*holders, monitored_session]:
        assert holder.MonitoredTrainingSession is MonitoredTrainingSession is rtf.ResilientMonitoredSession
    for holder in [*holders, supervisor]:
        assert holder.Supervisor is Supervisor is rtf.Supervisor
    assert tf.train.latest_checkpoint is tf.compat.v1.train.latest_checkpoint is rtf.latest_checkpoint
    assert tf.train.checkpoints_iterator is rtf.checkpoints_iterator
    assert slim.learning.train is rtf.slim.train
    from tensorflow.python.debug.wrappers import dumping_wrapper
    assert dumping_wrapper.DumpingDebugWrapperSession is rtf.debug.DumpingDebugWrapperSession

    tf.compat.v1.enable_eager_execution()
    try:
        MonitoredTrainingSession(checkpoint_dir="run")
    except RuntimeError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("command", "before", "after"),
    [
        (RUN, "", ""),
        pytest.param(RUN, "import resilient_tf.hooks", "", marks=pytest.mark.slow),
        pytest.param(
            [sys.executable], "", "import resilient_tf; resilient_tf.install()", marks=pytest.mark.slow
        ),
    ],
)
def test_every_usual_import_is_caught_and_eager_mode_is_refused(run, tmp_path, command, before, after):
    ended = run(EVERY_IMPORT.format(before=before, after=after), "job.py", command=command)
    assert ended.returncode == 0, ended.stderr
    assert "needs graph mode" in ended.stdout
    assert not (tmp_path / "run").exists()


def test_sigterm_is_obeyed_as_pid_1(tmp_path):
    isolate = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.call([*isolate, "true"]):
        pytest.skip("This machine allows no PID namespace.")
    (tmp_path / "job.py").write_text("import os, time\nprint(os.getpid(), flush=True)\ntime.sleep(60)")
    with subprocess.Popen(
        [*isolate, *RUN, str(tmp_path / "job.py")], cwd=ROOT, stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline() == b"1\n"
            psutil.Process(process.pid).children()[0].send_signal(signal.SIGTERM)
            assert process.wait(30) == 143
        finally:
            process.kill()


_LIKE_PYTHON = """
    import atexit, os, pickle, sys, threading

    class Stats:
        pass

    def show():
        print(pickle.loads(pickle.dumps(Stats())).__class__ is Stats, sys.argv, flush=True)

    def annotated(x: int):
        pass

    print(__file__, sys.path[0], __package__, type(__loader__), __builtins__, annotated.__annotations__)
    print(sys.flags.optimize, sys.warnoptions, sys.stdout.write_through)
    os.chdir("/")
    atexit.register(show)
    threading.Thread(target=lambda: (threading.main_thread().join(), show())).start()
"""


@pytest.mark.parametrize(
    ("flags", "own", "words"),
    [
        ([], [], ["job.py"]),
        ([], [], ["-m", "job"]),
        ([], [], ["folder"]),
        ([], [], ["compiled.pyc"]),
        (["-u", "-O", "-W", "ignore"], ["--restarts=1"], ["./job.py"]),
    ],
)
def test_the_script_cannot_tell_that_python_did_not_start_it(run, tmp_path, flags, own, words):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "__main__.py").write_text(textwrap.dedent(_LIKE_PYTHON))
    py_compile.compile(tmp_path / "folder" / "__main__.py", tmp_path / "compiled.pyc")
    plain, ours = (
        run(_LIKE_PYTHON, *words, command=[sys.executable, *flags, *rest], PYTHONUNBUFFERED="")
        for rest in ([], [*RUN[1:], *own])
    )
    assert plain.stdout.count("True [") == 2 and ours.stdout == plain.stdout


def test_a_file_in_the_working_directory_hides_nothing_from_our_own_processes(run, tmp_path):
    (tmp_path / "select.py").write_text("raise SystemExit('hidden')")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "job.py").write_text("print('ran')")
    (tmp_path / "bin" / "start.py").write_text("from resilient_tf import cli\nraise SystemExit(cli.main())")
    command = [sys.executable, "bin/start.py", "run", "--restarts=1"]
    ended = run("", "bin/job.py", command=command, RESILIENT_TF_ROOT=str(tmp_path / "root"))
    assert ended.stdout == "ran\n" and "hidden" not in ended.stderr


@pytest.mark.long
def test_a_call_that_leaves_tensorflow_while_python_shuts_down_keeps_the_exit_status(run):
    source = """
        import os, sys, time
        import tensorflow.compat.v1 as tf
        from resilient_tf import calls

        class WakesTheReader:
            def __del__(self, open=os.open, sleep=time.sleep, flags=os.O_WRONLY):
                open("pipe", flags)
                sleep(1)

        os.mkfifo("pipe")
        calls.Call(tf.io.gfile.GFile("pipe").read).start()
        sys.modules["goes_at_shutdown"] = WakesTheReader()
        sys.exit(7)
    """
    assert run(source, "job.py", command=[sys.executable]).returncode == 7
