"""A model with attention, a dense MLP and experts, trained on batches whose sizes never repeat."""

import random

import pytest
import torch
from support.common import RECIPES, assert_identical

import ottava
import ottava.pytorch as te

WIDTH, LONGEST = 256, 1024


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = te.TransformerLayer(
            WIDTH, 512, 2, normalization="RMSNorm", activation="swiglu", bias=False, hidden_dropout=0.0,
            attention_dropout=0.0, attn_input_format="thd", self_attn_mask_type="padding_causal",
        )  # fmt: skip
        self.moe, self.angles = te.MoE(WIDTH, 128, 8, 2), te.RotaryPositionEmbedding(128)(LONGEST)

    def forward(self, x, bounds):
        x = self.layer(x, rotary_pos_emb=self.angles, cu_seqlens_q=bounds, max_seqlen_q=LONGEST)
        mixed, imbalance = self.moe(x)
        return (x + mixed).float().square().mean() + imbalance


def training(name, device, longest):
    """The loss of each step, for as long as the caller asks."""
    torch.manual_seed(0)
    model, rng = ottava.prepare(Model(), RECIPES[name]()), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    while True:
        bounds = torch.tensor([0, *(rng.randint(1, longest) for _ in range(rng.randint(1, 4)))]).cumsum(0)
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(torch.randn(bounds[-1], WIDTH, device=device), bounds.int().to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


@pytest.mark.gpu
@pytest.mark.slow
def test_5000_steps_keep_memory_flat_and_stop_compiling(device, monkeypatch):
    from ottava.kernels.runtime import triton_internals

    compiles, entry = [], triton_internals.entry_of
    monkeypatch.setattr(triton_internals, "entry_of", lambda kernel: compiles.append(kernel.name) or entry(kernel))
    steps, total, marks = training("current", device, LONGEST), torch.zeros((), device=device), []
    for _ in range(5):
        for _ in range(1000):
            total += next(steps)
        marks.append((torch.cuda.memory_allocated(), len(compiles)))
    assert total.isfinite() and len(compiles) < 150
    assert marks[-1][1] == marks[1][1] and marks[-1][0] < 1.05 * marks[0][0], marks


@pytest.mark.parametrize("name", ["delayed", "block"])
def test_deterministic_mode_repeats_a_run_bit_for_bit(name, device, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    runs = [training(name, device, LONGEST if device.type == "cuda" else 20) for _ in range(2)]
    assert_identical(*([next(run) for _ in range(4)] for run in runs))
