"""The GEMM for Hopper, dense or grouped, in Gluon: 16-bit operands, or FP8 with scales per group or per block of 128.

A dense product is one group. The scheduler, the loader, the tile and the epilogue all follow from a `Config`.

Tile
    128x256 of one group's result, or 256x128. Each step takes 128 bytes of the contraction. One program stays on each
    multiprocessor, and takes tiles from a counter. A tile's result does not depend on which program takes it.

Warps
    One warp finds the tiles (`hopper_tiles`). One more loads their operands, or four if they gather tokens
    (`hopper_loader`). Two consumer warpgroups multiply (`hopper_mainloop`) and write the result (`hopper_epilogues`).
    Each owns 128x128 of the tile; or with an `Epilogue` 64x256, so that gates meet their values. Tiles of their own
    would let one write while the other multiplies, but those load a third more for each product, and are slower.

Shared memory
    A ring of 3 or 4 stages, each one step of both operands with their scales. Rings of the tiles' headers and of their
    picks. One or two staging buffers of 16 KiB for each consumer.

Who waits for whom
    The loader and the consumers wait for a header, and the scheduler waits until the loader asks for the next. The
    loader waits for both consumers to release a stage, and they wait for it to be full. Where products are promoted,
    the consumers may also take turns: while one adds a product to its FP32 total, the other's wgmma runs.
"""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels.gemm import hopper_epilogues, hopper_loader, hopper_mainloop, hopper_tiles
from ottava.kernels.gemm.grouped import dimensions, row_tiles, scales_of
from ottava.kernels.gemm.hopper_epilogues import Fusion, Output
from ottava.kernels.gemm.hopper_loader import Side, Tokens
from ottava.kernels.gemm.hopper_tiles import STEPS, Queue, Size, Work, field, slabs_of
from ottava.kernels.operands import SLAB, Epilogue, Form, Fused, Operand, Product, Quantized, data_of
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch
from ottava.kernels.sm90 import hopper, pipeline, scheduler
from ottava.kernels.sm90.hopper import Descriptor, gl, gluon
from ottava.kernels.sm90.pipeline import Ring


class Config(NamedTuple):
    """The compile-time half of a launch."""

    a: Form
    b: Form
    dense: bool
    step: int  # of the contraction in one stage: 128 bytes
    promote: bool
    accumulate: bool
    staged: bool  # the result leaves through shared memory and TMA
    epilogue: Epilogue | None

    @property
    def tall(self) -> bool:
        """The tile is 256x128. Threads copy more slowly than TMA does, so a gathered operand gets the short side."""
        return self.b.gathered

    @property
    def a_parts(self) -> int:
        """How many times 64 rows the tile has."""
        return 4 if self.tall else 2

    @property
    def b_parts(self) -> int:
        """How many times 128 columns."""
        return 1 if self.tall else 2

    @property
    def height(self) -> int:
        return 64 * self.a_parts

    @property
    def width(self) -> int:
        return 128 * self.b_parts

    @property
    def paired(self) -> bool:
        """The halves of a tile lie in the two halves of the result."""
        return self.epilogue is not None and self.epilogue.halved and not self.epilogue.gradient

    @property
    def fine(self) -> bool:
        """`b` has a scale for each line and step, as `a` has, not one for each 128x128 block."""
        return self.b.block == (1, 128)

    @property
    def turns(self) -> bool:
        """Strict alternation of the consumers gains 6% with 128x128 scales and loses 3% with 1x128."""
        return self.promote and not self.fine

    @property
    def gathers(self) -> bool:
        return self.a.gathered or self.b.gathered

    @property
    def copies(self) -> bool:
        """The loader's threads copy a part of each stage."""
        return self.gathers or (self.b.scaled_in_loop and not self.fine)

    @property
    def sent_bytes(self) -> int:
        """What TMA brings of each stage."""
        lines = self.height * (not self.a.gathered) + self.width * (not self.b.gathered)
        return 128 * lines + 4 * (128 * self.a.scaled_in_loop + self.width * self.fine)

    @property
    def stages(self) -> int:
        """1x128 scales on `b` leave no room for a fourth."""
        return 3 if self.fine else 4

    @property
    def buffers(self) -> int:
        """How many staging buffers each consumer has room for."""
        return 5 - self.stages

    @property
    def warps(self) -> "Warps":
        if self.gathers:
            return Warps(4, 56, 216)
        return Warps(1, 24, 240) if self.fine else Warps(1, 40, 232)


