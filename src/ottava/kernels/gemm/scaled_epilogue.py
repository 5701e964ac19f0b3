"""The grouped GEMM of `scaled`, followed in the same kernel by an activation or its gradient, row factors and a cast.

One program computes one 128x128 tile of the product, and rounds it as if it had been stored. What comes of it is worked
out in pieces, which are 128 rows high and hold whole MX blocks both ways. Each is cast as in `grouped_cast`.

- Forward, the tile is the activation's input, which is stored for backward. If the activation is gated, the tile takes
  64 gates and their 64 values, however far apart they lie, and gives one piece. Otherwise each quarter does.
- Backward, the tile is the gradient of the activation's output, and is never stored. Each quarter meets the stored
  input, and gives a piece of that input's gradient: one for the gates and one for the values, unless those alternate.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels import spans
from ottava.kernels.gemm import grouped, scaled
from ottava.kernels.gemm.scaled import Kind, Lines, Views, apart
from ottava.kernels.operands import Epilogue, Fused, Product, Quantized
from ottava.kernels.quantize import grouped_cast, sources
from ottava.kernels.quantize.tiling import Place, transposed
from ottava.kernels.runtime import views
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch, strided
from ottava.kernels.runtime.views import Strided
from ottava.kernels.spans import SLAB

HALF = tl.constexpr(64)  # of a tile's columns
QUARTER = tl.constexpr(32)  # one MX block, and the shortest run of gates but 1


class _Rows(NamedTuple):
    """Those of one program, which are one slab. The vectors are `[128]`."""

    slab: tl.tensor
    index: tl.tensor  # in the whole matrix
    inside: tl.tensor  # false in the slab's padding
    live: tl.tensor  # false there and in the tail
    factor: tl.tensor


class _Targets(NamedTuple):
    """Where pieces go. Whatever is not asked for is 0."""

    rowwise: tl.tuple  # from `grouped_cast.pointers`
    columnwise: tl.tuple
    plain: tl.tuple  # the members of a `Strided`


@triton.jit
def _gates(column: tl.tensor, width: tl.tensor, FUNCTION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The input column of the gate of each `column` among `width` outputs, and how much further on its value lies."""
    if FUNCTION.interleave:
        gate, gap = column + column // FUNCTION.interleave * FUNCTION.interleave, FUNCTION.interleave
    else:
        gate, gap = column, width
    return gate, gap


@triton.jit
def _quarters(tile: tl.tensor) -> tl.tuple:
    """The four quarters of a tile, from left to right."""
    left, right = apart(tile, 2 * QUARTER)
    return apart(left, QUARTER) + apart(right, QUARTER)


@triton.jit
def _emit(
    x: tl.tensor, left: tl.tensor, rows: _Rows, targets: _Targets, DTYPE: tl.constexpr, REQUEST: tl.constexpr
) -> None:
    """Write every requested form of the FP32 piece `x` times the rows' factors. Its first column is `left`."""
    ROWWISE: tl.constexpr = REQUEST.rowwise
    COLUMNWISE: tl.constexpr = REQUEST.columnwise
    x = (x * rows.factor[:, None]).to(DTYPE).to(tl.float32)
    if REQUEST.plain:
        views.store(
            x, Strided(*targets.plain), rows.index, left + tl.arange(0, x.shape[1]), rows.inside[:, None], False
        )
    place = Place(tl.full((), 0, tl.int32), left, tl.full((), SLAB, tl.int32), left + x.shape[1])
    if ROWWISE is not None:
        grouped_cast.cast_slab(x, targets.rowwise, 0, place, rows.slab, 0, 0, DTYPE, ROWWISE, REQUEST)
    if COLUMNWISE is not None:
        x, place = tl.trans(x), transposed(place)
        grouped_cast.cast_slab(x, targets.columnwise, 0, place, rows.slab, 0, 0, DTYPE, COLUMNWISE, REQUEST)


