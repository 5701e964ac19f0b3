"""Flash attention for Hopper, in Mosaic GPU.

Each warpgroup owns `ROWS` queries, or `ROWS` keys, and holds their heads in shared memory. The other side's tiles
within the program's `Reach` pass through a ring. A tile of scores has a row for each own token, and a column for each
other one. Biases and masks go straight from global memory to registers, and results straight back.

No two programs write the same place, so gradients are the same in every run.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ottava.common.attention import AttentionPlan
from ottava.jax.attention import scores
from ottava.jax.attention.records import Result, Tokens
from ottava.jax.core import mosaic
from ottava.jax.core.manual import output_like as like
from ottava.jax.core.mosaic import ROWS, Feed, Held, Ref, Ring, Task

NEIGHBOURS = 8  # heads that run side by side. With fewer, long tiles start late; with more, they overflow the L2 cache


class Tiling(NamedTuple):
    groups: int  # warpgroups that compute
    columns: int  # the other side's tokens in a step

    @property
    def rows(self) -> int:
        return self.groups * ROWS

    @property
    def swizzle(self) -> int:
        """A product's inner dimension must hold whole runs of the swizzle."""
        return min(128, 2 * self.columns)


class Side(NamedTuple):
    """What the kernels read of the queries, or of the keys: arrays, refs to them, or buffers with a tile of each."""

    heads: Ref  # [batch, tokens, heads, channels]: q, or k
    values: Ref  # likewise, if needed: the output's gradient, or v
    tokens: Tokens  # [batch, tokens], but the draws are [batch, query heads, tokens]
    lse: Ref | None = None  # [batch, heads, queries], and finite
    delta: Ref | None = None  # likewise: the output times its gradient

    def shapes(self, tokens: int) -> "Side":
        """Those of a tile."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((tokens, *x.shape[3:]), x.dtype), self)


class Reach(NamedTuple):
    """Which of the other side's tiles each `[batch, tile]` meets."""

    first: Ref
    end: Ref
    clear: Ref  # [batch, tiles, other tiles]: 1 where no pair of the two is hidden


class Operands(NamedTuple):
    own: Side
    other: Side
    bias: Ref | None  # [batch, own tokens, heads, other tokens]; the batch and the heads broadcast
    mask: Ref | None  # the same, in bytes
    reach: Reach

    @property
    def heads(self) -> int:
        return max(self.own.heads.shape[2], self.other.heads.shape[2])

    @property
    def flipped(self) -> bool:
        """Whether the keys are the own side."""
        return self.other.lse is not None


class _Tile(NamedTuple):
    """A warpgroup's scores in one step."""

    plan: AttentionPlan
    own: Side
    other: Side
    bias: Ref | None
    mask: Ref | None
    clear: Array

    @property
    def shape(self) -> tuple[int, int]:
        return ROWS, self.other.heads.shape[0]

    def vectors(self, select: Callable[[Side], Any]) -> list[Any]:
        """Some vectors of the queries, and the same of the keys, each spread over the tile."""

        def of_side(side: Side, axis: int) -> Any:
            return mosaic.mapped(lambda ref: mosaic.spread(mosaic.load(ref, axis), axis, self.shape), select(side))

        both = [of_side(self.own, 0), of_side(self.other, 1)]
        return both if self.other.lse is None else both[::-1]

    def scores(self, *more: tuple[Ref, Ref]) -> list[Array]:
        """The scores, and then the products of `more` pairs of buffers."""
        bias = None if self.bias is None else mosaic.load(self.bias)  # it arrives while the tensor cores work
        products, *rest = mosaic.products((self.own.heads, mosaic.transposed(self.other.heads)), *more)

        def masked() -> Array:
            queries, keys = self.vectors(lambda side: side.tokens._replace(draws=None))
            mask = None if self.mask is None else mosaic.load(self.mask).astype(jnp.int32) != 0
            return scores.masked(self.plan, products, queries, keys, bias, mask)

        if bias is not None:
            return [masked(), *rest]
        return [lax.cond(self.clear == 0, masked, lambda: products * self.plan.scale), *rest]

    def dropout(self) -> Array | float:
        draws = self.vectors(lambda side: side.tokens._replace(segment=None, position=None))  # type: ignore[arg-type]
        return scores.dropout(self.plan, *draws)

    def gradients(self, of_scores: bool = True) -> tuple[Array, Any]:
        """The weights of the values, and if asked for, the gradient of the scores."""
        z, *slopes = self.scores(*[(self.own.values, mosaic.transposed(self.other.values))] * of_scores)
        (lse, delta), _ = self.vectors(lambda side: (side.lse, side.delta))
        p, kept = _exp(z - lse), self.dropout()
        return p * kept, p * (slopes[0] * kept - delta) if of_scores else None


