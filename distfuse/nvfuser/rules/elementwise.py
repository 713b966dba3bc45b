"""Unary, binary and ternary ops, on tensors and on scalars, with nvFuser's type promotion."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.lowering.arithmetic import elementwise
from distfuse.compile.lowering.table import LOWERINGS
from distfuse.compile.passes.simplify import constant_of
from distfuse.compile.pointwise import FLOAT_FUNCTIONS
from distfuse.compile.tensors import add, apply, div, mul, sub, to, where
from distfuse.nvfuser.definition import Ref, Typed, dtype_of, rank_of
from distfuse.nvfuser.dtypes import DataType, category, widened
from distfuse.nvfuser.table import Context, Operand, need, row

Described = tuple[tuple[int | None, torch.dtype], ...]
Promotion = Callable[[torch.dtype, bool], torch.dtype]

# Neither torch nor a kernel can compute these, so they are refused when they are defined.
_NOT_ON_BOOLS = {"neg", "sub", "sub_alpha", "div", "ceilDiv", "mod", "fmod", "remainder", "pow", "gcd"}
_NOT_ON_BOOLS |= {"bitwise_left_shift", "bitwise_right_shift", "logical_right_shift"}
_NOT_ON_COMPLEX = {"lt", "le", "gt", "ge", "maximum", "minimum", "clamp", "relu", "threshold", "nextafter", "signbit"}
_NOT_ON_COMPLEX |= {"ceil", "floor", "round", "trunc", "frac", "fmod", "remainder", "isposinf", "isneginf"}
_NOT_ON_COMPLEX |= {"erf", "erfc", "erfinv", "erfcinv", "lgamma", "atan2", "complex"}


@functools.cache
def _common(operands: Described) -> torch.dtype:
    """As in torch: tensors outrank 0-d tensors, and those scalars, unless the lesser is of a higher category."""
    result = None
    for level in (1, 0, None):
        dtypes = list({dtype for rank, dtype in operands if (rank and 1) == level})
        if not dtypes:
            continue
        dtypes = [widened(d) if d.itemsize == 1 and len(dtypes) > 1 else d for d in dtypes]
        found = functools.reduce(torch.promote_types, dtypes)
        if result is None:
            result = found
        elif category(found) > category(result):
            if found.is_complex and result.is_floating_point:
                result = widened(result).to_complex()
            else:
                result = found if level == 0 else (found, torch.int64, torch.float32, torch.complex64)[category(found)]
    assert result is not None
    return result


def _arithmetic(dtype: torch.dtype, _scalars: bool) -> torch.dtype:
    return widened(dtype)


def _floating(dtype: torch.dtype, scalars: bool) -> torch.dtype:
    return widened(dtype) if category(dtype) > 1 else torch.float64 if scalars else torch.float32


def _kept(dtype: torch.dtype, _scalars: bool) -> torch.dtype:
    return dtype


def _truth(_dtype: torch.dtype, _scalars: bool) -> torch.dtype:
    return torch.bool


def _integral(dtype: torch.dtype, _scalars: bool) -> torch.dtype:
    need(category(dtype) < 2, f"the operands must be integers or bools, not {DataType(dtype)!r}")
    return dtype


def _real(dtype: torch.dtype, _scalars: bool) -> torch.dtype:
    return dtype.to_real()


def _described(operands: Sequence[Operand]) -> Described:
    return tuple((x.rank if isinstance(x, Value) else None, x.dtype) for x in operands)


def _typed(name: str, promotion: Promotion, skipped: int = 0) -> Callable[..., Typed]:
    @functools.cache
    def result(*described: Typed) -> Typed:
        rank = max((rank for rank, _ in described if rank is not None), default=None)
        dtype = _common(described[skipped:])
        on_bools = dtype == torch.bool and rank is not None
        need(not (on_bools and name in _NOT_ON_BOOLS), "the operands must not all be bools: cast one to DataType.Int")
        need(not (dtype.is_complex and name in _NOT_ON_COMPLEX), "the operands must be real: use fd.ops.real or abs")
        return rank, promotion(dtype, rank is None)

    return lambda *operands: result(
        *[(x.rank, x.dtype) if type(x) is Ref else (None, dtype_of(x)) for x in operands if x is not None]
    )


def _define(name: str, arity: int, promotion: Promotion, build: Callable[..., Value], on_host: Any = None) -> None:
    """`build` gets operands of one shape, in the dtype to compute in."""

    def lower(at: Context, *operands: Operand) -> Value:
        dtype = at.dtype if promotion not in (_truth, _real) else _common(_described(operands))
        if promotion is _truth and category(dtype) < 2:
            dtype = dtype if category(dtype) and all(isinstance(x, Value) for x in operands) else torch.int64
        return build(*at.together(operands, [widened(dtype)] * arity))

    def unary(at: Context, arg: Operand) -> Value:
        return lower(at, arg)

    def binary(at: Context, arg1: Operand, arg2: Operand) -> Value:
        return lower(at, arg1, arg2)

    def ternary(at: Context, arg1: Operand, arg2: Operand, arg3: Operand) -> Value:
        return lower(at, arg1, arg2, arg3)

    def quaternary(at: Context, arg1: Operand, arg2: Operand, arg3: Operand, arg4: Operand) -> Value:
        return lower(at, arg1, arg2, arg3, arg4)

    signatures: list[Callable[..., Value]] = [unary, binary, ternary, quaternary]
    row(_typed(name, promotion), name, on_host)(signatures[arity - 1])


def _ir(name: str) -> Callable[..., Value]:
    return lambda *xs: elementwise(name, xs[0].dtype, *xs)


def _as_torch(name: str) -> Callable[..., Value]:
    return lambda *xs: LOWERINGS[f"aten::{name}"](xs[0].type, *xs)


def _torch_call(name: str, dtype: Callable[[torch.dtype], torch.dtype] = lambda same: same) -> Callable[..., Value]:
    return lambda *xs: tensors.call(f"aten.{name}.default", xs, [TensorType(xs[0].shape, dtype(xs[0].dtype))])[0]


def _if_complex(complex_case: Callable[..., Value], otherwise: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x: (complex_case if x.dtype.is_complex else otherwise)(x)


def _filled(x: Value, number: bool | int) -> Value:
    return tensors.full(x.shape, number, torch.bool if isinstance(number, bool) else x.dtype)


def _of_floats(build: Callable[[Value], Value], otherwise: bool) -> Callable[[Value], Value]:
    return lambda x: build(x) if x.dtype.is_floating_point else _filled(x, otherwise)


def _test(name: str, build: Callable[[Value], Value], otherwise: bool) -> None:
    _define(name, 1, _truth, _if_complex(_torch_call(name, lambda _: torch.bool), _of_floats(build, otherwise)))


def _magnitude(x: Value) -> Value:
    return x if x.dtype == torch.bool else apply("abs", x)


def _divide(a: Value, b: Value) -> Value:
    return div(a, b) if category(a.dtype) > 1 else apply("trunc_divide", a, b)


def _divide_on_host(a: Any, b: Any) -> Any:
    return (a // b if (a < 0) == (b < 0) else -(-a // b)) if isinstance(a, int) and isinstance(b, int) else a / b


def _power(x: Value, exponent: Value) -> Value:
    number = None if x.dtype.is_complex else constant_of(exponent)
    simple = number is not None and (x.dtype.is_floating_point or number >= 0)
    return LOWERINGS["aten::pow"](x.type, x, number if simple else exponent)


def _logical_right_shift(x: Value, count: Value) -> Value:
    """Clear the copies of the sign that an arithmetic shift brings in."""
    bits = 8 * x.dtype.itemsize
    steps = apply("minimum", count, bits - 1)
    cleared = apply("and", apply("shift_right", x, 1), torch.iinfo(x.dtype).max)
    shifted = apply("shift_right", cleared, apply("maximum", sub(steps, 1), 0))
    return where(apply("eq", count, 0), x, where(apply("lt", count, bits), shifted, 0))


def _erfcinv(x: Value) -> Value:
    """Through the normal quantile, since erfinv(1 - x) loses every digit of a small x."""
    return mul(_torch_call("special_ndtri")(mul(x, 0.5)), -math.sqrt(0.5))


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    return add(start, mul(weight, sub(end, start)))


for _name in FLOAT_FUNCTIONS:
    _define(_name, 1, _floating, _ir(_name), {"rsqrt": lambda x: 1 / math.sqrt(x)}.get(_name, vars(math).get(_name)))
for _name in ("ceil", "floor", "round", "trunc"):
    _define(_name, 1, _kept, _as_torch(f"{_name}.default"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, 2, _truth, functools.partial(apply, _name), getattr(operator, _name))
for _name, _arity in (("and", 2), ("or", 2), ("xor", 2), ("not", 1)):
    _define(f"logical_{_name}", _arity, _truth, functools.partial(apply, _name, dtype=torch.bool))
    _define(f"bitwise_{_name}", _arity, _integral, _ir(_name))

_ROWS: dict[str, tuple[Any, ...]] = {
    "abs": (1, _real, _if_complex(_torch_call("abs", torch.dtype.to_real), _magnitude), abs),
    "real": (1, _real, _if_complex(_torch_call("real", torch.dtype.to_real), lambda x: x), lambda x: x.real),
    "imag": (
        1,
        _real,
        _if_complex(_torch_call("imag", torch.dtype.to_real), lambda x: _filled(x, 0)),
        lambda x: x.imag,
    ),
    "neg": (1, _arithmetic, _ir("neg"), operator.neg),
    "relu": (1, _kept, _as_torch("relu")),
    "silu": (1, _kept, lambda x: _as_torch("silu")(to(x, _floating(x.dtype, False)))),
    "sign": (1, _kept, _if_complex(_torch_call("sgn"), _as_torch("sign"))),
    "frac": (1, _kept, lambda x: sub(x, apply("trunc", x)) if x.dtype.is_floating_point else _filled(x, 0)),
    "reciprocal": (1, _floating, lambda x: div(1, x), lambda x: 1 / x),
    "erfcinv": (1, _floating, _erfcinv),
    "signbit": (1, _truth, _as_torch("signbit")),
    "isreal": (1, _truth, _if_complex(_torch_call("isreal", lambda _: torch.bool), lambda x: _filled(x, True))),
    "add": (2, _arithmetic, _ir("add"), operator.add),
    "sub": (2, _arithmetic, _ir("sub"), operator.sub),
    "mul": (2, _arithmetic, _ir("mul"), operator.mul),
    "div": (2, _arithmetic, _divide, _divide_on_host),
    "truediv": (2, _floating, div, operator.truediv),
    "ceilDiv": (2, _integral, lambda a, b: apply("neg", apply("floor_divide", apply("neg", a), b))),
    "mod": (2, _integral, _ir("fmod"), lambda a, b: a - b * _divide_on_host(a, b)),
    "fmod": (2, _arithmetic, _ir("fmod")),
    "remainder": (2, _arithmetic, _ir("remainder"), operator.mod),
    "pow": (2, _arithmetic, _power, lambda a, b: a**b if isinstance(b, int) and 0 <= b < 64 else math.pow(a, b)),
    "atan2": (2, _floating, _ir("atan2"), math.atan2),
    "nextafter": (2, _floating, _ir("nextafter")),
    "maximum": (2, _arithmetic, _ir("maximum")),
    "minimum": (2, _arithmetic, _ir("minimum")),
    "gcd": (2, _integral, _torch_call("gcd"), math.gcd),
    "bitwise_left_shift": (2, _integral, _ir("shift_left")),
    "bitwise_right_shift": (2, _integral, _ir("shift_right")),
    "logical_right_shift": (2, _integral, _logical_right_shift),
    "add_alpha": (3, _arithmetic, lambda a, b, alpha: add(a, mul(b, alpha))),
    "sub_alpha": (3, _arithmetic, lambda a, b, alpha: sub(a, mul(b, alpha))),
    "lerp": (3, _floating, _lerp),
    "threshold": (3, _kept, lambda x, limit, value: where(apply("le", x, limit), value, x)),
    "addcmul": (4, _arithmetic, lambda a, b, c, value: add(a, mul(b, mul(c, value)))),
}
for _name, _columns in _ROWS.items():
    _define(_name, *_columns)
_test("isnan", lambda x: apply("ne", x, x), False)
_test("isinf", lambda x: apply("eq", apply("abs", x), math.inf), False)
_test("isfinite", lambda x: apply("lt", apply("abs", x), math.inf), True)
_test("isposinf", lambda x: apply("eq", x, math.inf), False)
_test("isneginf", lambda x: apply("eq", x, -math.inf), False)


@row(_typed("complex", lambda dtype, scalars: _floating(dtype, scalars).to_complex()), on_host=complex)
def complex_(at: Context, arg1: Operand, arg2: Operand) -> Value:
    return _torch_call("complex", torch.dtype.to_complex)(*at.together([arg1, arg2], [at.dtype.to_real()] * 2))


@row(_typed("where", _kept, skipped=1), on_host=lambda condition, a, b: a if condition else b)
def where_(at: Context, arg1: Operand, arg2: Operand, arg3: Operand) -> Value:
    return ops.pointwise("where", *at.together([arg1, arg2, arg3], [torch.bool, at.dtype, at.dtype]))


@row(_typed("clamp", _kept))
def clamp(at: Context, arg: Operand, min_val: Operand | None = None, max_val: Operand | None = None) -> Value:
    dtype = widened(at.dtype)
    x = at.value(arg, dtype)
    for name, bound in (("maximum", min_val), ("minimum", max_val)):
        x = x if bound is None else _ir(name)(*at.together([x, bound], [dtype] * 2))
    return x


def _cast_type(arg: Ref | complex, dtype: torch.dtype | None) -> Typed:
    need(dtype, "dtype must not be DataType.Null")
    return rank_of(arg), dtype  # type: ignore[return-value]


@row(_cast_type, on_host=lambda x, dtype: tensors.rounded(x, dtype) if dtype.is_floating_point else x)
def cast(at: Context, arg: Operand, dtype: torch.dtype) -> Value:
    return at.value(arg, dtype)
