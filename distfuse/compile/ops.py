"""The IR's ops. Each is defined once, by the function that builds it: that function is its shape rule.

Nothing broadcasts or promotes implicitly, and a size of 1 never changes a rank. `tensors.py` has the conveniences.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from distfuse.compile.errors import InvalidGraph
from distfuse.compile.extents import Extent, Shape, hint, may_equal, product
from distfuse.compile.ir import Graph, TensorType, Value
from distfuse.compile.pointwise import POINTWISE

Builder = TypeVar("Builder", bound=Callable[..., Value])
Number = bool | int | float

WAIT = "_c10d_functional.wait_tensor.default"  # The target of the call that awaits a collective.

# The dtypes that generated kernels compute on. Ops on any other run through torch.
KERNEL_DTYPES = {
    torch.bool: "int1",
    torch.uint8: "uint8",
    torch.int8: "int8",
    torch.int16: "int16",
    torch.int32: "int32",
    torch.int64: "int64",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}


class Kind(enum.Enum):
    GIVEN = "in memory before a kernel needs it"
    VIEW = "another way to index its operand"
    INLINE = "computed element by element wherever it is used"
    STORED = "computed by a generated kernel, into memory"
    LIBRARY = "computed by a call"


@dataclass(frozen=True)
class Op:
    kind: Kind
    build: Callable[..., Value]


OPS: dict[str, Op] = {}


def op(kind: Kind) -> Callable[[Builder], Builder]:
    """Register a builder. It takes the operands by position and the attributes by the names that it stores."""

    def register(build: Builder) -> Builder:
        OPS[build.__name__.rstrip("_")] = Op(kind, build)
        return build

    return register


def kind_of(value: Value) -> Kind:
    return OPS[value.op].kind


def check(graph: Graph) -> Graph:
    """Apply every value's shape rule again, and see that nothing is used before it is defined."""
    defined = set(graph.inputs)
    for value in graph.values[len(graph.inputs) :]:
        if value.op == "input" or not defined.issuperset(value.args):
            raise InvalidGraph(f"{value} uses a value from outside its graph")
        expected = OPS[value.op].build(*value.args, **value.attrs).types
        if not all(a == b or (a and b and _same_type(a, b)) for a, b in zip(expected, value.types, strict=True)):
            raise InvalidGraph(f"{value} should have the type {expected}")
        defined.add(value)
    return graph


def same_shape(a: Sequence[Extent], b: Sequence[Extent]) -> bool:
    return a == b or (len(a) == len(b) and all(map(may_equal, a, b)))


def _same_type(a: TensorType, b: TensorType) -> bool:
    return a.dtype == b.dtype and same_shape(a.shape, b.shape)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidGraph(problem)


def _value(name: str, args: Sequence[Value], of_shape: Sequence[Extent], of_dtype: torch.dtype, **attrs: Any) -> Value:
    return Value(name, tuple(args), attrs, (TensorType(tuple(of_shape), of_dtype),))


@op(Kind.GIVEN)
def input_(type: TensorType, strides: Sequence[Extent], role: str = "data") -> Value:
    """`role` is "data", "parameter" (outlives the step), "weight" (a parameter that may be moved) or "tangent"."""
    _require(len(strides) == len(type.shape), f"an input of type {type} has the strides {strides}")
    return Value("input", (), {"strides": tuple(strides), "role": role}, (type,))


@op(Kind.GIVEN)
def item(call: Value, *, index: int) -> Value:
    """One result of a call."""
    _require(call.types[index] is not None, f"result {index} of {call} is absent")
    return Value("item", (call,), {"index": index}, (call.types[index],))


@op(Kind.INLINE)
def constant(*, value: Number | Extent, dtype: torch.dtype) -> Value:
    """A scalar: a number or a size. A half-precision one keeps the digits of a float32, as torch's scalars do."""
    return _value("constant", (), (), dtype, value=value, dtype=dtype)


@op(Kind.INLINE)
def iota(*, size: Extent) -> Value:
    return _value("iota", (), (size,), torch.int64, size=size)


