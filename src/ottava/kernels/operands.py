"""The data types of a linear layer: what a cast reads, what it writes, and what a GEMM multiplies.

    Source  --cast, as a Request asks-->  CastResult of Quantized copies  --two make a-->  Product

Experts use the same types, with `Groups`. A dense layer is the case without them.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ottava.common.formats import E2M1, E4M3, E5M2, ROW, TENSOR, Scheme, ceil_div, round_up
from ottava.common.functions import Activation, Norm

CODE_DTYPES = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2, E2M1: torch.float4_e2m1fn_x2}
SCALE_DTYPES = {"e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn}
SLAB = 128  # rows
STRIP = 256  # outputs in a row of an activation, for which forward notes the steepest slope


class Span(NamedTuple):
    """Where one group lies."""

    group: int
    start: int  # its first row
    size: int  # its number of rows
    first_slab: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.size)

    @property
    def slabs(self) -> slice:
        return slice(self.first_slab, self.first_slab + ceil_div(self.size, SLAB))


class Groups(NamedTuple):
    """How `rows` rows split among `experts`. Rows left over form one more group, the tail, which computes as 0.

    A quantized copy cuts each group into slabs of 128 rows, the last one zero-padded. So no scale and no GEMM tile
    spans two groups, whatever their sizes, and the transpose of a slab is contiguous.
    """

    # Int32 `[experts + 1 + slabs, 4]`: the `Span` of each group and of the tail, then that of each slab's group.
    # None means groups of equal size, as those of stacked weights are.
    table: Tensor | None
    experts: int
    rows: int

    @property
    def slabs(self) -> int:
        """How many slabs suffice for any sizes."""
        if self.table is None:
            return self.experts * ceil_div(self.rows // self.experts, SLAB)
        return self.rows // SLAB + self.experts + 1

    @property
    def amax_parts(self) -> int:
        """A group's amax is taken in this many parts, which fill a GPU without needing atomics or a zeroed buffer."""
        return 256 if self.experts <= 32 else 64

    def spans(self) -> list[Span]:
        """The span of each group, without the tail. This waits for the device."""
        if self.table is not None:
            return [Span(*span) for span in self.table[: self.experts].tolist()]
        size = self.rows // self.experts
        return [Span(group, group * size, size, group * ceil_div(size, SLAB)) for group in range(self.experts)]


class Routes(NamedTuple):
    """Each token's `k` routes, sorted by expert and then by token, so that each route has one row.

    A route to no expert has its row in the tail. All four tensors are int32.
    """

    sizes: Tensor  # `[experts]`: how many rows each expert gets
    tokens: Tensor  # `[rows]`: the token of each row
    order: Tensor  # `[rows]`: the route of each row, as `token * k + slot`
    by_token: Tensor  # `[tokens, 2 * k + 1]`: the way back, as a route map (`permute.py`)


# Sources: matrices, or descriptions of matrices that a kernel computes tile by tile and never stores.


class Gathered(NamedTuple):
    """`x[picks]`: the rows of `x` that are listed."""

    x: Tensor
    picks: Tensor  # `[rows]`, contiguous


class Stacked(NamedTuple):
    """The rows of `x`, and then those of each of `others`. All are contiguous, with one dtype and one width."""

    x: Tensor
    others: tuple[Tensor, ...]


class Normalized(NamedTuple):
    """The norm of `x`, `[rows, columns]`, given each row's mean and reciprocal standard deviation."""

    x: Tensor
    gamma: Tensor
    beta: Tensor | None
    mean: Tensor | None
    rstd: Tensor
    norm: Norm


class Activated(NamedTuple):
    """The activation of `x`. A gated one has half as many columns."""

    x: Tensor
    activation: Activation


class ActivationGrad(NamedTuple):
    """The gradient of `x`, given `grad`, the gradient of its activation."""

    x: Tensor
    grad: Tensor
    activation: Activation


class Scoring(NamedTuple):
    """How a cross entropy scores logits `x`.

    Its softmax takes `z = cap * tanh(scale * x / cap)`, or without a cap `scale * x`, and is held against the
    distribution `uniform + target * one_hot`.
    """

    scale: float = 1.0
    cap: float | None = None
    target: float = 1.0
    uniform: float = 0.0


