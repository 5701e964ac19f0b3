"""Parameters that remember how to initialise themselves."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava.pytorch.checks import Device, check_float, device_or_default
from ottava.pytorch.module.loading import Loadable
from ottava.pytorch.parallel import rng, shards
from ottava.pytorch.parallel.collectives import Ranks
from ottava.pytorch.parallel.shards import Cut
from ottava.pytorch.quantization import default_device

Init = Callable[[Tensor], Any]
NORMAL: Init = functools.partial(nn.init.normal_, mean=0.0, std=0.023)


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype


def placement(device: Device, dtype: torch.dtype | None) -> Placement:
    dtype = dtype or torch.get_default_dtype()
    check_float("params_dtype", dtype)
    return Placement(device_or_default(device), dtype)


def sharded(dim: int) -> dict[str, Any]:
    """Megatron's tags for a parameter of which each tensor-parallel rank has a part."""
    return {"tensor_model_parallel": True, "partition_dim": dim, "partition_stride": 1}


class Initialized(Loadable):
    """A module whose `reset_parameters` also works after construction on the meta device.

    It knows which of its parameters are one rank's part, and their tags, which copies and `fully_shard` drop.
    """

    _ranks = Ranks()  # the tensor-parallel ones
    _expert_ranks: Ranks | None = None  # those among which the experts of a grouped linear are dealt

    def __init__(
        self, get_rng_state_tracker: Callable[[], Any] | None = None, rng_tracker_name: str | None = None
    ) -> None:
        super().__init__()
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self._initializers: dict[str, Init] = {}
        self._tags: dict[str, dict[str, Any]] = {}
        self._cut_dims: dict[str, int] = {}
        self._provisional: dict[str, Tensor] = {}  # the first values of parts that were drawn before the rank was known

    def _add_parameter(self, name: str, shape: Sequence[int], place: Placement, init: Init, **tags: Any) -> None:
        self._register(
            name, nn.Parameter(torch.empty(tuple(shape), device=place.device, dtype=place.dtype)), init, tags
        )

    def _register(self, name: str, parameter: nn.Parameter, init: Init, tags: dict[str, Any]) -> None:
        if not callable(init):
            raise TypeError(f"the init method of {name} is {init!r}; pass a function that fills a tensor")
        vars(parameter).update(tags)
        self.register_parameter(name, parameter)
        self._initializers[name], self._tags[name] = init, dict(tags)
        mode = getattr(self, "parallel_mode", "implied")
        if (
            self._ranks.size > 1
            and mode is not None
            and ("partition_dim" in tags or (mode == "column" and name.startswith("bias")))
        ):
            self._cut_dims[name] = tags.get("partition_dim", -1)
            shards.guard_against_ddp()
        if not parameter.is_meta:
            self._start(name)

    def _hold_experts_of(self, ranks: Ranks) -> None:
        self._expert_ranks, self._cut_dims = ranks, dict.fromkeys(self._initializers, 0)
        self._tags = {name: tags | {"allreduce": False} for name, tags in self._tags.items()}
        shards.guard_against_ddp()

    def _restore_tags(self) -> None:
        for name, tags in self._tags.items():
            if (parameter := self._parameters.get(name)) is not None:
                vars(parameter).update(tags | vars(parameter))

    def _cuts(self) -> dict[str, Cut]:
        ranks = self._expert_ranks or self._ranks
        return {name: Cut(ranks, dim) for name, dim in self._cut_dims.items() if name in self._parameters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_tags": {}, "_cut_dims": {}, "_provisional": {}} | state)
        self._restore_tags()
        if self._cut_dims:
            shards.guard_against_ddp()

    @property
    def _fsdp_use_orig_params(self) -> bool:
        """Setting this is all that `fully_shard` does to each module that it manages."""
        return vars(self).get("_uses_orig_params", False)

    @_fsdp_use_orig_params.setter
    def _fsdp_use_orig_params(self, value: bool) -> None:
        self._uses_orig_params = value
        shards.check_fully_sharded(self)
        self._restore_tags()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self._cuts():
            destination[prefix + name] = shards.marked(destination[prefix + name])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in state_dict.keys() & {prefix + name for name in self._parameters}:
            state_dict[key] = shards.unmarked(state_dict[key])  # `assign=True` would keep the mark
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._restore_tags()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """`to_empty` replaces parameters, and would drop their tags."""
        before = dict(self.named_parameters(recurse=False))
        super()._apply(*args, **kwargs)
        for name, parameter in before.items():
            vars(new := getattr(self, name)).update(vars(parameter) | vars(new))
        return self

    def _set_initializer(self, name: str, init: Init) -> None:
        self._initializers[name] = init

    def _add_norm(
        self, names: tuple[str, str | None], shape: Sequence[int], place: Placement, zero_centered: bool, partial: bool
    ) -> None:
        """`partial`: each tensor-parallel rank sees only some tokens, so that their gradients must be summed."""
        gamma, beta = names
        init = nn.init.zeros_ if zero_centered else nn.init.ones_
        self._add_parameter(gamma, shape, place, init, sequence_parallel=partial)
        if beta is not None:
            self._add_parameter(beta, shape, place, nn.init.zeros_, sequence_parallel=partial)

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialise again. Parameters on the meta device are first allocated on the default one."""
        for name in () if defer_init else self._initializers:
            parameter = getattr(self, name)
            if parameter.is_meta:
                allocated = nn.Parameter(torch.empty_like(parameter, device=default_device()), parameter.requires_grad)
                vars(allocated).update(vars(parameter) | vars(allocated))
                setattr(self, name, allocated)
            self._start(name)

    def _start(self, name: str) -> None:
        self._initialize(name)
        if name in self._cuts() and not self._cuts()[name].ranks.name and self.get_rng_state_tracker is None:
            self._provisional[name] = _first_values(getattr(self, name))

    def _initialize(self, name: str) -> None:
        self._fill(name, getattr(self, name))

    @torch.no_grad()
    def _fill(self, name: str, parameter: Tensor) -> None:
        if self.get_rng_state_tracker is not None:
            with self.get_rng_state_tracker().fork(*filter(None, [self.rng_tracker_name])):
                return self._draw(name, parameter)
        # The parts of other ranks are drawn too, and dropped. So under one seed parts differ, and replicas do not.
        ranks = self._ranks if name in self._cut_dims else Ranks()
        for rank in range(ranks.size):
            self._draw(name, parameter if rank == ranks.rank else torch.empty_like(parameter))

    def _draw(self, name: str, parameter: Tensor) -> None:
        result = self._initializers[name](parameter)
        if isinstance(result, Tensor) and result is not parameter:  # it made a tensor in place of filling ours
            parameter.copy_(result)

    @torch.no_grad()
    def _redraw_provisional(self) -> None:
        """Once a layer that was built with `tp_size` alone has its group. Parts that have since been written stay."""
        while self._provisional and self._ranks.name:
            name, drawn = self._provisional.popitem()
            parameter = getattr(self, name)
            untouched = not parameter.is_meta and torch.equal(_first_values(parameter), drawn.to(parameter.dtype))
            if untouched and self._ranks.rank > 0 and len(drawn.unique()) > 1:
                with rng.seeded(parameter.device, hash((self._ranks.rank, *drawn.tolist()))):
                    self._initialize(name)


def _first_values(parameter: Tensor) -> Tensor:
    local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    return local.detach().flatten()[:64].cpu().clone()


def split_rows(split: Sequence[str] | Mapping[str, int] | None, rows: int) -> dict[str, int]:
    """`parameters_split` as the prefix and row count of each part."""
    if split is None:
        return {"": rows}
    sizes = dict(split) if isinstance(split, Mapping) else {name: rows // len(split) for name in split}
    parts = {f"{name.rstrip('_')}_": size for name, size in sizes.items()}
    if isinstance(split, str) or sum(parts.values()) != rows or min(parts.values()) < 1:
        raise ValueError(f"parameters_split={split!r} must divide the {rows} output features among distinct names")
    return parts
