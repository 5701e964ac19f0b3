"""Attention cases, and the textbook formula that they are held to: one sequence at a time, with stock autograd."""

import itertools
import math
import os
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import ottava
import ottava.pytorch as te
from ottava.common.recipe import Float8CurrentScaling

BF16 = torch.bfloat16


class Case(NamedTuple):
    queries: tuple = (70, 70)  # the true length of each sequence
    keys: tuple | None = None  # None is self attention
    layout: str = "bshd"
    mask: str = "causal"
    heads: tuple = (4, 2)
    dims: tuple = (64, 64)
    dtype: torch.dtype = BF16
    window: tuple | None = None
    bottom_right: bool | None = None
    gap: int = 0  # tokens of NaN after each padded or packed sequence
    fused: bool = False  # the heads are views of one projection
    bias: str = "no_bias"
    bias_dims: str = "bhqk"  # those that are not broadcast
    softcap: float = 0.0
    softmax: str = "vanilla"
    dropout: float = 0.0
    max_logit: bool = False
    recompute: bool = False
    fp8: bool = False
    deterministic: bool = False

    def __str__(self):
        changed = [f"{k}={v}" for k, v in self._asdict().items() if v != self._field_defaults[k]]
        return ",".join(changed).replace(" ", "").replace("torch.", "")

    @property
    def lengths(self):
        return self.queries, self.keys or self.queries

    def places(self, side):
        """The shape of a side's tokens, and the index of each sequence in it."""
        lengths = self.lengths[side]
        if self.layout == "thd":
            starts = [0, *itertools.accumulate(n + self.gap for n in lengths)]
            return (starts[-1],), [(slice(start, start + n),) for start, n in zip(starts, lengths)]
        order = slice(None, None, 1 if self.layout == "bshd" else -1)
        return (len(lengths), max(lengths) + self.gap)[order], [(b, slice(n))[order] for b, n in enumerate(lengths)]


def draw(case, device):
    """Every tensor of a case. Padding holds NaN."""

    def tokens(side, features):
        shape, places = case.places(side)
        x = torch.full((*shape, features), math.nan)
        for place in places:
            x[place] = torch.randn(x[place].shape)
        return x.to(device, case.dtype)

    (h, g), (d, dv) = case.heads, case.dims
    q, k, v = tokens(0, h * d), tokens(1, g * d), tokens(1, g * dv)
    if case.fused and case.keys is None:
        q, k, v = torch.cat((q, k, v), -1).split((h * d, g * d, g * dv), -1)
    tensors = {"q": q.unflatten(-1, (h, d)), "k": k.unflatten(-1, (g, d)), "v": v.unflatten(-1, (g, dv))}
    tensors["grad"] = tokens(0, h * dv)
    extents = [max(lengths) + case.gap * (case.layout != "thd") for lengths in case.lengths]
    shape = [size if name in case.bias_dims else 1 for name, size in zip("bhqk", (len(case.queries), h, *extents))]
    if case.bias.endswith("scale_bias"):
        tensors["bias"] = torch.randn(shape).to(device, case.dtype)
    if case.mask == "arbitrary":
        tensors["hidden"] = torch.rand(shape, device=device) < 0.4
    if case.softmax == "learnable":
        tensors["sinks"] = torch.randn(h, device=device) + 1
    return tensors


def length_arguments(case, device):
    def sums(counts):
        return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)

    if "padding" not in case.mask:
        return {}
    arguments = {}
    for side, lengths in zip(("q", "kv"), case.lengths):
        shared = side == "kv" and case.keys is None
        arguments[f"cu_seqlens_{side}"] = arguments["cu_seqlens_q"] if shared else sums(lengths)
        if case.layout == "thd":
            arguments[f"cu_seqlens_{side}_padded"] = sums(n + case.gap for n in lengths) if case.gap else None
            arguments[f"max_seqlen_{side}"] = max(lengths)
    return arguments


def _leaves(tensors, dtype=None):
    names = [name for name in ("q", "k", "v", "bias", "sinks") if name in tensors]
    return {name: tensors[name].detach().to(dtype or tensors[name].dtype).requires_grad_() for name in names}


def switches(case):
    """The environment of a case's forward pass."""
    return mock.patch.dict(os.environ, {"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0"} if case.deterministic else {})


def ours(case, tensors, wrap=lambda module: module):
    leaves, device = _leaves(tensors), tensors["q"].device
    module = te.DotProductAttention(
        case.heads[0], case.dims, case.heads[1], case.dropout, case.layout, case.mask, case.window, case.bottom_right,
        case.softcap, softmax_type=case.softmax, return_max_logit=case.max_logit,
    )  # fmt: skip
    if "sinks" in leaves:
        module.softmax_offset = leaves["sinks"] = torch.nn.Parameter(leaves["sinks"].detach())
    torch.manual_seed(1)
    with switches(case), te.autocast(case.fp8, recipe=Float8CurrentScaling(fp8_dpa="always")):
        out = wrap(module)(
            leaves["q"], leaves["k"], leaves["v"], tensors.get("hidden"), **length_arguments(case, device),
            core_attention_bias_type=case.bias, core_attention_bias=leaves.get("bias"),
            checkpoint_core_attention=case.recompute,
        )  # fmt: skip
    out, *largest = out if case.max_logit else (out,)
    out.backward(tensors["grad"])
    return {"out": out.detach(), **{name: x.grad for name, x in leaves.items()}, **dict(zip(["largest"], largest))}


def _in_fp8(x, dtype=torch.float8_e4m3fn):
    scale = x.detach().abs().max().float().clamp_min(1e-9) / torch.finfo(dtype).max if x.numel() else 1.0
    return x + (((x / scale).to(dtype).float() * scale).to(x.dtype) - x).detach()


