"""Plans: the frozen values that recipes resolve to. Forward saves one, and backward reads nothing else."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ottava.common.formats import Casts, Scheme, changed

T = TypeVar("T")


class Delay(NamedTuple):
    """How delayed scales follow their amax history."""

    history_len: int
    margin: float
    reduce_amax: bool
    amax_algo: str | Callable[..., Any]  # "max", "most_recent" or f(history)
    scale_algo: Callable[..., Any] | None  # f(amax, old_scale, fp8_max)

    @property
    def has_callbacks(self) -> bool:
        return self.scale_algo is not None or not isinstance(self.amax_algo, str)


class Accumulation(NamedTuple):
    """For each GEMM, whether FP8 partial sums are promoted to true FP32 as they grow."""

    fprop: bool = True
    dgrad: bool = True
    wgrad: bool = True


# An operand is described by its schemes, or handed to a user's own quantizer.
Treatment = Casts | Callable[..., Any]


class LinearPlan(NamedTuple):
    """The three GEMMs of one linear layer. The default is high precision throughout.

    fprop: `y = x @ w.T` from the rowwise input and weight.
    dgrad: `dx = dy @ w` from the rowwise gradient and the columnwise weight.
    wgrad: `dw = dy.T @ x` from the columnwise gradient and input.
    """

    input: Treatment = Casts()
    weight: Treatment = Casts()
    output: Treatment = Casts()  # with `fp8_output` only
    grad_output: Treatment = Casts()
    grad_input: Treatment = Casts()  # with `fp8_grad` only
    promote: Accumulation = Accumulation()
    delay: Delay | None = None
    calibrating: bool = False  # record the amaxes of operands that stay in high precision


Plans = tuple[LinearPlan, ...]  # one for each linear of a layer, or of a chain
HIGH_PRECISION = LinearPlan()
# The roles of a linear's tensors, in the order of their delayed-scaling slots.
FORWARD_ROLES = ("input", "weight", "output")
BACKWARD_ROLES = ("grad_output", "grad_input")
GEMMS = Accumulation._fields


def linear_plan(
    roles: dict[str, Treatment], promote: Accumulation, backward_override: str | None, delay: Delay | None = None
) -> LinearPlan:
    """Check that the treatments of the five roles fit together, and apply `backward_override`."""
    roles = {role: _for_training(treatment) for role, treatment in roles.items()}
    if backward_override is not None:
        roles |= {role: Casts() for role in BACKWARD_ROLES}
        for role in ("input", "weight"):
            casts = roles[role]
            if not isinstance(casts, Casts):
                raise ValueError(f"backward_override={backward_override!r} needs a built-in quantizer for the {role}")
            roles[role] = Casts(casts.rowwise, None, chained=backward_override == "dequantized")
    _check_transforms(roles)
    x, w, y, dy, dx = (roles[role] for role in FORWARD_ROLES + BACKWARD_ROLES)
    return LinearPlan(x, w, y, dy, dx, promote, delay)


def calibration(plan: LinearPlan) -> LinearPlan:
    """High precision, with the amaxes that `plan`'s delayed scales would record."""
    return HIGH_PRECISION if plan.delay is None else LinearPlan(delay=plan.delay, calibrating=True)


def from_the_data(plan: LinearPlan, forward: bool, backward: bool) -> LinearPlan:
    """`plan`, with current scaling in place of delayed scaling in the flagged directions. Amaxes are still recorded."""

    def current(casts: Treatment, flagged: bool) -> Treatment:
        if not flagged or not isinstance(casts, Casts):
            return casts
        rowwise, columnwise = (
            changed(scheme, rule="fp32") if scheme is not None and scheme.rule == "delayed" else scheme
            for scheme in (casts.rowwise, casts.columnwise)
        )
        return Casts(rowwise, columnwise, casts.chained)

    x, w, y = (current(getattr(plan, role), forward) for role in FORWARD_ROLES)
    dy, dx = (current(getattr(plan, role), backward) for role in BACKWARD_ROLES)
    return LinearPlan(x, w, y, dy, dx, plan.promote, plan.delay, plan.calibrating)


def undelayed(plan: LinearPlan) -> LinearPlan:
    """`plan`, with current scaling in place of delayed scaling, and no record of amaxes."""
    x, w, y, dy, dx, promote, _, _ = from_the_data(plan, forward=True, backward=True)
    return LinearPlan(x, w, y, dy, dx, promote)


def unquantized(plan: LinearPlan, gemms: tuple[bool, ...]) -> LinearPlan:
    """`plan`, with those of fprop, dgrad and wgrad that are flagged in high precision."""

    def without(casts: Treatment, rowwise: bool, columnwise: bool) -> Casts:
        if not isinstance(casts, Casts):
            raise ValueError(f"one GEMM cannot be kept in high precision with {casts!r}; use a built-in quantizer")
        chained = casts.chained and not (rowwise or columnwise)
        return Casts(None if rowwise else casts.rowwise, None if columnwise else casts.columnwise, chained)

    fprop, dgrad, wgrad = gemms
    if fprop and dgrad and wgrad:
        return HIGH_PRECISION
    x, w = without(plan.input, fprop, wgrad), without(plan.weight, fprop, dgrad)
    dy = without(plan.grad_output, dgrad, wgrad)
    return LinearPlan(x, w, plan.output, dy, plan.grad_input, plan.promote, plan.delay, plan.calibrating)


def _for_training(treatment: Treatment) -> Treatment:
    """Inside a layer Inf and NaN must survive the cast, so that a loss scaler sees them."""
    if not isinstance(treatment, Casts):
        return treatment
    rowwise, columnwise = (
        scheme and changed(scheme, keep_nonfinite=True) for scheme in (treatment.rowwise, treatment.columnwise)
    )
    return Casts(rowwise, columnwise, treatment.chained)


def _check_transforms(roles: dict[str, Treatment]) -> None:
    def signs(role: str, copy: int) -> int | None:
        treatment = roles[role]
        scheme = treatment[copy] if isinstance(treatment, Casts) else None
        return scheme.hadamard if isinstance(scheme, Scheme) else None

    for a, b in (("input", 0), ("weight", 0)), (("grad_output", 0), ("weight", 1)), (("grad_output", 1), ("input", 1)):
        if signs(*a) != signs(*b):
            raise ValueError(
                f"the {a[0]} and {b[0]} quantizers must agree on the Hadamard transform, or it won't cancel"
            )


def bias_dtype(result: T, quantized: bool, framework: Any) -> T:
    """The dtype in which a GEMM takes its bias, given that of its `result`. `framework` is `torch` or `jax.numpy`.

    Transformer Engine's numerics: a GEMM of two `quantized` operands with an FP32 result takes it in BF16.
    """
    return framework.bfloat16 if quantized and result == framework.float32 else result
