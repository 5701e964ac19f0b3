"""Running several modules of someone else's model as one chain, for as long as nobody can tell.

A parent asks on every call whether it may compute in its children's place, since hooks and adapters come and go.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.functions import Activation, Norm
from ottava.kernels.runtime.device import default_device, hardware_of
from ottava.pytorch.linear import calls, residuals
from ottava.pytorch.linear.chain import Chain, Inputs, Stage, StageInputs
from ottava.pytorch.linear.residuals import Residual
from ottava.pytorch.module.norm import apply_norm
from ottava.pytorch.parallel.placements import only_fsdp_cuts
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.checks import FLOATS, autocast_dtype
from ottava.pytorch.scaling.autocast import current_scope
from ottava.pytorch.tools.adoption import StandIn, is_exactly
from ottava.pytorch.tools.conversion import ConvertedLinear


def is_plain(tensor: object) -> bool:
    """Whether this is a tensor that our kernels can read: of no subclass, such as `DTensor`, and in 16 or 32 bits."""
    return isinstance(tensor, Tensor) and type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in FLOATS


def _has_plain_weight(module: Any) -> bool:
    """Whether the weight is plain, or will be once FSDP2 has gathered it."""
    weight = module.weight
    return is_plain(weight) or (only_fsdp_cuts(module, weight) and is_plain(internals.local_part(weight)))


class ConvertedNorm(StandIn):
    """A foreign RMSNorm that runs as ours, alone or inside the cast that follows it."""

    weight: Tensor

    def settings(self) -> Norm:
        raise NotImplementedError

    def promotes(self) -> bool:
        """Whether the result is as wide as the weight, where the input is narrower."""
        raise NotImplementedError

    def takes(self, x: Tensor) -> bool:
        """Whether our kernels can run this call."""
        weight = self.weight
        return self.is_current() and is_plain(x) and is_plain(weight) and x.shape[-1:] == weight.shape

    def forward(self, x: Tensor) -> Tensor:
        if not self.takes(x) or x.device != self.weight.device:
            return super().forward(x)
        dtype = torch.promote_types(x.dtype, self.weight.dtype) if self.promotes() else x.dtype
        return apply_norm(x.to(dtype), self.weight, None, self.settings())


def _bypass_obstacle(module: nn.Module, mixin: type) -> str | None:
    """Why a parent must call this module, which should be adopted by `mixin`. None if it may compute in its place."""
    if not isinstance(module, mixin):
        return "is not converted, or is wrapped by an adapter"
    if not is_exactly(module) or "forward" in vars(module):
        return "has a forward of its own"
    if internals.hooks_around(module) is not None:
        return "has hooks"
    return "is compiled on its own" if internals.is_compiled_apart(module) else None


def can_bypass_norm(norm: Any) -> bool:
    return _bypass_obstacle(norm, ConvertedNorm) is None and norm.is_current() and _has_plain_weight(norm)


def add_normalized(residual: Tensor, norm: Any, x: Tensor) -> Tensor:
    """`residual + norm(x)`, in one kernel if nobody can tell."""
    if can_bypass_norm(norm) and norm.takes(x) and is_plain(residual):
        alike = (x.dtype, x.device, x.shape) == (residual.dtype, residual.device, residual.shape)
        if alike and (x.dtype, x.device) == (norm.weight.dtype, norm.weight.device):
            return apply_norm(x, norm.weight, None, norm.settings(), residual)
    return residual + norm(x)


def linear_obstacle(linear: Any) -> str | None:
    """Why a parent must call this linear. None if it may be part of the parent's chain."""
    if reason := _bypass_obstacle(linear, ConvertedLinear):
        return reason
    if linear.fuse_wgrad_accumulation or linear.delay_wgrad_compute or linear.return_bias or linear.save_original_input:
        return "has an option of `te.Linear` set"
    return None if _has_plain_weight(linear) else "has a weight of another type"


