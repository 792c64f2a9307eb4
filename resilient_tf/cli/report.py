"""`resilient-tf report`: the story of a run, from its log. It does not import TensorFlow."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from .. import environment
from ..errors import ResilientError
from ..policy import RetryPolicy
from ..storage.patient import PatientStore
from ..storage.resolver import resolve
from ..storage.stores import open_store, redact
from ..telemetry.log_file import LogReader
from ..telemetry.story import Story
from . import report_content as content
from .report_page import render_page
from .wording import printable

_PATIENCE_SECS = 15.0
_FAULTS_ON_SCREEN = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url", metavar="URL", help="the checkpoint directory, as the script gave it or resolved"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write it as one self-contained page")


def main(args: argparse.Namespace) -> int:
    try:
        report = _read(args.url)
        if args.html:
            Path(args.html).write_text(render_page(report), encoding="utf-8")
    except (OSError, ValueError, ResilientError) as error:
        print(f"resilient-tf report: {printable(redact(str(error)))}", file=sys.stderr)
        return 1
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    return 0


def _read(typed: str) -> dict[str, Any]:
    url = resolve(typed, environment.read("ROOT", str, ""))
    log = LogReader(PatientStore(open_store(url), RetryPolicy(give_up_after_secs=_PATIENCE_SECS)))
    if not log.files:
        raise FileNotFoundError(
            f"{url} has no run log (resilient_tf.events.*.jsonl). Give the checkpoint directory of a run "
            "that used resilient_tf, with the RESILIENT_TF_ROOT that it had. A job that has yet to start "
            "training has none: `resilient-tf doctor` shows which task it waits for."
        )
    story = Story()
    for event in log:
        story.add(event)
    if story.first_time is None:
        raise ValueError(" ".join([f"The run log in {url} has no readable event.", *content.log_notes(log)]))
    return content.describe(redact(url), story, log)


def _print(report: dict[str, Any]) -> None:
    console = Console(highlight=False)
    console.print(Text(printable(report["url"]), style="bold"), soft_wrap=True)
    console.print(Text(content.headline(report)), end="\n\n")
    figures = Table.grid(padding=(0, 2))
    for name, value in content.figures(report).items():
        figures.add_row(name, Text(value, style="bold"))
    console.print(figures)
    for title, rows in content.tables(report, _FAULTS_ON_SCREEN).items():
        console.print(Text(f"\n{title}", style="bold"))
        _print_rows(console, rows)
    for note in report["notes"]:
        console.print(Text(note))


def _print_rows(console: Console, rows: list[dict[str, str]]) -> None:
    """Each cause gets a line of its own, because a column would be too narrow for it."""
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0] if name != "Cause"}

    def line(row: dict[str, str]) -> str:
        return "  ".join(
            row[name].rjust(width) if name in content.NUMBERS else row[name].ljust(width)
            for name, width in widths.items()
        )

    console.print(Text(line({name: name for name in widths}), style="underline"))
    for row in rows:
        console.print(Text(line(row)))
        if "Cause" in row:
            console.print(Padding(Text(row["Cause"], style="dim"), (0, 0, 0, 3), expand=False))
