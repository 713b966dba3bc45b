"""`precision="fp8"`: the large products with a weight, forward and input gradient, take operands of 8 bits.

Each token's row is scaled so that its largest element is FP8's. So is each row of a weight, unless the product sums
over those rows: then they share the largest of their scales. Scaling and rounding are plain ops, which fuse.
"""

import functools
from collections.abc import Callable, Mapping

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import hint
from distfuse.compile.ir import FP8, HALVES, MATMULS, Graph, Value, ancestors, rebuild
from distfuse.compile.layout import in_memory, views_of
from distfuse.compile.library.fp8 import FP8_MATMUL
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.weights import from_weights

LARGEST = torch.finfo(FP8).max
LEAST_RANGE = 2.0**-80  # That of a row of zeros, whose factor must stay finite.
NARROWEST = 256


def multiply_in_fp8(graph: Graph, verifies: bool, notes: list[str]) -> Graph:
    """If it `verifies`, each product also gets its operands as they were, to measure its error by."""
    weights = from_weights(graph)
    products = [x for x in graph.values if x.op in MATMULS and x.args[1] in weights and x.args[0] not in weights]
    obstacles = _obstacles(graph, products)
    for product, reason in obstacles.items():
        notes.append(_stays(product, f"a product with a weight of {sorted(map(hint, product.args[1].shape))}", reason))
    for value in graph.values:
        if value.op.endswith("grouped_matmul"):
            notes.append(_stays(value, "a product", "grouped products take no scales by row"))
        elif value.op in MATMULS and value not in products and _is_large(value):
            notes.append(_stays(value, "a product", "it is not one of tokens with an nn.Parameter on their right"))
    rounded_tokens = functools.cache(_rounded_tokens)

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        if value not in products or value in obstacles:
            return None
        x, right = (new[arg] for arg in value.args)
        (codes, scales), (weight_codes, weight_scales) = rounded_tokens(x), _rounded_weight(right)
        unrounded = (x, right) if verifies else (None, None)
        return tensors.to(FP8_MATMUL(codes, weight_codes, scales, weight_scales, *unrounded)[0], value.dtype)

    return rebuild(graph, replace)


def _is_large(product: Value) -> bool:
    return any(min(map(hint, x.shape[-2:])) >= NARROWEST for x in (product, *product.args))


def _stays(product: Value, what: str, reason: str) -> str:
    place = product.origin and (product.origin.module or product.origin)
    return f"{what} stays in {str(product.dtype).removeprefix('torch.')}, as {reason}" + f" ({place})" * bool(place)


def _obstacles(graph: Graph, products: list[Value]) -> dict[Value, str]:
    """What is found of one product with a weight holds for the others, such as its gradient's."""

    def matrices(product: Value) -> set[Value]:
        return {x for x in ancestors(product.args[1:]) if x.op == "input" and x.rank > 1}

    integers = [x for x in graph.values if any(kind and kind.dtype in (torch.int32, torch.int64) for kind in x.types)]
    calls = [x for x in graph.values if kind_of(x) is Kind.LIBRARY and x.op != "call"]
    choosing = ancestors(integers, [*calls, *products])
    routers = {x for product in products if product in choosing for x in matrices(product)}
    pairs = [(first, second) for second in products if (first := _source(second.args[0])) in products]
    factors = {x for pair in pairs for product in pair for x in matrices(product)}

    def obstacle(product: Value) -> str | None:
        sizes = product.args[1].shape
        if matrices(product) & routers:
            return "a router or another choice depends on it"
        if matrices(product) & factors:
            return "it is one of two in a row, as an adapter's are"
        if product.dtype not in HALVES:
            return "FP8 takes the place of 16 bits only: load the model in bfloat16, or use autocast"
        if product.rank != 2:
            return "it is a batch of products"
        if not all(isinstance(size, int) and size >= NARROWEST and size % 16 == 0 for size in sizes):
            return f"FP8 needs sides of {NARROWEST} or more, in multiples of 16"
        return None if product.op == "matmul" else "it has so few tokens that it is fused"

    return {product: reason for product in products if (reason := obstacle(product))}


def _source(x: Value) -> Value:
    base, _ = views_of(x)
    return _source(base.args[0]) if base.op == "cast" else base


def _ranges(matrix: Value) -> Value:
    largest = tensors.reduce(tensors.apply("abs", matrix), "max", [1])
    return tensors.apply("maximum", largest, LEAST_RANGE)


def _codes(matrix: Value, ranges: Value) -> Value:
    """`ranges` has one number for each row, or one for all."""
    factors = ops.broadcast(tensors.div(LARGEST, ranges), shape=matrix.shape, dims=range(ranges.rank))
    return tensors.to(tensors.mul(tensors.to(matrix, torch.float32), factors), FP8)


def _rounded_tokens(x: Value) -> tuple[Value, Value]:
    """The store lets its producer keep its tiling. Where that holds whole rows, the two fuse and nothing is written."""
    x = x if in_memory(views_of(x)[0]) else ops.store(x, strides=tensors.dense_strides(x.shape))
    return _codes(x, ranges := _ranges(x)), tensors.mul(ranges, 1 / LARGEST)


def _rounded_weight(right: Value) -> tuple[Value, Value]:
    """The codes of the transpose of a product's right operand, and a scale for each of their rows."""
    by_row = right.op == "permute"
    matrix = right.args[0] if by_row else right
    pieces = matrix.args if matrix.op == "cat" and matrix.attrs["dim"] == 0 else (matrix,)

    def joined(function: Callable[[Value], Value], dim: int = 0) -> Value:
        return ops.cat(*map(function, pieces), dim=dim)

    ranges = functools.cache(_ranges)
    if by_row:
        return joined(lambda x: _codes(x, ranges(x))), joined(lambda x: tensors.mul(ranges(x), 1 / LARGEST))
    largest = tensors.reduce(joined(ranges), "max", [0])
    scales = tensors.expand(tensors.mul(largest, 1 / LARGEST), matrix.shape[1:])
    return joined(lambda x: tensors.transpose(_codes(x, largest)), dim=1), scales
