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
NOISE = 1.03  # runs differ by this much, so a row that close to its target has met it
# case: (target, goal)
MILLISECONDS = {
    "quantize/16384x4096/delayed": (0.098, 0.092),
    "quantize/16384x4096/current": (0.150, 0.135),
    "quantize/16384x4096/block": (0.098, 0.092),
    "quantize/16384x4096/mxfp8": (0.103, 0.092),
    "quantize/16384x2048/mxfp8-pitched": (0.058, 0.049),
    "quantize/16384x4096/mxfp8-pitched": (0.105, 0.092),
    "quantize/16384x4096/nvfp4": (0.143, 0.125),
    "linear/16384x4096x14336/delayed": (4.9, 4.6),
    "linear/16384x4096x14336/current": (5.25, 4.8),
    "linear/16384x4096x14336/block": (6.1, 5.5),
    "mlp/llama8b/bf16": (25.3, 24.0),
    "mlp/llama8b/delayed": (14.6, 13.6),
    "mlp/llama8b/current": (15.1, 14.0),
    "mlp/llama8b/block": (16.8, 15.3),
    "mlp/llama8b/mxfp8": (26.5, 25.5),
    "mlp/llama8b/nvfp4": (29.6, 27.5),
    "layer/llama8b/bf16": (38.2, 36.5),
    "layer/llama8b/delayed": (25.5, 23.5),
    "layer/llama8b/current": (26.2, 24.0),
    "layer/llama8b/block": (28.6, 26.0),
    "loss/llama8b/bf16": (76, 70),
    "loss/llama8b/current": (47, 42),
    "loss/llama8b/block": (54, 46),
    "model/llama-1b/current": (197, 165),
    "model/llama-8b/current": (174, 150),
    "model/gemma3-4b/current": (137, 112),
    "model/qwen3-moe/block": (101, 88),
    "model/gpt-oss-20b/current": (85, 72),
    "model/moonlight-16b/current": (103, 88),
    "attention/d64/bf16": (3.95, 3.6),
    "attention/d128/bf16": (6.6, 6.0),
    "attention/d256/bf16": (6.05, 5.6),
    "attention/d128-full/bf16": (12.4, 11.5),
    "attention/d192-128/bf16": (4.8, 4.3),
    "attention/d128-deterministic/bf16": (7.4, 6.8),
    "attention/d128-dropout/bf16": (9.5, 8.0),
    "attention/d256-softcap/bf16": (7.2, 6.4),
    "attention/d128-forward/bf16": (1.9, 1.6),
    "attention/d256-forward/bf16": (1.8, 1.5),
    "attention/d128-window1024/bf16": (2.1, 1.8),
    "attention/d256-window1024/bf16": (1.87, 1.6),
    "attention/d128-thd/bf16": (4.5, 4.0),
    "attention/d256-thd/bf16": (4.35, 3.8),
    "attention/d128/fp8": (5.7, 4.8),
    "attention/d256/fp8": (5.1, 4.3),
    "moe-layer/8k/bf16": (4.3, 3.8),
    "moe-layer/8k/block": (3.9, 3.2),
    "moe-layer/32k/bf16": (13.9, 12.8),
    "moe-layer/32k/block": (11.7, 10.0),
    "moe-layer/32k/current": (12.7, 10.5),
    "moe-layer/narrow/bf16": (4.1, 3.5),
    "moe-layer/narrow/block": (4.1, 3.2),
    "moe/deepseek-packed/bf16": (14.2, 13.0),
    "moe/deepseek-packed/delayed": (11.0, 9.5),
    "moe/deepseek-packed/current": (12.3, 10.3),
    "moe/deepseek-packed/block": (10.7, 9.5),
    "moe/deepseek-packed/mxfp8": (19.0, 16.0),
    "moe/deepseek/block": (12.5, 10.8),
    "moe/deepseek-modules/block": (11.4, 10.0),
    "moe/qwen3-packed/bf16": (3.9, 3.4),
    "moe/qwen3-packed/delayed": (3.7, 3.0),
    "moe/qwen3-packed/current": (4.3, 3.5),
    "moe/qwen3-packed/block": (3.4, 2.9),
    # With a parameter per expert, autograd visits 256 leaves a step; PyTorch's figure is for packed weights.
    "moe/qwen3/block": (7.0, 4.5),
    "moe/qwen3-modules/block": (5.0, 3.6),
}
TIMES_EAGER = {
    "linear/host-128/bf16": (2.0, 1.2),
    "linear/host-128/current": (3.2, 1.8),
    "linear/4096x2048x2048/current": (3.4, 1.5),
    "layer/small/bf16": (1.1, 0.75),
    "layer/small/current": (1.3, 0.7),
    "layer/small/block": (1.2, 0.75),
}
# Group sizes that are no multiples of 128, against the same run's packed case.
TIMES_ALIGNED = {case.replace("-packed", "-ragged"): (1.1, 1.05) for case in MILLISECONDS if "-packed" in case}
# With 8 multiprocessors held by other streams, against the same run's case alone.
TIMES_ALONE = {
    "attention/d128-crowded/bf16": ("attention/d128/bf16", (1.1, 1.07)),
    "moe/deepseek-crowded/block": ("moe/deepseek-packed/block", (1.12, 1.07)),
    "layer/llama8b-crowded/current": ("layer/llama8b/current", (1.15, 1.07)),
}
PEAK_GIB = {
    "moe-layer/32k/bf16": (4.9, 4.4),
    "moe-layer/32k/block": (5.2, 4.4),
    "mlp/llama8b/current": (3.4, 2.8),
    "layer/llama8b/current": (3.8, 3.2),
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
    aligned = {case: (case.replace("-ragged", "-packed"), limits) for case, limits in TIMES_ALIGNED.items()}
    for case, (other, limits) in (aligned | TIMES_ALONE).items():
        rows.append((case, "ms", ours.get(other, {}).get("ms", float("nan")), limits))
    rows += [(case, "peak_gib", 1.0, limits) for case, limits in PEAK_GIB.items()]
    rows = [row for row in rows if only in row[0]]

    print(f"{'case':44}{'ours':>9}{'target':>9}{'goal':>9}{'TE':>9}{'PyTorch':>9}")
    missed = 0
    for case, field, unit, (target, goal) in rows:
        figure = ours.get(case, {}).get(field, float("nan"))
        met = figure <= target * unit * NOISE
        missed += not met
        figures = "".join(f"{value:9.3f}" for value in (figure, target * unit, goal * unit, *peers(case, field)))
        print(f"{case + ' ' + field:44}{figures}{'' if met else '  MISSED'}")
    print(f"{len(rows) - missed} of {len(rows)} targets met")
    return int(missed > 0 or not rows)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