@op(Kind.INLINE)
def from_host(x: Value) -> Value:
    """A CPU scalar that kernels receive by value."""
    _require(x.rank == 0, f"only a scalar can be passed by value, not {x}")
    return _value("from_host", (x,), (), x.dtype)


def pointwise(name: str, *args: Value, exact: bool = False) -> Value:
    """With `exact`, the result is rounded to its dtype even where it stays in a register."""
    row, operands = POINTWISE[name], args[1:] if name == "where" else args
    _require(len(args) == row.arity, f"{name} takes {row.arity} operands, not {len(args)}")
    # Most values are made here, and printing the operands for `_require` would take longer than the checks.
    if not all(same_shape(arg.shape, args[0].shape) for arg in args[1:]):
        raise InvalidGraph(f"{name} got different shapes: {args}")
    if any(arg.dtype != operands[0].dtype for arg in operands[1:]):
        raise InvalidGraph(f"{name} got different dtypes: {args}")
    if name == "where" and args[0].dtype != torch.bool:
        raise InvalidGraph(f"a condition must be bool, not {args[0]}")
    return _value(name, args, args[0].shape, row.result or operands[0].dtype, **({"exact": True} if exact else {}))


def _pointwise_builder(name: str) -> Callable[..., Value]:
    return lambda *args, exact=False: pointwise(name, *args, exact=exact)


OPS.update({name: Op(Kind.INLINE, _pointwise_builder(name)) for name in POINTWISE})


@op(Kind.INLINE)
def cast(x: Value, *, dtype: torch.dtype) -> Value:
    return _value("cast", (x,), x.shape, dtype, dtype=dtype)


@op(Kind.INLINE)
def bitcast(x: Value, *, dtype: torch.dtype) -> Value:
    _require(x.dtype.itemsize == dtype.itemsize, f"{x} and {dtype} differ in width")
    return _value("bitcast", (x,), x.shape, dtype, dtype=dtype)


@op(Kind.VIEW)
def broadcast(x: Value, *, shape: Sequence[Extent], dims: Sequence[int]) -> Value:
    """Dimension i of `x` becomes dimension `dims[i]` of the result, where it has the same size or is repeated."""
    fits = len(dims) == x.rank and list(dims) == sorted(set(dims)) and all(0 <= dim < len(shape) for dim in dims)
    fits = fits and all(size == 1 or may_equal(size, shape[dim]) for size, dim in zip(x.shape, dims))
    _require(fits, f"{x} cannot be broadcast to {list(shape)} along {list(dims)}")
    return _value("broadcast", (x,), shape, x.dtype, shape=tuple(shape), dims=tuple(dims))


@op(Kind.VIEW)
def permute(x: Value, *, order: Sequence[int]) -> Value:
    _require(sorted(order) == list(range(x.rank)), f"{list(order)} is no permutation of the dimensions of {x}")
    return _value("permute", (x,), [x.shape[dim] for dim in order], x.dtype, order=tuple(order))


@op(Kind.VIEW)
def reshape(x: Value, *, shape: Sequence[Extent]) -> Value:
    _require(may_equal(x.numel, product(shape)), f"{x} cannot be reshaped to {list(shape)}")
    return _value("reshape", (x,), shape, x.dtype, shape=tuple(shape))


@op(Kind.VIEW)
def slice_(x: Value, *, dim: int, start: Extent, size: Extent, step: Extent = 1) -> Value:
    """`size` elements along `dim`, from `start` on. A negative step walks backwards."""
    ends = (hint(start), hint(start + (size - 1) * step)) if hint(size) else ()
    inside = hint(size) >= 0 and all(0 <= end < hint(x.shape[dim]) for end in ends)
    _require(inside, f"{size} elements from {start} in steps of {step} leave dimension {dim} of {x}")
    shape = (*x.shape[:dim], size, *x.shape[dim + 1 :])
    return _value("slice", (x,), shape, x.dtype, dim=dim, start=start, size=size, step=step)