def _exp(x: Array) -> Array:
    return jnp.exp2(x * math.log2(math.e))


def _tokens(refs: Any, row: Array, head: Array, heads: int, tokens: Any) -> Any:
    """Some tokens of arrays that are shaped like a `Side`'s, for one of the `heads` query heads."""

    def cut(ref: Ref) -> Ref:
        if len(ref.shape) == 4:
            return ref.at[row, tokens, lax.div(head, heads // ref.shape[2])]
        return ref.at[row, head, tokens] if len(ref.shape) == 3 else ref.at[row, tokens]

    return mosaic.mapped(cut, refs)


def _pairs(ref: Ref | None, row: Array, rows: Any, head: Array, columns: Any) -> Ref | None:
    """A tile of a bias or a mask."""
    if ref is None:
        return None
    return ref.at[row if ref.shape[0] > 1 else 0, rows, head if ref.shape[2] > 1 else 0, columns]


Fold = Callable[[Callable[[_Tile, Any], Any], Any], Any]  # takes `step(tile, carry)` and the first carry


def _sweep(name: str, plan: AttentionPlan, tiling: Tiling, operands: Operands, outputs: Any, work: Any) -> Any:
    """Launches `work(fold, outputs)` on each warpgroup, with refs to its own tokens' outputs.

    `fold` goes over the tiles within reach, and for keys does so once for each query head that reads them.
    """
    (batch, tokens, own_heads, _), heads = operands.own.heads.shape, operands.heads
    tiles, members, neighbours = tokens // tiling.rows, heads // own_heads, math.gcd(own_heads, NEIGHBOURS)

    def body(refs: Operands, outputs: Any, scratch: tuple[Held, Ring]) -> None:
        row, band, index, neighbour = mosaic.coordinates(batch, own_heads // neighbours, tiles, neighbours)
        own_head = band * neighbours + neighbour
        index = index if operands.flipped else tiles - 1 - index  # under a causal mask, the longest start first
        first = refs.reach.first[row, index]
        count = jnp.maximum(refs.reach.end[row, index] - first, 0)

        def place(step: Array) -> tuple[Array, Array]:
            """The query head, and the other side's tile."""
            if members == 1:
                return own_head, first + step
            return own_head * members + lax.div(step, count), first + lax.rem(step, count)

        def sources(step: Array) -> Side:
            head, other = place(step)
            return _tokens(refs.other, row, head, heads, mosaic.run(other, tiling.columns))

        def compute(feed: Feed) -> None:
            rows = mosaic.run(index * tiling.groups + mosaic.warpgroup(), ROWS)
            scratch[0].request(_tokens(refs.own, row, own_head * members, heads, rows)[:2])
            held = scratch[0].wait()

            def fold(function: Callable[[_Tile, Any], Any], initial: Any) -> Any:
                def turn(step: Array, carry: Any) -> Any:
                    head, other = place(step)
                    own = Side(*held, *_tokens(refs.own, row, head, heads, rows)[2:])
                    columns, clear = mosaic.run(other, tiling.columns), refs.reach.clear[row, index, other]
                    bias, mask = (_pairs(ref, row, rows, head, columns) for ref in (refs.bias, refs.mask))
                    with feed(step) as buffers:
                        return function(_Tile(plan, own, buffers, bias, mask, clear), carry)

                return lax.fori_loop(0, count * members, turn, initial)

            work(fold, _tokens(outputs, row, own_head * members, heads, rows))

        mosaic.pipeline(scratch[1], tiling.groups, lambda _: Task(count * members, sources, compute))

    held, stage = operands.own.shapes(ROWS)[:2], operands.other.shapes(tiling.columns)
    ring = Ring.of(stage, tiling.groups, mosaic.size(held, tiling.groups), tiling.swizzle)
    scratch = Held.of(held, tiling.groups, tiling.swizzle), ring
    return mosaic.launch(name, body, operands, outputs, scratch, batch * own_heads * tiles, tiling.groups + 1)


def forward(plan: AttentionPlan, tiling: Tiling, operands: Operands) -> Result:
    """The queries are the own side. The statistics of the result are `[batch, heads, queries]`."""
    q, shape = operands.own.heads, (ROWS, operands.other.values.shape[3])

    def step(tile: _Tile, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (out, total, old), (z,) = carry, tile.scores()
        peak = jnp.maximum(old, z.max(1))
        p, decay = _exp(z - mosaic.spread(scores.finite(peak), 0, z.shape)), _exp(old - scores.finite(peak))
        total, weights = total * decay + p.sum(1), (p * tile.dropout()).astype(q.dtype)
        (out,) = mosaic.added([out * mosaic.spread(decay, 0, shape)], (weights, tile.other.values))
        return out, total, peak

    def work(fold: Fold, result: Any) -> None:
        out, total, peak = fold(step, (mosaic.full(shape, 0), mosaic.full((ROWS,), 0), mosaic.full((ROWS,), -math.inf)))
        mosaic.store(result.out, out * mosaic.spread(1 / jnp.maximum(total, 1), 0, shape))
        mosaic.store(result.lse, peak + jnp.log(total))
        if result.peaks is not None:
            mosaic.store(result.peaks, peak)

    batch, queries, heads, _ = q.shape
    stats = like(q, (batch, heads, queries), jnp.float32)
    outputs = Result(like(q, (batch, queries, heads, shape[1])), stats, stats if plan.max_logit else None)
    return _sweep("attention", plan, tiling, operands, outputs, work)


def gradients(plan: AttentionPlan, tiling: Tiling, operands: Operands, *wanted: str) -> list[Array]:
    """Those of the own side's "heads", and if it is the keys, of its "values"."""
    outputs = [like(getattr(operands.own, name)) for name in wanted]
    if "heads" not in wanted:  # only the gradient of the scores reads v
        operands = operands._replace(own=operands.own._replace(values=None))

    def step(tile: _Tile, totals: list[Array]) -> list[Array]:
        weights, dz = tile.gradients("heads" in wanted)
        factors: Any = {"heads": dz, "values": weights}
        pairs = [(factors[name].astype(outputs[0].dtype), getattr(tile.other, name)) for name in wanted]
        return mosaic.added(totals, *pairs)

    def work(fold: Fold, refs: list[Ref]) -> None:
        for name, ref, total in zip(wanted, refs, fold(step, [mosaic.full(ref.shape, 0) for ref in refs])):
            mosaic.store(ref, total * plan.scale if name == "heads" else total)

    name = f"attention_{'key' if operands.flipped else 'query'}_{'_'.join(wanted)}_grad"
    return _sweep(name, plan, tiling, operands, outputs, work)


PAIRS = Tiling(1, 64)


def bias_gradient(plan: AttentionPlan, operands: Operands) -> Array:
    """A program owns a tile of the bias. The queries and keys of all rows and heads that share it pass through."""
    bias: Any = operands.bias
    grid = len(bias), bias.shape[2], bias.shape[1] // ROWS, bias.shape[3] // PAIRS.columns
    sharing = len(operands.own.heads) // grid[0], operands.heads // grid[1]

    def body(refs: Operands, out: Ref, ring: Ring) -> None:
        own_row, own_head, index, other = mosaic.coordinates(*grid)
        rows, columns = mosaic.run(index, ROWS), mosaic.run(other, PAIRS.columns)
        met = (refs.reach.first[own_row, index] <= other) & (other < refs.reach.end[own_row, index])
        steps = jnp.where(met, math.prod(sharing), 0)

        def place(step: Array) -> tuple[Array, Array]:
            row, head = mosaic.unraveled(step, *sharing)
            return own_row + row, own_head + head

        def sources(step: Array) -> tuple[Side, Side]:
            where = *place(step), operands.heads
            return _tokens(refs.own, *where, rows), _tokens(refs.other, *where, columns)

        def compute(feed: Feed) -> None:
            def turn(step: Array, total: Array) -> Array:
                row, head = place(step)
                bias, mask = (_pairs(ref, row, rows, head, columns) for ref in (refs.bias, refs.mask))
                with feed(step) as (queries, keys):
                    total += _Tile(plan, queries, keys, bias, mask, jnp.int32(0)).gradients()[1]
                    mosaic.publish()  # the reads of the vectors, before the next copy
                return total

            total = lax.fori_loop(0, steps, turn, mosaic.full((ROWS, PAIRS.columns), 0))
            mosaic.store(out.at[own_row, rows, own_head, columns], total * scores.bias_factor(plan))

        mosaic.pipeline(ring, PAIRS.groups, lambda _: Task(steps, sources, compute))

    ring = Ring.of((operands.own.shapes(ROWS), operands.other.shapes(PAIRS.columns)), PAIRS.groups)
    return mosaic.launch("attention_bias_grad", body, operands, like(bias), ring, math.prod(grid), PAIRS.groups + 1)
