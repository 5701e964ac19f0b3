"""Recipes. Each is a mutable record of settings that `plan()` turns into frozen schemes."""

import dataclasses
import difflib
import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, InitVar, dataclass, field
from enum import Enum
from typing import Any, Literal, NamedTuple, TypeVar, dataclass_transform

from ottava.common import settings
from ottava.common.formats import (
    E2M1,
    E4M3,
    E5M2,
    HADAMARD_SIGNS,
    ROW,
    TENSOR,
    Element,
    Rule,
    Scheme,
    both_ways,
    changed,
)
from ottava.common.plan import (
    BACKWARD_ROLES,
    FORWARD_ROLES,
    HIGH_PRECISION,
    Accumulation,
    Delay,
    LinearPlan,
    Treatment,
    linear_plan,
    unquantized,
)

__all__ = [
    "CustomRecipe",
    "DelayedScaling",
    "DelayedScalingRequest",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowwiseScaling",
    "Format",
    "MMParams",
    "MXFP4BlockScaling",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "QParams",
    "QuantizerRequest",
    "QuantizerRole",
    "Recipe",
]
_Class = TypeVar("_Class", bound=type)
Fp8Attention = bool | Literal["always"]  # True leaves a call in 16 bits if Hopper runs it faster so


class _FormatHelper(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(Enum):
    """The element formats of the forward and backward passes. HYBRID is E4M3 forward and E5M2 for gradients."""

    E2M1 = _FormatHelper(6, 6)
    E4M3 = _FormatHelper(448, 448)
    E5M2 = _FormatHelper(57344, 57344)
    HYBRID = _FormatHelper(448, 57344)


@dataclass(frozen=True)
class MMParams:
    use_split_accumulator: bool = True


@dataclass(frozen=True)
class QParams:
    power_2_scale: bool = False
    amax_epsilon: float = 0.0
    random_hadamard_transform: bool = False
    stochastic_rounding: bool = False
    fp4_2d_quantization: bool = False


class _Derived:
    """An attribute computed from a recipe's fields, until it is assigned."""

    def __init__(self, compute: Callable[[Any], QParams]) -> None:
        self.compute = compute

    def __get__(self, recipe: Any, owner: type) -> Any:
        return self if recipe is None else self.compute(recipe)


def _from_environment(name: str) -> Any:
    return field(default_factory=functools.partial(settings.flag, name))


def _text_from_environment(name: str, default: str) -> Any:
    return field(default_factory=lambda: settings.text(name) or default)


def _default_override() -> str | None:
    return settings.text("BACKWARD_OVERRIDE")


_ACCEPTED: dict[Any, Any] = {bool: int, int: (int, float), Format: Format, MMParams: MMParams}


@dataclass_transform(field_specifiers=(field,))
def _recipe(cls: _Class) -> _Class:
    """A dataclass that answers a misspelt keyword with the nearest one, and a misplaced argument with its type."""
    init = dataclass(cls).__init__  # type: ignore[misc]
    fields = cls.__dataclass_fields__  # type: ignore[attr-defined]
    keywords, positional = list(fields), [name for name, declared in fields.items() if not declared.kw_only]

    @functools.wraps(init)
    def checked_init(self: Any, *args: Any, **kwargs: Any) -> None:
        for key in kwargs:
            if key not in keywords:
                nearest = difflib.get_close_matches(key, keywords, n=1, cutoff=0)[0]
                raise TypeError(f"{cls.__name__} has no keyword {key!r}; did you mean {nearest!r}?")
        for name, value in (*zip(positional, args), *kwargs.items()):
            kind = fields[name].type
            if not isinstance(value, _ACCEPTED.get(kind, object)):
                raise TypeError(f"{cls.__name__}'s {name}={value!r} must be of type {kind.__name__}")
        init(self, *args, **kwargs)

    cls.__init__ = checked_init  # type: ignore[misc]
    return cls


def _require(condition: object, name: str, value: object, cure: str) -> None:
    if not condition:
        raise ValueError(f"{name}={value!r} {cure}")


def _fp8_elements(fp8_format: Format) -> tuple[Element, Element]:
    """The forward and backward elements."""
    hybrid = fp8_format is Format.HYBRID
    _require(hybrid or fp8_format is Format.E4M3, "fp8_format", fp8_format, "must be Format.E4M3 or Format.HYBRID")
    return E4M3, E5M2 if hybrid else E4M3


def _float_scaled(element: Element, block: tuple[int, int], params: QParams) -> Scheme:
    for_fp4 = params.random_hadamard_transform or params.stochastic_rounding or params.fp4_2d_quantization
    _require(not for_fp4, "QParams", params, "may set only power_2_scale and amax_epsilon in an FP8 recipe")
    rule: Rule = "pow2" if params.power_2_scale else "fp32"
    return Scheme(element, block, rule, params.amax_epsilon, amax_before_rounding=block[1] == 0).checked()


def _fp4(rule: Rule, width: int, params: QParams) -> Scheme:
    _require(not (params.power_2_scale or params.amax_epsilon), "QParams", params, "sets options of FP8 recipes")
    transformed = params.random_hadamard_transform
    return Scheme(
        E2M1,
        (width if params.fp4_2d_quantization else 1, width),
        rule,
        hadamard=HADAMARD_SIGNS if transformed else None,
        stochastic=params.stochastic_rounding,
        amax_before_rounding=not transformed,
    )


def _promotion(recipe: Any) -> Accumulation:
    gemms = recipe.fp8_gemm_fprop, recipe.fp8_gemm_dgrad, recipe.fp8_gemm_wgrad
    return Accumulation(*(gemm.use_split_accumulator for gemm in gemms))


@dataclass
class Recipe:
    """A subclass declares its settings as fields, and turns them into three schemes."""

    # Clients still pass these keywords of older Transformer Engine releases.
    _: KW_ONLY
    interval: InitVar[int] = 1
    params_dtype: InitVar[Any] = None
    device: InitVar[Any] = None
    override_linear_precision: tuple[bool, ...] = field(default=(False, False, False), repr=False)

    def __post_init__(self, interval: int, params_dtype: Any, device: Any) -> None:
        _require(interval == 1, "interval", interval, "is not supported: scales update every step, so pass 1")
        asked = getattr(self, "fp8_dpa", False)
        _require(asked in (False, True, "always"), "fp8_dpa", asked, "must be False, True or 'always'")
        if not self.custom():
            self.plan()

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        """The schemes of the input, the weight and the output gradient."""
        raise TypeError(f"{type(self).__name__} defines no schemes; use a recipe such as Float8CurrentScaling")

    def plan(self) -> LinearPlan:
        schemes, delay = self.schemes(), self._delay()
        if delay is None and any(scheme.rule == "delayed" for scheme in schemes):
            raise ValueError(f"{type(self).__name__} has a scheme with rule='delayed'; derive it from DelayedScaling")
        x, w, dy = (both_ways(scheme.checked()) for scheme in schemes)
        return self._plan({"input": x, "weight": w, "output": x, "grad_output": dy, "grad_input": dy}, delay)

    def _plan(self, roles: dict[str, Treatment], delay: Delay | None) -> LinearPlan:
        override = getattr(self, "backward_override", None)
        known = override in (None, "high_precision", "dequantized")
        _require(known, "backward_override", override, "must be None, 'high_precision' or 'dequantized'")
        _require(override is None or delay is None, "backward_override", override, "must be None with delayed scaling")
        plan, flags = linear_plan(roles, self._accumulation(), override, delay), self.override_linear_precision
        three = isinstance(flags, (tuple, list)) and len(flags) == 3
        _require(three, "override_linear_precision", flags, "must be three flags: fprop, dgrad and wgrad")
        return unquantized(plan, flags) if any(flags) else plan

    def _accumulation(self) -> Accumulation:
        return HIGH_PRECISION.promote

    def _delay(self) -> Delay | None:
        return None

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_per_tensor_scaling(self) -> bool:
        return self.delayed() or self.float8_current_scaling()

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)

    def nvfp4(self) -> bool:
        return isinstance(self, NVFP4BlockScaling)

    def custom(self) -> bool:
        return isinstance(self, CustomRecipe)


