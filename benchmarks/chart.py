"""Draws one H100 run of `ottava bench` against the faster of the recorded peers, scaled as `score.py` scales them.

python benchmarks/chart.py run.json docs/speed.svg
"""

import json
import math
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from score import MILLISECONDS, TIMES_EAGER, card_factor, peers

FASTER, SLOWER = "#2a7ab0", "#c8553d"


def speedups(run):
    """Only the cases that Transformer Engine runs."""
    for case in (*MILLISECONDS, *TIMES_EAGER):
        te, torch = peers(case, "ms")
        if not math.isnan(te):
            yield case, card_factor(run) * min(te, torch) / run["ottava"][case]["ms"]


def main(path, picture):
    cases, ratios = zip(*speedups(json.loads(Path(path).read_text())))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ottava", "font.size": 8})
    figure, axes = plt.subplots(figsize=(7, 0.19 * len(cases) + 0.7), layout="constrained")
    bars = axes.barh(cases, [r - 1 for r in ratios], left=1, color=[FASTER if r >= 1 else SLOWER for r in ratios])
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Ottava's speed over the faster of Transformer Engine and PyTorch", ylim=(len(cases), -1))
    axes.use_sticky_edges = False
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
