"""Device functions for element formats and scale rules. They match the reference bit for bit.

A value is `code * scale`. Quantizing multiplies it by the multiplier, which is the scale's reciprocal, and rounds the
product to a code. `ELEMENT` is an `Element` and `SCHEME` a `Scheme`. Unless a docstring gives shapes, a function works
element by element.

Gluon calls them too, so they derive every tensor from their arguments: it has no `arange` or `full` without a layout.
"""

import triton
import triton.language as tl

from ottava.common.formats import E4M3
from ottava.kernels.runtime.launch import constant

SCALE_FORMAT = constant(E4M3)  # the format of NVFP4's block scales
INF = tl.constexpr(float("inf"))
F32_MAX = tl.constexpr(3.4028234663852886e38)


@triton.jit
def bits(x: tl.tensor) -> tl.tensor:
    """The bits of FP32 `x`, as int32."""
    return x.to(tl.int32, bitcast=True)


@triton.jit
def floats(x: tl.tensor) -> tl.tensor:
    """The FP32 numbers whose bits are the int32 `x`."""
    return x.to(tl.float32, bitcast=True)


@triton.jit
def divide(dividend: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """`dividend / x` in FP32, correctly rounded, which Triton's `/` is not."""
    return tl.div_rn(*tl.broadcast(tl.cast(dividend, tl.float32), x))


@triton.jit
def raise_amax(pointer: tl.tensor, amax: tl.tensor, mask: tl.tensor = None) -> None:
    """`*pointer = max(*pointer, amax)` in FP32. Non-negative floats order like their bits, so an integer atomic does
    it.
    """
    amax = tl.maximum(amax, 0.0)  # an amax of nothing but NaN is 0
    tl.atomic_max(pointer.to(tl.pointer_type(tl.int32), bitcast=True), bits(amax), mask, sem="relaxed")


@triton.jit
def encode(x: tl.tensor, ELEMENT: tl.constexpr, noise: tl.tensor = None) -> tl.tensor:
    """The int32 codes of FP32 `x`, saturating. They round to nearest even, or stochastically by 16 bits of `noise`.

    Adding a power of two makes the FP32 adder round: the sum's last bits count the steps of x's binade, which is the
    interval between two powers of two that it lies in.
    """
    M: tl.constexpr = ELEMENT.mantissa_bits
    LOWEST: tl.constexpr = 128 - ELEMENT.bias  # the FP32 exponent field of the smallest normal
    magnitude = tl.minimum(tl.abs(x), ELEMENT.max)
    binade = tl.maximum(bits(magnitude) & 0x7F800000, LOWEST << 23)
    if noise is None:
        steps = bits(magnitude + floats(binade) * (1 << (23 - M))) & 0xFF
    else:
        steps = ((bits(magnitude + floats(binade) * (1 << (7 - M))) & 0x7FFFFF) + noise) >> 16
    code = steps + (binade >> (23 - M)) - (LOWEST << M)
    code |= (bits(x) >> (32 - ELEMENT.bits)) & (1 << (ELEMENT.bits - 1))
    if ELEMENT.bits == 8:
        code = tl.where(x == x, code, 0x7F)
    return code


@triton.jit
def encode_e2m1(x: tl.tensor) -> tl.tensor:
    """Integers whose low byte is the E2M1 code of `x`: `encode` without noise, in half the integer instructions.

    The code of a magnitude m is `min(2m, m + 2, m / 2 + 4, 7)`, rounded. Adding 2^23 rounds each of those terms.
    """
    m = tl.abs(x)
    steep, middle, flat = bits(m * 2.0 + 2.0**23), bits(m + (2.0**23 + 2)), bits(m * 0.5 + (2.0**23 + 4))
    return tl.minimum(tl.minimum(steep, middle), tl.minimum(flat, 0x4B000007)) | (bits(x) >> 28) & 8


@triton.jit
def decode(code: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """FP32 values of codes, given in their own dtype or as integers."""
    if code.dtype.is_floating():
        value = code.to(tl.float32)
    else:
        SIGN: tl.constexpr = 1 << (ELEMENT.bits - 1)
        code = code.to(tl.int32)
        field = ((code & (SIGN - 1)) << (23 - ELEMENT.mantissa_bits)) | ((code & SIGN) << (32 - ELEMENT.bits))
        value = floats(field) * 2.0 ** (127 - ELEMENT.bias)  # subnormal codes land on FP32's subnormals
        if ELEMENT.bits == 8:
            value = tl.where(tl.abs(value) > ELEMENT.max, float("nan"), value)
    return value


@triton.jit
def nearest(x: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """`decode(encode(x))` in FP32, without the codes: adding and subtracting a large number rounds. NaN stays."""
    x = tl.clamp(x, -ELEMENT.max, ELEMENT.max, tl.PropagateNan.ALL)
    binade = tl.maximum(bits(x) & 0x7F800000, (128 - ELEMENT.bias) << 23)
    magic = floats(binade) * (3 << (22 - ELEMENT.mantissa_bits))
    return x + magic - magic


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr, ELEMENT: tl.constexpr) -> tl.tensor:
    """The saturating codes of `x`: in `dtype` by hardware if that is an FP8 type, else as bytes by software."""
    if dtype.is_floating():
        codes = x.to(dtype)
    else:
        codes = encode(x, ELEMENT).to(tl.uint8)
    return codes


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    """A hash of uint32 `x`. It costs the same in every register layout, which Philox does not."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    return (x ^ (x >> 15)) * 0x735A2D97


@triton.jit
def noise_at(seed: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """16 random bits for each element, as int32 `[len(row), len(column)]`. They do not depend on the tiling."""
    key = mix(mix(row.to(tl.uint32)) + seed.to(tl.uint32))
    return (mix(key[:, None] + column.to(tl.uint32)[None, :] * 0x61C88647) >> 16).to(tl.int32)


@triton.jit
def power_of_two(field: tl.tensor) -> tl.tensor:
    """`2^(field - 127)` in FP32, down to the subnormal 2^-127."""
    return floats(tl.maximum(field << 23, 0x00400000))


@triton.constexpr_function
def largest(dtype: tl.dtype) -> float:
    """The largest finite BF16 for a BF16 source, else FP32: what replaces a multiplier that overflows."""
    return 3.3895313892515355e38 if dtype.is_bf16() else F32_MAX.value


@triton.jit
def float_scale(amax: tl.tensor, SCHEME: tl.constexpr, OVERFLOW: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The FP32 multiplier and scale for `amax`, under the rules "fp32" and "pow2".

    An amax of 0 or Inf gives 1. Under "fp32", a multiplier that overflows becomes `OVERFLOW`.
    """
    amax = tl.maximum(amax, SCHEME.epsilon)
    unscaled = (amax == 0) | (amax == INF)
    if SCHEME.rule == "pow2":  # subtracting the bits gives the quotient's exponent, borrow included
        difference = bits(tl.cast(SCHEME.element.max, tl.float32)) - bits(amax)
        field = tl.where(unscaled, 127, tl.minimum((difference >> 23) + 127, 254))
        multiplier, scale = floats(field << 23), power_of_two(254 - field)
    else:
        multiplier = divide(SCHEME.element.max, amax)
        multiplier = tl.where(unscaled, 1.0, tl.where(multiplier == INF, OVERFLOW, multiplier))
        scale = divide(1.0, multiplier)
    return multiplier, scale


@triton.jit
def exponent_scale(amax: tl.tensor, ELEMENT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The FP32 multiplier and the E8M0 scale byte for `amax`. The scale is rounded up, so that nothing saturates."""
    ratio = bits(tl.maximum(amax, 0.0) * (1.0 / ELEMENT.max))
    field = tl.where(ratio <= 0x400000, 0, tl.minimum((ratio + 0x7FFFFF) >> 23, 254))
    return power_of_two(254 - field), field.to(tl.uint8)


@triton.jit
def outer_multiplier(total: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """NVFP4's FP32 multiplier for a matrix, or a row, whose amax is `total`."""
    outer = tl.minimum(divide(SCHEME.two_level_max, total), F32_MAX)
    return tl.where((total == 0) | (outer == 0), 1.0, outer)


@triton.jit
def two_level_scale(exact: tl.tensor, outer: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The FP32 multiplier and the E4M3 factor, in `dtype`, of NVFP4 blocks. `exact` is the factor before rounding."""
    factor = narrow(exact, dtype, SCALE_FORMAT)
    return tl.minimum(divide(1.0, decode(factor, SCALE_FORMAT) * divide(1.0, outer)), F32_MAX), factor


@triton.jit
def microscales(scale: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """FP32 values of the stored scales of rules "e8m0" and "e4m3"."""
    if SCHEME.rule == "e8m0":
        value = tl.where(scale == 255, float("nan"), power_of_two(scale.to(tl.int32)))
    else:
        value = decode(scale, SCALE_FORMAT)
    return value


@triton.jit
def scale_offsets(scale: tl.tuple, row: tl.tensor, block: tl.tensor, SWIZZLED: tl.constexpr) -> tl.tensor:
    """Pointers `[len(row), len(block)]` to the scales of those rows and blocks. `scale` is a `views.Strided`."""
    base, row_stride, block_stride = scale
    row, block = row.to(tl.int64)[:, None], block.to(tl.int64)[None, :]
    if SWIZZLED:  # tiles of 128 rows by 4 blocks, each stored as [32, 4, 4]
        offset = row // 128 * 128 * row_stride + row % 32 * 16 + row % 128 // 32 * 4 + block // 4 * 512 + block % 4
    else:
        offset = row * row_stride + block * block_stride
    return base + offset
