"""Reductions, scans, sorting and norms."""

from __future__ import annotations

from collections.abc import Callable

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import hint, product
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.tensors import add, apply, div, mul, reduce, sub, to, view
from distfuse.nvfuser.definition import Ref, Typed
from distfuse.nvfuser.dtypes import category, widened
from distfuse.nvfuser.sizes import Scalar
from distfuse.nvfuser.table import Context, Dims, Operand, axis, need, row


def reduced_dims(rank: int, dims: Dims) -> list[int]:
    """None and an empty list both mean all."""
    found = [axis(dim, rank, "each of dims") for dim in dims or range(rank)]
    need(len(set(found)) == len(found), f"dims must not repeat a dimension, but are {list(dims or ())}")
    return sorted(found) if rank else []


def _left(arg: Ref, dims: Dims, keepdim: bool) -> int:
    return arg.rank - (not keepdim) * len(reduced_dims(arg.rank, dims))


def _summed(dtype: torch.dtype) -> torch.dtype:
    return dtype if category(dtype) > 1 else torch.int64


def _ordered(dtype: torch.dtype) -> torch.dtype:
    need(not dtype.is_complex, "complex numbers have no order: use fd.ops.real or abs")
    return dtype


def _sortable(x: Value) -> Value:
    """torch sorts neither 8-bit floats nor, in `topk`, bools."""
    return x if x.dtype.itemsize > 1 else to(x, torch.float32)


