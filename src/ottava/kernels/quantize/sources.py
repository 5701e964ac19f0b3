"""Device functions that produce a tile of a `DenseSource` in FP32: a load, a norm, an activation or a gradient.

The casts and the amax kernels start with these, so a norm or an activation that feeds a GEMM is never stored. On the
host, `split` takes a source apart; in a kernel, `named` and `produce` compute its tiles. A gated activation is `f(a) *
u`, where `a` and `u` are the two halves of its input, or alternate in runs of columns.
"""

import itertools
from typing import Any, Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.functions import Activation, Norm
from ottava.kernels.operands import Activated, DenseSource, Gathered, LogitGrad, Normalized, Stacked


class Producer(NamedTuple):
    """The compile-time half of a source: what is computed, without the tensors."""

    kind: Literal["load", "norm", "activation", "activation_grad", "logit_grad"]
    function: Norm | Activation | None = None
    paired: bool = False  # a gated gradient whose program gives a tile in each half: that of `a`, and that of `u`
    gathers: bool = False  # a load whose rows are listed
    cap: float | None = None  # of logits
    unzips: bool = False  # each gate lies beside its value, and the kernel calls `produce_unzipped`
    others: int = 0  # of a load: how many more tensors continue its rows

    @property
    def scattered(self) -> bool:
        """Whether a tile's neighbouring columns may lie far apart, which rules out shuffled rows: see `_pitched`."""
        function = self.function
        if not isinstance(function, Activation) or not function.gated or self.unzips:
            return False
        return (
            function.interleave % 8 != 0 if function.interleave else self.kind == "activation_grad" and not self.paired
        )


class Pitched(NamedTuple):
    """A matrix whose columns are adjacent, and whose rows start `pitch` elements apart."""

    base: tl.tensor
    pitch: tl.tensor


class Loss(NamedTuple):
    """What a `LogitGrad` holds beside the logits, as device code sees it: four vectors `[rows]`, and three scalars."""

    columns: tl.tensor
    lse: tl.tensor
    grad: tl.tensor
    softmax_grad: tl.tensor
    scale: tl.tensor
    target: tl.tensor
    uniform: tl.tensor


class Inputs(NamedTuple):
    """The tensors of a source, as device code sees them. Those that its kind lacks are 0."""

    x: Pitched
    grad: Pitched  # of the activation's output
    gamma: tl.tensor  # `[columns]`
    rstd: tl.tensor  # `[rows]`
    beta: tl.tensor  # `[columns]`
    mean: tl.tensor  # `[rows]`
    picks: tl.tensor  # `[rows]`: which row of `x` each is
    loss: tl.tuple  # the members of a `Loss`
    others: tl.tuple  # for each tensor that continues `x`: its pointer, and the number of its first row


class Produced(NamedTuple):
    """What `produce` gives: FP32 tiles of `[rows, columns]`. The compiler drops those that a kernel leaves unused."""

    # The source's tile. If the producer is paired, the second is the tile at the same place in the second half.
    halves: tuple[tl.tensor, tl.tensor]
    # For an activation's gradient, `grad * activation(x)`. Its row sums are the gradient of factors on the rows.
    factor_grad_terms: tl.tensor


_LOAD = Producer("load")


def _pitched(matrix: Tensor) -> tuple[Tensor, int]:
    """The members of a `Pitched`: the matrix, copied if its columns are not adjacent, and its row stride.

    With columns apart, Triton would give each lane a row, and 3.6 reduces wrongly over the layout that
    `tiling.in_order` then makes.
    """
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return matrix, matrix.stride(0)


def split(source: DenseSource) -> tuple[Producer, tuple[Any, ...]]:
    """A source's compile-time half, and the tuple of its tensors that a kernel takes and passes to `named`."""
    if isinstance(source, Tensor):
        return _LOAD, (_pitched(source),)
    x = _pitched(source.x)
    if isinstance(source, Gathered):
        return Producer("load", gathers=True), (x, source.picks)
    if isinstance(source, Stacked):
        tops = itertools.accumulate(part.shape[0] for part in (source.x, *source.others))
        return Producer("load", others=len(source.others)), (x, tuple(zip(source.others, tops)))
    if isinstance(source, Normalized):
        shifts = (source.beta, source.mean) if source.norm.centered else ()
        return Producer("norm", source.norm), (x, source.gamma, source.rstd, *shifts)
    if isinstance(source, LogitGrad):
        scale, cap, target, uniform = source.scoring
        loss = source.columns, source.lse, source.grad, source.softmax_grad, scale, target, uniform
        return Producer("logit_grad", cap=cap), (x, loss)
    if isinstance(source, Activated):
        return Producer("activation", source.activation), (x,)
    paired = source.activation.gated and not source.activation.interleave
    return Producer("activation_grad", source.activation, paired), (x, _pitched(source.grad))


