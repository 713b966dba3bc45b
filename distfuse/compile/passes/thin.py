"""Matrix products with one very short dimension, as low-rank adapters have, move into the fusions beside them.

Such a product only streams its one large tensor through memory. A fusion that holds that tensor's tiles anyway can
do the arithmetic on the side, for no further traffic.
"""

import itertools
from collections.abc import Mapping

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import hint, symbol
from distfuse.compile.ir import HALVES, Graph, Value, rebuild
from distfuse.compile.layout import views_of
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.passes.simplify import constant_of
from distfuse.compile.target import Target
from distfuse.compile.weights import is_weight

LONGEST_INNER = 64
# A wider result needs more accumulators than a tile leaves registers for, and partial sums as large as the tile.
WIDEST_RESULT = 32
ROWS, INNER, COLUMNS = range(3)


def _thin_dimension(product: Value) -> int | None:
    """Which of rows, inner dimension and columns is fixed, short, and much shorter than the other two."""
    if product.rank != 2:
        return None
    sizes = (*product.args[0].shape, product.shape[1])
    for dim, size in sorted(enumerate(sizes), key=lambda entry: hint(entry[1])):
        others = [other for d, other in enumerate(sizes) if d != dim]
        if isinstance(size, int) and 1 < size <= LONGEST_INNER:
            return dim if all(not isinstance(other, int) or other >= 2 * size for other in others) else None
    return None


def is_thin(product: Value) -> bool:
    """Whether the weight, the right operand, is an adapter's."""
    return _thin_dimension(product) in (INNER, COLUMNS)


def fuse_thin_products(graph: Graph, target: Target, notes: list[str]) -> Graph:
    users, numbers = graph.users(), itertools.count()

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        if value.op != "matmul" or (dim := _thin_dimension(value)) is None:
            return None
        operands, fusable = [new[arg] for arg in value.args], value.dtype in HALVES and target.arch >= 80
        if not fusable:
            notes.append("thin products stay library calls, as only half precision on sm_80 or later is fused")
        if dim == INNER:
            return ops.thin_matmul(*operands) if fusable and _feeds_arithmetic(value, users) else None
        tiled = int(dim == ROWS)
        large = views_of(value.args[tiled])[0]
        if is_weight(large):
            return None  # A few tokens times a large weight: the library's own business.
        operands[tiled], factor = _unscaled(operands[tiled])
        if fusable and hint(value.shape[1 - tiled]) <= WIDEST_RESULT:
            partial = ops.partial_matmul(*operands, tiled=tiled, parts=symbol(f"p{next(numbers)}", 8))
            return tensors.to(tensors.mul(ops.reduce(partial, how="sum", dims=[0]), factor), value.dtype)
        if fusable:
            notes.append(f"products with a thin result stay library calls where it is wider than {WIDEST_RESULT}")
        # Without its factor, a float16 result could overflow.
        return None if value.dtype == torch.float16 else tensors.mul(ops.matmul(*operands), factor)

    return rebuild(graph, replace)


def _feeds_arithmetic(value: Value, users: Mapping[Value, list[Value]]) -> bool:
    return any(
        _feeds_arithmetic(user, users) if kind_of(user) is Kind.VIEW else kind_of(user) is Kind.INLINE
        for user in users[value]
        if user is not value
    )


def _unscaled(operand: Value) -> tuple[Value, float]:
    """Take a constant factor off the large operand, to apply it to the small result."""
    base, chain = views_of(operand)
    factor = constant_of(base.args[1]) if base.op == "mul" else None
    if not isinstance(factor, float) or not 0 < abs(factor) < torch.finfo(torch.float16).max:
        return operand, 1.0
    operand = base.args[0]
    for view in chain:
        operand = ops.OPS[view.op].build(operand, **view.attrs)
    return operand, factor
