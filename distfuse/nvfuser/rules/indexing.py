"""Reading and writing at indices."""

from __future__ import annotations

from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import hint
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.lowering.indexing import scattered
from distfuse.compile.lowering.table import LOWERINGS
from distfuse.compile.tensors import apply, narrow, positions, to, view
from distfuse.nvfuser.definition import Ref, Typed, rank_of
from distfuse.nvfuser.dtypes import category, widened
from distfuse.nvfuser.sizes import Scalar
from distfuse.nvfuser.table import Context, Operand, axis, need, row, shown


def _indexed(arg: Ref, index: Ref, dim: int, *ranks: int) -> Typed:
    need(arg.rank, "the indexed tensor must have a dimension")
    need(category(index.dtype) == 1, f"the indices must be integers, not {index.dtype}")
    need(not ranks or index.rank in ranks, f"index must have the rank {' or '.join(map(str, ranks))}, not {index.rank}")
    axis(dim, arg.rank)
    return arg.rank, arg.dtype


def _not_from_nothing(x: Value, dim: int, index: Value) -> None:
    need(x.shape[dim] != 0 or index.numel == 0, f"dimension {dim} of {shown(x.shape)} is empty, and has no element")


def _index_select_type(arg: Ref, index: Ref, dim: int) -> Typed:
    return _indexed(arg, index, dim, 0, 1)


@row(_index_select_type)
def index_select(at: Context, arg: Value, index: Value, dim: int) -> Value:
    _not_from_nothing(arg, dim, index)
    return LOWERINGS["aten::index_select"](None, arg, dim, index)


def _select_type(arg: Ref, _index: Any, dim: int) -> Typed:
    need(arg.rank, "arg must have a dimension")
    axis(dim, arg.rank)
    return arg.rank - 1, arg.dtype


@row(_select_type)
def select(at: Context, arg: Value, index: Scalar, dim: int) -> Value:
    position, length = at.sizes.extent(index), arg.shape[dim]
    position = position if at.sizes.at_least(position, 0) else position + length
    inside = at.sizes.at_least(position, 0) and at.sizes.at_least(length - 1, position)
    need(inside, f"index must lie in [{-hint(length)}, {hint(length)}), but is {index.value}")
    return tensors.select(arg, dim, position)


def _within(at: Context, index: Value, x: Value, skipped: int | None, name: str) -> None:
    fits = all(at.sizes.at_least(x.shape[dim], index.shape[dim]) for dim in range(x.rank) if dim != skipped)
    need(fits, f"index {shown(index.shape)} must not be larger than {name} {shown(x.shape)}")


@row(lambda arg, index, dim: _indexed(arg, index, dim, arg.rank))
def gather(at: Context, arg: Value, index: Value, dim: int) -> Value:
    _within(at, index, arg, dim % arg.rank, "arg")
    _not_from_nothing(arg, dim, index)
    return LOWERINGS["aten::gather"](None, arg, dim, index)


@row(lambda arg, index, dim: _indexed(arg, index, dim, arg.rank))
def take_along_axis(at: Context, arg: Value, index: Value, dim: int) -> Value:
    dim %= arg.rank
    shape = at.common_shape([(*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x in (arg, index)])
    arg, index = (tensors.expand(x, (*shape[:dim], x.shape[dim], *shape[dim + 1 :])) for x in (arg, index))
    return gather(at, arg, index, dim)


def _scatter_type(arg: Ref, index: Ref, src: Any, dim: int) -> Typed:
    need(rank_of(src) in (None, arg.rank), f"src must be a scalar or have the rank {arg.rank}, not {rank_of(src)}")
    return _indexed(arg, index, dim, arg.rank)


@row(_scatter_type)
def scatter(at: Context, arg: Value, index: Value, src: Operand, dim: int) -> Value:
    dim, new = dim % arg.rank, at.value(src, arg.dtype)
    _within(at, index, arg, dim, "arg")
    _not_from_nothing(arg, dim, index)
    if new.rank:
        _within(at, index, new, None, "src")
    for other in range(new.rank):
        new = narrow(new, other, 0, index.shape[other])
    indices = [to(index, torch.int64) if d == dim else positions(index.shape, d) for d in range(arg.rank)]
    return scattered(arg, new, indices, accumulate=False)


def _accumulate_type(acc: Ref, index: Ref, value: Ref) -> Typed:
    need(value.rank == acc.rank, f"value must have acc's rank {acc.rank}, not {value.rank}")
    return _indexed(acc, index, 0, 1, acc.rank)


@row(_accumulate_type)
def index_put_accumulate(at: Context, acc: Value, index: Value, value: Value) -> Value:
    shape = (index.shape[0], *acc.shape[1:])
    _not_from_nothing(acc, 0, index)
    rows = at.expanded(to(index, torch.int64), shape, range(index.rank), "index")
    indices = [rows, *(positions(shape, dim) for dim in range(1, acc.rank))]
    return scattered(acc, at.expanded_right(value, shape, "value"), indices, accumulate=True)


def _embedding_type(ids: Ref, weight: Ref, _padding_idx: Any, max_norm: Any, *_: Any) -> Typed:
    floats = weight.dtype.is_floating_point and weight.dtype.itemsize > 1
    need(floats or max_norm is None, f"with max_norm, weight must hold floats of 16 bits or more, not {weight.dtype}")
    need(weight.rank == 2, f"weight must be a matrix, not of rank {weight.rank}")
    return ids.rank + 1, _indexed(weight, ids, 0)[1]


@row(_embedding_type)
def embedding_fwd(
    at: Context,
    input: Value,
    weight: Value,
    padding_idx: Scalar | None = None,
    max_norm: Scalar | None = None,
    norm_type: Scalar | None = None,
    scale_grad_by_freq: Scalar | None = None,
    sparse: Scalar | None = None,
) -> Value:
    """The other options concern gradients only."""
    _not_from_nothing(weight, 0, input)
    rows = LOWERINGS["aten::embedding"](None, weight, input)
    if max_norm is None:
        return rows
    dtype = widened(rows.dtype)
    keywords = (("keepdim", True),)
    result = TensorType((*input.shape, 1), rows.dtype)
    arguments = [rows, float(at.sizes.pinned(norm_type, 2.0)), [-1]]
    norm = to(tensors.call("aten.linalg_vector_norm.default", arguments, [result], keywords)[0], dtype)
    limit = at.value(max_norm, dtype)
    factor = tensors.where(apply("gt", norm, limit), tensors.div(limit, tensors.add(norm, 1e-7)), 1)
    return tensors.mul(to(rows, dtype), view(ops.cast(factor, dtype=rows.dtype), result.shape))
