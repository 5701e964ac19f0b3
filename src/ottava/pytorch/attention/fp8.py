"""FP8 attention's casts, as ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.attention import KEYS, QUERIES
from ottava.common.dispatch import Backend
from ottava.common.formats import E4M3, Element
from ottava.common.hardware import Hardware
from ottava.kernels.attention.records import Call, Scales
from ottava.pytorch.attention import reference
from ottava.pytorch.runtime.op import Op, short

Cast = Callable[[Call, int, Element, Tensor, Tensor, Tensor | None], None]  # see `reference.cast`
_SIDES = (QUERIES, KEYS, KEYS)  # of q, k and v


def _encode(cast: Cast, call: Call) -> tuple[tuple[Tensor, ...], Scales]:
    heads = call.q, call.k, call.v
    codes = tuple([x.new_empty(x.shape, dtype=torch.float8_e4m3fn) for x in heads])
    q, k, v = scales = [x.new_empty(x.shape[:-1], dtype=torch.float32) for x in heads]
    for side, source, target, scale in zip(_SIDES, heads, codes, scales):
        cast(call, side, E4M3, source, target, scale)
    return codes, Scales(q, k, v, call.q.dtype)


def _decode(cast: Cast, call: Call) -> tuple[Tensor, ...]:
    assert call.scales is not None
    codes, scales = (call.q, call.k, call.v), (call.scales.q, call.scales.k, call.scales.v)
    heads = tuple([x.new_empty(x.shape, dtype=call.scales.dtype) for x in codes])
    for side, source, target, scale in zip(_SIDES, codes, heads, scales):
        cast(call, side, E4M3, source, target, scale)
    return heads


def _round(cast: Cast, call: Call, grad: Tensor, element: Element) -> Tensor:
    result = grad.new_empty(grad.shape)
    cast(call, QUERIES, element, grad, result, None)
    return result


def _declines(problem: object, hardware: Hardware) -> str | None:
    return hardware.without_triton() or ("needs SM90 to convert FP8" if hardware.capability < 90 else None)


def _op(name: str, run: Callable[..., Any]) -> Op:
    backends = [
        Backend("triton", partial(run, lambda *args: kernels.attention.fp8.cast(*args)), _declines),
        Backend("reference", partial(run, reference.cast)),
    ]
    return Op(name, lambda call, *_: (short(call.q.dtype), call.q.device), partial(run, lambda *_: None), backends)


_encoded, _decoded = _op("attention_encode", _encode), _op("attention_decode", _decode)
# rounded(call, grad, element): the gradient at the values that FP8 can hold, in its own dtype
rounded = _op("attention_round", _round)


def encoded(call: Call) -> Call:
    """The call with its heads as E4M3 codes, and their scales."""
    (q, k, v), scales = _encoded(call)
    return Call(q, k, v, call.plan, call.sequences, call.terms, scales)


def decoded(call: Call) -> Call:
    """An `encoded` call with its heads back in their own dtype."""
    q, k, v = _decoded(call)
    return Call(q, k, v, call.plan, call.sequences, call.terms)
