"""The norms and activations that can feed a GEMM, as values."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, Literal, NamedTuple


class Norm(NamedTuple):
    centered: bool  # LayerNorm subtracts the mean and adds a bias; RMSNorm does neither
    eps: float
    zero_centered_gamma: bool  # the multiplier is `1 + gamma`


class Heads(NamedTuple):
    """A run of attention heads within a projection's output, and what is done to each before attention."""

    number: int
    dim: int
    rotated: int = 0  # how many channels, the last of each head, RoPE turns
    interleaved: bool = False  # its pairs arrive as neighbours. They always leave as two halves
    norm: Norm | None = None  # an RMSNorm before RoPE, which must then turn all channels


class Activation(NamedTuple):
    """`f(x)`, or when gated `f(a) * (u + offset)` for the halves `x = [a, u]`."""

    function: Literal["gelu", "swish", "relu", "srelu", "sigmoid", "situ", "tanh_srelu"]
    gated: bool = False
    alpha: float = 1.0  # swish is `x * sigmoid(alpha * x)`
    limit: float | None = None  # first clamp `a` from above and `u` from both sides
    offset: float = 0.0
    cap: float = 1.0  # "situ" and "tanh_srelu" bound their argument softly, as `cap * tanh(x / cap)`
    up_cap: float | None = None  # the same for `u`
    interleave: int = 0  # if set, `a` and `u` alternate in runs of this many columns


ACTIVATIONS = {
    "gelu": Activation("gelu"),
    "geglu": Activation("gelu", gated=True),
    "qgelu": Activation("swish", alpha=1.702),
    "qgeglu": Activation("swish", gated=True, alpha=1.702),
    "relu": Activation("relu"),
    "reglu": Activation("relu", gated=True),
    "srelu": Activation("srelu"),
    "sreglu": Activation("srelu", gated=True),
    "silu": Activation("swish"),
    "swiglu": Activation("swish", gated=True),
    "glu": Activation("sigmoid", gated=True),
    "clamped_swiglu": Activation("swish", gated=True, alpha=1.702, limit=7.0, offset=1.0),
}
_CLAMP_FIELDS = {"limit": "limit", "alpha": "alpha", "glu_linear_offset": "offset"}


def activation_named(name: str, params: Mapping[str, float] | None = None) -> Activation:
    if name not in ACTIVATIONS:
        raise ValueError(f"activation={name!r} is unknown; choose from {', '.join(ACTIVATIONS)}")
    activation = ACTIVATIONS[name]
    fields = _CLAMP_FIELDS if activation.limit is not None else {}
    for key, value in (params or {}).items():
        if key not in fields:
            raise ValueError(f"activation_params has {key!r}, but {name} takes {', '.join(fields) or 'no parameters'}")
        if not (isinstance(value, (int, float)) and (key != "limit" or value > 0)):
            raise ValueError(f"activation_params has {key}={value!r}; pass a number, which as the limit is above 0")
        activation = activation._replace(**{fields[key]: float(value)})  # type: ignore[arg-type]
    return activation


def is_centered(normalization: str) -> bool:
    if normalization not in ("LayerNorm", "RMSNorm"):
        raise ValueError(f"normalization={normalization!r} is unknown; choose 'LayerNorm' or 'RMSNorm'")
    return normalization == "LayerNorm"


class Routing(NamedTuple):
    """How a router turns logits into each token's `topk` experts, and their weights."""

    function: Literal["softmax", "sigmoid", "sqrtsoftplus"]
    topk: int
    normalized_over: Literal["all", "chosen", "none"]
    dense: bool = False  # experts that are not chosen keep their weights too
    groups: int = 0  # if set, choose within the best `group_topk` of this many runs of experts
    group_topk: int = 0
    factor: float = 1.0


class RoutingMapFormat(str, Enum):  # noqa: UP042
    BYTEMAP = "bytemap"  # bool, one for each expert
    BITMAP_U8 = "bitmap_u8"  # eight experts to a byte, the lowest bit first


def routing_for(
    experts: int,
    topk: int,
    score_function: Any,
    use_pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float | None = None,
) -> Routing:
    """The `Routing` that Transformer Engine's arguments describe, once they are checked."""
    if score_function not in ("softmax", "sigmoid", "sqrtsoftplus"):
        raise ValueError(
            f"score_function={score_function!r} is unknown; choose from 'softmax', 'sigmoid', 'sqrtsoftplus'"
        )
    if isinstance(topk, bool) or not hasattr(topk, "__index__") or topk < 1:
        raise ValueError(f"topk={topk!r} must be a positive integer")
    groups, best = (max(count or 0, 0) for count in (num_groups, group_topk))
    if (best and not groups) or (groups > 1 and not best):
        raise ValueError(f"num_groups={num_groups} and group_topk={group_topk} limit the choice together; pass both")
    if best and not (best <= min(groups, topk) and experts % groups == 0):
        raise ValueError(
            f"num_groups={num_groups} must divide {experts} experts, and group_topk={best} not exceed it or topk"
        )
    if topk > (reachable := experts // groups * best if best else experts):
        raise ValueError(f"topk={topk} is more than a token can choose from; pass at most {reachable}")
    over: Literal["all", "chosen", "none"] = "chosen" if topk > 1 else "none"
    if score_function == "softmax":
        over = "all" if use_pre_softmax else "chosen"
    factor = 1.0 if scaling_factor is None else float(scaling_factor)
    return Routing(score_function, topk, over, groups=groups if best else 0, group_topk=best, factor=factor)
