"""The kernel that fills the table of sequences, against its reference."""

import os
import random
import subprocess
import sys

import pytest
import torch

import ottava
from ottava.common.attention import FAR, Band
from ottava.kernels.attention.records import BAD_LENGTHS, Side
from ottava.pytorch.attention.sequences import tabulate


def random_side(rng, count, packed, device):
    lengths = torch.tensor([0, *(rng.choice([0, 1, rng.randrange(50)]) for _ in range(count))], device=device)
    slots = (lengths + rng.choice([0, 3])).cumsum(0).int() if packed else None
    return Side(lengths.cumsum(0).to(rng.choice([torch.int32, torch.int64])), slots, 50, 60 * count if packed else 50)


@pytest.mark.parametrize("seed", range(6))
def test_the_kernel_matches_the_reference(seed, kernel_device):
    rng, count = random.Random(seed), [1, 7, 300][seed % 3]
    sides = [random_side(rng, count, seed % 2, kernel_device) for _ in range(2)]
    bands = torch.randint(2, (count, 3), dtype=torch.int32, device=kernel_device) if seed > 3 else None
    tables = []
    for backend in ("triton", "reference"):
        with ottava.force(sequence_table=backend):
            tables.append(tabulate(*sides, Band(FAR if seed else 5, 0, seed > 1), bands).table)
    assert torch.equal(*tables)


@pytest.mark.gpu
def test_unsorted_lengths_trip_an_assertion():
    """A device-side assertion ends the CUDA context, so this takes a process of its own."""
    script = """
import torch, ottava.pytorch as te
x, bounds = torch.ones(12, 2, 64, device="cuda").half(), torch.tensor([0, 9, 5], device="cuda")
layer = te.DotProductAttention(2, 64, qkv_format="thd", attn_mask_type="padding")
layer(x, x, x, cu_seqlens_q=bounds, cu_seqlens_kv=bounds, max_seqlen_q=12, max_seqlen_kv=12).cpu()
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode != 0 and BAD_LENGTHS in done.stdout + done.stderr
