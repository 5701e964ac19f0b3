"""What tapes save the host: each case with them and without, taking turns in one process.

taskset -c 1 python benchmarks/tape.py
"""

import json
import statistics
from functools import partial
from unittest import mock

import torch

import ottava.pytorch as te
from ottava.cli import bench
from ottava.cli.bench.shapes import leaf, training_step
from ottava.pytorch.runtime import tape

CASES = "linear/host-128/current", "linear/host-128/delayed", "layer/small/current", "layer/small/block"


def with_megatrons_flags(first):
    layer = te.LayerNormMLP(1024, 4096, params_dtype=torch.bfloat16, fuse_wgrad_accumulation=True)
    for weight in layer.fc1_weight, layer.fc2_weight:
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    x = leaf(1024, 1024)
    return training_step(lambda: layer(x, is_first_microbatch=first), [x, *layer.parameters()], te.autocast)


def compare(build):
    with torch.device("cuda"):
        step = build()
    times = {"taped": [], "untaped": []}
    for _ in range(3):
        times["taped"].append(bench.measure(step)["ms"])
        with mock.patch.object(tape.Taped, "__call__", lambda taped, *arguments: taped.function(*arguments)):
            times["untaped"].append(bench.measure(step)["ms"])
    return {kind: statistics.median(own) for kind, own in times.items()}


if __name__ == "__main__":
    builds = {name: build for name, build in bench.Engine("ottava").cases() if name in CASES}
    builds["mlp/megatron-flags/current"] = partial(with_megatrons_flags, False)
    print(json.dumps({name: compare(build) for name, build in builds.items()}))
