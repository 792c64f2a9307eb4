"""The `resilient-tf` command. Each subcommand is a module with `add_arguments(parser)` and `main(args)`."""

from __future__ import annotations

import argparse
import importlib
import sys
from typing import Sequence

from .. import __version__, environment, log

_COMMANDS = {
    "run": "run an unchanged training script under protection",
    "drill": "rehearse faults on a local cluster",
    "doctor": "check a set-up before a long run",
    "checkpoints": "list, verify or roll back a directory's checkpoints",
    "report": "tell the story of a run",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="resilient-tf", description="Keeps TensorFlow training alive.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        # Only the chosen command is imported, so that each starts quickly and needs only its own libraries.
        if words[:1] == [name]:
            module = importlib.import_module(f".{name}", __name__)
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    args = parser.parse_args(words)
    log.show_by_default()
    environment.warn_of_misspellings()
    try:
        return int(args.main(args))
    except ModuleNotFoundError as error:
        if error.name != "tensorflow":
            raise
        parser.exit(2, f"resilient-tf {args.command}: {error}\n")
