"""Products of tokens with their experts' weights become the IR's grouped ones, and adapters move to the tokens.

`x (W + s L R)` becomes `x W + (s x L) R`. The sum would be a second copy of every expert, with a gradient as large, and
in half precision it rounds small updates away.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.capture.patterns.matching import (
    bound,
    example,
    is_ever_written,
    is_plain,
    is_pure_between,
    name_of,
    replace,
    swaps_last_two,
)


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, ends: Tensor, transposed: bool) -> Tensor:
        ctx.save_for_backward(x, matrices, ends)
        ctx.transposed = transposed
        return torch.ops.distfuse.grouped_matmul(x, matrices, ends, transposed=transposed)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, matrices, ends), of_x, of_matrices = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            (of_x,) = torch.ops.distfuse.grouped_matmul(grad, matrices, ends, transposed=not ctx.transposed)
        if ctx.needs_input_grad[1]:
            (of_matrices,) = torch.ops.distfuse.grouped_outer(*((grad, x) if ctx.transposed else (x, grad)), ends)
        return of_x, of_matrices, None, None


def through_experts(
    x: Tensor, weights: Tensor, ends: Tensor, adapters: list[tuple[Tensor, Tensor, float]], transposed: bool
) -> Tensor:
    """Each row of `x` times its group's `weights + sum(scale * left @ right)`, or times the transpose of that."""

    def times(rows: Tensor, matrices: Tensor) -> Tensor:
        by_columns = matrices.mT.is_contiguous() and not matrices.is_contiguous()
        return _GroupedMatmul.apply(rows, matrices.mT if by_columns else matrices, ends, by_columns != transposed)

    out = times(x, weights)
    for left, right, scale in adapters:
        first, second = (right, left) if transposed else (left, right)
        out = out + times(times(x, first) * scale, second)
    return out


# For each name of a grouped product, what replaces it. Another library may add its own.
GROUPED_PRODUCTS: dict[str, Callable[..., Tensor]] = dict.fromkeys(("grouped_mm", "_grouped_mm"), through_experts)


def is_grouped_product(node: fx.Node) -> bool:
    return name_of(node) in GROUPED_PRODUCTS and len(node.args) >= 2


def fuse_experts(node: fx.Node, notes: list[str]) -> None:
    if not is_grouped_product(node):
        return
    given = bound(node, "input", "weights", offs=None, bias=None, out_dtype=None)
    x, weights, ends = given["input"], given["weights"], given["offs"]
    plain = given["bias"] is None and example(x).dtype == example(weights).dtype == example(node).dtype
    if not plain or ends is None or (example(x).dim(), example(weights).dim()) != (2, 3):
        notes.append("a grouped product is left to torch, as it is not just rows times a stack of matrices")
        return
    if not is_plain(example(x), example(weights)):
        notes.append("a grouped product is left to torch, as it is sharded, or inside a transform of torch.func")
        return
    absorbed, adapters, transposed = [], [], False
    if swaps_last_two(weights) and _is_low_rank_sum(weights.args[0]):
        absorbed, weights, transposed = [weights], weights.args[0], True
    while _is_low_rank_sum(weights):
        absorbed.append(weights)
        adapters.append((*weights.args[1:], weights.kwargs.get("alpha", 1)))
        weights = weights.args[0]
    written = absorbed and is_ever_written([*absorbed, *(source for x in absorbed for source in x.all_input_nodes)])
    if written or (transposed and not is_pure_between(absorbed[0], node)):
        notes.append("adapters are added to the experts' weights, as one is written in place, or a mode switched")
        weights, absorbed, adapters, transposed = given["weights"], [], [], False
    replace(node, GROUPED_PRODUCTS[name_of(node)], [x, weights, ends, adapters, transposed], absorbed)


def _is_low_rank_sum(node: Any) -> bool:
    if name_of(node) != "baddbmm" or len(node.args) != 3 or node.kwargs.keys() - {"alpha"}:
        return False
    total, operands = example(node), [example(arg) for arg in node.args]
    # Neither autocast nor `no_grad` may have had a part in it.
    plain = all(x.dtype == total.dtype for x in operands) and total.requires_grad == any(
        x.requires_grad for x in operands
    )
    return plain and operands[0].shape == total.shape and 2 * operands[1].shape[2] <= min(total.shape[1:])
