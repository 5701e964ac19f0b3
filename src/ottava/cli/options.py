"""The flags of `ottava train` and `ottava bench`, and what they name."""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ottava.common.recipe import RECIPES, Fp8Attention, Recipe
from ottava.common.releases import installed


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
CHECKPOINT_EVERY = 100
WITH_FP8_ATTENTION = ("delayed", "current", "mxfp8", "nvfp4")  # the recipes that take `fp8_dpa=True`
_NEED_A_MODEL = "data held_out out export lr lora frozen_fp8 context batch accumulate recompute"


class UsageError(Exception):
    """The user can mend this. It is shown as one line."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def add_train_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (default: the sources of Python's standard library)")
    recipes = f"of {', '.join(RECIPES)} (default: bf16,current; with --model, the one that suits the device)"
    add("--recipe", type=_recipes, metavar="A,B", help=recipes)
    add(
        "--fp8-attention",
        action="store_true",
        help="run attention in FP8 too, but not for bf16; with --model, on Hopper only where that is faster",
    )
    add("--size", choices=PRESETS, help="the model (default: base on a GPU, else tiny)")
    add("--steps", type=_integer(1, 10**7), help="optimizer steps for each recipe (default: the size's, or one pass)")
    add("--seed", type=_integer(0, 2**32 - 1), default=0, help="of the weights and the order of batches")
    add("--plot", type=_plot_path, metavar="FILE", help="draw the loss curves to a .png, .svg or .pdf file")
    add("--json", action="store_true", help="print the results as JSON, and the table to stderr")
    add("--checkpoint", type=Path, metavar="DIR", help="save the run to this folder, and resume from it")
    add("--checkpoint-every", type=_integer(1, 10**7), metavar="N", help="steps between checkpoints (default: 100)")
    ranks = _integer(1, 2**16)
    add("--dp", type=ranks, metavar="N", help="data-parallel ranks, under torchrun (default: all that are left)")
    for axis, kind in (("tp", "tensor- and sequence"), ("cp", "context"), ("ep", "expert")):
        add(f"--{axis}", type=ranks, default=1, metavar="N", help=f"{kind}-parallel ranks")
    _add_model_options(parser.add_argument_group("a transformers model, in place of the small one").add_argument)


def _add_model_options(add: Callable[..., object]) -> None:
    """None has a default here, so that `check_train_flags` can tell which were given."""
    files, count = {"type": Path, "nargs": "+", "action": "extend", "metavar": "FILE"}, _integer(1, 2**24)
    add("--model", metavar="NAME_OR_FOLDER", help="to fine-tune; a folder without weights starts from random ones")
    add("--data", **files, help='UTF-8 text, or .jsonl with a "text" or "messages" on each line')
    add("--held-out", **files, help="data to measure the loss on (default: a twentieth of --data)")
    add("--out", type=Path, metavar="FOLDER", help="where the trained model and its tokenizer go")
    formats = [name for name in RECIPES if name != "delayed"]  # whose weights are those of "current"
    add("--export", choices=formats, help="the format of the weights in --out (default: bf16)")
    add("--lr", type=_rate, metavar="X", help="peak learning rate (default: 2e-5; LoRA 2e-4; random weights 3e-4)")
    add("--lora", type=count, nargs="?", const=16, metavar="RANK", help="train only adapters (default rank: 16)")
    add("--frozen-fp8", action="store_true", default=None, help="with --lora, store the frozen weights in FP8")
    add("--context", type=_integer(2, 2**24), metavar="N", help="tokens in a row (default: 2048, or the model's limit)")
    add("--batch", type=count, metavar="N", help="rows in a step, over all ranks and passes (default: 8)")
    add("--accumulate", type=count, metavar="N", help="cut each step into N passes, to save memory")
    add("--recompute", action="store_true", default=None, help="recompute layers in backward, to save memory")


def check_train_flags(arguments: argparse.Namespace) -> None:
    """Refuse each flag that this kind of run would ignore."""
    if arguments.checkpoint_every and not arguments.checkpoint:
        raise UsageError("--checkpoint-every has nowhere to save; add --checkpoint DIR")
    if arguments.fp8_attention and arguments.recipe:
        check_fp8_attention(arguments.recipe)
    if arguments.model is None:
        for name in _NEED_A_MODEL.split():
            if getattr(arguments, name) is not None:
                raise UsageError(f"--{name.replace('_', '-')} is for a transformers model; add --model, or drop it")
        return
    refusals = [
        (arguments.text, "--text is for the byte-level model; with --model, pass the file as --data"),
        (arguments.size, "--size chooses a byte-level model; drop it, or drop --model"),
        (len(arguments.recipe or ()) > 1, "--model trains in one recipe; pass --recipe one name"),
        *(
            (getattr(arguments, axis) > 1, f"--{axis} does not apply to --model, which is sharded along --dp; drop it")
            for axis in AXES[1:]
        ),
        (arguments.frozen_fp8 and not arguments.lora, "--frozen-fp8 has no frozen weights to store; add --lora"),
        (not arguments.data, "--model needs something to learn; add --data FILE"),
        (not arguments.out, "--model needs a place for the result; add --out FOLDER"),
    ]
    for applies, message in refusals:
        if applies:
            raise UsageError(message)
    for package in ("transformers", "peft") if arguments.lora else ("transformers",):
        if importlib.util.find_spec(package) is None:
            raise UsageError(f"this run needs {package}; install Ottava with its [transformers] extra")
    if arguments.lora and installed("peft") < (0, 22):  # earlier ones move a dense MLP's adapters onto stacked experts
        found = importlib.metadata.version("peft")
        raise UsageError(f"--lora needs peft 0.22 or later, and this is {found}; run pip install --upgrade peft")


def check_fp8_attention(names: list[str]) -> None:
    """Refuse `--fp8-attention` unless these recipes take it. bf16 may stand beside them, as their baseline."""
    for name in [name for name in names if name != "bf16"] or names:
        if name not in WITH_FP8_ATTENTION:
            choices = ", ".join(WITH_FP8_ATTENTION)
            raise UsageError(f"--fp8-attention does not apply to the recipe {name}; choose --recipe from {choices}")


def training_recipe(name: str, fp8_dpa: Fp8Attention) -> Recipe | None:
    """The recipe of one name in `--recipe`, which is None for bf16."""
    recipe: Any = RECIPES[name]()
    return dataclasses.replace(recipe, fp8_dpa=fp8_dpa) if fp8_dpa and recipe is not None else recipe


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


def _rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 0 < rate <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a number above 0 and up to 1, such as 2e-5")
    return rate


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
