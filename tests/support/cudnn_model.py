"""A NumPy model of the two cuDNN calls that XLA makes for attention, as their lowering for the CPU.

It sits beneath JAX's handling of offsets. Like cuDNN it finds packed tokens by element offsets and keeps statistics
by sequence. Whatever cuDNN need not write is NaN, and it refuses what cuDNN may get wrong.
"""

import functools

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as binding
from jax.interpreters import mlir


def _sequences(q, k, lengths, offsets, padded):
    """For each, its rows of queries and of keys, counted through the whole batch."""
    count = lengths[0].size if padded else len(q)
    for n in range(count):
        rows = []
        for x, sizes, starts in zip((q, k), lengths, offsets):
            start = starts.ravel()[n] // (x.shape[2] * x.shape[3]) if starts.size else n * x.shape[1]
            rows.append(slice(start, start + (sizes.ravel()[n] if padded else x.shape[1])))
            assert not starts.size or rows[-1].stop * x.shape[2] * x.shape[3] <= starts.ravel()[n + 1]
        assert (rows[0].start == rows[0].stop) == (rows[1].start == rows[1].stop)
        if rows[0].start < rows[0].stop:
            yield n, *rows


def _run(params, avals, q, k, v, _bias, q_len, k_len, q_at, k_at, _keys, _values, stats=None, out=None, grad=None):
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    assert all(np.isfinite(np.asarray(x, np.float64)).all() for x in (q, k, v, stats, out, grad) if x is not None)
    results = [np.full(aval.shape, np.nan) for aval in avals]
    kind, group, rows = params["mask_type"].name, q.shape[2] // k.shape[2], lambda x: x.reshape(-1, *x.shape[2:])
    lengths, offsets = (np.asarray(q_len), np.asarray(k_len)), (np.asarray(q_at), np.asarray(k_at))
    for n, mine, theirs in _sequences(q, k, lengths, offsets, "PADDING" in kind):
        a, (b, c) = rows(q)[mine], (rows(x)[theirs].repeat(group, 1) for x in (k, v))
        z = np.einsum("qhd,khd->hqk", a, b) * params["scale"]
        lead = np.arange(len(b)) - np.arange(len(a))[:, None]
        z[:, (lead > 0) & ("CAUSAL" in kind) | (lead <= -(params["sliding_window_length"] or np.inf))] = -np.inf
        assert np.isfinite(z.max(2)).all()
        if grad is None:
            results[1][n, :, : len(a)] = lse = np.logaddexp.reduce(z, 2)
            rows(results[0])[mine] = np.einsum("hqk,khd->qhd", np.exp(z - lse[..., None]), c)
            continue
        o, do = (rows(np.asarray(x, np.float64))[mine] for x in (out, grad))
        p = np.exp(z - np.asarray(stats)[n, :, : len(a), None])
        dz = p * (np.einsum("qhd,khd->hqk", do, c) - (o * do).sum(2).T[..., None])
        rows(results[0])[mine] = np.einsum("hqk,khd->qhd", dz, b) * params["scale"]
        for result, weights, x in ((results[1], dz * params["scale"], a), (results[2], p, do)):
            rows(result)[theirs] = np.einsum("hqk,qhd->khd", weights, x).reshape(len(b), -1, group, x.shape[2]).sum(2)
    return [result.astype(aval.dtype) for result, aval in zip(results, avals)]


def _lowering(context, *operands, **params):
    avals = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in context.avals_out]
    call = functools.partial(jax.pure_callback, functools.partial(_run, params, avals), avals)
    return mlir.lower_fun(call, multiple_results=True)(context, *operands)


@functools.cache
def install():
    for primitive in (binding._dot_product_attention_fwd_p, binding._dot_product_attention_bwd_p):
        mlir.register_lowering(primitive, _lowering, platform="cpu", cacheable=False)
