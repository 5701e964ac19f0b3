"""Layers that hand the engine something other than their parameters as they are still compile as one graph."""

import pytest
import torch
from torch import nn

import ottava
import ottava.pytorch as te
from ottava.common import recipe


class Conv1D(nn.Module):
    """Has the name and the `[in, out]` weight of the layer of transformers."""

    __module__ = "transformers.pytorch_utils"

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(16, 32)), nn.Parameter(torch.randn(32))


def transposed(sizes, factors):
    model = nn.Sequential(Conv1D())
    ottava.convert(model, recipe.Float8CurrentScaling(), min_features=16)
    return model, ()


def returned_bias(sizes, factors):
    return te.Linear(16, 32, return_bias=True), ()


def returned_biases(sizes, factors):
    return te.GroupedLinear(2, 16, 32, return_bias=True), (sizes,)


def scaled_biases(sizes, factors):
    return te.ops.GroupedLinear(2, 16, 32, scale_bias=True), (sizes, factors)


@pytest.mark.parametrize("build", [transposed, returned_bias, returned_biases, scaled_biases])
def test_compiles_whole(device, build):
    x, sizes, factors = torch.randn(8, 16, device=device), torch.tensor([3, 5], device=device), torch.rand(8)
    layer, extras = build(sizes, factors.to(device))
    torch.compiler.reset()
    compiled = torch.compile(layer.to(device), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, *extras), layer(x, *extras), rtol=0, atol=0)
