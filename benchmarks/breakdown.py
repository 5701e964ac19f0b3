"""Where the time of each benchmark case goes: GEMMs, attention, memory-bound kernels, and gaps between kernels.

    taskset -c 1 python benchmarks/breakdown.py [part of a case's name ...]

The profiler slows the host, so it widens the gaps of a case that waits for the host.
"""

import re
import sys
from collections import Counter

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from ottava.cli.bench import WARM_UP, Engine

FAMILIES = {
    "GEMMs": "gemm|nvjet|cutlass",
    "attention": "^(forward|(narrow|wide)_backward|query|key|product)_kernel",
    "memory-bound": "",  # all others
}
STEPS = 20


def launches(step):
    """The name of each kernel in `STEPS` steps, and when it ran, in microseconds."""
    for _ in range(WARM_UP):
        step()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    return [(event.name, event.time_range) for event in trace.events() if event.device_type == DeviceType.CUDA]


def report(case, step):
    ran, kernels, families = launches(step), Counter(), Counter()
    total = (max(span.end for _, span in ran) - min(span.start for _, span in ran)) / STEPS / 1e3
    for kernel, span in ran:
        family = next(family for family, pattern in FAMILIES.items() if re.search(pattern, kernel))
        ms = span.elapsed_us() / STEPS / 1e3
        kernels[kernel] += ms
        families[family] += ms
    families["idle"] = total - families.total()
    print(f"{case}: {total:.3f} ms;", ", ".join(f"{family} {ms:.3f}" for family, ms in families.most_common()))
    counts = Counter(kernel for kernel, _ in ran)
    for kernel, ms in kernels.most_common():
        print(f"  {ms:7.3f} {counts[kernel] / STEPS:3.0f}x {kernel[:90]}")


if __name__ == "__main__":
    for case, build in Engine("ottava").cases():
        if any(part in case for part in sys.argv[1:] or [""]):
            with torch.device("cuda"):
                step = build()
            report(case, step)
            del step  # before the next case takes its memory
