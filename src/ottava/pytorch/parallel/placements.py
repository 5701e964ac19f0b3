"""Reading DTensors: which ranks hold the other parts of a weight, and what FSDP2 has added to its placements."""

from typing import Any, NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from ottava.pytorch.parallel.collectives import Ranks
from ottava.pytorch.runtime import internals

Peers = tuple[Ranks, ...]  # one for each dimension of a mesh that cuts something


class Spread(NamedTuple):
    """The ranks that hold the rest of one linear's tokens, input features and output features.

    Unlike a `Split`, it makes a chain send nothing but amaxes. Whoever cut the tensors sums the results.
    """

    tokens: Peers = ()
    inputs: Peers = ()
    outputs: Peers = ()


def ranks_along(mesh: DeviceMesh, axis: int) -> Ranks:
    return Ranks(mesh.get_group(axis).group_name, mesh.get_local_rank(axis), mesh.size(axis))


def cut_dim(placement: Placement, ndim: int) -> int | None:
    """The dimension that a placement cuts, into runs or in strides. None if it cuts none."""
    dim = getattr(placement, "dim", None)
    return None if dim is None else dim % ndim


def fsdp_axes(module: nn.Module, parameter: DTensor) -> int:
    """How many leading dimensions of a sharded parameter's mesh are FSDP2's: any of replicas, then one that cuts."""
    if not internals.under_fsdp(module):
        return 0
    return next((axis + 1 for axis, each in enumerate(parameter.placements) if not each.is_replicate()), 0)


def only_fsdp_cuts(module: nn.Module, parameter: object) -> bool:
    """Whether this is a shard of FSDP2's, which the module will see as a whole tensor that is no DTensor."""
    return isinstance(parameter, DTensor) and fsdp_axes(module, parameter) == parameter.device_mesh.ndim


def peers_by_dim(module: nn.Module, parameter: Any) -> list[Peers]:
    """For each dimension of a parameter, the ranks that still share it once FSDP2 has gathered its shards."""
    peers: list[Peers] = [()] * parameter.ndim
    if isinstance(parameter, DTensor):
        mesh = parameter.device_mesh
        for axis in range(fsdp_axes(module, parameter), mesh.ndim):
            if (dim := cut_dim(parameter.placements[axis], parameter.ndim)) is not None and mesh.size(axis) > 1:
                peers[dim] += (ranks_along(mesh, axis),)
    return peers


def spread_of(module: nn.Module, weight: Any, transposed: bool = False) -> Spread:
    """How ranks share a module's `weight`, which ends in `[out, in]`, or in `[in, out]` if `transposed`."""
    if not isinstance(weight, DTensor):  # it may have any shape: ZeRO-3 empties it
        return Spread()
    *_, rows, columns = peers_by_dim(module, weight)
    return Spread((), rows, columns) if transposed else Spread((), columns, rows)
