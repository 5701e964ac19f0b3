"""Device functions that choose, for each NVFP4 block, whether its amax maps to 6 or to 4.

E2M1 has no value between 4 and 6, so a block with several values near its amax may lose less at 4. Both are tried.
Errors are added in the reference's order and without fused multiply-adds, since near ties turn on the last bit.
"""

import triton
import triton.language as tl

from ottava.kernels.quantize import codec


@triton.jit
def _added_in_order(total: tl.tensor, x: tl.tensor) -> tl.tensor:
    """`total`, `[rows, blocks]`, plus the elements of `x`, `[rows, blocks, width]`, from left to right."""
    if x.shape[2] == 2:
        first, second = x.split()
        total = total + first + second
    else:
        first, second = x.reshape(x.shape[0], x.shape[1], 2, x.shape[2] // 2).permute(0, 1, 3, 2).split()
        total = _added_in_order(_added_in_order(total, first), second)
    return total


@triton.jit
def _folded(x: tl.tensor) -> tl.tensor:
    """The sums of `x`, `[tiles, rows, blocks]`, over its rows: the upper half plus the lower, until one row is left."""
    if x.shape[1] > 1:
        x = _folded(tl.sum(x.reshape(x.shape[0], 2, x.shape[1] // 2, x.shape[2]), 1))
    return x


@triton.jit
def _error(
    blocks: tl.tensor, exact: tl.tensor, outer: tl.tensor, total: tl.tensor, dtype: tl.constexpr, SCHEME: tl.constexpr
) -> tl.tensor:
    """`[rows, blocks]`: what each block loses under the factor `exact`. Each row of a 2-D block gets its error."""
    ELEMENT: tl.constexpr = SCHEME.element
    multiplier, factor = codec.two_level_scale(exact, outer, dtype)
    codes = codec.nearest(blocks * multiplier[:, :, None], ELEMENT)
    total, _ = tl.broadcast(total, exact)
    decoded = codes * codec.microscales(factor, SCHEME)[:, :, None] * total[:, :, None]
    wrong = tl.div_rn(decoded, tl.full(decoded.shape, SCHEME.two_level_max, tl.float32)) - blocks
    if SCHEME.four_over_six == "MAE":
        wrong = tl.abs(wrong)
    else:  # a plain product would be fused with the sum that follows
        wrong = tl.fma(wrong, wrong, tl.zeros_like(wrong))
    error = _added_in_order(tl.zeros_like(exact), wrong)
    if SCHEME.block[0] > 1:
        stacked = error.reshape(exact.shape[0] // 16, 16, exact.shape[1])
        error = tl.broadcast_to(_folded(stacked), stacked.shape).reshape(exact.shape[0], exact.shape[1])
    return error


@triton.jit
def better_factor(
    blocks: tl.tensor, amax: tl.tensor, outer: tl.tensor, total: tl.tensor, dtype: tl.constexpr, SCHEME: tl.constexpr
) -> tl.tensor:
    """The unrounded factors `[rows, blocks]` of `blocks`, which is `[rows, blocks, 16]`. Ties go to 6.

    `amax` is that of each block. `total` is that of the matrix or of each row, and `outer` its multiplier.
    """
    six = tl.div_rn(amax, tl.full(amax.shape, 6.0, tl.float32)) * outer
    four = six * 1.5
    loses_less = _error(blocks, four, outer, total, dtype, SCHEME) < _error(blocks, six, outer, total, dtype, SCHEME)
    return tl.where(loses_less, four, six)
