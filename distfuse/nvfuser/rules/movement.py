"""Sizes, views, broadcasts, concatenation, padding and slicing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent, hint, product
from distfuse.compile.ir import Value
from distfuse.compile.tensors import apply, narrow, positions, to, view
from distfuse.nvfuser.definition import Ref, Typed, dtype_of, rank_of
from distfuse.nvfuser.descriptors import memory_order
from distfuse.nvfuser.sizes import Scalar
from distfuse.nvfuser.table import Context, Ints, Operand, Vector, alias, axis, need, row, shown


def _like(arg: Ref, *_: Any) -> Typed:
    return rank_of(arg), dtype_of(arg)


def _size_type(arg: Ref, dim: int) -> Typed:
    need(arg.rank, "a tensor of rank 0 has no sizes")
    axis(dim, arg.rank)
    return None, torch.int64


@row(_size_type)
def size(at: Context, arg: Value, dim: int) -> Scalar:
    extent = arg.shape[dim]
    code = "" if isinstance(extent, int) else f"({extent})"
    return Scalar(hint(extent), torch.int64, code, formula=lambda: extent)


@row(_like, on_host=lambda x: x)
def set_(at: Context, arg: Operand) -> Value:
    return alias(at.value(arg, at.dtype))


@row(_like)
def segment_set(at: Context, arg: Value) -> Value:
    """Asks for the value in memory. The scheduler still decides which kernel writes it."""
    return ops.store(arg, strides=tensors.dense_strides(arg.shape))


@row(lambda arg, order: (len(memory_order(order or range(arg.rank), arg.rank)), arg.dtype))
def stride_order(at: Context, arg: Value, stride_order: Ints) -> Value:
    result = alias(arg)
    if stride_order:
        at.layouts[result] = memory_order(stride_order, arg.rank)
    return result


def _broadcast_type(arg: Ref, flags: Ints) -> Typed:
    kept = sum(not flag for flag in flags)
    need(kept == arg.rank, f"is_broadcast_dim must have a False for each of arg's {arg.rank} dimensions, not {kept}")
    return len(flags), arg.dtype


@row(_broadcast_type)
def broadcast(at: Context, arg: Value, is_broadcast_dim: Ints) -> Value:
    sizes = iter(arg.shape)
    return ops.reshape(arg, shape=[1 if flag else next(sizes) for flag in is_broadcast_dim])


def _broadcast_in_dim_type(arg: Ref, shape: Sequence[Any], dims: Ints) -> Typed:
    need(len(dims) == arg.rank, f"broadcast_dims must place each of arg's {arg.rank} dimensions, not {len(dims)}")
    places = [axis(dim, len(shape), "each of broadcast_dims") for dim in dims]
    need(len(shape) >= arg.rank and places == sorted(set(places)), f"broadcast_dims must rise, but are {list(dims)}")
    return len(shape), arg.dtype


@row(_broadcast_in_dim_type)
def broadcast_in_dim(at: Context, arg: Value, shape: Vector, broadcast_dims: Ints) -> Value:
    dims = [dim % len(shape) for dim in broadcast_dims]
    own = dict(zip(dims, arg.shape))
    asked = [at.sizes.extent(size) for size in shape]
    full = [own.get(dim, 1) if size == -1 else at.sizes.size(size) for dim, size in enumerate(asked)]
    return at.expanded(arg, full, dims, f"arg, of shape {shown(arg.shape)},")


def _expand_type(arg: Ref, shape: Sequence[Any]) -> Typed:
    need(len(shape) >= arg.rank, f"shape must have at least arg's {arg.rank} dimensions, not {len(shape)}")
    return len(shape), arg.dtype


@row(_expand_type)
def expand(at: Context, arg: Value, shape: Vector) -> Value:
    return broadcast_in_dim(at, arg, shape, range(len(shape) - arg.rank, len(shape)))


@row(lambda arg, new_shape: (len(new_shape), arg.dtype))
def reshape(at: Context, arg: Value, new_shape: Vector) -> Value:
    asked = [at.sizes.extent(size) for size in new_shape]
    need(asked.count(-1) < 2, f"only one size of new_shape {shown(tuple(asked))} can be -1")
    what = f"arg {shown(arg.shape)} and new_shape {shown(tuple(asked))}"
    known = product(at.sizes.size(size) for size in asked if size != -1)
    if -1 in asked:
        asked[asked.index(-1)] = at.sizes.divided(arg.numel, known, f"{what} do not fit")
    shape = [at.sizes.size(size) for size in asked]
    at.sizes.same(arg.numel, product(shape), f"the numbers of elements of {what}", isinstance(product(shape), int))
    return ops.reshape(arg, shape=shape)


def _permute_type(arg: Ref, dims: Ints) -> Typed:
    order = sorted(axis(dim, arg.rank, "each of dims") for dim in dims)
    need(order == list(range(arg.rank)), f"dims must be a permutation of {arg.rank} dimensions, not {list(dims)}")
    return _like(arg)


@row(_permute_type)
def permute(at: Context, arg: Value, dims: Ints) -> Value:
    return ops.permute(arg, order=[dim % arg.rank for dim in dims])


def _squeezed(rank: int, dims: Ints) -> set[int]:
    return {axis(dim, rank, "each of dims") for dim in dims} if rank else set()


@row(lambda arg, dims, _: (arg.rank - len(_squeezed(arg.rank, dims)), arg.dtype))
def squeeze(at: Context, arg: Value, dims: Ints, squeeze_expanded: bool = False) -> Value:
    gone = _squeezed(arg.rank, dims)
    for dim in gone:
        length = arg.shape[dim]
        need(length == 1 or (squeeze_expanded and length != 0), f"dimension {dim} must be 1, but is {hint(length)}")
        arg = arg if length == 1 else narrow(arg, dim, 0, 1)
    return view(arg, [size for dim, size in enumerate(arg.shape) if dim not in gone])


def _cat_type(pieces: Sequence[Ref], dim: int, _manual_padding: bool) -> Typed:
    ranks = [piece.rank for piece in pieces]
    need(len(set(ranks)) == 1 and ranks[0], f"tensors must have one rank, above 0, not the ranks {ranks}")
    axis(dim, ranks[0])
    return ranks[0], functools.reduce(torch.promote_types, {piece.dtype for piece in pieces})


@row(_cat_type)
def cat(at: Context, tensors: Sequence[Value], dim: int = 0, manual_padding: bool = False) -> Value:
    dim %= tensors[0].rank
    pieces = [to(piece, at.dtype) for piece in tensors]
    for piece in pieces:
        for other in range(piece.rank):
            if other != dim or manual_padding:
                what = f"the sizes at dimension {other} of {shown(pieces[0].shape)} and {shown(piece.shape)}"
                at.sizes.same(pieces[0].shape[other], piece.shape[other], what)
    if manual_padding:  # Each piece is already padded with zeros to the result's size.
        return functools.reduce(functools.partial(apply, "add" if at.dtype != torch.bool else "or"), pieces)
    return ops.cat(*([piece for piece in pieces if piece.shape[dim] != 0] or pieces), dim=dim)


def _pad_type(arg: Ref, widths: Sequence[Any], _value: Any) -> Typed:
    fits = len(widths) % 2 == 0 and len(widths) <= 2 * arg.rank
    need(fits, f"pad_widths must be pairs, for at most {arg.rank} dimensions, but there are {len(widths)}")
    return _like(arg)


@row(_pad_type)
def pad(at: Context, arg: Value, pad_widths: Vector, value: Scalar | None = None) -> Value:
    filling = at.value(value or Scalar(0, torch.int64), arg.dtype)
    widths = [at.sizes.extent(width) for width in pad_widths]
    for dim, before, after in zip(reversed(range(arg.rank)), widths[::2], widths[1::2]):
        if before == after == 0:
            continue
        cuts = [0 if at.sizes.at_least(width, 0) else -width for width in (before, after)]
        left = arg.shape[dim] - cuts[0] - cuts[1]
        need(at.sizes.at_least(left, 0), f"pad_widths cut more than dimension {dim} of {shown(arg.shape)} holds")
        first, last = (
            tensors.expand(filling, (*arg.shape[:dim], at.sizes.size(width + cut), *arg.shape[dim + 1 :]))
            for width, cut in zip((before, after), cuts)
        )
        pieces = [first, narrow(arg, dim, cuts[0], at.sizes.size(left)), last]
        arg = ops.cat(*([piece for piece in pieces if piece.shape[dim] != 0] or pieces), dim=dim)
    return arg


def _slice_type(arg: Ref, starts: Sequence[Any], ends: Sequence[Any], steps: Sequence[Any] | None, _: bool) -> Typed:
    for name, given in (("start_indices", starts), ("end_indices", ends), ("strides", steps or starts)):
        need(len(given) == arg.rank, f"{name} must have one entry for each of {arg.rank} dimensions, not {len(given)}")
    return _like(arg)


@row(_slice_type)
def slice_(
    at: Context,
    arg: Value,
    start_indices: Vector,
    end_indices: Vector,
    strides: Vector | None = None,
    manual_normalization: bool = False,
) -> Value:
    def clamped(index: Scalar, least: Extent, length: Extent) -> Extent:
        position = at.sizes.extent(index)
        position = position if at.sizes.at_least(position, 0) else position + length
        if not at.sizes.at_least(length, position):
            return length
        return position if at.sizes.at_least(position, least) else least

    for dim, length in enumerate(arg.shape):
        step = int(at.sizes.pinned(strides[dim])) if strides else 1
        need(step > 0, f"strides must be positive, but one is {step}")
        start = clamped(start_indices[dim], 0, length)
        count = at.sizes.size((clamped(end_indices[dim], start, length) - start + step - 1) // step)
        if count != length:
            arg = ops.slice_(arg, dim=dim, start=start, size=count, step=step)
    return arg


def _triu_type(arg: Ref, _diagonal: Any) -> Typed:
    need(arg.rank > 1, f"input must have 2 dimensions or more, not {arg.rank}")
    return _like(arg)


@row(_triu_type)
def triu(at: Context, input: Value, diagonal: Scalar | None = None) -> Value:
    offsets = tensors.sub(positions(input.shape, -1), positions(input.shape, -2))
    kept = apply("ge", offsets, at.value(diagonal or Scalar(0, torch.int64), torch.int64))
    return tensors.where(kept, input, 0)
