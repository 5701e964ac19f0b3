"""What the two passes of a chain are told, and what the first leaves for the second."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ottava.common.plan import BACKWARD_ROLES, FORWARD_ROLES, LinearPlan, Plans
from ottava.kernels.operands import (
    Groups,
    Normalized,
    Operand,
    Product,
    Quantized,
    Routes,
    ScaleInputs,
    Source,
    data_of,
)
from ottava.pytorch.functional import epilogue
from ottava.pytorch.functional.copies import ColumnwiseCopy, Copies, Needs, Slot, can_swap, copies, ready_or_listed
from ottava.pytorch.functional.delayed import Scales
from ottava.pytorch.functional.epilogue import ActivatedProduct, Castable
from ottava.pytorch.functional.gemm import gemm
from ottava.pytorch.linear.agreement import agreement
from ottava.pytorch.linear.chain import Chain, Stage
from ottava.pytorch.linear.gather import GatherArgs, InFlight, LocalShard, TokenCopies
from ottava.pytorch.parallel.placements import Spread
from ottava.pytorch.parallel.tensor import Split
from ottava.pytorch.runtime import tape


class Slots(NamedTuple):
    """The delayed scales of one stage, in one direction."""

    scales: Scales  # of the stage's layer
    stage_index: int  # within that layer
    stage_count: int = 1  # of that layer

    def of(self, role: str) -> Slot:
        """The first expert's slot for `role`. A layer's scales lie as `[expert, stage, role]`."""
        roles = FORWARD_ROLES if role in FORWARD_ROLES else BACKWARD_ROLES
        position = self.stage_index * len(roles) + roles.index(role)
        return Slot(*self.scales, position=position, stride=self.stage_count * len(roles))


class Wgrad(NamedTuple):
    """The GEMM of a weight's gradient, which is still to run."""

    dy: ColumnwiseCopy  # stands for `[out, tokens]`
    x: ColumnwiseCopy  # stands for `[in, tokens]`
    promote: bool  # move FP8 partial sums to true FP32 (`use_split_accumulator`)
    groups: Groups | None
    row_shape: tuple[int, ...]  # that of a weight parameter, less its first dimension
    transposed: bool = False  # the gradient is `[in, out]`

    def run(self, dtype: torch.dtype, into: Tensor | None = None, accumulate: bool = False) -> Tensor:
        """The gradients of the weight's parameters, joined along their first dimension. `into` is as in `gemm`."""
        (a, a_picks), (b, b_picks) = map(ready_or_listed, (self.x, self.dy) if self.transposed else (self.dy, self.x))
        product = Product(a, b, dtype, None, self.promote, self.groups, "wgrad", a_picks=a_picks, b_picks=b_picks)
        if self.groups is None:
            return gemm(product, into, accumulate)
        matrix = None if into is None else into.view(product.shape)
        return gemm(product, matrix, accumulate).view(-1, *self.row_shape)


class Extras(NamedTuple):
    """What a pass may get for one stage, beside its inputs."""

    slots: Slots | None = None
    cached: Copies | None = None  # of the weight, for forward
    sink: Callable[[Wgrad], None] | None = None  # takes over the weight's gradient, in backward
    watch: Callable[[str, Source, Slot | None], None] | None = None  # `watch(role, source, slot)`, for `Monitor`


class Wanted(NamedTuple):
    """Which gradients backward must give for one stage."""

    input: bool  # the gradient of the GEMM's input, since something before it trains
    weights: bool
    biases: bool
    factors: bool


class Job(NamedTuple):
    """The settings of both passes. Backward reads no other."""

    chain: Chain
    plans: Plans
    wanted: tuple[Wanted, ...]
    sharded: bool  # FSDP frees the weights between the passes, so no copy of them may stay either


