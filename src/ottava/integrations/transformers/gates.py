"""Recognising the function between the linears of transformers' MLPs and experts as one of our activations.

Names and attributes only suggest a candidate. It is taken if the library's own code gives the same values.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ottava.common.functions import Activation
from ottava.kernels.operands import Activated
from ottava.pytorch.functional import sources
from ottava.pytorch.runtime import internals
from ottava.pytorch.tools.adoption import written_in

# Our function and its alpha, by the name of a class or a function. No setting of these changes their values.
_FUNCTIONS: dict[str, tuple[Any, float]] = {
    **dict.fromkeys(("SiLUActivation", "SiLU", "silu"), ("swish", 1.0)),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"), ("gelu", 1.0)),
    "QuickGELUActivation": ("swish", 1.702),
    "ReLU": ("relu", 1.0),
    "ReLUSquaredActivation": ("srelu", 1.0),
    "Sigmoid": ("sigmoid", 1.0),
}


def activation_of(experts: Any) -> Activation | None:
    """Our activation that equals the experts' `_apply_gate`, or without a gate their `act_fn`, if one does."""
    act_fn = getattr(experts, "act_fn", None)
    if "_apply_gate" in vars(experts) or (isinstance(act_fn, nn.Module) and _is_altered(act_fn)):
        return None
    gate = type(experts)._apply_gate if experts.has_gate else None
    maker = type(act_fn) if isinstance(act_fn, nn.Module) else act_fn
    function, alpha = _FUNCTIONS.get(getattr(maker, "__name__", ""), ("swish", 1.0))
    own_alpha, limit = _setting(experts, "alpha"), _setting(experts, "limit")
    alpha, interleave = alpha if own_alpha is None else own_alpha, int(experts.has_gate and not experts.is_concatenated)
    for offset in (0.0,) if limit is None else (0.0, 1.0):
        candidate = Activation(function, gate is not None, alpha, limit, offset, interleave=interleave)
        if _agrees_in_graph(gate, maker, own_alpha, *candidate):
            return candidate
    return None


def gated_by(act_fn: object) -> Activation | None:
    """Our activation that equals `act_fn(gate) * up`, if one does."""
    if not isinstance(act_fn, nn.Module) or _is_altered(act_fn):
        return None
    function, alpha = _FUNCTIONS.get(type(act_fn).__name__, ("swish", 1.0))
    agrees = _agrees_in_graph(None, type(act_fn), None, function, False, alpha)
    return Activation(function, True, alpha) if agrees else None


def _is_altered(act_fn: nn.Module) -> bool:
    return "forward" in vars(act_fn) or internals.hooks_around(act_fn) == "own"


def _setting(experts: nn.Module, name: str) -> float | None:
    """A number of the clamped SwiGLU, under either of the names that models give it."""
    value = getattr(experts, name, getattr(experts, f"swiglu_{name}", None))
    return float(value) if isinstance(value, (int, float)) and 0 < value < float("inf") else None


@torch.compiler.assume_constant_result
def _agrees_in_graph(gate: Callable[..., Any] | None, maker: Any, alpha: float | None, *fields: Any) -> bool:
    """`_agrees` for the activation with these fields. Dynamo runs it for real, and its layers still share a graph."""
    return internals.unobserved(_agrees, gate, maker, alpha, Activation(*fields))


@functools.cache
def _agrees(gate: Callable[..., Any] | None, maker: Any, alpha: float | None, activation: Activation) -> bool:
    """Whether `activation` equals `gate`, or without one the `act_fn`, on values of every size and sign.

    `maker` is the `act_fn`, its class, or None. The gate runs on a stand-in for the module, which has nothing but that
    function, `alpha` and the limit. So a gate that reads anything else is not taken.
    """
    if not (gate is None or written_in(gate, "transformers")) or not (maker is None or _is_known(maker)):
        return False
    settings = {"alpha": alpha, "limit": activation.limit}
    stand_in = SimpleNamespace(**settings, **{f"swiglu_{name}": value for name, value in settings.items()})
    stand_in.act_fn = maker() if isinstance(maker, type) else maker
    sizes = torch.logspace(-2, 4, 48, dtype=torch.float32, device="cpu")
    values = torch.cat((sizes, -sizes))
    pairs = torch.cartesian_prod(values, values)
    x = torch.cat((pairs, pairs.flip(0) / 3), 1)  # four columns tell halves from alternating ones
    try:
        theirs = stand_in.act_fn(x.double()) if gate is None else gate(stand_in, x.double())
    except (AttributeError, TypeError):
        return False
    ours = sources.compute(Activated(x, activation)).double()
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-4, atol=1e-6)


def _is_known(maker: Any) -> bool:
    code = getattr(maker, "forward", maker)
    return getattr(maker, "__name__", "") in _FUNCTIONS and any(
        written_in(code, name) for name in ("torch", "transformers")
    )
