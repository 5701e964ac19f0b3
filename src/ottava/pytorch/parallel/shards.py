"""Parameters of which each rank has its own part, and guards against the tools that would take them for replicas."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ottava.pytorch import internals
from ottava.pytorch.parallel.collectives import Ranks


class Cut(NamedTuple):
    """Each of `ranks` has an equal part of dimension `dim`."""

    ranks: Ranks
    dim: int
    runs: tuple[int, ...] = ()  # if the part is several runs that are shared apart, as `[gate; up]` is: their lengths


def cuts_of(module: nn.Module) -> dict[str, Cut]:
    """Of the module's own parameters, by name."""
    return module._cuts() if hasattr(type(module), "_cuts") else {}  # type: ignore[operator]


def _refuse(*_: Any) -> NoReturn:
    raise ValueError(
        "the state dict holds one rank's part of a tensor- or expert-parallel parameter, which a distributed "
        "checkpoint would take for the whole; pass planner=SavePlanner(model) or LoadPlanner(model), from "
        "ottava.pytorch.planners, also for the optimizer's state"
    )


def _keeping_mark(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda self, *args, **kwargs: marked(method(self, *args, **kwargs))


class LocalPart(Tensor):
    """An ordinary tensor that `torch.distributed.checkpoint` refuses. So are its copies, but no other results."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __create_write_items__ = __create_chunk_list__ = _refuse
    clone = _keeping_mark(Tensor.clone)
    contiguous = _keeping_mark(Tensor.contiguous)
    cpu = _keeping_mark(Tensor.cpu)
    detach = _keeping_mark(Tensor.detach)
    new_empty = _keeping_mark(Tensor.new_empty)  # this is how `deepcopy` and `async_save` begin a copy
    to = _keeping_mark(Tensor.to)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unmarked(self).__reduce_ex__(protocol)


def marked(part: Tensor) -> Any:
    """`part`, a state dict's own alias of a parameter, such that a distributed checkpoint refuses it."""
    if type(part) is Tensor:
        return part.as_subclass(LocalPart)
    if hasattr(part, "device_mesh"):  # from `fully_shard`. A DTensor asks its local tensor how to be saved
        part._local_tensor = marked(part._local_tensor)  # type: ignore[attr-defined]
    elif not isinstance(part, LocalPart):  # quantized tensors and their shards do not pickle their attributes
        vars(part).update(__create_write_items__=_refuse, __create_chunk_list__=_refuse)
    return part


def is_marked(part: Tensor) -> bool:
    return getattr(part, "__create_chunk_list__", None) is _refuse or isinstance(part, LocalPart)


def unmarked(part: Tensor) -> Tensor:
    return part.as_subclass(Tensor) if isinstance(part, LocalPart) else part


def check_replicas(wrapper: str, group: Any, name: str, cut: Cut, cure: str) -> None:
    """All ranks of `group` must hold the same part of the parameter."""
    if cut.ranks.name:
        sharing = dist.get_process_group_ranks(internals.process_group(cut.ranks.name))
        mixes = len(set(sharing) & set(dist.get_process_group_ranks(group))) > 1
    else:
        mixes = group.size() * cut.ranks.size > dist.get_world_size() and group.size() > 1
    if mixes:
        raise ValueError(f"{wrapper} spans ranks that hold different parts of {name}, and would mix them; {cure}")


@functools.cache
def guard_against_ddp() -> None:
    """DDP asks a model nothing. But it registers the model as its child before it broadcasts the first rank's."""
    nn.modules.module.register_module_module_registration_hook(_check_ddp)


def _check_ddp(parent: nn.Module, _name: str, model: nn.Module | None) -> None:
    if not isinstance(parent, nn.parallel.DistributedDataParallel) or model is None:
        return
    cure = (
        "pass a process_group of ranks that hold the same parts, or name these parameters in "
        "DistributedDataParallel._set_params_and_buffers_to_ignore_for_model and reduce their gradients yourself"
    )
    managed = {id(parameter) for parameter in parent._module_parameters}
    for prefix, layer in model.named_modules():
        for name, cut in cuts_of(layer).items():
            if id(getattr(layer, name)) in managed:
                check_replicas(
                    "DistributedDataParallel", parent.process_group, f"{prefix}.{name}".lstrip("."), cut, cure
                )


def check_fully_sharded(layer: nn.Module) -> None:
    for name, cut in cuts_of(layer).items():
        mesh = getattr(getattr(layer, name), "device_mesh", None)
        for group in () if mesh is None else mesh.get_all_groups():
            cure = "build the model again, and give this layer a mesh of ranks that hold the same parts"
            check_replicas("fully_shard", group, f"{type(layer).__name__}.{name}", cut, cure)