def _kept(case, n, i, j):
    """Dropout's draw is arbitrary, so this repeats the library's hash."""

    def hashed(seed, *indices):
        for index in indices:
            high, low = divmod(((seed + index * 0x9E3779B9) % 2**32) ** 2, 2**32)
            seed = high ^ low | 1
        return seed

    torch.manual_seed(1)
    first, second = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=i.device).tolist()
    rows = [[hashed(first, n, head, query) for query in range(len(i))] for head in range(case.heads[0])]
    columns = [hashed(second, n, key) for key in range(len(j))]
    draws = np.array(rows, np.uint32)[..., None] * np.array(columns, np.uint32)
    return torch.from_numpy(draws >= int(case.dropout * 2**32)).to(i.device)


def _slopes(heads):
    whole = max(n for n in (1, 2, 4, 8, 16, 32, 64) if n <= heads)
    return [2 ** (-8 * (k + 1) / whole) for k in range(whole)] + [
        2 ** (-4 * k / whole) for k in range(1, 2 * (heads - whole), 2)
    ]


def _scores(case, n, q, k, bias, hidden):
    i, j = torch.arange(q.shape[1], device=q.device)[:, None], torch.arange(k.shape[1], device=q.device)
    causal = "causal" in case.mask
    bottom_right = "bottom_right" in case.mask if causal else case.bottom_right is not False
    apart = j - i - (len(j) - len(i)) * bottom_right
    share = lambda x: x[n % len(x), :, : len(i), : len(j)]
    z = q @ k.mT
    z = (z + share(bias) if case.bias == "pre_scale_bias" else z) * case.dims[0] ** -0.5
    z = case.softcap * torch.tanh(z / case.softcap) if case.softcap else z
    z = z + share(bias) if case.bias == "post_scale_bias" else z
    if case.bias == "alibi":
        z = z - z.new_tensor(_slopes(case.heads[0]))[:, None, None] * apart.abs()
    left, right = case.window or (-1, -1)
    right = 0 if causal else right
    unseen = ((apart < -left) & (left >= 0)) | ((apart > right) & (right >= 0))
    return z.masked_fill(unseen if hidden is None else unseen | share(hidden), -math.inf), i, j


def textbook(case, tensors, dtype):
    """Every step is rounded to `dtype`. Below float64, an FP8 case also casts each operand with one scale."""
    leaves, narrow = _leaves(tensors, dtype), _in_fp8 if case.fp8 and dtype != torch.float64 else lambda x, *_: x
    (heads, groups), grad = case.heads, tensors["grad"].nan_to_num(0.0).to(dtype)
    out, largest = torch.zeros_like(grad), grad.new_full((heads,), -math.inf)
    sinks = leaves.get("sinks", grad.new_full((heads,), 0.0 if case.softmax == "off-by-one" else -1e4))
    for n, (here, there) in enumerate(zip(case.places(0)[1], case.places(1)[1])):
        q = narrow(leaves["q"][here]).transpose(0, 1)
        k, v = (narrow(leaves[name][there]).transpose(0, 1).repeat_interleave(heads // groups, 0) for name in "kv")
        z, i, j = _scores(case, n, q, k, leaves.get("bias"), tensors.get("hidden"))
        largest = torch.cat((largest[:, None], z.detach().flatten(1)), 1).amax(1)
        p = narrow(torch.cat((z, sinks[:, None, None].expand(-1, len(i), 1)), 2).softmax(2)[..., :-1])
        p = p * _kept(case, n, i, j) / (1 - case.dropout) if case.dropout else p
        out[here] = (p @ v).transpose(0, 1).flatten(1)
    out.backward(narrow(grad, torch.float8_e5m2))
    grads = {name: x.grad for name, x in leaves.items()}
    return {"out": out.detach(), **grads, **({"largest": largest} if case.max_logit else {})}


def check(case, tensors, got):
    """The error against float64 is at most twice that of plain PyTorch in the same precision.

    A few wrong rows vanish in a norm, so the worst row is bounded too, by four times PyTorch's worst.
    A result with one number a head is too short for such a ratio to be steady, so it may also be off by 8 roundings.
    Where PyTorch is all but exact, in FP32 or at a gradient of 0, the floor is 4e-6 of the result or of unit noise.
    """
    exact, plain = textbook(case, tensors, torch.float64), textbook(case, tensors, case.dtype)
    assert got.keys() == exact.keys()
    for name, want in exact.items():
        assert got[name].shape == want.shape, name
        off, allowed = ((x[name].double() - want).where(x[name] != want, 0).norm().item() for x in (got, plain))
        size = max(want.nan_to_num(0, 0, 0).norm().item(), want.numel() ** 0.5)
        rounding = 2**-4 if case.fp8 else torch.finfo(case.dtype).eps / 2
        limit = max(2 * allowed, 4e-6 * size, 8 * rounding * size * (want.ndim == 1))
        assert off <= limit, f"{name} is off by {off:.2e}, and plain PyTorch by {allowed:.2e}"
        if want.ndim > 1 and want.numel():
            off, allowed = ((x[name].double() - want).norm(dim=-1).max().item() for x in (got, plain))
            limit = max(4 * allowed, 4e-6 * size)
            assert off <= limit, f"a row of {name} is off by {off:.2e}, and plain PyTorch's worst by {allowed:.2e}"


def conforms(case, device, backend):
    """Force `backend` both ways, and check the case."""
    tensors = draw(case, device)
    with ottava.force(attention=backend, attention_grad=backend), ottava.explain() as report:
        got = ours(case, tensors)
    assert report.backends("attention") == report.backends("attention_grad") == {backend}
    check(case, tensors, got)
