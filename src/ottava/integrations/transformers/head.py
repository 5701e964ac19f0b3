"""The fused loss for any causal language model of transformers, whose `forward` stays its own.

Such a `forward` calls its head, may scale or cap the logits, and hands them to `self.loss_function`. We replace the two
ends. Where there are labels, the head returns `LazyLogits`, and the loss function runs the head with its loss.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from ottava.common.plan import HIGH_PRECISION, LinearPlan
from ottava.integrations.transformers.logits import LazyLogits, lazy_logits
from ottava.pytorch.linear import calls, dtensor, kept
from ottava.pytorch.linear import node as linear
from ottava.pytorch.linear.chain import Chain, Inputs, StageInputs
from ottava.pytorch.linear.state import ATTRIBUTE, LayerState, state_of
from ottava.pytorch.linear.weights import Cache, stamp
from ottava.pytorch.loss import node as loss
from ottava.pytorch.loss.chunks import Head, Settings
from ottava.pytorch.loss.objective import Objective
from ottava.pytorch.parallel.placements import Spread, spread_of
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.checks import FLOATS, autocast_dtype
from ottava.pytorch.tools import adoption
from ottava.pytorch.tools.survey import whole_shape

_SHARDERS = ("torch.distributed.fsdp", "deepspeed")  # whose hooks gather a module's weights around its call
_STALE = (
    "these logits are computed on demand, and the head's weights or input have changed since the model was called; "
    "read them before the optimizer steps, or convert with plain_logits=True"
)
_Use = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # (hidden, weight, bias)


def adopt(model: nn.Module, quantized: Mapping[nn.Module, str] | None = None) -> str | None:
    """Fuse the head of each causal language model in `model` with its loss. Returns why none was, or else None.

    A head that `quantized` names takes recipes. Any other stays in high precision, even in an `autocast`.
    """
    reasons = []
    for owner, head in _heads(model):
        reasons.append(_loss_obstacle(owner) or _head_obstacle(head))
        if reasons[-1] is None:
            name = (quantized or {}).get(head)
            vars(head)[ATTRIBUTE] = None if name is None else state_of(head) or LayerState(name)
            adoption.adopt(head, _Head)
            owner.loss_function = causal_lm_loss
    if None in reasons:
        return None
    return reasons[-1] if reasons else "there is no transformers model with an output head"


def release(model: nn.Module) -> None:
    """Undo `adopt`, so that logits are plain tensors again."""
    for module in model.modules():
        if isinstance(module, _Head):
            adoption.release(module)
            del module._ottava
        elif vars(module).get("_loss_function") is causal_lm_loss:
            module.loss_function = ForCausalLMLoss


def _heads(model: nn.Module) -> list[tuple[Any, nn.Module]]:
    """The transformers models that have an output head, each with its head."""
    owners = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return [(owner, head) for owner in owners if isinstance(head := owner.get_output_embeddings(), nn.Module)]


def _loss_obstacle(owner: Any) -> str | None:
    forward = inspect.unwrap(type(owner).forward).__code__
    if "loss_function" not in forward.co_names or "labels" not in forward.co_varnames:
        return f"{type(owner).__name__} does not pass labels to its loss_function"
    if owner.loss_function not in (ForCausalLMLoss, causal_lm_loss):
        return f"the loss_function of {type(owner).__name__} is not that of a causal language model"
    return None


def _head_obstacle(head: Any) -> str | None:
    """Why the loss cannot stand in for a call of this head. Hooks may come at any time, so each call asks."""
    original: Any = adoption.original_class(head)
    if not isinstance(head, nn.Linear) or original.forward is not nn.Linear.forward:
        return f"the head is a {type(head).__name__}, and no plain linear layer"
    if isinstance(head, adoption.Adopted) and not isinstance(head, _Head):
        return "the head has been converted to a linear layer of Ottava's"
    if "forward" in vars(head) or not adoption.written_in(nn.Linear.forward, "torch"):
        return "the head's forward has been replaced, as tensor parallelism does"
    if not all(str(getattr(hook, "__module__", "")).startswith(_SHARDERS) for hook in internals.hooks_of(head)):
        return "the head has hooks, which must see its logits"
    weight = head.weight
    sharded = hasattr(weight, "placements") and internals.under_fsdp(head)
    if not (type(weight) is nn.Parameter or sharded) or internals.flattened_by_fsdp1(weight):
        return "the head's weight is no plain Parameter"
    return None if weight.dtype in FLOATS else f"the head's weight is {weight.dtype}"


def _loss_follows() -> bool:
    """Whether the nearest caller that takes `labels` has some, and is a model with our loss function.

    Nothing but the stack can tell. PEFT calls a model's `forward` past its hooks, and a wrapper around `forward` would
    change the class or the signature, both of which transformers inspects.
    """
    frame = inspect.currentframe()
    while frame is not None and "labels" not in frame.f_code.co_varnames:
        frame = frame.f_back
    names = {} if frame is None else frame.f_locals
    return names.get("labels") is not None and getattr(names.get("self"), "_loss_function", None) is causal_lm_loss


class _Head(adoption.Adopted):
    """A head that leaves its work to the loss, where one follows."""

    weight: Tensor
    bias: Tensor | None
    _ottava: LayerState | None  # None is high precision, whatever `autocast` says

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Lazy logits skip the hooks: FSDP2 expects one call of each module, and that is the loss's."""
        defers = not torch.compiler.is_compiling() and len(args) == 1 and not kwargs and _loss_follows()
        if defers and _head_obstacle(self) is None and (call := _HeadCall(self, *args)).can_wait:
            return lazy_logits(call)
        return super().__call__(*args, **kwargs)

    def forward(self, input: Tensor, use: _Use | None = None) -> Tensor:
        """The logits; or `use(input, weight, bias)`, which then runs where the weights are gathered."""
        if self._ottava is not None and calls.watchers:
            self._show(input)
        if use is not None:
            return use(input, self.weight, self.bias)
        if self._ottava is None:
            return super().forward(input)
        plan, dtype = self._plan(), _compute_dtype(input)
        cache = self._cache(plan, dtype, padded=False)
        return _multiply(plan, dtype, input, self.weight, self.bias, self._ottava.spreads, cache)

    def _cache(self, plan: LinearPlan, dtype: torch.dtype, padded: bool) -> Cache | None:
        """Where this call gets the weight's copies, if the head keeps its casts."""
        state = self._ottava
        if state is None or torch.compiler.is_compiling() or not state.keeps_casts:
            return None
        distributed = internals.under_fsdp(self) or bool(state.spreads)
        return kept.cache_for(state, kept.Use(0, (self.weight,), plan, dtype, distributed, padded))

    def note_placements(self) -> None:
        if self._ottava is not None:
            self._ottava.spread_over(spread_of(self, self.weight))

    def _plan(self) -> LinearPlan:
        return HIGH_PRECISION if self._ottava is None else loss.ambient_plan(self._ottava)

    @torch.compiler.disable(reason="monitors are eager")
    @torch.no_grad()
    def _show(self, hidden: Tensor) -> None:
        """Show two operands to the head's monitor, if it has one. The logits' gradient never exists as a whole."""
        if (watcher := calls.watchers.get(id(self._ottava))) is not None:
            for role, operand in ("input", hidden), ("weight", self.weight):
                watcher(slice(None), 0, self._plan(), role, operand.detach(), None)


