"""ONNX export. The layers run as always, but each op is traced as a stand-in made of standard ONNX operators.

A quantized copy stands in as its own decoded values, with `QuantizeLinear` and `DequantizeLinear` to do the rounding.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava.common.formats import Element, Scheme
from ottava.common.functions import Norm
from ottava.kernels.attention.records import Call, Result
from ottava.kernels.operands import CODE_DTYPES, CastResult, Grouped, Product, Quantized, Request, ScaleInputs, describe
from ottava.pytorch.functional import sources
from ottava.pytorch.functional.cast import Cast
from ottava.pytorch.functional.delayed import Scales
from ottava.pytorch.functional.merge import add_sinks_reference
from ottava.pytorch.functional.norm import NormRequest, NormResult
from ottava.pytorch.functional.rope import Part, Rotation
from ottava.pytorch.runtime import op

__all__ = ["is_in_onnx_export_mode", "onnx_export", "te_translation_table"]

te_translation_table: dict[Any, Any] = {}  # no operator of Ottava's own reaches the exporter


@contextlib.contextmanager
def onnx_export(enabled: bool = False) -> Iterator[None]:
    """Put `torch.onnx.export(..., dynamo=True)` inside, with any `autocast`. Delayed scales become constants."""
    before = op.stand_ins[:]
    op.stand_ins[:] = [_stand_in] if enabled else []
    try:
        yield
    finally:
        op.stand_ins[:] = before


def is_in_onnx_export_mode() -> bool:
    return bool(op.stand_ins)


def _stand_in(name: str, *args: Any) -> Any:
    _require(name in _STAND_INS, f"the op {name!r}")
    return _STAND_INS[name](*args)


def _require(condition: object, feature: str) -> None:
    if not condition:
        raise NotImplementedError(f"{feature} cannot be exported to ONNX; see docs/checkpoints.md for what can")


def _through_fp8(x: Tensor, scale: Tensor, element: Element) -> Tensor:
    """`x` rounded to the values that `code * scale` can take."""
    if not torch.compiler.is_exporting():  # the symbolic operators compute nothing: they would give zeros
        return (x / scale).clamp(-element.max, element.max).to(CODE_DTYPES[element]).to(x.dtype) * scale
    zero = torch.tensor(0.0, dtype=CODE_DTYPES[element], device=x.device)
    codes = torch.onnx.ops.symbolic("QuantizeLinear", (x, scale, zero), dtype=zero.dtype, shape=x.shape)
    decoded = torch.onnx.ops.symbolic("DequantizeLinear", (codes, scale), dtype=x.dtype, shape=x.shape)
    return decoded.to(x.device)  # torch puts a symbolic result on the CPU


def _scale(amax: Tensor, scheme: Scheme) -> Tensor:
    """The scale, in `code * scale`, that `scheme` gives a block of this amax."""
    scale = torch.where(amax > 0, amax.clamp_min(scheme.epsilon) / scheme.element.max, 1.0)
    if scheme.rule in ("fp32", "delayed"):
        return scale
    nearest = 2 ** scale.log2().round()  # a logarithm is too rough to round up by itself
    return torch.where(nearest < scale, 2 * nearest, nearest)


def _rounded(x: Tensor, scheme: Scheme, given: ScaleInputs) -> Tensor:
    """The matrix `x`, quantized by `scheme` and decoded again."""
    _require(scheme.element.bits == 8 and scheme.hadamard is None and not scheme.stochastic, f"the format {scheme}")
    height, width = scheme.block
    if given.rowwise is not None:
        # A delayed scale is 1 until it has seen data. The graph could never correct it, so it takes the input's own.
        delayed, own = given.rowwise[given.slot], _scale(x.abs().max(), scheme)
        return _through_fp8(x, torch.where(delayed == 1, own, 1 / delayed), scheme.element)
    if not height:
        return _through_fp8(x, _scale(x.abs().max(), scheme), scheme.element)
    (rows, columns), width = x.shape, width or x.shape[1]
    padded = F.pad(x, (0, -columns % width, 0, -rows % height if height > 1 else 0))
    blocks = padded.reshape(-1, height, padded.shape[1] // width, width)
    scale = _scale(blocks.abs().amax((1, 3), keepdim=True), scheme)
    rounded = _through_fp8(blocks / scale, x.new_ones(()), scheme.element) * scale
    return rounded.reshape(padded.shape)[:rows, :columns]


def _cast(job: Cast, *recording: Any) -> CastResult:
    """Stands in for a cast. Only backward would read the columnwise copy, so that repeats the rowwise values."""
    source, request, given, scheme = job.source, job.request, job.scale_inputs, job.request.rowwise
    exact = sources.compute(source)
    stored = exact.to(describe(source).dtype)
    values = exact if scheme is None else _rounded(exact if scheme.rule == "delayed" else stored.float(), scheme, given)
    rowwise, columnwise = (each and Quantized(values, values, None, each) for each in (scheme, request.columnwise))
    return CastResult(rowwise, columnwise, stored)


def _activation(job: Cast, *recording: Any) -> CastResult:
    """An activation on its own is cast as one group."""
    one_group = isinstance(job.source, Grouped) and job.source.groups.experts == 1
    _require(one_group and job.request == Request(plain=True), "a grouped layer")
    return _cast(job)


def _gemm(product: Product, *target: Any) -> Tensor:
    x, weight = (m.data if isinstance(m, Quantized) else m.float() for m in (product.a, product.b))
    y = F.linear(x, weight, None if product.bias is None else product.bias.float()).to(product.dtype)
    return y if product.residual is None else product.residual + y


def _norm(x: Tensor, gamma: Tensor, beta: Tensor | None, norm: Norm, request: NormRequest) -> NormResult:
    normalized = sources.with_statistics(x, gamma, beta, norm)
    out = sources.compute(normalized).to(x.dtype)
    return NormResult(normalized, out if request.addend is None else out + request.addend, None)


def _rope(packed: Tensor, parts: tuple[Part, ...], rotation: Rotation) -> tuple[Tensor, ...]:
    def heads(part: Part, table: Tensor | None) -> Tensor:
        starts = [part.offset + group * part.stride for group in range(part.groups)]
        x = torch.cat([packed[..., start : start + part.heads * part.dim] for start in starts], 2)
        x = x.unflatten(2, (-1, part.dim))
        return x if table is None else _rotated(x, table, rotation)

    return tuple(map(heads, parts, rotation.angles))


def _rotated(x: Tensor, table: Tensor, rotation: Rotation) -> Tensor:
    steps, width = x.shape[rotation.batch_first], table.shape[1]
    angles = table[:steps, None] if rotation.positions is None else table[rotation.positions]
    angles = (angles.transpose(0, 1) if rotation.batch_first else angles)[:, :, None]
    head, axis = x[..., :width].float(), -1 if rotation.interleaved else -2
    first, second = head.unflatten(3, (-1, 2) if rotation.interleaved else (2, -1)).unbind(axis)
    turned = head * angles.cos() + torch.stack((-second, first), axis).flatten(3) * angles.sin()
    return torch.cat((turned.to(x.dtype), x[..., width:]), 3)


def _attention(call: Call) -> Result:
    plan, bias, hidden, slopes = call.plan, call.terms.bias, call.terms.hidden, call.terms.slopes
    _require(not plan.dropout, "attention dropout, which eval() turns off,")
    q, k, v = (x.transpose(1, 2).float() for x in call.heads())
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    distance = j - i[:, None] - plan.band.diagonal(q.shape[2], k.shape[2])
    z = (q @ k.mT + bias if bias is not None and plan.bias_first else q @ k.mT) * plan.scale
    z = (z / plan.softcap).tanh() * plan.softcap if plan.softcap else z
    z = z if bias is None or plan.bias_first else z + bias
    z = z if slopes is None else z - slopes[:, :, None, None] * distance.abs()
    unseen = (distance < -plan.band.behind) | (distance > plan.band.ahead)
    unseen = unseen if hidden is None else unseen | hidden
    z = z.masked_fill(unseen, -torch.inf)
    out = (z.softmax(3).masked_fill(unseen, 0) @ v).to(call.q.dtype)
    out = out.transpose(1, 2) if plan.layout == "bshd" else out.permute(2, 0, 1, 3)
    return Result(out.contiguous(), z.logsumexp(3), z.amax(3) if plan.max_logit else None)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "activation_amax": lambda *args: (None, None),
    "amax": lambda *args: ScaleInputs(),  # `_rounded` takes its own
    "attention": _attention,
    "attention_sinks": add_sinks_reference,
    "cast": _cast,
    "commit_forward_amaxes": lambda *args: None,
    "gemm": _gemm,
    "grouped_cast": _activation,
    "norm": _norm,
    "rope": _rope,
    "snapshot_scales": lambda scale, after: Scales(scale.clone(), scale.new_zeros(1, len(scale))),
}
