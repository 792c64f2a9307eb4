"""`resilient-tf checkpoints`: lists, verifies or rolls back the checkpoints of a directory."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
import time
from typing import TYPE_CHECKING

from rich import filesize
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from ..errors import CheckpointCorruptError, CheckpointDirUnreachableError
from ..options import Options
from ..policy import RetryPolicy
from ..storage.redaction import redact
from ..telemetry.recent import is_live
from .wording import printable

if TYPE_CHECKING:
    from ..checkpoint.stored.catalog import Catalog
    from ..checkpoint.stored.place import Place

_ALL_WELL, _DAMAGE, _BAD_USE = 0, 1, 2
# Someone is waiting at a terminal.
_PATIENCE_SECS = 15.0


@dataclasses.dataclass
class _Row:
    name: str
    step: int | None
    age_secs: float | None
    bytes: int
    state: str
    """`newest`, `listed`, `unlisted`, `partial` (a save under way, or the debris of one) or `damaged`."""
    verified: bool = False
    fault: str | None = None

    def condemn(self, fault: str) -> None:
        self.state, self.fault = "damaged", fault


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the checkpoint directory, as a path or a URL")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--verify", action="store_true", help="read every tensor against its checksum")
    action.add_argument("--rollback", type=int, metavar="STEP", help="resume from this step; deletes nothing")
    parser.add_argument("--yes", action="store_true", help="roll back without asking")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--latest-filename", metavar="NAME", help="the name of the `checkpoint` file")
    parser.epilog = "Exits 0 when all is well, 1 on damage, and 2 on bad use or an unreachable directory."


def main(args: argparse.Namespace) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        return _run(args)
    except (ValueError, CheckpointDirUnreachableError, CheckpointCorruptError) as error:
        print(f"resilient-tf checkpoints: {_printable(str(error))}", file=sys.stderr)
        if args.json:
            print(json.dumps({"ok": False, "error": redact(str(error))}))
        return _DAMAGE if isinstance(error, CheckpointCorruptError) else _BAD_USE


def _run(args: argparse.Namespace) -> int:
    # It needs protobuf, which the other commands do without.
    from ..checkpoint.stored.place import Place

    if args.yes and args.rollback is None:
        raise ValueError("--yes goes with --rollback STEP.")
    retry = RetryPolicy(give_up_after_secs=min(RetryPolicy().give_up_after_secs, _PATIENCE_SECS))
    place = Place(args.url, Options(retry=retry), args.latest_filename)
    catalog = place.catalog_for_reader()
    if not catalog.entries and not os.path.isdir(catalog.store.url) and not catalog.store.list():
        raise ValueError(f"There is nothing at {catalog.store.url}. Give the directory of a run.")
    if args.rollback is not None:
        _roll_back(place, catalog, args.rollback, ask=not args.yes)
        catalog = catalog.again()
    rows = _rows(catalog)
    if args.verify:
        rows = _verified(place, catalog, rows)
    is_well = not catalog.junk and not any(row.fault for row in rows)
    (_print_json if args.json else _print_table)(catalog, rows, is_well)
    return _ALL_WELL if is_well or args.rollback is not None else _DAMAGE


def _rows(catalog: Catalog) -> list[_Row]:
    from ..checkpoint.stored.names import step_of

    listed = catalog.state.names if catalog.state else ()
    times = catalog.state.times if catalog.state else {}
    rows = []
    for name in dict.fromkeys([*catalog.candidates, *listed, *catalog.bundles, *catalog.in_v1_format()]):
        holder, plain = catalog.holder(name)
        files = holder.files(plain)
        written = times.get(name) or (files[-1].modified if files else None)
        age = None if written is None else round(max(0.0, time.time() - written), 1)
        row = _Row(name, step_of(name), age, sum(entry.size for entry in files), "unlisted")
        if name in listed:
            row.state = "newest" if name == catalog.candidates[0] else "listed"
        missing = holder.missing_files(plain)
        if missing and (name in listed or catalog.has_index(name)):
            row.condemn(missing)
        elif missing:
            row.state = "partial"
        rows.append(row)
    return sorted(rows, key=lambda row: -1 if row.step is None else row.step, reverse=True)


def _verified(place: Place, catalog: Catalog, rows: list[_Row]) -> list[_Row]:
    """The rows with their verdicts, less those that a live trainer pruned meanwhile."""
    from ..checkpoint.stored.fetch import drop_download, examine

    console = Console(stderr=True)
    whole = [row for row in rows if row.state not in ("partial", "damaged")]
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task, done = bar.add_task("Verifying", total=sum(row.bytes for row in whole)), 0

        def show(read: int, _: int) -> None:
            bar.update(task, completed=done + read)

        for row in whole:
            verdict = examine(catalog, row.name, place.scratch, show)
            drop_download(catalog.store.url, verdict.prefix)
            done += row.bytes
            row.verified = verdict.fault is None
            if verdict.fault is not None and catalog.again().files(row.name) != catalog.files(row.name):
                rows = [each for each in rows if each is not row]
            elif verdict.fault is not None:
                row.condemn(verdict.fault)
    return rows


def _roll_back(place: Place, catalog: Catalog, step: int, ask: bool) -> None:
    from ..checkpoint.stored.publisher import Publisher

    rows = _rows(catalog)
    matching = [row for row in rows if row.step == step and row.state != "partial"]
    if not matching:
        steps = ", ".join(str(row.step) for row in rows if row.step is not None) or "none"
        raise ValueError(f"{catalog.store.url} has no checkpoint at step {step}. Its steps: {steps}.")
    target = matching[0]
    _verified(place, catalog, [target])
    if not target.verified:
        raise CheckpointCorruptError(f"{target.name} is damaged: {target.fault} Nothing was changed.")
    if ask and not _confirm(f"Resume {catalog.store.url} from {target.name}? Stop the job first. [y/N] "):
        raise ValueError("Nothing was changed. Answer y, or pass --yes.")
    if is_live(catalog.store):
        raise ValueError(
            f"A job is training in {catalog.store.url}, and its next save would undo the rollback. "
            "Nothing was changed. Stop the chief first."
        )
    Publisher(catalog.store, catalog.state_file).roll_back(target.name)
    print(f"The next start resumes from {_printable(target.name)}. Nothing was deleted.", file=sys.stderr)


def _confirm(question: str) -> bool:
    print(_printable(question), end="", file=sys.stderr, flush=True)
    return sys.stdin is not None and sys.stdin.readline().strip().lower() in ("y", "yes")


def _state_of_file(catalog: Catalog) -> str:
    if catalog.state is None:
        return "unreadable" if catalog.junk else "missing"
    return "edited" if catalog.state.edited else "ok"


def _print_json(catalog: Catalog, rows: list[_Row], is_well: bool) -> None:
    stamp = catalog.stamp
    report = {
        "ok": is_well,
        "url": redact(catalog.store.url),
        "checkpoint_file": _state_of_file(catalog),
        "run_id": stamp.run_id if stamp else None,
        "run_name": stamp.run_name if stamp else None,
        "finished": catalog.is_finished,
        "checkpoints": [dataclasses.asdict(row) for row in rows],
    }
    print(json.dumps(report, indent=2))


def _print_table(catalog: Catalog, rows: list[_Row], is_well: bool) -> None:
    print(_printable(catalog.store.url) + (" (finished)" if catalog.is_finished else ""))
    table = Table(box=None, pad_edge=False)
    for heading in ("Step", "Age", "Size"):
        table.add_column(heading, justify="right", no_wrap=True)
    for heading in ("State", "Name"):
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(
            "-" if row.step is None else str(row.step),
            _age(row.age_secs),
            filesize.decimal(row.bytes),
            Text(row.state + (", verified" if row.verified else ""), style="red" if row.fault else ""),
            Text(_printable(row.name)),
        )
    Console().print(table if rows else "No checkpoints.")
    for row in rows:
        if row.fault:
            print(_printable(f"{row.name}: {row.fault}"))
    if catalog.junk or (catalog.state is None and catalog.candidates):
        cause = f": {catalog.junk}" if catalog.junk else ""
        print(_printable(f"The file {catalog.state_file!r} is {_state_of_file(catalog)}{cause}."))
    if not is_well:
        print("A job resumes from the newest checkpoint that verifies.")


def _age(secs: float | None) -> str:
    if secs is None:
        return "-"
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if secs >= 2 * length:
            return f"{secs / length:.0f} {unit}"
    return f"{secs:.0f} s"


def _printable(text: str) -> str:
    return printable(redact(text))
