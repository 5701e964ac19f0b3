"""A head and its loss, for one chunk of tokens after another. Only one chunk's logits ever exist.

    logits = hidden @ weight.T         then one pass over them for each token's summary
    dy                                 one more pass: over the logits, or straight into the quantized copies
    hidden's gradient  = dy @ weight
    weight's gradient += dy.T @ hidden

The whole loop is one op, so a compiled graph holds one node for any number of tokens.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava.common.dispatch import Backend
from ottava.common.formats import TENSOR, Casts, ceil_div, round_up
from ottava.common.plan import LinearPlan, Treatment, bias_dtype
from ottava.kernels.operands import LogitGrad, Operand, Product, Quantized, ScaleInputs
from ottava.pytorch.functional.copies import Copies, Needs, copies, ready
from ottava.pytorch.functional.cross_entropy import write_grad
from ottava.pytorch.functional.gemm import gemm
from ottava.pytorch.loss.objective import Objective, amax_bound
from ottava.pytorch.parallel import collectives
from ottava.pytorch.runtime.op import Op, short

# The most tokens in a chunk. With fewer, the weight's gradient would be bound by memory, since each chunk rewrites it.
# Two quantized copies of the logits' gradient double what a token takes.
TOKENS, QUANTIZED_TOKENS = 4096, 2048
# A sum of n chunks in BF16 has about sqrt(n / 2) times the error of one rounding. Longer sums are kept in FP32.
BF16_CHUNKS = 8


class Head(NamedTuple):
    hidden: Tensor  # `[tokens, features]`
    weight: Tensor  # `[width, features]`
    bias: Tensor | None = None  # `[width]`


class Wanted(NamedTuple):
    """Which tensors of a `Head` need a gradient."""

    hidden: bool = False
    weight: bool = False
    bias: bool = False


class Grads(NamedTuple):
    """Those that are wanted, in the dtypes that they were summed in."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Settings(NamedTuple):
    objective: Objective
    plan: LinearPlan  # with no delayed scaling
    chunk_tokens: int | None = None

    @property
    def has_custom_quantizer(self) -> bool:
        plan = self.plan
        return not all(isinstance(treatment, Casts) for treatment in (plan.input, plan.weight, plan.grad_output))

    @property
    def most_tokens(self) -> int:
        return self.chunk_tokens or (TOKENS if self.plan.grad_output == Casts() else QUANTIZED_TOKENS)


class Sweep(NamedTuple):
    """One pass over all tokens."""

    head: Head
    columns: Tensor  # `[tokens]`: where the targets lie in this rank's vocabulary
    settings: Settings
    wanted: Wanted = Wanted()
    grad: Tensor | None = None  # FP32 `[tokens]`: of each token's loss, if any gradient is wanted
    summary: Tensor | None = None  # that of an earlier pass, which spares this one from measuring it
    cast: Copies | None = None  # the result of `cast_weight`, if the caller has kept it


class Swept(NamedTuple):
    summary: Tensor | None  # as `Objective.summarize` gives it; None if the sweep was given one
    grads: Grads


def sweep(job: Sweep) -> Swept:
    """The summary of all tokens, and the wanted gradients. A user's own quantizer cannot pass through an op."""
    return _run(job) if job.settings.has_custom_quantizer else _op(job)


def _padded(width: int) -> int:
    """The vocabulary as the GEMMs see it. cuBLAS has only slow kernels, or none, for rows that are not aligned."""
    return width if width % 16 == 0 else round_up(width, 128)


def _chunks(tokens: int, most: int) -> list[slice]:
    """As few runs of at most `most` tokens as possible, about equally long, and whole tiles where that fits."""
    if tokens == 0:
        return []
    size = min(round_up(ceil_div(tokens, ceil_div(tokens, most)), 128), most)
    return [slice(start, start + size) for start in range(0, tokens, size)]


def _allocate(job: Sweep) -> Swept:
    """Storage for the results, with the vocabulary padded.

    Gradients of FP16 inputs stay in FP32, since the loss scale that brings them into range may be still to come.
    """
    (hidden, weight, _), wanted = job.head, job.wanted
    (tokens, features), rows = hidden.shape, _padded(weight.shape[0])
    dtype = torch.float32 if hidden.dtype == torch.float16 else hidden.dtype
    in_bf16 = wanted.weight and weight.dtype == dtype and tokens <= BF16_CHUNKS * job.settings.most_tokens
    grads = Grads(
        hidden.new_empty(tokens, features, dtype=dtype) if wanted.hidden else None,
        hidden.new_empty(rows, features, dtype=dtype if in_bf16 else torch.float32) if wanted.weight else None,
        hidden.new_zeros(rows, dtype=torch.float32) if wanted.bias else None,
    )
    return Swept(hidden.new_empty(3, tokens, dtype=torch.float32) if job.summary is None else None, grads)


def _unpadded(swept: Swept, width: int) -> Swept:
    hidden, *of_vocabulary = swept.grads
    return Swept(swept.summary, Grads(hidden, *[grad if grad is None else grad[:width] for grad in of_vocabulary]))


