"""The GEMM for Hopper, in Gluon: 16-bit operands, or FP8 with scales per group or per block of 128.

A dense product is one group.

Tile
    128x256 of one group's result. Each step takes 128 bytes of the contraction. One program stays on each
    multiprocessor, and takes tiles from a counter. A tile's result does not depend on which program takes it.

Warps
    One warp finds the tiles (`hopper_tiles`). One more loads their operands, or two if they gather tokens
    (`hopper_loader`). Two consumer warpgroups multiply (`hopper_mainloop`) and write the result (`hopper_epilogues`).
    Each owns 64 rows, so that gates meet their values; or 128 columns, if each of those has its own scales.

Shared memory
    A ring of 3 or 4 stages, each one step of both operands with their scales. A ring of the tiles' headers. For a
    16-bit result, staging buffers of 64x128 for each consumer.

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
from ottava.kernels.gemm.hopper_mainloop import Stages
from ottava.kernels.gemm.hopper_tiles import STEPS, Queue, Size, Work, field, slabs_of
from ottava.kernels.operands import Epilogue, Form, Fused, Operand, Product, Quantized, data_of
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch
from ottava.kernels.sm90 import hopper, pipeline, scheduler
from ottava.kernels.sm90.hopper import Descriptor, gl, gluon
from ottava.kernels.sm90.pipeline import Ring


class Config(NamedTuple):
    """The compile-time half of a launch."""

    a: Form
    b: Form
    step: int  # of the contraction in one stage: 128 bytes
    stages: int
    buffers: int  # of each consumer, for a result that leaves through shared memory and TMA; else 0
    promote: bool
    accumulate: bool
    epilogue: Epilogue | None
    a_parts: int  # of 64 rows of the tile
    b_parts: int  # of 128 columns
    loaders: int
    lead: int  # how many steps before the end of a tile the loader asks for the next

    @property
    def pingpong(self) -> bool:
        return self.a_parts * self.b_parts == 2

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
        return self.promote and not self.fine and not self.pingpong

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
    def registers(self) -> tuple[int, int]:
        """Those of a consumer's thread, and of any other."""
        if self.gathers:
            return (216, 72) if self.loaders < 4 else (216, 56)
        return (240, 24) if self.fine else (232, 40)


@gluon.jit
def _consume(ring: Ring, queue: Queue, output: Output, fusion: Fusion, SIDE: gl.constexpr, CONFIG: gl.constexpr) -> None:
    if (CONFIG.turns or CONFIG.pingpong) and SIDE == 1:
        pipeline.pass_turn(SIDE)
    at, count = pipeline.first_to_read(), 0
    while hopper_tiles.has_tile(queue, count):
        header = hopper_tiles.header_of(queue, count)
        steps = field(header, STEPS)
        if CONFIG.pingpong:
            if count % 2 == SIDE:
                pipeline.await_turn(SIDE)
                totals, at = hopper_mainloop.multiply(ring, at, steps, SIDE, CONFIG)
                pipeline.pass_turn(SIDE)
                hopper_epilogues.finish(totals, ring, at, header, output, fusion, SIDE, CONFIG)
            else:
                far = at.stage + steps
                at = pipeline.Cursor(far % CONFIG.stages, at.phase ^ (far // CONFIG.stages & 1))
        else:
            totals, at = hopper_mainloop.multiply(ring, at, steps, SIDE, CONFIG)
            at = hopper_epilogues.finish(totals, ring, at, header, output, fusion, SIDE, CONFIG)
        pipeline.dismiss(queue.headers, count)
        count += 1
    pipeline.drain()
    if CONFIG.turns and SIDE == 0:  # take the last turn, so that the barrier ends as it began
        pipeline.await_turn(SIDE)
    if CONFIG.pingpong:
        if count % 2 == SIDE:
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
    WRITERS: gl.constexpr = 1 + 32 * CONFIG.loaders * CONFIG.copies
    ring = pipeline.make_ring(hopper_mainloop.make_stages(a, b, CONFIG), STAGES, WRITERS, 2 - CONFIG.pingpong)
    queue, size = hopper_tiles.make_queue(CONFIG), Size(M, N, K)
    staging: gl.tuple = 0
    if CONFIG.buffers:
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
        [4, CONFIG.loaders, 1],
        [CONFIG.registers[0], CONFIG.registers[1], 24],
    )


def config_for(
    a: Form, b: Form, itemsize: int, promote: bool, accumulate: bool, out_itemsize: int, epilogue: Epilogue | None
) -> Config:
    """1x128 scales on `b` leave no room for a fourth stage, so the result gets a second buffer."""
    promote = itemsize == 1 and (promote or a.scaled_in_loop)
    stages = 3 if b.block == (1, 128) else 4
    buffers = 5 - stages if out_itemsize == 4 or not accumulate else 0
    loaders = 2 if a.gathered or b.gathered else 1
    parts = (4, 1) if b.gathered else (2, 2)
    return Config(a, b, 128 // itemsize, stages, buffers, promote, accumulate, epilogue, *parts, loaders, 4 * loaders)


@functools.cache
def _launch(*problem: Any) -> tuple[Launch, Config]:
    config = config_for(*problem)
    return Launch(hopper_gemm_kernel, CONFIG=config, num_warps=4), config


def _tiles(x: Operand, form: Form, lines: int, step: int) -> Any:
    """A descriptor of an operand, for tiles of `lines` by `step` of the contraction."""
    if isinstance(x, Quantized):
        slabs, height, width = x.data.shape
        return hopper.describe(x.data, (slabs * height, width), (x.data.stride(1), 1), (lines, step))
    return hopper.describe_rows(x.T, step, lines) if form.columnwise else hopper.describe_matrix(x, lines, step)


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

    If the epilogue takes a gradient, `out` is not written: it holds the activation's input.
    """
    (a_form, b_form), groups = product.forms, product.groups
    assert groups is not None
    a, b, size, epilogue = product.a, product.b, dimensions(product), None if fused is None else fused.epilogue
    launch, config = _launch(a_form, b_form, data_of(a).itemsize, product.promote, accumulate, out.itemsize, epilogue)
    launch(
        out.device,
        (min(hardware_of(out.device).processors, row_tiles(product, size) * ceil_div(size.n, config.width)),),
        _tiles(a, a_form, 64, config.step),
        _tiles(b, b_form, 128, config.step),
        _scale_lines(a, 128) if a_form.scaled_in_loop else 0,
        _scale_lines(b, config.width) if config.fine else 0,
        hopper.describe_rows(out, 64, 256 // out.itemsize) if config.buffers else 0,
        scales_of(a, a_form),
        scales_of(b, b_form),
        *_gathered(product),
        out,
        out.stride(0),
        0 if product.bias is None else product.bias,
        scheduler.new_counter(out.device),
        groups.table,
        groups.experts,
        *size,
        *((0,) * 5 if fused is None else hopper_epilogues.arguments(fused, groups)),
    )
