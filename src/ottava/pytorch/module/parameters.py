"""Parameters that remember how to initialise themselves."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava.pytorch.checks import Device, check_float, device_or_default
from ottava.pytorch.module.loading import Loadable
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
    """A module whose `reset_parameters` also works after construction on the meta device."""

    def __init__(
        self, get_rng_state_tracker: Callable[[], Any] | None = None, rng_tracker_name: str | None = None
    ) -> None:
        super().__init__()
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self._initializers: dict[str, Init] = {}

    def add_parameter(self, name: str, shape: Sequence[int], place: Placement, init: Init, **tags: Any) -> None:
        self._register(
            name, nn.Parameter(torch.empty(tuple(shape), device=place.device, dtype=place.dtype)), init, tags
        )

    def _register(self, name: str, parameter: nn.Parameter, init: Init, tags: dict[str, Any]) -> None:
        if not callable(init):
            raise TypeError(f"the init method of {name} is {init!r}; pass a function that fills a tensor")
        vars(parameter).update(tags)
        self.register_parameter(name, parameter)
        self._initializers[name] = init
        if not parameter.is_meta:
            self._initialize(name)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """`to_empty` replaces parameters, and would drop their tags."""
        before = dict(self.named_parameters(recurse=False))
        super()._apply(*args, **kwargs)
        for name, parameter in before.items():
            vars(new := getattr(self, name)).update(vars(parameter) | vars(new))
        return self

    def set_initializer(self, name: str, init: Init) -> None:
        self._initializers[name] = init

    def add_norm(
        self, names: tuple[str, str | None], shape: Sequence[int], place: Placement, zero_centered: bool, partial: bool
    ) -> None:
        """`partial`: each tensor-parallel rank sees only some tokens, so that their gradients must be summed."""
        gamma, beta = names
        init = nn.init.zeros_ if zero_centered else nn.init.ones_
        self.add_parameter(gamma, shape, place, init, sequence_parallel=partial)
        if beta is not None:
            self.add_parameter(beta, shape, place, nn.init.zeros_, sequence_parallel=partial)

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialise again. Parameters on the meta device are first allocated on the default one."""
        for name in () if defer_init else self._initializers:
            parameter = getattr(self, name)
            if parameter.is_meta:
                allocated = nn.Parameter(torch.empty_like(parameter, device=default_device()), parameter.requires_grad)
                vars(allocated).update(vars(parameter) | vars(allocated))
                setattr(self, name, allocated)
            self._initialize(name)

    def _initialize(self, name: str) -> None:
        self._fill(name, getattr(self, name))

    @torch.no_grad()
    def _fill(self, name: str, parameter: Tensor) -> None:
        fork: Any = contextlib.nullcontext()
        if self.get_rng_state_tracker is not None:
            fork = self.get_rng_state_tracker().fork(*filter(None, [self.rng_tracker_name]))
        with fork:
            result = self._initializers[name](parameter)
            if isinstance(result, Tensor) and result is not parameter:  # it made a tensor in place of filling ours
                parameter.copy_(result)


def split_rows(split: Sequence[str] | Mapping[str, int] | None, rows: int) -> dict[str, int]:
    """`parameters_split` as the prefix and row count of each part."""
    if split is None:
        return {"": rows}
    sizes = dict(split) if isinstance(split, Mapping) else {name: rows // len(split) for name in split}
    parts = {f"{name.rstrip('_')}_": size for name, size in sizes.items()}
    if isinstance(split, str) or sum(parts.values()) != rows or min(parts.values()) < 1:
        raise ValueError(f"parameters_split={split!r} must divide the {rows} output features among distinct names")
    return parts
