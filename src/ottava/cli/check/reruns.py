"""Races show as results that change from run to run, so each family of kernels is rerun on one input.

Small or aligned shapes hide races. These have several tiles for each multiprocessor, lengths that end inside a tile,
and tiles that lie wholly past the end of a sequence or a group.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ottava
import ottava.pytorch as te
from ottava.cli.check.cases import Workload, noise, normed_heads, recipe_named
from ottava.common.functions import Norm
from ottava.common.recipe import Float8CurrentScaling, Recipe
from ottava.kernels.runtime.device import default_device
from ottava.pytorch.attention.heads import latent_heads
from ottava.pytorch.attention.rope import apply_rotary_pos_emb
from ottava.pytorch.functional.merge import merge
from ottava.pytorch.linear.residuals import Residual
from ottava.pytorch.module import branch
from ottava.pytorch.module.norm import apply_norm
from ottava.pytorch.optimizers import FusedAdam

Results = dict[str, Tensor]
Step = Callable[[], Results]  # gives the same results on every call
QUERY_GRADIENT = "the gradient of input 0"
SETTLING = 6  # steps until delayed scales stand still: each cast's amax depends on the scales before it


class Rerun(NamedTuple):
    name: str
    build: Callable[[], Step]  # makes the inputs, on the default device
    backends: Mapping[str, str]  # by op; they are forced
    unordered: tuple[str, ...] = ()  # the results whose FP32 terms are added in no fixed order, by design


def changes(rerun: Rerun, runs: int) -> dict[str, int]:
    """For each result that changed: in how many of `runs` runs it differed from the first."""
    torch.manual_seed(0)
    with default_device():
        step = rerun.build()
    with ottava.force(**rerun.backends):
        for _ in range(SETTLING):
            first = step()
        counts = {name: tensor.new_zeros((), dtype=torch.int64) for name, tensor in first.items()}
        for _ in range(runs):
            for name, tensor in step().items():
                differs = _strays if name in rerun.unordered else torch.ne
                counts[name] += differs(tensor, first[name]).any()
    return {name: int(count) for name, count in counts.items() if count}


def _strays(got: Tensor, first: Tensor) -> Tensor:
    """The elements that are further apart than another order of FP32 additions, and one rounding, can make them."""
    size = first.float().abs()
    allowed = torch.finfo(first.dtype).eps * size + 2.0**-18 * size.max()
    return ~((got.float() - first.float()).abs() <= allowed)


def _passes(build: Callable[[], Workload], recipe: Recipe | None = None) -> Step:
    """A forward and a backward pass."""
    module, inputs, keywords = build()
    leaves = {f"input {index}": x.requires_grad_() for index, x in enumerate(inputs) if x.is_floating_point()}
    leaves |= dict(module.named_parameters()) if isinstance(module, nn.Module) else {}

    def step() -> Results:
        torch.manual_seed(1)
        with te.autocast(recipe is not None, recipe=recipe):
            out = module(*inputs, **keywords)
        out = out[0] if isinstance(out, tuple) else out
        grads = torch.autograd.grad(out, list(leaves.values()), torch.randn_like(out))
        return {"the output": out.detach(), **{f"the gradient of {name}": g for name, g in zip(leaves, grads)}}

    return step


def _lengths(count: int, shortest: int, longest: int) -> list[int]:
    draw = random.Random(0)
    return [draw.randint(shortest, longest) for _ in range(count)]


def _dense_attention(dim: int, length: int = 700, **options: Any) -> Workload:
    """The second half of each sequence's last tile of 128 queries lies past its end."""
    heads = tuple(noise(32, length, 2, dim) for _ in range(3))
    return Workload(te.DotProductAttention(2, dim, qkv_format="bshd", **options), heads, {})


