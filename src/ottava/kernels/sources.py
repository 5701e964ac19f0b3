"""Device functions that produce a tile of a `Source` in FP32: a load, a norm, an activation or its gradient."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.functions import Activation, Norm
from ottava.kernels.records import Activated, Normalized, Source


class Producer(NamedTuple):
    """The compile-time half of a source."""

    kind: str
    function: Norm | Activation | None = None
    paired: bool = False  # one tile of input gives a tile in each half of the output

    @property
    def scattered(self) -> bool:
        """Whether a tile's neighbouring columns may be far apart. Then rows cannot be dealt: see `_by_rows`."""
        function = self.function
        if not isinstance(function, Activation) or not function.gated:
            return False
        return (
            function.interleave % 8 != 0 if function.interleave else self.kind == "activation_grad" and not self.paired
        )


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    registers: int | None = None  # a cap, to fit one more program on a processor
    dealt: bool = True  # see `dealt_rows`

    @property
    def run(self) -> int:
        """Rows that a thread holds, at 8 columns each."""
        return self.rows * self.columns // (256 * self.warps) if self.dealt else 1


_LOAD = Producer("load")


def _by_rows(matrix: Tensor) -> tuple[Tensor, int]:
    """The pointer and the pitch, of a copy if the columns are not adjacent.

    Otherwise Triton would deal rows to lanes, and 3.6 reduces wrongly over the layout that `in_order` then makes.
    """
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return matrix, matrix.stride(0)


def split(source: Source) -> tuple[Producer, tuple[Any, ...]]:
    """The compile-time and run-time halves."""
    if isinstance(source, Tensor):
        return _LOAD, (_by_rows(source),)
    x = _by_rows(source.x)
    if isinstance(source, Normalized):
        shifts = (source.beta, source.mean) if source.norm.centered else ()
        return Producer("norm", source.norm), (x, source.gamma, source.rstd, *shifts)
    if isinstance(source, Activated):
        return Producer("activation", source.activation), (x,)
    paired = source.activation.gated and not source.activation.interleave
    return Producer("activation_grad", source.activation, paired), (x, _by_rows(source.grad))


