"""The routers of the families that we know: after their GEMM, one kernel chooses the experts and weighs them."""

import torch.nn.functional as F
from torch import Tensor

from ottava.common.functions import Routing
from ottava.integrations.transformers.layers import Known, is_only_recorded
from ottava.pytorch.functional.router import logits_of, route
from ottava.pytorch.runtime.checks import autocast_dtype
from ottava.pytorch.tools.adoption import is_exactly
from ottava.pytorch.tools.fusion import is_plain
from ottava.pytorch.tools.survey import whole_shape


class Router(Known):
    """It returns the logits; then each token's weights and experts, which are `[tokens, top_k]`, best first."""

    weight: Tensor
    top_k: int

    def obstacle(self) -> str | None:
        if not (is_exactly(self) and is_only_recorded(self)):
            return "it has hooks, or is parametrized or sharded on its own"
        return None if 1 <= self.top_k <= self._experts() else f"top_k={self.top_k} does not fit its experts"

    def _experts(self) -> int:
        return whole_shape(self.weight)[0]

    def _takes(self, x: Tensor) -> bool:
        return self.is_current() and self.obstacle() is None and is_plain(x) and is_plain(self.weight)


def _weights_and_experts(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    weights, _, indices = route(logits, bias, routing)
    experts = indices.long()
    return weights.gather(1, experts), experts


class SoftmaxRouter(Router):
    """The weights are a softmax over the chosen experts, or over all."""

    bias: Tensor
    norm_topk_prob: bool

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        if not self._takes(hidden_states) or hidden_states.ndim != 2:
            return super().forward(hidden_states)
        scoring = self._family.scoring
        logits = F.linear(hidden_states, self.weight, self.bias if scoring.biased else None)
        routing = Routing("softmax", self.top_k, "chosen" if scoring.always_chosen or self.norm_topk_prob else "all")
        return logits, *_weights_and_experts(logits.float() if scoring.fp32 else logits, None, routing)


class SigmoidRouter(Router):
    """DeepSeek's: FP32 logits, a bias that shifts the choice but not the weights, and groups of experts."""

    e_score_correction_bias: Tensor
    num_group: int
    topk_group: int
    norm_topk_prob: bool
    routed_scaling_factor: float

    def obstacle(self) -> str | None:
        if not isinstance(self.routed_scaling_factor, int | float):
            return "routed_scaling_factor is no plain number"
        return super().obstacle() or self._groups_obstacle()

    def _groups_obstacle(self) -> str | None:
        groups, best = self.num_group, self.topk_group
        if not (groups and best and best <= groups and self._experts() % groups == 0):
            return f"n_group={groups} and topk_group={best} do not fit its experts"
        # It ranks a group by its best two experts, and our kernel by as many as a token takes from each.
        if best < groups and (self.top_k != 2 * best or self._experts() < 2 * groups):
            return f"our kernel ranks groups as it does only if top_k={self.top_k} is twice topk_group={best}"
        return None

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        bias = self.e_score_correction_bias
        in_fp32 = autocast_dtype(hidden_states) is None  # under `torch.autocast` its own code chooses in 16 bits
        if not (in_fp32 and self._takes(hidden_states) and is_plain(bias) and bias.device == hidden_states.device):
            return super().forward(hidden_states)
        logits = logits_of(hidden_states.reshape(-1, self.weight.shape[1]), self.weight)
        return logits, *_weights_and_experts(logits, bias.detach().contiguous(), self._routing())

    def _routing(self) -> Routing:
        groups, best = (0, 0) if self.topk_group == self.num_group else (self.num_group, self.topk_group)
        factor = float(self.routed_scaling_factor)
        return Routing("sigmoid", self.top_k, "chosen" if self.norm_topk_prob else "none", False, groups, best, factor)
