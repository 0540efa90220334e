"""What the rows of hybridops/_ops/pointwise/functions.py call. NaN goes as it goes in PyTorch."""

import triton as triton
import triton.language as tl

from hybridops.triton_kernels.common.activation import normal_share_below as normal_share_below
from hybridops.triton_kernels.common.activation import sigmoid as sigmoid

if triton.knobs.runtime.interpret:
    from hybridops.triton_kernels.pointwise import interpreted as library
    from hybridops.triton_kernels.pointwise.interpreted import extreme as extreme
    from hybridops.triton_kernels.pointwise.interpreted import narrowed as narrowed

    e4m3_bits, e5m2_bits = map(library.bits_of, ("float8_e4m3fn", "float8_e5m2"))
    rough_sine, rough_cosine, rough_tanh = library.sin, library.cos, library.tanh
else:
    from triton.language.extra import libdevice as library  # type: ignore[no-redef]

    @triton.jit
    def narrowed(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
        return x.to(dtype)

    @triton.jit
    def extreme(x: tl.tensor, axis: tl.constexpr, is_largest: tl.constexpr) -> tl.tensor:
        """Unlike `tl.max` and `tl.min`, this keeps NaN."""
        if is_largest:
            x = tl.reduce(x, axis, larger, keep_dims=True)
        else:
            x = tl.reduce(x, axis, smaller, keep_dims=True)
        return x

    @triton.jit
    def e4m3_bits(x: tl.tensor) -> tl.tensor:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)

    @triton.jit
    def e5m2_bits(x: tl.tensor) -> tl.tensor:
        return x.to(tl.float8e5).to(tl.uint8, bitcast=True)

    @triton.jit
    def rough_tanh(x: tl.tensor) -> tl.tensor:
        return tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )

    @triton.jit(noinline=True)
    def _far_angle(x: tl.tensor) -> tl.tensor:
        return library.atan2(library.sin(x), library.cos(x))

    @triton.jit
    def _angle(x: tl.tensor) -> tl.tensor:
        """As `within_a_turn` in cuda/pointwise/functions.cuh."""
        turns = library.fma(x, 0.159154943, 12582912.0) - 12582912.0
        angle = library.fma(turns, 1.74845553e-7, library.fma(turns, -6.28318548, x))
        if tl.abs(x) > 1e6:
            angle = _far_angle(x)
        return angle

    @triton.jit
    def rough_sine(x: tl.tensor) -> tl.tensor:
        angle = tl.map_elementwise(_angle, x)
        return tl.where(tl.abs(angle) < 0.01, angle, library.fast_sinf(angle))

    @triton.jit
    def rough_cosine(x: tl.tensor) -> tl.tensor:
        return library.fast_cosf(tl.map_elementwise(_angle, x))


@triton.jit
def constant(number: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.full((1, 1), number, dtype)


@triton.jit
def held(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """An input of this dtype, as it is computed."""
    if dtype == tl.int1:
        x = x.to(tl.int8) != 0
    elif dtype.is_floating():
        x = x.to(tl.float32)
    return x


@triton.jit
def cast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.int1:
        x = differs(x, tl.zeros_like(x))
    elif dtype.is_floating():
        x = narrowed(x.to(tl.float32), dtype).to(tl.float32)
    elif dtype == tl.uint8:
        x = x.to(tl.int64).to(dtype)  # so that a negative float wraps round
    else:
        x = x.to(dtype)
    return x


@triton.jit
def unpack(word: tl.tensor, side: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """One of two floats of this dtype that were read as one integer."""
    bits = (word >> side * dtype.primitive_bitwidth).to(tl.int32 if dtype.is_fp32() else tl.int16)
    return bits.to(dtype, bitcast=True).to(tl.float32)


@triton.jit
def pack(first: tl.tensor, second: tl.tensor, dtype: tl.constexpr, word: tl.constexpr) -> tl.tensor:
    bits: tl.constexpr = tl.uint32 if dtype.is_fp32() else tl.uint16
    low = narrowed(first, dtype).to(bits, bitcast=True).to(word)
    return low | narrowed(second, dtype).to(bits, bitcast=True).to(word) << dtype.primitive_bitwidth


@triton.jit
def differs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return ~(a == b)


@triton.jit
def negative(x: tl.tensor) -> tl.tensor:
    """Triton's own subtracts from zero, which loses the sign of a zero."""
    return x * -1.0 if x.dtype.is_floating() else tl.zeros_like(x) - x


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    return tl.div_rn(a, b)


@triton.jit
def rough_quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * (1.0 / b)


@triton.jit
def leftover(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return library.fmod(a, b) if a.dtype.is_floating() else a % b


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def logistic(x: tl.tensor) -> tl.tensor:
    return quotient(constant(1, tl.float32), 1.0 + library.exp(-x))


@triton.jit
def normal_share(x: tl.tensor) -> tl.tensor:
    return 0.5 * (1.0 + library.erf(x * 0.707106781))
