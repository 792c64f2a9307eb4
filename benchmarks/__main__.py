"""Runs ours beside stock and tuned stock, and writes a table and plots. Exits 1 if a target is missed."""

from __future__ import annotations

import argparse
import fnmatch
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from . import machine, report
from .case import TIMELINE, Case, Samples, Setting, show
from .cases import CASES
from .job import OURS, STOCK, TUNED


def _measure(case: Case, args: argparse.Namespace, conditions: str) -> dict[str, Any]:
    samples: dict[str, Samples] = {}
    errors, timelines = [], {}
    spent = {side: 0.0 for side in case.sides if side in (args.side or case.sides)}
    # The sides take turns, so that a change in the machine's speed falls on all.
    for repeat in range(args.repeats or (1 if args.quick else case.repeats)):
        for side in [side for side, seconds in spent.items() if args.repeats or seconds < case.budget_secs]:
            started = time.monotonic()
            try:
                figures = case.run(Setting(side, args.seed + repeat, args.quick))
            except (AssertionError, subprocess.CalledProcessError) as error:
                errors.append(f"{side}: {error}")
                print(f"{case.name} failed on {errors[-1]}", file=sys.stderr)
                figures = {}
            seconds = time.monotonic() - started
            spent[side] += seconds
            if TIMELINE in figures:
                timelines.setdefault(side, figures[TIMELINE])
            figures = {measure.name: figures[measure.name] for measure in case.measures if figures}
            for name, value in figures.items():
                samples.setdefault(name, {}).setdefault(side, []).append(value)
            shown = ", ".join(f"{name} {show(value)}" for name, value in figures.items())
            print(f"{case.name}, {side} ({seconds:.0f} s): {shown}", file=sys.stderr)
    return {**report.entry_for(case, samples, errors, conditions), "timelines": timelines}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, epilog=f"Cases: {', '.join(CASES)}."
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="names or patterns such as 'sync-*' (default: all)")
    add("--repeats", type=int, help="runs of each side (default: up to 3, fewer where a run is long)")
    add("--quick", action="store_true", help="small and short, to see that a case works; judges no target")
    add("--side", action="append", choices=(OURS, STOCK, TUNED), help="run only this side; may be repeated")
    add("--seed", type=int, default=1)
    add("--out", type=Path, help="where the results go (default: benchmarks/out/VERSION)")
    args = parser.parse_args()
    if args.repeats is not None and args.repeats < 1:
        parser.error("--repeats must be 1 or more.")
    for pattern in args.cases:
        if not fnmatch.filter(CASES, pattern):
            parser.error(f"there is no case {pattern!r}. The cases are {', '.join(CASES)}.")
    names = dict.fromkeys(name for pattern in args.cases or ["*"] for name in fnmatch.filter(CASES, pattern))

    machine.quiet_tensorflow()
    version = machine.tensorflow_version()
    out = args.out or Path(__file__).parent / "out" / (version + "-quick" * args.quick)
    entries = {}
    for name in names:
        note = " Quick mode: smaller and shorter than the method says." * args.quick
        entry = entries[name] = _measure(CASES[name], args, machine.describe(version) + note)
        for row in entry["measures"] if args.quick else []:
            row["met"] = None
        report.record(out, name, entry)
    print(f"{report.table(entries)}\n\nThe results are in {out}.")
    missed = any(row["met"] is False for entry in entries.values() for row in entry["measures"])
    return int(missed or any(entry["errors"] for entry in entries.values()))


if __name__ == "__main__":
    sys.exit(main())