class LogitGrad(NamedTuple):
    """The gradient of a cross entropy by its logits `x`, `[rows, columns]`. The other tensors are `[rows]`.

    That by `z` is `softmax_grad * softmax(z) - grad * (uniform + target * one_hot)`. A row whose `grad` is 0 is zero,
    even if it holds NaN.
    """

    x: Tensor
    columns: Tensor  # of the targets; one that lies outside `x` is another rank's
    lse: Tensor  # the log-sum-exp of `z`, over the whole vocabulary
    grad: Tensor  # of each row's loss
    softmax_grad: Tensor  # of each row's log-sum-exp: `grad`, unless there is a z-loss
    scoring: Scoring


DenseSource = Tensor | Gathered | Stacked | Normalized | Activated | ActivationGrad | LogitGrad


class Grouped(NamedTuple):
    """A source whose rows fall into groups. Each row is multiplied by its entry of `factors`, if there are any."""

    source: DenseSource
    groups: Groups
    factors: Tensor | None = None


Source = DenseSource | Grouped


class Description(NamedTuple):
    rows: int
    columns: int
    dtype: torch.dtype
    device: torch.device


def describe(source: Source) -> Description:
    """The matrix that `source` stands for."""
    if isinstance(source, Tensor):
        rows, columns = source.shape
        return Description(rows, columns, source.dtype, source.device)
    if isinstance(source, Grouped):
        return describe(source.source)
    rows, columns = source.x.shape
    if isinstance(source, Gathered):
        rows = source.picks.shape[0]
    elif isinstance(source, Stacked):
        rows += sum([other.shape[0] for other in source.others])
    elif isinstance(source, Activated) and source.activation.gated:
        columns //= 2
    return Description(rows, columns, source.x.dtype, source.x.device)


# Casts


class Quantized(NamedTuple):
    """One quantized copy of a matrix `x`, with blocks along its last dimension. The columnwise copy is that of `x.T`.

    `data` is `[rows, columns]` codes, zero-padded to `scheme.alignment` columns. `scale[i, j]` belongs to row i and
    block j (in 128x128 schemes, to block row i). Both may have any strides, and `scale` may be larger than it need be.

    With `groups`, each tensor has an axis of slabs in front, and each slab is such a copy on its own: `data` is
    `[slabs, 128, columns]` if the copy is rowwise, and `[slabs, columns, 128]` if it is columnwise.
    """

    data: Tensor
    scale: Tensor
    amax: Tensor | None  # NVFP4's second level: `[1]` or `[rows]`; with groups, `[slabs]` or `[slabs, rows]`
    scheme: Scheme
    swizzled: bool = False  # `scale` is stored in the order of Blackwell's tensor cores
    groups: Groups | None = None

    @property
    def decoded(self) -> bool:
        """Whether `data` holds codes times their microscales, in BF16. Then `scale` is NVFP4's second level."""
        return self.data.dtype == torch.bfloat16

    @property
    def width(self) -> int:
        """The number of columns, padding included."""
        return self.data.shape[-1] * (2 if self.data.dtype == CODE_DTYPES[E2M1] else 1)


Operand = Tensor | Quantized  # of a GEMM, which contracts the last dimension


def data_of(operand: Operand) -> Tensor:
    return operand.data if isinstance(operand, Quantized) else operand


def scheme_of(operand: Operand) -> Scheme | None:
    return operand.scheme if isinstance(operand, Quantized) else None


class Request(NamedTuple):
    """What one pass over a source is to write."""

    rowwise: Scheme | None = None
    columnwise: Scheme | None = None
    plain: bool = False  # the matrix itself, in the source's dtype
    sums: bool = False  # its column sums, in FP32; without groups only
    swizzled: bool = False  # microscales are to be `Quantized.swizzled`
    decoded: bool = False  # microscaled copies are to be `Quantized.decoded`; with groups only
    factor_grad: bool = False  # the gradient of `Grouped.factors`, if the source is an `ActivationGrad`

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        return tuple([scheme for scheme in (self.rowwise, self.columnwise) if scheme is not None])

    @property
    def stochastic(self) -> bool:
        return bool((self.rowwise and self.rowwise.stochastic) or (self.columnwise and self.columnwise.stochastic))


class CastResult(NamedTuple):
    """The answer to a `Request`."""

    rowwise: Quantized | None = None
    columnwise: Quantized | None = None
    plain: Tensor | None = None  # `[rows, columns]`
    sums: Tensor | None = None  # `[columns]`
    factor_grad: Tensor | None = None  # `[rows]`


