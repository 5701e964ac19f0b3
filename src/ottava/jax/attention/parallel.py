"""Attention on a mesh. Each pass is a `shard_map` of its own, which JAX never differentiates.

Under context parallelism a rank calls the core on its own keys, and then on those of every other rank. Tokens carry
their true positions, so that schedule knows nothing of masks. Ring and all-gather differ only in how keys arrive and
how their gradients go home.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from ottava.jax.attention import backends, scores
from ottava.jax.attention.records import Call, Context, Grads, Plan, Result, Spread
from ottava.jax.core.matrix import merged


def attend(plan: Plan, call: Call) -> Result:
    assert plan.spread is not None
    spread = plan.spread
    local = backends.attend if spread.context is None else functools.partial(_forward, spread.context)
    return _on_each_rank(spread, functools.partial(local, plan), PartitionSpec(*spread.axes), call)


def attend_grad(plan: Plan, call: Call, result: Result, grad: Array) -> Grads:
    assert plan.spread is not None
    spread, specs = plan.spread, _specs(plan.spread, Grads(call.q, call.k, call.v, call.bias))
    backward = backends.attend_grad if spread.context is None else functools.partial(_backward, spread.context)

    def local(*arguments: Any) -> Grads:
        grads = backward(plan, *arguments)
        if grads.bias is None:
            return grads
        sharing = jax.tree.leaves([axes for axes, own in zip(spread.axes, specs.bias) if own is None])
        return grads._replace(bias=lax.psum(_in_fp32(grads.bias), tuple(sharing)))

    return _on_each_rank(spread, local, specs, call, result, grad)


def _specs(spread: Spread, arrays: Any) -> Any:
    """An axis of size 1 broadcasts, so every rank has it."""
    return jax.tree.map(
        lambda x: PartitionSpec(*(None if size == 1 else axes for size, axes in zip(x.shape, spread.axes))), arrays
    )


def _on_each_rank(spread: Spread, function: Any, out_specs: Any, *arguments: Any) -> Any:
    in_specs = _specs(spread, arguments)
    return jax.shard_map(function, mesh=spread.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(
        *arguments
    )


class _Ring:
    """At each step the keys move on by one rank, and the sums of their gradients follow."""

    def __init__(self, axis: str, own: Any) -> None:
        self.axis, self.ranks = axis, lax.axis_size(axis)

    def fetch(self, held: Any, shift: Any) -> Any:
        """The keys of rank `rank - shift`, given those of the step before."""
        return lax.ppermute(held, self.axis, [(rank, (rank + 1) % self.ranks) for rank in range(self.ranks)])

    def start(self, grad: Array) -> Array:
        return grad

    def add(self, sums: Array, grad: Array, shift: Any) -> Array:
        return self.fetch(sums, shift) + grad

    def finish(self, sums: Array) -> Array:
        return self.fetch(sums, self.ranks)


class _AllGather:
    """All keys arrive at once, and all their gradients leave at once."""

    def __init__(self, axis: str, own: Any) -> None:
        self.axis, self.ranks, self.gathered = axis, lax.axis_size(axis), lax.all_gather(own, axis)

    def fetch(self, held: Any, shift: Any) -> Any:
        return jax.tree.map(lambda x: x[_owner(self.axis, shift)], self.gathered)

    def start(self, grad: Array) -> Array:
        return self.add(jnp.zeros((self.ranks, *grad.shape), grad.dtype), grad, 0)

    def add(self, sums: Array, grad: Array, shift: Any) -> Array:
        return lax.dynamic_update_index_in_dim(sums, grad, _owner(self.axis, shift), 0)

    def finish(self, sums: Array) -> Array:
        return lax.psum_scatter(sums, self.axis)


def _owner(axis: str, shift: Any) -> Array:
    """The rank whose keys this one meets at that step."""
    return (lax.axis_index(axis) - shift) % lax.axis_size(axis)


def _transport(context: Context, call: Call) -> _Ring | _AllGather:
    return (_Ring if context.ring else _AllGather)(context.axis, _keys(call))


def _keys(call: Call) -> dict[str, Any]:
    return {"k": call.k, "v": call.v, "keys": call.keys}


def _meeting(context: Context, call: Call, held: dict[str, Any], shift: Any) -> Call:
    """This rank's queries against the keys that it holds, with their columns of the bias and the mask."""
    count, terms = call.k.shape[1], {"bias": call.bias, "mask": call.mask}
    start = _owner(context.axis, shift) * count
    return call._replace(**held, **jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, count, 3), terms))


def _in_fp32(arrays: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32), arrays)


def _forward(context: Context, plan: Plan, call: Call) -> Result:
    transport, remote = _transport(context, call), plan._replace(geometry=context.remote)

    def step(carry: Any, shift: Array) -> Any:
        result, held = carry
        share = backends.attend(remote, _meeting(context, call, held, shift))
        return (_joint(result, share), transport.fetch(held, shift + 1)), None

    own = _in_fp32(backends.attend(plan, _meeting(context, call, _keys(call), 0)))
    result = lax.scan(step, (own, transport.fetch(_keys(call), 1)), jnp.arange(1, transport.ranks))[0][0]
    return result._replace(out=result.out.astype(call.q.dtype))


def _joint(a: Result, b: Result) -> Result:
    lse = jnp.logaddexp(a.lse, b.lse)
    offset = scores.finite(lse)
    out = a.out * jnp.exp(a.lse - offset)[..., None] + b.out * jnp.exp(b.lse - offset)[..., None]
    return Result(out, lse, jax.tree.map(jnp.maximum, a.peaks, b.peaks))


def _backward(context: Context, plan: Plan, call: Call, result: Result, grad: Array) -> Grads:
    transport, remote = _transport(context, call), plan._replace(geometry=context.remote)

    def step(carry: Any, shift: Array) -> Any:
        (dq, dk, dv), held = carry
        share = _in_fp32(backends.attend_grad(remote, _meeting(context, call, held, shift), result, grad))
        sums = dq + share.q, transport.add(dk, share.k, shift), transport.add(dv, share.v, shift)
        return (sums, transport.fetch(held, shift + 1)), share.bias

    own = _in_fp32(backends.attend_grad(plan, _meeting(context, call, _keys(call), 0), result, grad))
    first = (own.q, transport.start(own.k), transport.start(own.v)), transport.fetch(_keys(call), 1)
    ((dq, dk, dv), _), later = lax.scan(step, first, jnp.arange(1, transport.ranks))
    dbias = None if own.bias is None else _by_owner(context.axis, jnp.concatenate((own.bias[None], later)))
    return Grads(dq, transport.finish(dk), transport.finish(dv), dbias)


def _by_owner(axis: str, by_shift: Array) -> Array:
    """The columns of all steps, side by side. Owner and shift add up to the rank, so each gives the other."""
    return merged(jnp.moveaxis(by_shift[_owner(axis, jnp.arange(len(by_shift)))], 0, -2), 2)