@triton.jit
def _activate(
    tile: tl.tensor, left: tl.tensor, N: tl.tensor, rows: _Rows, targets: _Targets, EPILOGUE: tl.constexpr
) -> None:
    """Emit the activation of `tile`, from column `left` of the result on. The product has `N` columns."""
    FUNCTION: tl.constexpr = EPILOGUE.activation
    REQUEST: tl.constexpr = EPILOGUE.request
    if FUNCTION.gated:
        RUN: tl.constexpr = min(FUNCTION.interleave or HALF, HALF)
        a, u = apart(tile, RUN)
        value, _slope, _u_slope = sources.gated(a.to(tl.float32), u.to(tl.float32), FUNCTION)
        _emit(value, left, rows, targets, tile.dtype, REQUEST)
    else:
        quarters = _quarters(tile)
        for quarter in tl.static_range(4):
            if left + quarter * QUARTER < N:
                value, _slope = sources.ungated(quarters[quarter].to(tl.float32), FUNCTION)
                _emit(value, left + quarter * QUARTER, rows, targets, tile.dtype, REQUEST)


@triton.jit
def _inputs(stored: Strided, left: tl.tensor, rows: _Rows, WIDTH: tl.constexpr) -> tl.tensor:
    """FP32 `[128, WIDTH]` of the activation's input from column `left` on, with zeros in rows that are not live."""
    column = tl.multiple_of(left, QUARTER) + tl.arange(0, WIDTH)
    return views.load(stored, rows.index[:, None], column[None, :], rows.live[:, None]).to(tl.float32)


@triton.jit
def _differentiate(
    grad: tl.tensor,
    left: tl.tensor,
    N: tl.tensor,
    stored: Strided,
    rows: _Rows,
    targets: _Targets,
    EPILOGUE: tl.constexpr,
) -> tl.tensor:
    """Emit the gradient of the `stored` input, given the quarter `grad` at column `left` of the output's `N`.

    Returns the quarter's share of the factors' gradient, `[128]`.
    """
    FUNCTION: tl.constexpr = EPILOGUE.activation
    REQUEST: tl.constexpr = EPILOGUE.request
    DTYPE: tl.constexpr = grad.dtype
    grad = grad.to(tl.float32)
    if not FUNCTION.gated:
        value, slope = sources.ungated(_inputs(stored, left, rows, QUARTER), FUNCTION)
        share = tl.sum(grad * value, 1)
        _emit(grad * slope, left, rows, targets, DTYPE, REQUEST)
    elif FUNCTION.interleave == 1:
        a, u = _inputs(stored, 2 * left, rows, 2 * QUARTER).reshape(SLAB, QUARTER, 2).split()
        value, slope, u_slope = sources.gated(a, u, FUNCTION)
        share = tl.sum(grad * value, 1)
        _emit(tl.interleave(grad * slope, grad * u_slope), 2 * left, rows, targets, DTYPE, REQUEST)
    else:
        gate, gap = _gates(left, N, FUNCTION)
        a, u = _inputs(stored, gate, rows, QUARTER), _inputs(stored, gate + gap, rows, QUARTER)
        value, slope, u_slope = sources.gated(a, u, FUNCTION)
        share = tl.sum(grad * value, 1)
        _emit(grad * slope, gate, rows, targets, DTYPE, REQUEST)
        _emit(grad * u_slope, gate + gap, rows, targets, DTYPE, REQUEST)
    return share


