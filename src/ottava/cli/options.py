"""The flags of `ottava train` and `ottava bench`, and what they name."""

import argparse
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

from ottava.common.recipe import RECIPES


class Preset(NamedTuple):
    layers: int
    hidden: int
    ffn: int
    heads: int
    context: int
    batch: int
    learning_rate: float
    steps: int
    experts: int = 0  # if set, each MLP is a mixture of this many, and a token goes to two


PRESETS = {
    "tiny": Preset(layers=2, hidden=128, ffn=384, heads=4, context=64, batch=16, learning_rate=3e-3, steps=150),
    "small": Preset(layers=4, hidden=1024, ffn=2816, heads=8, context=256, batch=64, learning_rate=3e-4, steps=500),
    "base": Preset(layers=4, hidden=3072, ffn=8192, heads=24, context=256, batch=64, learning_rate=1e-4, steps=200),
}
PRESETS["moe"] = PRESETS["tiny"]._replace(ffn=192, experts=8)  # as much arithmetic for each token

AXES = ("dp", "ep", "cp", "tp")  # of the device mesh; the last has the nearest ranks


class UsageError(Exception):
    """The user can mend this. It is shown as one line."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def add_train_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (default: the sources of Python's standard library)")
    add(
        "--recipe",
        type=_recipes,
        default="bf16,current",
        metavar="A,B",
        help=f"of {', '.join(RECIPES)} (default: %(default)s)",
    )
    add("--size", choices=PRESETS, help="the model (default: base on a GPU, else tiny)")
    add("--steps", type=_integer(1, 10**7), help="optimizer steps for each recipe (default: the size's own)")
    add("--seed", type=_integer(0, 2**32 - 1), default=0, help="of the weights and the order of batches")
    add("--plot", type=_plot_path, metavar="FILE", help="draw the loss curves to a .png, .svg or .pdf file")
    add("--json", action="store_true", help="print the results as JSON, and the table to stderr")
    add("--checkpoint", type=Path, metavar="DIR", help="save the run to this folder, and resume from it")
    add("--checkpoint-every", type=_integer(1, 10**7), metavar="N", help="steps between checkpoints (default: 100)")
    ranks = _integer(1, 2**16)
    add("--dp", type=ranks, metavar="N", help="data-parallel ranks, under torchrun (default: all that are left)")
    for axis, kind in (("tp", "tensor- and sequence"), ("cp", "context"), ("ep", "expert")):
        add(f"--{axis}", type=ranks, default=1, metavar="N", help=f"{kind}-parallel ranks")


def add_bench_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", type=_names, metavar="A,B", help="the cases whose names, family/shape/recipe, hold one of these")
    add("--graph", action="store_true", help="replay each case from a CUDA graph, which leaves out the host's time")
    libraries = "ottava, transformer_engine, torch, compiled, torchao"
    add("--lib", type=_names, metavar="A,B", help=f"of {libraries} (default: all that are installed)")
    add("--json", action="store_true", help="print the results as JSON, and the table to stderr")


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def _recipes(text: str) -> list[str]:
    names = _names(text)
    for name in names:
        if name not in RECIPES:
            raise argparse.ArgumentTypeError(f"{name!r} is unknown; choose from {', '.join(RECIPES)}")
    return names


def _integer(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} must be a whole number from {least} to {most}")
        return int(text)

    return parse


def _plot_path(text: str) -> Path:
    """Checked before training, so that a slip does not cost the run."""
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {str(path.parent)!r} does not exist; create it first")
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder; pass a file")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("plots need matplotlib; install Ottava with its [plot] extra")
    return path