def _joined(name: str, pieces: Sequence[Value], dim: int) -> Value:
    first = pieces[0]
    others = [(*piece.shape[:dim], *piece.shape[dim + 1 :]) for piece in pieces]
    fit = all(piece.dtype == first.dtype and same_shape(rest, others[0]) for piece, rest in zip(pieces, others))
    _require(fit and 0 <= dim < first.rank, f"{list(pieces)} cannot be joined along dimension {dim}")
    size = sum((piece.shape[dim] for piece in pieces[1:]), first.shape[dim])
    return _value(name, pieces, (*first.shape[:dim], size, *first.shape[dim + 1 :]), first.dtype, dim=dim)


@op(Kind.INLINE)
def cat(*pieces: Value, dim: int) -> Value:
    return _joined("cat", pieces, dim)


@op(Kind.GIVEN)
def assemble(*pieces: Value, dim: int, strides: Sequence[Extent]) -> Value:
    """A concatenation that no kernel computes: each piece is a `store` whose destination lies in this buffer."""
    joined = _joined("assemble", pieces, dim)
    return _value("assemble", pieces, joined.shape, joined.dtype, dim=dim, strides=tuple(strides))


@op(Kind.STORED)
def store(x: Value, *, strides: Sequence[Extent]) -> Value:
    """The same elements in memory of their own, with this layout."""
    _require(len(strides) == x.rank, f"{x} cannot have the strides {strides}")
    return _value("store", (x,), x.shape, x.dtype, strides=tuple(strides))


def _require_indices(table: Value, indices: Sequence[Value]) -> None:
    fit = all(index.dtype == torch.int64 and same_shape(index.shape, indices[0].shape) for index in indices)
    _require(fit and len(indices) == table.rank > 0, f"{table} needs int64 indices of one shape, not {indices}")


@op(Kind.INLINE)
def gather(table: Value, *indices: Value) -> Value:
    """`table[indices]`, with one index for each dimension. An index outside the table is an error at run time."""
    _require_indices(table, indices)
    return _value("gather", (table, *indices), indices[0].shape, table.dtype)


@op(Kind.INLINE)
def dequantize(
    codes: Value, scales: Value, table: Value, *, shape: Sequence[Extent], block: int, dtype: torch.dtype
) -> Value:
    """`table[code] * scale` in float32, then rounded. Each run of `block` elements shares a scale.

    The codes are bytes. With a table of 16 numbers, each byte holds two, the first in its high bits.
    """
    count, in_a_byte = product(shape), 2 if table.shape == (16,) else 1
    fit = codes.dtype == torch.uint8 and scales.dtype == table.dtype == torch.float32 and codes.rank == scales.rank == 1
    fit = fit and hint(count) <= min(in_a_byte * hint(codes.numel), block * hint(scales.numel))
    _require(fit and table.rank == 1, f"{codes}, {scales} and {table} do not hold {list(shape)} in blocks of {block}")
    return _value("dequantize", (codes, scales, table), shape, dtype, shape=tuple(shape), block=block, dtype=dtype)


@op(Kind.STORED)
def scatter(table: Value, updates: Value, *indices: Value, accumulate: bool) -> Value:
    """`table` with `updates` written to, or added to, `table[indices]`."""
    _require_indices(table, indices)
    _require(updates.dtype == table.dtype and same_shape(updates.shape, indices[0].shape), f"{updates} do not fit")
    return _value("scatter", (table, updates, *indices), table.shape, table.dtype, accumulate=accumulate)


REDUCTIONS = ("sum", "prod", "max", "min")


def _kept(x: Value, how: str, dims: Sequence[int]) -> list[Extent]:
    valid = how in REDUCTIONS and list(dims) == sorted(set(dims)) and all(0 <= dim < x.rank for dim in dims)
    _require(valid and x.dtype.itemsize >= 4, f"{x} has no {how} over {list(dims)} in its own dtype")
    return [size for dim, size in enumerate(x.shape) if dim not in dims]


@op(Kind.STORED)
def reduce(x: Value, *, how: str, dims: Sequence[int]) -> Value:
    """Drops the dimensions. The dtype is the accumulator's, so it has 32 bits or more. NaN propagates."""
    return _value("reduce", (x,), _kept(x, how, dims), x.dtype, how=how, dims=tuple(dims))


