"""A report as one HTML page, with no script and nothing to load."""

from __future__ import annotations

import math
from html import escape
from typing import Iterator

from . import report_content as content
from .report_content import Report
from .wording import duration, moment, printable

_WIDTH, _HEIGHT = 1000, 330
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 976, 34, 280
_BADGE_WIDTH = 21
_CLOCK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_DAY = 86400

_STYLE = """
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2330; --soft: #5b6678;
  --rule: #e2e6ec; --steps: #2563c9; --fault: #cf3b34; --save: #17835a; --warn: #b86e00; }
@media (prefers-color-scheme: dark) { :root { --page: #12161d; --card: #1b212b; --ink: #e6eaf0;
  --soft: #98a3b5; --rule: #2d3644; --steps: #6ea8ff; --fault: #ff8078; --save: #4cc795; --warn: #f0b04a; } }
body { margin: 0; background: var(--page); color: var(--ink); font: 15px/1.45 system-ui, sans-serif; }
main { max-width: 1040px; margin: auto; padding: 28px 20px; }
h1 { margin: 0 0 4px; font-size: 22px; overflow-wrap: anywhere; }
h2 { margin: 0 0 8px; font-size: 16px; }
p { margin: 0; color: var(--soft); }
section, dl div { background: var(--card); border: 1px solid var(--rule); border-radius: 10px; }
section { margin-bottom: 14px; padding: 16px 18px; overflow-x: auto; }
dl { display: grid; grid-template-columns: repeat(auto-fit, minmax(140px, 1fr));
  gap: 10px; margin: 18px 0 14px; }
dl div { padding: 12px 16px; }
dt, th { color: var(--soft); font-size: 13px; font-weight: 500; }
dd { margin: 0; font-size: 23px; font-weight: 650; white-space: nowrap; }
table { width: 100%; border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 7px 10px; text-align: left; vertical-align: top; white-space: nowrap; }
td { border-top: 1px solid var(--rule); }
td.cause { width: 100%; min-width: 16em; white-space: normal; overflow-wrap: anywhere; }
.number { text-align: right; }
tr:target { background: var(--rule); }
svg { display: block; width: 100%; min-width: 640px; }
svg text { fill: var(--soft); font-size: 12px; }
.rule { stroke: var(--rule); }
.steps { fill: none; stroke: var(--steps); stroke-width: 2; stroke-linejoin: round; }
.fault rect { fill: var(--fault); opacity: .2; }
.fault circle { fill: var(--fault); }
.fault text { fill: var(--card); font-size: 11px; font-weight: 700; }
.save { fill: var(--save); } .failed { fill: var(--warn); }
.legend { font-size: 13px; text-align: center; }
.legend i { display: inline-block; width: 10px; height: 10px; margin: 0 6px 0 18px; border-radius: 2px; }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LEGEND = {"steps": "Global step", "fault": "Fault", "save": "Checkpoint", "warn": "Failed save"}


def render_page(report: Report) -> str:
    url = escape(printable(report["url"]))
    figures = "".join(
        f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in content.figures(report).items()
    )
    legend = "".join(f'<i style="background: var(--{colour})"></i>{name}' for colour, name in _LEGEND.items())
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>Run report: {url}</title>\n<style>{_STYLE}</style>\n<main>",
            f"<h1>{url}</h1>\n<p>{escape(content.headline(report))}</p>\n<dl>{figures}</dl>",
            f'<section><h2>Timeline</h2>{_Timeline(report).svg()}<p class="legend">{legend}</p></section>',
            *(_table(title, rows) for title, rows in content.tables(report).items()),
            *(f"<p>{escape(note)}</p>" for note in report["notes"]),
            "</main>\n</html>\n",
        ]
    )


def _table(title: str, rows: list[dict[str, str]]) -> str:
    def cell(tag: str, column: str, text: str) -> str:
        kind = "number" if column in content.NUMBERS else column.lower()
        return f'<{tag} class="{kind}">{escape(text)}</{tag}>'

    head = "".join(cell("th", column, column) for column in rows[0])
    body = "\n".join(
        (f'<tr id="fault-{row["#"]}">' if "#" in row else "<tr>")
        + "".join(cell("td", column, text) for column, text in row.items())
        + "</tr>"
        for row in rows
    )
    return f"<section><h2>{title}</h2><table><tr>{head}</tr>\n{body}</table></section>"


def _round_step(least: float) -> int:
    """The smallest of 1, 2, 5, 10, 20... that is at least `least`."""
    power = 10 ** max(math.floor(math.log10(max(least, 1))), 0)
    return int(next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least))


class _Timeline:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._points = [tuple(point) for point in report["steps"]]
        for fault in report["faults"]:
            # The log tells the step only now and then. These two points draw the fall where it was.
            if fault["steps_lost"] and fault["step"] is not None:
                top = fault["step"] + fault["steps_lost"]
                self._points += [(fault["start"], top), (fault["end"], fault["step"])]
        self._points.sort(key=lambda point: point[0])
        self._start = min([report["started"], *(fault["start"] for fault in report["faults"])])
        self._seconds = max(report["last_event"] - self._start, 1.0)
        steps = [step for _, step in self._points] or [0]
        self._gap = _round_step((max(steps) - min(steps)) / 5)
        self._low = min(steps) // self._gap * self._gap
        self._high = max(*steps, self._low + self._gap)

    def _x(self, time: float) -> float:
        return round(_LEFT + (time - self._start) / self._seconds * (_RIGHT - _LEFT), 1)

    def _y(self, step: int) -> float:
        return round(_BOTTOM - (step - self._low) / (self._high - self._low) * (_BOTTOM - _TOP), 1)

    def svg(self) -> str:
        line = " ".join(f"{self._x(time)},{self._y(step)}" for time, step in self._points)
        parts = [*self._axes(), *self._faults(), f'<polyline class="steps" points="{line}"/>', *self._saves()]
        label = "The global step over time, with faults and saves"
        return "\n".join([f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" aria-label="{label}">', *parts, "</svg>"])

    def _axes(self) -> Iterator[str]:
        for step in range(self._low, self._high + 1, self._gap):
            y = self._y(step)
            yield f'<line class="rule" x1="{_LEFT}" x2="{_RIGHT}" y1="{y}" y2="{y}"/>'
            yield f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{step:,}</text>'
        least = self._seconds / 8
        gap = next((gap for gap in _CLOCK_STEPS if gap >= least), _round_step(least / _DAY) * _DAY)
        pattern = (
            "%H:%M:%S" if gap < 60 else "%H:%M" if gap < 7200 else "%b %d %H:%M" if gap < _DAY else "%b %d"
        )
        for time in range(math.ceil(self._start / gap) * gap, int(self._start + self._seconds) + 1, gap):
            x = self._x(time)
            yield f'<text x="{x}" y="{_BOTTOM + 38}" text-anchor="middle">{moment(time, pattern)}</text>'

    def _faults(self) -> Iterator[str]:
        last_badge = -math.inf
        for number, fault in content.numbered_faults(self._report):
            left = self._x(fault["start"])
            width = max(self._x(fault["end"]) - left, 2)
            middle, badge = round(left + width / 2, 1), ""
            if middle - last_badge >= _BADGE_WIDTH and number < 1000:
                last_badge = middle
                badge = (
                    f'<circle cx="{middle}" cy="{_TOP - 14}" r="10"/>'
                    f'<text x="{middle}" y="{_TOP - 10}" text-anchor="middle">{number}</text>'
                )
            tip = escape(f"{number}. {printable(fault['cause'])} ({duration(fault['seconds_lost'])} lost)")
            yield (
                f'<a class="fault" href="#fault-{number}"><title>{tip}</title>'
                f'<rect x="{left}" y="{_TOP}" width="{width:.1f}" height="{_BOTTOM - _TOP}"/>{badge}</a>'
            )

    def _saves(self) -> Iterator[str]:
        for kind, key, field in (("save", "checkpoints", "where"), ("failed", "failed_saves", "cause")):
            for save in self._report[key]:
                tip = escape(f"{moment(save['time'])} {printable(save[field])}")
                mark = f"M{self._x(save['time'])},{_BOTTOM + 7} l5,10 h-10 z"
                yield f'<path class="{kind}" d="{mark}"><title>{tip}</title></path>'