class StageContext(NamedTuple):
    """One stage, as one pass sees it."""

    stage: Stage
    plan: LinearPlan
    wanted: Wanted
    extras: Extras
    dtype: torch.dtype  # of everything in high precision
    groups: Groups | None  # of the tokens
    column_parallel: Split | None  # the split, if this linear is column-parallel
    row_parallel: Split | None  # the split, if it is row-parallel
    spread: Spread
    has_epilogue: bool  # its activation may run in its fprop kernel, and the gradient in the next stage's dgrad

    @property
    def swapped(self) -> bool:
        """Whether the weight's copies are those of a transposed weight, as it is stored."""
        return self.stage.transposed and can_swap(self.plan.weight)

    def copies(self, role: str, source: Castable, needs: Needs, known: ScaleInputs | None) -> TokenCopies:
        """The copies of the "input" or the "grad_output". Under sequence parallelism their all-gather is in flight."""
        treatment, slot, is_input = getattr(self.plan, role), self.slot(role), role == "input"
        split = self.column_parallel if is_input else self.row_parallel
        if split is not None and split.sequence:
            assert not isinstance(source, ActivatedProduct)
            return GatherArgs(source, treatment, needs, self.dtype, slot, split.ranks, known, saved=is_input).start()
        agree = agreement(treatment, self.spread.tokens, self.spread.inputs if is_input else self.spread.outputs)
        return copies(source, treatment, needs, self.dtype, slot, known, agree)

    def product(self, gemm: Literal["fprop", "dgrad"], tokens: TokenCopies, weight: Operand) -> Product:
        """One of this stage's GEMMs with the weight, on this rank's rows of `tokens`."""
        local = tokens.rowwise.local if isinstance(tokens.rowwise, InFlight) else tokens.rowwise
        assert local is not None
        layout = gemm if not self.swapped else "dgrad" if gemm == "fprop" else "fprop"
        promote = getattr(self.plan.promote, gemm)
        return Product(local, weight, self.dtype, None, promote, self.groups, layout, a_picks=tokens.picks)

    def slot(self, role: str) -> Slot | None:
        return self.extras.slots and self.extras.slots.of(role)

    def show(self, role: str, source: Castable) -> None:
        """Pass an operand to the monitor, if there is one. A GEMM that is still to run is run an extra time for it."""
        if self.extras.watch is not None:
            tape.abandon()
            source = source.with_result(gemm(source.product)) if isinstance(source, ActivatedProduct) else source
            self.extras.watch(role, source, self.slot(role))


def contexts_of(job: Job, extras: tuple[Extras, ...], dtype: torch.dtype, groups: Groups | None) -> list[StageContext]:
    stages, split, spreads = job.chain.stages, job.chain.split, job.chain.spreads
    last, contexts = len(job.plans) - 1, []
    for index, stage in enumerate(stages):
        feeds_a_cast = stage.activation is not None and index < last and stages[index + 1].norm is None
        context = StageContext(
            stage=stage,
            plan=job.plans[index],
            wanted=job.wanted[index],
            extras=extras[index] if extras else Extras(),
            dtype=dtype,
            groups=groups,
            column_parallel=split if split is not None and split.column and index == 0 else None,
            row_parallel=split if split is not None and split.row and index == last else None,
            spread=spreads[index] if spreads else Spread(),
            has_epilogue=feeds_a_cast and split is None and not spreads and epilogue.should_fuse(groups),
        )
        contexts.append(context)
    return contexts


class SavedStage(NamedTuple):
    """What backward keeps of one stage."""

    normalized: Normalized | None
    x: ColumnwiseCopy | LocalShard | None  # columnwise, for wgrad
    weight: ColumnwiseCopy | None  # columnwise, for dgrad
    preactivation: Tensor | None
    factors: Tensor | None
    weight_dtype: torch.dtype
    row_shape: tuple[int, ...]
    slopes: Tensor | None = None  # of the activation, if its gradient needs one amax (`activation_amax.py`)

    @property
    def x_data(self) -> Tensor | None:
        """The values or the codes of `x`, if that copy has been made."""
        return data_of(self.x) if isinstance(self.x, Tensor | Quantized) else None


class SavedChain(NamedTuple):
    """All that the forward pass leaves for backward."""

    shape: torch.Size  # of the input
    dtype: torch.dtype
    groups: Groups | None
    stages: tuple[SavedStage, ...]
    routes: Routes | None

    def intermediates(self) -> list[Tensor]:
        """The large tensors that lie between the stages, each of which backward frees once it has used it."""
        found = [stage.x_data for stage in self.stages[1:]] + [stage.preactivation for stage in self.stages]
        return [tensor for tensor in found if tensor is not None]
