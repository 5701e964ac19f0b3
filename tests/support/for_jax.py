"""Arrays, comparisons and an FP64 attention that the JAX tests share."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
import torch


def draw(name, *shape, dtype=jnp.float32, scale=1.0):
    """The same NumPy array for the same name."""
    return (scale * np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)).astype(dtype)


def to_torch(x, dtype=None):
    return torch.from_numpy(np.array(x, np.float64)).to(dtype or getattr(torch, x.dtype.name))


def as_float64(x):
    return x.detach().double().numpy() if isinstance(x, torch.Tensor) else np.asarray(x).astype(np.float64)


def error(got, want):
    """The largest relative error in norm among the leaves. NaN fails every bound."""
    errors = [0.0]
    for a, b in zip(*(map(as_float64, jax.tree.leaves(tree)) for tree in (got, want)), strict=True):
        assert a.shape == b.shape
        errors.append(np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-300))
    return np.max(errors)


def with_grads(function):
    """A function that returns the output, then each argument's gradient for a random gradient of the output."""

    def run(*arguments):
        out, pullback = jax.vjp(function, *arguments)
        return out, *pullback(draw("grad", *out.shape, dtype=out.dtype))

    return run


def torch_grads(function, *arrays, dtype=torch.float64):
    """The same for a torch function, in `dtype`."""
    leaves = [to_torch(x, dtype).requires_grad_() for x in arrays]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, to_torch(draw("grad", *out.shape, dtype=arrays[0].dtype), out.dtype))


def visibility(query_spans, key_spans, shape, behind=np.inf, ahead=np.inf, bottom_right=False):
    """`[batch, 1, queries, keys]`, from each row's list of (start, length)."""
    seen = np.zeros((len(query_spans), 1, *shape), bool)
    for row, pairs in enumerate(zip(query_spans, key_spans)):
        for (first_query, queries), (first_key, keys) in zip(*pairs):
            lead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries) * bottom_right
            inside = (-behind <= lead) & (lead <= ahead)
            seen[row, 0, first_query : first_query + queries, first_key : first_key + keys] = inside
    return seen


def attention(q, k, v, seen, scale, bias=0, sinks=None):
    """The definition, on whole matrices of scores."""
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) * scale + bias).exp() * torch.from_numpy(seen)
    total = weights.sum(3, keepdim=True) + (0 if sinks is None else sinks.exp())
    return torch.einsum("bhqk,bkhd->bqhd", weights / torch.where(total == 0, 1, total), v)