def _define_reduction(how: str) -> None:
    extreme = how in ("max", "min")

    def typed(arg: Ref, dims: Dims, keepdim: bool, dtype: torch.dtype | None) -> Typed:
        usual = _ordered(arg.dtype) if extreme else _summed(arg.dtype)
        return _left(arg, dims, keepdim), dtype or usual

    @row(typed, how)
    def lower(
        at: Context, arg: Value, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> Value:
        along = reduced_dims(arg.rank, dims)
        need(not extreme or all(arg.shape[dim] != 0 for dim in along), f"there is no {how} of an empty dimension")
        x = to(to(arg, at.dtype), widened(at.dtype))
        if x.numel == 0:
            shape = [1 if d in along else size for d, size in enumerate(x.shape) if keepdim or d not in along]
            return tensors.full(shape, int(how == "prod"), at.dtype)
        return reduce(x, how, along, keepdim)


for _how in ("sum", "prod", "max", "min"):
    _define_reduction(_how)


def _moments(x: Value, dims: list[int]) -> tuple[Value, Value, Value]:
    """The mean, the sum of squared deviations from it, and the count. The first two keep their dimensions."""
    x = to(x, widened(x.dtype))
    mean = tensors.mean(x, dims, keepdim=True)
    centred = sub(x, mean)
    squares = mul(centred, centred)
    if x.dtype.is_complex:
        (size,) = tensors.call("aten.abs.default", [centred], [TensorType(x.shape, x.dtype.to_real())])
        squares = mul(size, size)
    count = tensors.full((), product(x.shape[dim] for dim in dims), squares.dtype)
    return mean, reduce(squares, "sum", dims, keepdim=True), count


def _dropped(x: Value, dims: list[int]) -> Value:
    return view(x, [size for dim, size in enumerate(x.shape) if dim not in dims])


def _statistics(arg: Ref, dims: Dims, _correction: int = 0, keepdim: bool = False) -> list[Typed]:
    need(category(arg.dtype) > 1, f"arg must hold floats, not {arg.dtype}")
    rank, dtype = _left(arg, dims, keepdim), widened(arg.dtype)
    return [(rank, dtype.to_real()), (rank, dtype)]


@row(_statistics)
def var_mean(at: Context, arg: Value, dims: Dims, correction: int = 1, keepdim: bool = False) -> list[Value]:
    along = reduced_dims(arg.rank, dims)
    mean, squares, count = _moments(arg, along)
    variance = div(squares, apply("maximum", sub(count, correction), 0))
    return [variance, mean] if keepdim else [_dropped(variance, along), _dropped(mean, along)]


@row(lambda *args: _statistics(*args)[0])
def var(at: Context, arg: Value, dims: Dims, correction: int = 1, keepdim: bool = False) -> Value:
    return var_mean(at, arg, dims, correction, keepdim)[0]


@row(lambda arg, dims: [*_statistics(arg, dims)[::-1], (_left(arg, dims, False), torch.int64)])
def welford(at: Context, arg: Value, dims: Dims) -> list[Value]:
    along = reduced_dims(arg.rank, dims)
    mean, squares = (_dropped(x, along) for x in _moments(arg, along)[:2])
    return [mean, squares, tensors.full(mean.shape, product(arg.shape[dim] for dim in along), torch.int64)]


def _along(arg: Ref, dim: int, dtype: torch.dtype) -> Typed:
    axis(dim, arg.rank)
    return arg.rank, dtype


def _define_scan(name: str, result: Callable[[torch.dtype], torch.dtype], indices: bool) -> None:
    @row(lambda arg, dim: _along(arg, dim, result(arg.dtype)), name)
    def lower(at: Context, arg: Value, dim: int) -> Value:
        x = to(arg, widened(at.dtype))
        results = [x.type, *[TensorType(x.shape, torch.int64)] * indices]
        return tensors.call(f"aten.{name}.default", [x, axis(dim, x.rank)], results)[0]


for _name in ("cumsum", "cumprod"):
    _define_scan(_name, _summed, indices=False)
for _name in ("cummax", "cummin"):
    _define_scan(_name, _ordered, indices=True)


def _sorted_type(arg: Ref, dim: int) -> list[Typed]:
    return [_along(arg, dim, _ordered(arg.dtype)), (arg.rank, torch.int64)]


@row(lambda arg, dim, *_: _sorted_type(arg, dim)[1])
def argsort(at: Context, arg: Value, dim: int, descending: bool = False, stable: bool = False) -> Value:
    keywords = ("stable", stable), ("dim", axis(dim, arg.rank)), ("descending", descending)
    x = _sortable(arg)
    return tensors.call("aten.sort.stable", [x], [x.type, TensorType(x.shape, torch.int64)], keywords)[1]


@row(lambda arg, _k, dim, *_: _sorted_type(arg, dim))
def topk(at: Context, arg: Value, k: Scalar, dim: int = -1, largest: bool = True, sorted: bool = False) -> list[Value]:
    dim, (count,) = axis(dim, arg.rank), at.shape([k])
    length = arg.shape[dim] if arg.rank else 1
    need(at.sizes.at_least(length, count), f"k must be at most {hint(length)}, but is {hint(count)}")
    shape = (*arg.shape[:dim], count, *arg.shape[dim + 1 :])[: arg.rank]
    x = _sortable(arg)
    results = [TensorType(shape, x.dtype), TensorType(shape, torch.int64)]
    return tensors.call("aten.topk.default", [x, count, dim, largest, sorted], results)


class Updating(list[Value]):
    """An op's results, and the new contents of the inputs that it updates in place, by the argument's position."""

    updates: dict[int, Value]


def _norm_type(least: int, statistics_rank: int) -> Callable[..., list[Typed]]:
    def typed(arg: Ref, *rest: Ref | None) -> list[Typed]:
        need(arg.rank >= least and arg.dtype.is_floating_point, f"arg must hold floats in {least} dimensions or more")
        need(all(x is None or x.rank == 1 for x in rest[:4]), "weight, bias and running statistics must be vectors")
        need((rest[2] is None) == (rest[3] is None), "running_mean and running_var must be given together")
        need(rest[6] or rest[2] is not None, "running_mean and running_var are needed outside training")
        dtype = widened(arg.dtype)
        return [(arg.rank, dtype), (statistics_rank, dtype), (statistics_rank, dtype)]

    return typed


def _normalized(
    at: Context,
    arg: Value,
    vectors: list[Value | None],
    numbers: list[Operand],
    own_statistics: bool,
    channel: int,
    kept: list[int],
) -> Updating:
    x, along = to(arg, at.dtype), [dim for dim in range(arg.rank) if dim not in kept]
    ones = [x.shape[dim] if dim == channel else 1 for dim in range(x.rank)]
    for vector in filter(None, vectors):
        at.sizes.same(vector.shape[0], x.shape[channel], "the channels of arg and the length of each vector")
    weight, bias, old_mean, old_variance = (v and ops.reshape(to(v, at.dtype), shape=ones) for v in vectors)
    momentum, eps = (at.value(number, at.dtype) for number in numbers)
    results = Updating()
    results.updates = {}
    if own_statistics:
        mean, squares, count = _moments(x, along)
        variance = div(squares, count)
        for position, old, new in ((3, old_mean, mean), (4, old_variance, div(squares, sub(count, 1)))):
            if old is not None:
                new = tensors.mean(new, [dim for dim in kept if dim != channel], keepdim=True)
                results.updates[position] = view(add(old, mul(sub(new, old), momentum)), [x.shape[channel]])
    else:
        assert old_mean is not None and old_variance is not None
        shape = [size if dim in kept else 1 for dim, size in enumerate(x.shape)]
        mean, variance = tensors.expand(old_mean, shape), tensors.expand(old_variance, shape)
    scale = apply("rsqrt", add(variance, eps))
    y = mul(sub(x, mean), scale)
    y = mul(y, weight) if weight else y
    results += [add(y, bias) if bias else y, _dropped(mean, along), _dropped(scale, along)]
    return results


@row(_norm_type(2, 1))
def batch_norm(
    at: Context,
    arg: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    momentum: Operand,
    eps: Operand,
    training: bool,
    channels_last: bool = False,
) -> Updating:
    channel = arg.rank - 1 if channels_last else 1
    return _normalized(
        at, arg, [weight, bias, running_mean, running_var], [momentum, eps], training, channel, [channel]
    )


@row(_norm_type(3, 2))
def instance_norm(
    at: Context,
    arg: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    momentum: Operand,
    eps: Operand,
    use_input_stats: bool,
    channels_last: bool = False,
) -> Updating:
    channel, vectors = arg.rank - 1 if channels_last else 1, [weight, bias, running_mean, running_var]
    return _normalized(at, arg, vectors, [momentum, eps], use_input_stats, channel, [0, channel])
