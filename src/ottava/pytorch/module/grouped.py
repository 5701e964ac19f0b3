"""`GroupedLinear`, and what it shares with the fusible op of that name."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ottava.common.plan import HIGH_PRECISION
from ottava.pytorch.functional.copies import side_by_side
from ottava.pytorch.linear import calls, node
from ottava.pytorch.linear.calls import Sizes
from ottava.pytorch.linear.chain import Chain, Inputs, Stage, StageInputs
from ottava.pytorch.linear.state import LayerState
from ottava.pytorch.module import buffers
from ottava.pytorch.module.base import ParameterNames, TransformerEngineBaseModule, without_biases
from ottava.pytorch.module.parameters import NORMAL, Init, Placement, placement, sharded
from ottava.pytorch.module.settings import Names
from ottava.pytorch.parallel import shards
from ottava.pytorch.parallel.collectives import Ranks
from ottava.pytorch.runtime.checks import Device, check_choice, check_sizes, compute_dtype


class ExpertLinears(TransformerEngineBaseModule):
    """One linear for each expert, as parameters `weight0`, `weight1`, ... or as one `weight`; biases likewise.

    Separate parameters are kept side by side in one buffer, so that the kernels see a single matrix.
    """

    _built_from: ClassVar[Names] = ("single_grouped_weight", "single_grouped_bias")
    single_grouped_weight: bool
    single_grouped_bias: bool

    def _add_experts(self, shape: tuple[int, int, int], bias: bool, place: Placement, init: Init, **tags: Any) -> None:
        """Register weights of `shape`, `[experts, out, in]`, and biases. A single one is stacked over the experts."""
        (self.num_gemms, self.out_features, self.in_features), self.use_bias = shape, bias
        weights = (
            {"weight": shape} if self.single_grouped_weight else dict.fromkeys(self._numbered("weight"), shape[1:])
        )
        biases = {"bias": shape[:2]} if self.single_grouped_bias else dict.fromkeys(self._numbered("bias"), shape[1:2])
        self._add_weights(weights, place, init, tags)
        self._add_biases(biases, bias, place, {})
        self._names.append(ParameterNames(tuple(weights), tuple(biases) if bias else ()))
        self._follow_parameters()

    def _numbered(self, stem: str) -> list[str]:
        return [f"{stem}{index}" for index in range(self.num_gemms)]

    def _follow_parameters(self) -> None:
        super()._follow_parameters()
        self._lay_side_by_side(force=False)

    def _lay_side_by_side(self, force: bool) -> None:
        """Move the experts' weights into one buffer, and their biases into another.

        A parameter inside a larger buffer was put there on purpose, as by Megatron's DDP, and moves only with `force`.
        """
        for names in filter(None, self._names[0]):
            parts = self._tensors(names)
            alike = {(type(p), p.device, p.dtype) for p in parts} == {(nn.Parameter, parts[0].device, parts[0].dtype)}
            if not alike or parts[0].is_meta or side_by_side(parts) is not None:
                continue
            if force or all(p.untyped_storage().nbytes() == p.nbytes for p in parts):
                for part, view in zip(parts, torch.stack([p.detach() for p in parts])):
                    part.data = view

    def _set_initializer(self, name: str, init: Init) -> None:
        super()._set_initializer(name, _EachExpert(init) if name in ("weight", "bias") else init)

    def _shard(self, init: Init, ranks: Ranks) -> None:
        """Mark these experts as this rank's share of those of `ranks`. `allreduce=False` is Megatron's tag for that."""
        super()._set_initializer("weight", _EachExpert(init, ranks.rank, ranks.size))
        self._expert_ranks, self._cut_dims = ranks, dict.fromkeys(self._initializers, 0)
        for name in self._parameters:
            self._set_tag(name, "allreduce", False)
        shards.watch(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._lay_side_by_side(force=True)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Separate parameters load from stacked ones, and stacked ones from separate ones."""
        for stem, single in (("weight", self.single_grouped_weight), ("bias", self.single_grouped_bias)):
            whole, parts = prefix + stem, [prefix + name for name in self._numbered(stem)]
            if single and whole not in state_dict and all(key in state_dict for key in parts):
                state_dict[whole] = torch.stack([state_dict.pop(key) for key in parts])
            elif not single and whole in state_dict and len(state_dict[whole]) == len(parts):
                state_dict.update(zip(parts, state_dict.pop(whole).unbind()))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        features = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{self.num_gemms} experts, {features}, bias={self.use_bias}"


