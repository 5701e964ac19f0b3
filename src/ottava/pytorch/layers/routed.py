"""Experts' MLPs on tokens that are routed by index lists, as one chain."""

from torch import Tensor

from ottava.common.functions import Activation
from ottava.kernels.operands import Routes
from ottava.pytorch.functional.permute import by_row
from ottava.pytorch.linear import calls
from ottava.pytorch.linear.chain import Chain, Inputs, Stage, StageInputs


def routed_mlp(
    layers: tuple[calls.Layer, ...],
    x: Tensor,
    routes: Routes,
    weights: Tensor | None,
    linears: tuple[StageInputs, StageInputs],
    activation: Activation,
    transposed: bool = False,
) -> Tensor:
    """For each token of `x`, the sum of its experts' outputs times `weights`, `[tokens, k]`. Without those, the rows.

    The weights scale the activation, so the second linear must then have no bias. The casts or the GEMMs gather
    the tokens, and backward keeps `x` in place of its rows.
    """
    up, down = linears
    assert weights is None or not down.biases
    stages = Stage(activation=activation, saves_input=True, transposed=transposed), Stage(transposed=transposed)
    factors = None if weights is None else by_row(weights, routes)
    inputs = Inputs(x, (StageInputs(up.weights, up.biases, factors=factors), down), routes=routes)
    y = calls.run(layers, Chain(stages, combines=weights is not None), inputs)
    assert isinstance(y, Tensor)
    return y
