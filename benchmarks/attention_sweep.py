"""Times attention beside `scaled_dot_product_attention` over ordinary settings, forward and backward together.

python benchmarks/attention_sweep.py [--dims 64,128] [--lengths 512] [--settings causal] [--backends hopper,cudnn]

On a GPU each case is replayed from a CUDA graph, which leaves out the host's time. The exit status is 1 unless the
default backend is within 5% of PyTorch in every case.
"""

import argparse
import sys
from functools import partial

import ottava
from ottava.cli import bench
from ottava.cli.bench import stock
from ottava.cli.bench.engine import Engine
from ottava.cli.bench.shapes import Attention
from ottava.kernels.runtime.device import default_device

MARGIN = 1.05


def packed(shape):
    """The same tokens as packed sequences: every other row is cut in two, at five eighths."""
    part = shape.length * 5 // 8
    rows = [(part, shape.length - part) if row % 2 == 0 else (shape.length,) for row in range(shape.batch)]
    return shape._replace(packed=tuple(length for row in rows for length in row))


SETTINGS = {
    "causal": lambda shape: shape,
    "full": lambda shape: shape._replace(causal=False),
    "packed": packed,
    "packed-full": lambda shape: packed(shape)._replace(causal=False),
    "window": lambda shape: shape._replace(window=min(1024, shape.length // 4)),
    "dropout": lambda shape: shape._replace(dropout=0.1),
    "deterministic": lambda shape: shape._replace(deterministic=True),
}


def shape_of(setting, dim, length, tokens, channels):
    heads = max(1, channels // dim)
    return SETTINGS[setting](Attention(max(1, tokens // length), length, heads, heads, dim))


def timed(build):
    """Milliseconds, or the error as text."""
    figures = bench.run(build, graph=default_device().type == "cuda")
    return figures.get("ms", figures.get("error"))


def compare(shape, backends):
    """Our time over PyTorch's, or None if either failed; and the text of the row."""
    ours = partial(Engine("ottava").attention, shape)
    with ottava.explain() as report:
        times = {"default": timed(ours)}
    times["torch"] = timed(partial(stock.attention, shape))
    for backend in backends:
        with ottava.force(attention=backend, attention_grad=backend):
            times[backend] = timed(ours)
    errors = {name: time for name, time in times.items() if isinstance(time, str)}
    ratio = None if errors.keys() & {"default", "torch"} else times["default"] / times["torch"]
    chosen = "/".join("+".join(sorted(report.backends(op))) for op in ("attention", "attention_grad"))
    cells = [f"{name} {'-' if name in errors else f'{time:.3f}':>8}" for name, time in times.items()]
    notes = [f"{name}: {error}" for name, error in errors.items() if name not in backends]
    return ratio, "  ".join([*cells, "ratio    -" if ratio is None else f"ratio {ratio:.2f}", chosen, *notes])


def parse(argv):
    def names(text):
        return text.split(",")

    def sizes(text):
        return [int(size) for size in names(text)]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dims", type=sizes, default=[64, 96, 128, 192, 256], help="head sizes")
    parser.add_argument("--lengths", type=sizes, default=[128, 512, 2048, 8192, 32768])
    parser.add_argument("--settings", type=names, default=list(SETTINGS), help=f"of {', '.join(SETTINGS)}")
    parser.add_argument("--backends", type=names, default=[], help="also time each of these, forced; - if it declines")
    parser.add_argument("--tokens", type=int, default=32768, help="in a batch, unless one sequence has more")
    parser.add_argument("--channels", type=int, default=2048, help="of all heads together")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.settings) - set(SETTINGS):
        parser.error(f"--settings {sorted(unknown)} are unknown; choose from {', '.join(SETTINGS)}")
    return arguments


def main(argv=None):
    arguments, ratios = parse(argv), []
    for setting in arguments.settings:
        for dim in arguments.dims:
            for length in arguments.lengths:
                shape = shape_of(setting, dim, length, arguments.tokens, arguments.channels)
                ratio, row = compare(shape, arguments.backends)
                ratios.append(ratio)
                print(f"{setting:14}d={dim:<4}{length:>6}  {row}", flush=True)
    slower, failed = sum(ratio is not None and ratio > MARGIN for ratio in ratios), ratios.count(None)
    print(f"of {len(ratios)} cases, {slower} are over {MARGIN - 1:.0%} slower than PyTorch, and {failed} failed")
    return int(slower + failed > 0)


if __name__ == "__main__":
    sys.exit(main())
