"""Attention becomes the IR's op, whose backend is picked at run time and which never copies grouped heads."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from distfuse.capture.floats import fixed
from distfuse.capture.patterns.matching import bound, example, is_plain, is_pure_but_for_autocast, name_of, replace
from distfuse.compile.library.table import widened


class Modifiers(NamedTuple):
    """As in `compile/library/modified_attention.py`, but `added` and `sinks` may have any shape that broadcasts."""

    cap: float = 0.0
    added: Tensor | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0


_PLAIN = Modifiers()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
        out, lse = torch.ops.distfuse.attention(q, k, v, mask, **options)
        ctx.save_for_backward(q, k, v, out, lse, mask)
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *torch.ops.distfuse.attention_backward(grad, *ctx.saved_tensors, **ctx.options), None, None


class _ModifiedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: dict[str, Any], *operands: Any) -> Tensor:
        results = torch.ops.distfuse.modified_attention(*operands, **options)
        ctx.save_for_backward(*operands[:3], *results, *operands[3:])
        ctx.options = options
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, (has_sinks, learnt) = ctx.saved_tensors, ctx.needs_input_grad[4:6]
        out, lse, _, sinks = saved[3:7]
        dq, dk, dv, *d_added = torch.ops.distfuse.modified_attention_backward(
            grad, *saved, **ctx.options, learnt=learnt
        )
        d_sinks = -(sinks - lse).exp() * (widened(grad) * out).sum(3) if has_sinks else None
        return None, dq, dk, dv, d_sinks, d_added[0] if learnt else None, None, None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    dtype: torch.dtype,
    contiguous: bool,
    dropout: float,
) -> Tensor:
    """As torch's own: autocast rounds the mask too, and a result that would be `contiguous` may be viewed as such."""
    if mask is not None and mask.is_floating_point() and torch.is_autocast_enabled(q.device.type):
        mask = mask.to(dtype)
    if mask is not None and not mask.is_floating_point() and mask.dtype != torch.bool:
        mask = mask.float()  # Integers would pass for spans.
    mask, added = (None, mask) if mask is not None and is_learnt(mask) else (mask, None)
    out = attend_with_exact_mask(q, k, v, mask, causal, scale, dtype, Modifiers(added=added, dropout=dropout))
    return out.contiguous() if contiguous else out


def is_learnt(mask: Tensor) -> bool:
    return mask.requires_grad and torch.is_grad_enabled()


def attend_with_exact_mask(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    dtype: torch.dtype,
    modifiers: Modifiers = _PLAIN,
) -> Tensor:
    """`k` and `v` may have a third dimension of size 1, from which their heads were about to be repeated."""
    k, v = (x.squeeze(2) if x.dim() == 5 else x for x in (k, v))
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
    q, k, v, (cap, added, sinks, dropout) = q.to(dtype), k.to(dtype), v.to(dtype), modifiers
    if cap or dropout or added is not None or sinks is not None:
        added = None if added is None else added[(None,) * (4 - added.dim())]
        sinks = None if sinks is None else sinks.to(torch.promote_types(dtype, torch.float32)).expand(q.shape[:3])
        seed = torch.randint(-(2**63), 2**63 - 1, (), device=q.device) if dropout else None
        settings = {"causal": causal, "scale": float(scale), "cap": float(cap), "dropout": float(dropout)}
        return _ModifiedAttention.apply(settings, q, k, v, sinks, added, seed, mask)
    varying = any(isinstance(size, torch.SymInt) for size in (*q.shape, *k.shape))
    options = {"causal": causal, "scale": float(scale), "varying": varying}
    return _Attention.apply(q, k, v, mask, options)


def fuse_attention(node: fx.Node, notes: list[str]) -> None:
    if name_of(node) != "scaled_dot_product_attention":
        return
    given = bound(
        node, "query", "key", "value", attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
    )
    q, k, v, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    dropout, learnt = fixed(given["dropout_p"]), mask is not None and example(mask).requires_grad
    reason = obstacle(example(q), example(k), example(v), dropout)
    if not isinstance(given["is_causal"], bool) or (mask is not None and given["is_causal"]):
        reason = "it is causal in a way that only torch knows"
    elif (dropout or learnt) and example(q).is_cuda and (mask is None or example(node).itemsize > 2):
        reason = "they too store no scores for dropout or a learnt mask, and ours could skip no tile"
    if reason:
        notes.append(f"attention is left to torch's own kernels, as {reason}")
        return
    scale = int(example(q).shape[-1]) ** -0.5 if given["scale"] is None else given["scale"]
    (k, v, absorbed), out = ungrouped(k, v, node), example(node)
    replace(node, attend, [q, k, v, mask, given["is_causal"], scale, out.dtype, out.is_contiguous(), dropout], absorbed)


def obstacle(q: Tensor, k: Tensor, v: Tensor, dropout: Any) -> str | None:
    if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        return "its dropout is no number below 1"
    if not is_plain(q, k, v) or any(x.dim() != 4 for x in (q, k, v)):
        return "its operands are not plain tensors of [batch, heads, length, size]"
    if (
        q.shape[0] != k.shape[0]
        or k.shape[:3] != v.shape[:3]
        or q.shape[1] % max(k.shape[1], 1)
        or 0 in (*q.shape, *v.shape)
    ):
        return "its operands are broadcast or empty"
    return None


def ungrouped(k: fx.Node, v: fx.Node, user: fx.Node) -> tuple[fx.Node, fx.Node, list[fx.Node]]:
    """Keys and values from before their heads were repeated, and the nodes that repeated them."""
    chains = [_repetition(x, user) for x in (k, v)]
    if not all(chains) or example(chains[0][-1]).shape[1] != example(chains[1][-1]).shape[1]:
        return k, v, []
    return chains[0][-1], chains[1][-1], list(dict.fromkeys(chains[0][:-1] + chains[1][:-1]))


def _repetition(x: fx.Node, user: fx.Node) -> list[fx.Node]:
    """x, the expansion that it reshapes, and what was expanded; or nothing."""
    expanded = x.args[0] if name_of(x) in ("reshape", "flatten") and x.args else None
    if not isinstance(expanded, fx.Node) or name_of(expanded) != "expand":
        return []
    source = expanded.args[0]
    assert isinstance(source, fx.Node)
    before, wide, after = (tuple(example(node).shape) for node in (source, expanded, x))
    if len(before) != 5 or len(wide) != 5 or before != (*wide[:2], 1, *wide[3:]):
        return []
    repeats = after == (wide[0], wide[1] * wide[2], *wide[3:])
    return [x, expanded, source] if repeats and is_pure_but_for_autocast(expanded, user) else []
