"""The two passes as autograd and tapes see them: functions of flat lists of tensors.

A repeated call costs the host only what is done outside these functions. So whatever follows from shapes and flags,
such as which gradients are wanted and how to split them among the parameters, is worked out inside.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from torch import Tensor

from ottava.common.plan import LinearPlan
from ottava.kernels.operands import Routes
from ottava.pytorch.linear.backward import Free, OutputGrads, backward
from ottava.pytorch.linear.chain import Chain, Inputs, Layout, StageInputs, by_stage
from ottava.pytorch.linear.forward import forward
from ottava.pytorch.linear.job import Extras, Job, SavedChain, Wanted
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


class Result(NamedTuple):
    output: Tensor
    norm: Tensor | None
    saved: tuple[Tensor, ...]
    intermediates: tuple[int, ...]  # where those of the `SavedChain` stand in `saved`
    backward: Taped[Grads]  # `_run_backward`, which takes the arguments from `_static` on


# From the concatenated gradient of some parameters to each one's.
_Splitter = Callable[[Tensor | None], tuple[Any, ...]]


def _splitter(passed: tuple[Tensor, ...], count: int) -> _Splitter:
    """For `count` parameters, which are `passed` one by one, or joined if they are equal in size. It keeps none."""
    rows = [part.shape[0] for part in passed] if len(passed) == count else [passed[0].shape[0] // count] * count
    shape = (-1, *passed[0].shape[1:]) if passed else ()
    return lambda whole: (whole,) * count if whole is None or count == 1 else whole.reshape(shape).split(rows)


@Taped
def run_forward(
    settings: Settings,
    x: Tensor,
    sizes: Tensor | None,
    routes: Routes | None,
    out: Tensor | None,
    residual: Tensor | None,
    extras: tuple[Extras, ...],
    *rest: Tensor | None,
) -> Result:
    """`x` and `rest` are `Inputs.differentiable`. Each repeat returns the same `backward`, so that is taped too."""
    _, stages = by_stage((x, *rest), settings.joined_layout)
    job = Job(settings.chain, settings.plans, _wanted(settings), settings.sharded)
    done = forward(job, Inputs(x, stages, sizes, out, routes=routes, residual=residual), extras)
    skeleton, leaves = tree.flatten(done.saved)
    splitters = [
        (_splitter(stage.weights, weights), _splitter(stage.biases, biases))
        for stage, (biases, weights) in zip(stages, settings.layout)
    ]
    run_backward = Taped(functools.partial(_run_backward, job, skeleton, splitters), patience=1)
    intermediates = tuple([list(map(id, leaves)).index(id(tensor)) for tensor in done.saved.intermediates()])
    return Result(done.output, done.norm, tuple(leaves), intermediates, run_backward)


def _wanted(settings: Settings) -> tuple[Wanted, ...]:
    upstream, stages = by_stage(settings.needs_grad, settings.layout)
    wanted = []
    for weights, biases, gamma, beta, factors in stages:
        wanted.append(Wanted(any((upstream, gamma, beta)), any(weights), any(biases), bool(factors)))
        upstream = any(wanted[-1])
    return tuple(wanted)


def _run_backward(
    job: Job,
    skeleton: SavedChain,
    splitters: list[tuple[_Splitter, _Splitter]],  # of each stage's weights, and of its biases
    _static: None,  # `Taped`'s static key. Each forward tape has a backward of its own, so none is needed
    incoming: OutputGrads,
    free: Free | None,
    extras: tuple[Extras, ...],
    *saved: Tensor,
) -> Grads:
    """The gradients, in the order of `Inputs.differentiable`."""
    grads = backward(job, tree.fill(skeleton, saved), incoming, extras, free)
    stages = tuple(
        StageInputs(split_weights(own.weights), split_biases(own.biases), own.gamma, own.beta, own.factors)
        for own, (split_weights, split_biases) in zip(grads.stages, splitters)
    )
    return tuple(Inputs(cast(Tensor, grads.x), stages).differentiable())
