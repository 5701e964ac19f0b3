"""Whether FP8 makes a call of attention faster on Hopper. Where it does not, the call runs in 16 bits, and says so.

The casts cost in proportion to the tokens, and the products save in proportion to the scores. So FP8 pays once a query
sees enough keys. `benchmarks/attention_sweep.py --fp8` checks the figures here.

The choice never depends on whether a gradient is wanted, since a checkpoint's two forward passes must agree.
"""

import functools
import warnings

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ottava.common import report
from ottava.kernels.attention.records import Call
from ottava.kernels.runtime.device import hardware_of


def in_faster_precision(call: Call, tokens: tuple[int, int] | None = None) -> Call:
    """`call`, but without FP8 if that would slow it down and the recipe does not insist. Only Hopper is measured.

    `tokens` counts the packed queries and keys in use, if the call's table picks only a part of its tensors.
    """
    fp8 = call.plan.fp8
    if fp8 is None or fp8.always or call.q.itemsize != 2 or hardware_of(call.q.device).without_gluon():
        return call
    if torch.compiler.is_exporting():  # the program must serve every length, on any device
        return call
    reason = _never_pays(call) or _too_short(call, tokens or (call.q.shape[0], call.k.shape[0]))
    if reason is None:
        return call
    decision = _announced(reason)
    for listener in report.listeners:
        listener.add(decision)
    return call._replace(plan=call.plan._replace(fp8=None))


@functools.cache
def _announced(reason: str) -> report.Decision:
    """The decision that `explain` shows. The first call for each reason warns."""
    cure = "a recipe with fp8_dpa='always' runs such calls in FP8 too"
    warnings.warn(f"some attention runs in 16 bits, since FP8 {reason}; {cure}", stacklevel=2)
    return report.Decision("attention_precision", "FP8 where faster", "16-bit", False, {"FP8": reason})


def _never_pays(call: Call) -> str | None:
    """Why no length would make FP8 the faster, as far as the host can tell; or None."""
    plan, sequences, dims = call.plan, call.sequences, (call.q.shape[-1], call.v.shape[-1])
    if not (dims == (128, 128) or 128 < max(dims) <= 256) or dims[0] % 16 or dims[1] % 16:
        return "is reliably faster only with heads of 128 to 256, in multiples of 16"
    if not plan.switches.kernels or any(x is not None for x in (call.terms.bias, call.terms.hidden, call.pages)):
        return "is faster only on the backend hopper, which takes no bias tensor, full mask or cache"
    if sequences is not None and (sequences.own_bands or plan.layout != "thd"):
        return "is faster only on long sequences, and the lengths or masks of these are in a table on the device"
    if dims == (128, 128) and (plan.switches.deterministic or plan.band.windowed):
        return "is no faster with heads of 128, in a window or in deterministic mode"
    return None


def _too_short(call: Call, tokens: tuple[int, int]) -> str | None:
    """Why the call is too short for FP8, or None.

    Packed sequences must pay at their mean length, since uneven lengths would only give more scores. They must also pay
    at their longest, since their tensors may be mostly padding. A length that `torch.compile` cannot see does not pay.
    """
    lengths = [call.longest]
    if call.table is not None and (count := call.table.shape[0]):
        lengths.insert(0, (tokens[0] // count, tokens[1] // count))
    if all(guard_or_false(_scores(call, *sizes) > _cost_of_casts(call, *sizes)) for sizes in lengths):
        return None
    return "is faster only where a query sees more keys, so that its products save what its casts cost"


def _cost_of_casts(call: Call, queries: int, keys: int) -> int:
    """How many scores must be multiplied in FP8 to pay for the casts, in one query head of a sequence."""
    (heads, dim), (key_heads, value_dim) = call.q.shape[-2:], call.v.shape[-2:]
    per_query = 2500 if dim == value_dim == 128 else 2200 if dim <= 192 and value_dim <= 128 else 1500
    if call.plan.softcap or call.terms.slopes is not None:  # the softmax then hides more of the products
        per_query *= 2
    per_key = per_query * key_heads * (dim + value_dim) // (heads * dim)  # the casts cost the same for each channel
    return per_query * queries + per_key * keys


def _scores(call: Call, queries: int, keys: int) -> int:
    """About how many scores of one head of a sequence lie in the band: its area in their rectangle."""
    band = call.plan.band

    def below(diagonal: int) -> int:
        """Twice the area of the keys up to `diagonal` past each query, as a sum of four triangles."""
        sides = queries + diagonal, diagonal, queries + diagonal - keys, diagonal - keys
        whole, above, beyond, both = (torch.sym_max(side, 0) ** 2 for side in sides)
        return whole - above - beyond + both

    diagonal = band.diagonal(queries, keys)
    return (below(diagonal + band.ahead) - below(diagonal - band.behind)) // 2
