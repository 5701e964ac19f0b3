"""The reference for each `Source`: the whole matrix, in FP32."""

from collections.abc import Callable

import torch
from torch import Tensor

from ottava.common.functions import ACTIVATIONS, Activation, Norm
from ottava.kernels.operands import (
    Activated,
    ActivationGrad,
    DenseSource,
    Gathered,
    Grouped,
    LogitGrad,
    Normalized,
    Scoring,
    Source,
    Stacked,
)


def compute(source: Source) -> Tensor:
    """The FP32 `[rows, columns]` matrix that `source` stands for."""
    if isinstance(source, Grouped):
        x = compute(source.source)
        return x if source.factors is None else x * source.factors[:, None]
    if isinstance(source, Tensor):
        return source.float()
    if isinstance(source, Gathered):
        return source.x[source.picks].float()
    if isinstance(source, Stacked):
        return torch.cat([part.float() for part in (source.x, *source.others)])
    if isinstance(source, Normalized):
        y = standardized(source) * multiplier(source.gamma, source.norm)
        return y if source.beta is None else y + source.beta
    if isinstance(source, LogitGrad):
        return _logit_grad(source)
    activation = source.activation
    if not activation.gated:
        value, slope = _function(source.x.float(), activation)
        return value if isinstance(source, Activated) else source.grad * slope
    run = activation.interleave or source.x.shape[1] // 2
    a, u = source.x.float().unflatten(1, (-1, 2, run)).unbind(2)
    if (limit := activation.limit) is None:
        value, slope = _function(a, activation)
        u_slope = value
        if activation.up_cap is not None:
            u, u_slope = _capped(u, activation.up_cap)
            u_slope = u_slope * value
    else:
        value, slope = _function(a.clamp_max(limit), activation)
        slope, u_slope = slope * (a <= limit), value * (u.abs() <= limit)
        u = u.clamp(-limit, limit) + activation.offset
    if isinstance(source, Activated):
        return (value * u).flatten(1)
    grad = source.grad.unflatten(1, (-1, run))
    return torch.stack((grad * (slope * u), grad * u_slope), dim=2).flatten(1)


def factor_grad(source: Grouped) -> Tensor:
    """`[rows]`: the gradient of the row factors of an activation's gradient."""
    inner = source.source
    assert isinstance(inner, ActivationGrad)
    return (compute(Activated(inner.x, inner.activation)) * inner.grad).sum(1)


def label(source: Source) -> str:
    """What `ottava.explain` calls this kind of source."""
    if isinstance(source, Grouped):
        return label(source.source) + " x row factors" * (source.factors is not None)
    if isinstance(source, Tensor):
        return "tensor"
    if isinstance(source, Gathered):
        return "gathered rows"
    if isinstance(source, Stacked):
        return "stacked tensors"
    if isinstance(source, Normalized):
        return "norm"
    if isinstance(source, LogitGrad):
        return "logits' gradient"
    return "activation" if isinstance(source, Activated) else "activation gradient"


def sample(kind: str, noise: Callable[..., Tensor]) -> DenseSource:
    """A small source whose `label` is `kind`."""
    x, swiglu = noise(200, 512), ACTIVATIONS["swiglu"]
    normalized = with_statistics(x, noise(512), noise(512), Norm(True, 1e-5, False))
    gathered = Gathered(x, noise(200).argsort())
    grad = noise(200).float()
    logit_grad = LogitGrad(x, torch.arange(200, device=x.device), x.float().logsumexp(1), grad, grad, Scoring())
    activations = Activated(x, swiglu), ActivationGrad(x, noise(200, 256), swiglu)
    options = x, gathered, Stacked(x[:150], (x[150:],)), normalized, *activations, logit_grad
    return next(source for source in options if label(source) == kind)


def with_statistics(x: Tensor, gamma: Tensor, beta: Tensor | None, norm: Norm) -> Normalized:
    """The source for the norm of `x`, with each row's mean and reciprocal standard deviation computed in FP32."""
    mean = x.float().mean(1) if norm.centered else None
    deviation = x.float() if mean is None else x.float() - mean[:, None]
    return Normalized(x, gamma, beta, mean, (deviation.square().mean(1) + norm.eps).rsqrt(), norm)


def standardized(normalized: Normalized) -> Tensor:
    """`(x - mean) * rstd` in FP32: the norm before gamma and beta."""
    x = normalized.x.float()
    return (x if normalized.mean is None else x - normalized.mean[:, None]) * normalized.rstd[:, None]


def multiplier(gamma: Tensor, norm: Norm) -> Tensor:
    return gamma.float() + 1 if norm.zero_centered_gamma else gamma.float()


def scored(logits: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor | float]:
    """What the softmax takes in place of `logits`, in FP32, and its derivative."""
    z = logits.float() * scoring.scale
    if scoring.cap is None:
        return z, scoring.scale
    z, slope = _capped(z, scoring.cap)
    return z, slope * scoring.scale


def one_hot(logits: Tensor, columns: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == columns[:, None]


def _logit_grad(source: LogitGrad) -> Tensor:
    scoring, grad = source.scoring, source.grad[:, None]
    z, slope = scored(source.x, scoring)
    wanted = scoring.uniform + scoring.target * one_hot(z, source.columns)
    z_grad = source.softmax_grad[:, None] * (z - source.lse[:, None]).exp() - grad * wanted
    return (z_grad * slope).where(grad != 0, 0)


def _capped(x: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """`cap * tanh(x / cap)`, and its derivative."""
    tanh = torch.tanh(x / cap)
    return cap * tanh, 1 - tanh * tanh


def _function(x: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """The activation's function of `x`, without any gating, and its derivative."""
    match activation.function:
        case "swish":
            s = torch.sigmoid(activation.alpha * x)
            return x * s, s + activation.alpha * x * s * (1 - s)
        case "gelu":  # the tanh form, as a sigmoid
            s = torch.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
            return x * s, s + x * s * (1 - s) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
        case "sigmoid":
            s = torch.sigmoid(x)
            return s, s * (1 - s)
        case "situ":
            s, (capped, slope) = torch.sigmoid(x), _capped(x, activation.cap)
            return capped * s, slope * s + capped * s * (1 - s)
        case "tanh_srelu":
            capped, slope = _capped(x.relu(), activation.cap)
            return capped.square(), 2 * capped * slope
        case "relu":
            return x.relu(), (x > 0).float()
        case "srelu":
            return x.relu().square(), 2 * x.relu()
