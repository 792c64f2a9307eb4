"""The promises about the package as a whole."""

import argparse
import ast
import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import resilient_tf as rtf
from resilient_tf import environment

PACKAGE = Path(rtf.__file__).parent
LAYERS = [
    {
        "calls",
        "clock",
        "errors",
        "log",
        "environment",
        "events",
        "installation",
        "policy",
        "options",
        "storage",
    },
    {"runtime"},
    {"checkpoint", "cluster", "inputs", "telemetry"},
    {"recovery", "snapshots"},
    {"session"},
    {"debug"},
    {"data", "frontends", "hooks", "slim"},
    {"cli", "testing"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def modules():
    for path in sorted(PACKAGE.glob("**/*.py")):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        if parts[0] not in ("__init__", "__main__"):
            yield parts, ast.parse(path.read_text())


def imported_by(parts, tree):
    """The full names that a module imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ["resilient_tf", *parts][: -node.level] if node.level else []
            for alias in node.names:
                yield ".".join([*base, *filter(None, [node.module]), alias.name])


def test_imports_point_down():
    upward = []
    for parts, tree in modules():
        for name in imported_by(parts, tree):
            package, target, *_ = [*name.split("."), ""]
            if package == "resilient_tf" and target in LEVEL and target != parts[0]:
                ours, theirs = LEVEL[parts[0]], LEVEL[target]
                if theirs > ours or theirs == ours == LEVEL["checkpoint"]:
                    upward.append((parts, name))
    assert upward == []


def test_only_the_compatibility_modules_import_tensorflow():
    importers = {
        "/".join(parts)
        for parts, tree in modules()
        if any(name.partition(".")[0] == "tensorflow" for name in imported_by(parts, tree))
    }
    assert importers == {"runtime/compat", "runtime/compat_debug"}


def test_importing_the_package_does_not_import_tensorflow():
    code = (
        "import sys, resilient_tf as rtf, resilient_tf.testing.plugin;"
        "rtf.Options(), rtf.RetryPolicy(), rtf.errors, rtf.resolve_checkpoint_dir('a'), rtf.install();"
        "sys.exit('tensorflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=PACKAGE.parent)


def test_recovery_needs_no_tensorflow():
    names = [".".join(["resilient_tf", *parts]) for parts, _ in modules() if parts[0] == "recovery"]
    wanted = [name for name in names if not name.endswith(("__init__", "interfaces"))]
    code = f"import sys, {', '.join(wanted)}; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=PACKAGE.parent)


def test_the_architecture_page_names_every_module_and_thread():
    named = set(re.findall(r"[\w-]+(?=`)", (PACKAGE.parent / "docs/architecture.md").read_text()))
    source = "".join(path.read_text() for path in PACKAGE.glob("**/*.py"))
    threads = re.findall(r'(?:spawn\("|Thread\(.*name="(?:resilient_tf-)?)([\w-]+)"', source)
    assert {*(parts[-1] for parts, _ in modules()), *threads} - named == {"__init__"}


def test_no_modules_import_one_another():
    trees = {".".join(["resilient_tf", *parts]): (parts, tree) for parts, tree in modules()}
    imports = {
        module: {each for name in imported_by(*found) for each in (name, name.rpartition(".")[0])}
        for module, found in trees.items()
    }
    for _ in trees:
        imports = {module: names for module, names in imports.items() if names & set(imports)}
    assert imports == {}


RELEASED = {
    "": "Options ResilientMonitoredSession RetryPolicy Session Supervisor checkpoints_iterator data debug "
    "errors hooks input_position install join_until_finished latest_checkpoint resolve_checkpoint_dir slim "
    "testing",
    ".data": "elastic_dataset file_ranges read_lines read_tfrecords",
    ".errors": "CheckpointCorruptError CheckpointDirUnreachableError DebugDumpError InitTimeoutError "
    "InputError RecoveryFailedError ResilientError",
    ".hooks": "CheckpointDirCheckHook PreemptionHook StallHook",
    ".slim": "train",
    ".debug": "DumpingDebugHook DumpingDebugWrapperSession LocalCLIDebugHook "
    "LocalCLIDebugWrapperSession NonFinite TensorStats find_nonfinite",
    ".testing": "Cluster ClusterError Result Script Task at_step inject",
}
RELEASED_ARGUMENTS = {
    "Options": "retry root run cluster coupled snapshot_budget spool_dir spool_max_bytes max_unsaved_secs "
    "preemption_grace_secs storage_options prometheus_port on_recover on_event "
    "keep_input_position max_skip_secs",
    "RetryPolicy": "give_up_after_secs initial_wait_secs max_wait_secs also_retry on_retry",
    "Session": "target graph config resilience",
    "resolve_checkpoint_dir": "path root",
    "latest_checkpoint": "checkpoint_dir latest_filename resilience",
    "checkpoints_iterator": "checkpoint_dir min_interval_secs timeout timeout_fn resilience",
    "join_until_finished": "server",
    "data.elastic_dataset": "items read epochs seed",
    "data.file_ranges": "files size",
    "hooks.CheckpointDirCheckHook": "path master resilience",
    "hooks.PreemptionHook": "checkpoint_dir saver resilience",
    "hooks.StallHook": "after_secs resilience",
    "testing.inject": "error at_step phase times after_run",
    "testing.Cluster": "ps workers other_jobs private_disks env proxies watch_steps setup directory "
    "separate_hosts",
}
RELEASED_CLUSTER_METHODS = (
    "address close disk freeze heal kill partition replace reset restart result run signal silence start "
    "step stop terminate throttle unplug wait wait_for_exit wait_for_log wait_for_step wait_until wipe"
)
RELEASED_FLAGS = {
    "run": "--restarts -m",
    "drill": "--at-step --cluster-by --fault --json --keep --no-stock --patience --ps --workers",
    "doctor": "--json --timeout",
    "checkpoints": "--json --latest-filename --rollback --verify --yes",
    "report": "--html --json",
}
EVENT_FIELDS = (
    "kind task time run_id step action cause where seconds steps_lost snapshot_age_secs "
    "batches_repeated batches_skipped items_done items_leased items_left"
)


def test_the_public_surface_is_the_released_one():
    for suffix, names in RELEASED.items():
        module = importlib.import_module("resilient_tf" + suffix)
        assert sorted(module.__all__) == names.split()
        assert all(getattr(module, name) for name in module.__all__)
    for path, arguments in RELEASED_ARGUMENTS.items():
        owner, _, name = path.rpartition(".")
        assert (
            list(inspect.signature(getattr(getattr(rtf, owner, rtf), name)).parameters) == arguments.split()
        )
    assert [field.name for field in dataclasses.fields(rtf.events.Event)] == EVENT_FIELDS.split()


def test_the_released_methods_and_flags_are_there():
    assert set(RELEASED_CLUSTER_METHODS.split()) <= set(dir(rtf.testing.Cluster))
    for command, flags in RELEASED_FLAGS.items():
        parser = argparse.ArgumentParser()
        importlib.import_module(f"resilient_tf.cli.{command}").add_arguments(parser)
        assert set(flags.split()) <= set(re.findall(r"-[-a-z]+", parser.format_help()))


def test_the_manual_lists_every_variable_option_and_error():
    docs = PACKAGE.parent / "docs"
    options = (docs / "options.md").read_text()
    assert set(re.findall(r"RESILIENT_TF_([A-Z_]+)", options)) == set(environment.NAMES)
    for name in (*RELEASED_ARGUMENTS["Options"].split(), *RELEASED_ARGUMENTS["RetryPolicy"].split()):
        assert f"`{name}`" in options
    assert all(name in (docs / "errors.md").read_text() for name in rtf.errors.__all__)
