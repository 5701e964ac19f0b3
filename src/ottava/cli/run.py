"""`ottava run`: a Python program, with Ottava in place of Transformer Engine."""

import argparse
import importlib.util
import os
import runpy
import sys

from ottava import compat
from ottava.cli.options import UsageError


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ottava run [-m] PROGRAM [ARGUMENT ...]"
    parser.add_argument("-m", dest="module", action="store_true", help="PROGRAM is a module, as for `python -m`")
    parser.add_argument("argv", nargs=argparse.REMAINDER, metavar="PROGRAM", help="a script, and then its arguments")


def main(arguments: argparse.Namespace) -> int:
    """The program sees the `sys.argv` and the import path that `python` would give it."""
    argv = arguments.argv[1:] if arguments.argv[:1] == ["--"] else arguments.argv
    if not argv:
        raise UsageError("run needs a program; pass a script, or -m and a module")
    program, sys.argv = argv[0], argv
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if arguments.module else os.path.dirname(os.path.realpath(program))
    compat.install()
    if arguments.module:
        if not _is_module(program):
            raise UsageError(f"there is no module named {program!r}; install it, or run from the folder that has it")
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    elif os.path.exists(os.path.join(program, "__main__.py") if os.path.isdir(program) else program):
        runpy.run_path(program, run_name="__main__")
    else:
        raise UsageError(f"there is no file {program!r}; pass a script, or -m and a module")
    return 0


def _is_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return False
