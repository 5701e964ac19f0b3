"""Times attention beside `scaled_dot_product_attention` over ordinary settings, forward and backward together.

python benchmarks/attention_sweep.py [--jobs 16] [--dims 64,128] [--lengths 512] [--settings causal] [--backends cudnn]
python benchmarks/attention_sweep.py --fp8 [--group 4] ...    # `fp8_dpa=True` beside our own BF16

On a GPU a figure is the sum of the kernels' times, which leaves out the host's. Most of a run goes to compiling, here
and in cuDNN, so `--jobs` processes first warm up their shares of the cases together, and then time them one at a time.
The exit status is 1 unless the default backend is within 5% of PyTorch in every case, or with `--fp8`, of BF16.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

import ottava
from ottava.cli.bench import stock
from ottava.cli.bench.engine import Engine
from ottava.cli.bench.shapes import Attention
from ottava.kernels.runtime.device import default_device

BURST, MOST_CALLS = 0.015, 10  # the seconds and the calls that one figure may take, after its first call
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
FP8_SETTINGS = SETTINGS | {  # PyTorch has no softcap or ALiBi, and is slow in any window
    "wide-window": lambda shape: shape._replace(window=shape.length // 2),
    "softcap": lambda shape: shape._replace(softcap=50.0),
    "alibi": lambda shape: shape._replace(alibi=True),
}


def shape_of(setting, dim, length, tokens, channels, group=1):
    """A sequence of more than `tokens` tokens gets fewer heads. A `group` of query heads shares each key head."""
    key_heads = max(1, channels * tokens // max(tokens, length) // dim // group)
    return FP8_SETTINGS[setting](Attention(max(1, tokens // length), length, group * key_heads, key_heads, dim))


def milliseconds(step):
    """The time of one call: of its kernels on a GPU, and otherwise by the clock."""
    start = time.perf_counter()
    step()
    if default_device().type != "cuda":
        return (time.perf_counter() - start) * 1e3
    torch.cuda.synchronize()
    calls = max(1, min(MOST_CALLS, int(BURST / (time.perf_counter() - start))))
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(kernel.time_range.elapsed_us() for kernel in kernels) / calls / 1e3


def timed(build):
    """Milliseconds, or the error as text."""
    torch.manual_seed(0)
    try:
        with default_device():
            step = build()
        return milliseconds(step)
    except Exception as error:  # that a backend cannot run a case is a result too
        return f"{type(error).__name__}: {error}".splitlines()[0][:140]


def compare(shape, backends, fp8):
    """The default's time over the baseline's, or None if either failed; and the text of the row."""
    ours, baseline = partial(Engine("ottava").attention, shape), "bf16" if fp8 else "torch"
    default = partial(ours, fp8_dpa=fp8)
    with ottava.explain() as report, warnings.catch_warnings(action="ignore" if fp8 else None):
        times = {"default": timed(default)}
    times[baseline] = timed(ours if fp8 else partial(stock.attention, shape))
    others = {"always": timed(partial(ours, fp8_dpa="always"))} if fp8 else {}
    for backend in backends:
        with ottava.force(attention=backend, attention_grad=backend):
            others[backend] = timed(default)
    torch.cuda.empty_cache()  # the other processes need the memory
    notes = [f"{name}: {error}" for name, error in times.items() if isinstance(error, str)]
    ratio = None if notes else times["default"] / times[baseline]
    chosen = "/".join("+".join(sorted(report.backends(op))) for op in ("attention", "attention_grad"))
    chosen += ", FP8" if report.backends("attention_encode") else ""
    cells = [f"{name} {'-' if isinstance(ms, str) else f'{ms:.3f}':>8}" for name, ms in (times | others).items()]
    return ratio, "  ".join([*cells, "ratio    -" if ratio is None else f"ratio {ratio:.2f}", chosen, *notes])


@contextlib.contextmanager
def workers(count):
    """Executors of one process each, so that a case can be timed where it was warmed up. One is this process."""
    spawned = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(spawned() if count > 1 else ThreadPoolExecutor(1)) for _ in range(count)]


def parse(argv):
    def names(text):
        return text.split(",")

    def sizes(text):
        return [int(size) for size in names(text)]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dims", type=sizes, default=[64, 96, 128, 192, 256], help="head sizes")
    parser.add_argument("--lengths", type=sizes, default=[128, 256, 512, 1024, 2048, 8192, 32768])
    parser.add_argument("--settings", type=names, help=f"of {', '.join(FP8_SETTINGS)}; the last three need --fp8")
    parser.add_argument("--fp8", action="store_true", help="time fp8_dpa=True beside our BF16 and fp8_dpa='always'")
    parser.add_argument("--group", type=int, default=1, help="query heads for each key head")
    parser.add_argument("--backends", type=names, default=[], help="also time each of these, forced; - if it declines")
    parser.add_argument("--tokens", type=int, default=16384, help="in a batch, unless one sequence has more")
    parser.add_argument("--channels", type=int, default=2048, help="of all heads together")
    parser.add_argument("--jobs", type=int, default=1, help="processes that warm up together")
    arguments = parser.parse_args(argv)
    known = FP8_SETTINGS if arguments.fp8 else SETTINGS
    arguments.settings = arguments.settings or list(known)
    if unknown := set(arguments.settings) - set(known):
        parser.error(f"--settings {sorted(unknown)} are unknown; choose from {', '.join(known)}")
    return arguments


def main(argv=None):
    arguments, ratios = parse(argv), []
    with workers(arguments.jobs) as pool:
        cases = {}  # the lengths of one setting and head size share their kernels, and so their worker
        for (setting, dim), worker in zip(itertools.product(arguments.settings, arguments.dims), itertools.cycle(pool)):
            for length in arguments.lengths:
                shape = shape_of(setting, dim, length, arguments.tokens, arguments.channels, arguments.group)
                label = f"{setting:14}d={dim:<4}{length:>6}"
                cases[label] = partial(worker.submit, compare, shape, arguments.backends, arguments.fp8)
        for warming in [start() for start in cases.values()]:
            warming.result()
        for label, start in cases.items():
            ratio, row = start().result()
            ratios.append(ratio)
            print(label, row, sep="  ", flush=True)
    slower, failed = sum(ratio is not None and ratio > MARGIN for ratio in ratios), ratios.count(None)
    baseline = "BF16" if arguments.fp8 else "PyTorch"
    print(f"of {len(ratios)} cases, {slower} are over {MARGIN - 1:.0%} slower than {baseline}, and {failed} failed")
    return int(slower + failed > 0)


if __name__ == "__main__":
    sys.exit(main())