class _EachExpert:
    """An initializer that sees one expert at a time, so that fan-in and random draws match the separate form."""

    def __init__(self, init: Init, rank: int = 0, ranks: int = 1) -> None:
        self.init, self.rank, self.ranks = init, rank, ranks

    def __call__(self, stacked: Tensor) -> None:
        """Other ranks' experts are drawn too, and dropped, so that ranks with one seed get different experts."""
        for rank in range(self.ranks):
            for part in stacked:
                self.init(part if rank == self.rank else torch.empty_like(part))


def add_scaled_bias(y: Tensor, biases: tuple[Tensor, ...], sizes: Sizes, scales: Tensor) -> Tensor:
    """`y` plus each row's entry of `scales` times its expert's bias: a grouped linear with one input feature."""
    weight = (torch.stack(biases) if biases[0].ndim == 1 else biases[0])[:, :, None]
    inputs = Inputs(scales[:, None].to(y.dtype), (StageInputs((weight,)),), calls.device_sizes(sizes, len(weight), y))
    added = node.run_compiled(node.Call(Chain(), (HIGH_PRECISION,)), inputs, ())
    assert isinstance(added, Tensor)
    return y + added.view(y.shape)


class GroupedLinear(ExpertLinears):
    """`num_gemms` linears, each applied to its own run of the input's rows."""

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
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
        check_sizes(num_gemms=num_gemms, in_features=in_features, out_features=out_features)
        state = LayerState(name, experts=num_gemms)
        super().__init__(state, fuse_wgrad_accumulation, delay_wgrad_compute, get_rng_state_tracker, rng_tracker_name)
        check_choice("parallel_mode", parallel_mode, (None, "column", "row"))
        self._set_parallelism(tp_group, tp_size, sequence_parallel)
        self.return_bias, self.save_original_input, self.parallel_mode = return_bias, save_original_input, parallel_mode
        in_features, out_features = self._local_features(in_features, out_features, parallel_mode)
        self.single_grouped_weight, self.single_grouped_bias = single_grouped_weight, single_grouped_bias
        place, tags = placement(device, params_dtype), sharded(int(parallel_mode == "row") + single_grouped_weight)
        self._add_experts((num_gemms, out_features, in_features), bias, place, init_method or NORMAL, **tags)

    def forward(
        self,
        inp: Tensor,
        m_splits: Sizes,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        """`y`, `[..., out_features]`; or with `return_bias`, `y` without its biases and the biases.

        Those are a list, or with `single_grouped_bias` the one parameter. `m_splits` holds each expert's number of
        rows. Any rows left over give zeros and get zero gradients, but in `out` and `dgrad_out` they stay as they are.
        """
        for label, buffer, columns in (("out", out, self.out_features), ("dgrad_out", dgrad_out, self.in_features)):
            if buffer is not None:
                buffers.check(label, buffer, inp, columns, compute_dtype(inp, (self.in_features,), ()))
        chain, tensors = Chain((Stage(saves_input=self.save_original_input),)), self._stage_inputs()
        applied = without_biases(tensors) if self.return_bias else tensors
        inputs = Inputs(inp, (applied,), out=out, dgrad_out=dgrad_out)
        y = buffers.run((self._layer(),), chain, inputs, is_first_microbatch, m_splits)
        if not self.return_bias:
            return y
        biases = [bias.to(y.dtype) for bias in tensors.biases or (y.new_empty(0),) * self.num_gemms]
        return y, biases[0] if biases[0].ndim == 2 else biases