def _delay_of(source: "DelayedScaling | DelayedScalingRequest") -> Delay:
    length, algo, compute = source.amax_history_len, source.amax_compute_algo, source.scaling_factor_compute_algo
    _require(isinstance(length, int) and length >= 1, "amax_history_len", length, "must be an integer of at least 1")
    known = callable(algo) or algo in ("max", "most_recent")
    _require(known, "amax_compute_algo", algo, "must be 'max', 'most_recent' or a function of the history")
    _require(compute is None or callable(compute), "scaling_factor_compute_algo", compute, "must be a function or None")
    _require(-126 <= source.margin <= 126, "margin", source.margin, "must be an exponent of FP32, from -126 to 126")
    scale_algo = None if compute is None else functools.partial(_with_recipe, compute, source)
    return Delay(length, source.margin, source.reduce_amax, algo, scale_algo)


def _with_recipe(compute: Callable[..., Any], recipe: object, *args: Any) -> Any:
    """No closure, so that a model which is bound to the recipe can be pickled."""
    return compute(*args, recipe)


@_recipe
class DelayedScaling(Recipe):
    """One scale per tensor, from the amaxes of earlier steps."""

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: Fp8Attention = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        forward, backward = (Scheme(element, TENSOR, "delayed") for element in _fp8_elements(self.fp8_format))
        return forward, forward, backward

    def _delay(self) -> Delay:
        return _delay_of(self)


