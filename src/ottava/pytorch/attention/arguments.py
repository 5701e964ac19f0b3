"""From `DotProductAttention`'s arguments to the parts of a `Call`, with every check that the host can make."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.attention import alibi_slopes
from ottava.pytorch.parallel.collectives import Ranks
from ottava.pytorch.parallel.tensor import check_grouped
from ottava.pytorch.runtime.checks import autocast_dtype, check_choice, check_float
from ottava.pytorch.tensor.quantized import dequantized

BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")
Heads = tuple[Tensor, Tensor, Tensor]  # queries, keys and values, each `[..., heads, dim]`


class HeadCounts(NamedTuple):
    """The heads of one tensor-parallel rank."""

    queries: int
    keys: int


def unpacked(q: Any, k: Any, v: Any, qkv: Tensor | None, kv: Tensor | None, axis: int) -> Heads:
    """The queries, keys and values, as views of `qkv` or `kv` if one is given. `checked_heads` checks the rest."""
    name, packed, count = ("qkv_layer", qkv, 3) if qkv is not None else ("kv_layer", kv, 2)
    if packed is None:
        return q, k, v
    if k is not None or v is not None or (qkv is not None and (q is not None or kv is not None)):
        raise ValueError(f"{name} is given beside a tensor that it already holds; pass each once")
    check_choice("qkv_interleave_dim", axis, (-3, -2))
    if packed.ndim < 4 or packed.shape[axis] != count:
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; it needs {count} at qkv_interleave_dim={axis}")
    q, k, v = (q, *dequantized(packed).unbind(axis))[-3:]
    return q, k, v


def checked_heads(heads: Heads, layout: str, counts: HeadCounts, dims: tuple[int, int]) -> Heads:
    """The heads in one dtype, which under `torch.autocast` is autocast's. `dims` are a key's and a value's."""
    dim, value_dim = dims
    wanted = (counts.queries, dim), (counts.keys, dim), (counts.keys, value_dim)
    for name, x, tail in zip(("query_layer", "key_layer", "value_layer"), heads, wanted):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; pass a tensor")
        if x.ndim != len(layout) or x.shape[-2:] != tail:
            shape = ", ".join(map(str, (*layout[:-2], *tail)))
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but this layer needs ({shape})")
    q, k, v = map(dequantized, heads)
    if k.shape[:-2] != v.shape[:-2] or (layout != "thd" and q.shape[layout.index("b")] != k.shape[layout.index("b")]):
        shapes = [tuple(x.shape) for x in heads]
        raise ValueError(f"the {layout} shapes {shapes} must share a batch size, and the last two a length")
    device = q.device
    if not device == k.device == v.device:
        raise ValueError(f"the queries, keys and values are on {device}, {k.device} and {v.device}; move them to one")
    check_float("query_layer", q.dtype)
    if dtype := autocast_dtype(q):
        return q.to(dtype), k.to(dtype), v.to(dtype)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"the queries, keys and values are {q.dtype}, {k.dtype} and {v.dtype}; cast them to one dtype")
    return q, k, v


def checked_softcap(softcap: float) -> float:
    if not 0 <= softcap < math.inf:
        raise ValueError(f"softcap={softcap} must be finite and at least 0, which turns it off")
    return float(softcap)


def broadcastable(name: str, x: object, shape: tuple[int, ...], q: Tensor, boolean: bool = False) -> Tensor:
    """`x`, checked to broadcast to `shape` on the device of `q`, with as many dimensions as `shape`."""
    if not isinstance(x, Tensor) or not (x.dtype == torch.bool if boolean else x.is_floating_point()):
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} is {found}; pass a {'bool' if boolean else 'floating-point'} tensor")
    if x.ndim > len(shape) or any(size != 1 and size != full for size, full in zip(x.shape[::-1], shape[::-1])):
        raise ValueError(f"{name} has shape {tuple(x.shape)}; pass one that broadcasts to {shape}")
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device} but the queries are on {q.device}; move it with .to()")
    return x[(None,) * (len(shape) - x.ndim)]


def bias_and_slopes(
    kind: str, bias: Tensor | None, slopes: Tensor | None, shape: tuple[int, ...], q: Tensor, ranks: Ranks
) -> tuple[Tensor | None, Tensor | None]:
    """The `bias` and `slopes` of `Terms`, for scores of `shape`: `[sequences, this rank's heads, queries, keys]`."""
    check_choice("core_attention_bias_type", kind, BIAS_TYPES)
    if bias is not None and kind in ("no_bias", "alibi"):
        raise ValueError(f"core_attention_bias is given, but its type is {kind!r}; use 'post_scale_bias'")
    if slopes is not None and kind != "alibi":
        raise ValueError(f"alibi_slopes is given, but core_attention_bias_type is {kind!r}; use 'alibi'")
    if kind != "alibi":
        return None if kind == "no_bias" else broadcastable("core_attention_bias", bias, shape, q), None
    if slopes is None:
        check_grouped(ranks)
        return None, ranks.share(_default_slopes(shape[1] * ranks.size, q.device), 1)
    if slopes.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("alibi_slopes requires a gradient, which is not implemented; detach it")
    return None, broadcastable("alibi_slopes", slopes, shape[:2], q).float()


_slopes: dict[tuple[int, torch.device], Tensor] = {}


def _default_slopes(heads: int, device: torch.device) -> Tensor:
    """ALiBi's standard slopes, `[1, heads]`. They are cached, since a copy to the device would stall the host."""
    if torch.compiler.is_compiling():
        return torch.tensor([alibi_slopes(heads)], dtype=torch.float32, device=device)
    if (heads, device) not in _slopes:
        with torch.inference_mode(False):
            _slopes[heads, device] = torch.tensor([alibi_slopes(heads)], dtype=torch.float32, device=device)
    return _slopes[heads, device]