def _compute_dtype(hidden: Tensor) -> torch.dtype:
    return autocast_dtype(hidden) or hidden.dtype


def _multiply(
    plan: LinearPlan,
    dtype: torch.dtype,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    spreads: tuple[Spread, ...] = (),
    cache: Cache | None = None,
) -> Tensor:
    def run(chain: Chain, inputs: Inputs) -> linear.Outputs:
        call = linear.Call(chain, (plan,), hooks=() if cache is None else (linear.Hooks(cache),))
        return linear.run_compiled(call, inputs, ()) if torch.compiler.is_compiling() else linear.run(call, inputs)

    inputs = Inputs(hidden.to(dtype), (StageInputs((weight,), () if bias is None else (bias,)),))
    logits = dtensor.run(Chain(), inputs, run) if isinstance(weight, DTensor) else run(Chain(spreads=spreads), inputs)
    assert isinstance(logits, Tensor)
    return logits


def _parameters(head: _Head) -> tuple[Tensor, ...]:
    return (head.weight,) if head.bias is None else (head.weight, head.bias)


class _HeadCall:
    """A call of a head that has not run, with all that is needed to run it later: the `Origin` of lazy logits."""

    def __init__(self, head: _Head, hidden: Tensor) -> None:
        self.head, self.hidden, self.plan = head, hidden, head._plan()
        weight = head.weight
        self.layout = torch.empty(
            *hidden.shape[:-1], whole_shape(weight)[0], dtype=_compute_dtype(hidden), device="meta"
        )
        self.under_zero3 = hasattr(weight, "ds_shape")
        self.is_whole = not (self.under_zero3 or hasattr(weight, "placements"))  # no hook needs to gather it
        self.inputs = (hidden, *_parameters(head)) if self.is_whole else (hidden,)
        # Sharders swap and refill weights all the time, so there only the steps of optimizers count as changes.
        self.sentinel = None
        if self.under_zero3 or internals.under_fsdp(head):
            with torch.inference_mode(False):
                self.sentinel = torch.empty(0)
        self.stepped = self.sentinel is not None or any(tensor.requires_grad for tensor in _parameters(head))
        self.stamp, self.hooks_have_run = self._stamp(), False
        # A write through `.data` changes no stamp, so one column of the weight is kept to compare.
        self.column = weight.detach()[:, 0].clone() if self.is_whole and self.sentinel is None else None

    @property
    def can_wait(self) -> bool:
        """Whether a later call would find whole weights, and would notice that they have changed."""
        return self.stamp is not None and (self.is_whole or bool(internals.hooks_of(self.head)))

    def _stamp(self) -> object | None:
        """A value that changes with the weights or the hidden states. None if that cannot be detected."""
        weights = stamp(_parameters(self.head) if self.sentinel is None else (self.sentinel,), self.stepped)
        return None if weights is None else (weights, stamp((self.hidden,), stepped=False))

    def _check_unchanged(self) -> None:
        if self._stamp() != self.stamp:
            raise RuntimeError(_STALE)
        if self.column is not None:
            same = self.head.weight.detach()[:, 0].isclose(self.column, rtol=0, atol=0, equal_nan=True)
            internals.assert_on_device(same.all(), _STALE)

    def run(self, hidden: Tensor, use: _Use) -> Tensor:
        """`use(hidden, weight, bias)`, between the head's hooks."""
        self.hooks_have_run = True
        return nn.Module.__call__(self.head, hidden, use)

    def _logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        with internals.without_autocast():  # that of the original call is in the dtype
            return _multiply(self.plan, self.layout.dtype, hidden, weight, bias)

    def values(self) -> Tensor:
        self._check_unchanged()
        if self.under_zero3 or (internals.hooks_of(self.head) and not self.hooks_have_run):
            return self.run(self.hidden, self._logits).to(self.layout.dtype)
        # FSDP2 may have sharded the weights again, and the hooks that gather them may be those of another module.
        whole = [getattr(tensor, "full_tensor", tensor.detach)() for tensor in _parameters(self.head)]
        return self._logits(self.hidden, *whole)

    def gradients(self, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Run the head again and differentiate it, as a checkpoint would. Sharded weights get theirs on the way."""
        self._check_unchanged()
        if torch.is_grad_enabled():
            raise RuntimeError("logits made on demand have no second derivative; convert with plain_logits=True")
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in self.inputs]
        if not self.is_whole:
            internals.reopen_fsdp_backward(self.head, grad)
        with torch.enable_grad():
            logits = self._logits(*leaves) if self.is_whole else self.run(leaves[0], self._logits)
        logits.backward(grad)
        return tuple([leaf.grad for leaf in leaves])


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """Transformers' `ForCausalLMLoss`, which it calls for any logits but lazy ones."""
    folded = logits.folded() if isinstance(logits, LazyLogits) and logits.shape[-1] == vocab_size else None
    if folded is None:
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    call, device = logits.origin, logits.device  # type: ignore[attr-defined]
    target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    divisor = None
    if isinstance(num_items_in_batch, Tensor):
        divisor = num_items_in_batch.to(device).reshape(())
    elif num_items_in_batch is not None:  # `torch.tensor` would wait for the device
        divisor = torch.full((), num_items_in_batch, device=device)
    settings = Settings(Objective(scale=folded.scale, cap=folded.cap), call.plan)
    fused = functools.partial(_fused_loss, call.head, target.flatten().to(device), settings, ignore_index, divisor)
    return call.run(folded.hidden.reshape(-1, folded.hidden.shape[-1]), fused)


def _fused_loss(
    module: _Head, target: Tensor, settings: Settings, ignore_index: int, divisor: Tensor | None, *tensors: Any
) -> Tensor:
    head = Head(*tensors)
    cache = module._cache(settings.plan, _compute_dtype(head.hidden), padded=True)
    return loss.run(head, target, settings, ignore_index, "mean", divisor, cache)
