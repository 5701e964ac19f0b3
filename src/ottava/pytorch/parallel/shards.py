"""Parameters of which each rank has its own part, and guards against the tools that would take them for replicas.

A `Cut` says how ranks share a parameter. In a state dict a part is "marked": `torch.distributed.checkpoint` then
refuses it, unless one of Ottava's planners tells it where the part lies in the whole.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ottava.pytorch.parallel.collectives import Ranks
from ottava.pytorch.runtime import internals

_watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the layers that have cuts


class Cut(NamedTuple):
    """Each of `ranks` has an equal part of dimension `dim`."""

    ranks: Ranks
    dim: int
    runs: tuple[int, ...] = ()  # if the part is several runs that are shared apart, as `[gate; up]` is: their lengths


def cuts_of(module: nn.Module) -> dict[str, Cut]:
    """The cuts of the module's own parameters, by name."""
    return module._cuts() if hasattr(type(module), "_cuts") else {}  # type: ignore[operator]


def _refuse(*_: Any) -> NoReturn:
    raise ValueError(
        "the state dict holds one rank's part of a tensor- or expert-parallel parameter, which a distributed "
        "checkpoint would take for the whole; pass planner=SavePlanner(model) or LoadPlanner(model), from "
        "ottava, also for the optimizer's state"
    )


class LocalPart(Tensor):
    """An ordinary tensor that `torch.distributed.checkpoint` refuses. So are its copies, but no other results."""

    # As for a parameter, this hook is switched off, so that operations return plain tensors.
    __torch_function__ = nn.Parameter.__torch_function__
    __create_write_items__ = __create_chunk_list__ = _refuse

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unmarked(self).__reduce_ex__(protocol)


def _keeping_mark(method: Callable[..., Any]) -> Callable[..., Any]:
    """`method`, changed to mark the copy that it returns."""

    def copy(self: LocalPart, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        return marked(result) if isinstance(result, Tensor) else result  # `type()` gives a name

    return copy


for _method in (
    *("clone", "contiguous", "detach", "to", "cpu", "cuda", "pin_memory"),
    *("bfloat16", "half", "float", "double", "type", "type_as"),
    "new_empty",  # this is how `deepcopy` and `async_save` begin a copy
):
    setattr(LocalPart, _method, _keeping_mark(getattr(Tensor, _method)))


def marked(part: Tensor) -> Any:
    """`part`, a state dict's own alias of a parameter, such that a distributed checkpoint refuses it."""
    if type(part) is Tensor:
        return part.as_subclass(LocalPart)
    if hasattr(part, "device_mesh"):  # from `fully_shard`. A DTensor asks its local tensor how to be saved
        internals.replace_local_tensor(part, marked)
    elif not isinstance(part, LocalPart):  # quantized tensors and their shards do not pickle their attributes
        vars(part).update(__create_write_items__=_refuse, __create_chunk_list__=_refuse)
    return part


def is_marked(part: Tensor) -> bool:
    return getattr(part, "__create_chunk_list__", None) is _refuse or isinstance(part, LocalPart)


def unmarked(part: Tensor) -> Tensor:
    return part.as_subclass(Tensor) if isinstance(part, LocalPart) else part


def check_replicas(wrapper: str, group: Any, name: str, cut: Cut, cure: str) -> None:
    """Refuse `wrapper`, such as DDP, unless all ranks of its process `group` hold the same part of the parameter."""
    if cut.ranks.name:
        sharing = dist.get_process_group_ranks(internals.process_group(cut.ranks.name))
        mixes = len(set(sharing) & set(dist.get_process_group_ranks(group))) > 1
    else:
        mixes = group.size() * cut.ranks.size > dist.get_world_size() and group.size() > 1
    if mixes:
        raise ValueError(f"{wrapper} spans ranks that hold different parts of {name}, and would mix them; {cure}")


def watch(layer: nn.Module) -> None:
    """Guard the layer's parts against DDP, and their optimizer state against a plain distributed checkpoint."""
    _watched.add(layer)
    _install_hooks()


@functools.cache
def _install_hooks() -> None:
    # DDP asks a model nothing. But it registers the model as its child before it broadcasts the first rank's.
    nn.modules.module.register_module_module_registration_hook(_check_ddp)
    register_optimizer_step_pre_hook(_meet_optimizer)  # `get_state_dict` takes a step if there is no state yet


class _Part(NamedTuple):
    name: str
    parameter: Tensor
    cut: Cut


def _living_parts() -> Iterator[_Part]:
    for layer in list(_watched):
        for name, cut in cuts_of(layer).items():
            yield _Part(f"{type(layer).__name__}.{name}", getattr(layer, name), cut)


def _meet_optimizer(optimizer: Optimizer, *_: object) -> None:
    if "_ottava_marks_parts" not in vars(optimizer):
        _hook_optimizer(optimizer)


@torch.compiler.disable
def _hook_optimizer(optimizer: Optimizer) -> None:
    vars(optimizer)["_ottava_marks_parts"] = True
    optimizer.register_state_dict_post_hook(_mark_state)
    optimizer.register_load_state_dict_post_hook(_unmark_state)
    _unmark_state(optimizer)


def _mark_state(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    """In `packed`, an optimizer's state dict, mark the state of each parameter that is cut."""
    parts = {id(part.parameter) for part in _living_parts()}
    indices, parameters = (
        itertools.chain.from_iterable(group["params"] for group in groups)
        for groups in (packed["param_groups"], optimizer.param_groups)
    )
    for index, parameter in zip(indices, parameters):
        if id(parameter) in parts and isinstance(state := packed["state"].get(index), dict):
            packed["state"][index] = {  # a new dict, since torch hands out the optimizer's own
                field: marked(value.detach()) if isinstance(value, Tensor) and value.ndim else value
                for field, value in state.items()
            }


def _unmark_state(optimizer: Optimizer) -> None:
    """Unmark the optimizer's own state, since torch keeps the very tensors that it is given to load."""
    for state in optimizer.state.values():
        if isinstance(state, dict):
            state.update({field: unmarked(value) for field, value in state.items() if isinstance(value, LocalPart)})


def _check_ddp(parent: nn.Module, _name: str, model: nn.Module | None) -> None:
    if not isinstance(parent, nn.parallel.DistributedDataParallel) or model is None:
        return
    cure = (
        "pass a process_group of ranks that hold the same parts, or name these parameters in "
        "DistributedDataParallel._set_params_and_buffers_to_ignore_for_model and reduce their gradients yourself"
    )
    managed = {id(parameter) for parameter in internals.ddp_parameters(parent)}
    for part in _living_parts():  # `replicate` gives DDP a bare list of parameters, so `model` may not hold the layers
        if id(part.parameter) in managed:
            check_replicas("DistributedDataParallel", parent.process_group, part.name, part.cut, cure)


def check_fully_sharded(layer: nn.Module) -> None:
    for name, cut in cuts_of(layer).items():
        mesh = getattr(getattr(layer, name), "device_mesh", None)
        for group in () if mesh is None else mesh.get_all_groups():
            cure = "build the model again, and give this layer a mesh of ranks that hold the same parts"
            check_replicas("fully_shard", group, f"{type(layer).__name__}.{name}", cut, cure)
