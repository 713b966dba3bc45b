"""The functions that generated kernels call, with torch's semantics, compiled or interpreted.

Operands of a binary function have one dtype and broadcastable shapes. Mathematical functions take fp32 or fp64:
half precision is for storage, between `widen` and `narrow`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even and keeps NaN."""
    return x.to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`acc + a @ b` in fp32. fp32 operands are not rounded to TF32."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision="ieee")
    else:
        return tl.dot(a, b, acc)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float64:  # The GPU has a NaN-propagating maximum only up to fp32.
        return tl.where((a > b) | (a != a), a, b)
    else:
        return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL).to(a.dtype)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float64:
        return tl.where((a < b) | (a != a), a, b)
    else:
        return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL).to(a.dtype)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def multiply_unfused(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Rounded before any addition that follows."""
    a, b = tl.broadcast(a, b)
    return libdevice.mul_rn(a, b)


@triton.jit
def negate(x: tl.tensor) -> tl.tensor:
    """Triton's minus subtracts from zero, which loses the sign of a zero."""
    if x.dtype.is_floating():
        return x * -1.0
    else:
        return -x


@triton.jit
def reduce_max(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.reduce(x, axis, maximum, keep_dims=True)


@triton.jit
def reduce_min(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.reduce(x, axis, minimum, keep_dims=True)


@triton.jit
def reduce_prod(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.reduce(x, axis, multiply, keep_dims=True)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not in fp32."""
    if a.dtype == tl.float32:
        a, b = tl.broadcast(a, b)
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def _nonzero(divisor: tl.tensor) -> tl.tensor:
    # Masked lanes hold zeros, and the compiler may assume that an integer division by zero never runs.
    return tl.where(divisor == 0, 1, divisor)


@triton.jit
def trunc_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        return trunc(divide(a, b))
    else:
        return a // _nonzero(b)


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The remainder with the sign of `a`."""
    if a.dtype.is_floating():
        a, b = tl.broadcast(a, b)
        return libdevice.fmod(a, b)
    else:
        return a % _nonzero(b)


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The remainder with the sign of `b`."""
    rest = fmod(a, b)
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = fmod(a, b)
    rounded_up = (rest != 0) & ((rest < 0) != (b < 0))
    if a.dtype.is_floating():
        # floor(a / b) is one too high where the division rounds up to an integer, as in 1 // 0.1.
        quotient = divide(a - rest, b)
        quotient = tl.where(rounded_up, quotient - 1, quotient)
        whole = floor(quotient)
        whole = tl.where(quotient - whole > 0.5, whole + 1, whole)
        plain = divide(a, b)
        return tl.where(b == 0, plain, tl.where(quotient == 0, copysign(quotient, plain), whole))
    else:
        return a // _nonzero(b) - rounded_up.to(a.dtype)


@triton.jit
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    if a.dtype.is_floating():
        return libdevice.pow(a, b)
    else:
        result = a * 0 + 1
        square = a
        bits = b
        for _ in range(a.dtype.primitive_bitwidth):
            result = tl.where((bits & 1) != 0, result * square, result)
            square = square * square
            bits = bits >> 1
        if a.dtype.is_int_signed():
            # Only 1 and -1 have integer reciprocals, and the loop is right for both.
            result = tl.where((b < 0) & (a != 1) & (a != -1), 0, result)
        return result


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """In fp32, two special-function instructions: an exponential and a reciprocal."""
    if x.dtype == tl.float32:
        denominator = 1 + tl.exp2(x * -LOG2_E)
        return libdevice.fast_dividef(tl.full(x.shape, 1, tl.float32), denominator)
    else:
        return 1 / (1 + libdevice.exp(-x))


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        return tl.exp(x)
    else:
        return libdevice.exp(x)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    else:
        return libdevice.sqrt(x)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)


@triton.jit
def signbit(x: tl.tensor) -> tl.tensor:
    return _bits(x) < 0


@triton.jit
def nextafter(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # By hand, because Triton builds libdevice to flush subnormals, and the neighbours of zero are subnormal.
    a, b = tl.broadcast(a, b)
    away_from_zero = _bits(tl.where(a == 0, copysign(a, b), a)) + 1
    stepped = tl.where((a == 0) | ((a < b) == (a > 0)), away_from_zero, _bits(a) - 1).to(a.dtype, bitcast=True)
    return tl.where((a != a) | (b != b), a + b, tl.where(a == b, b, stepped))


@triton.jit
def copysign(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    return libdevice.copysign(a, b)


@triton.jit
def atan2(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    return libdevice.atan2(a, b)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    return libdevice.exp2(x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    return libdevice.expm1(x)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return libdevice.log(x)


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    return libdevice.log2(x)


@triton.jit
def log10(x: tl.tensor) -> tl.tensor:
    return libdevice.log10(x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    return libdevice.log1p(x)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    return libdevice.rsqrt(x)


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    return libdevice.sin(x)


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    return libdevice.cos(x)


@triton.jit
def tan(x: tl.tensor) -> tl.tensor:
    return libdevice.tan(x)


@triton.jit
def asin(x: tl.tensor) -> tl.tensor:
    return libdevice.asin(x)


@triton.jit
def acos(x: tl.tensor) -> tl.tensor:
    return libdevice.acos(x)


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    return libdevice.atan(x)


@triton.jit
def sinh(x: tl.tensor) -> tl.tensor:
    return libdevice.sinh(x)


@triton.jit
def cosh(x: tl.tensor) -> tl.tensor:
    return libdevice.cosh(x)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return libdevice.tanh(x)


@triton.jit
def asinh(x: tl.tensor) -> tl.tensor:
    return libdevice.asinh(x)


@triton.jit
def acosh(x: tl.tensor) -> tl.tensor:
    return libdevice.acosh(x)


@triton.jit
def atanh(x: tl.tensor) -> tl.tensor:
    return libdevice.atanh(x)


@triton.jit
def erf(x: tl.tensor) -> tl.tensor:
    return libdevice.erf(x)


@triton.jit
def erfc(x: tl.tensor) -> tl.tensor:
    return libdevice.erfc(x)


@triton.jit
def erfinv(x: tl.tensor) -> tl.tensor:
    return libdevice.erfinv(x)


@triton.jit
def lgamma(x: tl.tensor) -> tl.tensor:
    return libdevice.lgamma(x)


@triton.jit
def floor(x: tl.tensor) -> tl.tensor:
    return libdevice.floor(x)


@triton.jit
def ceil(x: tl.tensor) -> tl.tensor:
    return libdevice.ceil(x)


@triton.jit
def trunc(x: tl.tensor) -> tl.tensor:
    return libdevice.trunc(x)


@triton.jit
def rint(x: tl.tensor) -> tl.tensor:
    return libdevice.rint(x)
