"""A chain on DTensors: unwrap them, run it on this rank's parts, and wrap the result.

Each dimension of the mesh is looked at on its own, and gives the ranks along it one of these roles:

    role      weight     input                  output         gradient of the input, of the weight
    replica   Replicate  Replicate              Replicate      Replicate, Replicate
    tokens    Replicate  Shard of tokens        the same       the same, Partial
    column    Shard(0)   Replicate              Shard(-1)      Partial, Shard(0)
    sequence  Shard(0)   Shard(0), on one axis  Shard(-1)      Shard(0), Shard(0)
    row       Shard(1)   Shard(-1)              Partial        Shard(-1), Shard(1)

Any other input is first redistributed to fit the weight. As for torch's own linear, whoever takes a partial result sums
it. Only `sequence` moves tokens in the chain, where they travel as codes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ottava.common.formats import ceil_div
from ottava.pytorch.linear.chain import Chain, Inputs, StageInputs
from ottava.pytorch.linear.node import Outputs
from ottava.pytorch.parallel.placements import Peers, Spread, ranks_along
from ottava.pytorch.parallel.tensor import Split


class _Axis(NamedTuple):
    """The placements along one dimension of the mesh."""

    x: Placement
    x_grad: Placement
    output: Placement
    weight: Placement
    weight_grad: Placement
    bias: Placement
    bias_grad: Placement
    norm_grad: Placement  # of a norm's parameters, which are replicated


def _axis(role: str, x: Placement, last: int) -> _Axis:
    """`x` is the input's placement as it comes, and `last` its dimension of features."""
    whole, partial, outputs = Replicate(), Partial(), Shard(0)
    if role == "replica":
        return _Axis(whole, whole, whole, whole, whole, whole, whole, whole)
    if role == "tokens":
        return _Axis(x, x, x, whole, partial, whole, partial, partial)
    if role == "column":
        return _Axis(whole, partial, Shard(last), outputs, outputs, outputs, outputs, partial)
    if role == "sequence":
        return _Axis(x, x, Shard(last), outputs, outputs, outputs, outputs, partial)
    return _Axis(Shard(last), Shard(last), partial, Shard(1), Shard(1), whole, whole, whole)


def _run_of(placement: Placement, ndim: int) -> int | None:
    """The dimension of which each rank has one run. None for any other placement, strided shards included."""
    return placement.dim % ndim if type(placement) is Shard else None


def _role(x: DTensor, weight: DTensor, axis: int) -> str:
    mesh, placement = x.device_mesh, weight.placements[axis]
    tokens, features = _run_of(x.placements[axis], x.ndim), _run_of(placement, weight.ndim)
    if placement.is_replicate():
        return "replica" if tokens is None or tokens == x.ndim - 1 else "tokens"
    if features is None:
        raise ValueError(f"the weight is placed as {placement!r}; redistribute it to Shard(0), Shard(1) or Replicate()")
    size, ranks = weight.shape[features], mesh.size(axis)
    if ceil_div(size, ranks) * (ranks - 1) >= size:
        raise ValueError(f"the weight's {size} features leave some of {ranks} ranks with none; shard it over fewer")
    if features == 1:
        return "row"
    gathers = mesh.ndim == 1 and ranks > 1 and tokens == 0 and x.ndim > 1 and x.shape[0] % ranks == 0
    return "sequence" if gathers else "column"


def _common_mesh(x: Tensor, parameters: Sequence[Tensor | None]) -> DeviceMesh:
    if not isinstance(x, DTensor):
        raise TypeError(
            "the layer's parameters are DTensors but its input is not; wrap the input with DTensor.from_local, or "
            "under fully_shard call the module that was sharded"
        )
    for parameter in parameters:
        if parameter is not None and not isinstance(parameter, DTensor):
            raise TypeError(
                "the input is a DTensor but a parameter of the layer is not; distribute the layer with "
                "parallelize_module or distribute_module, or pass the input's to_local()"
            )
        if parameter is not None and parameter.device_mesh != x.device_mesh:
            raise ValueError(
                f"the input is on {x.device_mesh} but a parameter is on {parameter.device_mesh}; put them on one mesh"
            )
    return x.device_mesh