def _packed_attention(dim: int, value_dim: int | None = None, longest: int = 900, **options: Any) -> Workload:
    count = 36 * 900 // longest  # shorter sequences come in greater number, and so still fill the card
    ends = list(itertools.accumulate(_lengths(count, 20, longest)))
    bounds = torch.tensor([0, *ends], dtype=torch.int32)
    dims = dim, value_dim or dim
    heads = tuple(noise(ends[-1], *head) for head in ((16, dim), (4, dim), (4, dims[1])))
    layer = te.DotProductAttention(16, dims, 4, qkv_format="thd", attn_mask_type="padding_causal", **options)
    lengths = {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds, "max_seqlen_q": longest, "max_seqlen_kv": longest}
    return Workload(layer, heads, lengths)


def _scored_attention(dim: int, longest: int = 900, window: int = 200) -> Workload:
    """Packed, in a window, with softcap, ALiBi and dropout."""
    options = {"window_size": (window, 0), "softcap": 3.0, "attention_dropout": 0.1}
    layer, heads, lengths = _packed_attention(dim, dim, longest, **options)
    return Workload(layer, heads, {**lengths, "core_attention_bias_type": "alibi"})


def _deterministic(build: Callable[..., Workload], dim: int, **options: Any) -> Workload:
    """The workload in torch's deterministic mode. Attention's backward pass keeps the mode of its forward pass."""
    layer, heads, lengths = build(dim, **options)

    def attend(*args: Tensor, **keywords: Any) -> Tensor:
        mode = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode("error")
        try:
            return layer(*args, **keywords)
        finally:
            torch.set_deterministic_debug_mode(mode)

    return Workload(attend, heads, lengths)


def _mlp(tokens: int = 9001) -> Workload:
    layer = te.LayerNormMLP(1024, 2048, normalization="RMSNorm", activation="swiglu", params_dtype=torch.bfloat16)
    return Workload(layer, (noise(tokens, 1024),), {})


def _residual_mlp() -> Workload:
    layer, inputs, _ = _mlp()
    return Workload(lambda x: branch.call(layer, x, None, Residual(x, direct=True), last=True), inputs, {})


def _experts() -> Workload:
    """Every fifth expert has no rows, and the last 200 rows belong to none."""
    sizes = [size * (index % 5 != 0) for index, size in enumerate(_lengths(64, 1, 700))]
    up, down = (te.ops.GroupedLinear(64, 640, width, bias=False, dtype=torch.bfloat16) for width in (1280, 640))
    rows, on_device = sum(sizes) + 200, torch.tensor(sizes)
    experts = te.ops.Sequential(up, te.ops.ScaledSwiGLU(), down)
    return Workload(experts, (noise(rows, 640), on_device, noise(rows), on_device), {})


def _alternating_experts() -> Workload:
    """Gates and values alternate, at a width that no epilogue takes."""
    up, down = (te.ops.GroupedLinear(8, 320, width, bias=False, dtype=torch.bfloat16) for width in (640, 320))
    sizes = _lengths(8, 1, 9000)
    experts, on_device = te.ops.Sequential(up, te.ops.ScaledSwiGLU(1), down), torch.tensor(sizes)
    return Workload(experts, (noise(sum(sizes), 320), on_device, noise(sum(sizes)), on_device), {})


def _routing() -> Workload:
    return Workload(te.MoE(256, 128, 32, 4, params_dtype=torch.bfloat16), (noise(20001, 256),), {})


def _gathering() -> Workload:
    """The width ends inside a step of the contraction, and inside a tile."""
    return Workload(te.MoE(528, 384, 24, 4, params_dtype=torch.bfloat16), (noise(9001, 528),), {})


def _rotation() -> Workload:
    angles = te.RotaryPositionEmbedding(128)(1001)
    return Workload(apply_rotary_pos_emb, (noise(1001, 7, 12, 128),), {"freqs": angles})


def _latent_heads() -> Workload:
    return Workload(latent_heads, (noise(7, 1001, 5, 200), noise(7, 1001, 1, 40)), {"own_dim": 104})