@triton.jit
def dealt_rows(top: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """A tile's row numbers, shuffled so that Triton's round-robin layout gives each thread adjacent rows.

    Column blocks then reduce mostly in registers, and a transposed store starts from whole words.
    """
    THREADS: tl.constexpr = TILING.rows // TILING.run
    i = tl.arange(0, TILING.rows)
    return top + i % THREADS * TILING.run + i // THREADS


@triton.jit
def in_order(tile: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Undo the shuffle of `dealt_rows`. This only renames registers."""
    dealt = tile.reshape(TILING.run, TILING.rows // TILING.run, TILING.columns)
    return tl.permute(dealt, 1, 0, 2).reshape(TILING.rows, TILING.columns)


@triton.jit
def _load(matrix: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    base, pitch = matrix
    return tl.load(base + row.to(tl.int64)[:, None] * pitch + column[None, :], mask, other=0.0).to(tl.float32)


@triton.jit
def affine(standardized: tl.tensor, gamma: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    gamma = gamma.to(tl.float32)
    if NORM.zero_centered_gamma:
        gamma += 1.0
    return standardized * gamma


@triton.jit
def _sigmoid(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(x * (-1.4426950408889634 * SLOPE)))  # two instructions, where `/` takes eight
    return tl.fma(root, root, 0.0)  # a plain product would be fused into its sums, differently in each kernel


@triton.jit
def _capped(x: tl.tensor, CAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    tanh = 2.0 * _sigmoid(x, 2.0 / CAP) - 1.0
    return CAP * tanh, 1.0 - tanh * tanh


@triton.jit
def ungated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope."""
    if ACTIVATION.function == "swish":
        s = _sigmoid(x, ACTIVATION.alpha)
        value = x * s
        slope = s + ACTIVATION.alpha * value * (1.0 - s)
    elif ACTIVATION.function == "gelu":  # the tanh form, as a sigmoid
        s = _sigmoid(x * (1.0 + 0.044715 * x * x), 1.5957691216057308)
        value = x * s
        slope = s + value * (1.0 - s) * (1.5957691216057308 + 0.21406444881780074 * x * x)
    elif ACTIVATION.function == "sigmoid":
        value = _sigmoid(x, 1.0)
        slope = value * (1.0 - value)
    elif ACTIVATION.function == "situ":
        s = _sigmoid(x, 1.0)
        capped, slope = _capped(x, ACTIVATION.cap)
        value = capped * s
        slope = slope * s + value * (1.0 - s)
    elif ACTIVATION.function == "tanh_srelu":
        capped, slope = _capped(x, ACTIVATION.cap)
        capped = tl.where(x <= 0, 0.0, capped)
        value = capped * capped
        slope *= 2.0 * capped
    elif ACTIVATION.function == "relu":
        value = tl.where(x < 0, 0.0, x)  # unlike `maximum`, keeps NaN
        slope = tl.where(x > 0, 1.0, 0.0)
    else:
        positive = tl.where(x < 0, 0.0, x)
        value = positive * positive
        slope = 2.0 * positive
    return value, slope


@triton.jit
def gated(a: tl.tensor, u: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The value, and its slopes in `a` and `u`. The compiler drops what the caller leaves unused."""
    if ACTIVATION.limit is None:
        value, slope = ungated(a, ACTIVATION)
        u_slope = value
        if ACTIVATION.up_cap is not None:
            u, u_slope = _capped(u, ACTIVATION.up_cap)
            u_slope *= value
    else:
        LIMIT: tl.constexpr = ACTIVATION.limit
        value, slope = ungated(tl.where(a > LIMIT, LIMIT, a), ACTIVATION)
        slope = tl.where(a > LIMIT, 0.0, slope)
        u_slope = tl.where(tl.abs(u) > LIMIT, 0.0, value)
        u = tl.where(u > LIMIT, LIMIT, tl.where(u < -LIMIT, -LIMIT, u)) + ACTIVATION.offset
    return value * u, slope * u, u_slope


@triton.jit
def _activate(
    source: tl.tuple, row: tl.tensor, column: tl.tensor, columns: tl.tensor, mask: tl.tensor, PRODUCER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    FUNCTION: tl.constexpr = PRODUCER.function
    # An unpaired gated gradient works out both slopes for each of its columns, and keeps one.
    PICKS: tl.constexpr = PRODUCER.kind == "activation_grad" and FUNCTION.gated and not PRODUCER.paired
    run = FUNCTION.interleave if FUNCTION.interleave else columns // (1 + PICKS)
    if PICKS:
        is_up = (column // run % 2 == 1)[None, :]
        column = column // (2 * run) * run + column % run
    if FUNCTION.gated:
        gate = column // run * (2 * run) + column % run if FUNCTION.interleave else column
        a, u = _load(source[0], row, gate, mask), _load(source[0], row, gate + run, mask)
        x, slope, twin = gated(a, u, FUNCTION)
    else:
        x, slope = ungated(_load(source[0], row, column, mask), FUNCTION)
        twin = x
    echo = x
    if PRODUCER.kind == "activation_grad":
        grad = _load(source[1], row, column, mask)
        if PICKS:
            slope, echo = tl.where(is_up, twin, slope), tl.where(is_up, 0.0, echo)
        x, twin, echo = grad * slope, grad * twin, grad * echo
    return x, twin, echo


@triton.jit
def produce(
    source: tl.tuple, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor, PRODUCER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile, zero past the edges, and its twin if the producer is paired. Then `columns` is the width of a half.

    For an activation's gradient, the third tile is the incoming gradient times the activation.
    """
    FUNCTION: tl.constexpr = PRODUCER.function
    mask = (row < rows)[:, None] & (column < columns)[None, :]
    if PRODUCER.kind == "load" or PRODUCER.kind == "norm":
        x = _load(source[0], row, column, mask)
        twin, echo = x, x
    else:
        x, twin, echo = _activate(source, row, column, columns, mask, PRODUCER)
    if PRODUCER.kind == "norm":
        if FUNCTION.centered:
            x -= tl.load(source[4] + row, row < rows, other=0.0)[:, None]
        x *= tl.load(source[2] + row, row < rows, other=0.0)[:, None]
        x = affine(x, tl.load(source[1] + column, column < columns, other=0.0)[None, :], FUNCTION)
        if FUNCTION.centered:
            x = tl.where(mask, x + tl.load(source[3] + column, column < columns).to(tl.float32)[None, :], 0.0)
    return x, twin, echo
