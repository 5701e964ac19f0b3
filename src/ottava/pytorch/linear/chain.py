"""What a layer asks the engine to compute: a chain of stages, each a linear with what precedes and follows it."""

from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from ottava.common.functions import Activation, Norm
from ottava.kernels.operands import Routes
from ottava.pytorch.parallel.placements import Spread
from ottava.pytorch.parallel.tensor import Split


class Stage(NamedTuple):
    """`activation(norm(x) @ weight.T + bias)`. The norm is computed by the cast of the GEMM's input, and the activation
    by the next stage's cast or by the GEMM's epilogue.
    """

    norm: Norm | None = None
    activation: Activation | None = None
    saves_input: bool = False  # keep the high-precision input, and cast it again in backward
    transposed: bool = False  # the weight is stored `[in, out]`, and so is its gradient


class Chain(NamedTuple):
    """Any number of stages, of which each takes the output of the one before. It holds no tensor."""

    stages: tuple[Stage, ...] = (Stage(),)
    split: Split | None = None  # under tensor parallelism
    returns_norm: bool = False  # the first stage's norm is a second output
    quantized_output: bool = False
    quantized_grad: bool = False  # return the input's gradient as a `QuantizedTensor`
    combines: bool = False  # with `Inputs.routes`, the output is the sum of each token's rows, and not the rows
    returns_input: bool = False  # `x` is a second output, for a residual. The first norm's kernel adds its gradient
    spreads: tuple[Spread, ...] = ()  # for each stage, if its tensors are this rank's parts of DTensors

    def spread_over(self, spreads: tuple[Spread, ...]) -> "Chain":
        """`_replace(spreads=spreads)`, in a form whose result torch 2.11 can put in a compiled graph."""
        return Chain(*self[:-1], spreads)


class StageInputs(NamedTuple):
    """The tensors of one stage. Weights and biases may be split over several tensors, such as one for each expert."""

    weights: tuple[Tensor, ...]  # `[out, in]` each, or one of `[experts, out, in]`
    biases: tuple[Tensor, ...] = ()  # `[out]` each, or one of `[experts, out]`
    gamma: Tensor | None = None  # of the norm, `[in]`
    beta: Tensor | None = None
    factors: Tensor | None = None  # `[rows]`: router probabilities, which scale the activation's rows; experts only


class Inputs(NamedTuple):
    """The tensors of a chain."""

    x: Tensor  # `[..., in]`
    stages: tuple[StageInputs, ...]
    sizes: Tensor | None = None  # `[experts]`: how many rows of `x` each expert gets. None is a dense layer
    out: Tensor | None = None  # the caller's buffer for the output, as a matrix
    dgrad_out: Tensor | None = None  # and for the gradient of `x`
    routes: Routes | None = None  # `x` is `[tokens, in]`, from which the first cast or GEMM gathers the experts' rows
    residual: Tensor | None = None  # is added to the output, by the last GEMM. `linear/residuals.py` sets it

    def differentiable(self) -> list[Tensor | None]:
        """All but `residual` that may get a gradient: `x`, then each stage's factors, gamma, beta, biases, weights.

        Only this and its inverse, `by_stage`, know that order.
        """
        flat: list[Tensor | None] = [self.x]
        for weights, biases, gamma, beta, factors in self.stages:
            flat += factors, gamma, beta, *biases, *weights
        return flat

    def layout(self) -> "Layout":
        return tuple([(len(stage.biases), len(stage.weights)) for stage in self.stages])


Layout = tuple[tuple[int, int], ...]  # each stage's (bias count, weight count); plain pairs, built on every call


def by_stage(flat: Iterable[Any], layout: Layout) -> tuple[Any, tuple[StageInputs, ...]]:
    """Regroup a flat list in the order of `Inputs.differentiable`, of tensors, flags or indices, as (x, stages)."""
    items, stages = iter(flat), []
    x = next(items)
    for bias_count, weight_count in layout:
        factors, gamma, beta = islice(items, 3)
        biases, weights = tuple(islice(items, bias_count)), tuple(islice(items, weight_count))
        stages.append(StageInputs(weights, biases, gamma, beta, factors))
    return x, tuple(stages)