class ScaleInputs(NamedTuple):
    """What a cast must be told for each copy whose scales span more than a tile: the amax, or the delayed scale.

    An amax is `[1]` for a matrix and `[rows]` for its rows. With groups it is `[experts, amax_parts]`, or for rows
    `[slabs, 128]` (rowwise) and `[experts, columns]` (columnwise). Delayed scales are a vector of slots.
    """

    rowwise: Tensor | None = None
    columnwise: Tensor | None = None
    slot: int = 0  # the index of a delayed scale, and of its amax
    stride: int = 0  # from one group's slot to the next


def straddles(source: DenseSource, request: Request) -> bool:
    """Whether a block, or a row's padding, would span both halves of a gated gradient."""
    if not isinstance(source, ActivationGrad) or not source.activation.gated or source.activation.interleave:
        return False
    rowwise, columnwise = request.rowwise, request.columnwise
    unit = max(rowwise.alignment if rowwise else 1, columnwise.block[0] if columnwise else 1)
    return source.x.shape[1] // 2 % unit != 0


def rows_per_scale(scheme: Scheme) -> int:
    """2-D blocks of microscales repeat their scale for each row, so that hardware reads them like 1-D blocks."""
    return 1 if scheme.microscaled else scheme.block[0]


def empty_quantized(
    rows: int, columns: int, scheme: Scheme, device: torch.device, amax: Tensor | None, swizzled: bool
) -> Quantized:
    """Storage for a copy without groups, in the layouts that Transformer Engine and cuBLASLt use."""
    data, swizzled = _empty_codes((rows,), columns, scheme, device), swizzled and scheme.microscaled
    if scheme.microscaled:
        scale = _empty_microscales((), rows, columns, scheme, device, swizzled)
    elif scheme.block in (TENSOR, ROW):
        scale = torch.empty(rows if scheme.block == ROW else 1, 1, dtype=torch.float32, device=device)
    else:  # padding both ways also keeps `torch.compile` from specialising on a dimension of 1
        down, across = (round_up(ceil_div(size, extent), 4) for size, extent in zip((rows, columns), scheme.block))
        strides = (1, down) if scheme.block[0] == 1 else (across, 1)
        scale = torch.empty_strided((down, across), strides, dtype=torch.float32, device=device)
    return Quantized(data, scale, amax if scheme.rule == "e4m3" else None, scheme, swizzled)


def empty_slabs(source: Grouped, scheme: Scheme, columnwise: bool, request: Request) -> Quantized:
    """Storage for one copy of a source with groups."""
    (_, columns, _, device), groups, slabs = describe(source), source.groups, source.groups.slabs
    height, width = (columns, SLAB) if columnwise else (SLAB, round_up(columns, scheme.alignment))
    if scheme.microscaled and not request.decoded:
        data = _empty_codes((slabs, height), width, scheme, device)
        scale = _empty_microscales((slabs,), height, width, scheme, device, request.swizzled)
        shape = (slabs, height) if scheme.row_scaled else (slabs,)
        amax = torch.empty(shape, dtype=torch.float32, device=device) if scheme.rule == "e4m3" else None
        return Quantized(data, scale, amax, scheme, request.swizzled, groups)
    dtype = torch.bfloat16 if scheme.microscaled else CODE_DTYPES[scheme.element]
    data, block = torch.empty(slabs, height, width, dtype=dtype, device=device), form_of(scheme, columnwise).block
    down, across = (ceil_div(size, extent) if extent else 1 for size, extent in zip((height, width), block or TENSOR))
    if block is not None and block[0] == 1:  # a GEMM step reads the scales of many rows, by TMA
        down = round_up(down, 4)
        strides = down * across, 1, down
    else:  # successive steps read one scale each
        strides = (1, slabs, slabs) if columnwise else (down * across, across, 1)
    scale = torch.empty_strided((slabs, down, across), strides, dtype=torch.float32, device=device)
    return Quantized(data, scale, None, scheme, False, groups)


def _empty_codes(leading: tuple[int, ...], columns: int, scheme: Scheme, device: torch.device) -> Tensor:
    width = round_up(columns, scheme.alignment) // (8 // scheme.element.bits)
    return torch.empty(*leading, width, dtype=CODE_DTYPES[scheme.element], device=device)


