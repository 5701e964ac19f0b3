"""cuDNN's attention. JAX's public function takes no packed sequences, and rounds the log-sum-exp and will not take one
back, so this adapter binds the two primitives behind it. It is the only user of that private module.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src.cudnn import fused_attention_stablehlo as binding
from jax.custom_batching import sequential_vmap

from ottava.common import cudnn
from ottava.common.attention import FAR, Problem
from ottava.common.hardware import Hardware
from ottava.jax.attention.records import UNKNOWN_MESH, Call, Grads, Plan, Result, Tokens, only
from ottava.jax.core import device

# Before this release, JAX finds packed keys with the queries' number of heads.
PACKS_GROUPED_HEADS = jax.__version_info__ >= (0, 11, 2)


def declines(problem: Problem, hardware: Hardware) -> str | None:
    if problem.storage != "dense" and not problem.shifted:
        problem = problem._replace(lengths="equal")  # `_spans` leaves out the queries that see no key
    if reason := cudnn.declines(problem, hardware) or problem.lacks(UNKNOWN_MESH) or device.unknown_release():
        return reason
    if UNKNOWN_MESH in problem.features and problem.storage != "dense":
        return f"would not split the lengths along with the batch, on {UNKNOWN_MESH}"
    if problem.shifted or (problem.band.windowed and problem.band.ahead):
        return "has only top-left causal masks and windows in JAX"
    if problem.dims[0] != problem.dims[1] and (problem.storage == "packed" or hardware.cudnn < (9, 10)):
        return "takes unequal head sizes from cuDNN 9.10 on in JAX, and not packed"
    if problem.dims[0] != problem.dims[1] and hardware.capability < 90:
        return "takes unequal head sizes from SM90 on in JAX"
    return None


def forward(plan: Plan, call: Call) -> Result:
    queries, keys = _spans(plan, call)
    operands, params = _arguments(plan, call, queries, keys)
    out, stats = _bind(binding._dot_product_attention_fwd_p_wrapper, *operands, is_training=True, **params)
    if queries.live is None:
        return Result(out, stats.mT)
    lse = jnp.where(queries.live, queries.unpacked(stats, call.queries), -jnp.inf)
    return Result(only(queries.live, out), lse)


def backward(plan: Plan, call: Call, result: Result, grad: Array) -> Grads:
    queries, keys = _spans(plan, call)
    operands, params = _arguments(plan, call, queries, keys)
    rest = queries.packed(queries.cleared(result.lse)), queries.cleared(result.out), queries.cleared(grad)
    dq, dk, dv = _bind(binding._dot_product_attention_bwd_p_wrapper, *operands, *rest, **params)
    if dk.shape != call.k.shape:
        dk, dv = (x.reshape(*call.k.shape[:3], -1, x.shape[3]).sum(3, jnp.float32) for x in (dk, dv))
    return Grads(queries.cleared(dq), keys.cleared(dk), keys.cleared(dv))


class _Spans(NamedTuple):
    """The tokens of one side that take part. cuDNN neither writes the others nor is safe from NaN in them."""

    live: Array | None = None  # [batch, tokens, 1]; None if all are
    lengths: Array | None = None  # [batch], or if packed [batch, segments]
    starts: Array | None = None  # if packed

    def cleared(self, x: Array) -> Array:
        return x if self.live is None else only(self.live, x)

    def offsets(self) -> Array | None:
        """JAX drops negative entries, and ends the list itself."""
        return None if self.starts is None else jnp.pad(self.starts, ((0, 0), (0, 1)), constant_values=-1)

    def unpacked(self, stats: Array, tokens: Tokens) -> Array:
        """cuDNN's `[batch * segments, heads, place in the segment]` as `[batch, tokens, heads]`."""
        if self.starts is None:
            return stats.mT
        batch, length = tokens.segment.shape
        slot = jnp.clip(tokens.segment - 1, 0, self.starts.shape[1] - 1)
        place = slot * length + jnp.arange(length) - jnp.take_along_axis(self.starts, slot, 1)
        return jnp.take_along_axis(stats.mT.reshape(batch, -1, stats.shape[1]), place[..., None], 1, mode="clip")

    def packed(self, lse: Array) -> Array:
        if self.starts is None:
            return lse.mT
        batch, length, heads = lse.shape
        token = (self.starts[..., None] + jnp.arange(length)).reshape(batch, -1, 1)
        return jnp.take_along_axis(lse, token, 1, mode="clip").reshape(-1, length, heads).mT


def _spans(plan: Plan, call: Call) -> tuple[_Spans, _Spans]:
    """Of the queries that see a key, and of the keys that a query sees."""
    band, geometry = plan.scores.band, plan.geometry
    if geometry.storage == "dense":
        return _Spans(), _Spans()
    ids = jnp.arange(1, max(geometry.segments, 2) + 1)[:, None]  # JAX reads a single segment as not packed

    def reached(side: Tokens, other: Tokens, below: int, above: int) -> _Spans:
        members, there, here = other.segment[:, None] == ids, other.position[:, None], side.position[:, None]
        first = there.min(2, keepdims=True, where=members, initial=2 * FAR)
        last = there.max(2, keepdims=True, where=members, initial=-2 * FAR)
        live = (side.segment[:, None] == ids) & (here >= first - below) & (here <= last + above)
        lengths = live.sum(2, jnp.int32)
        if geometry.storage == "padded":
            return _Spans(live.any(1)[..., None], lengths[:, 0])
        starts = jnp.where(lengths > 0, live.argmax(2), live.shape[2]).astype(jnp.int32)
        return _Spans(live.any(1)[..., None], lengths, lax.cummin(starts, 1, reverse=True))

    queries, keys = call.queries, call.keys
    return reached(queries, keys, band.ahead, band.behind), reached(keys, queries, band.behind, band.ahead)


def _arguments(plan: Plan, call: Call, queries: _Spans, keys: _Spans) -> tuple[list[Array], dict[str, Any]]:
    q, k, v, pattern = queries.cleared(call.q), keys.cleared(call.k), keys.cleared(call.v), plan.geometry.pattern
    assert pattern is not None
    if keys.starts is not None and not PACKS_GROUPED_HEADS:
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    optional = None, queries.lengths, keys.lengths, queries.offsets(), keys.offsets(), None, None
    kind = "_".join(["PADDING"] * (queries.lengths is not None) + ["CAUSAL"] * pattern.bounded) or "NO_MASK"
    params = {
        "scale": plan.scores.scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),  # no bias, and so no gradient of one
        "mask_type": binding.MaskType[kind],
        "layout": binding.AttentionLayout.BTNH.value,
        "sliding_window_length": pattern.behind + 1 if pattern.windowed else None,
    }
    if device.RELEASE >= (0, 12):
        params["score_mod"] = None
    return [q, k, v, *(jnp.zeros(0, q.dtype) if x is None else x for x in optional)], params


def _bind(primitive: Any, *operands: Array, **params: Any) -> list[Array]:
    """JAX's own batching rule would lose the offsets."""
    return sequential_vmap(lambda *arrays: primitive.bind(*arrays, **params))(*operands)
