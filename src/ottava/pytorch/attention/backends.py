"""The attention core as two ops, and the order of their backends.

Every backend gives the same log-sum-exp and draws the same dropout, so forward and backward choose on their own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.attention import AttentionPlan, Fp8, Problem
from ottava.common.dispatch import Backend
from ottava.common.formats import E5M2
from ottava.common.hardware import Hardware
from ottava.kernels.attention.records import DECODE, MANY_KEYS, Call, Grads, Result, Terms, empty_grads, empty_result
from ottava.pytorch.attention import cudnn, fp8, reference
from ottava.pytorch.attention.sequences import Lengths, packed
from ottava.pytorch.runtime.op import Op, short
from ottava.pytorch.runtime.trial import Noise, Run, on_trial

_FEATURES = ("bias", "mask", "ALiBi", "dropout", "FP8", "softcap", "max logit", "bands by sequence")


def _aligned(x: Tensor) -> bool:
    """Whether each head is contiguous and starts at a multiple of 16 bytes, and no dimension is broadcast."""
    *outer, inner = x.stride()
    combined = x.shape[-1]
    for stride in outer:
        combined |= stride
    return inner == 1 and (combined * x.itemsize | x.data_ptr()) % 16 == 0 and 0 not in outer


def _problem(call: Call, backward: bool, summed_bias: bool = False) -> tuple[Problem, torch.device]:
    q, k, v, plan, sequences, terms, scales = call
    queries, keys = call.longest
    size = "decode" if queries <= DECODE else "large"
    if not (q.numel() and queries and keys and k.numel()):
        size = "empty"
    if sequences is None:
        storage = "dense"
        lengths = "equal" if queries == keys else "fewer queries" if queries < keys else "more queries"
    else:
        storage = "paged" if sequences.pages is not None else "packed" if plan.layout == "thd" else "padded"
        lengths = "equal" if sequences.square else "unknown"
    present = (  # in the order of `_FEATURES`
        *[x is not None for x in (*terms, scales)],
        plan.softcap > 0,
        plan.max_logit and not backward,
        sequences is not None and sequences.own_bands,
    )
    features = tuple([name for name, used in zip(_FEATURES, present) if used]) + ("summed bias",) * summed_bias
    dtype, dims = _name(call.dtype), (q.shape[-1], v.shape[-1])
    grouped, aligned = q.shape[-2] != k.shape[-2], _aligned(q) and _aligned(k) and _aligned(v)
    if backward and scales is not None:  # any backend may decode the heads
        aligned = dims[0] % 8 == dims[1] % 8 == 0
    many_keys = backward and max(dims) <= 128 and not plan.switches.deterministic and call.sees_many_keys
    problem = Problem(
        dtype, dims, plan.band, storage, lengths, size, features, grouped, aligned, backward, plan.switches, many_keys
    )
    return problem, q.device


_name = functools.cache(short)


def _backward_problem(call: Call, result: Result, grad: Tensor, for_bias: bool) -> tuple[Problem, torch.device]:
    bias = call.terms.bias
    summed = for_bias and bias is not None and bias.shape != (len(call.heads()[0]), call.q.shape[-2], *call.longest)
    return _problem(call, True, summed)


def _kernels_decline(problem: Problem, hardware: Hardware) -> str | None:
    if not problem.switches.kernels:
        return "is switched off by NVTE_FLASH_ATTN=0"
    return hardware.without_triton() or ("has nothing to do" if problem.size == "empty" else None)


def _hopper_declines(problem: Problem, hardware: Hardware) -> str | None:
    features = "ALiBi", "dropout", "FP8", "softcap", "max logit", "bands by sequence"
    if reason := _kernels_decline(problem, hardware) or problem.lacks(*features):
        return reason
    if reason := hardware.without_gluon():
        return reason
    if problem.dtype == "float32" or max(problem.dims) > 256 or not problem.aligned:
        return "needs 16-bit heads of at most 256, contiguous and aligned to 16 bytes"
    return "cannot read a cache" if problem.storage == "paged" else None


def _hopper_yields(problem: Problem, hardware: Hardware) -> str | None:
    """Why the Hopper kernels, which could run this, leave it to a later backend; or None."""
    if problem.size == "decode":
        return "does not split the keys"
    if cudnn.op_declines(_decoded_problem(problem) if problem.backward else problem, hardware) is not None:
        return None
    dim, value_dim = problem.dims
    if problem.backward:  # with few keys, memory sets the pace, and these heads use it badly
        wins = problem.many_keys or max(dim, value_dim) > 128 or (dim % 16 == value_dim % 16 == 0 and dim >= 32)
    else:  # elsewhere cuDNN's forward is level, or up to 15% faster
        wins = problem.dims == (192, 128) or (dim == value_dim and (64 <= dim <= 128 or dim >= 192))
    return None if wins else "would fill these heads up with zeros, and is then slower than cuDNN"


def _triton_declines(problem: Problem, hardware: Hardware) -> str | None:
    if reason := _kernels_decline(problem, hardware):
        return reason
    widest = 256 if problem.dtype == "float32" else 512
    if max(problem.dims) > widest:
        return f"takes {problem.dtype} heads of at most {widest}"
    if "summed bias" in problem.features and problem.switches.deterministic:
        return "sums the gradient of a broadcast bias in no fixed order"
    return "needs SM90 for FP8" if "FP8" in problem.features and hardware.capability < 90 else None


def _decoded_declines(problem: Problem, hardware: Hardware) -> str | None:
    return _triton_declines(problem._replace(features=()), hardware) if "FP8" in problem.features else "is for FP8"


def _kernel(module: str, function: str) -> Callable[..., Any]:
    """A function of `kernels.attention` that is imported at its first call, since that loads Triton."""
    return lambda *args: getattr(getattr(kernels.attention, module), function)(*args)


def _decoded_problem(problem: Problem) -> Problem:
    return problem._replace(features=tuple([feature for feature in problem.features if feature != "FP8"]))


def _in_16_bits(backward: Run, call: Call, result: Result, grad: Tensor, for_bias: bool) -> Grads:
    """Run `backward`. If the heads are FP8 codes, it gets them decoded, and the gradient rounded to its format."""
    if call.scales is not None:
        assert call.plan.fp8 is not None
        grad = fp8.rounded(call, grad, call.plan.fp8.gradient)
        call = fp8.decoded(call)
    return backward(call, result, grad, for_bias)


def _decoding(backend: Backend) -> Backend:
    """A backend of the backward pass that multiplies no FP8, made to take FP8 calls too."""

    def declines(problem: Problem, hardware: Hardware) -> str | None:
        return backend.declines(_decoded_problem(problem), hardware)

    return backend._replace(run=functools.partial(_in_16_bits, backend.run), declines=declines)


def _hopper_backward(call: Call, result: Result, grad: Tensor, for_bias: bool) -> Grads:
    """FP8 heads are decoded first if they have a width at which FP8 products do not pay, or if TMA cannot read them."""
    backward, pays = kernels.attention.hopper_backward.backward, 64 < max(call.q.shape[-1], call.v.shape[-1]) <= 128
    if call.scales is not None and not (pays and _aligned(call.q) and _aligned(call.v)):
        return _in_16_bits(backward, call, result, grad, for_bias)
    return backward(call, result, grad, for_bias)


def _sample(problem: Problem, noise: Noise) -> Call:
    """A small call of this kind, on which a backend checks itself. It has no bias, tensor mask or cache."""
    dtype, dense, (dim, value_dim) = getattr(torch, problem.dtype), problem.storage == "dense", problem.dims
    first, second = (MANY_KEYS - 90, MANY_KEYS + 130) if problem.many_keys else (190, 410)  # two packed sequences
    layout, tokens = ("bshd", (2, (first + second) // 2)) if dense else ("thd", (first + second,))
    groups = 2 - problem.grouped
    q, k, v = (noise(*tokens, *head, dtype=dtype) for head in ((2, dim), (groups, dim), (groups, value_dim)))
    softcap, max_logit = 3.0 * ("softcap" in problem.features), "max logit" in problem.features
    slopes = torch.tensor([[0.1, 0.01]], dtype=torch.float32, device=q.device) if "ALiBi" in problem.features else None
    seed = torch.tensor([12345, 67890], dtype=torch.int32, device=q.device) if "dropout" in problem.features else None
    plan = AttentionPlan(layout, problem.band, dim**-0.5, softcap, 0.0 if seed is None else 0.2, max_logit=max_logit)
    plan = plan._replace(switches=problem.switches)
    lengths = Lengths(torch.tensor([0, first, first + second], device=q.device), None, second)
    sequences = None if dense else packed(q, k, lengths, lengths, problem.band, None)
    sequences = sequences and sequences._replace(own_bands="bands by sequence" in problem.features)
    call = Call(q, k, v, plan, sequences, Terms(slopes=slopes, seed=seed))
    return fp8.encoded(call._replace(plan=plan._replace(fp8=Fp8(E5M2)))) if "FP8" in problem.features else call


def _attempt(run: Run, problem: Problem, noise: Noise) -> list[tuple[Tensor, Tensor]]:
    call = _sample(problem, noise)
    result = reference.forward(call)
    if problem.backward:
        args = call, result, noise(*result.out.shape, dtype=result.out.dtype), False
        pairs = zip(run(*args), _in_16_bits(reference.backward, *args))
    else:
        pairs = zip(run(call), result)
    return [(got, want) for got, want in pairs if want is not None]


def _backends(direction: str) -> list[Backend]:
    """The backends of "forward" or "backward", in order of preference."""
    run = _hopper_backward if direction == "backward" else _kernel("hopper_forward", "forward")
    others = [
        Backend("cudnn", getattr(cudnn, f"op_{direction}"), cudnn.op_declines),
        Backend("cudnn-frontend", getattr(cudnn, f"frontend_{direction}"), cudnn.frontend_declines),
        Backend("triton", _kernel(direction, direction), _triton_declines),
        Backend("reference", getattr(reference, direction), reference.declines),
    ]
    torch_op, frontend, portable, plain = map(_decoding, others) if direction == "backward" else others
    return [
        *on_trial("attention", _attempt, Backend("hopper", run, _hopper_declines, yields=_hopper_yields)),
        *on_trial("attention", _attempt, torch_op, frontend, triton=False),
        *on_trial("attention", _attempt, portable),
        plain,
    ]


def _decoded_forward(call: Call) -> Result:
    return kernels.attention.forward.forward(fp8.decoded(call))


def _empty_grads(call: Call, result: Result, grad: Tensor, for_bias: bool) -> Grads:
    return empty_grads(call, for_bias)


_forward = _backends("forward")
_decoded = Backend("triton-decoded", _decoded_forward, _decoded_declines, emulated=True)
_forward[-1:-1] = on_trial("attention", _attempt, _decoded)
# attend(call) -> Result
attend = Op("attention", lambda call: _problem(call, False), empty_result, _forward)
# attend_grad(call, result, grad, for_bias) -> Grads. The result may be that of more keys than the call holds: the
# gradients are then these keys' share.
attend_grad = Op("attention_grad", _backward_problem, _empty_grads, _backends("backward"))
