"""The routers of the families that we know: after their GEMM, one kernel chooses the experts and weighs them."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ottava.common.functions import Routing
from ottava.integrations.transformers.layers import Known
from ottava.pytorch.functional.router import logits_of, route
from ottava.pytorch.tools.fusion import is_plain


class Router(Known):
    weight: Tensor
    top_k: int

    def _takes(self, x: Tensor) -> bool:
        return is_plain(x) and is_plain(self.weight) and self.is_current() and self.obstacle() is None


class Chosen(NamedTuple):
    """Both are `[tokens, top_k]`, best first."""

    weights: Tensor  # in the logits' dtype
    experts: Tensor  # int64


def _chosen(logits: Tensor, bias: Tensor | None, routing: Routing) -> Chosen:
    weights, _, indices = route(logits, bias, routing)
    experts = indices.long()
    return Chosen(weights.gather(1, experts), experts)


class SoftmaxRouter(Router):
    """The weights are a softmax over the chosen experts, or without `norm_topk_prob` over all."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        if not self._takes(hidden_states) or hidden_states.ndim != 2:
            return super().forward(hidden_states)
        logits = F.linear(hidden_states, self.weight, getattr(self, "bias", None))
        routing = Routing("softmax", self.top_k, "chosen" if getattr(self, "norm_topk_prob", True) else "all")
        return logits, *_chosen(logits.float() if self._family.fp32_routing else logits, None, routing)


class SigmoidRouter(Router):
    """DeepSeek's: FP32 logits, a bias that shifts the choice but not the weights, and groups of experts."""

    e_score_correction_bias: Tensor
    num_group: int
    topk_group: int
    norm_topk_prob: bool
    routed_scaling_factor: float

    def obstacle(self) -> str | None:
        if self.topk_group == self.num_group or self.top_k // self.topk_group == 2:
            return None
        return "it ranks groups by their two best experts, and ours by num_experts_per_tok / topk_group"

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        bias = self.e_score_correction_bias
        if not (self._takes(hidden_states) and is_plain(bias) and bias.device == hidden_states.device):
            return super().forward(hidden_states)
        logits = logits_of(hidden_states.reshape(-1, self.weight.shape[1]), self.weight)
        return logits, *_chosen(logits, bias.detach().contiguous(), self._routing())

    def _routing(self) -> Routing:
        groups, best = (0, 0) if self.topk_group == self.num_group else (self.num_group, self.topk_group)
        factor = float(self.routed_scaling_factor)
        return Routing("sigmoid", self.top_k, "chosen" if self.norm_topk_prob else "none", False, groups, best, factor)
