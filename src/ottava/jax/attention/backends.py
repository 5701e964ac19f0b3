"""The attention core on one device, `(q, k, v, tokens) -> (out, lse)` with its backward, and its backends.

All give the same log-sum-exp, so forward and backward choose on their own.
"""

from jax import Array

from ottava.common.attention import Problem
from ottava.common.dispatch import Backend, Dispatcher
from ottava.jax.attention import cudnn, pallas, reference
from ottava.jax.attention.records import UNKNOWN_MESH, Call, Grads, Plan, Result
from ottava.jax.core import device


def attend(plan: Plan, call: Call) -> Result:
    return _forward.choose(problem(plan, call, False), device.hardware()).run(plan, call)


def attend_grad(plan: Plan, call: Call, result: Result, grad: Array) -> Grads:
    """`result` may be that of more keys than the call holds: the gradients are then these keys' share."""
    return _backward.choose(problem(plan, call, True), device.hardware()).run(plan, call, result, grad)


def problem(plan: Plan, call: Call, backward: bool) -> Problem:
    """Only the shapes and dtypes of the call are read."""
    scores, geometry, (q, k, v) = plan.scores, plan.geometry, call[:3]
    (_, queries, heads, _), groups = q.shape, k.shape[2]
    features = {
        "bias": call.bias is not None,
        "mask": call.mask is not None,
        "dropout from a key": scores.dropout,  # XLA's cuDNN call counts its own runs instead
        "max logit": scores.max_logit and not backward,
        "mask over scattered positions": geometry.pattern is None,
        "offsets past 2^31": geometry.storage == "packed" and max(q.size, k.size * heads // groups) >= 2**31,
        UNKNOWN_MESH: plan.partitioned,
    }
    dims = q.shape[3], v.shape[3]
    return Problem(
        dtype=q.dtype.name,
        dims=dims,
        band=geometry.pattern or scores.band,
        storage=geometry.storage,
        lengths=geometry.lengths,
        size="empty" if 0 in (q.size, k.size) else "decode" if queries == 1 else "large",
        features=tuple(name for name, used in features.items() if used),
        grouped=heads != groups,
        aligned=all(dim * q.dtype.itemsize % 16 == 0 for dim in dims),
        backward=backward,
        switches=scores.switches,
    )


def is_fused(problem: Problem) -> bool:
    """Whether a backend other than the reference takes it."""
    return any(module.declines(problem, device.hardware()) is None for module in (cudnn, pallas))


_BACKENDS = {"cudnn": cudnn, "pallas": pallas, "reference": reference}
_forward = Dispatcher("attention", [Backend(name, m.forward, m.declines) for name, m in _BACKENDS.items()])
_backward = Dispatcher("attention_grad", [Backend(name, m.backward, m.declines) for name, m in _BACKENDS.items()])
