"""A picture of each case."""

from __future__ import annotations

import math
import statistics
from pathlib import Path
from typing import Any

from .case import Timeline, known, show
from .job import OURS, STOCK, TUNED

_COLOURS = {OURS: "#1f77b4", STOCK: "#999999", TUNED: "#e69f00"}
_NAMES = {OURS: "resilient_tf", STOCK: "stock", TUNED: "tuned stock"}


def bars(name: str, rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6 * len(rows), 2.4), constrained_layout=True)
    figure.suptitle(name)
    for axes, row in zip(figure.subplots(1, len(rows), squeeze=False)[0], rows):
        for place, (side, values) in enumerate(row["values"].items()):
            numbers = known(values)
            middle = statistics.median(numbers) if numbers else math.nan
            finite = [value for value in numbers if math.isfinite(value)]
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


def timelines(by_side: dict[str, Timeline], path: Path) -> None:
    """The global step over time. Every side met the same faults."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), constrained_layout=True)
    axes = figure.subplots()
    for side, (seconds, steps, _) in by_side.items():
        axes.plot(seconds, steps, color=_COLOURS[side], label=_NAMES[side])
    for moment, kind in next(iter(by_side.values()))[2]:
        axes.axvline(moment, color="#cccccc", linewidth=0.8, zorder=0)
        axes.text(moment, 1.02, kind, transform=axes.get_xaxis_transform(), fontsize=9)
    axes.set_xlabel("seconds")
    axes.set_ylabel("steps kept")
    axes.legend(loc="upper left", framealpha=1)
    figure.savefig(str(path), dpi=110)
