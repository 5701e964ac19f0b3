"""How the casts and the amax kernels cut a matrix into tiles, and in which order a tile's rows are loaded."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ottava.common.formats import ceil_div
from ottava.kernels.runtime.launch import Launch


class Tiling(NamedTuple):
    """The shape of the tile that one program handles, and the warps that it has for that."""

    rows: int
    columns: int
    warps: int
    registers: int | None = None  # a cap, to fit one more program on a processor
    shuffled: bool = True  # rows are loaded in the order of `shuffled_rows`

    @property
    def rows_per_thread(self) -> int:
        """How many adjacent rows a thread holds, at 8 columns each."""
        return self.rows * self.columns // (256 * self.warps) if self.shuffled else 1


class Place(NamedTuple):
    """Where a tile lies: its first row and column, and the row and column at which its matrix ends."""

    top: tl.tensor
    left: tl.tensor
    bottom: tl.tensor
    right: tl.tensor


def launches(kernel: Any, tiling_for: Callable[..., Tiling]) -> Callable[..., tuple[Launch, Tiling]]:
    """A cached function from the kernel's constants, by name, to its launch and its tile.

    `tiling_for` takes the same constants in order, and gives one more, `TILING`.
    """

    @functools.cache
    def launch(**constants: Any) -> tuple[Launch, Tiling]:
        tiling = tiling_for(*constants.values())
        return Launch(kernel, **constants, TILING=tiling, num_warps=tiling.warps, maxnreg=tiling.registers), tiling

    return launch


def grid_of(rows: int, columns: int, tiling: Tiling) -> tuple[int]:
    """A grid of one program for each tile. A matrix without rows still gets tiles, which write its scale."""
    return (ceil_div(max(rows, 1), tiling.rows) * ceil_div(columns, tiling.columns),)


@triton.jit
def corner(tile: tl.tensor, columns: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first row and column of tile number `tile`. Tiles are numbered row by row, over `columns` columns."""
    across = tl.cdiv(columns, TILING.columns)
    return tile // across * TILING.rows, tile % across * TILING.columns


@triton.jit
def transposed(place: Place) -> Place:
    """Where the transposed tile lies in the transposed matrix."""
    return Place(place.left, place.top, place.right, place.bottom)


@triton.jit
def shuffled_rows(top: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """The `[TILING.rows]` row numbers from `top` on, in an order that gives each thread adjacent rows.

    Triton hands a tile's rows to threads round-robin, and this order cancels that. The blocks of a columnwise copy then
    reduce mostly in registers, and a transposed store starts from whole words.
    """
    THREADS: tl.constexpr = TILING.rows // TILING.rows_per_thread
    i = tl.arange(0, TILING.rows)
    return top + i % THREADS * TILING.rows_per_thread + i // THREADS


@triton.jit
def in_order(tile: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """A `[rows, columns]` tile that was loaded by `shuffled_rows`, with its rows in order. No value changes thread."""
    shuffled = tile.reshape(TILING.rows_per_thread, TILING.rows // TILING.rows_per_thread, TILING.columns)
    return tl.permute(shuffled, 1, 0, 2).reshape(TILING.rows, TILING.columns)
