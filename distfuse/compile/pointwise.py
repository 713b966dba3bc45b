"""The pointwise ops: one row each, with its meaning in torch and its spelling in Triton.

Operands have the result's shape and one dtype. Half-precision operands are computed on in float32.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from distfuse.kernels.hashing import uniform_in_torch


@dataclass(frozen=True)
class Pointwise:
    """`cost` is roughly in instructions. An op that `jumps` can turn a rounding error into a different answer."""

    reference: Callable[..., torch.Tensor]
    triton: str
    arity: int = 1
    result: torch.dtype | None = None
    cost: int = 1
    jumps: bool = False


def _binary(reference: Callable[..., torch.Tensor], triton: str, cost: int = 1, jumps: bool = False) -> Pointwise:
    return Pointwise(reference, triton, 2, cost=cost, jumps=jumps)


def _comparison(reference: Callable[..., torch.Tensor], operator: str) -> Pointwise:
    return Pointwise(reference, f"{{0}} {operator} {{1}}", 2, torch.bool, jumps=True)


FLOAT_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("erf", "erfc", "erfinv", "lgamma"),
)

POINTWISE: dict[str, Pointwise] = {
    "add": _binary(torch.add, "{0} + {1}"),
    "sub": _binary(torch.sub, "{0} - {1}"),
    "mul": _binary(torch.mul, "{0} * {1}"),
    "div": _binary(torch.div, "P.divide({0}, {1})", cost=4),
    "floor_divide": _binary(torch.floor_divide, "P.floor_divide({0}, {1})", cost=8, jumps=True),
    "trunc_divide": _binary(lambda a, b: a.div(b, rounding_mode="trunc"), "P.trunc_divide({0}, {1})", 8, jumps=True),
    "remainder": _binary(torch.remainder, "P.remainder({0}, {1})", cost=8, jumps=True),
    "fmod": _binary(torch.fmod, "P.fmod({0}, {1})", cost=8, jumps=True),
    "pow": _binary(torch.pow, "P.power({0}, {1})", cost=16),
    "atan2": _binary(torch.atan2, "P.atan2({0}, {1})", cost=16),
    "nextafter": _binary(torch.nextafter, "P.nextafter({0}, {1})", cost=4, jumps=True),
    "copysign": _binary(torch.copysign, "P.copysign({0}, {1})"),
    "maximum": _binary(torch.maximum, "P.maximum({0}, {1})"),
    "minimum": _binary(torch.minimum, "P.minimum({0}, {1})"),
    "and": _binary(torch.bitwise_and, "{0} & {1}"),
    "or": _binary(torch.bitwise_or, "{0} | {1}"),
    "xor": _binary(torch.bitwise_xor, "{0} ^ {1}"),
    "shift_left": _binary(torch.bitwise_left_shift, "{0} << {1}"),
    "shift_right": _binary(torch.bitwise_right_shift, "{0} >> {1}"),
    "eq": _comparison(torch.eq, "=="),
    "ne": _comparison(torch.ne, "!="),
    "lt": _comparison(torch.lt, "<"),
    "le": _comparison(torch.le, "<="),
    "gt": _comparison(torch.gt, ">"),
    "ge": _comparison(torch.ge, ">="),
    "neg": Pointwise(torch.neg, "P.negate({0})"),
    "abs": Pointwise(torch.abs, "tl.abs({0})"),
    "not": Pointwise(torch.bitwise_not, "~{0}"),
    "floor": Pointwise(torch.floor, "P.floor({0})", jumps=True),
    "ceil": Pointwise(torch.ceil, "P.ceil({0})", jumps=True),
    "trunc": Pointwise(torch.trunc, "P.trunc({0})", jumps=True),
    "round": Pointwise(torch.round, "P.rint({0})", jumps=True),
    "signbit": Pointwise(torch.signbit, "P.signbit({0})", result=torch.bool, jumps=True),
    **{name: Pointwise(getattr(torch, name), f"P.{name}({{0}})", cost=6) for name in FLOAT_FUNCTIONS},
    # The first operand is the condition.
    "where": Pointwise(torch.where, "tl.where({0}, {1}, {2})", 3),
    # A float in [0, 1) that depends on nothing but a seed and a position, so that it can be drawn again.
    "uniform": Pointwise(uniform_in_torch, "uniform({0}, {1})", 2, torch.float32, cost=10),
}
