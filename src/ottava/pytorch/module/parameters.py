"""Parameters that remember how to initialise themselves.

A *part* is one rank's share of a tensor- or expert-parallel parameter. A *tag* is an attribute that Megatron reads from
a parameter, such as `partition_dim`.
"""

import contextlib
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ottava.kernels.runtime.device import default_device
from ottava.pytorch.module.loading import Loadable
from ottava.pytorch.parallel import rng, shards
from ottava.pytorch.parallel.collectives import Ranks
from ottava.pytorch.parallel.shards import Cut
from ottava.pytorch.runtime.checks import Device, check_float, device_or_default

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


class _Guess(NamedTuple):
    """How a random part was drawn before its layer had a process group, and so before its rank was known."""

    seed: int
    rank: int
    checksum: int  # of the result


class Initialized(Loadable):
    """A module whose `reset_parameters` also works after construction on the meta device.

    It knows which of its parameters are one rank's part, and their tags, which copies and `fully_shard` drop.
    """

    _ranks = Ranks()  # the tensor-parallel ones
    _expert_ranks: Ranks | None = None  # those that share out the experts of a grouped linear

    def __init__(
        self, get_rng_state_tracker: Callable[[], Any] | None = None, rng_tracker_name: str | None = None
    ) -> None:
        super().__init__()
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self._initializers: dict[str, Init] = {}  # this and the next three are by parameter name
        self._tags: dict[str, dict[str, Any]] = {}
        self._cut_dims: dict[str, int] = {}  # for parts: the dimension that is split between the ranks
        self._guesses: dict[str, _Guess] = {}

    def _add_parameter(self, name: str, shape: Sequence[int], place: Placement, init: Init, **tags: Any) -> None:
        values = torch.empty(tuple(shape), device=place.device, dtype=place.dtype)
        self._register(name, nn.Parameter(values), init, tags)

    def _register(self, name: str, parameter: nn.Parameter, init: Init, tags: dict[str, Any]) -> None:
        if not callable(init):
            raise TypeError(f"the init method of {name} is {init!r}; pass a function that fills a tensor")
        vars(parameter).update(tags)
        self.register_parameter(name, parameter)
        self._set_initializer(name, init)
        self._tags[name] = dict(tags)
        mode = getattr(self, "parallel_mode", "implied")
        splits = "partition_dim" in tags or (mode == "column" and name.startswith("bias"))
        if self._ranks.size > 1 and mode is not None and splits:
            self._cut_dims[name] = tags.get("partition_dim", -1)
            shards.watch(self)
        if not parameter.is_meta:
            self._start(name)

    def _set_tag(self, name: str, tag: str, value: bool) -> None:
        setattr(getattr(self, name), tag, value)
        self._tags.setdefault(name, {})[tag] = value

    def _restore_tags(self) -> None:
        for name, tags in self._tags.items():
            if (parameter := self._parameters.get(name)) is not None:
                vars(parameter).update(tags | vars(parameter))

    def _cuts(self) -> dict[str, Cut]:
        """How each parameter that is a part is split between ranks, by name."""
        ranks = self._expert_ranks or self._ranks
        return {name: Cut(ranks, dim) for name, dim in self._cut_dims.items() if name in self._parameters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._restore_tags()
        if self._cut_dims:
            shards.watch(self)

    @property
    def _fsdp_use_orig_params(self) -> bool:
        """`fully_shard` sets this on each module that it manages, which is the only notice that a module gets."""
        return vars(self).get("_uses_orig_params", False)

    @_fsdp_use_orig_params.setter
    def _fsdp_use_orig_params(self, value: bool) -> None:
        self._uses_orig_params = value
        self._follow_fsdp()

    def _follow_fsdp(self) -> None:
        """`fully_shard` has replaced the parameters with shards."""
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
        self, gamma: str, beta: str | None, shape: Sequence[int], place: Placement, zero_centered: bool, partial: bool
    ) -> None:
        """Register a norm's parameters under these names.

        `partial`: each tensor-parallel rank sees only some tokens, so that their gradients must be summed.
        """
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
        """Initialise a parameter. A part gets a seed for its rank, so that parts differ and replicas do not."""
        if name not in self._cut_dims or self._ranks.size == 1 or self.get_rng_state_tracker is not None:
            return self._initialize(name)
        parameter = getattr(self, name)
        if hasattr(parameter, "device_mesh"):  # the first draw into any DTensor gives all ranks the first one's stream
            torch.empty_like(parameter).uniform_()
        seed, rank = rng.draw_seed(parameter.device), _likely_rank(self._ranks)
        self._guesses.pop(name, None)
        if self._initialize_part(name, seed + rank) and not self._ranks.name:
            self._guesses[name] = _Guess(seed, rank, _checksum(parameter))

    def _initialize_part(self, name: str, seed: int) -> bool:
        """Initialise a parameter under `seed`. Returns whether that drew any random numbers."""
        return rng.run_seeded(functools.partial(self._initialize, name), getattr(self, name).device, seed)

    def _initialize(self, name: str) -> None:
        self._fill(name, getattr(self, name))

    @torch.no_grad()
    def _fill(self, name: str, parameter: Tensor) -> None:
        """Run the initializer of `name` on `parameter`, under the user's RNG tracker if there is one."""
        tracker, stream = self.get_rng_state_tracker, filter(None, [self.rng_tracker_name])
        with contextlib.nullcontext() if tracker is None else tracker().fork(*stream):
            result = self._initializers[name](parameter)
        if isinstance(result, Tensor) and result is not parameter:  # it made a tensor in place of filling ours
            parameter.copy_(result)

    def _redraw_wrong_guesses(self) -> None:
        """Once the process group is known, redraw the parts that were drawn for another rank and not written since."""
        while self._guesses and self._ranks.name:
            name, guess = self._guesses.popitem()
            parameter = getattr(self, name)
            if guess.rank != self._ranks.rank and not parameter.is_meta and _checksum(parameter) == guess.checksum:
                self._initialize_part(name, guess.seed + self._ranks.rank)


def _likely_rank(ranks: Ranks) -> int:
    """This tensor-parallel rank. With no process group yet it is a guess: such ranks are nearly always neighbours."""
    if ranks.name or not (dist.is_available() and dist.is_initialized()):
        return ranks.rank
    return dist.get_rank() % ranks.size


def _checksum(parameter: Tensor) -> int:
    """A CRC of the parameter's local values. Moving them, or casting them to BF16, does not change it."""
    local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    return zlib.crc32(local.detach().float().bfloat16().contiguous().view(torch.int16).cpu().numpy().data)


def split_rows(split: Sequence[str] | Mapping[str, int] | None, rows: int) -> dict[str, int]:
    """`parameters_split` as the prefix and row count of each part."""
    if split is None:
        return {"": rows}
    sizes = dict(split) if isinstance(split, Mapping) else {name: rows // len(split) for name in split}
    parts = {f"{name.rstrip('_')}_": size for name, size in sizes.items()}
    if isinstance(split, str) or sum(parts.values()) != rows or min(parts.values()) < 1:
        raise ValueError(f"parameters_split={split!r} must divide the {rows} output features among distinct names")
    return parts
