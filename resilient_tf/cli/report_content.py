"""What a report says. The terminal, the JSON and the page all show this."""

from __future__ import annotations

from typing import Any, Dict

from ..telemetry.faults import Fault
from ..telemetry.log_file import LogReader
from ..telemetry.story import Story
from .wording import duration, moment, printable

Report = Dict[str, Any]

VERSION = 1
NUMBERS = ("#", "Step", "Steps lost", "Time lost", "Items done", "Items leased")
_WORKERS = ("/job:chief/", "/job:master/", "/job:worker/")
_STATES = {
    "running": "Still running, or stopped without a word",
    "finished": "Finished",
    "interrupted": "Interrupted",
    "preempted": "Preempted",
    "failed": "Failed",
}


def describe(url: str, story: Story, log: LogReader) -> Report:
    totals = story.totals()
    return {
        "version": VERSION,
        "url": url,
        "run_id": story.run_id,
        "state": story.state,
        "step": story.step,
        "started": story.first_time,
        "last_event": story.last_time,
        "seconds": totals.seconds,
        "seconds_lost": totals.seconds_lost,
        "steps_lost": totals.steps_lost,
        "batches_repeated": None if totals.batches_unknown else totals.batches_repeated,
        "batches_skipped": None if totals.batches_unknown else totals.batches_skipped,
        "goodput": totals.goodput,
        "fault_count": totals.faults,
        "checkpoint_count": story.saves.count,
        "failed_save_count": story.failed_save_count,
        "away": story.away(),
        "is_held_up": story.outage is not None,
        "alerts": alerts(story),
        "items": story.items and story.items._asdict(),
        "garbled_lines": log.garbled_lines,
        "notes": log_notes(log),
        "faults": [_fault(fault) for fault in story.faults()],
        "checkpoints": [{"time": e.time, "step": e.step, "where": e.where} for e in story.saves.items()],
        "failed_saves": [{"time": e.time, "step": e.step, "cause": e.cause} for e in story.failed_saves],
        "steps": story.steps.items(),
    }


def _fault(fault: Fault) -> dict[str, Any]:
    return {**vars(fault), "tasks": sorted(fault.tasks), "seconds_lost": fault.seconds_lost}


def alerts(story: Story) -> list[str]:
    """What is wrong as of the log's last event."""
    outage, away = story.outage, story.away()
    found = [
        f"{_task(task)} has not answered since {moment(since)} UTC. Unless it shares an elastic dataset, "
        "nobody trains on its input."
        for task, since in story.absent.items()
        if task in away and not (outage and task in outage.where.split(", "))
    ]
    if outage is not None:
        age = outage.snapshot_age_secs
        work = "the work since the last checkpoint" if age is None else f"about {duration(age)} of work"
        is_of_workers = all(task.startswith(_WORKERS) for task in outage.where.split(", ") if task)
        risk = "No work is lost" if is_of_workers else f"If a server has lost its state, that costs {work}"
        since = moment(outage.time - outage.seconds)
        found.insert(0, f"Training has been held up since {since} UTC: {printable(outage.cause)}. {risk}.")
    return found


def log_notes(log: LogReader) -> list[str]:
    notes = {
        f"Log lines skipped as truncated or garbled: {log.garbled_lines:,}.": log.garbled_lines,
        f"Log lines in a newer format: {log.newer_lines:,}. Upgrade to read them.": log.newer_lines,
    }
    return [note for note, count in notes.items() if count]


def headline(report: Report) -> str:
    state = _STATES.get(report["state"], printable(report["state"]))
    step = "" if report["step"] is None else f", at step {report['step']:,}"
    span = f"From {moment(report['started'])} to {moment(report['last_event'])} UTC."
    return " ".join([f"{state}{step}.", span, *report["alerts"]])


def figures(report: Report) -> dict[str, str]:
    return {
        "Goodput": f"{report['goodput']:.1%}",
        "Run time": duration(report["seconds"]),
        "Faults": f"{report['fault_count']:,}",
        "Time lost": duration(report["seconds_lost"]),
        "Steps lost": f"{report['steps_lost']:,}",
        "Batches repeated, skipped": _batches(report),
        "Checkpoints": f"{report['checkpoint_count']:,}",
        **({"Items done, leased, left": _items(report["items"])} if report["items"] else {}),
    }


def _items(items: Report) -> str:
    left = "no end" if items["left"] is None else f"{items['left']:,}"
    return f"{sum(items['done'].values()):,}, {sum(items['leased'].values()):,}, {left}"


def _batches(figures: Report) -> str:
    repeated, skipped = figures["batches_repeated"], figures["batches_skipped"]
    if repeated is None or skipped is None:
        return "unknown"
    return f"{'at most ' if repeated or skipped else ''}{repeated:,}, {skipped:,}"


def numbered_faults(report: Report) -> list[tuple[int, dict[str, Any]]]:
    return list(enumerate(report["faults"], report["fault_count"] - len(report["faults"]) + 1))


def tables(report: Report, most: int | None = None) -> dict[str, list[dict[str, str]]]:
    """The tables that have rows, by title, with the last `most` rows of each."""
    one_day = moment(report["started"], "%F") == moment(report["last_event"], "%F")
    clock = "%H:%M:%S" if one_day else "%m-%d %H:%M:%S"
    faults = [
        {
            "#": str(number),
            "When": moment(fault["start"], clock),
            "Where": _task(fault["where"]),
            "Cause": printable(fault["cause"]),
            "Recovery": printable(fault["action"]) or "none yet",
            "Steps lost": f"{fault['steps_lost']:,}",
            "Time lost": duration(fault["seconds_lost"]),
        }
        for number, fault in numbered_faults(report)
    ]
    failed_saves = [
        {
            "When": moment(save["time"], clock),
            "Step": "" if save["step"] is None else f"{save['step']:,}",
            "Cause": printable(save["cause"]),
        }
        for save in report["failed_saves"]
    ]
    found = {}
    for title, rows, count in (
        ("Faults", faults, report["fault_count"]),
        ("Failed saves", failed_saves, report["failed_save_count"]),
    ):
        shown = rows[-most:] if most else rows
        if shown:
            found[title if len(shown) == count else f"{title} (the last {len(shown):,} of {count:,})"] = shown
    items = report["items"]
    if items and items["done"]:
        found["Items by worker"] = [
            {
                "Worker": _task(task) or "this process",
                "Items done": f"{done:,}",
                "Items leased": f"{items['leased'].get(task, 0):,}",
            }
            for task, done in sorted(items["done"].items(), key=lambda each: (len(each[0]), each[0]))
        ]
    return found


def _task(name: str) -> str:
    """`ps:1` for `/job:ps/task:1`."""
    return printable(name.replace("/job:", "").replace("/task:", ":"))