@_recipe
class Float8CurrentScaling(Recipe):
    """One scale per tensor, from its own amax."""

    use_power_2_scales: bool = _from_environment("FP8_CURRENT_SCALING_POWER_2_SCALES")
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = MMParams(True)
    fp8_gemm_dgrad: MMParams = MMParams(True)
    fp8_gemm_wgrad: MMParams = MMParams(True)
    fp8_dpa: Fp8Attention = False
    fp8_mha: bool = False
    backward_override: str | None = field(default_factory=_default_override)

    fp8_quant_fwd_inp = fp8_quant_fwd_weight = fp8_quant_bwd_grad = _Derived(lambda r: QParams(r.use_power_2_scales))

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        forward, backward = _fp8_elements(self.fp8_format)
        return (
            _float_scaled(forward, TENSOR, self.fp8_quant_fwd_inp),
            _float_scaled(forward, TENSOR, self.fp8_quant_fwd_weight),
            _float_scaled(backward, TENSOR, self.fp8_quant_bwd_grad),
        )

    def _accumulation(self) -> Accumulation:
        return _promotion(self)


@_recipe
class Float8RowwiseScaling(Recipe):
    """One scale for each row of each GEMM operand. Transformer Engine has no such recipe."""

    use_power_2_scales: bool = True
    fp8_format: Format = Format.E4M3
    backward_override: str | None = field(default_factory=_default_override)

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        params = QParams(self.use_power_2_scales)
        forward, backward = (_float_scaled(element, ROW, params) for element in _fp8_elements(self.fp8_format))
        return forward, forward, backward


@_recipe
class Float8BlockScaling(Recipe):
    """One FP32 scale for each 1x128 block (dim 1) or 128x128 block (dim 2)."""

    use_f32_scales: bool = _from_environment("FP8_BLOCK_SCALING_FP32_SCALES")
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = MMParams(True)
    fp8_gemm_dgrad: MMParams = MMParams(True)
    fp8_gemm_wgrad: MMParams = MMParams(True)
    fp8_dpa: Fp8Attention = False
    fp8_mha: bool = False
    backward_override: str | None = field(default_factory=_default_override)

    fp8_quant_fwd_inp = fp8_quant_fwd_weight = fp8_quant_bwd_grad = _Derived(lambda r: QParams(not r.use_f32_scales))

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        forward, backward = _fp8_elements(self.fp8_format)
        asked = self.fp8_dpa or self.fp8_mha
        _require(not asked, "fp8_dpa or fp8_mha", asked, "needs a per-tensor, MXFP8 or NVFP4 recipe")
        x = fp8_block("x_block_scaling_dim", self.x_block_scaling_dim)
        w = fp8_block("w_block_scaling_dim", self.w_block_scaling_dim)
        dy = fp8_block("grad_block_scaling_dim", self.grad_block_scaling_dim)
        return (
            _float_scaled(forward, x, self.fp8_quant_fwd_inp),
            _float_scaled(forward, w, self.fp8_quant_fwd_weight),
            _float_scaled(backward, dy, self.fp8_quant_bwd_grad),
        )

    def _accumulation(self) -> Accumulation:
        promotion = _promotion(self)
        _require(all(promotion), "use_split_accumulator", False, "is impossible: block scales apply to partial sums")
        return promotion


