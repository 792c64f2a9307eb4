"""What is installed beside us, and how to add to it without harm. It imports none of it."""

from __future__ import annotations

import os
import shlex
import sys

if sys.version_info >= (3, 8):
    from importlib import metadata
else:
    import importlib_metadata as metadata


def pip_command(*words: str) -> str:
    return " ".join(map(shlex.quote, [sys.executable, "-m", "pip", *words]))


def install_command(package: str) -> str:
    """It holds protobuf where it is. gcsfs would bring one that most releases of TensorFlow cannot load."""
    try:
        return pip_command("install", package, f"protobuf=={metadata.version('protobuf')}")
    except metadata.PackageNotFoundError:
        return pip_command("install", package)


def tensorflow_distributions() -> dict[str, str]:
    """The version of each distribution that claims the files which `import tensorflow` loads."""
    by_folder: dict[str, dict[str, str]] = {}
    for each in metadata.distributions():
        if "\ntensorflow/__init__.py," in "\n" + (each.read_text("RECORD") or ""):
            folder = os.path.realpath(str(each.locate_file("")))
            by_folder.setdefault(folder, {})[each.metadata["Name"]] = each.version
    return next(iter(by_folder.values()), {})
