"""The results as JSON, a Markdown table and plots. A later run replaces only the cases that it ran."""

from __future__ import annotations

import json
import math
import statistics
from pathlib import Path
from typing import Any

from . import plots
from .case import Case, Measure, Samples, known, show
from .job import OURS, STOCK, TUNED
from .trial import PATIENCE_SECS

_FORMAT = 1
_METHOD = f"""\
Unless a case says otherwise, 2 PS and 2 workers run as processes on one machine, and train a small network
with a 10 ms sleep in each step. Ours has default options and no shared disk. Stock has its defaults, device
filters and a shared disk. Tuned stock also saves every 5 s, polls for the chief every 0.25 s, reconnects
quickly (not on 1.15) and is restarted when it crashes. Time to recover runs from the fault's end until every
worker has stepped.

A cell is the median, the range and the number of runs. "Not back" means that the job died, or had not
returned when the case stopped waiting (after {PATIENCE_SECS:g} s in most). "Unknown" means that it made no
step to count from. A plain target must hold in every run, and a ratio holds between medians."""


def _encode(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def entry_for(case: Case, samples: dict[str, Samples], errors: list[str], conditions: str) -> dict[str, Any]:
    def row(measure: Measure) -> dict[str, Any]:
        values = samples.get(measure.name, {})
        try:
            met = measure.target.holds(values) and not errors if measure.target else None
        except KeyError:  # A side that the target needs was left out, or failed.
            met = False if errors else None
        return {
            "name": measure.name,
            "unit": measure.unit,
            "target": measure.target.text if measure.target else None,
            "met": met,
            "values": {side: [_encode(value) for value in each] for side, each in values.items()},
        }

    return {
        "method": case.method,
        "conditions": conditions,
        "errors": errors,
        "measures": [row(each) for each in case.measures],
    }


def _cell(values: list[float | str]) -> str:
    numbers = known(values)
    if not numbers:
        return "unknown" if values else ""
    spread = f"{show(min(numbers))} to {show(max(numbers))}, " if min(numbers) != max(numbers) else ""
    return f"{show(statistics.median(numbers))} ({spread}n={len(numbers)})"


def table(cases: dict[str, Any]) -> str:
    lines = ["| Case | Measure | Ours | Stock | Tuned stock | Target | Met |", "|---" * 7 + "|"]
    for name, case in cases.items():
        for row in case["measures"]:
            cells = [_cell(row["values"].get(side, [])) for side in (OURS, STOCK, TUNED)]
            label = row["name"] + (f" ({row['unit']})" if row["unit"] else "")
            met = {True: "yes", False: "**no**", None: ""}[row["met"]]
            lines.append(f"| {' | '.join([name, label, *cells, row['target'] or '', met])} |")
    return "\n".join(lines)


def record(directory: Path, name: str, entry: dict[str, Any]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    stored = directory / "results.json"
    cases = {**(json.loads(stored.read_text())["cases"] if stored.exists() else {}), name: entry}
    stored.write_text(json.dumps({"format": _FORMAT, "cases": cases}, indent=1))
    parts = ["# Benchmarks", _METHOD, table(cases)]
    for each, case in cases.items():
        errors = [f"Failed: `{error.splitlines()[0]}`" for error in case["errors"]]
        parts += [f"## {each}", case["method"], case["conditions"], *errors, f"![{each}]({each}.png)"]
    (directory / "results.md").write_text("\n\n".join(parts) + "\n")
    if entry.get("timelines"):
        plots.timelines(entry["timelines"], directory / f"{name}.png")
    else:
        plots.bars(name, entry["measures"], directory / f"{name}.png")