def fp8_block(name: str, dim: int) -> tuple[int, int]:
    _require(dim in (1, 2), name, dim, "must be 1 (1x128 blocks) or 2 (128x128)")
    return (1, 128) if dim == 1 else (128, 128)


@_recipe
class MXFP8BlockScaling(Recipe):
    """One power-of-two scale for each 32 values. As in Transformer Engine, `margin` does not enter that scale."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: Fp8Attention = False
    fp8_mha: bool = False
    backward_override: str | None = field(default_factory=_default_override)
    enable_2d_quantization: bool = False

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        x, dy = (Scheme(element, (1, 32), "e8m0") for element in _fp8_elements(self.fp8_format))
        return x, changed(x, block=(32, 32)) if self.enable_2d_quantization else x, dy


def error_mode(value: Any) -> Any:
    """The measure by which 4-over-6 chooses, from its name in any letter case."""
    known = isinstance(value, str) and value.upper() in ("MAE", "MSE")
    _require(known, "nvfp4_4over6_err_mode", value, "must be 'MAE' or 'MSE'")
    return value.upper()


class _FP4Operands:
    """What the 4-bit recipes do to each operand."""

    fp4_quant_fwd_inp = _Derived(lambda r: QParams(random_hadamard_transform=not r.disable_rht))
    fp4_quant_fwd_weight = _Derived(lambda r: QParams(fp4_2d_quantization=not r.disable_2d_quantization))
    fp4_quant_bwd_grad = _Derived(
        lambda r: dataclasses.replace(r.fp4_quant_fwd_inp, stochastic_rounding=not r.disable_stochastic_rounding)
    )

    def _fp4_schemes(self, rule: Rule, width: int) -> tuple[Scheme, Scheme, Scheme]:
        operands = self.fp4_quant_fwd_inp, self.fp4_quant_fwd_weight, self.fp4_quant_bwd_grad
        x, w, dy = (_fp4(rule, width, params) for params in operands)
        return x, w, dy


@_recipe
class NVFP4BlockScaling(Recipe, _FP4Operands):
    """E2M1 values, an E4M3 scale for each 16, and one FP32 amax for the tensor.

    `nvfp4_4over6` names the operands of forward whose blocks may map their amax to 4 in place of 6: "weights",
    "activations", "all" or "none". `row_scaled_activation` gives each row of an activation an amax of its own.
    """

    disable_rht: bool = _from_environment("NVFP4_DISABLE_RHT")
    disable_stochastic_rounding: bool = _from_environment("NVFP4_DISABLE_STOCHASTIC_ROUNDING")
    disable_2d_quantization: bool = _from_environment("NVFP4_DISABLE_2D_QUANTIZATION")
    row_scaled_activation: bool = _from_environment("NVFP4_ROW_SCALED_ACTIVATION")
    nvfp4_4over6: str = _text_from_environment("NVFP4_4OVER6", "none")
    nvfp4_4over6_e4m3_use_256: str = _text_from_environment("NVFP4_4OVER6_E4M3_USE_256", "all")
    nvfp4_4over6_err_mode: str = _text_from_environment("NVFP4_4OVER6_ERR_MODE", "MAE")
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: Fp8Attention = False
    fp8_mha: bool = False
    backward_override: str | None = field(default_factory=_default_override)

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        _require(self.fp4_format is Format.E2M1, "fp4_format", self.fp4_format, "must be Format.E2M1")
        _require(self.fp8_format is Format.E4M3, "fp8_format", self.fp8_format, "must be Format.E4M3")
        x, w, dy = self._fp4_schemes("e4m3", 16)
        x = changed(self._with_4over6(x, "activations"), row_scaled=bool(self.row_scaled_activation))
        return x, self._with_4over6(w, "weights"), dy

    def _with_4over6(self, scheme: Scheme, operands: str) -> Scheme:
        def covers(name: str) -> bool:
            scope, scopes = getattr(self, name), ("none", "weights", "activations", "all")
            _require(scope in scopes, name, scope, "must be 'none', 'weights', 'activations' or 'all'")
            return scope in (operands, "all")

        mode, narrower = error_mode(self.nvfp4_4over6_err_mode), covers("nvfp4_4over6_e4m3_use_256")
        if not covers("nvfp4_4over6"):
            return scheme
        return changed(scheme, four_over_six=mode, factor_max=256.0 if narrower else E4M3.max)


@_recipe
class MXFP4BlockScaling(Recipe, _FP4Operands):
    """E2M1 values with one power-of-two scale for each 32. Transformer Engine has no such recipe."""

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    backward_override: str | None = field(default_factory=_default_override)

    def schemes(self) -> tuple[Scheme, Scheme, Scheme]:
        return self._fp4_schemes("e8m0", 32)


@dataclass(frozen=True)
class QuantizerRole:
    """What a `CustomRecipe`'s factory is asked for."""

    module_type: str = ""
    tensor_type: str = ""
    name: str = ""