def _check(chain: Chain, inputs: Inputs, roles: list[str]) -> None:
    """Refuse the chains whose local results are no parts of the whole one."""
    first, tensors = chain.stages[0], inputs.stages[0]
    if chain.split is not None:
        raise ValueError("a layer with a tp_group holds its own parts, and takes no DTensor; build it without one")
    if chain.quantized_output or chain.quantized_grad:
        raise ValueError("fp8_output and fp8_grad cannot give a DTensor; leave them False")
    weights: Any = [weight for stage in inputs.stages for weight in stage.weights]
    cut = any(not placement.is_replicate() for weight in weights for placement in weight.placements)
    if cut and (len(weights) > 1 or first.activation is not None):
        raise ValueError(
            "a layer with several weights or an activation needs them as Replicate(); shard separate linears, or "
            "build it with a tp_group"
        )
    if tensors.gamma is not None and "row" in roles:
        raise ValueError("Shard(1) would split the features that the norm spans; place the weight as Shard(0)")
    if chain.returns_norm and "column" in roles:
        raise ValueError("return_layernorm_output needs a replicated weight; use a norm and a linear apart")


def _unwrap(tensor: Any, placements: list[Placement], grad_placements: list[Placement]) -> Any:
    if tensor is None:
        return None
    if list(tensor.placements) != placements:
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local(grad_placements=grad_placements)


def _wrap(local: Tensor, mesh: DeviceMesh, placements: list[Placement], shape: Sequence[int]) -> Tensor:
    """The whole shape is given, since the ranks' parts may differ in size."""
    strides = [1]
    for size in shape[:0:-1]:
        strides = [strides[0] * size, *strides]
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=torch.Size(shape), stride=tuple(strides))


def _local_stage(stage: StageInputs, axes: list[_Axis], adds_bias: bool) -> StageInputs:
    weights = [_unwrap(each, [a.weight for a in axes], [a.weight_grad for a in axes]) for each in stage.weights]
    biases = [_unwrap(each, [a.bias for a in axes], [a.bias_grad for a in axes]) for each in stage.biases]
    if not adds_bias:  # zeros, through which the bias still gets its whole gradient
        biases = [bias - bias.detach() for bias in biases]
    whole: list[Placement] = [Replicate()] * len(axes)
    gamma, beta = [_unwrap(each, whole, [a.norm_grad for a in axes]) for each in (stage.gamma, stage.beta)]
    return StageInputs(tuple(weights), tuple(biases), gamma, beta)


def _peers(mesh: DeviceMesh, roles: list[str], *wanted: str) -> Peers:
    return tuple([ranks_along(mesh, axis) for axis, role in enumerate(roles) if role in wanted and mesh.size(axis) > 1])


def run(chain: Chain, inputs: Inputs, run_local: Callable[[Chain, Inputs], Outputs]) -> Outputs:
    """The result of a dense chain on DTensors, from `run_local` on this rank's parts."""
    x: Any = inputs.x
    weight: Any = inputs.stages[0].weights[0]
    mesh = _common_mesh(x, inputs.differentiable()[1:])
    if x.shape[-1:] != weight.shape[-1:]:
        raise ValueError(f"the input has shape {tuple(x.shape)}, but this layer needs (..., {weight.shape[-1]})")
    roles = [_role(x, weight, axis) for axis in range(mesh.ndim)]
    _check(chain, inputs, roles)
    axes = [_axis(role, placement, x.ndim - 1) for role, placement in zip(roles, x.placements)]

    rows, columns = _peers(mesh, roles, "row"), _peers(mesh, roles, "column", "sequence")
    spreads = (Spread(_peers(mesh, roles, "tokens"), rows, columns),) * len(chain.stages)
    split = Split(columns[0], column=True, sequence=True) if "sequence" in roles else None
    adds_bias = all(ranks.rank == 0 for ranks in rows)  # once, in a sum over ranks
    stages = tuple([_local_stage(stage, axes, adds_bias) for stage in inputs.stages])
    local = Inputs(_unwrap(x, [a.x for a in axes], [a.x_grad for a in axes]), stages)
    result = run_local(Chain(chain.stages, split, chain.returns_norm, spreads=spreads), local)

    y = result[0] if isinstance(result, tuple) else result
    features = weight.shape[0] if columns else y.shape[-1]
    y = _wrap(y, mesh, [a.output for a in axes], (*x.shape[:-1], features))
    return (y, _wrap(result[1], mesh, [a.x for a in axes], x.shape)) if isinstance(result, tuple) else y


def run_norm(x: Any, gamma: Tensor, beta: Tensor | None, run_local: Callable[..., Tensor]) -> Tensor:
    """A norm on DTensors, from `run_local(x, gamma, beta)`. Ranks keep their own tokens, and get all features."""
    mesh = _common_mesh(x, (gamma, beta))
    axes = []
    for placement in x.placements:
        dim = _run_of(placement, x.ndim)
        axes.append(_axis("replica" if dim is None or dim >= x.ndim - gamma.ndim else "tokens", placement, x.ndim - 1))
    local, placements = _local_stage(StageInputs((), (), gamma, beta), axes, True), [a.x for a in axes]
    y = run_local(_unwrap(x, placements, placements), local.gamma, local.beta)
    return _wrap(y, mesh, placements, x.shape)