def _empty_microscales(
    leading: tuple[int, ...], rows: int, columns: int, scheme: Scheme, device: torch.device, swizzled: bool
) -> Tensor:
    """In whole tiles of 128 rows by 4 blocks."""
    blocks = round_up(ceil_div(columns, scheme.block[1]), 4)
    scale = torch.empty(*leading, round_up(rows, 128), blocks, dtype=SCALE_DTYPES[scheme.rule], device=device)
    if swizzled:  # the tensor cores read the padding
        scale.view(torch.uint8).zero_()
    return scale


# GEMMs


class Form(NamedTuple):
    """What a grouped GEMM kernel knows of an operand when it is compiled. All but `scaled` decode microscales."""

    slabbed: bool  # it is quantized, and so lies in slabs
    columnwise: bool  # it is contracted over the rows of its groups
    block: tuple[int, int] | None  # of the scales that are still to apply
    gathered: bool = False  # its tokens are listed

    @property
    def scaled_in_loop(self) -> bool:
        return self.block is not None and self.block[1] > 0

    @property
    def scaled_after(self) -> bool:
        return self.block is not None and self.block[1] == 0


def form_of(scheme: Scheme | None, columnwise: bool, gathered: bool = False) -> Form:
    if scheme is None or scheme.rule == "e8m0":
        return Form(scheme is not None, columnwise, None, gathered)
    if scheme.rule == "e4m3":
        return Form(True, columnwise, ROW if scheme.row_scaled else TENSOR)
    return Form(True, columnwise, scheme.block)


Gemm = Literal["fprop", "dgrad", "wgrad"]


class Product(NamedTuple):
    """`a @ b.T + bias`, accumulated in FP32 and rounded once to `dtype`. A `residual` is added before or after.

    With `groups`, which are those of the tokens, each expert has a product of its own. In fprop and dgrad, each group
    of `a`'s rows meets its expert's part of `b`, and `bias` holds each expert's in turn. In wgrad the groups lie along
    the contraction, and the experts' results are stacked. An unquantized operand may hold each token only once:
    its `picks` then list the token of each of the groups' rows, and the GEMM gathers them.

    `gemm` names a layout. A weight that is stored `[in, out]` has that of dgrad in forward, and of fprop in backward.
    """

    a: Operand
    b: Operand
    dtype: torch.dtype
    bias: Tensor | None = None
    promote: bool = True  # whether FP8 partial sums move to true FP32 as they grow
    groups: Groups | None = None
    gemm: Gemm = "fprop"
    rounds_twice: bool = False  # if it is added to a 16-bit matrix, it may be rounded to 16 bits before that too
    residual: Tensor | None = None  # in the shape and the dtype of the result; without groups only
    a_picks: Tensor | None = None  # `[groups.rows]`, contiguous
    b_picks: Tensor | None = None  # in wgrad only

    @property
    def forms(self) -> tuple[Form, Form]:
        a = form_of(scheme_of(self.a), self.gemm == "wgrad", self.a_picks is not None)
        return a, form_of(scheme_of(self.b), self.gemm != "fprop", self.b_picks is not None)

    @property
    def device(self) -> torch.device:
        return data_of(self.a).device

    @property
    def weight_groups(self) -> Groups:
        """The equal groups of `b` in a grouped fprop or dgrad."""
        assert self.groups is not None
        if isinstance(self.b, Quantized):
            assert self.b.groups is not None
            return self.b.groups
        return Groups(None, self.groups.experts, self.b.shape[self.gemm == "dgrad"])

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of the result."""
        rows, columns = data_of(self.a).shape[-2], data_of(self.b).shape[-2]
        if self.groups is None:
            return rows, columns
        if self.gemm == "wgrad":
            return self.groups.experts * rows, columns
        return self.groups.rows, columns if self.gemm == "dgrad" else self.weight_groups.rows // self.groups.experts


class Epilogue(NamedTuple):
    """A GEMM whose product is an activation's input, or with `gradient` its output's gradient, answers `request`."""

    activation: Activation
    gradient: bool
    request: Request

    @property
    def halved(self) -> bool:
        """Whether the activation's input is all gates, then all values."""
        return self.activation.gated and not self.activation.interleave


class Fused(NamedTuple):
    """An `Epilogue` and its tensors. Each group raises `amax` at its slot of `scale_inputs`."""

    epilogue: Epilogue
    factors: Tensor | None
    scale_inputs: ScaleInputs
    amax: Tensor | None
    into: CastResult
    factor_grad_parts: Tensor | None  # `[columns / 128, rows]`: the share of each 128 columns of the product
