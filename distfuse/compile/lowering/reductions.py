"""Reductions, and the softmax built on them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from distfuse.compile import tensors
from distfuse.compile.extents import product
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.lowering.table import lowers
from distfuse.compile.tensors import accumulator, apply, div, mul, reduce, sub, to

Dims = Sequence[int] | int | None


def _dims(x: Value, dims: Dims) -> list[int]:
    """None and an empty list both mean all."""
    return [dims] if isinstance(dims, int) else list(dims or range(x.rank))


def _reduction(how: str) -> Callable[..., Value]:
    def lowering(out: TensorType, x: Value, dim: Dims = None, keepdim: bool = False, **_dtype: Any) -> Value:
        return reduce(to(x, out.dtype), how, _dims(x, dim))

    return lowering


lowers("sum", "prims::sum")(_reduction("sum"))
lowers("prod", "prims::prod")(_reduction("prod"))
lowers("amax", "max.default", "prims::amax")(_reduction("max"))
lowers("amin", "min.default", "prims::amin")(_reduction("min"))


@lowers("mean")
def _mean(out: TensorType, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return tensors.mean(to(x, out.dtype), _dims(x, dim))


def _truth(any_of: bool) -> Callable[..., Value]:
    def lowering(_: TensorType, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        hits = to(x, torch.bool) if any_of else apply("not", x, dtype=torch.bool)
        # A maximum over nothing is the least integer, which is not positive either.
        most = (
            reduce(hits, "max", [] if dim == [] else _dims(x, dim))
            if x.numel != 0
            else reduce(hits, "sum", _dims(x, dim))
        )
        return apply("gt" if any_of else "le", most, 0)

    return lowering


lowers("any")(_truth(True))
lowers("all")(_truth(False))


def _extreme(how: str) -> Callable[..., tuple[Value, Value]]:
    def lowering(_: Any, x: Value, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
        whole = dim is None or x.rank == 0
        return tensors.arg_extreme(tensors.view(x, [x.numel]) if whole else x, how, 0 if whole else dim or 0)

    return lowering


def _position(how: str) -> Callable[..., Value]:
    return lambda *args, **options: _extreme(how)(*args, **options)[1]


for _how in ("max", "min"):
    lowers(f"{_how}.dim")(_extreme(_how))
    lowers(f"arg{_how}")(_position(_how))


@lowers("var_mean.correction")
def _var_mean(
    _: Any, x: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> list[Value]:
    """In two passes, which do not cancel."""
    x, dims = to(x, accumulator(x.dtype)), _dims(x, dim)
    mean = tensors.mean(x, dims, keepdim=True)
    centred = sub(x, mean)
    count = tensors.full((), product(x.shape[d] for d in dims) if x.rank else 1, x.dtype)
    freedom = count if correction == 0 else apply("maximum", sub(count, 1 if correction is None else correction), 0)
    return [div(reduce(mul(centred, centred), "sum", dims), freedom), mean]


@lowers("var.correction", "prims::var")
def _var(out: TensorType, x: Value, dim: Dims = None, correction: float | None = None, **_options: Any) -> Value:
    return _var_mean(out, x, dim, correction)[0]


def _shifted(x: Value, dim: int) -> Value:
    x = to(x, accumulator(x.dtype))
    return sub(x, reduce(x, "max", [dim], keepdim=True))


@lowers("_softmax")
def _softmax(_: TensorType, x: Value, dim: int, half_to_float: bool) -> Value:
    weights = apply("exp", _shifted(x, dim))
    return mul(weights, div(1, reduce(weights, "sum", [dim], keepdim=True)))


@lowers("_log_softmax")
def _log_softmax(_: TensorType, x: Value, dim: int, half_to_float: bool) -> Value:
    shifted = _shifted(x, dim)
    return sub(shifted, apply("log", reduce(apply("exp", shifted), "sum", [dim], keepdim=True)))


@lowers("_softmax_backward_data")
def _softmax_backward(_: TensorType, grad: Value, y: Value, dim: int, _dtype: torch.dtype) -> Value:
    grad, y = (to(x, accumulator(x.dtype)) for x in (grad, y))
    return mul(y, sub(grad, reduce(mul(grad, y), "sum", [dim], keepdim=True)))


@lowers("_log_softmax_backward_data")
def _log_softmax_backward(_: TensorType, grad: Value, y: Value, dim: int, _dtype: torch.dtype) -> Value:
    grad, y = (to(x, accumulator(x.dtype)) for x in (grad, y))
    return sub(grad, mul(apply("exp", y), reduce(grad, "sum", [dim], keepdim=True)))
