"""`MoE`: a whole mixture-of-experts layer."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ottava.common.functions import activation_named
from ottava.kernels.operands import Routes
from ottava.pytorch import router
from ottava.pytorch.functional.permute import by_row, combine, sort_routes, spread
from ottava.pytorch.functional.router import logits_of, weigh
from ottava.pytorch.layers.routed import routed_mlp
from ottava.pytorch.module.parameters import NORMAL, Init, Initialized, placement
from ottava.pytorch.module.settings import Configured
from ottava.pytorch.ops import GroupedLinear, Linear, Sequential
from ottava.pytorch.ops.activation import ActivationOperation, ScaledActivation
from ottava.pytorch.ops.fuser import fuses_whole
from ottava.pytorch.ops.op import basics
from ottava.pytorch.parallel.collectives import ranks_of
from ottava.pytorch.parallel.experts import Room, eager_only, plan_exchange
from ottava.pytorch.parallel.tensor import local_size
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.checks import Device, check_sizes, compute_dtype

NO_EXPERT = -1  # what padding chooses
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class MoE(Configured, Initialized):
    """Routes each token to its `topk` best MLPs, and adds up their weighted outputs. No token is ever dropped.

    The router runs in FP32. With `ep_group`, rank r holds the r-th run of the experts, and every rank must call the
    layer together. The router and the shared expert are replicated, and reducing their gradients is the caller's job.
    """

    _built_from = ("num_experts",)
    router_weight: Tensor

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_experts: int,
        topk: int,
        *,
        activation: str = "swiglu",
        activation_params: Mapping[str, float] | None = None,
        bias: bool = False,
        score_function: str = "softmax",
        use_pre_softmax: bool = False,
        num_groups: int | None = None,
        group_topk: int | None = None,
        scaling_factor: float | None = None,
        aux_loss_coeff: float = 0.01,
        shared_ffn_hidden_size: int | None = None,
        ep_group: Any = None,
        init_method: Init | None = None,
        output_layer_init_method: Init | None = None,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, ffn_hidden_size=ffn_hidden_size, num_experts=num_experts)
        self._ranks = ranks = ranks_of("ep_group", ep_group)
        own = local_size("num_experts", num_experts, ranks)
        if topk == 1 and score_function == "softmax" and not use_pre_softmax:
            raise ValueError("topk=1 makes the softmax over the chosen experts constant; pass use_pre_softmax=True")
        self.num_experts, self.aux_loss_coeff = num_experts, aux_loss_coeff
        self.routing = router.routing_for(
            num_experts, topk, score_function, use_pre_softmax, num_groups, group_topk, scaling_factor
        )
        function, place = activation_named(activation, activation_params), placement(device, params_dtype)
        options: dict[str, Any] = {"bias": bias, "device": "meta", "dtype": place.dtype}
        up_init, down_init = init_method or NORMAL, output_layer_init_method or NORMAL

        def mlp(up: Any, middle: ActivationOperation, down: Any) -> Sequential:
            middle.activation = function
            for op, init in ((up, up_init), (down, down_init)):
                basics(op)[0]._set_initializer("weight", init)
                if isinstance(op, GroupedLinear) and ranks.size > 1:
                    op._shard(init, ranks)
                _materialize(op, place.device)
            return Sequential(up, middle, down)

        self._add_parameter("router_weight", (num_experts, hidden_size), place, up_init)
        self.shared_expert = None
        if (width := shared_ffn_hidden_size) is not None:
            check_sizes(shared_ffn_hidden_size=width)
            up, down = (
                Linear(hidden_size, width * (1 + function.gated), **options),
                Linear(width, hidden_size, **options),
            )
            self.shared_expert = mlp(up, ActivationOperation(), down)
        options |= {"single_grouped_weight": True, "single_grouped_bias": True}
        self.experts = mlp(
            GroupedLinear(own, hidden_size, ffn_hidden_size * (1 + function.gated), **options),
            ScaledActivation(),
            GroupedLinear(own, ffn_hidden_size, hidden_size, scale_bias=bias, **options),
        )

    @property
    def ep_group(self) -> Any:
        """The process group, looked up by its name: the layer does not hold it, since it cannot be copied."""
        return internals.process_group(self._ranks.name) if self._ranks.name else None

    def forward(
        self,
        inp: Tensor,
        expert_bias: Tensor | None = None,
        *,
        padding_mask: Tensor | None = None,
        chosen_experts: Tensor | None = None,
        return_chosen_experts: bool = False,
    ) -> tuple[Tensor, ...]:
        """The output for `inp`, `[..., hidden]`, this rank's load-balancing loss, and if asked the chosen experts.

        `expert_bias` shifts the choice, but not the weights. `padding_mask`, `[...]`, is True at the tokens to leave
        out: they may hold anything, and their output and gradient are zero. `chosen_experts`, `[..., topk]`, takes
        the place of the router's choice, but not of its weights. Those returned are int32, and -1 at padding.
        """
        dtype = compute_dtype(inp, self.router_weight.shape[1:], (self.router_weight,))
        x, padding = inp.reshape(-1, inp.shape[-1]), None
        if padding_mask is not None:
            padding = _by_token("padding_mask", padding_mask, inp, (), (torch.bool,))
            x = x.masked_fill(padding, 0)  # the router and the shared expert read every row
        logits = logits_of(x, self.router_weight)
        if chosen_experts is None:
            probs, _, chosen = router.choose(logits, self.routing, expert_bias)
        elif expert_bias is None:
            given = _by_token("chosen_experts", chosen_experts, inp, (self.routing.topk,), _INTEGERS)
            probs, chosen = self._replay(logits, given.long(), padding)
        else:
            raise ValueError("expert_bias shifts a choice that chosen_experts has made already; pass only one")
        routed = chosen if padding is None else chosen.masked_fill(padding, NO_EXPERT)
        x, mix = x.to(dtype), self._mix if self._ranks.size == 1 else self._mix_across_ranks
        y, routes = mix(x, routed, probs.gather(1, chosen.long()))
        y = y if self.shared_expert is None else y + self.shared_expert(x)
        y = y if padding is None else y.masked_fill(padding, 0)  # which also stops whatever gradient padding gets
        results = y.view(inp.shape), self._aux_loss(logits, routes.sizes, padding)
        return (*results, routed.view(*inp.shape[:-1], self.routing.topk)) if return_chosen_experts else results

    def _replay(self, logits: Tensor, given: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor]:
        """The router's weights, `[tokens, experts]`, for the `given` experts, `[tokens, topk]`; and those in int32."""
        topk = self.routing.topk
        if padding is not None:  # any valid choice will do there
            given = given.where(~padding, torch.arange(topk, device=given.device))
        chosen = given.clamp(0, self.num_experts - 1)
        mask = logits.new_zeros(logits.shape, dtype=torch.bool).scatter_(1, chosen, True)
        internals.assert_on_device(
            (chosen == given).all() & (mask.sum(1) == topk).all(),
            "chosen_experts must name topk different experts for each token; if it has -1, pass the padding_mask too",
        )
        return weigh(logits, mask, self.routing), chosen.int()

    def _mix(self, x: Tensor, chosen: Tensor, weights: Tensor) -> tuple[Tensor, Routes]:
        """Each token's sum of its `chosen` experts' outputs times `weights`, `[tokens, topk]`; and the routes."""
        routes = sort_routes(chosen, self.num_experts)
        if self._is_plain_mlp() and fuses_whole("routed experts", self.experts):
            ops: Any = self.experts
            up, middle, down = ops
            layers, linears = (up._layer(), down._layer()), (up._stage_inputs(), down._stage_inputs())
            return routed_mlp(layers, x, routes, weights, linears, middle.activation), routes
        rows, probs = spread(x, routes.by_token, None, weights.numel()), by_row(weights, routes)
        return combine(self._run_experts(rows, routes.sizes, probs), routes.by_token, None), routes

    @eager_only
    def _mix_across_ranks(self, x: Tensor, chosen: Tensor, weights: Tensor) -> tuple[Tensor, Routes]:
        """`_mix`, where each rank holds its run of the experts."""
        exchange = plan_exchange(chosen, self._ranks, Room(self.num_experts // self._ranks.size))
        rows, probs = exchange.dispatch(x, weights)
        return exchange.combine(self._run_experts(rows, exchange.sizes, probs)), exchange.leaving

    def _is_plain_mlp(self) -> bool:
        """Whether the experts are the three operations that they were built as, with no bias and no option."""
        if [type(op) for op in self.experts] != [GroupedLinear, ScaledActivation, GroupedLinear]:
            return False
        _, middle, down = self.experts
        return not (down.use_bias or middle.cache_quantized_input or middle.activation_recompute_in_mlp)

    def _run_experts(self, rows: Tensor, sizes: Tensor, probs: Tensor) -> Tensor:
        """This rank's experts on `rows`, which are sorted by expert, counted by `sizes` and weighted by `probs`."""
        down = self.experts[2]
        return self.experts(rows, sizes, probs, sizes, *([probs] if down.scale_bias else []))

    def _aux_loss(self, logits: Tensor, sizes: Tensor, padding: Tensor | None) -> Tensor:
        function, topk = self.routing.function, self.routing.topk
        if not self.aux_loss_coeff:
            return logits.new_zeros(())
        _, scores = router.fused_compute_score_for_moe_aux_loss(logits, topk, function)
        tokens: int | Tensor = max(logits.shape[0], 1)
        if padding is not None:
            scores, tokens = scores.masked_fill(padding, 0), (~padding).sum()
        return router.fused_moe_aux_loss(scores, sizes, tokens, self.num_experts, topk, self.aux_loss_coeff)

    def extra_repr(self) -> str:
        return f"{self.routing.topk} of {self.num_experts} experts, by {self.routing.function}"


def _by_token(name: str, tensor: Tensor, inp: Tensor, each: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
    """An argument that has the shape `each` for every token of `inp`, as a matrix with a row for each token."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tensor")
    if tensor.dtype not in dtypes:
        wanted = "torch.bool, with True at padding" if torch.bool in dtypes else "integers"
        raise TypeError(f"{name} is {tensor.dtype}; pass {wanted}")
    if tensor.shape != (shape := (*inp.shape[:-1], *each)) or tensor.device != inp.device:
        raise ValueError(f"{name} is {tuple(tensor.shape)} on {tensor.device}; pass {shape} on {inp.device}")
    return tensor.reshape(-1, math.prod(each))


def _materialize(op: Any, device: torch.device) -> None:
    """Allocate and initialise a linear that was built on the meta device."""
    if device.type != "meta":
        for basic in basics(op.to_empty(device=device)):
            basic.reset_parameters()
