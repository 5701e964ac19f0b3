"""Rewrites the tables of docs/performance.md and of the README from the figures in benchmarks/recorded.

python benchmarks/tables.py
"""

import json
import math
import re
from pathlib import Path

import score

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "docs/performance.md", ROOT / "README.md"
# Figures of `ottava bench --json`. The tables show some of the cases.
RUN = json.loads((ROOT / "benchmarks/recorded/ottava.json").read_text())
OTHERS = json.loads((ROOT / "benchmarks/recorded/others.json").read_text("utf-8"))  # the other scripts' tables, by name
PEERS = {library: score.recorded(library) for library in ("transformer_engine", "torch", "specialists")}


def ours(case, field="ms"):
    return RUN["ottava"][case][field]


def te(case, field="ms"):
    """Transformer Engine needs group sizes in multiples of 128."""
    return math.nan if "-ragged" in case else score.best(PEERS["transformer_engine"], case, field)


def eager(case, field="ms"):
    shape = re.sub("-(packed|ragged|modules)", "", case.rpartition("/")[0])
    return RUN["torch"].get(f"{shape}/bf16", {}).get(field, math.nan)


def specialist(case, field="ms"):
    """The fastest library that does only this work. Its figures are in BF16."""
    return PEERS["specialists"].get(f"{case.rpartition('/')[0]}/bf16", {}).get(field, math.nan)


def cell(value):
    """Three significant digits, unless it is text already."""
    if isinstance(value, str):
        return value
    return "" if math.isnan(value) else f"{value:#.3g}".rstrip(".")


def table(header, rows):
    lines = [header, ["---"] * len(header), *([cell(value) for value in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def matching(pattern):
    """The cases that match and have the GPU to themselves, in the order of their shapes."""
    found = (case for case in RUN["ottava"] if re.match(pattern, case) and case not in score.TIMES_ALONE)
    return sorted(found, key=lambda case: case.rpartition("/")[0])


def cases(pattern, field="ms", **more_peers):
    peers = {"TE": te, "Eager PyTorch, BF16": eager} | more_peers
    rows = [(f"`{case}`", *(figure(case, field) for figure in (ours, *peers.values()))) for case in matching(pattern)]
    return table(["Case", "Ottava", *peers], rows)


def mixtures():
    rows = [
        (f"`{case}`", *(figure(case, field) for figure in (ours, specialist) for field in ("ms", "peak_gib")))
        for case in matching("moe-layer/")
    ]
    return table(["Case", "Ottava, ms", "GiB", "SonicMoE in BF16, ms", "GiB"], rows)


def crowded():
    rows = [(f"`{case}`", ours(case), ours(alone)) for case, (alone, _) in score.TIMES_ALONE.items()]
    return table(["Case", "Crowded", "Alone"], rows)


MODELS = {
    "llama-1b": "Llama 3.2 1B",
    "llama-8b": "Llama 3 8B, 8 layers",
    "gemma3-4b": "Gemma 3 4B, 12 layers",
    "qwen3-moe": "Qwen3-30B-A3B, 6 layers",
    "gpt-oss-20b": "gpt-oss-20b, 4 layers",
    "moonlight-16b": "Moonlight-16B, 6 layers",
}
MODEL_PEERS = {"bf16": "Transformers", "liger": "Liger", "compiled": "`torch.compile`", "torchao": "torchao FP8"}


def models(recipes, field="ms"):
    """`recipes` maps the names of Ottava's recipes to the titles of their columns."""
    peers = score.recorded("models")
    rows = [
        (
            title,
            *(ours(f"model/{name}/{recipe}", field) for recipe in recipes),
            *(peers.get(f"model/{name}/{peer}", {}).get(field, math.nan) for peer in MODEL_PEERS),
        )
        for name, title in MODELS.items()
    ]
    return table(["Model", *recipes.values(), *MODEL_PEERS.values()], rows)


def losses_of_heads():
    found = [case for case in RUN["ottava"] if case.startswith("loss/")]
    rows = [(f"`{case}`", ours(case), ours(case, "peak_gib"), eager(case), eager(case, "peak_gib")) for case in found]
    return table(["Case", "Ottava, ms", "GiB", "Eager PyTorch in BF16, ms", "GiB"], rows)


def headline():
    workloads = {
        "Llama 8B layer, 16,384 tokens": ("layer/llama8b/current", "layer/llama8b/bf16"),
        "Causal attention, heads of 128": ("attention/d128/fp8", "attention/d128/bf16"),
        "MLP of 128 experts, 65,536 rows": ("moe/qwen3-packed/current", "moe/qwen3-packed/bf16"),
    }
    rows = [(name, ours(fp8), te(fp8), ours(bf16), te(bf16)) for name, (fp8, bf16) in workloads.items()]
    columns = [f"{library} in {dtype}" for dtype in ("FP8", "BF16") for library in ("Ottava", "Transformer Engine")]
    return table(["Workload", *columns], rows)


RECIPES = {recipe: f"Ottava, `{recipe}`" for recipe in ("current", "block", "bf16")}
USUAL = "(bf16|current|block)"
TABLES = {
    "steps": models({"current": "Ottava"}),
    "models": models(RECIPES),
    "model_memory": models(RECIPES, "peak_gib"),
    "heads": losses_of_heads(),
    "headline": headline(),
    "dense": cases("quantize/|mlp/|(linear/16384|layer/llama8b).*/(bf16|delayed|current|block)"),
    "memory": cases("(mlp|layer)/llama8b/(bf16|current)", "peak_gib"),
    "untuned": cases(f"(linear/(12345|8192|4096x4096)|layer/(llama70b|odd)|moe/(mixtral|fine256)-ragged).*/{USUAL}"),
    "small": cases(f"(linear/(host|4096x2048)|layer/small).*/{USUAL}"),
    "attention": cases("attention/(?!.*1024-forward)", Specialist=specialist),
    "mixtures": mixtures(),
    "crowded": crowded(),
    "experts": cases("moe/(deepseek|qwen3)(-packed/|-ragged/(bf16|block)|(-modules)?/block)"),
    **{name: table(other["header"], other["rows"]) for name, other in OTHERS.items()},
}


def rewritten(text):
    """`text`, with the table of that name after each `<!-- table: name -->`."""
    return re.sub(r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*", lambda found: found[1] + TABLES[found[2]], text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(rewritten(page.read_text(encoding="utf-8")), encoding="utf-8")
