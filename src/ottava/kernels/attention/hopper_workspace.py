"""Where `hopper_wide` leaves dS for the product that makes dQ: a matrix of 128 columns, with a row for each key.

Every 128 queries of a head have a run of rows, from the first key of the round that they see. The runs are equally
long, or under a causal mask they form a triangle, which takes half the room.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ottava.common.formats import ceil_div, round_up
from ottava.kernels.attention.records import Call
from ottava.kernels.attention.scores import SequenceSpan

WORKSPACE = 2**31  # bytes of dS in one round, unless that would leave multiprocessors idle
NARROWEST_STRIPE = 1024  # keys in one round, below which the partial sums of dQ cost more than dS


class Rounds(NamedTuple):
    """How a call's dS is cut up. The workspace is linear in the length."""

    stripe: int  # the keys of each sequence in one round
    rows: int  # in a run, or in the mean run of the longest sequence's triangle
    triangle: bool = False


class Round(NamedTuple):
    """One of them, inside a kernel."""

    start: tl.tensor  # its first key
    rows: tl.tensor
    triangle: tl.tensor  # 0 or 1


def rounds_of(call: Call, row_bytes: int, processors: int) -> Rounds:
    """`row_bytes` is the size of dS for one key of each sequence, and all queries."""
    (queries, longest), band = call.longest, call.plan.band
    keys, one_wave = round_up(longest, 64), 64 * processors * longest * call.k.shape[-1] // call.k.numel()
    widest = round_up(max(WORKSPACE // row_bytes, NARROWEST_STRIPE, one_wave), 64)
    window = round_up(band.behind + band.ahead + 128, 64) + 64
    half = 64 * ceil_div(queries, 128)
    if _sees_no_later_key(call) and half < min(keys, window) and half <= widest:
        return Rounds(keys, half + 64, triangle=True)  # the tiles on the diagonal are whole
    if window <= widest:
        return Rounds(keys, min(keys, window))
    stripe = round_up(ceil_div(keys, ceil_div(keys, widest)), 64)
    return Rounds(stripe, stripe)


def _sees_no_later_key(call: Call) -> bool:
    """Whether the host can tell that query i sees no key past i."""
    band, sequences = call.plan.band, call.sequences
    if sequences is None:
        queries, keys = call.longest
        return band.ahead == 0 and (keys <= queries or not band.bottom_right)
    return band.ahead == 0 and not sequences.own_bands and (sequences.square or not band.bottom_right)


@triton.jit
def row_of_key_0(row: tl.tensor, query: tl.tensor, span: SequenceSpan, now: Round) -> tl.tensor:
    """Where key 0 would lie in the run that holds `query`, whose scratch row is `row`."""
    tile, first_seen = query >> 7, tl.maximum((query & -128) + span.lowest & -64, now.start)
    saved = now.triangle * tile * (now.rows - 64 * (tile + 1))  # by the earlier runs, of 128, 256, ... rows
    return (row >> 7) * now.rows - saved - first_seen