def _residual_norm() -> Workload:
    def add(x: Tensor, gamma: Tensor, residual: Tensor) -> Tensor:
        return apply_norm(x, gamma, None, Norm(False, 1e-6, True), residual)

    return Workload(add, (noise(9001, 1160), noise(1160), noise(9001, 1160)), {})


def _loss() -> Workload:
    logits, target = 4 * noise(1001, 10007), torch.randint(10007, (1001,))
    return Workload(lambda logits, target: te.parallel_cross_entropy(logits.clone(), target), (logits, target), {})


def _head() -> Workload:
    inputs = noise(5001, 256), noise(10007, 256) / 8, torch.randint(10007, (5001,))
    return Workload(te.linear_cross_entropy, inputs, {"softcap": 30.0})


def _merging() -> Step:
    total, *parts = ((noise(3001, 2, 12, 96), torch.randn(3001, 2, 12)) for _ in range(3))

    def step() -> Results:
        out, lse = (tensor.clone() for tensor in total)
        merge((out, lse), tuple(parts))
        return {"the output": out, "the log-sum-exp": lse}

    return step


def _adam() -> Step:
    values, grads = ([noise(size) for size in _lengths(20, 1, 2**19)] for _ in range(2))

    def step() -> Results:
        params = [nn.Parameter(value.clone()) for value in values]
        for param, grad in zip(params, grads):
            param.grad = grad
        FusedAdam(params, lr=0.5, master_weights=True).step()
        return {"the parameters": torch.cat([param.detach() for param in params])}

    return step


def _attention_reruns() -> Iterator[Rerun]:
    hopper, portable = ({"attention": name, "attention_grad": name} for name in ("hopper", "triton"))
    for dim in (64, 128, 256):
        unordered = (QUERY_GRADIENT,) if dim <= 128 else ()
        packed, fp8 = partial(_packed_attention, dim), Float8CurrentScaling(fp8_dpa="always")
        yield Rerun(f"attention, {dim} wide", partial(_passes, partial(_dense_attention, dim)), hopper, unordered)
        yield Rerun(f"attention, {dim} wide, packed", partial(_passes, packed), hopper, unordered)
        yield Rerun(f"attention, {dim} wide, packed, FP8", partial(_passes, packed, fp8), hopper, unordered)
        for label, build, recipe in (
            ("dropout", partial(_dense_attention, dim, attention_dropout=0.1), None),
            ("softcap", partial(_dense_attention, dim, softcap=3.0), None),
            ("softcap, ALiBi and dropout", partial(_scored_attention, dim), None),
            ("softcap, ALiBi and dropout, FP8", partial(_scored_attention, dim), fp8),
        ):
            yield Rerun(f"attention, {dim} wide, {label}", partial(_passes, build, recipe), hopper, unordered)
    for label, build, recipe in (
        ("64 wide, deterministic", partial(_deterministic, _dense_attention, 64, attn_mask_type="no_mask"), None),
        (
            "64 wide, in a window, deterministic",
            partial(_deterministic, _packed_attention, 64, window_size=(200, 0)),
            None,
        ),
        ("128 wide, packed, deterministic", partial(_deterministic, _packed_attention, 128), None),
        ("128 wide, in a window, deterministic, FP8", partial(_deterministic, _scored_attention, 128), fp8),
        ("64 wide, two tiles of keys", partial(_packed_attention, 64, longest=256), None),
        ("96 wide, two tiles of keys", partial(_packed_attention, 96, longest=256), None),
        ("192 and 128 wide, packed", partial(_packed_attention, 192, 128), None),
        ("192 and 128 wide, packed, FP8", partial(_packed_attention, 192, 128), fp8),
    ):
        yield Rerun(f"attention, {label}", partial(_passes, build, recipe), hopper)
    for label, build, recipe in (
        ("64 wide, many keys", partial(_packed_attention, 64, longest=1500), None),
        ("128 wide, many keys", partial(_dense_attention, 128, 1340), None),
        ("128 wide, many keys, FP8", partial(_packed_attention, 128, longest=1500), fp8),
        ("64 wide, many keys, softcap, ALiBi and dropout", partial(_scored_attention, 64, 1500, 1100), None),
        ("128 wide, unmasked", partial(_dense_attention, 128, attn_mask_type="no_mask"), None),
    ):
        yield Rerun(f"attention, {label}", partial(_passes, build, recipe), hopper, (QUERY_GRADIENT,))
    windowed = partial(_passes, partial(_packed_attention, 128, window_size=(200, 0)))
    yield Rerun("attention, in a window", windowed, hopper, (QUERY_GRADIENT,))
    yield Rerun("attention, in a window, portable", windowed, portable)


