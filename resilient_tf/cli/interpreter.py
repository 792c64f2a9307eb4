"""Runs a script as Python itself would, and starts other Pythons like this one."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import subprocess
import sys
import types
from typing import Any

# `python -m` would let the files in the working directory hide the standard library from us.
_START = (
    "import sys; sys.path[0] = sys.argv.pop(1); import runpy; runpy.run_module({!r}, None, '__main__')"
)
_FIRST_ON_PATH = sys.path[0]


def command_for(module: str) -> list[str]:
    """It has this interpreter's flags, and finds the same modules."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = ["-u"] if getattr(sys.__stdout__, "write_through", False) else []
    return [sys.executable, *flags, *unbuffered, "-c", _START.format(module), _FIRST_ON_PATH]


def run_as_main(script: str, is_module: bool) -> None:
    """Unlike runpy's public functions, this leaves it as `__main__` for its threads and exit handlers."""
    main: Any = types.ModuleType("__main__")
    main.__builtins__, sys.modules["__main__"] = builtins, main
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    path = os.path.join(os.getcwd(), script) if sys.version_info >= (3, 9) else script
    if is_module:
        run_module(script)
    elif pkgutil.get_importer(script) is not None:  # A directory or a zip file.
        sys.path[0] = path
        run_module("__main__", alter_argv=False)
    else:
        main.__file__, main.__cached__ = path, None
        if script.endswith(".pyc"):
            main.__loader__ = importlib.machinery.SourcelessFileLoader("__main__", path)
            code = main.__loader__.get_code("__main__")
        else:
            main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
            code = compile(main.__loader__.get_data(path), path, "exec", dont_inherit=True)
        exec(code, vars(main))