class _Weight(NamedTuple):
    """The head's parameters as the GEMMs take them, cast once for all chunks."""

    rowwise: Operand
    columnwise: Operand | None
    bias: Tensor | None


def cast_weight(weight: Tensor, treatment: Treatment, dtype: torch.dtype, columnwise: bool = True) -> Copies:
    """The copies of a head's weight, with the vocabulary padded. Neither is lazy."""
    if padding := _padded(len(weight)) - len(weight):
        weight = F.pad(weight, (0, 0, 0, padding))
    made = copies(weight, treatment, Needs(rowwise=True, columnwise=columnwise), dtype)
    return Copies(made.rowwise, None if made.columnwise is None else ready(made.columnwise))


def _operands(job: Sweep) -> _Weight:
    hidden, weight, bias = job.head
    made = job.cast or cast_weight(weight, job.settings.plan.weight, hidden.dtype, job.wanted.hidden)
    assert made.rowwise is not None
    if bias is not None:
        if padding := _padded(len(weight)) - len(weight):
            bias = F.pad(bias, (0, padding))
        bias = bias.to(bias_dtype(hidden.dtype, isinstance(made.rowwise, Quantized), torch)).contiguous()
    return _Weight(made.rowwise, None if made.columnwise is None else ready(made.columnwise), bias)


def _run(job: Sweep) -> Swept:
    swept, weight, ranks = _allocate(job), _operands(job), job.settings.objective.ranks
    chunks = _chunks(len(job.columns), job.settings.most_tokens)
    for rows in chunks:
        _run_chunk(job, weight, rows, swept)
    grads = swept.grads
    if grads.weight is not None and not chunks:
        grads.weight.zero_()
    if grads.hidden is not None and ranks.size > 1:
        grads = grads._replace(hidden=collectives.all_reduce(grads.hidden, ranks)())
    return _unpadded(Swept(swept.summary, grads), len(job.head.weight))


def _run_chunk(job: Sweep, weight: _Weight, rows: slice, into: Swept) -> None:
    """Fill in these tokens' summary and gradients, and add to the gradients of the parameters."""
    objective, plan, wanted = job.settings.objective, job.settings.plan, job.wanted
    hidden, columns, width = job.head.hidden[rows], job.columns[rows], len(job.head.weight)
    x = copies(hidden, plan.input, Needs(rowwise=True, columnwise=wanted.weight), hidden.dtype)
    assert x.rowwise is not None
    logits = gemm(Product(x.rowwise, weight.rowwise, hidden.dtype, weight.bias, plan.promote.fprop))
    summary = objective.summarize(logits[:, :width], columns) if job.summary is None else job.summary[:, rows]
    if into.summary is not None:
        into.summary[:, rows] = summary
    if job.grad is None:
        return
    if logits.shape[1] > width:  # the padding gets no probability, and what gradient it has meets rows of zeros
        logits[:, width:].fill_(-torch.inf)
    source = objective.logit_grad(logits, columns, summary[0], job.grad[rows], width)
    dy = _grad_copies(source, summary[1], plan.grad_output, Needs(wanted.hidden, wanted.weight, sums=wanted.bias))
    del logits, source
    hidden_grad, weight_grad, bias_grad = into.grads
    if hidden_grad is not None:
        assert dy.rowwise is not None and weight.columnwise is not None
        dgrad = Product(dy.rowwise, weight.columnwise, hidden_grad.dtype, promote=plan.promote.dgrad, gemm="dgrad")
        gemm(dgrad, hidden_grad[rows])
    if weight_grad is not None:
        assert dy.columnwise is not None and x.columnwise is not None
        operands = ready(dy.columnwise), ready(x.columnwise)
        wgrad = Product(*operands, weight_grad.dtype, promote=plan.promote.wgrad, gemm="wgrad", rounds_twice=True)
        gemm(wgrad, weight_grad, accumulate=rows.start > 0)
    if bias_grad is not None:
        assert dy.sums is not None
        bias_grad += dy.sums


def _grad_copies(source: LogitGrad, picked: Tensor, treatment: Treatment, needs: Needs) -> Copies:
    """The copies of the logits' gradient, from one pass over the logits if the scheme has no amax or one for all."""
    logits = source.x
    if not isinstance(treatment, Casts) or treatment.rowwise is None or treatment.columnwise is None:
        write_grad(source, logits)
        return copies(logits, treatment, needs, logits.dtype)
    known = None
    if all(scheme.block == TENSOR and scheme.hadamard is None for scheme in (treatment.rowwise, treatment.columnwise)):
        amax = amax_bound(source, picked)
        known = ScaleInputs(amax, amax)
    return copies(source, treatment, needs, logits.dtype, known=known)


_op = Op(
    "linear_cross_entropy",
    lambda job: (short(job.head.hidden.dtype), job.columns.device),
    lambda job: _unpadded(_allocate(job), job.head.weight.shape[0]),
    [Backend("chunks", _run)],
)