@triton.jit(do_not_specialize=["experts", "M", "K"])
def scaled_gemm_epilogue_kernel(
    a: tl.tuple,
    b: tl.tuple,
    preactivation: tl.tuple,
    bias: tl.tensor,
    table: tl.tensor,
    experts: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    factors: tl.tensor,
    factor_grad_parts: tl.tensor,
    outputs: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """The product is `[M, N]`, over all groups. `preactivation` is written in forward, and read in backward.

    `outputs` holds the members of `_Targets`, and `factor_grad_parts` is `[N / 128, M]`.
    """
    FUNCTION: tl.constexpr = EPILOGUE.activation
    a, b, stored, targets = Views(*a), Views(*b), Strided(*preactivation), _Targets(*outputs)
    span, m, n = spans.of_tile(table, tl.program_id(0), experts, 0, tl.cdiv(N, SLAB), False)
    if m * SLAB >= span.size:  # a tile of a spare slab
        return
    left, i = n * (HALF if FUNCTION.gated and not EPILOGUE.gradient else SLAB), tl.arange(0, SLAB)
    if B.scattered:  # 64 gates, and then their values
        gate, gap = _gates(left, N // 2, FUNCTION)
        column = tl.max_contiguous(tl.multiple_of(gate + i // HALF * gap + i % HALF, HALF), HALF)
    else:
        column = n * SLAB + i
    row, of_expert = m * SLAB + i, span.group < experts
    down = Lines(span, m * SLAB, row, row < span.size)
    across = Lines(spans.equal_span(span.group, K if B.columnwise else N), n * SLAB, column, column < N)
    total = scaled.product_tile(a, b, down, across, tl.where(of_expert, K, 0), K, A, B)

    row, live = span.start + row, down.live & of_expert
    tile = tl.where(live[:, None], scaled.with_bias(total, bias, across, experts, N), 0.0)
    tile = tile.to(stored.base.dtype.element_ty)
    factor = tl.full((SLAB,), 1.0, tl.float32) if factors is None else tl.load(factors + row, live, 0.0).to(tl.float32)
    rows = _Rows(span.first_slab + m, row, down.live, live, factor)
    if EPILOGUE.gradient:
        quarters, share = _quarters(tile), tl.zeros((SLAB,), tl.float32)
        for quarter in tl.static_range(4):
            if left + quarter * QUARTER < N:
                share += _differentiate(quarters[quarter], left + quarter * QUARTER, N, stored, rows, targets, EPILOGUE)
        if factor_grad_parts is not None:
            tl.store(factor_grad_parts + n.to(tl.int64) * M + row, share, rows.inside)
    else:
        views.store(tile, stored, row, column, rows.inside[:, None] & across.live[None, :], False)
        _activate(tile, left, N, rows, targets, EPILOGUE)


@functools.cache
def _launch(a: Kind, b: Kind, epilogue: Epilogue, capability: int) -> Launch:
    pairs = epilogue.activation.gated and not epilogue.gradient
    b = b._replace(scattered=pairs and not 0 < epilogue.activation.interleave <= HALF.value)
    # Four warps read whole rows from SM100's tensor memory, so each gate is in the same thread as its value.
    # Any other epilogue would spill with so few.
    warps = 4 if pairs and 100 <= capability < 120 else 8
    options = {"num_warps": warps, "num_stages": 3, "maxnreg": 255}  # left to itself, ptxas may spill to stay at 128
    return Launch(scaled_gemm_epilogue_kernel, A=a, B=b, EPILOGUE=epilogue, **options)


def gemm(product: Product, preactivation: Tensor, fused: Fused) -> None:
    """Run a grouped fprop or dgrad of two MX copies in codes, and fill `fused.into` from its product."""
    a, b, groups, into = product.a, product.b, product.groups, fused.into
    assert isinstance(a, Quantized) and isinstance(b, Quantized) and groups is not None
    _, n, k = grouped.dimensions(product)
    copies = (grouped_cast.pointers(copy) or 0 for copy in (into.rowwise, into.columnwise))
    outputs = *copies, 0 if into.plain is None else strided(into.plain)
    kinds = scaled.kind_of(a, False), scaled.kind_of(b, product.gemm == "dgrad")
    launch = _launch(*kinds, fused.epilogue, hardware_of(preactivation.device).capability)
    launch(
        preactivation.device, (groups.slabs * ceil_div(n, SLAB.value),),
        scaled.operand(a), scaled.operand(b), strided(preactivation), product.bias, *groups, n, k,
        fused.factors, fused.factor_grad_parts, outputs,
    )  # fmt: skip
