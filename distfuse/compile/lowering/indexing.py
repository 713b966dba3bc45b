"""Reading and writing at indices, all as the IR's one gather and one scatter."""

from collections.abc import Sequence
from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Shape
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.lowering.arithmetic import filled
from distfuse.compile.lowering.table import lowers
from distfuse.compile.tensors import Operand, apply, expand, narrow, positions, to, view


def _advanced(x: Value, indices: Sequence[Value | None], wrap: bool = True) -> list[Value] | None:
    """One full index for each dimension of `x`, by NumPy's rules; None for a mask."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    picked, dims = tensors.common_shape([index.shape for index in given.values()]), list(given)
    at = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    rest = [dim for dim in range(x.rank) if dim not in given]
    shape: Shape = (*(x.shape[dim] for dim in rest[:at]), *picked, *(x.shape[dim] for dim in rest[at:]))

    def full_index(dim: int) -> Value:
        if dim in rest:
            return positions(shape, rest.index(dim) + (len(picked) if rest.index(dim) >= at else 0))
        index = to(given[dim], torch.int64)
        if wrap:
            index = tensors.where(apply("lt", index, 0), tensors.add(index, x.shape[dim]), index)
        return ops.broadcast(index, shape=shape, dims=range(at + len(picked) - index.rank, at + len(picked)))

    return [full_index(dim) for dim in range(x.rank)]


@lowers("index.Tensor", "_unsafe_index")
def _index(_: TensorType, x: Value, indices: Sequence[Value | None], wrap: bool = True) -> Value:
    full = _advanced(x, indices, wrap)
    return NotImplemented if full is None else ops.gather(x, *full)


@lowers("embedding")
def _embedding(out: TensorType, table: Value, ids: Value, *_args: Any, **_options: Any) -> Value:
    return _index(out, table, [ids], wrap=False)


@lowers("index_select")
def _index_select(out: TensorType, x: Value, dim: int, index: Value) -> Value:
    x = view(x, x.shape or (1,))
    return _index(out, x, [*[None] * (dim % x.rank), view(index, [index.numel])], wrap=False)


def _along(x: Value, dim: int, index: Value) -> list[Value]:
    index = to(view(index, index.shape or (1,)), torch.int64)
    return [index if d == dim % x.rank else positions(index.shape, d) for d in range(x.rank)]


@lowers("gather")
def _gather(_: TensorType, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x = view(x, x.shape or (1,))
    return ops.gather(x, *_along(x, dim, index))


def scattered(x: Value, updates: Value, indices: Sequence[Value], accumulate: bool) -> Value:
    if indices[0].numel == 0:
        return x
    dtype = tensors.accumulator(x.dtype) if accumulate else x.dtype
    updates = expand(to(to(updates, x.dtype), dtype), indices[0].shape)
    if not torch.are_deterministic_algorithms_enabled():
        return ops.scatter(to(x, dtype), updates, *indices, accumulate=accumulate)
    # Where indices repeat, a kernel's threads race. torch sorts them first.
    return tensors.call(
        "aten.index_put.default", [to(x, dtype), indices, updates, accumulate], [TensorType(x.shape, dtype)]
    )[0]


@lowers("index_put", "_unsafe_index_put")
def _index_put(_: TensorType, x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool = False) -> Value:
    if x.rank and (full := _advanced(x, indices)):
        return scattered(x, view(new, new.shape[max(new.rank - full[0].rank, 0) :]), full, accumulate)
    mask = indices[0]
    if len(indices) > 1 or mask is None or new.numel != 1 or accumulate:
        return NotImplemented
    return tensors.where(view(mask, mask.shape + (1,) * (x.rank - mask.rank)), view(new, ()), x, x.dtype)


@lowers("index_fill")
def _index_fill(out: TensorType, x: Value, dim: int, index: Value, new: Operand) -> Value:
    """torch 2.11's decomposition writes in place if `x` is not contiguous, which its own tracer refuses."""
    x = view(x, x.shape or (1,))
    indices = [*[None] * (dim % x.rank), view(index, [index.numel])]
    return _index_put(out, x, indices, filled(TensorType((), out.dtype), new))


@lowers("scatter.src", "scatter.value")
def _scatter(out: TensorType, x: Value, dim: int, index: Value, new: Operand, accumulate: bool = False) -> Value:
    if index.numel == 0:
        return x
    x = view(x, x.shape or (1,))
    indices = _along(x, dim, index)
    if isinstance(new, Value) and new.rank:
        for d, size in enumerate(indices[0].shape):
            new = narrow(new, d, 0, size)
    return scattered(x, filled(TensorType(indices[0].shape, out.dtype), new), indices, accumulate)


@lowers("scatter_add")
def _scatter_add(out: TensorType, x: Value, dim: int, index: Value, new: Value) -> Value:
    return _scatter(out, x, dim, index, new, accumulate=True)
