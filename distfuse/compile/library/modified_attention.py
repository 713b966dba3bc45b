"""Attention whose scores are changed on their way to the weights. Its operands are those of `attention`, and:

    scores = cap * tanh(scale * q @ k.mT / cap) + added + mask     if `cap` is not 0
    weights = dropout(softmax(scores and sinks), seed)             without the sinks' own

`added` is 4-D and broadcasts. Unlike the mask it may have a gradient, and no tile is skipped for it. `sinks` is
[B, H, S]. No backend of torch takes all these, so it runs in our kernels, or else head by head.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from distfuse.compile.extents import Shape
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.library.attention import (
    ATTENTION,
    ATTENTION_BACKWARD,
    by_heads,
    doubt_of_gradients,
    loadable,
    sum_groups,
    token_major,
)
from distfuse.compile.library.table import TOKEN_MAJOR, Labels, LibraryOp, aligned, private_autograd, widened
from distfuse.compile.tensors import dense_strides
from distfuse.compile.verifying.comparing import TOLERANCE
from distfuse.kernels import sparse_attention
from distfuse.kernels.hashing import uniform_in_torch
from distfuse.kernels.masks import Mask


def modified_attention(q: Tensor, k: Tensor, v: Tensor, *others: Any, kernels: bool, **options: Any) -> list[Tensor]:
    """The output; and for backward, each row's log-sum-exp and the factor for its gradient."""
    if not (kernels and _suits_kernels(q, v, options["scale"])):
        return _reference(q, k, v, *others, **options)
    shares = q.new_empty(q.shape[:3], dtype=torch.float32)
    operands: Any = *loadable("sparse", q, k, v), *_for_kernels(q, k, *others, **options), shares
    out, lse = sparse_attention.forward(*operands)
    return [token_major(out, v.shape[3]), lse, shares]


def modified_attention_backward(*operands: Any, learnt: bool, kernels: bool, **options: Any) -> list[Tensor | None]:
    """The gradients of q, k and v, and if it is `learnt`, that of `added`."""
    grad, q, k, v, out, lse, shares, *others = operands
    in_order = learnt and torch.are_deterministic_algorithms_enabled()
    if in_order or not (kernels and _suits_kernels(q, v, options["scale"])):
        return _backward_reference(*operands, learnt=learnt, **options)
    added = others[1]
    d_added = lse.new_zeros(added.shape) if learnt else None
    tensors = loadable("sparse", torch.mul(grad, shares[..., None], out=torch.empty_like(out)), q, k, v, out)
    arguments: Any = *tensors, aligned(lse), *_for_kernels(q, k, *others, **options), d_added
    dq, dk, dv = sparse_attention.backward(*arguments)
    gradients = dq, sum_groups(dk, k.shape[1]), sum_groups(dv, k.shape[1])
    dense = (token_major(gradient, x.shape[3]) for gradient, x in zip(gradients, (q, k, v)))
    return [*dense, None if d_added is None else d_added.to(added.dtype)]


