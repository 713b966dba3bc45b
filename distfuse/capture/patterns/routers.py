"""A router's top-k becomes k maxima in a row, which fuse with the softmax before them and the scaling after.

Of equal scores the first wins, as in torch's GPU kernel. torch leaves that choice open, and the order of unsorted
results too; a top-k that routes nothing to experts is still left to it, so that its results are those of eager.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.capture.patterns.experts import is_grouped_product
from distfuse.capture.patterns.matching import bound, example, is_plain, name_of, replace

_MOST_CHOSEN, _MOST_EXPERTS = 10, 1024


class _Largest(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
        ctx.count = scores.shape[-1]
        places, taken = torch.arange(ctx.count, device=scores.device), torch.zeros_like(scores, dtype=torch.bool)
        values, indices = [], []
        for _ in range(k):
            values.append(scores.masked_fill(taken, -math.inf).amax(-1, keepdim=True))
            best = ((scores == values[-1]) | scores.isnan()) & ~taken
            indices.append(torch.where(best, places.int(), ctx.count).amin(-1, keepdim=True))
            taken = taken | (places == indices[-1])
        chosen = torch.cat(indices, -1).short().long()  # So that a sort can tell how few bytes count.
        ctx.save_for_backward(chosen)
        ctx.mark_non_differentiable(chosen)
        return torch.cat(values, -1), chosen

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _of_indices: Tensor) -> tuple[Tensor, None]:
        return _placed(grad.new_zeros(*grad.shape[:-1], ctx.count), ctx.saved_tensors[0], grad.split(1, -1)), None


def _placed(table: Tensor, indices: Tensor, values: Any) -> Tensor:
    """`scatter` along the last dimension, as comparisons that fuse."""
    places = torch.arange(table.shape[-1], device=table.device)
    for index, value in zip(indices.split(1, -1), values):
        table = torch.where(places == index, value, table)
    return table


def largest(scores: Tensor, k: int) -> Any:
    return torch.return_types.topk(_Largest.apply(scores, k))


def mark(table: Tensor, indices: Tensor, value: float) -> Tensor:
    return table.copy_(_placed(table, indices, [table.new_full((), value)] * indices.shape[-1]))


def fuse_router(node: fx.Node, notes: list[str]) -> None:
    if name_of(node) != "topk" or not _routes(node):
        return
    given = bound(node, "input", "k", dim=-1, largest=True, sorted=True, out=None)
    scores, k = example(given["input"]), given["k"]
    plain = given["dim"] in (-1, scores.dim() - 1) and given["largest"] is True and given["out"] is None
    fixed = isinstance(k, int) and scores.dim() > 0 and is_plain(scores) and isinstance(scores.shape[-1], int)
    if not (
        plain and fixed and scores.is_floating_point() and 0 < k <= _MOST_CHOSEN and scores.shape[-1] <= _MOST_EXPERTS
    ):
        notes.append(f"a router is left to torch, as it is not the {_MOST_CHOSEN} or fewer largest of a short row")
        return
    replace(node, largest, [given["input"], k])
    for indices in [user for user in node.users if user.args[1:] in ((1,), ("indices",))]:
        for user in [user for user in indices.users if name_of(user) == "scatter_" and len(user.args) == 4]:
            table, dim, index, value = user.args
            along_rows = dim in (-1, scores.dim() - 1) and example(table).shape[:-1] == scores.shape[:-1]
            # The indices are known to lie inside a table that is as wide as the scores.
            inside = example(table).shape[-1] == scores.shape[-1] and index is indices
            if along_rows and inside and type(value) in (int, float, bool) and not user.kwargs:
                replace(user, mark, [table, indices, value], writes=True)


def _routes(node: fx.Node) -> bool:
    """Whether a grouped product depends on it."""
    reached = {node}
    for later in node.graph.nodes:
        if reached.intersection(later.all_input_nodes):
            if is_grouped_product(later):
                return True
            reached.update([later, *later.all_input_nodes[: name_of(later).endswith("_")]])
    return False
