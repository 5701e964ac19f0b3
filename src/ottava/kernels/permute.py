"""Moving tokens to their experts' rows and back. One program serves one token, or 1024 of its columns.

Sorting routes by expert is a counting sort in two launches, whose programs each take one run of the routes: the first
counts each expert's, and the second adds up those counts and gives out the rows.

A route leads from a token to one row of the experts' matrix. A route map is `[tokens, 2 * slots + 1]`: the rows that a
token goes to, the slot that each came from, and their count. Weights are `[tokens, slots]`. A route to a row that does
not exist is dropped. A token's routes are summed by one program, in order, so nothing needs an atomic.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels.operands import Routes
from ottava.kernels.runtime import views
from ottava.kernels.runtime.launch import Launch, strided
from ottava.kernels.runtime.views import Strided

WIDTH = tl.constexpr(1024)
TOGETHER = tl.constexpr(4)  # routes whose rows are loaded at once
SORTERS = 256  # the most programs of a sort
STEP = tl.constexpr(128)  # routes that a program sorts at once, by comparing each with each


@triton.jit
def _experts_of(chosen: tl.tensor, route: tl.tensor, routes: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """The int32 expert of each route. Routes to none get `experts`, as do those past the end, which then sort last."""
    expert = tl.load(chosen + route, route < routes, other=0)
    return tl.where((route < routes) & (expert >= 0) & (expert < experts), expert.to(tl.int32), experts)


@triton.jit(do_not_specialize=["routes", "run"])
def count_routes_kernel(
    chosen: tl.tensor,
    counts: tl.tensor,
    routes: tl.tensor,
    run: tl.tensor,
    experts: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """`counts` is `[programs, LANES]`. Each program takes `run` routes, which is a multiple of `STEP`."""
    program, total = tl.program_id(0), tl.zeros((LANES,), tl.int32)
    for first in range(program * run, (program + 1) * run, STEP):
        total += tl.histogram(_experts_of(chosen, first + tl.arange(0, STEP), routes, experts), LANES)
    tl.store(counts + program * LANES + tl.arange(0, LANES), total)


@triton.jit(do_not_specialize=["routes", "run"])
def place_routes_kernel(
    chosen: tl.tensor,
    counts: tl.tensor,
    sizes: tl.tensor,
    tokens: tl.tensor,
    order: tl.tensor,
    by_token: tl.tensor,
    routes: tl.tensor,
    run: tl.tensor,
    experts: tl.tensor,
    slots: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Fills the four tensors of a `Routes`, from the `counts` of the same programs."""
    program, lane = tl.program_id(0), tl.arange(0, LANES)
    total, earlier = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.int32)
    OTHERS: tl.constexpr = max(1, 8192 // LANES)
    for top in range(0, tl.num_programs(0), OTHERS):
        other = top + tl.arange(0, OTHERS)[:, None]
        counted = tl.load(counts + other * LANES + lane[None, :], other < tl.num_programs(0), other=0)
        total += tl.sum(counted, 0)
        earlier += tl.sum(tl.where(other < program, counted, 0), 0)
    tl.store(sizes + lane, total, (lane < experts) & (program == 0))
    free = tl.cumsum(total, 0) - total + earlier  # each expert's next row
    for first in range(program * run, (program + 1) * run, STEP):
        route = first + tl.arange(0, STEP)
        expert, exists = _experts_of(chosen, route, routes, experts), route < routes
        ahead = (expert[:, None] == expert[None, :]) & (route[:, None] < route[None, :])
        row = tl.gather(free, expert, 0) + tl.sum(ahead.to(tl.int32), 0)
        free += tl.histogram(expert, LANES)
        token, slot = route // slots, route % slots
        tl.store(tokens + row, token, exists)
        tl.store(order + row, route, exists)
        entry = by_token + token.to(tl.int64) * (2 * slots + 1)
        tl.store(entry + slot, row, exists)
        tl.store(entry + slots + slot, slot, exists)
        tl.store(entry + 2 * slots, slots, exists & (slot == 0))


@triton.jit
def compact_kernel(targets: tl.tuple, routes: tl.tensor, slots: tl.tensor, LANES: tl.constexpr) -> None:
    token, slot = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    row = tl.load(views.pointers(Strided(*targets), token, slot), slot < slots, other=-1)
    taken = (row >= 0).to(tl.int32)
    before, count = tl.cumsum(taken, 0) - taken, tl.sum(taken)
    place = routes + token * (2 * slots + 1) + tl.where(taken == 1, before, count + slot - before)
    tl.store(place, row, slot < slots)
    tl.store(place + slots, slot, slot < slots)
    tl.store(routes + token * (2 * slots + 1) + 2 * slots, count)


@triton.jit
def _count(routes: tl.tensor, token: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """How many routes a token has, at most `slots`."""
    return tl.minimum(tl.load(routes + token * (2 * slots + 1) + 2 * slots), slots)


@triton.jit
def _route(
    routes: tl.tensor, token: tl.tensor, index: tl.tensor, slots: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a token's route number `index`: its row, the offset of its weight, and whether the route exists."""
    entry = routes + token * (2 * slots + 1) + index
    row, slot = tl.load(entry).to(tl.int64), tl.load(entry + slots)
    return row, token * slots + slot, (row >= 0) & (row < rows) & (slot >= 0) & (slot < slots)


@triton.jit(do_not_specialize=["rows"])
def spread_kernel(
    x: tl.tuple,
    routes: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    covered: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    values = views.load(Strided(*x), token, column, column < columns)
    for index in range(_count(routes, token, slots)):
        row, weight, exists = _route(routes, token, index, slots, rows)
        scaled = values if weights is None else values.to(tl.float32) * tl.load(weights + weight, exists)
        tl.store(out + row * columns + column, scaled.to(out.dtype.element_ty), exists & (column < columns))
        tl.store(covered + row, 1, exists)


@triton.jit(do_not_specialize=["rows"])
def clear_kernel(out: tl.tensor, covered: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> None:
    """Zero the rows that no route reached. Few are, so this is cheaper than zeroing them all first."""
    row = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)[:, None]
    missed = tl.load(covered + row, row < rows, other=1) == 0
    for left in range(0, tl.max(missed.to(tl.int32)) * columns, 256):
        column = left + tl.arange(0, 256)[None, :]
        tl.store(out + row * columns + column, 0.0, missed & (column < columns))


@triton.jit(do_not_specialize=["rows"])
def combine_kernel(
    y: tl.tuple,
    routes: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    count = _count(routes, token, slots)
    for first in range(0, count, TOGETHER):
        for offset in tl.static_range(TOGETHER):
            row, weight, exists = _route(routes, token, tl.minimum(first + offset, count - 1), slots, rows)
            exists &= first + offset < count
            values = views.load(Strided(*y), row, column, exists & (column < columns)).to(tl.float32)
            total += values if weights is None else values * tl.load(weights + weight, exists, other=0.0)
    tl.store(out + token * columns + column, total.to(out.dtype.element_ty), column < columns)


@triton.jit(do_not_specialize=["rows"])
def route_dots_kernel(
    x: tl.tuple, y: tl.tuple, routes: tl.tensor, out: tl.tensor, slots: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> None:
    token = tl.program_id(0).to(tl.int64)
    for index in range(_count(routes, token, slots)):
        row, weight, exists = _route(routes, token, index, slots, rows)
        total = tl.zeros((WIDTH,), tl.float32)
        for left in range(0, columns, WIDTH):
            column = left + tl.arange(0, WIDTH)
            mask = exists & (column < columns)
            values = views.load(Strided(*x), token, column, mask).to(tl.float32)
            total += values * views.load(Strided(*y), row, column, mask).to(tl.float32)
        tl.store(out + weight, tl.sum(total), exists)


_spread, _clear, _combine, _dots = (
    Launch(kernel, num_warps=4) for kernel in (spread_kernel, clear_kernel, combine_kernel, route_dots_kernel)
)


@functools.cache
def _compact(lanes: int) -> Launch:
    return Launch(compact_kernel, LANES=lanes, num_warps=1)


@functools.cache
def _sorters(lanes: int) -> tuple[Launch, Launch]:
    options = {"LANES": lanes, "num_warps": 4}
    return Launch(count_routes_kernel, **options), Launch(place_routes_kernel, **options)


def sort(chosen: Tensor, into: Routes) -> None:
    """Fill `into` from `chosen`, `[tokens, slots]`: each route's expert. A number that is none's leads to the tail."""
    chosen, routes, experts = chosen.contiguous(), chosen.numel(), len(into.sizes)
    lanes = max(32, triton.next_power_of_2(experts + 1))
    run = max(1, ceil_div(routes, SORTERS * STEP.value)) * STEP.value
    programs = max(1, ceil_div(routes, run))
    counts = torch.empty(programs, lanes, dtype=torch.int32, device=chosen.device)
    count, place = _sorters(lanes)
    count(chosen.device, (programs,), chosen, counts, routes, run, experts)
    place(chosen.device, (programs,), chosen, counts, *into, routes, run, experts, chosen.shape[1])


def compact(targets: Tensor, into: Tensor) -> None:
    """Fill the route map `into` from `targets`, `[tokens, slots]`: the row of each slot, or a negative for none."""
    tokens, slots = targets.shape
    _compact(max(32, triton.next_power_of_2(slots)))(into.device, (tokens,), strided(targets), into, slots)


def spread(x: Tensor, routes: Tensor, weights: Tensor | None, into: Tensor) -> None:
    """Copy each token of `x`, times each route's weight, to its rows of `into`. Other rows become zero."""
    (rows, columns), device = into.shape, into.device
    covered = torch.zeros(rows, dtype=torch.int8, device=device)
    grid = len(routes), ceil_div(columns, WIDTH.value)
    _spread(device, grid, strided(x), routes, weights, into, covered, routes.shape[1] // 2, rows, columns)
    _clear(device, (ceil_div(rows, 32),), into, covered, rows, columns)


def combine(y: Tensor, routes: Tensor, weights: Tensor | None, into: Tensor) -> None:
    """Fill `into`, `[tokens, columns]`, with the weighted sum of each token's rows of `y`."""
    grid = len(routes), ceil_div(y.shape[1], WIDTH.value)
    _combine(y.device, grid, strided(y), routes, weights, into, routes.shape[1] // 2, *y.shape)


def dots(x: Tensor, y: Tensor, routes: Tensor, into: Tensor) -> None:
    """Fill the zeroed `into`, `[tokens, slots]`, with the dot product of each route's token in `x` and row in `y`."""
    _dots(y.device, (len(routes),), strided(x), strided(y), routes, into, routes.shape[1] // 2, *y.shape)
