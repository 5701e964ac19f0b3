"""Styles for `parallelize_module` that also take Ottava's linears. Torch's own take only an `nn.Linear`."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Placement,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
    parallel,
)

from ottava.pytorch.module.linear import LayerNormLinear, Linear
from ottava.pytorch.tensor.quantized import dequantized

_LINEARS = Linear, LayerNormLinear


class ColwiseParallel(parallel.ColwiseParallel):
    """Each rank has some output features. Tokens that come as `Shard(0)` are gathered by the layer, as codes."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, _LINEARS):
            return super()._apply(module, device_mesh)
        return _parallelize(self, module, device_mesh, {"weight": Shard(0), "bias": Shard(0)})


class RowwiseParallel(parallel.RowwiseParallel):
    """Each rank has some input features, and the ranks' outputs are summed."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, _LINEARS):
            return super()._apply(module, device_mesh)
        if isinstance(module, LayerNormLinear):
            raise ValueError("RowwiseParallel would split the features that the norm spans; use ColwiseParallel")
        return _parallelize(self, module, device_mesh, {"weight": Shard(1)})


def _parallelize(style: Any, layer: Linear | LayerNormLinear, mesh: DeviceMesh, cuts: dict[str, Placement]) -> Any:
    """Place the layer's parameters as `cuts` says, replicate the rest, and give its calls the style's layouts."""
    if layer.tp_size > 1 or layer.weight_names != ("weight",):
        raise ValueError(
            f"{type(style).__name__} needs one whole weight; build the layer without tp_group or parameters_split"
        )
    for name, parameter in list(layer.named_parameters(recurse=False)):
        values = dequantized(parameter).detach()  # like FSDP2's shards, the parts are in high precision
        part = distribute_tensor(values, mesh, [cuts.get(name, Replicate())], src_data_rank=style.src_data_rank)
        layer.register_parameter(name, nn.Parameter(part, parameter.requires_grad))
    return distribute_module(layer, mesh, None, functools.partial(_enter, style), functools.partial(_leave, style))


def _enter(style: Any, layer: nn.Module, arguments: tuple[Any, ...], mesh: DeviceMesh) -> Any:
    """The layer itself redistributes its input to fit its weight."""
    x, *others = arguments
    return x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, style.input_layouts), *others


def _leave(style: Any, layer: nn.Module, result: Any, mesh: DeviceMesh) -> Any:
    """A bias or a norm's output that is returned beside `y` keeps its placement."""

    def handed_on(tensor: Tensor) -> Tensor:
        return tensor.to_local() if style.use_local_output and isinstance(tensor, DTensor) else tensor

    y, *others = result if isinstance(result, tuple) else (result,)
    y = handed_on(y.redistribute(placements=style.output_layouts))
    return (y, *map(handed_on, others)) if others else y
