"""`resilient-tf doctor`: checks a set-up before a long run. It is safe beside a live job."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import math
import os

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..storage.redaction import redact
from .doctor_checks import OK, PROBLEM, SKIPPED, WARNING, Finding, examine
from .wording import printable

_JSON_VERSION = 1
_STYLES = {OK: "green", SKIPPED: "dim", WARNING: "yellow", PROBLEM: "bold red"}


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", nargs="?", help="the checkpoint directory, as the script gives it")
    for job in ("ps", "worker"):
        parser.add_argument(f"--{job}_hosts", metavar="HOST:PORT,...", help="in place of TF_CONFIG")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=10.0,
        metavar="SECS",
        help="for each task and request (default 10)",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def main(args: argparse.Namespace) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    hosts = {"ps": args.ps_hosts, "worker": args.worker_hosts}
    jobs = {job: [host.strip() for host in text.split(",")] for job, text in hosts.items() if text}
    findings = [
        dataclasses.replace(finding, message=redact(finding.message), fix=redact(finding.fix))
        for finding in examine(args.directory, jobs, args.timeout)
    ]
    healthy = all(finding.status != PROBLEM for finding in findings)
    if args.json:
        listed = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"version": _JSON_VERSION, "ok": healthy, "findings": listed}, indent=2))
    else:
        _print(findings)
    return 0 if healthy else 1


def _print(findings: list[Finding]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        text = Text(printable(finding.message))
        if finding.fix:
            text.append(f"\nFix: {printable(finding.fix)}", style="bold")
        table.add_row(Text(finding.status, style=_STYLES[finding.status]), finding.check, text)
    problems, warnings = ([finding.status for finding in findings].count(each) for each in (PROBLEM, WARNING))
    console = Console(highlight=False)
    console.print(table)
    console.print(f"\nProblems: {problems}. Warnings: {warnings}.")
