"""Attention becomes the IR's op, whose backend is picked at run time and which never copies grouped heads."""

from typing import Any

import torch
from torch import Tensor, fx

from distfuse.capture.patterns.matching import bound, example, is_plain, is_pure_between, name_of, replace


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


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    dtype: torch.dtype,
    contiguous: bool,
) -> Tensor:
    """As torch's own: autocast rounds the mask too, and a result that would be `contiguous` may be viewed as such."""
    if mask is not None and mask.is_floating_point() and torch.is_autocast_enabled(q.device.type):
        mask = mask.to(dtype)
    out = attend_with_exact_mask(q, k, v, mask, causal, scale, dtype)
    return out.contiguous() if contiguous else out


def attend_with_exact_mask(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, dtype: torch.dtype
) -> Tensor:
    """`k` and `v` may have a third dimension of size 1, from which their heads were about to be repeated."""
    k, v = (x.squeeze(2) if x.dim() == 5 else x for x in (k, v))
    if mask is not None:
        mask = (mask if mask.is_floating_point() or mask.dtype == torch.bool else mask.float())[
            (None,) * (4 - mask.dim())
        ]
    varying = any(isinstance(size, torch.SymInt) for size in (*q.shape, *k.shape))
    options = {"causal": causal, "scale": float(scale), "varying": varying}
    return _Attention.apply(q.to(dtype), k.to(dtype), v.to(dtype), mask, options)


def fuse_attention(node: fx.Node, notes: list[str]) -> None:
    if name_of(node) != "scaled_dot_product_attention":
        return
    given = bound(
        node, "query", "key", "value", attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
    )
    q, k, v, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    if reason := obstacle(example(q), example(k), example(v), example(mask), given):
        notes.append(f"attention is left to torch's own kernels, as {reason}")
        return
    scale = int(example(q).shape[-1]) ** -0.5 if given["scale"] is None else given["scale"]
    (k, v, absorbed), out = ungrouped(k, v, node), example(node)
    replace(node, attend, [q, k, v, mask, given["is_causal"], scale, out.dtype, out.is_contiguous()], absorbed)


def obstacle(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, given: dict[str, Any]) -> str | None:
    if example(given["dropout_p"]) != 0:
        return "it has dropout"
    if mask is not None and mask.requires_grad:
        return "its mask needs a gradient"
    if not is_plain(q, k, v) or any(x.dim() != 4 for x in (q, k, v)):
        return "its operands are not plain tensors of [batch, heads, length, size]"
    if (
        q.shape[0] != k.shape[0]
        or k.shape[:3] != v.shape[:3]
        or q.shape[1] % max(k.shape[1], 1)
        or 0 in (*q.shape, *v.shape)
    ):
        return "its operands are broadcast or empty"
    if not isinstance(given["is_causal"], bool) or (mask is not None and given["is_causal"]):
        return "it is causal in a way that only torch knows"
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
    return [x, expanded, source] if repeats and is_pure_between(expanded, user) else []
