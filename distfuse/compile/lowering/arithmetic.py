"""Pointwise ops, new tensors, dropout and matrix products."""

import math
from collections.abc import Callable
from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Polynomial
from distfuse.compile.ir import HALVES, TensorType, Value
from distfuse.compile.lowering.table import lowers
from distfuse.compile.pointwise import FLOAT_FUNCTIONS
from distfuse.compile.tensors import Operand, add, apply, div, mul, sub, to, where

RENAMED = {
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_not": "not",
    "true_divide": "div",
}
SAME_NAME = ("mul", "neg", "abs", "maximum", "minimum", "remainder", "fmod", "floor_divide", "atan2", "copysign")
ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}


def elementwise(name: str, dtype: torch.dtype, *operands: Operand) -> Value:
    return apply(ON_BOOLS.get(name, name) if dtype == torch.bool else name, *operands, dtype=dtype)


def _directly(name: str) -> Callable[..., Value]:
    return lambda out, *operands: elementwise(name, out.dtype, *operands)


for _aten, _name in {**RENAMED, **{name: name for name in (*SAME_NAME, *FLOAT_FUNCTIONS)}}.items():
    lowers(_aten)(_directly(_name))
lowers("max.other")(_directly("maximum"))
lowers("min.other")(_directly("minimum"))


def promoted(*operands: Operand) -> torch.dtype:
    """The dtype in which torch would combine two operands."""

    def example(x: Operand) -> Any:
        if isinstance(x, Value):
            return torch.empty([1] * min(x.rank, 1), dtype=x.dtype, device="meta")
        return 1 if isinstance(x, Polynomial) else x

    return torch.result_type(*map(example, operands))


def _comparison(name: str) -> Callable[..., Value]:
    def lowering(_: TensorType, a: Operand, b: Operand) -> Value:
        dtype = promoted(a, b)
        return apply(name, a, b, dtype=torch.uint8 if dtype == torch.bool else dtype)

    return lowering


def _logical(name: str) -> Callable[..., Value]:
    return lambda _, *operands: apply(name, *operands, dtype=torch.bool)


def _rounding(name: str) -> Callable[..., Value]:
    return lambda _, x: apply(name, x) if x.dtype.is_floating_point else x


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(_name)(_comparison(_name))
for _name in ("and", "or", "xor", "not"):
    lowers(f"logical_{_name}")(_logical(_name))
for _name in ("floor", "ceil", "trunc", "round"):
    lowers(f"{_name}.default")(_rounding(_name))


def _shift(name: str) -> Callable[..., Value]:
    """A GPU's compiler may make anything of a shift by the width or more. In torch, all bits leave."""

    def lowering(out: TensorType, x: Operand, count: Operand) -> Value:
        dtype, last = out.dtype, 8 * out.dtype.itemsize - 1
        if isinstance(count, int) and 0 <= count <= last:
            return apply(name, x, count, dtype=dtype)
        count = filled(out, count)
        fits = apply("and", apply("ge", count, 0), apply("le", count, last))
        shifted = apply(name, x, where(fits, count, last), dtype=dtype)
        return shifted if name == "shift_right" and dtype.is_signed else where(fits, shifted, 0)

    return lowering


lowers("bitwise_left_shift", "__lshift__")(_shift("shift_left"))
lowers("bitwise_right_shift", "__rshift__")(_shift("shift_right"))


def _scaled(x: Operand, factor: Operand, dtype: torch.dtype) -> Operand:
    return x if isinstance(factor, int | float) and factor == 1 else elementwise("mul", dtype, x, factor)


