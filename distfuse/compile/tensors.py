"""Tensor operations as torch knows them, spelled in the IR's ops. Front ends and rewrites build graphs with these."""

from collections.abc import Sequence
from typing import Any

import torch

from distfuse.compile import ops
from distfuse.compile.extents import Extent, Polynomial, Shape, product
from distfuse.compile.ir import HALVES, TensorType, Value
from distfuse.compile.ops import Number

Operand = Value | Number | Polynomial


def dense_strides(shape: Sequence[Extent], order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the dimensions from the outermost in memory to the innermost."""
    strides: list[Extent] = [1] * len(shape)
    step: Extent = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * (shape[dim] or 1)
    return tuple(strides)


def to(x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype else ops.cast(x, dtype=dtype)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to reduce."""
    return torch.float32 if dtype in HALVES else torch.int32 if dtype.itemsize < 4 else dtype


def rounded(value: Number | Polynomial, dtype: torch.dtype) -> Number | Polynomial:
    """The number as a tensor of this dtype holds it."""
    if isinstance(value, Polynomial):
        return value
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu").to(dtype).item()


def full(shape: Sequence[Extent], value: Number | Polynomial, dtype: torch.dtype) -> Value:
    if isinstance(value, Polynomial):
        return expand(to(ops.constant(value=value, dtype=torch.int64), dtype), shape)
    return expand(ops.constant(value=rounded(value, dtype), dtype=dtype), shape)


def expand(x: Value, shape: Sequence[Extent]) -> Value:
    """Broadcast with the dimensions aligned at the right."""
    if x.shape == tuple(shape):
        return x
    return ops.broadcast(x, shape=shape, dims=range(len(shape) - x.rank, len(shape)))


def view(x: Value, shape: Sequence[Extent]) -> Value:
    return x if x.shape == tuple(shape) else ops.reshape(x, shape=shape)


def transpose(x: Value, a: int = -2, b: int = -1) -> Value:
    order = list(range(x.rank))
    order[a], order[b] = order[b], order[a]
    return ops.permute(x, order=order)


def narrow(x: Value, dim: int, start: Extent, size: Extent) -> Value:
    return ops.slice_(x, dim=dim % x.rank, start=start, size=size)


def select(x: Value, dim: int, position: Extent) -> Value:
    return view(narrow(x, dim, position, 1), [size for d, size in enumerate(x.shape) if d != dim % x.rank])


def positions(shape: Sequence[Extent], dim: int) -> Value:
    """Each element's index along `dim`."""
    return ops.broadcast(ops.iota(size=shape[dim]), shape=shape, dims=[dim % len(shape)])


def common_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def apply(name: str, *operands: Operand, dtype: torch.dtype | None = None) -> Value:
    """A pointwise op with broadcasting, computed in `dtype`: by default that of the first tensor."""
    conditions, operands = (operands[:1], operands[1:]) if name == "where" else ((), operands)
    values = [operand for operand in operands if isinstance(operand, Value)]
    dtype = dtype or values[0].dtype
    shape = common_shape([x.shape for x in (*conditions, *values) if isinstance(x, Value)])
    # torch keeps a scalar's digits in half-precision arithmetic, but not when it compares or selects.
    digits = torch.float32 if dtype in HALVES and name in ("add", "sub", "mul", "div", "pow") else dtype

    def tensor(operand: Operand, dtype: torch.dtype) -> Value:
        if isinstance(operand, Value):
            return expand(to(operand, dtype), shape)
        if isinstance(operand, Polynomial) or dtype == torch.bool:
            return full(shape, operand, dtype)
        return expand(ops.constant(value=rounded(operand, digits), dtype=dtype), shape)

    return ops.pointwise(name, *(tensor(c, torch.bool) for c in conditions), *(tensor(x, dtype) for x in operands))


def add(a: Operand, b: Operand) -> Value:
    return apply("add", a, b)


def sub(a: Operand, b: Operand) -> Value:
    return apply("sub", a, b)


def mul(a: Operand, b: Operand) -> Value:
    return apply("mul", a, b)


def div(a: Operand, b: Operand) -> Value:
    return apply("div", a, b)


def where(condition: Value, a: Operand, b: Operand, dtype: torch.dtype | None = None) -> Value:
    return apply("where", condition, a, b, dtype=dtype)


def reduce(x: Value, how: str, dims: Sequence[int], keepdim: bool = False) -> Value:
    """The result has the accumulator's dtype."""
    dims = sorted({dim % x.rank for dim in dims}) if x.rank else []
    x = to(x, accumulator(x.dtype))
    result = ops.reduce(x, how=how, dims=dims) if dims else x
    return view(result, [1 if dim in dims else size for dim, size in enumerate(x.shape)]) if keepdim else result


def mean(x: Value, dims: Sequence[int], keepdim: bool = False) -> Value:
    count = product(x.shape[dim] for dim in dims) if x.rank else 1
    return div(reduce(x, "sum", dims, keepdim), count)


def arg_extreme(x: Value, how: str, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    """The largest or smallest value along `dim`, and the first position that holds it. NaN beats all."""
    x = to(x, accumulator(x.dtype))
    best = reduce(x, how, [dim], keepdim=True)
    hits = apply("eq", x, best)
    if x.dtype.is_floating_point:
        hits = apply("or", hits, apply("ne", x, x))
    first = reduce(where(hits, positions(x.shape, dim), x.shape[dim]), "min", [dim], keepdim)
    return view(best, first.shape), first


def pad(x: Value, dim: int, before: Extent, after: Extent, value: Number | Polynomial = 0) -> Value:
    def filling(size: Extent) -> list[Value]:
        return [full((*x.shape[:dim], size, *x.shape[dim + 1 :]), value, x.dtype)] if size != 0 else []

    return ops.cat(*filling(before), x, *filling(after), dim=dim)


def draw_seed() -> Value:
    """A fresh seed from torch's generator at each run, so that `torch.manual_seed` and checkpointing work."""
    keywords = ("dtype", torch.int64), ("device", ops.PlanDevice())
    return call("aten.randint.low", [-(2**63), 2**63 - 1, ()], [TensorType((), torch.int64)], keywords, ordered=True)[0]


def uniform(shape: Sequence[Extent], seed: Value | None = None) -> Value:
    """Float32 in [0, 1)."""
    position = view(ops.iota(size=product(shape)), shape)
    return ops.pointwise("uniform", expand(seed or draw_seed(), shape), position)


def call(
    target: str,
    arguments: Sequence[Any],
    results: Sequence[TensorType],
    keywords: Sequence[tuple[str, Any]] = (),
    ordered: bool = False,
    label: str = "",
    aliases: bool = False,
) -> list[Value]:
    """Call a torch op on contiguous operands. Values may stand among `arguments`, also in lists."""
    operands: list[Value] = []

    def template(argument: Any) -> Any:
        if isinstance(argument, Value):
            operands.append(argument)
            return ops.Operand(len(operands) - 1)
        return tuple(map(template, argument)) if isinstance(argument, list | tuple) else argument

    templates = template(arguments)
    made = ops.call(
        *operands,
        target=target,
        arguments=templates,
        keywords=tuple(keywords),
        results=tuple(results),
        strides=tuple(dense_strides(result.shape) for result in results),
        operand_strides=tuple(dense_strides(operand.shape) for operand in operands),
        ordered=ordered,
        label=label,
        aliases=aliases,
    )
    return [ops.item(made, index=index) for index in range(len(results))]
