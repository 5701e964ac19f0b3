"""`GroupedLinear`, and what it shares with the fusible op of that name."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ottava.common.plan import HIGH_PRECISION
from ottava.pytorch.checks import Device, check_choice, check_sizes, compute_dtype
from ottava.pytorch.functional import grouped_cast
from ottava.pytorch.functional.grouped_linear import side_by_side
from ottava.pytorch.module import calls
from ottava.pytorch.module.base import TransformerEngineBaseModule
from ottava.pytorch.module.parameters import NORMAL, Init, Placement, placement
from ottava.pytorch.module.settings import ConfiguredGemm, Names
from ottava.pytorch.moe import experts
from ottava.pytorch.moe.experts import Bank, Inputs
from ottava.pytorch.moe.passes import Chain

Sizes = Sequence[int] | Tensor


class ExpertLinears(ConfiguredGemm, TransformerEngineBaseModule):
    """One linear for each expert, as parameters `weight0`, `weight1`, ... or as one `weight`; biases likewise.

    Separate parameters are kept side by side in one buffer, so that the kernels see a single matrix.
    """

    _built_from: ClassVar[Names] = ("single_grouped_weight", "single_grouped_bias")
    _engine = experts
    _module_type = "grouped_linear"

    def _add_experts(
        self,
        shape: tuple[int, int, int],
        bias: bool,
        single: tuple[bool, bool],
        place: Placement,
        init: Init,
        **tags: Any,
    ) -> None:
        self.num_gemms, self.out_features, self.in_features = shape
        self.use_bias, (self.single_grouped_weight, self.single_grouped_bias) = bias, single
        waits = {"skip_backward_post_hook": True} if self.delay_wgrad_compute else {}
        weights = self._add_parts("weight", shape, single[0], place, init, tags | waits)
        biases = self._add_parts("bias", shape[:2], single[1], place, nn.init.zeros_, {}) if bias else ()
        for name in () if bias else self._part_names("bias", single[1]):
            setattr(self, name, torch.empty(0, device=place.device, dtype=place.dtype))
        self._names.append((weights, biases))
        self._follow_parameters()

    def _part_names(self, stem: str, single: bool) -> tuple[str, ...]:
        return (stem,) if single else tuple(f"{stem}{index}" for index in range(self.num_gemms))

    def _add_parts(
        self, stem: str, shape: tuple[int, ...], single: bool, place: Placement, init: Init, tags: dict[str, Any]
    ) -> tuple[str, ...]:
        names, add = self._part_names(stem, single), self._add_weight if stem == "weight" else self._add_parameter
        for name in names:
            add(name, shape if single else shape[1:], place, _EachExpert(init) if single else init, **tags)
        return names

    def _follow_parameters(self) -> None:
        super()._follow_parameters()
        self._lay_side_by_side(everywhere=False)

    def _lay_side_by_side(self, everywhere: bool) -> None:
        """A parameter inside a larger buffer was put there on purpose, as by Megatron's DDP, and normally stays."""
        for names in filter(None, self._names[0]):
            parts = self._parts(names)
            alike = {(type(p), p.device, p.dtype) for p in parts} == {(nn.Parameter, parts[0].device, parts[0].dtype)}
            if not alike or parts[0].is_meta or side_by_side(parts) is not None:
                continue
            if everywhere or all(p.untyped_storage().nbytes() == p.nbytes for p in parts):
                for part, view in zip(parts, torch.stack([p.detach() for p in parts])):
                    part.data = view

    def _set_initializer(self, name: str, init: Init) -> None:
        super()._set_initializer(name, _EachExpert(init) if name in ("weight", "bias") else init)

    def _shard(self, init: Init, rank: int, ranks: int) -> None:
        """Make this the share of one expert-parallel rank. `allreduce` is Megatron's tag for that."""
        super()._set_initializer("weight", _EachExpert(init, rank, ranks))
        for parameter in self.parameters():
            parameter.allreduce = False  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._lay_side_by_side(everywhere=True)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Either form of the parameters loads from the other."""
        for stem, single in (("weight", self.single_grouped_weight), ("bias", self.single_grouped_bias)):
            whole, parts = prefix + stem, [prefix + name for name in self._part_names(stem, False)]
            if single and whole not in state_dict and all(key in state_dict for key in parts):
                state_dict[whole] = torch.stack([state_dict.pop(key) for key in parts])
            elif not single and whole in state_dict and len(state_dict[whole]) == len(parts):
                state_dict.update(zip(parts, state_dict.pop(whole).unbind()))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _bank(self, with_bias: bool = True) -> Bank:
        weights, biases = self._names[0]
        return Bank(self._parts(weights), self._parts(biases if with_bias else ()))

    def _parts(self, names: tuple[str, ...]) -> tuple[Tensor, ...]:
        """`getattr` is too slow for hundreds of experts, so it is kept for parametrized ones and their like."""
        own: Any = self._parameters
        return tuple([own[name] if name in own else getattr(self, name) for name in names])

    def extra_repr(self) -> str:
        features = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{self.num_gemms} experts, {features}, bias={self.use_bias}"


class _EachExpert:
    """An initializer that sees one expert at a time, so that fan-in and random draws match the separate form."""

    def __init__(self, init: Init, rank: int = 0, ranks: int = 1) -> None:
        self.init, self.rank, self.ranks = init, rank, ranks

    def __call__(self, stacked: Tensor) -> None:
        """The experts of other ranks are drawn too, and dropped. With one seed, all ranks would else be alike."""
        for rank in range(self.ranks):
            for part in stacked:
                self.init(part if rank == self.rank else torch.empty_like(part))


def _check_count(shape: tuple[int, ...], groups: int) -> None:
    if shape != (groups,):
        raise ValueError(f"the group sizes have shape {shape}; pass one for each of the {groups} experts")


def device_sizes(sizes: Sizes, groups: int, inp: Tensor) -> Tensor:
    """Sizes on the host are checked here, and sizes on the device by the kernel that first reads them."""
    if not isinstance(sizes, Tensor) and torch.compiler.is_compiling():
        sizes = torch.tensor(sizes)
    if isinstance(sizes, Tensor):
        if sizes.is_floating_point() or sizes.dtype == torch.bool:
            raise TypeError(f"the group sizes are {sizes.dtype}; pass integers")
        _check_count(tuple(sizes.shape), groups)
        if sizes.device == inp.device:
            return sizes
        if torch.compiler.is_compiling():
            return sizes.to(inp.device)
        counts = sizes.tolist()
    else:
        try:
            counts = list(map(operator.index, sizes))
        except TypeError:
            raise TypeError(f"the group sizes are {sizes!r}; pass integers, in a list or a tensor") from None
        _check_count((len(counts),), groups)
    grouped_cast.check_sizes(counts, inp.numel() // inp.shape[-1])
    return torch.tensor(counts, device="cpu", pin_memory=inp.is_cuda).to(inp.device, non_blocking=True)


def run_experts(
    layers: tuple[ExpertLinears, ...],
    banks: tuple[Bank, ...],
    inp: Tensor,
    sizes: Sizes,
    chain: Chain,
    probs: Tensor | None = None,
    first: bool | None = None,
) -> Tensor:
    """One grouped linear, or two around an activation whose rows are multiplied by `probs`."""
    if (layers[0]._storage or layers[-1]._storage) and torch.compiler.is_compiling():
        return _experts_outside_graph(layers, banks, inp, sizes, chain, probs, first)
    parameters = [part for bank in banks for parts in bank for part in parts]
    dtype = compute_dtype(inp, (layers[0].in_features,), parameters)
    inputs = Inputs(inp.to(dtype), device_sizes(sizes, layers[0].num_gemms, inp), probs, banks)
    sharded = any(getattr(layer, "_is_fsdp_managed_module", False) for layer in layers)
    return calls.run(layers, Chain(*chain[:-1], sharded), inputs, first)


_experts_outside_graph = torch.compiler.disable(
    run_experts, reason="weights that are stored quantized run in eager mode"
)


def add_scaled_bias(y: Tensor, biases: tuple[Tensor, ...], sizes: Sizes, scales: Tensor) -> Tensor:
    """Each row's factor times its expert's bias is a grouped linear with one input feature."""
    weight = (torch.stack(biases) if biases[0].ndim == 1 else biases[0])[:, :, None]
    inputs = Inputs(scales[:, None].to(y.dtype), device_sizes(sizes, len(weight), y), None, (Bank((weight,), ()),))
    return y + experts.run_compiled(Chain(), (HIGH_PRECISION,), inputs, ()).view(y.shape)


class GroupedLinear(ExpertLinears):
    """`num_gemms` linears, each applied to its own run of the input's rows."""

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Init | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Device = None,
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        super().__init__(name, fuse_wgrad_accumulation, delay_wgrad_compute, get_rng_state_tracker, rng_tracker_name)
        check_sizes(num_gemms=num_gemms, in_features=in_features, out_features=out_features)
        check_choice("parallel_mode", parallel_mode, (None, "column", "row"))
        self._set_parallelism(tp_group, tp_size, sequence_parallel)
        self.return_bias, self.save_original_input, self.parallel_mode = return_bias, save_original_input, parallel_mode
        in_features, out_features = self._local_features(in_features, out_features, parallel_mode)
        self._add_experts(
            (num_gemms, out_features, in_features),
            bias,
            (single_grouped_weight, single_grouped_bias),
            placement(device, params_dtype),
            init_method or NORMAL,
            tensor_model_parallel=True,
            partition_dim=int(parallel_mode == "row") + single_grouped_weight,
            partition_stride=1,
        )

    def forward(
        self,
        inp: Tensor,
        m_splits: Sizes,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        """`y`, or with `return_bias` the pair of `y` without its biases, and a list of those.

        `m_splits` holds each expert's number of rows. Any rows left over give zeros, and get zero gradients.
        """
        for label, buffer, columns in (("out", out, self.out_features), ("dgrad_out", dgrad_out, self.in_features)):
            if buffer is not None:
                _check_buffer(label, buffer, inp, columns, compute_dtype(inp, (self.in_features,), ()))
        chain = Chain(saves_input=self.save_original_input, out=out, dgrad_out=dgrad_out)
        y = run_experts((self,), (self._bank(not self.return_bias),), inp, m_splits, chain, None, is_first_microbatch)
        if not self.return_bias:
            return y
        biases = self._bank().biases or (y.new_empty(0),) * self.num_gemms
        return y, [bias.to(y.dtype) for bias in (biases[0] if biases[0].ndim == 2 else biases)]


def _check_buffer(name: str, buffer: Tensor, inp: Tensor, columns: int, dtype: torch.dtype) -> None:
    needed = (inp.numel() // inp.shape[-1], columns), dtype, inp.device
    if (found := (tuple(buffer.shape), buffer.dtype, buffer.device)) != needed or buffer.requires_grad:
        raise ValueError(f"{name} is {found}; pass a buffer that is {needed} and needs no gradient")