def all_reruns() -> Iterator[Rerun]:
    yield from _attention_reruns()
    for name, backend in ("bf16", "gluon"), ("current", "gluon"), ("block", "gluon"), ("mxfp8", "gluon-decoded"):
        yield Rerun(f"experts, {name}", partial(_passes, _experts, recipe_named(name)), {"grouped_epilogue": backend})
    yield Rerun("experts, portable", partial(_passes, _experts, recipe_named("block")), {"grouped_gemm": "triton"})
    alternating = partial(_passes, _alternating_experts, recipe_named("block"))
    yield Rerun("experts, alternating gates", alternating, {"grouped_cast": "triton"})
    yield Rerun("MLP, block", partial(_passes, _mlp, recipe_named("block")), {"cast": "gluon"})
    in_fours = partial(_passes, partial(_mlp, 9004), recipe_named("block"))  # rows, as that kernel's scales must be
    yield Rerun("MLP, block, Hopper's GEMM", in_fours, {"gemm": "gluon"})
    yield Rerun("MLP, delayed", partial(_passes, _mlp, recipe_named("delayed")), {"cast": "triton"})
    current = recipe_named("current")
    yield Rerun("MLP, current", partial(_passes, _mlp, current), {"activation_grad_amax": "triton"})
    yield Rerun("MLP with a residual", partial(_passes, _residual_mlp, current), {"norm_grad": "triton"})
    yield Rerun("MLP, rowwise", partial(_passes, _mlp, recipe_named("rowwise")), {"gemm": "triton"})
    yield Rerun("MLP, nvfp4", partial(_passes, _mlp, recipe_named("nvfp4")), {"gemm": "decoded"})
    for name in ("mxfp8", "nvfp4"):
        yield Rerun(f"MLP, {name}, scaled", partial(_passes, _mlp, recipe_named(name)), {"gemm": "scaled"})
        yield Rerun(
            f"experts, {name}, scaled", partial(_passes, _experts, recipe_named(name)), {"grouped_gemm": "scaled"}
        )
    yield Rerun("routing", partial(_passes, _routing), {"router": "triton"})
    yield Rerun("routing, gathered by the GEMMs", partial(_passes, _gathering), {"grouped_epilogue": "gluon"})
    gathering = partial(_passes, _gathering, recipe_named("block"))
    yield Rerun("routing, gathered by the casts", gathering, {"grouped_epilogue": "gluon"})
    yield Rerun("routing, block", partial(_passes, _routing, recipe_named("block")), {"route_sort": "triton"})
    yield Rerun("rotary embedding", partial(_passes, _rotation), {"rope": "triton"})
    yield Rerun("heads", partial(_passes, partial(normed_heads, 7, 1001)), {"heads": "triton"})
    yield Rerun("latent heads", partial(_passes, _latent_heads), {"join_heads": "triton"})
    yield Rerun("norm with a residual", partial(_passes, _residual_norm), {"norm": "triton"})
    yield Rerun("cross entropy", partial(_passes, _loss), {"cross_entropy": "triton"})
    for name, backend in ("bf16", "triton"), ("current", "triton"), ("block", "gluon"):
        yield Rerun(f"head with its loss, {name}", partial(_passes, _head, recipe_named(name)), {"cast": backend})
    yield Rerun("merging attention", _merging, {"attention_merge": "triton"})
    yield Rerun("Adam", _adam, {"adam": "triton"})
