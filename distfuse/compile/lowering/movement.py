"""Views, copies, concatenation and padding."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent, hint, maximum, minimum
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.lowering.table import lowers
from distfuse.compile.ops import Number
from distfuse.compile.tensors import apply, expand, narrow, to


@lowers(
    *("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach", "clone"),
    *("lift_fresh", "lift_fresh_copy", "_to_copy", "prims::convert_element_type", "prims::view_of", "prims::squeeze"),
    *("prims::split_dim", "prims::collapse_view", "prims::reshape", "prims::clone", "prims::copy_strided"),
)
def _same_elements(_: TensorType, x: Value, *_args: Any, **_options: Any) -> Value:
    return x


@lowers("view.dtype")
def _bitcast(out: TensorType, x: Value, dtype: torch.dtype) -> Value:
    fits = dtype.itemsize == x.dtype.itemsize and torch.bool not in (dtype, x.dtype)
    return ops.bitcast(x, dtype=dtype) if fits else NotImplemented


@lowers("copy")
def _copy(out: TensorType, _destination: Value, source: Value, non_blocking: bool = False) -> Value:
    return expand(tensors.view(source, source.shape[max(source.rank - len(out.shape), 0) :]), out.shape)


@lowers("expand")
def _expand(out: TensorType, x: Value, *_args: Any, **_options: Any) -> Value:
    return expand(x, out.shape)


@lowers("prims::broadcast_in_dim")
def _broadcast_in_dim(out: TensorType, x: Value, _shape: Any, dims: Sequence[int]) -> Value:
    return ops.broadcast(x, shape=out.shape, dims=dims)


@lowers("permute", "prims::transpose")
def _permute(_: TensorType, x: Value, dims: Sequence[int]) -> Value:
    return ops.permute(x, order=[dim % x.rank for dim in dims])


@lowers("t", "transpose")
def _transpose(_: TensorType, x: Value, a: int = 0, b: int = -1) -> Value:
    return tensors.transpose(x, a, b) if x.rank > 1 else x


def from_start(position: Extent, size: Extent) -> Extent:
    """Torch has already guarded on the sign."""
    return position + size if hint(position) < 0 else position


def _slice_start(start: Extent | None, size: Extent) -> Extent:
    return 0 if not start else maximum(start + size, 0) if hint(start) < 0 else minimum(start, size)


@lowers("slice")
def _slice(
    out: TensorType, x: Value, dim: int = 0, start: Extent | None = None, end: Any = None, step: Extent = 1
) -> Value:
    dim %= x.rank
    return ops.slice_(x, dim=dim, start=_slice_start(start, x.shape[dim]), size=out.shape[dim], step=step)


@lowers("select")
def _select(_: TensorType, x: Value, dim: int, index: Extent) -> Value:
    return narrow(x, dim, from_start(index, x.shape[dim]), 1)


@lowers("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def _split(outs: list[TensorType], x: Value, _sizes: Any, dim: int = 0) -> list[Value]:
    sizes = [out.shape[dim] for out in outs]
    return [narrow(x, dim, start, size) for start, size in zip(itertools.accumulate(sizes, initial=0), sizes)]


@lowers("unbind")
def _unbind(outs: list[TensorType], x: Value, dim: int = 0) -> list[Value]:
    return [narrow(x, dim, position, 1) for position in range(len(outs))]


@lowers("flip", "prims::rev")
def _flip(_: TensorType, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        x = ops.slice_(x, dim=dim % x.rank, start=x.shape[dim] - 1, size=x.shape[dim], step=-1)
    return x


@lowers("repeat")
def _repeat(_: TensorType, x: Value, repeats: Sequence[Extent]) -> Value:
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    shape = [size for pair in zip(repeats, sizes) for size in pair]
    return ops.broadcast(tensors.view(x, sizes), shape=shape, dims=range(1, len(shape), 2))


@lowers("cat")
def _cat(out: TensorType, pieces: Sequence[Value], dim: int = 0) -> Value:
    # torch lets an empty vector join tensors of any rank.
    rank = len(out.shape)
    return ops.cat(*(to(x, out.dtype) for x in pieces if x.rank == rank and x.shape != (0,)), dim=dim % rank)


@lowers("constant_pad_nd")
def _pad(_: TensorType, x: Value, widths: Sequence[Extent], value: Number = 0) -> Value:
    for dim, before, after in zip(reversed(range(x.rank)), widths[::2], widths[1::2]):
        cut_before, cut_after = (maximum(-width, 0) for width in (before, after))
        x = narrow(x, dim, cut_before, x.shape[dim] - cut_before - cut_after)
        x = tensors.pad(x, dim, before + cut_before, after + cut_after, value)
    return x


@lowers("slice_scatter")
def _slice_scatter(
    out: TensorType, x: Value, new: Value, dim: int = 0, start: Extent | None = None, end: Any = None, step: Extent = 1
) -> Value:
    dim %= x.rank
    size, count, new = x.shape[dim], new.shape[dim], to(new, out.dtype)
    start = _slice_start(start, size)
    if step == 1 or count in (0, 1):
        return ops.cat(narrow(x, dim, 0, start), new, narrow(x, dim, start + count, size - start - count), dim=dim)
    # Each new element is repeated over its step, and picked where a step starts.
    repeated = [*new.shape[: dim + 1], step, *new.shape[dim + 1 :]]
    stretched = ops.broadcast(new, shape=repeated, dims=[d for d in range(x.rank + 1) if d != dim + 1])
    length = maximum((count - 1) * step + 1, 0)  # A count that varies may be 0.
    stretched = narrow(tensors.view(stretched, [*new.shape[:dim], count * step, *new.shape[dim + 1 :]]), dim, 0, length)
    starts = apply("eq", apply("fmod", tensors.positions(stretched.shape, dim), step), 0)
    return _slice_scatter(out, x, tensors.where(starts, stretched, narrow(x, dim, start, length)), dim, start)


@lowers("select_scatter")
def _select_scatter(out: TensorType, x: Value, new: Value, dim: int, index: Extent) -> Value:
    dim %= x.rank
    new = tensors.view(new, [*x.shape[:dim], 1, *x.shape[dim + 1 :]])
    return _slice_scatter(out, x, new, dim, from_start(index, x.shape[dim]))


@lowers("slice_backward")
def _slice_backward(
    out: TensorType, grad: Value, _shape: Any, dim: int, start: Extent, end: Any, step: Extent
) -> Value:
    return _slice_scatter(out, tensors.full(out.shape, 0, out.dtype), grad, dim, start, end, step)


@lowers("select_backward")
def _select_backward(out: TensorType, grad: Value, _shape: Any, dim: int, index: Extent) -> Value:
    return _select_scatter(out, tensors.full(out.shape, 0, out.dtype), grad, dim, index)


@lowers("diagonal.default")
def _diagonal(out: TensorType, x: Value, offset: Extent = 0, dim1: int = 0, dim2: int = 1) -> Value:
    """Not by `as_strided`, as torch would: that ties the graph to where its argument starts in memory."""
    starts, others = {dim1 % x.rank: maximum(-offset, 0), dim2 % x.rank: maximum(offset, 0)}, itertools.count()
    for dim, start in starts.items():
        x = narrow(x, dim, start, out.shape[-1])
    return ops.gather(x, *(tensors.positions(out.shape, -1 if d in starts else next(others)) for d in range(x.rank)))


@lowers("unfold")
def _unfold(out: TensorType, x: Value, dimension: int, size: Extent, step: Extent) -> Value:
    if not x.rank:
        return x
    index = [tensors.positions(out.shape, dim) for dim in range(x.rank)]
    index[dimension] = tensors.add(tensors.mul(index[dimension], step), tensors.positions(out.shape, -1))
    return ops.gather(x, *index)


@lowers("diagonal_scatter")
def _diagonal_scatter(out: TensorType, x: Value, new: Value, offset: Extent = 0, dim1: int = 0, dim2: int = 1) -> Value:
    if new.numel == 0:
        return x
    row, column = (tensors.positions(x.shape, dim) for dim in (dim1, dim2))
    others = [tensors.positions(x.shape, dim) for dim in range(x.rank) if dim not in (dim1 % x.rank, dim2 % x.rank)]
    along = apply("minimum", apply("minimum", row, column), new.shape[-1] - 1)
    return tensors.where(apply("eq", tensors.sub(column, row), offset), ops.gather(new, *others, along), x, out.dtype)


def strided(flat: Value, shape: Sequence[Extent], strides: Sequence[Extent], offset: Extent) -> Value:
    """`as_strided` on a vector that holds a whole storage."""
    return ops.gather(flat, strided_positions(shape, strides, offset))


def strided_positions(shape: Sequence[Extent], strides: Sequence[Extent], offset: Extent) -> Value:
    position = tensors.full(shape, offset, torch.int64)
    for dim, stride in enumerate(strides):
        position = tensors.add(position, tensors.mul(tensors.positions(shape, dim), stride))
    return position
