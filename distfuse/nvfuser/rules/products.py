"""Matrix products of every rank."""

from __future__ import annotations

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import product
from distfuse.compile.ir import HALVES, Graph, TensorType, Value
from distfuse.compile.layout import natural_strides
from distfuse.compile.library.grouped import GROUPED_MATMUL, GROUPED_OUTER
from distfuse.compile.tensors import apply, transpose, view
from distfuse.nvfuser.definition import Ref, Typed
from distfuse.nvfuser.dtypes import DataType, category
from distfuse.nvfuser.table import Context, need, row, shown


def _one_dtype(*operands: Ref | None) -> torch.dtype:
    dtypes = [DataType(x.dtype) for x in operands if x is not None]
    need(len(set(dtypes)) == 1, f"the operands must have one dtype, not {dtypes}: cast them")
    dtype = dtypes[0].value
    need(
        category(dtype) > 1 and dtype.itemsize > 1, f"the operands must be floats of 16 bits or more, not {dtypes[0]!r}"
    )
    return dtype


def _matmul_type(a: Ref, b: Ref) -> Typed:
    need(a.rank and b.rank, f"both operands must have a dimension, but their ranks are {a.rank} and {b.rank}")
    return max(a.rank, b.rank, 2) - (a.rank == 1) - (b.rank == 1), _one_dtype(a, b)


@row(_matmul_type)
def matmul(at: Context, arg1: Value, arg2: Value) -> Value:
    a = view(arg1, (1, *arg1.shape)) if arg1.rank == 1 else arg1
    b = view(arg2, (*arg2.shape, 1)) if arg2.rank == 1 else arg2
    at.sizes.same(a.shape[-1], b.shape[-2], f"the inner sizes of {shown(arg1.shape)} and {shown(arg2.shape)}")
    batch = at.common_shape([a.shape[:-2], b.shape[:-2]])
    (m, k), n = a.shape[-2:], b.shape[-1]
    shape = (*batch, *[m] * (arg1.rank > 1), *[n] * (arg2.rank > 1))
    if k == 0 or product(shape) == 0:
        return tensors.full(shape, 0, a.dtype)
    if product(b.shape[:-2]) == 1:
        return view(ops.matmul(view(a, (product(a.shape[:-1]), k)), view(b, (k, n))), shape)
    a, b = (view(tensors.expand(x, (*batch, *x.shape[-2:])), (product(batch), *x.shape[-2:])) for x in (a, b))
    return view(ops.matmul(a, b), shape)


def _linear_type(x: Ref, weight: Ref, bias: Ref | None) -> Typed:
    need(x.rank, "the input must have a dimension")
    need(1 <= weight.rank <= 3, f"weight must have 1 or 2 dimensions, or a third one in front, not {weight.rank}")
    need(bias is None or bias.rank < weight.rank, f"bias must have fewer dimensions than weight's {weight.rank}")
    return x.rank + weight.rank - 2, _one_dtype(x, weight, bias)


def _biased(x: Value, weight: Value, bias: Value) -> Value:
    """Rounded once: a product that was rounded to 16 bits first loses its digits where the bias cancels it."""
    (k,), n = x.shape[-1:], bias.numel
    x, weight, bias = view(x, (product(x.shape[:-1]), k)), view(weight, (n, k)), view(bias, (n,))
    results = [TensorType((x.shape[0], n), x.dtype)]
    if natural_strides(Graph.of([], [weight]))[weight][0] == 1:  # A call would copy it to make it contiguous.
        return tensors.call("aten.addmm.default", [bias, x, transpose(weight)], results)[0]
    return tensors.call("aten.linear.default", [x, weight, bias], results)[0]


@row(_linear_type)
def linear(at: Context, arg1: Value, arg2: Value, bias: Value | None = None) -> Value:
    """A weight of [d, n, k] is d linears of one input, and gives [d, ..., n]."""
    x, weight = arg1, arg2
    at.sizes.same(
        x.shape[-1], weight.shape[-1], f"the last sizes of input {shown(x.shape)} and weight {shown(weight.shape)}"
    )
    shape = (*x.shape[:-1], *weight.shape[:-1])
    bias = bias and at.expanded_right(bias, weight.shape[:-1], "bias")
    # Only the IR's own product can be divided among ranks.
    if bias and x.dtype in HALVES and not at.sharded and 0 not in (x.numel, weight.numel):
        y = view(_biased(x, weight, bias), shape)
    else:
        y = view(matmul(at, x, transpose(view(weight, (product(weight.shape[:-1]), weight.shape[-1])))), shape)
        y = tensors.add(y, bias) if bias else y
    if weight.rank < 3:
        return y
    return ops.permute(y, order=[y.rank - 2, *range(y.rank - 2), y.rank - 1])


def _grouped_type(a: Ref, b: Ref, offsets: Ref) -> Typed:
    ranks = (a.rank, b.rank)
    need(ranks in ((2, 2), (2, 3), (3, 2)), f"the operands' ranks must be 2 and 2, 2 and 3, or 3 and 2, not {ranks}")
    need(offsets.rank == 1 and category(offsets.dtype) == 1, "offsets must be a vector of integers")
    return 3 if a.rank == b.rank else 2, _one_dtype(a, b)


@row(_grouped_type)
def grouped_mm(at: Context, mat1: Value, mat2: Value, offsets: Value) -> Value:
    at.sizes.same(mat1.shape[-1], mat2.shape[-2], f"the inner sizes of {shown(mat1.shape)} and {shown(mat2.shape)}")
    for x in (mat1, mat2):
        if x.rank == 3:
            at.sizes.same(x.shape[0], offsets.shape[0], "the numbers of groups and of offsets")
    shape = (*offsets.shape[: mat1.rank == mat2.rank], mat1.shape[-2], mat2.shape[-1])
    if 0 in (mat1.numel, mat2.numel, offsets.numel):
        return tensors.full(shape, 0, mat1.dtype)
    # Offsets are data, which only kernels see: none may lead outside the operands.
    rows = mat1.shape[0] if mat2.rank == 3 else mat2.shape[mat1.rank - 2]
    ends = tensors.to(apply("minimum", apply("maximum", offsets, 0, dtype=torch.int64), rows), torch.int32)
    if mat1.rank == mat2.rank:
        return GROUPED_OUTER(transpose(mat1), mat2, ends)[0]
    x, matrices = (mat1, mat2) if mat2.rank == 3 else (transpose(mat2), transpose(mat1))
    transposed = natural_strides(Graph.of([], [matrices]))[matrices][1] == 1
    matrices = transpose(matrices) if transposed else matrices
    (y,) = GROUPED_MATMUL(x, matrices, ends, transposed=transposed)
    return y if mat2.rank == 3 else transpose(y)