@op(Kind.STORED)
def partial_reduce(x: Value, *, how: str, dims: Sequence[int], parts: Extent) -> Value:
    """Partial results that reduce, over dimension 0, to `reduce(x)`. Tiling decides the symbol `parts`."""
    shape = (parts, *_kept(x, how, dims))
    return _value("partial_reduce", (x,), shape, x.dtype, how=how, dims=tuple(dims), parts=parts)


def _product_shape(a: Value, b: Value) -> tuple[Extent, ...]:
    fit = a.rank == b.rank and a.rank in (2, 3) and a.dtype == b.dtype and same_shape(a.shape[:-2], b.shape[:-2])
    _require(fit and may_equal(a.shape[-1], b.shape[-2]), f"{a} and {b} cannot be multiplied")
    return (*a.shape[:-1], b.shape[-1])


@op(Kind.LIBRARY)
def matmul(a: Value, b: Value) -> Value:
    """Two matrices, or two batches of them."""
    return _value("matmul", (a, b), _product_shape(a, b), a.dtype)


@op(Kind.INLINE)
def thin_matmul(a: Value, b: Value, *, exact: bool = False) -> Value:
    """A product over so short an inner dimension that a kernel computes each tile of it where it is needed."""
    return _value("thin_matmul", (a, b), _product_shape(a, b), a.dtype, exact=exact)


@op(Kind.STORED)
def partial_matmul(a: Value, b: Value, *, tiled: int, parts: Extent) -> Value:
    """Float32 partial sums of a product with a thin result, made from the tiles of operand number `tiled`."""
    return _value("partial_matmul", (a, b), (parts, *_product_shape(a, b)), torch.float32, tiled=tiled, parts=parts)


@op(Kind.LIBRARY)
def pack(*weights: Value, dim: int = 0) -> Value:
    """Weights, one below the other, without a copy: the runtime keeps them adjacent in memory."""
    return _joined("pack", weights, dim)


@op(Kind.LIBRARY)
def loop(*operands: Value, body: object, results: tuple[TensorType, ...], **layouts: Sequence[Shape]) -> Value:
    """Runs `body`, a `loops.Loop`. Read its results with `item`. It has `strides` and `operand_strides`, as a call."""
    return Value("loop", operands, {"body": body, "results": results, **layouts}, results)


@dataclass(frozen=True)
class Operand:
    """In a call's arguments, stands for one of the op's operands."""

    position: int


@dataclass(frozen=True)
class PlanDevice:
    """In a call's arguments, stands for the device on which the plan runs."""


@dataclass(frozen=True, eq=False)
class Foreign:
    """A call's target that has no name, and so exists in this process only."""

    function: Callable[..., Any]

    def __repr__(self) -> str:
        return f"<{getattr(self.function, '__name__', 'function')} {id(self)}>"


@op(Kind.LIBRARY)
def call(
    *operands: Value,
    target: str | Foreign,
    arguments: tuple[Any, ...],
    keywords: tuple[tuple[str, Any], ...] = (),
    results: tuple[TensorType | None, ...],
    strides: tuple[tuple[Extent, ...], ...],
    operand_strides: tuple[tuple[Extent, ...] | None, ...],
    ordered: bool = False,
    aliases: bool = False,
    label: str = "",
) -> Value:
    """A torch op by name, as in "aten.sort.default". Read its results with `item`.

    An operand without `operand_strides` may have any layout whose last dimension is contiguous. Calls that are
    `ordered` (random ones, collectives) run in program order and are never merged. A call that `aliases` may return
    its operands' memory. A collective has a `label`, equal on all ranks, by which the job's watch compares them.
    """
    attrs: dict[str, Any] = {
        "target": target,
        "arguments": arguments,
        "keywords": keywords,
        "results": results,
        "strides": strides,
    }
    attrs |= {"operand_strides": operand_strides, "ordered": ordered, "aliases": aliases}
    attrs |= {"label": label} if label else {}
    return Value("call", operands, attrs, results)