@dataclass(frozen=True)
class QuantizerRequest:
    """A factory's answer that asks the layer for a quantizer with state, in place of being one."""


@dataclass(frozen=True)
class DelayedScalingRequest(QuantizerRequest):
    """A factory's answer that asks for delayed scaling, with the state kept by the layer."""

    fp8_format: Format = Format.HYBRID
    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True


@_recipe
class CustomRecipe(Recipe):
    """`qfactory(role)` returns a quantizer or a `DelayedScalingRequest`, once for each tensor of each layer."""

    qfactory: Callable[[QuantizerRole], Any]
    fp8_format: Format = Format.HYBRID
    fp8_dpa: Fp8Attention = False
    fp8_mha: bool = False
    backward_override: str | None = field(default_factory=_default_override)
    quantization_alignment: int = 128  # the multiple to which `Fp8Padding` pads

    def __post_init__(self, interval: int, params_dtype: Any, device: Any) -> None:
        alignment = self.quantization_alignment
        _require(alignment > 0, "quantization_alignment", alignment, "must be at least 1")
        super().__post_init__(interval, params_dtype, device)

    def plan(self, module_type: str = "linear", name: str = "") -> LinearPlan:
        _require(callable(self.qfactory), "qfactory", self.qfactory, "must be a function of a QuantizerRole")
        roles: dict[str, Treatment] = {}
        requests = []
        for role in FORWARD_ROLES + BACKWARD_ROLES:
            answer = self.qfactory(QuantizerRole(module_type, role, name))
            if isinstance(answer, DelayedScalingRequest):
                element = _fp8_elements(answer.fp8_format)[role in BACKWARD_ROLES]
                roles[role] = both_ways(Scheme(element, TENSOR, "delayed"))
                requests.append(dataclasses.replace(answer, fp8_format=Format.HYBRID))
            elif hasattr(answer, "treatment"):
                roles[role] = answer.treatment()
            else:
                raise TypeError(
                    f"qfactory gave {answer!r} for the {role}; return a Quantizer or a DelayedScalingRequest"
                )
        if any(request != requests[0] for request in requests):
            raise ValueError(f"one layer's DelayedScalingRequests may differ in fp8_format only, got {requests}")
        return self._plan(roles, _delay_of(requests[0]) if requests else None)


# The names by which the command line and `convert` know the recipes. "bf16" is no quantization.
RECIPES: dict[str, Callable[[], Recipe | None]] = {
    "bf16": lambda: None,
    "delayed": DelayedScaling,
    "current": Float8CurrentScaling,
    "rowwise": Float8RowwiseScaling,
    "block": Float8BlockScaling,
    "mxfp8": MXFP8BlockScaling,
    "nvfp4": NVFP4BlockScaling,
    "mxfp4": MXFP4BlockScaling,
}
