"""Holds one H100 run of `ottava bench` against the peers' recorded times and our targets.

    ottava bench --lib ottava,torch --json > run.json
    python benchmarks/score.py run.json [substring]

A target must be met; a goal is where to aim after that. Cards differ, so times are scaled by this
run's large BF16 linear. Rows that the host limits are stated as multiples of eager PyTorch BF16.
"""

import json
import sys
from pathlib import Path

YARDSTICK = "linear/16384x4096x14336/bf16"
# case: (target, goal)
MILLISECONDS = {
    "quantize/16384x4096/delayed": (0.100, 0.094),
    "quantize/16384x4096/current": (0.150, 0.135),
    "quantize/16384x4096/block": (0.105, 0.096),
    "quantize/16384x4096/mxfp8": (0.105, 0.096),
    "quantize/16384x2048/mxfp8-pitched": (0.058, 0.049),
    "quantize/16384x4096/mxfp8-pitched": (0.110, 0.097),
    "quantize/16384x4096/nvfp4": (0.170, 0.125),
    "linear/16384x4096x14336/delayed": (4.9, 4.6),
    "linear/16384x4096x14336/current": (5.25, 4.8),
    "linear/16384x4096x14336/block": (6.1, 5.5),
    "mlp/llama8b/bf16": (25.3, 24.0),
    "mlp/llama8b/delayed": (15.4, 14.2),
    "mlp/llama8b/current": (16.2, 14.6),
    "mlp/llama8b/block": (18.9, 16.8),
    "mlp/llama8b/mxfp8": (29.5, 26.5),
    "mlp/llama8b/nvfp4": (32.0, 27.5),
    "layer/llama8b/bf16": (39.8, 37.0),
    "layer/llama8b/delayed": (27.8, 25.0),
    "layer/llama8b/current": (28.6, 25.5),
    "layer/llama8b/block": (31.7, 28.0),
    "loss/llama8b/bf16": (76, 70),
    "loss/llama8b/current": (47, 42),
    "loss/llama8b/block": (54, 46),
    "model/llama-1b/current": (197, 165),
    "model/llama-8b/current": (174, 150),
    "model/gemma3-4b/current": (137, 112),
    "model/qwen3-moe/block": (101, 88),
    "model/gpt-oss-20b/current": (85, 72),
    "model/moonlight-16b/current": (103, 88),
    "attention/d64/bf16": (4.7, 4.0),
    "attention/d128/bf16": (7.1, 6.3),
    "attention/d256/bf16": (6.9, 6.0),
    "attention/d128-forward/bf16": (1.9, 1.6),
    "attention/d256-forward/bf16": (1.8, 1.5),
    "attention/d128-window1024/bf16": (2.5, 1.9),
    "attention/d256-window1024/bf16": (2.5, 1.9),
    "attention/d128-thd/bf16": (5.0, 4.1),
    "attention/d256-thd/bf16": (5.0, 3.9),
    "attention/d128/fp8": (7.0, 5.3),
    "attention/d256/fp8": (6.7, 4.8),
    "moe/deepseek-packed/bf16": (14.2, 13.0),
    "moe/deepseek-packed/delayed": (11.0, 9.5),
    "moe/deepseek-packed/current": (12.3, 10.3),
    "moe/deepseek-packed/block": (11.7, 10.0),
    "moe/deepseek-packed/mxfp8": (19.0, 16.0),
    "moe/deepseek/block": (12.5, 10.8),
    "moe/deepseek-modules/block": (12.5, 10.8),
    "moe/qwen3-packed/bf16": (3.9, 3.4),
    "moe/qwen3-packed/delayed": (3.7, 3.0),
    "moe/qwen3-packed/current": (4.3, 3.5),
    "moe/qwen3-packed/block": (3.8, 3.1),
    # With a parameter per expert, autograd visits 256 leaves a step; PyTorch's figure is for packed weights.
    "moe/qwen3/block": (7.0, 4.5),
    "moe/qwen3-modules/block": (7.0, 4.5),
}
TIMES_EAGER = {
    "linear/host-128/bf16": (2.0, 1.2),
    "linear/host-128/current": (3.5, 2.0),
    "linear/4096x2048x2048/current": (3.4, 1.5),
    "layer/small/bf16": (1.0, 0.75),
    "layer/small/current": (1.2, 0.7),
    "layer/small/block": (1.2, 0.75),
}
# Group sizes that are no multiples of 128, against the same run's packed case.
TIMES_ALIGNED = {case.replace("-packed", "-ragged"): (1.1, 1.05) for case in MILLISECONDS if "-packed" in case}
PEAK_GIB = {
    "mlp/llama8b/current": (3.4, 2.8),
    "layer/llama8b/current": (4.0, 3.3),
    "loss/llama8b/bf16": (3.3, 2.7),
    "loss/llama8b/current": (4.3, 3.3),
}


def recorded(library):
    return json.loads((Path(__file__).parent / "recorded" / f"{library}.json").read_text())["results"]


def best(results, case, field, any_recipe=False):
    """A peer's best figure for this work, however it is called."""
    family, shape, recipe = case.split("/")
    shape = shape.removesuffix("-packed").removesuffix("-modules")
    keys = [key for key in results if key.startswith((f"{family}/{shape}/", f"{family}/{shape}-modules/"))]
    figures = [results[key].get(field) for key in keys if any_recipe or key.endswith(f"/{recipe}")]
    return min(filter(None, figures), default=float("nan"))


def peers(case, field):
    """Transformer Engine's recorded figure, and PyTorch's best. A BF16 case is not held against torchao's FP8."""
    stock = recorded("torch") | recorded("models")
    torch = {k: v for k, v in stock.items() if not (case.endswith("/bf16") and k.endswith("/torchao"))}
    return best(recorded("transformer_engine"), case, field), best(torch, case, field, any_recipe=True)


def card_factor(run):
    """How much slower this run's card is than that of the recordings."""
    return run["torch"][YARDSTICK]["ms"] / recorded("torch")[YARDSTICK]["ms"]


def main(path, only=""):
    run = json.loads(Path(path).read_text())
    if run.get("graph"):
        sys.exit(f"{path} holds replays of CUDA graphs, and the targets are for eager calls; run without --graph")
    ours, baseline, card = run["ottava"], run["torch"], card_factor(run)
    rows = [(case, "ms", card, limits) for case, limits in MILLISECONDS.items()]
    rows += [
        (case, "ms", baseline[case.rpartition("/")[0] + "/bf16"]["ms"], limits) for case, limits in TIMES_EAGER.items()
    ]
    for case, limits in TIMES_ALIGNED.items():
        rows.append((case, "ms", ours.get(case.replace("-ragged", "-packed"), {}).get("ms", float("nan")), limits))
    rows += [(case, "peak_gib", 1.0, limits) for case, limits in PEAK_GIB.items()]
    rows = [row for row in rows if only in row[0]]

    print(f"{'case':44}{'ours':>9}{'target':>9}{'goal':>9}{'TE':>9}{'PyTorch':>9}")
    missed = 0
    for case, field, unit, (target, goal) in rows:
        figure = ours.get(case, {}).get(field, float("nan"))
        met = figure <= target * unit
        missed += not met
        figures = "".join(f"{value:9.3f}" for value in (figure, target * unit, goal * unit, *peers(case, field)))
        print(f"{case + ' ' + field:44}{figures}{'' if met else '  MISSED'}")
    print(f"{len(rows) - missed} of {len(rows)} targets met")
    return int(missed > 0 or not rows)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
