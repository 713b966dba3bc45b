"""Reads a product of two batches of matrices, however it is spelled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from distfuse.capture.patterns.matching import bound, example, name_of

Order = tuple[int, ...]
_PRODUCTS = ("matmul", "baddbmm", "einsum")
_LAYERS = (*_PRODUCTS, "linear", "addmm", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention")
_FARTHEST = 16  # How many ops may lie between a softmax and each of its products.


@dataclass(frozen=True)
class Product:
    """`(left.permute(left_order) @ right.permute(right_order)).permute(result_order)`, also in its strides.

    `baddbmm` also scales that by `alpha`, and adds `beta * added`.
    """

    left: fx.Node
    right: fx.Node
    left_order: Order
    right_order: Order
    result_order: Order
    alpha: float = 1
    beta: float = 0
    added: fx.Node | None = None


def is_product(node: fx.Node) -> bool:
    """A product with one matrix is a layer, and does not count."""
    name = name_of(node)
    return name == "baddbmm" or (name in _PRODUCTS and all(map(_is_batch, node.all_input_nodes)))


def _is_batch(node: fx.Node) -> bool:
    return isinstance(x := example(node), Tensor) and x.is_floating_point() and x.dim() > 2


def read_product(node: fx.Node) -> Product | None:
    args: Any = node.args
    if name_of(node) == "matmul" and not node.kwargs:
        left, right, result = (tuple(range(example(x).dim())) for x in (*args, node))
        return Product(args[0], args[1], left, right, result)
    if name_of(node) == "einsum" and len(args) == 3 and isinstance(args[0], str) and not node.kwargs:
        return _read_einsum(node, *args)
    if name_of(node) == "baddbmm" and len(args) <= 3:
        given = bound(node, "input", "batch1", "batch2", beta=1, alpha=1)
        if len(given) == 5 and all(type(given[name]) in (int, float) for name in ("alpha", "beta")):
            added = given["input"] if given["beta"] else None
            return Product(
                given["batch1"], given["batch2"], (0, 1, 2), (0, 1, 2), (0, 1, 2), given["alpha"], given["beta"], added
            )
    return None


def _read_einsum(node: fx.Node, equation: str, left: fx.Node, right: fx.Node) -> Product | None:
    rank = example(node).dim()
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    if len(terms) != 3 or example(left).dim() != rank or example(right).dim() != rank:
        return None
    a, b, result = terms = [term.replace("...", "0123456789"[: rank + 3 - len(term)]) for term in terms]
    batch = [x for x in result if x in a and x in b]
    rows, columns, inner = ([x for x in one if x not in other] for one, other in ((a, b), (b, a), (a, result)))
    distinct = all(len(set(term)) == len(term) == rank for term in terms)
    if not distinct or len(batch) != rank - 2 or not len(rows) == len(columns) == len(inner) == 1:
        return None
    if sorted(natural := batch + rows + columns) != sorted(result):
        return None
    if not example(node).permute([result.index(x) for x in natural]).is_contiguous():
        return None
    left_order, right_order = tuple(map(a.index, batch + rows + inner)), tuple(map(b.index, batch + inner + columns))
    return Product(left, right, left_order, right_order, tuple(map(natural.index, result)))


def softmax_between_products(second: fx.Node) -> bool:
    softmaxes = (x for x in _sources(second) if name_of(x) == "softmax")
    return any(is_product(x) for softmax in softmaxes for x in _sources(softmax))


def _sources(node: fx.Node) -> set[fx.Node]:
    """The batches that a node is made from, as far back as the nearest layers and products."""
    found, front = set[fx.Node](), {node}
    for _ in range(_FARTHEST):
        front = {x for user in front for x in user.all_input_nodes if _is_batch(x)} - found
        found |= front
        front = {x for x in front if name_of(x) not in ("", *_LAYERS)}
    return found
