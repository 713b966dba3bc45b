"""What the functions of `library/` compute, spelled plainly and in whatever dtype the operands have.

They share no code with the library, and take their gradients from autograd. Each works in pieces, so that float64
needs little memory. A result that only another library function reads is zeros.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.compile.library.cross_entropy import shaped, statistics
from distfuse.compile.verifying.comparing import TOLERANCE

MOST_LOGITS = 2**25


@contextmanager
def _autograd() -> Iterator[None]:
    """Out of sight of the hooks with which a checkpoint counts the saved tensors."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        yield


def _leaves(*tensors: Tensor) -> list[Tensor]:
    return [x.detach().requires_grad_() for x in tensors]


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _heads(q: Tensor, k: Tensor, mask: Tensor | None) -> Iterator[tuple[Any, Any, Tensor | None]]:
    """For each head of keys in each sequence: the index of its queries, its own, and its mask."""
    share = q.shape[1] // max(k.shape[1], 1)
    for row, group in itertools.product(range(len(q)), range(k.shape[1])):
        queries = row, slice(group * share, (group + 1) * share)
        yield queries, (row, group), None if mask is None else mask.expand(*q.shape[:3], k.shape[2])[queries]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, **_: Any
) -> tuple[Tensor, Tensor]:
    """The output and the weights."""
    scores = _wide(q @ k.mT) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.masked_fill(q.new_ones(scores.shape[1:], dtype=torch.bool).triu(1), -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0).to(v.dtype)
    return weights @ v, weights


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> list[Tensor]:
    out = q.new_empty(*q.shape[:3], v.shape[3])
    for queries, keys, hiding in _heads(q, k, mask):
        out[queries] = _attend(q[queries], k[keys], v[keys], hiding, **options)[0]
    return [out, q.new_zeros(q.shape[:3])]


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, _out: Tensor, _lse: Tensor, mask: Tensor | None, **options: Any
) -> list[Tensor]:
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    for queries, keys, hiding in _heads(q, k, mask):
        with _autograd():
            leaves = _leaves(q[queries], k[keys], v[keys])
            out = _attend(leaves[0], leaves[1], leaves[2], hiding, **options)[0]
            dq[queries], dk[keys], dv[keys] = torch.autograd.grad(out, leaves, grad[queries])
    return [dq, dk, dv]


def attention_backward_doubt(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, _lse: Tensor, mask: Tensor | None, **options: Any
) -> list[Tensor]:
    """How far a fused kernel's roundings may move each gradient, which is far where its terms cancel.

    Such a kernel rounds the weights, their gradients and each head's part of a sum, and it takes each row's
    `sum(grad * out)` from the rounded output.
    """

    def of_product(a: Tensor, b: Tensor) -> Tensor:
        return (a.square() @ b.square()).sqrt() + (a @ b).abs()

    dq, dk, dv = (_wide(x.new_zeros(x.shape)) for x in (q, k, v))
    scale = abs(q.shape[-1] ** -0.5 if options["scale"] is None else options["scale"])
    for queries, keys, hiding in _heads(q, k, mask):
        own_q, own_k, own_v, own_grad = map(_wide, (q[queries], k[keys], v[keys], grad[queries]))
        weights, terms = _attend(own_q, own_k, own_v, hiding, **options)[1], own_grad * out[queries]
        of_scores = weights * (own_grad @ own_v.T - terms.sum(-1, keepdim=True)) * scale
        shifts = weights * terms.norm(dim=-1, keepdim=True) * scale
        dq[queries] = of_product(of_scores, own_k) + (shifts @ own_k).abs()
        dk[keys] = (of_product(of_scores.mT, own_q) + (shifts.square().mT @ own_q.square()).sqrt()).sum(0)
        dv[keys] = of_product(weights.mT, own_grad).sum(0)
    return [x * (TOLERANCE[out.dtype] / 8) for x in (dq, dk, dv)]


def _chunks(tokens: int, classes: int) -> list[slice]:
    step = max(1, MOST_LOGITS // classes)
    return [slice(start, start + step) for start in range(0, tokens, step)]


def _head_and_loss(
    upstream: Tensor | None,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    class_weight: Tensor | None,
    *,
    ignore_index: int,
    smoothing: float,
    scale: float,
    softcap: float,
    hidden_grad: bool = False,
    weight_grad: bool,
    bias_grad: bool,
) -> list[Tensor | None]:
    head, wanted = (hidden, weight, bias), (hidden_grad, weight_grad, bias_grad)
    leaves: list[Any] = [x if x is None else x.detach().requires_grad_(needed) for x, needed in zip(head, wanted)]
    totals = [_wide(torch.zeros_like(x)) if x is not None and x.requires_grad else None for x in leaves]
    losses = _wide(hidden.new_empty(len(hidden)))
    class_weight = None if class_weight is None else class_weight.to(losses.dtype)
    for rows in _chunks(len(hidden), len(weight)):
        with _autograd():
            z = shaped(F.linear(leaves[0][rows], *leaves[1:]), scale, softcap)
            options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": smoothing, "reduction": "none"}
            part = F.cross_entropy(z, labels[rows], class_weight, **options)
            if part.requires_grad:
                part.backward(torch.ones_like(part) if upstream is None else upstream[rows].to(part.dtype))
        losses[rows] = part.detach()
        for total, leaf in zip(totals, leaves):
            if total is not None:
                total += leaf.grad
                leaf.grad = None
    return [losses, *totals]


def softmax_statistics(
    logits: Tensor, class_weight: Tensor | None, *, scale: float, softcap: float, spread: bool
) -> list[Tensor | None]:
    results: list[Any] = [_wide(logits.new_empty(logits.shape[:2])) for _ in range(2 + spread)]
    for place in itertools.product(range(len(logits)), _chunks(*logits.shape[1:])):
        for result, part in zip(results, statistics(shaped(logits[place], scale, softcap), class_weight, spread)):
            result[place] = part
    return [*results, None][:3]


def _groups(ends: Tensor) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))


def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor, *, transposed: bool) -> list[Tensor]:
    matrices = matrices.mT if transposed else matrices
    out = x.new_zeros(len(x), matrices.shape[2])
    for group, rows in enumerate(_groups(ends)):
        out[rows] = x[rows] @ matrices[group]
    return [out]


def grouped_outer(x: Tensor, y: Tensor, ends: Tensor) -> list[Tensor]:
    return [torch.stack([x[rows].T @ y[rows] for rows in _groups(ends)])]


DEFINITIONS: dict[str, Callable[..., Sequence[Tensor | None]]] = {
    "attention": attention,
    "attention_backward": attention_backward,
    "linear_cross_entropy": lambda *operands, **options: _head_and_loss(None, *operands, **options),
    "linear_cross_entropy_weight_grads": lambda *operands, **options: _head_and_loss(*operands, **options)[2:],
    "softmax_statistics": softmax_statistics,
    "grouped_matmul": grouped_matmul,
    "grouped_outer": grouped_outer,
}
