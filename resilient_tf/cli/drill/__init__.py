"""`resilient-tf drill`: strikes a local cluster with faults, on stock TensorFlow and under protection."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...testing import hosts, linux
from ..wording import printable
from .rehearsal import RECOVERED, Outcome, Plan, Rehearsal
from .scenarios import SCENARIOS

_SIDES = {"stock": False, "resilient": True}


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return positive_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--fault",
        action="append",
        choices=SCENARIOS,
        metavar="NAME",
        help=f"one of {', '.join(SCENARIOS)}; may be repeated (default: all that need no root)",
    )
    add("--separate-hosts", action="store_true", help="strike the faults of whole hosts instead; needs root")
    add("--json", action="store_true", help="print only the results, as JSON")
    add("--keep", type=Path, metavar="DIR", help="keep the runs and the logs in this new directory")
    add("--no-stock", action="store_true", help="leave out the runs on stock TensorFlow")
    add("--ps", type=_positive(int), default=2, metavar="N", help="parameter servers (default: 2)")
    add("--workers", type=_positive(int), default=2, metavar="N", help="workers (default: 2)")
    add("--at-step", type=_positive(int), metavar="N", help="when to strike (default: 300, for a script 20)")
    add(
        "--patience",
        type=_positive(float),
        metavar="SECS",
        help="how long a recovery may take (default: 10, for a script 60)",
    )
    add(
        "--cluster-by",
        choices=("tf-config", "flags"),
        help="how the script learns its task (default: guessed from its text)",
    )
    add(
        "script",
        nargs=argparse.REMAINDER,
        metavar="-- SCRIPT ARGS",
        help="your own script; {train_dir} in ARGS becomes a scratch directory",
    )
    parser.set_defaults(refuse=parser.error)


def _plan(args: argparse.Namespace) -> Plan:
    words = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not words:
        return Plan(args.ps, args.workers, args.at_step or 300, args.patience or 10.0)
    if not Path(words[0]).is_file():
        args.refuse(f"the script {words[0]!r} is not a file. Give the path of a Python file after --.")
    text = Path(words[0]).read_bytes()
    wants_flags = b"job_name" in text and b"TF_CONFIG" not in text and "{job_name}" not in " ".join(words)
    flags = args.cluster_by == "flags" if args.cluster_by else wants_flags
    return Plan(args.ps, args.workers, args.at_step or 20, args.patience or 60.0, words[0], words[1:], flags)


def _printable(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _passed(name: str, outcome: Outcome) -> bool:
    return outcome.outcome == RECOVERED and (not outcome.steps_lost or SCENARIOS[name].may_lose_steps)


def _cells(outcome: Outcome) -> list[str]:
    lost = "-" if outcome.steps_lost is None else str(outcome.steps_lost)
    if outcome.outcome == RECOVERED:
        return [lost, f"{outcome.seconds_to_recover:.1f} s"]
    return [lost, outcome.outcome.replace("_", " ")]


def _summary(outcome: Outcome) -> str:
    lost, back = _cells(outcome)
    if outcome.outcome == RECOVERED:
        return f"{lost} steps lost, back in {back}"
    return _printable(f"{back} ({outcome.detail[:200]})")


def _table(results: dict[str, dict[str, Outcome]], sides: list[str]) -> Table:
    table = Table("Fault")
    for side in sides:
        for heading in ("steps lost", "back in"):
            table.add_column(f"{side}\n{heading}", justify="right", no_wrap=True)
    table.add_column("batches\ntwice, never", justify="right", no_wrap=True)
    table.add_column("")
    for name, outcomes in results.items():
        verdict = Text("pass", "green") if _passed(name, outcomes["resilient"]) else Text("FAIL", "bold red")
        ours = outcomes["resilient"]
        batches = (
            "unknown"
            if None in (ours.batches_repeated, ours.batches_skipped)
            else f"{ours.batches_repeated}, {ours.batches_skipped}"
        )
        cells = [cell for side in sides for cell in _cells(outcomes[side])]
        table.add_row(SCENARIOS[name].title, *cells, batches, verdict)
    return table


def _entry(name: str, outcomes: dict[str, Outcome], kept: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": name, "passed": _passed(name, outcomes["resilient"])}
    for side, outcome in outcomes.items():
        entry[side] = {**dataclasses.asdict(outcome), "run": outcome.run if kept else None}
        del entry[side]["logs"]
    return entry


def _rehearse(
    plan: Plan, names: list[str], sides: list[str], root: Path, progress: Console
) -> dict[str, dict[str, Outcome]]:
    results: dict[str, dict[str, Outcome]] = {name: {} for name in names}
    for number, name in enumerate(names, 1):
        progress.print(f"[{number}/{len(names)}] {SCENARIOS[name].title}", style="bold")
        for side in sides:
            with progress.status(side):
                outcome = Rehearsal(plan, SCENARIOS[name], _SIDES[side], root / name / side).run()
            results[name][side] = outcome
            progress.print(f"  {side:<10} {_summary(outcome)}")
        if outcome.logs:
            progress.print(_printable(outcome.logs), style="dim")
    return results


def main(args: argparse.Namespace) -> int:
    plan = _plan(args)
    if importlib.util.find_spec("tensorflow") is None:
        importlib.import_module("...runtime.compat", __name__)  # Raises, and says what to install.
    # Whether a script misses records without one of its workers, only the script can tell.
    can_lose_worker = plan.script is None and plan.workers > 1
    usual = [
        name
        for name, each in SCENARIOS.items()
        if each.separate_hosts == args.separate_hosts and (can_lose_worker or not each.loses_worker)
    ]
    names = list(dict.fromkeys(args.fault or usual))
    if any(SCENARIOS[name].separate_hosts for name in names) and hosts.why_unavailable():
        args.refuse(f"{hosts.why_unavailable()} The faults that the drill strikes by default do not.")
    if plan.workers == 1 and any(SCENARIOS[name].loses_worker for name in names):
        args.refuse("lost-worker needs a worker besides the chief. Give --workers 2 or more.")
    sides = ["resilient"] if args.no_stock else list(_SIDES)
    plainly: Any = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
    progress = Console(stderr=True, quiet=args.json, **plainly)
    if plan.script and not linux.landlock_version():
        print(
            "This system lacks Landlock. The script's checkpoints are redirected, but other files that it "
            "writes are not. Give it {train_dir} as its directory.",
            file=sys.stderr,
        )
    with contextlib.ExitStack() as stack:
        root = args.keep or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="resilient-tf-drill-"))
        )
        try:
            root.mkdir(parents=True, exist_ok=True)
            if any(root.iterdir()):
                args.refuse(f"{str(root)!r} is not empty. Give --keep a new directory.")
        except OSError as error:
            args.refuse(f"cannot keep the runs there ({error}). Give --keep a new directory.")
        try:
            results = _rehearse(plan, names, sides, root, progress)
        except KeyboardInterrupt:
            return 130
    entries = [_entry(name, outcomes, bool(args.keep)) for name, outcomes in results.items()]
    passed = all(entry["passed"] for entry in entries)
    if args.json:
        print(json.dumps({"passed": passed, "faults": entries}))
    else:
        console = Console(**plainly)
        console.print(_table(results, sides), soft_wrap=False)
        console.print(
            f"'Back in': from the fault's end until all workers step. 'stalled': not in {plan.patience:g} s."
        )
        for entry in entries:
            if entry["resilient"]["run"]:
                console.print(_printable(f"{entry['name']}: {entry['resilient']['run']}"))
        console.print("The drill passed." if passed else "The drill failed.", style="bold")
    return 0 if passed else 1