@lowers("add")
def _add(out: TensorType, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return elementwise("add", out.dtype, a, _scaled(b, alpha, out.dtype))


@lowers("sub")
def _sub(out: TensorType, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return elementwise("sub", out.dtype, a, _scaled(b, alpha, out.dtype))


@lowers("rsub")
def _rsub(out: TensorType, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return _sub(out, b, a, alpha)


@lowers("div")
def _div(out: TensorType, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    return apply(f"{rounding_mode}_divide" if rounding_mode else "div", a, b, dtype=out.dtype)


@lowers("reciprocal")
def _reciprocal(out: TensorType, x: Value) -> Value:
    return apply("div", 1, x, dtype=out.dtype)


@lowers("pow")
def _pow(out: TensorType, x: Operand, exponent: Operand) -> Value:
    if isinstance(x, Value) and isinstance(exponent, int | float) and out.dtype != torch.bool:
        base = to(x, out.dtype)
        special: dict[float, Callable[[], Value]] = {
            1: lambda: base,
            2: lambda: mul(base, base),
            3: lambda: mul(mul(base, base), base),
            0.5: lambda: apply("sqrt", base),
            -0.5: lambda: apply("rsqrt", base),
            -1: lambda: div(1, base),
            -2: lambda: div(1, mul(base, base)),
        }
        if exponent in special:
            return special[exponent]()
    return NotImplemented if out.dtype == torch.bool else apply("pow", x, exponent, dtype=out.dtype)


@lowers("where.self")
def _where(out: TensorType, condition: Value, a: Operand, b: Operand) -> Value:
    return where(condition, a, b, out.dtype)


@lowers("masked_fill")
def _masked_fill(out: TensorType, x: Value, mask: Value, value: Operand) -> Value:
    return where(mask, value, x, out.dtype)


@lowers("clamp", "clamp_min")
def _clamp(out: TensorType, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = x if min is None else elementwise("maximum", out.dtype, x, min)
    return x if max is None else elementwise("minimum", out.dtype, x, max)


@lowers("clamp_max")
def _clamp_max(out: TensorType, x: Value, max: Operand) -> Value:
    return _clamp(out, x, None, max)


@lowers("relu")
def _relu(out: TensorType, x: Value) -> Value:
    return _clamp(out, x, 0)


@lowers("isnan")
def _isnan(_: TensorType, x: Value) -> Value:
    return apply("ne", x, x)


@lowers("signbit")
def _signbit(_: TensorType, x: Value) -> Value:
    return apply("signbit", x) if x.dtype.is_floating_point else apply("lt", x, 0, dtype=torch.int64)


@lowers("sign", "sgn")
def _sign(out: TensorType, x: Value) -> Value:
    return x if x.dtype == torch.bool else apply("sub", apply("gt", x, 0), apply("lt", x, 0), dtype=out.dtype)


# Activations are spelled here, since torch's decompositions wrap them in casts, and each cast pins a rounding.


@lowers("silu")
def _silu(_: TensorType, x: Value) -> Value:
    return mul(x, apply("sigmoid", x))


@lowers("silu_backward")
def _silu_backward(_: TensorType, grad: Value, x: Value) -> Value:
    gate = apply("sigmoid", x)
    return mul(mul(grad, gate), add(mul(x, sub(1, gate)), 1))


@lowers("sigmoid_backward")
def _sigmoid_backward(_: TensorType, grad: Value, y: Value) -> Value:
    return mul(grad, mul(y, sub(1, y)))


@lowers("tanh_backward")
def _tanh_backward(_: TensorType, grad: Value, y: Value) -> Value:
    return mul(grad, sub(1, mul(y, y)))


def _gelu_gate(x: Value, approximate: str) -> tuple[Value, Value]:
    """The factor on x, and its derivative, in at least float32: both cancel in the tails."""
    square = mul(x, x)
    if approximate == "none":
        density = mul(apply("exp", mul(square, -0.5)), 1 / math.sqrt(2 * math.pi))
        return mul(add(apply("erf", mul(x, math.sqrt(0.5))), 1), 0.5), density
    # (1 + tanh(z)) / 2 is sigmoid(2 z), which costs a third as much.
    scale = 2 * math.sqrt(2 / math.pi)
    gate = apply("sigmoid", mul(x, add(mul(square, 0.044715 * scale), scale)))
    return gate, mul(mul(gate, sub(1, gate)), add(mul(square, 3 * 0.044715 * scale), scale))


@lowers("gelu")
def _gelu(_: TensorType, x: Value, approximate: str = "none") -> Value:
    x = to(x, tensors.accumulator(x.dtype))
    return mul(x, _gelu_gate(x, approximate)[0])


@lowers("gelu_backward")
def _gelu_backward(_: TensorType, grad: Value, x: Value, approximate: str = "none") -> Value:
    x = to(x, tensors.accumulator(x.dtype))
    gate, slope = _gelu_gate(x, approximate)
    return mul(add(gate, mul(x, slope)), grad)


def filled(out: TensorType, value: Operand) -> Value:
    if isinstance(value, Value):
        return tensors.expand(to(value, out.dtype), out.shape)
    return tensors.full(out.shape, value, out.dtype)


def _filled_with(value: int) -> Callable[..., Value]:
    return lambda out, *_args, **_options: filled(out, value)


lowers("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")(_filled_with(0))
lowers("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")(_filled_with(0))
lowers("ones", "ones_like", "new_ones")(_filled_with(1))
lowers("scalar_tensor")(lambda out, value, **_: filled(out, value))
lowers("full", "full_like", "fill")(lambda out, _, value, **_options: filled(out, value))
lowers("new_full")(lambda out, _x, _shape, value, **_: filled(out, value))


@lowers("arange")
def _arange(out: TensorType, *bounds: Operand, step: Operand = 1, **_options: Any) -> Value:
    start, step = (bounds[0] if len(bounds) > 1 else 0), (bounds[2] if len(bounds) > 2 else step)
    exact = all(isinstance(x, int | Polynomial) for x in (start, step))
    dtype = torch.int64 if exact else torch.float32 if out.dtype in HALVES else torch.float64
    count = _scaled(to(ops.iota(size=out.shape[0]), dtype), step, dtype)
    return count if start == 0 else apply("add", count, start, dtype=dtype)  # type: ignore[return-value]


@lowers("prims::iota")
def _iota(out: TensorType, _length: Any, start: Operand, step: Operand, **_options: Any) -> Value:
    return _arange(out, start, 0, step)


@lowers("eye")
def _eye(out: TensorType, *_sizes: Any, **_options: Any) -> Value:
    """From 256 rows on, torch's decomposition counts in unsigned integers, for which it has no `arange`."""
    rows, columns = (ops.broadcast(ops.iota(size=n), shape=out.shape, dims=[dim]) for dim, n in enumerate(out.shape))
    return to(apply("eq", rows, columns), out.dtype)


@lowers("native_dropout")
def _dropout(_: list[TensorType], x: Value, p: float, train: bool | None) -> list[Value]:
    if train is False or p == 0:
        return [x, tensors.full(x.shape, True, torch.bool)]
    kept = apply("ge", tensors.uniform(x.shape), p)
    return [_dropout_backward(x.type, x, kept, 0.0 if p == 1 else 1 / (1 - p)), kept]


@lowers("native_dropout_backward")
def _dropout_backward(_: TensorType, grad: Value, kept: Value, scale: float) -> Value:
    return (
        mul(grad, where(kept, 1, 0, grad.dtype)) if scale == 1 else mul(mul(grad, where(kept, 1, 0, grad.dtype)), scale)
    )


@lowers("mm.default", "bmm.default")
def _matmul(_: TensorType, a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


@lowers("addmm.default", "baddbmm.default")
def _addmm(out: TensorType, bias: Value, a: Value, b: Value, beta: Operand = 1, alpha: Operand = 1) -> Operand:
    product = _scaled(ops.matmul(a, b), alpha, out.dtype)
    return product if beta == 0 else add(product, _scaled(bias, beta, out.dtype))
