"""How `ottava train` lies across ranks: one mesh, on which each parameter is sharded along one axis at most.

Every rank has its own tokens, even among tensor-parallel ones. So a gradient is summed along each axis on which its
parameter is replicated, and that is the whole rule.
"""

import argparse
import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ottava.cli.options import AXES, Preset, UsageError
from ottava.common import settings
from ottava.pytorch.distributed import shard_tokens

IGNORED = -100
_BATCH = ("dp", "ep", "tp")  # the axes that split the batch; `cp` splits each window


class Mesh:
    """Without a device mesh, one process."""

    def __init__(self, devices: DeviceMesh | None = None) -> None:
        self.devices = devices
        self.sizes = {axis: 1 if devices is None else devices[axis].size() for axis in AXES}
        self.groups = {axis: devices.get_group(axis) for axis in AXES if devices and self.sizes[axis] > 1}
        self.rank, self.size = (0, 1) if devices is None else (devices.get_rank(), devices.size())

    def part(self, x: Tensor, axis: str | None, dim: int = 0) -> Tensor:
        return x.chunk(self.sizes[axis], dim)[self.groups[axis].rank()] if axis in self.groups else x

    def share(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's inputs and targets. A short batch is filled up with windows that count for nothing."""
        if self.devices is None:
            return windows[:, :-1], windows[:, 1:]
        missing = -len(windows) % math.prod(self.sizes[axis] for axis in _BATCH)
        filled = F.pad(windows, (0, 0, 0, missing), value=IGNORED)
        for axis in _BATCH:
            filled = self.part(filled, axis)
        inputs, targets = (shard_tokens(x, self.groups.get("cp"), 1) for x in (filled[:, :-1], filled[:, 1:]))
        return inputs.clamp_min(0), targets

    def total(self, x: Tensor) -> Tensor:
        if self.devices is not None:
            dist.all_reduce(x)
        return x

    def sharding(self, name: str, parameter: Any) -> tuple[str | None, int]:
        """The axis along which a parameter is sharded, and the dimension of its `stacked` form."""
        if ".experts." in name:
            return "ep", 0
        if ".moe." in name or not getattr(parameter, "tensor_model_parallel", False):
            return None, 0
        return "tp", parameter.partition_dim + name.endswith("fc1_weight")

    @staticmethod
    def stacked(name: str, x: Tensor) -> Tensor:
        """Each rank has a part of the gate, and the same part of what it multiplies."""
        return x.unflatten(0, (2, -1)) if name.endswith("fc1_weight") else x

    @torch.no_grad()
    def take_parts(self, model: nn.Module, whole: nn.Module) -> None:
        for (name, own), full in zip(model.named_parameters(), whole.parameters()):
            axis, dim = self.sharding(name, own)
            self.stacked(name, own).copy_(self.part(self.stacked(name, full), axis, dim))

    def reduce_gradients(self, model: nn.Module) -> Tensor:
        """Returns the norm of the whole model's gradient."""
        buckets: dict[str | None, list[Any]] = defaultdict(list)
        squares = []
        for name, parameter in model.named_parameters():
            buckets[self.sharding(name, parameter)[0] if self.groups else None].append(parameter.grad)
        for sharded, grads in buckets.items():
            if replicas := [group for axis, group in self.groups.items() if axis != sharded]:
                flat = torch.cat([grad.flatten() for grad in grads])
                for group in replicas:
                    dist.all_reduce(flat, group=group)
                torch._foreach_copy_([grad.view(-1) for grad in grads], flat.split([grad.numel() for grad in grads]))
            squares.append(nn.utils.get_total_norm(grads).square())
            if sharded in self.groups:
                dist.all_reduce(squares[-1], group=self.groups[sharded])
        return torch.stack(squares).sum().sqrt()


@contextlib.contextmanager
def joined(sizes: dict[str, int]) -> Iterator[Mesh]:
    """The ranks that torchrun started. Each of them has found any bad flag on its own, before they meet."""
    world = math.prod(sizes.values())
    with contextlib.ExitStack() as stack:
        if world > 1 and not dist.is_initialized():
            dist.init_process_group(_claim_device())
            stack.callback(dist.destroy_process_group)
        kind = "cuda" if torch.cuda.is_available() else "cpu"
        yield Mesh(_device_mesh(kind, sizes) if world > 1 else None)


def _device_mesh(kind: str, sizes: dict[str, int]) -> DeviceMesh:
    """Left to itself, a mesh of GPUs would switch from gloo to NCCL."""
    backends: Any = dict.fromkeys(AXES, dist.get_backend())
    return init_device_mesh(kind, tuple(sizes.values()), mesh_dim_names=AXES, backend_override=backends)


def _claim_device() -> str:
    """Returns the backend. NCCL needs a GPU for each rank."""
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(settings.launcher("LOCAL_RANK", 0) % gpus)
    return "nccl" if gpus >= settings.launcher("LOCAL_WORLD_SIZE", 1) else "gloo"


def axis_sizes(arguments: argparse.Namespace) -> dict[str, int]:
    """The ranks along each axis, which together are all that were started."""
    world = dist.get_world_size() if dist.is_initialized() else settings.launcher("WORLD_SIZE", 1)
    sizes = {axis: getattr(arguments, axis) for axis in AXES}
    sizes["dp"] = sizes["dp"] or max(1, world // (sizes["ep"] * sizes["cp"] * sizes["tp"]))
    if (needed := math.prod(sizes.values())) != world:
        cure = f"start it with `torchrun --nproc-per-node {needed} -m ottava train`"
        raise UsageError(f"{_flags(sizes)} needs {needed} ranks, not {world}; {cure}")
    return sizes


def _flags(sizes: dict[str, int]) -> str:
    return " ".join(f"--{axis} {size}" for axis, size in sizes.items())


def checked_sizes(arguments: argparse.Namespace, preset: Preset) -> dict[str, int]:
    """`axis_sizes`, if they fit this preset."""
    sizes = axis_sizes(arguments)
    if sizes["ep"] > 1 and not preset.experts:
        raise UsageError(f"--ep {sizes['ep']} has no experts to share; use --size moe")
    for count, what, cut, name in (
        (preset.batch, "windows in a batch", math.prod(sizes[axis] for axis in _BATCH), "--dp times --ep times --tp"),
        (preset.context, "tokens in a window", 2 * sizes["cp"], "twice --cp"),
        (preset.heads // 2, "key heads", sizes["tp"], "--tp"),
        (preset.experts, "experts", sizes["ep"], "--ep"),
    ):
        if count % cut:
            raise UsageError(f"{_flags(sizes)} does not fit this size; {name} must divide its {count} {what}")
    return sizes