def sharing_obstacle(parent: nn.Module, names: tuple[str, ...]) -> str | None:
    """Why these children of `parent`, linears with one input, cannot share a cast and a GEMM. None if they can."""
    first, scope = getattr(parent, names[0]), current_scope()
    for name in names:
        linear = getattr(parent, name)
        if reason := linear_obstacle(linear):
            return f"{name} {reason}"
        if (linear.bias is None) != (first.bias is None) or linear.weight.dtype != first.weight.dtype:
            return f"{name} and {names[0]} differ in bias or dtype"
        if linear is first:
            continue
        if linear._ottava.plans(scope) != first._ottava.plans(scope):
            return f"{name} and {names[0]} differ in precision"
        if torch.compiler.is_compiling() and not all(linear._ottava.delayed.unfitted):
            return f"{name} has delayed scales of its own"
    return None


class Sharer(nn.Module):
    """A module some of whose children, linears with one input, may share a cast and a GEMM."""

    def sharing(self) -> tuple[str, ...]:
        """The names of those that do, as things stand."""
        raise NotImplementedError


class _Problem(NamedTuple):
    names: str
    obstacle: str | None

    def __str__(self) -> str:
        return self.names


_dispatcher = Dispatcher(
    "sharing",
    [
        Backend("shared", lambda: True, lambda problem, _: problem.obstacle and f"cannot, as {problem.obstacle}"),
        Backend("apart", lambda: False),
    ],
)


@torch.compiler.assume_constant_result
def _choose(names: str, obstacle: str | None) -> bool:
    return _dispatcher.choose(_Problem(names, obstacle), hardware_of(default_device())).run()


def shares(parent: nn.Module, names: tuple[str, ...], x: Tensor) -> bool:
    """Whether these children of `parent` share one GEMM in this call. `explain` reports it, with the reason."""

    def decide() -> bool:
        obstacle = sharing_obstacle(parent, names) if is_plain(x) else "the input is no plain tensor"
        return _choose(", ".join(names), obstacle)

    first = getattr(parent, names[0])
    if torch.compiler.is_compiling() or not isinstance(first, ConvertedLinear):
        return decide()
    return first._shared_calls.resolve(decide, bool)  # a checkpoint replays outside the `autocast` that gave the plans


class Step(NamedTuple):
    """Linears that run as one, whose outputs lie side by side. The first one's state serves them all."""

    linears: Sequence[ConvertedLinear]
    activation: Activation | None = None


def run(
    x: Tensor, norm: ConvertedNorm | None, *steps: Step, residual: Residual | None = None, last: bool = False
) -> Tensor:
    """`norm`, then the steps in turn. The caller has found that it may bypass all these modules.

    `residual` and `last` are as for `residuals.run`.
    """
    if norm is not None and not _fits_in_cast(norm, x):
        x, norm = norm(x), None
    layers, stages, tensors = [], [], []
    for linears, activation in steps:
        layers.append(_layer(linears))
        stages.append(Stage(None if norm is None else norm.settings(), activation))
        parts = [linear._stage_inputs() for linear in linears]
        weights = tuple([weight for part in parts for weight in part.weights])
        biases = tuple([bias for part in parts for bias in part.biases])
        tensors.append(StageInputs(weights, biases, None if norm is None else norm.weight))
        norm = None
    call = tuple(layers), Chain(tuple(stages)), Inputs(x, tuple(tensors))
    y = calls.run(*call) if residual is None else residuals.run(*call, residual, last)
    assert isinstance(y, Tensor)
    return y


def _fits_in_cast(norm: ConvertedNorm, x: Tensor) -> bool:
    """A chain rounds its input to the dtype of `torch.autocast` before the norm, which FP16's range may not bear."""
    narrowed = autocast_dtype(x) == torch.half and x.dtype != torch.half
    return norm.takes(x) and norm.weight.dtype == x.dtype and not narrowed


def _layer(linears: Sequence[ConvertedLinear]) -> calls.Layer:
    first, *others = linears
    for linear in linears:
        linear._note_call()
    for linear in () if torch.compiler.is_compiling() else others:
        first._ottava.delayed.absorb(linear._ottava.delayed)
    sharers = tuple([linear._ottava for linear in others])
    return calls.Layer(first._ottava, sharded=internals.under_fsdp(first), sharers=sharers)