class Warps(NamedTuple):
    """How the registers are shared out. The scheduler makes do with 24 a thread."""

    loaders: int
    loader_registers: int
    consumer_registers: int


@gluon.jit
def _consume(
    ring: Ring, queue: Queue, output: Output, fusion: Fusion, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    if CONFIG.turns and SIDE == 1:
        pipeline.pass_turn(SIDE)
    at, count = pipeline.first_to_read(), 0
    while hopper_tiles.has_tile(queue, count):
        header = hopper_tiles.header_of(queue, count)
        totals, at = hopper_mainloop.multiply(ring, at, field(header, STEPS), SIDE, CONFIG)
        at = hopper_epilogues.finish(totals, ring, at, header, output, fusion, SIDE, CONFIG)
        pipeline.dismiss(queue.headers, count)
        count += 1
    pipeline.drain()
    if CONFIG.turns and SIDE == 0:  # take the last turn, so that the barrier ends as it began
        pipeline.await_turn(SIDE)


@gluon.jit(do_not_specialize=["picks", "experts", "M", "K", "rows", "slot", "stride"])
def hopper_gemm_kernel(
    a: Descriptor,
    b: Descriptor,
    a_scales: Descriptor,
    b_scales: Descriptor,
    target: Descriptor,
    a_scale: gl.tuple,
    b_scale: gl.tuple,
    tokens: gl.tuple,
    picks: gl.tensor,
    out: gl.tensor,
    pitch: gl.tensor,
    bias: gl.tensor,
    counter: gl.tensor,
    table: gl.tensor,
    experts: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    plain: Descriptor,
    operands: gl.tuple,
    rows: gl.tensor,
    slot: gl.tensor,
    stride: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """Arguments that a configuration does not use are 0. Those after `K` are `hopper_epilogues.arguments`."""
    STAGES: gl.constexpr = CONFIG.stages
    WARPS: gl.constexpr = CONFIG.warps
    WRITERS: gl.constexpr = 1 + 32 * WARPS.loaders * CONFIG.copies  # TMA, and each thread that copies
    ring = pipeline.make_ring(hopper_mainloop.make_stages(a, b, CONFIG), STAGES, WRITERS, READERS=2)
    queue, size = hopper_tiles.make_queue(CONFIG), Size(M, N, K)
    staging: gl.tuple = 0
    if CONFIG.staged:
        staging = pipeline.tile_buffers(target, CONFIG.buffers), pipeline.tile_buffers(target, CONFIG.buffers)
    left, right = Side(a, a_scales, slabs_of(a_scale)), Side(b, b_scales, slabs_of(b_scale))
    gathered = Tokens(*tokens) if CONFIG.gathers else 0
    work = Work(counter, table, experts, size, left.scales, right.scales, picks)
    output = Output(target, out, pitch, N, bias, experts, staging)
    fusion = 0 if CONFIG.epilogue is None else hopper_epilogues.fusion_of(plain, operands, rows, slot, stride)
    gl.warp_specialize(
        [
            (_consume, (ring, queue, output, fusion, gl.constexpr(0), CONFIG)),
            (_consume, (ring, queue, output, fusion, gl.constexpr(1), CONFIG)),
            (hopper_loader.run, (ring, queue, left, right, gathered, output, size, CONFIG)),
            (hopper_tiles.schedule, (queue, work, CONFIG)),
        ],
        [4, WARPS.loaders, 1],
        [WARPS.consumer_registers, WARPS.loader_registers, 24],
    )


@functools.cache
def _launch(config: Config) -> Launch:
    return Launch(hopper_gemm_kernel, CONFIG=config, num_warps=4)


def _config(product: Product, out: Tensor, accumulate: bool, fused: Fused | None) -> Config:
    (a, b), dense, itemsize = product.forms, product.groups is None, data_of(product.a).itemsize
    if dense and a.slabbed:  # such copies lie as in fprop, whichever GEMM they are for
        a, b = Form(False, False, a.block), Form(False, False, b.block)
    promote = itemsize == 1 and (product.promote or a.scaled_in_loop)
    staged = out.itemsize == 4 or not accumulate  # TMA would round the product to 16 bits before it adds it
    return Config(a, b, dense, 128 // itemsize, promote, accumulate, staged, None if fused is None else fused.epilogue)


def _tiles(x: Operand, form: Form, lines: int, step: int) -> Any:
    """A descriptor of an operand, for tiles of `lines` by `step` of the contraction."""
    data = data_of(x)
    if form.slabbed:
        slabs, height, width = data.shape
        return hopper.describe(data, (slabs * height, width), (data.stride(1), 1), (lines, step))
    return hopper.describe_rows(data.T, step, lines) if form.columnwise else hopper.describe_matrix(data, lines, step)


def _scales(x: Operand, form: Form) -> tuple[Any, ...] | int:
    """The members of a `Slabs` for an operand's scales, or 0. Each 128 rows of a dense copy count as a slab."""
    if form.slabbed or form.block is None:
        return scales_of(x, form)
    assert isinstance(x, Quantized)
    return (
        (x.scale, 0, 0, 0)
        if form.scaled_after
        else (x.scale, SLAB // form.block[0] * x.scale.stride(0), *x.scale.stride())
    )


def _scale_lines(x: Operand, lines: int) -> Any:
    """A descriptor of all the scales of `x` as one vector, from which each step loads those of `lines` lines."""
    assert isinstance(x, Quantized)
    length = 1 + sum((size - 1) * stride for size, stride in zip(x.scale.shape, x.scale.stride()))
    return hopper.describe(x.scale, (length,), (1,), (lines,))


def _gathered(product: Product) -> tuple[Any, Any]:
    """The members of a `Tokens`, and the picks. Both are 0 if neither operand is gathered."""
    x, picks = (product.a, product.a_picks) if product.b_picks is None else (product.b, product.b_picks)
    if picks is None:
        return 0, 0
    tokens = data_of(x).T if product.gemm == "wgrad" else data_of(x)
    return (tokens, tokens.stride(0), tokens.shape[1]), picks


def gemm(product: Product, out: Tensor, accumulate: bool, fused: Fused | None = None) -> None:
    """Write every group's product to `out`, or with `accumulate` add it. Microscaled operands must be decoded.

    Without groups, 16-bit operands must be those of fprop or dgrad, and scales must lie as `empty_quantized` puts them.
    If the epilogue takes a gradient, `out` is not written: it holds the activation's input.
    """
    config, size, groups = _config(product, out, accumulate, fused), dimensions(product), product.groups
    _launch(config)(
        out.device,
        (min(hardware_of(out.device).processors, row_tiles(product, size) * ceil_div(size.n, 256)),),
        _tiles(product.a, config.a, 64, config.step),
        _tiles(product.b, config.b, 128, config.step),
        _scale_lines(product.a, 128) if config.a.scaled_in_loop else 0,
        _scale_lines(product.b, 256) if config.fine else 0,
        hopper.describe_rows(out, 64, 256 // out.itemsize) if config.staged else 0,
        _scales(product.a, config.a),
        _scales(product.b, config.b),
        *_gathered(product),
        out,
        out.stride(0),
        0 if product.bias is None else product.bias,
        scheduler.new_counter(out.device),
        *((0, 1) if groups is None else (groups.table, groups.experts)),
        *size,
        *((0,) * 5 if fused is None else hopper_epilogues.arguments(fused, out.shape[0])),
    )
