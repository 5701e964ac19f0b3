"""The `ottava` command."""

import argparse
import importlib.util
import sys
from collections.abc import Callable, Sequence

import ottava
from ottava.cli import options, run
from ottava.cli.options import Parser, UsageError

COMMANDS: dict[str, tuple[str, Callable[[argparse.ArgumentParser], None]]] = {
    "train": ("compare the recipes on a small model, or train a transformers model", options.add_train_options),
    "run": ("run a Python program with Ottava in place of Transformer Engine", run.add_options),
    "check": ("hold every backend that this machine can run to its reference", lambda parser: None),
    "bench": ("time Ottava beside whichever peers are installed", options.add_bench_options),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="ottava", description="Train transformers in 8 and 4 bits.")
    parser.add_argument("--version", action="version", version=ottava.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (summary, add_options) in COMMANDS.items():
        add_options(commands.add_parser(name, help=summary, description=summary))
    try:
        arguments = parser.parse_args(argv)
        if arguments.command != "run" and importlib.util.find_spec("torch") is None:
            raise UsageError(f"{arguments.command} needs torch; install Ottava with its [torch] extra")
        # Torch is slow to import, so `--help` and bad flags do without.
        return importlib.import_module(f"ottava.cli.{arguments.command}").main(arguments)
    except UsageError as error:
        print(f"ottava: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
