"""The mathematics of a cross entropy, for each token. `width` is always this rank's share of the vocabulary."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava.kernels.operands import LogitGrad, Scoring
from ottava.pytorch.functional.cross_entropy import summarize
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Ranks
from ottava.pytorch.runtime import internals


class Objective(NamedTuple):
    """The options that decide the loss of a token, given its logits."""

    smoothing: float = 0.0
    ranks: Ranks = Ranks()  # which share the vocabulary
    scale: float = 1.0
    cap: float | None = None
    z_loss: float = 0.0

    def scoring(self, width: int) -> Scoring:
        return Scoring(self.scale, self.cap, 1 - self.smoothing, self.smoothing / (width * self.ranks.size))

    def ignored(self, target: Tensor, width: int, name: str, index: int) -> Tensor:
        """Which targets are `index`, the argument `name`. The device checks that the others are in the vocabulary."""
        if target.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"target is {target.dtype}; pass token ids as torch.int64")
        ignored = target == index
        known = (ignored | ((target >= 0) & (target < width * self.ranks.size))).all()
        internals.assert_on_device(known, f"target has an id that is neither in the vocabulary nor {name}")
        return ignored

    def columns(self, target: Tensor, width: int) -> Tensor:
        """Where the targets lie in this rank's logits, as a contiguous `[tokens]`."""
        return target.flatten().long() - self.ranks.rank * width

    def summarize(self, logits: Tensor, columns: Tensor) -> Tensor:
        """FP32 `[3, tokens]`, over the whole vocabulary: the log-sum-exp, the target's logit, and the sum of all."""
        width = logits.shape[1]
        summary = summarize(logits, columns, self.scoring(width))
        if self.ranks.size == 1:
            return summary
        # The width is sent too: ranks that differ in it would pick the wrong logits, and none could tell on its own.
        stack = collectives.all_gather(F.pad(summary, (0, 1), value=width)[None], self.ranks)()
        internals.assert_on_device(
            (stack[:, 0, -1] == width).all(),
            "the ranks differ in their number of logits; pad the vocabulary so that they share it equally",
        )
        lses, picks, totals = stack[..., :-1].unbind(1)
        return torch.stack((lses.logsumexp(0), picks.sum(0), totals.sum(0)))

    def losses(self, summary: Tensor, width: int) -> Tensor:
        """Each token's loss, `[tokens]`."""
        (lse, picked, total), scoring = summary, self.scoring(width)
        losses = lse - scoring.target * picked
        if self.smoothing:
            losses = losses - scoring.uniform * total
        return losses + self.z_loss * lse.square() if self.z_loss else losses

    def logit_grad(self, logits: Tensor, columns: Tensor, lse: Tensor, grad: Tensor, width: int) -> LogitGrad:
        """The gradient of the logits, given `grad`, that of each token's loss."""
        softmax_grad = grad.addcmul(grad, lse, value=2 * self.z_loss) if self.z_loss else grad
        return LogitGrad(logits, columns, lse, grad, softmax_grad, self.scoring(width))


def amax_bound(source: LogitGrad, picked: Tensor) -> Tensor:
    """A bound on the magnitudes in `source`, `[1]`, from the targets' logits alone. Without options, it is the amax.

    No other entry of a softmax is larger than what the target's leaves over.
    """
    scoring, grad = source.scoring, source.grad
    at_target = source.softmax_grad * (picked - source.lse).exp()
    elsewhere = (source.softmax_grad - at_target).abs().add(grad.abs(), alpha=scoring.uniform)
    bounds = torch.maximum(at_target.sub(grad, alpha=scoring.target + scoring.uniform).abs(), elsewhere)
    bound = bounds.where(grad != 0, 0).amax(0, keepdim=True) * scoring.scale
    return bound.to(source.x.dtype).float()  # as the cast rounds each value