@triton.jit
def named(source: tl.tuple, PRODUCER: tl.constexpr) -> Inputs:
    """The tuple that `split` made on the host, with its members named."""
    grad, gamma, rstd, beta, mean, picks, loss, others = (0, 0), 0, 0, 0, 0, 0, 0, 0
    if PRODUCER.kind == "norm" and PRODUCER.function.centered:
        x, gamma, rstd, beta, mean = source
    elif PRODUCER.kind == "norm":
        x, gamma, rstd = source
    elif PRODUCER.kind == "activation_grad":
        x, grad = source
    elif PRODUCER.kind == "logit_grad":
        x, loss = source
    elif PRODUCER.gathers:
        x, picks = source
    elif PRODUCER.others:
        x, others = source
    else:
        (x,) = source
    return Inputs(Pitched(*x), Pitched(*grad), gamma, rstd, beta, mean, picks, loss, others)


@triton.jit
def as_stored(x: tl.tensor, dtype: tl.constexpr, PRODUCER: tl.constexpr) -> tl.tensor:
    """FP32 `x`, rounded as if it had been stored in `dtype` and loaded again, so that fusing changes no bit."""
    if PRODUCER.kind != "load":
        x = x.to(dtype).to(tl.float32)
    return x


@triton.jit
def load_tile(matrix: Pitched, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The FP32 tile `[len(row), len(column)]`, zero where `mask` is false."""
    pointers = matrix.base + row.to(tl.int64)[:, None] * matrix.pitch + column[None, :]
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _load_stacked(
    inputs: Inputs, row: tl.tensor, column: tl.tensor, mask: tl.tensor, OTHERS: tl.constexpr
) -> tl.tensor:
    """`load_tile`, with each row from the tensor that holds it."""
    row = row.to(tl.int64)[:, None]
    starts = inputs.x.base + row * inputs.x.pitch
    for index in tl.static_range(OTHERS):
        base, top = inputs.others[index]
        starts = tl.where(row >= top, base + (row - top) * inputs.x.pitch, starts)
    return tl.load(starts + column[None, :], mask, other=0.0).to(tl.float32)


@triton.jit
def affine(standardized: tl.tensor, gamma: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    """`standardized` times the norm's weight, in FP32. The caller adds the bias."""
    gamma = gamma.to(tl.float32)
    if NORM.zero_centered_gamma:
        gamma += 1.0
    return standardized * gamma


@triton.jit
def _sigmoid(x: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """`sigmoid(SLOPE * x)`."""
    root = tl.rsqrt(1.0 + tl.exp2(x * (-1.4426950408889634 * SLOPE)))  # two instructions, where `/` takes eight
    return tl.fma(root, root, 0.0)  # a plain product would be fused into its sums, differently in each kernel


@triton.jit
def _capped(x: tl.tensor, CAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`CAP * tanh(x / CAP)`, and its derivative."""
    tanh = 2.0 * _sigmoid(x, 2.0 / CAP) - 1.0
    return CAP * tanh, 1.0 - tanh * tanh


@triton.jit
def ungated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`f(x)` and its derivative, each in the shape of FP32 `x`."""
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
    """`f(a) * u`, its derivative by `a` and its derivative by `u`, each in the shape of FP32 `a`.

    The compiler drops what the caller leaves unused.
    """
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
def activate(
    x: Pitched, row: tl.tensor, column: tl.tensor, columns: tl.tensor, mask: tl.tensor, FUNCTION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile of the activation of `x`, which has `columns` outputs, and its derivatives as `gated` gives them.

    Without a gate the two derivatives are the same.
    """
    if FUNCTION.gated:
        run = FUNCTION.interleave if FUNCTION.interleave else columns  # `x` alternates between runs of `a` and of `u`
        gate = column // run * (2 * run) + column % run if FUNCTION.interleave else column
        value, slope, u_slope = gated(load_tile(x, row, gate, mask), load_tile(x, row, gate + run, mask), FUNCTION)
    else:
        value, slope = ungated(load_tile(x, row, column, mask), FUNCTION)
        u_slope = slope
    return value, slope, u_slope


@triton.jit
def _activation_or_grad(
    inputs: Inputs, row: tl.tensor, column: tl.tensor, columns: tl.tensor, mask: tl.tensor, PRODUCER: tl.constexpr
) -> Produced:
    """`produce` for an activation, or for the gradient of its input."""
    FUNCTION: tl.constexpr = PRODUCER.function
    # An unpaired gated gradient works out both slopes for each of its columns, and keeps one.
    PICKS: tl.constexpr = PRODUCER.kind == "activation_grad" and FUNCTION.gated and not PRODUCER.paired
    outputs = columns // (1 + PICKS)
    if PICKS:  # from a column of the activation's input to that of its output
        run = FUNCTION.interleave if FUNCTION.interleave else outputs
        is_up = (column // run % 2 == 1)[None, :]
        column = column // (2 * run) * run + column % run
    value, slope, u_slope = activate(inputs.x, row, column, outputs, mask, FUNCTION)
    if PRODUCER.kind == "activation_grad":
        grad = load_tile(inputs.grad, row, column, mask)
        if PICKS:  # two columns share each value, and the factors' gradient must count it once
            slope, value = tl.where(is_up, u_slope, slope), tl.where(is_up, 0.0, value)
        produced = Produced((grad * slope, grad * u_slope), grad * value)
    else:
        produced = Produced((value, value), value)
    return produced


@triton.jit
def produce_unzipped(
    inputs: Inputs,
    row: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    PRODUCER: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Produced:
    """`produce` for `WIDTH` columns from `left` on, where `a` and `u` alternate column by column.

    It loads whole rows and parts them in registers. `produce` would load every other element, one at a time.
    """
    FUNCTION: tl.constexpr = PRODUCER.function
    GRADIENT: tl.constexpr = PRODUCER.kind == "activation_grad"
    PAIRS: tl.constexpr = WIDTH // 2 if GRADIENT else WIDTH
    first, pairs = left // (1 + GRADIENT), columns // (1 + GRADIENT)
    column, live = 2 * first + tl.arange(0, 2 * PAIRS), (row < rows)[:, None]
    x = load_tile(inputs.x, row, column, live & (column < 2 * pairs)[None, :])
    a, u = tl.split(x.reshape(row.shape[0], PAIRS, 2))
    value, slope, u_slope = gated(a, u, FUNCTION)
    if GRADIENT:
        pair = first + tl.arange(0, PAIRS)
        grad = load_tile(inputs.grad, row, pair, live & (pair < pairs)[None, :])
        zipped = tl.join(grad * slope, grad * u_slope).reshape(row.shape[0], WIDTH)
        produced = Produced((zipped, zipped), grad * value)
    else:
        produced = Produced((value, value), value)
    return produced


@triton.jit
def _normalize(
    inputs: Inputs,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    NORM: tl.constexpr,
) -> tl.tensor:
    """The FP32 tile `[len(row), len(column)]` of a norm whose row statistics are known, zero past the edges."""
    x = load_tile(inputs.x, row, column, mask)
    if NORM.centered:
        x -= tl.load(inputs.mean + row, row < rows, other=0.0)[:, None]
    x *= tl.load(inputs.rstd + row, row < rows, other=0.0)[:, None]
    x = affine(x, tl.load(inputs.gamma + column, column < columns, other=0.0)[None, :], NORM)
    if NORM.centered:
        x = tl.where(mask, x + tl.load(inputs.beta + column, column < columns).to(tl.float32)[None, :], 0.0)
    return x


@triton.jit
def scored(x: tl.tensor, scale: tl.tensor, CAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What a softmax takes in place of the FP32 logits `x`, as `Scoring` describes it, and its derivative."""
    z, slope = x * scale, scale
    if CAP is not None:
        z, slope = _capped(z, CAP)
        slope *= scale
    return z, slope


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` in two instructions where that takes five. Subnormal results are 0."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _logit_grad(
    inputs: Inputs, row: tl.tensor, column: tl.tensor, rows: tl.tensor, mask: tl.tensor, CAP: tl.constexpr
) -> tl.tensor:
    """The FP32 tile `[len(row), len(column)]` of a `LogitGrad`, zero past the edges."""
    loss, inside = Loss(*inputs.loss), row < rows
    z, slope = scored(load_tile(inputs.x, row, column, mask), loss.scale, CAP)
    softmax = exp(z - tl.load(loss.lse + row, inside, other=0.0)[:, None])
    is_target = column[None, :] == tl.load(loss.columns + row, inside, other=0).to(tl.int32)[:, None]
    grad = tl.load(loss.grad + row, inside, other=0.0)[:, None]
    wanted = tl.where(is_target, grad * (loss.uniform + loss.target), grad * loss.uniform)
    z_grad = tl.load(loss.softmax_grad + row, inside, other=0.0)[:, None] * softmax - wanted
    return tl.where(mask & (grad != 0), z_grad * slope, 0.0)


@triton.jit
def produce(
    inputs: Inputs, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor, PRODUCER: tl.constexpr
) -> Produced:
    """The tile `[len(row), len(column)]` of a source of `[rows, columns]`, in FP32, and zero past its edges.

    If the producer is paired, `columns` is the width of one half.
    """
    FUNCTION: tl.constexpr = PRODUCER.function
    mask = (row < rows)[:, None] & (column < columns)[None, :]
    if PRODUCER.kind == "load":
        if PRODUCER.gathers:
            row = tl.load(inputs.picks + row, row < rows, other=0)
        OTHERS: tl.constexpr = PRODUCER.others
        x = _load_stacked(inputs, row, column, mask, OTHERS) if OTHERS else load_tile(inputs.x, row, column, mask)
        produced = Produced((x, x), x)
    elif PRODUCER.kind == "norm":
        x = _normalize(inputs, row, column, rows, columns, mask, FUNCTION)
        produced = Produced((x, x), x)
    elif PRODUCER.kind == "logit_grad":
        CAP: tl.constexpr = PRODUCER.cap
        x = _logit_grad(inputs, row, column, rows, mask, CAP)
        produced = Produced((x, x), x)
    else:
        produced = _activation_or_grad(inputs, row, column, columns, mask, PRODUCER)
    return produced
