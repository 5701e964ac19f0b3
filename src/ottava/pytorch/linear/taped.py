"""The two passes as autograd and tapes see them: functions of flat lists of tensors.

A repeated call costs the host only what is done outside these functions. So whatever follows from shapes and flags,
such as which gradients are wanted and how they fall apart, is worked out inside.
"""

import functools
from typing import NamedTuple

from torch import Tensor

from ottava.common.plan import LinearPlan
from ottava.pytorch.linear.backward import OutputGrads, backward
from ottava.pytorch.linear.chain import Chain, Inputs, Layout, by_stage
from ottava.pytorch.linear.forward import forward
from ottava.pytorch.linear.job import Extras, Job, Saved, Wanted
from ottava.pytorch.runtime import tree
from ottava.pytorch.runtime.tape import Taped

Grads = tuple[Tensor | None, ...]


class Settings(NamedTuple):
    """All that a forward pass depends on, besides its tensors."""

    chain: Chain
    plans: tuple[LinearPlan, ...]
    sharded: bool
    layout: Layout  # of the parameters, as autograd has them
    needs_grad: tuple[bool, ...]  # for each of `Inputs.differentiable`
    joined_layout: Layout  # of the tensors that are passed, in which experts' parameters may be joined
    fp32_precision: str  # torch's setting, which a tape must not outlive


class Result(NamedTuple):
    output: Tensor
    norm: Tensor | None
    saved: tuple[Tensor, ...]
    backward: Taped[Grads]  # of (None, grad, norm_grad, dgrad_out, extras, *saved); in autograd's order


class _Cut(NamedTuple):
    """How the gradient of several parameters, which the backward pass gives as one, falls apart into theirs."""

    rows: tuple[int, ...]  # of each parameter
    row_shape: tuple[int, ...]

    @classmethod
    def of(cls, passed: tuple[Tensor, ...], count: int) -> "_Cut":
        """For `count` parameters, which are `passed` one by one, or joined if they are equal in size."""
        if not passed:
            return cls((), ())
        rows = [part.shape[0] for part in passed] if len(passed) == count else [passed[0].shape[0] // count] * count
        return cls(tuple(rows), passed[0].shape[1:])

    def apply(self, whole: Tensor | None) -> Grads:
        if whole is None or len(self.rows) == 1:
            return (whole,) * len(self.rows)
        return whole.reshape(-1, *self.row_shape).split(self.rows)


class _Cuts(NamedTuple):
    biases: _Cut
    weights: _Cut


@Taped
def run_forward(
    settings: Settings,
    x: Tensor,
    sizes: Tensor | None,
    out: Tensor | None,
    extras: tuple[Extras, ...],
    *rest: Tensor | None,
) -> Result:
    """`x` and `rest` are `Inputs.differentiable`. Each repeat returns the same `backward`, so that is taped too."""
    _, stages = by_stage((x, *rest), settings.joined_layout)
    job = Job(settings.chain, settings.plans, _wanted(settings), settings.sharded)
    done = forward(job, Inputs(x, stages, sizes, out), extras)
    leaves: list[Tensor] = []
    skeleton = tree.strip(done.saved, leaves, Tensor)
    cuts = [
        _Cuts(_Cut.of(stage.biases, biases), _Cut.of(stage.weights, weights))
        for stage, (biases, weights) in zip(stages, settings.layout)
    ]
    run_backward = Taped(functools.partial(_run_backward, job, skeleton, cuts), patience=1)
    return Result(done.output, done.norm, tuple(leaves), run_backward)


def _wanted(settings: Settings) -> tuple[Wanted, ...]:
    upstream, stages = by_stage(settings.needs_grad, settings.layout)
    wanted = []
    for weights, biases, gamma, beta, factors in stages:
        wanted.append(Wanted(any((upstream, gamma, beta)), any(weights), any(biases), bool(factors)))
        upstream = any(wanted[-1])
    return tuple(wanted)


def _run_backward(
    job: Job,
    skeleton: Saved,
    cuts: list[_Cuts],
    _: None,
    grad: Tensor,
    norm_grad: Tensor | None,
    dgrad_out: Tensor | None,
    extras: tuple[Extras, ...],
    *saved: Tensor,
) -> Grads:
    grads = backward(job, tree.fill(skeleton, saved), OutputGrads(grad, norm_grad, dgrad_out), extras)
    flat = [grads.x]
    for stage, cut in zip(grads.stages, cuts):
        flat += stage.factors, stage.gamma, stage.beta, *cut.biases.apply(stage.biases)
        flat += cut.weights.apply(stage.weights)
    return tuple(flat)
