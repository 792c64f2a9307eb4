"""The results as JSON, a Markdown table and plots. A later run replaces only the cases that it ran."""

from __future__ import annotations

import json
import math
import statistics
from pathlib import Path
from typing import Any

from .case import Case, Measure, Samples
from .job import OURS, STOCK, TUNED
from .trial import PATIENCE_SECS

_FORMAT = 1
_COLOURS = {OURS: "#1f77b4", STOCK: "#999999", TUNED: "#e69f00"}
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


def show(value: float) -> str:
    if not math.isfinite(value):
        return "not back" if value > 0 else "unknown"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _known(values: list[float | str]) -> list[float]:
    return [float(value) for value in values if not math.isnan(float(value))]


def _cell(values: list[float | str]) -> str:
    known = _known(values)
    if not known:
        return "unknown" if values else ""
    spread = f"{show(min(known))} to {show(max(known))}, " if min(known) != max(known) else ""
    return f"{show(statistics.median(known))} ({spread}n={len(known)})"


def table(cases: dict[str, Any]) -> str:
    lines = ["| Case | Measure | Ours | Stock | Tuned stock | Target | Met |", "|---" * 7 + "|"]
    for name, case in cases.items():
        for row in case["measures"]:
            cells = [_cell(row["values"].get(side, [])) for side in _COLOURS]
            label = row["name"] + (f" ({row['unit']})" if row["unit"] else "")
            met = {True: "yes", False: "**no**", None: ""}[row["met"]]
            lines.append(f"| {' | '.join([name, label, *cells, row['target'] or '', met])} |")
    return "\n".join(lines)


def _plot(name: str, case: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = case["measures"]
    figure = Figure(figsize=(3.6 * len(rows), 2.4), constrained_layout=True)
    figure.suptitle(name)
    for axes, row in zip(figure.subplots(1, len(rows), squeeze=False)[0], rows):
        for place, (side, values) in enumerate(row["values"].items()):
            known = _known(values)
            middle = statistics.median(known) if known else math.nan
            finite = [value for value in known if math.isfinite(value)]
            length = middle if math.isfinite(middle) else 0
            axes.barh(place, length, color=_COLOURS[side])
            axes.plot(finite, [place] * len(finite), "k.")
            axes.text(max([length, *finite]), place, f"  {show(middle)}", va="center")
        axes.set_yticks(range(len(row["values"])))
        axes.set_yticklabels(list(row["values"]))
        axes.invert_yaxis()
        axes.set_xlim(0, 1.3 * max(axes.get_xlim()[1], 1e-3))
        axes.set_xlabel(row["unit"])
        axes.set_title(row["name"] + (f" ({row['target']})" if row["target"] else ""), fontsize=9)
    figure.savefig(str(path), dpi=110)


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
    _plot(name, entry, directory / f"{name}.png")