def _suits_kernels(q: Tensor, v: Tensor, scale: float) -> bool:
    widest = max(q.shape[3], v.shape[3]) * max(q.itemsize // 2, 1)
    return q.dtype != torch.float64 and widest <= sparse_attention.LARGEST_HEAD and scale > 0


def _for_kernels(q: Tensor, k: Tensor, *others: Any, causal: bool, scale: float, cap: float, dropout: float) -> Any:
    sinks, added, seed = (None if x is None else aligned(x) for x in others[:3])
    mask = q.new_ones((1, 1, 1, 1), dtype=torch.bool) if others[3] is None else others[3]
    return (
        Mask(mask, q.shape[2], k.shape[2], causal),
        scale,
        sparse_attention.Modifiers(cap, added, sinks, dropout, seed),
    )


def _each_group(q: Tensor, k: Tensor, sinks: Any, added: Any, seed: Any, mask: Any, dropout: float) -> Iterator[Any]:
    """For each head of keys in each sequence: the indices of its queries, keys and `added`, and its other operands."""
    _, heads, queries, _ = q.shape
    for (row, own), keys, hiding in by_heads(q, k, mask):
        at = None if added is None else (min(row, len(added) - 1), own if added.shape[1] > 1 else slice(None))
        kept = None
        if dropout:
            first, last = ((row * heads + head) * queries * k.shape[2] for head in (own.start, own.stop))
            kept = (
                uniform_in_torch(seed, torch.arange(first, last, device=q.device)).view(-1, queries, k.shape[2])
                >= dropout
            )
        yield (row, own), keys, at, (None if sinks is None else sinks[row, own], kept, hiding)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, added: Any, others: Any, *, causal: bool, scale: float, cap: float, dropout: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp and the weights."""
    sinks, kept, mask = others
    scores = widened(q) @ widened(k).mT * scale
    scores = (scores / cap).tanh() * cap if cap else scores
    scores = scores if added is None else scores + added.to(scores.dtype)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    if causal:
        scores = scores.masked_fill(q.new_ones(scores.shape[1:], dtype=torch.bool).triu(1), -math.inf)
    scores = scores if sinks is None else torch.cat([scores, sinks[..., None].to(scores.dtype)], -1)
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)[..., : len(k)]
    weights = weights if kept is None else weights * kept / (1 - dropout)
    return weights.to(v.dtype) @ v, scores.detach().logsumexp(-1).masked_fill(blind[..., 0], 0), weights


def _reference(q: Tensor, k: Tensor, v: Tensor, *others: Any, **options: Any) -> list[Tensor]:
    out, lse = (
        q.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2),
        widened(q.new_empty(q.shape[:3])),
    )
    for queries, keys, at, own in _each_group(q, k, *others, options["dropout"]):  # type: ignore[call-arg]
        out[queries], lse[queries], _ = _attend(q[queries], k[keys], v[keys], at and others[1][at], own, **options)
    return [out, lse, torch.ones_like(lse)]


def _backward_reference(*operands: Any, learnt: bool, **options: Any) -> list[Tensor | None]:
    grad, q, k, v, _, _, _, sinks, added, seed, mask = operands
    sources = [q, k, v, *[added] * learnt]
    totals = [widened(x.new_zeros(x.shape)) for x in sources]
    for queries, keys, at, own in _each_group(q, k, sinks, added, seed, mask, options["dropout"]):
        places = queries, keys, keys, at
        with private_autograd():
            leaves = [x[place].detach().requires_grad_() for x, place in zip(sources, places)]
            out, *_ = _attend(
                leaves[0], leaves[1], leaves[2], leaves[3] if learnt else at and added[at], own, **options
            )
            gradients = torch.autograd.grad(out, leaves, grad[queries])
        for total, place, gradient in zip(totals, places, gradients):
            total[place] += gradient
    return [*(total.to(x.dtype) for total, x in zip(totals, sources)), None][:4]


def _backward_doubt(*operands: Any, learnt: bool, **options: Any) -> list[Any]:
    """A bias's gradient is that of the scores, where each row's `sum(grad * out)` comes from the rounded output."""
    grad, q, k, v, out, _, _, sinks, added, seed, mask = operands
    heads = (
        (queries, keys, _attend(q[queries], k[keys], v[keys], at and added[at], own, **options)[2])
        for queries, keys, at, own in _each_group(q, k, sinks, added, seed, mask, options["dropout"])
    )
    of_bias = (widened(grad) * out).norm(dim=3).max() * (TOLERANCE[out.dtype] / 8)
    return [*doubt_of_gradients(grad, q, k, v, out, options["scale"], heads), of_bias]


def _results(q: Value, k: Value, v: Value, *_others: Any, **_options: Any) -> list[TensorType | None]:
    out, lse = ATTENTION.results(q, k, v, None)
    return [out, lse, lse]


def _backward_results(*operands: Any, learnt: bool, **_options: Any) -> list[TensorType | None]:
    return [
        None if x is None else TensorType(x.shape, x.dtype) for x in (*operands[1:4], operands[8] if learnt else None)
    ]


def _layouts(*operands: Value | None, **_options: Any) -> list[Shape | None]:
    """Forward's, or backward's, whose first operand is the gradient."""
    dense = [dense_strides(x.shape) if x else None for x in operands[:-1]]
    if len(operands) == 7:
        return [None, None, None, *dense[3:], None]
    assert operands[0]
    out = dense_strides(operands[0].shape, TOKEN_MAJOR)
    return [out, None, None, None, out, *dense[5:], None]


def _sharding(rule: Any) -> Any:
    """As plain attention's. Dropout goes by the place in the whole, and a learnt bias's gradient is a sum."""

    def labels(*operands: Value | None, dropout: float, learnt: bool = False, **_options: Any) -> list[Labels]:
        return [[]] * (sum(map(bool, operands)) + 1) if dropout or learnt else rule(*operands)

    return labels


_OTHERS = (
    "Tensor? sinks, Tensor? added, Tensor? seed, Tensor? mask, *, bool causal, float scale, float cap, float dropout"
)
LibraryOp(
    f"Tensor q, Tensor k, Tensor v, {_OTHERS}",
    run=modified_attention,
    reference=_reference,
    results=_results,
    check=ATTENTION.check,
    layouts=_layouts,
    flops=lambda q, k, v, *others, **options: ATTENTION.flops(q, k, v, None, **options),  # type: ignore[misc]
    sharding=_sharding(ATTENTION.sharding),
    undefined=lambda *_, **__: {1: slice(None), 2: slice(None)},
    remembers_operands=True,
).register()
LibraryOp(
    f"Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor shares, {_OTHERS}, bool learnt",
    run=modified_attention_backward,
    reference=_backward_reference,
    results=_backward_results,
    check=ATTENTION_BACKWARD.check,
    layouts=_layouts,
    flops=ATTENTION_BACKWARD.flops,
    sharding=_sharding(ATTENTION_BACKWARD.sharding),
    doubt=_backward_doubt,
    remembers_operands=True,
).register()
