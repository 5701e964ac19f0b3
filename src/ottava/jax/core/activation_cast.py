"""An activation or its gradient, made ready for the next GEMM by one Pallas kernel.

XLA's own fusions of these are bound by arithmetic, and take three times as long as their bytes do. The kernel writes
both copies of a per-tensor scheme. For any other it stores 16 bits, which that scheme would have rounded to anyway.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.formats import ROW, Casts
from ottava.common.hardware import Hardware
from ottava.jax.core import cast, device, manual, mosaic
from ottava.jax.core.activation_kernel import UNIT, Job, Source, run
from ottava.jax.core.exact import divide
from ottava.jax.core.matrix import Matrix
from ottava.jax.core.quantizer import Quantizer, undifferentiated


def prepared(matrix: Matrix, source: Source, quantizer: Quantizer) -> Matrix:
    """`matrix`, which XLA would compute from `source`, with whatever a backend has done ahead for `quantizer`."""
    if source.sharding is not None and PartitionSpec.UNCONSTRAINED in source.spec():
        source = source._replace(sharding=None)
    values, (*tokens, features) = source.x.values, source.local_shape()
    count = math.prod(tokens)
    tiled = count % UNIT == 0 and features % UNIT == 0 and 0 < count * features * values.shape[-2] < 2**31
    placed = source.sharding is not None or not manual.is_partitioned(values)
    problem = _Problem(source.grad is not None, values.dtype.name, quantizer.casts, tiled, placed)
    return _dispatcher.choose(problem, device.hardware()).run(matrix, source, quantizer)


class _Problem(NamedTuple):
    gradient: bool
    dtype: str
    casts: Casts
    tiled: bool
    placed: bool

    def __str__(self) -> str:
        copies = [str(scheme or self.dtype) for scheme in self.casts[:2]]
        return f"activation{' gradient' * self.gradient} -> rowwise {copies[0]}, columnwise {copies[1]}"


def _declines(problem: _Problem, hardware: Hardware) -> str | None:
    if reason := mosaic.declines(hardware, tensor_cores=False):
        return reason
    if problem.dtype not in ("bfloat16", "float16"):
        return "needs 16 bits"
    if not problem.tiled:
        return f"needs on each device tokens and features in multiples of {UNIT}, and under 2^31 inputs"
    if not problem.placed:
        return "cannot be split over a mesh unless dot_2_input_axes say how"
    quantizer = Quantizer(problem.casts)
    if quantizer.symmetric is None and any(scheme.rule == "delayed" for scheme in quantizer.schemes):
        return "takes delayed scaling only for both copies alike"
    return None


def _pallas(matrix: Matrix, source: Source, quantizer: Quantizer) -> Matrix:
    job = Job(source.activation, matrix.dtype, sums=source.grad is not None and source.x.bias is not None)
    if quantizer.symmetric is not None:
        return _as_codes(matrix, source, job._replace(scheme=quantizer.symmetric), quantizer)
    measured = [scheme.block for scheme in quantizer.schemes if scheme.needs_amax]
    made = run(job._replace(peaks=bool(measured) and ROW not in measured), source.mapped(lax.stop_gradient))
    twin, sums = matrix.twin if ROW in measured else made.peaks, None
    if made.sums is not None:
        total = functools.partial(jnp.sum, axis=tuple(range(matrix.rows)), keepdims=True)
        sums = _standing_in(total(made.sums), total(matrix.values))
    return matrix._replace(values=_standing_in(made.values, matrix.values), twin=twin, partial_sums=sums)


def _as_codes(matrix: Matrix, source: Source, job: Job, quantizer: Quantizer) -> Matrix:
    scheme, source = job.scheme, source.mapped(undifferentiated)
    assert scheme is not None
    if scheme.needs_amax:
        matrix = matrix._replace(twin=run(job._replace(stores=False, peaks=True, sums=False), source).peaks)
    multiplier = cast.spanning_multiplier(matrix, scheme, quantizer.multiplier)
    made = run(job._replace(peaks=not scheme.needs_amax), source, multiplier.reshape(1))
    rows, columns = matrix.values.shape[: matrix.rows], matrix.values.shape[matrix.rows :]
    rowwise = cast.Quantized(made.values, divide(1.0, multiplier), None, scheme, columns)
    copies = rowwise, dataclasses.replace(rowwise, data=made.flipped, columns=rows)
    return matrix._replace(twin=made.peaks, partial_sums=made.sums, copies=copies)


@jax.custom_jvp
def _standing_in(stored: Array, computed: Array) -> Array:
    """The kernel has no derivative, so a second one goes through XLA's form, which is otherwise dropped."""
    return stored


_standing_in.defjvp(lambda primals, tangents: (_standing_in(*primals), tangents[1].astype(primals[0].dtype)))


_dispatcher = Dispatcher(
    "activation_cast", [Backend("pallas", _pallas, _declines), Backend("xla", lambda matrix, source, quantizer: matrix)]
)
