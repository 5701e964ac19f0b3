"""The activation modules of transformers, as our `Activation`s."""

from torch import nn
from transformers import activations

from ottava.common.functions import ACTIVATIONS, Activation

_GATED: dict[type, Activation] = {
    nn.SiLU: ACTIVATIONS["swiglu"],
    activations.SiLUActivation: ACTIVATIONS["swiglu"],
    activations.GELUTanh: ACTIVATIONS["geglu"],
    activations.NewGELUActivation: ACTIVATIONS["geglu"],
    nn.ReLU: ACTIVATIONS["reglu"],
    activations.ReLUSquaredActivation: ACTIVATIONS["sreglu"],
}


def gated(function: object) -> Activation | None:
    """`function(gate) * up`, if our kernels have this function."""
    return _GATED.get(type(function))
